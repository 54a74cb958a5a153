"""Jobs and reads while others change the store, and while the system runs short."""

import errno
import itertools
import os
from datetime import timedelta
from pathlib import Path

import pytest

import turnlog
from tests.support.logs import (
    grow,
    grow_old,
    note,
    plant,
    plant_old,
    plant_subagent,
    rows,
    snapshot,
    statuses,
    turn,
    turns,
    types,
)
from tests.support.meanwhile import just_before
from turnlog.backends import osfiles
from turnlog.backends.folder.claim import FolderClaim
from turnlog.core import delete as deleting
from turnlog.jobs import verify as verifying
from turnlog.jobs.copy import session as copying
from turnlog.jobs.copy.apply import Transfer


@pytest.fixture
def folder(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}/folder") as store:
        yield store


def ids(store):
    return [info.id for info in store.list()]


def write_to_backup(store, *, age=0):
    """As an old harness would."""
    path = Path(store.backups("s")[0].location)
    path.write_bytes(path.read_bytes() + rows(turn(2, version=0), 9))
    modified = store.stat("s").modified - age
    os.utime(path, (modified, modified))


def test_deleting_by_age_spares_a_session_that_was_continued_since_the_listing(folder):
    plant(folder, "s", 4, turn(1))
    plant_subagent(folder, "kid", "s")
    with just_before(deleting, "delete", lambda: folder.resume("s").close()):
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


def test_an_upgrade_lists_a_subagent_that_started_after_the_jobs_listing(store):
    plant_old(store, "a")
    plant_old(store, "s")

    def start_subagent(outcome, total):
        if outcome.id == "a":
            grow_old(store, "s", 2)
            plant_subagent(store, "kid", "s")

    assert turnlog.upgrade(store, progress=start_subagent).totals == {"upgraded": 2}
    assert types(store.read("s").events)[-1] == "subagent/catalog"


def test_a_parent_is_copied_after_the_subagents_that_its_events_depend_on(folder, store):
    plant_old(folder, "a")
    plant_subagent(folder, "kid", "a")
    order = []
    turnlog.copy(folder, store, progress=lambda outcome, total: order.append(outcome.id))
    assert order == ["kid", "a"]


@pytest.mark.parametrize("moment", [(copying, "compare"), (Transfer, "_rows_between")])
@pytest.mark.parametrize("change", ["repaired", "upgraded", "shortened"])
def test_a_source_that_is_replaced_in_mid_copy_is_followed(folder, store, moment, change):
    if change == "repaired":
        plant(folder, "s", 4, turn(1))
        more = rows([event for event in turn(2) if event["type"] != "tool/result"], 10)
    else:
        padding = b" " * (40 if change == "shortened" else 0)  # Stands for chunks, which upgrading folds.
        plant(folder, "s", 0, rows(turns(1, version=0)).replace(b'":', b'":' + padding))
        more = rows(turn(2, version=0), 9)
    turnlog.copy(folder, store)
    grow(folder, "s", more)
    with just_before(*moment, lambda: folder.repair("s", apply=True) if change == "repaired" else folder.upgrade("s")):
        assert statuses(turnlog.copy(folder, store)) == {"s": "updated"}
    assert snapshot(store) == snapshot(folder)


def test_a_batch_that_ctrl_c_interrupts_stays_since_a_mirror_may_have_it(folder, store):
    def copy_and_interrupt():
        turnlog.copy(folder, store)
        raise KeyboardInterrupt

    with folder.create("s") as writer:
        with just_before(osfiles, "sync", copy_and_interrupt), pytest.raises(KeyboardInterrupt):
            writer.extend([note("interrupted")])
        writer.extend([note("next")])
    assert statuses(turnlog.copy(folder, store)) == {"s": "updated"}
    assert [event.data for event in store.read("s").events] == ["interrupted", "next"]


@pytest.mark.parametrize("change", ["refreshed", "freed"])
def test_verify_finds_no_fault_in_backups_that_change_places_under_it(folder, store, change):
    plant_old(folder)
    turnlog.copy(folder, store, upgrade=True)
    grow_old(folder, "s", 2)
    changes = {
        "refreshed": lambda: turnlog.copy(folder, store, upgrade=True),
        "freed": lambda: turnlog.free_backups(store),
    }
    with just_before(verifying, "Backups", changes[change]):
        assert turnlog.verify(store)["s"] == verifying.Verdict("s", "ok")


