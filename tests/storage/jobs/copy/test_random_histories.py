"""Copying between two stores while anything may happen to the session in either, in seeded random runs.

Each turn says a word of its own, so the words in a store's logs tell what it holds, whatever has rewritten them.
"""

import random
import re
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

import turnlog
from tests.support.logs import all_stored, grow, note, plant, rows, stored, turn

pytestmark = pytest.mark.slow

WORDS = (f"word-{number}" for number in count())


def words(*logs):
    return {word for log in logs for word in re.findall(rb"word-\d+", log)}


def old_turn(log):
    events = log.count(b"\n") - 1
    return rows(turn(events // 9 + 1, version=0, says=next(WORDS)), events)


def is_folder(store):
    return Path(store.location).is_dir()


def is_plain(store):
    return store.stat("s").location.endswith(".jsonl")


def write(store):
    if store.stat("s").stored_version == 4:
        resume_and_write(store)
    elif store.read("s").torn_tail is None:
        grow(store, "s", old_turn(stored(store, "s")))


def resume_and_write(store):
    with store.resume("s") as writer:
        writer.extend([note(next(WORDS))])


def write_to_backup(store):
    for backup in store.backups("s"):
        if backup.name == "session.jsonl" and (log := Path(backup.location).read_bytes()).endswith(b"\n"):
            Path(backup.location).write_bytes(log + old_turn(log))


def tear(store):
    if is_plain(store):
        with open(store.stat("s").location, "ab") as file:
            file.write(b'{"type":"tu')


def lose_notes(store):
    if is_folder(store):
        Path(store.stat("s").location).with_name("turnlog.json").unlink(missing_ok=True)


def lose_backup(store):
    if is_folder(store) and (backups := store.backups("s")):
        Path(backups[0].location).unlink()


def upgrade(store):
    store.upgrade("s")


def move(store):
    store.move("s", store.stat("s").header.cwd + "/x")


def roll_back(store):
    with suppress(turnlog.SessionNotFoundError):
        store.rollback("s", force=True)


def free(store):
    assert turnlog.free_backups(store, ["s"]).ok


def repair(store):
    store.repair("s", apply=True)


CHANGES = [
    write,
    resume_and_write,
    write_to_backup,
    tear,
    lose_notes,
    lose_backup,
    upgrade,
    move,
    roll_back,
    free,
    repair,
]


def checked_copy(source, target, **how):
    ours, before = all_stored(source, "s"), all_stored(target, "s")
    changed = [stored(source, "s", backup.name) for backup in source.backups("s") if backup.changed]
    rehearsal = turnlog.copy(source, target, ["s"], dry_run=True, **how)["s"]
    assert all_stored(target, "s") == before
    outcome = turnlog.copy(source, target, ["s"], **how)["s"]
    after = all_stored(target, "s")

    assert all_stored(source, "s") == ours
    assert outcome.status in ("updated", "unchanged", "ahead", "diverged"), outcome
    assert rehearsal.status == outcome.status
    assert ((after[-1], sorted(after)) != (before[-1], sorted(before))) == (outcome.status == "updated")
    assert words(*before) <= words(*after) | (set() if how["backups"] else words(*ours))
    assert words(before[-1]) <= words(after[-1]) | words(*ours)
    if outcome.ok:
        assert words(*(ours if how["backups"] else [ours[-1], *changed])) <= words(*after)
    if outcome.status == "unchanged":
        assert target.read("s") == source.read("s")

    again = turnlog.copy(source, target, ["s"], **how)["s"].status
    assert again in (("unchanged", "ahead") if outcome.status == "updated" else (outcome.status,))
    assert all_stored(target, "s") == after
    return outcome.status


@pytest.mark.parametrize("seed", range(8))
def test_no_row_is_lost_the_status_is_true_and_a_rerun_does_nothing(tmp_path, store, seed):
    chance = random.Random(seed)
    with turnlog.open(f"jsonl://{tmp_path}/other") as other:
        sides = [other, store]
        plant(other, "s", 0, turn(1, version=0, says=next(WORDS)))
        turnlog.copy(other, store)
        for _ in range(10):
            if chance.random() < 0.3:
                sides.reverse()
            for _ in range(chance.randint(1, 3)):
                change, side = chance.choice(CHANGES), chance.random() < 0.3
                print(change.__name__, sides[side])  # Shown if the test fails.
                change(sides[side])
            how = {"upgrade": chance.random() < 0.3, "backups": chance.random() < 0.7}
            print("copy", *sides, how)
            if checked_copy(*sides, **how) == "diverged":
                sides[1].delete("s")
                assert turnlog.copy(*sides, ["s"], **how)["s"].status == "copied"
