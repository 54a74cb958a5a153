"""Making a backup the live log again."""

from pathlib import Path

import pytest

import turnlog
from tests.support.logs import (
    all_stored,
    go_on,
    plant_old,
)


def test_rollback_swaps_the_live_log_and_its_backup(any_store):
    plant_old(any_store)
    with pytest.raises(turnlog.SessionNotFoundError, match="no backup"):
        any_store.rollback("s")
    assert (any_store.upgrade("s"), any_store.upgrade("s")) == (True, False)
    old, new = all_stored(any_store, "s")
    any_store.rollback("s")
    assert all_stored(any_store, "s") == [new, old]
    any_store.rollback("s")
    assert all_stored(any_store, "s") == [old, new]
    assert not any(backup.changed for backup in any_store.backups("s"))


def test_rollback_needs_force_once_the_log_has_grown_at_any_stage(store):
    plant_old(store)
    go_on(store)
    store.move("s", "/elsewhere")
    oldest, grown, moved = all_stored(store, "s")
    with pytest.raises(turnlog.WriteConflictError, match="force"):
        store.rollback("s", store.backups("s")[0].name)
    with pytest.raises(turnlog.SessionNotFoundError, match="no backup 'x'"):
        store.rollback("s", "x")
    store.rollback("s", store.backups("s")[0].name, force=True)
    assert all_stored(store, "s") == [grown, moved, oldest]
    assert (store.stat("s").status, store.stat("s").header.cwd) == ("migration-required", "/work")


def test_a_damaged_live_log_can_be_rolled_back_by_force(tmp_path):
    with turnlog.open(tmp_path) as store:
        plant_old(store)
        store.upgrade("s")
        Path(store.stat("s").location).write_bytes(b"not a log any more")
        with pytest.raises(turnlog.WriteConflictError):
            store.rollback("s")
        store.rollback("s", force=True)
        assert len(store.read("s").events) == 10
        assert Path(store.backups("s")[0].location).read_bytes() == b"not a log any more"
