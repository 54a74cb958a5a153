"""Replacing a live log while others change the store."""

import pytest

import turnlog
from tests.support.logs import (
    note,
    plant_old,
    plant_subagent,
    rows,
)
from tests.support.meanwhile import just_before


@pytest.mark.parametrize("changed", ["s", "kid"])
def test_an_upgrade_gives_up_if_an_old_harness_writes_meanwhile(tmp_path, monkeypatch, changed):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        plant_old(store)
        plant_subagent(store, "kid", "s")
        stage = turnlog.core.write.rewrite.stage_current

        def stage_and_be_overtaken(*arguments):
            staged = stage(*arguments)
            with open(store.stat(changed).location, "ab") as file:
                file.write(rows([note(1)], 9 if changed == "s" else 10))
            return staged

        monkeypatch.setattr(turnlog.core.write.rewrite, "stage_current", stage_and_be_overtaken)
        with pytest.raises(turnlog.WriteConflictError):
            store.upgrade("s")
        assert (store.stat("s").stored_version, store.backups("s")) == (0, [])


def test_an_upgrade_that_a_rival_overtakes_leaves_the_original_as_the_one_backup(s3_url):
    with turnlog.open(s3_url) as store, turnlog.open(s3_url) as rival:
        plant_old(store)
        with (
            just_before(store._sessions, "open_log", lambda: rival.upgrade("s")),
            pytest.raises(turnlog.WriteConflictError),
        ):
            store.upgrade("s")
        assert [backup.version for backup in store.backups("s")] == [0]
        assert store.rollback("s").version == 0
