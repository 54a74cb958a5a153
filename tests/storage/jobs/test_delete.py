import errno
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest

import turnlog
from tests.support.logs import (
    all_stored,
    go_on,
    ids,
    note,
    plant,
    plant_old,
    plant_subagent,
    snapshot,
    statuses,
    turn,
)
from tests.support.meanwhile import just_before
from turnlog.backends import osfiles
from turnlog.backends.folder import snapshot as folder_snapshot
from turnlog.backends.folder.claim import FolderClaim
from turnlog.core.write import delete as deleting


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
    assert turnlog.delete(any_store, ["bad", "a"]).totals == {"deleted": 3}
    assert any_store.list() == []


@pytest.mark.slow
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


def test_deleting_by_age_spares_a_session_that_was_continued_since_the_listing(folder):
    plant(folder, "s", 4, turn(1))
    plant_subagent(folder, "kid", "s")
    with just_before(deleting, "delete", lambda: go_on(folder)):
        report = turnlog.delete(folder, None, where=turnlog.Filter(older_than=timedelta(days=90)))
    assert (statuses(report), ids(folder)) == ({"s": "failed", "kid": "failed"}, ["kid", "s"])


def test_a_subagent_that_another_has_deleted_does_not_save_its_parent(store):
    plant_old(store)
    plant_subagent(store, "kid", "s")
    with just_before(deleting, "delete", lambda: store.delete("kid")):
        assert store.delete("s") == ["s", "kid"]
    assert ids(store) == []


def test_a_deletion_that_is_stopped_half_way_says_what_is_gone(folder):
    plant_old(folder)
    plant_subagent(folder, "kid", "s")
    plant_subagent(folder, "grandkid", "kid")
    writers = []
    with just_before(FolderClaim, "delete", lambda: writers.append(folder.resume("kid"))):
        assert statuses(turnlog.delete(folder, ["s"])) == {"grandkid": "deleted", "kid": "failed", "s": "failed"}
    assert ids(folder) == ["kid", "s"]


def test_a_delete_that_a_rivals_write_stops_names_the_subagents_that_are_gone(s3_url):
    with turnlog.open(s3_url) as store, store.create("s") as writer:
        plant_subagent(store, "kid", "s")
        with (
            just_before(type(writer._log.claim), "delete", lambda: writer.extend([note("late")])),
            pytest.raises(turnlog.WriteConflictError, match="gone already: 'kid'"),
        ):
            store.delete("s")
        assert ids(store) == ["s"]


def test_a_file_that_is_not_the_sessions_stays_and_is_mentioned(folder, caplog):
    strangers = {}
    for session_id in ("parent", "single"):
        plant_old(folder, session_id)
    plant_subagent(folder, "kid", "parent")
    for session_id in ("kid", "single"):
        strangers[session_id] = Path(folder.stat(session_id).location).with_name("notes.txt")
        strangers[session_id].write_text("mine")

    report = turnlog.delete(folder, ["parent"])
    assert (report.ok, report["parent"].notes) == (True, ())
    [remark] = report["kid"].notes
    assert str(strangers["kid"].parent) in remark and "notes.txt" in remark
    assert folder.delete("single") == ["single"]
    assert str(strangers["single"].parent) in caplog.text
    assert [path.read_text() for path in strangers.values()] == ["mine", "mine"]


@pytest.mark.parametrize("job", [turnlog.delete, turnlog.free_backups, partial(turnlog.move, cwd="/new")])
def test_a_filter_without_a_condition_is_refused(any_store, job):
    plant_old(any_store, cwd="/")
    any_store.upgrade("s")
    before = snapshot(any_store)
    for where in (turnlog.Filter(), turnlog.Filter(project=""), turnlog.Filter(project=None, labels={})):
        with pytest.raises(turnlog.ConfigError, match="no condition"):
            job(any_store, None, where=where)
    assert len(job(any_store, None, where=turnlog.Filter(labels={"user": None}))) == 0
    assert snapshot(any_store) == before
