import errno
from datetime import timedelta
from unittest.mock import Mock

import pytest

import turnlog
from tests.support.logs import all_stored, grow, plant, plant_old, plant_subagent, rows, snapshot, statuses, turn
from turnlog.backends import osfiles
from turnlog.backends.folder import snapshot as folder_snapshot


@pytest.fixture
def family(store):
    plant_old(store, "parent")
    plant_subagent(store, "kid", "parent")
    plant_subagent(store, "grandkid", "kid")
    store.fork("parent", child_id="fork")
    return store


def test_deleting_takes_backups_and_subagents_but_no_forks(family):
    family.upgrade("parent")
    assert family.delete("parent") == ["parent", "kid", "grandkid"]
    assert [info.id for info in family.list()] == ["fork"]
    family.create("parent").close()
    assert family.backups("parent") == []


@pytest.mark.parametrize("in_use", ["parent", "grandkid"])
def test_nothing_of_a_family_is_deleted_while_one_of_it_is_in_use(family, in_use):
    with family.resume(in_use):
        report = turnlog.delete(family, ["parent", "fork"])
    assert statuses(report) == {"parent": "failed", "kid": "failed", "grandkid": "failed", "fork": "deleted"}
    assert len(family.list()) == 3


def test_unreadable_sessions_and_circles_of_subagents_can_be_deleted(any_store):
    plant(any_store, "bad", 4, b"garbage\n{}\n")
    plant_subagent(any_store, "a", "b")
    plant_subagent(any_store, "b", "a")
    assert turnlog.delete(any_store, None, where=turnlog.Filter()).totals == {"deleted": 3}
    assert any_store.list() == []


def test_only_the_backups_of_sessions_that_verify_are_freed(store):
    for session_id in ("sound", "broken"):
        plant_old(store, session_id)
        store.upgrade(session_id)
    grow(store, "broken", rows(turn(2), 99))
    before = snapshot(store)
    assert statuses(turnlog.free_backups(store, dry_run=True)) == {"sound": "freed", "broken": "refused"}
    assert snapshot(store) == before
    turnlog.free_backups(store)
    assert snapshot(store) == before | {"sound": before["sound"][1:]}


def test_moving_takes_the_subagents_and_keeps_the_originals(family):
    before, events = snapshot(family), family.read("parent").events
    assert turnlog.move(family, ["parent"], cwd="D:\\new", dry_run=True).totals == {"moved": 3}
    assert snapshot(family) == before
    turnlog.move(family, ["parent"], cwd="D:\\new")
    assert [info.id for info in family.list() if info.header.cwd == "D:\\new"] == ["grandkid", "kid", "parent"]
    assert (family.read("parent").events, all_stored(family, "parent")[:1]) == (events, before["parent"])
    assert turnlog.move(family, cwd="D:\\new", where=turnlog.Filter(project="/work/")).totals == {"moved": 1}
    family.rollback("parent")
    assert all_stored(family, "parent")[-1:] == before["parent"]
    with pytest.raises(turnlog.ConfigError, match="absolute"):
        family.move("parent", "relative")


def test_filters_choose_by_age(family):
    hour = timedelta(hours=1)
    assert statuses(turnlog.verify(family, where=turnlog.Filter(newer_than=hour))) == {"fork": "ok"}
    assert len(turnlog.verify(family, where=turnlog.Filter(older_than=hour))) == 3


def test_the_backups_of_a_live_log_that_has_lost_its_end_are_kept(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        plant_old(store, count=2)
        store.upgrade("s")
        with open(store.stat("s").location, "r+b") as file:
            file.truncate(store.stat("s").size // 2)
        assert "cut short" in turnlog.free_backups(store)["s"].reason
        assert len(store.backups("s")) == 1


def test_deleting_everything_takes_more_than_an_unset_variable(family):
    with pytest.raises(turnlog.ConfigError, match="name the sessions"):
        turnlog.delete(family, None)
    assert len(family.list()) == 4


@pytest.mark.parametrize(("owner", "call"), [(osfiles, "open_file"), (folder_snapshot, "_inodes")])
def test_a_new_session_that_may_not_be_read_does_not_pass_for_an_old_one(tmp_path, monkeypatch, owner, call):
    with turnlog.open(tmp_path) as store:
        plant_old(store)
        monkeypatch.setattr(owner, call, Mock(side_effect=PermissionError(errno.EACCES, "Permission denied")))
        old = turnlog.Filter(older_than=timedelta(days=365))
        assert statuses(turnlog.delete(store, None, where=old, dry_run=True)) == {"s": "failed"}
        assert [fault.kind for fault in store.repair("s").faults] == ["no-access"]