def test_a_killed_copy_does_not_hide_that_a_backup_without_a_record_was_written_to(folder, store):
    plant_old(folder)
    folder.upgrade("s")
    turnlog.copy(folder, store, backups=False)
    Path(folder.stat("s").location).with_name("turnlog.json").unlink()  # As if the harness had upgraded it.
    os.utime(folder.stat("s").location, (1e9, 1e9))
    write_to_backup(folder, age=-1)
    store.resume("s").close()
    with just_before(Transfer, "_commit", KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        turnlog.copy(store, folder)
    assert [backup.changed for backup in folder.backups("s")] == [True]


@pytest.mark.parametrize("damage", ["garbled", "unreadable"])
def test_a_backup_is_not_freed_when_its_record_is_lost(folder, damage):
    plant_old(folder)
    folder.upgrade("s")
    write_to_backup(folder, age=60)
    records = Path(folder.stat("s").location).with_name("turnlog.json")
    records.write_bytes(records.read_bytes()[:-9])
    if damage == "unreadable":
        records.unlink()
        records.mkdir()
    assert statuses(turnlog.free_backups(folder)) == {"s": "unchanged"}
    assert [backup.changed for backup in folder.backups("s")] == [True]


def test_records_that_an_editor_has_saved_still_count(folder):
    plant_old(folder)
    folder.upgrade("s")
    records = Path(folder.stat("s").location).with_name("turnlog.json")
    records.write_bytes(b"\xef\xbb\xbf" + records.read_bytes() + b"\r\n")
    assert statuses(turnlog.free_backups(folder)) == {"s": "freed"}


def test_running_out_of_descriptors_at_any_point_gives_no_verdict_on_a_log(folder):
    plant_old(folder)
    plant_subagent(folder, "kid", "s")
    folder.upgrade("kid")

    def look():
        with turnlog.open(folder.location) as store:  # An open store remembers headers, and would open fewer files.
            return store.list(), store.read("s"), store.backups("kid")

    expected, real, opened = look(), osfiles.open_file, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(osfiles, "open_file", lambda *arguments: opened.append(arguments) or real(*arguments))
        assert look() == expected
    for failing in range(len(opened)):
        is_due = map(failing.__eq__, itertools.count())
        shortage = OSError(errno.EMFILE, "Too many open files")
        with (
            just_before(osfiles, "open_file", shortage, lambda *_, is_due=is_due: next(is_due)),
            pytest.raises(turnlog.BackendError, match="Too many"),
        ):
            look()


def test_the_first_log_in_a_folder_decides_its_encoding_whoever_writes_it(folder, tmp_path):
    folder.backend.create()
    with turnlog.open(tmp_path / "mirror") as mirror, turnlog.open(f"jsonl://{tmp_path}/mirror") as other:
        mirror.backend.create()
        turnlog.copy(folder, mirror)
        other.create("theirs").close()
        mirror.create("ours").close()
        assert [info.status for info in other.list()] == ["current", "current"]


def test_after_ctrl_c_a_writer_does_not_take_a_rivals_batch_for_its_own(s3_url):
    def lose_the_place_and_be_interrupted():
        rival.append("s", [note("them")], at=0)
        raise KeyboardInterrupt

    with turnlog.open(s3_url) as store, turnlog.open(s3_url) as rival, store.create("s") as writer:
        with (
            just_before(type(writer._claim), "append", lose_the_place_and_be_interrupted),
            pytest.raises(KeyboardInterrupt),
        ):
            writer.extend([note("ours")])
        with pytest.raises(turnlog.WriteConflictError):
            writer.extend([note("next")])
        assert [event.data for event in store.read("s").events] == ["them"]


def test_an_upgrade_that_a_rival_overtakes_leaves_the_original_as_the_one_backup(s3_url):
    with turnlog.open(s3_url) as store, turnlog.open(s3_url) as rival:
        plant_old(store)
        with (
            just_before(store.sessions, "open_log", lambda: rival.upgrade("s")),
            pytest.raises(turnlog.WriteConflictError),
        ):
            store.upgrade("s")
        assert [backup.version for backup in store.backups("s")] == [0]
        assert store.rollback("s").version == 0


def test_a_delete_that_a_rivals_write_stops_names_the_subagents_that_are_gone(s3_url):
    with turnlog.open(s3_url) as store, store.create("s") as writer:
        plant_subagent(store, "kid", "s")
        with (
            just_before(type(writer._claim), "delete", lambda: writer.extend([note("late")])),
            pytest.raises(turnlog.WriteConflictError, match="gone already: 'kid'"),
        ):
            store.delete("s")
        assert ids(store) == ["s"]


@pytest.mark.parametrize("length", [0, 5])
def test_a_turn_on_a_session_that_a_rival_has_begun_again_is_a_conflict(s3_url, length):
    with turnlog.open(s3_url) as store:
        plant(store, "s", 4, turn(1))
        writer = store.resume("s")
        store.delete("s")
        store.create("s").extend([note("new")] * length)
        with pytest.raises(turnlog.WriteConflictError), writer.turn(system="Be brief."):
            pass
