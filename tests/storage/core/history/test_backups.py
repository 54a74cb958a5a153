"""Telling which backups were written to, and which can be freed."""

import os
from pathlib import Path

import pytest
import zstandard

import turnlog
from tests.support.logs import (
    all_stored,
    go_on,
    grow,
    note,
    plant,
    plant_old,
    rows,
    snapshot,
    statuses,
    turn,
    write_to_backup,
)
from turnlog.backends.zstd import frames


def flagged(store):
    return [note for note in turnlog.verify(store)["s"].notes if "has changed" in note]


def test_a_backup_that_an_old_harness_wrote_to_is_flagged_and_never_freed_or_left_out(tmp_path, location):
    with turnlog.open(tmp_path / "home") as store, turnlog.open(location) as target:
        plant_old(store)
        store.upgrade("s")
        assert flagged(store) == []
        with open(store.backups("s")[0].location, "ab") as file:
            file.write(zstandard.compress(rows(turn(2, version=0), 9)))
        grow(store, "s", rows([note(1)], 10))
        assert len(flagged(store)) == 1
        assert statuses(turnlog.free_backups(store)) == {"s": "unchanged"}
        turnlog.copy(store, target, backups=False)
        assert all_stored(target, "s") == all_stored(store, "s")
        assert len(flagged(target)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("was_written_to", [False, True])
def test_without_a_record_a_backup_is_judged_by_its_events_and_the_verdict_lasts(tmp_path, location, was_written_to):
    with turnlog.open(tmp_path / "home") as store, turnlog.open(location) as target:
        plant_old(store)
        store.upgrade("s")
        live = Path(store.stat("s").location)
        live.with_name("turnlog.json").unlink()
        os.utime(live, (2000, 2000))
        if was_written_to:
            with open(store.backups("s")[0].location, "ab") as file:
                file.write(frames.compress(rows(turn(2, version=0), 9)))
        os.utime(store.backups("s")[0].location, (0, 1000 if was_written_to else 3000))  # File times mislead.
        turnlog.copy(store, target)
        go_on(store)
        assert len(flagged(store)) == len(flagged(target)) == was_written_to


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


def test_the_backups_of_a_live_log_that_has_lost_its_end_are_kept(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        plant_old(store, count=2)
        store.upgrade("s")
        with open(store.stat("s").location, "r+b") as file:
            file.truncate(store.stat("s").size // 2)
        assert "cut short" in turnlog.free_backups(store)["s"].reason
        assert len(store.backups("s")) == 1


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


@pytest.mark.parametrize("backups", [True, False], ids=["with-backups", "without"])
@pytest.mark.parametrize("version", [0, 4])
def test_a_conflicted_copy_with_events_of_its_own_is_mentioned_until_it_is_repaired(folder, store, version, backups):
    def remarks():
        reports = [turnlog.verify(folder)]
        reports += [turnlog.copy(folder, store, backups=backups, dry_run=dry_run) for dry_run in (True, False, False)]
        return [" ".join(report["s"].notes) for report in reports]

    plant(folder, "s", version, turn(1, version=version))
    length, live = len(turn(1, version=version)), Path(folder.stat("s").location)
    copy = live.with_name(live.name.replace(".jsonl", " (conflicted copy).jsonl"))
    copy.write_bytes(live.read_bytes())
    grow(folder, "s", rows(turn(2, version=version, says="here"), length))
    assert remarks() == [""] * 4

    copy.write_bytes(copy.read_bytes() + rows(turn(2, version=version, says="there"), length))
    assert all(f"{copy.name} has events that the live log lacks; `turnlog repair`" in each for each in remarks())
    assert copy.read_bytes() in all_stored(store, "s")

    [rescued] = folder.repair("s", apply=True).created
    assert remarks() == [""] * 4
    assert "there 2" in str(store.messages(rescued))
    assert "there 2" not in str(store.messages("s"))
