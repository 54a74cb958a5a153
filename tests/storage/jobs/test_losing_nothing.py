"""A command destroys only what was named or is old, and a job that has skipped something fails."""

import json
import random
import re
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest

import turnlog
from tests.support.logs import (
    all_stored,
    grow,
    grow_old,
    ids,
    note,
    plant,
    plant_old,
    plant_subagent,
    rows,
    saved_tails,
    snapshot,
    statuses,
    stored,
    turn,
    turns,
)
from tests.support.meanwhile import just_before
from turnlog import Filter
from turnlog.backends.contract import create_store
from turnlog.backends.zstd import frames
from turnlog.core.read import SessionReader

OLD = Filter(older_than=timedelta(days=90))
RECENT = Filter(newer_than=timedelta(days=7))


def today():
    return int(time.time() * 1000)


def add_note(store, session_id, value, **more):
    store.append(session_id, [note(value) | more], at=len(store.read(session_id).events))


def test_no_upgrade_repair_move_or_copy_changes_a_sessions_age(any_store, folder):
    plant_old(folder)
    plant_subagent(folder, "kid", "s")
    plant(folder, "broken", 4, [event for event in turns(2) if event["type"] != "tool/result"])
    ages = {each.id: each.last_active for each in folder.find()}
    turnlog.copy(folder, any_store)
    assert turnlog.repair(any_store, apply=True)["broken"].status == "repaired"
    turnlog.upgrade(any_store)
    turnlog.move(any_store, cwd="/new")
    any_store.rollback("s")
    assert {each.id: each.last_active for each in any_store.find()} == ages
    assert len(turnlog.verify(any_store, where=RECENT)) == 0


def test_deleting_by_age_judges_whole_families(any_store):
    for parent in ("idle", "busy", "stale"):
        plant_old(any_store, parent)
        plant_subagent(any_store, f"{parent}-child", parent)
        plant_subagent(any_store, f"{parent}-sibling", parent)
    add_note(any_store, "idle-child", "today")
    add_note(any_store, "busy", "today")
    assert turnlog.delete(any_store, None, where=OLD).totals == {"deleted": 3}
    assert not [each for each in ids(any_store) if each.startswith("stale")]


def test_deleting_by_age_sees_young_events_in_a_backup_and_in_mid_log(any_store):
    plant_old(any_store, "rolled-back")
    add_note(any_store, "rolled-back", "today")
    any_store.rollback("rolled-back", force=True)
    plant(any_store, "backdated", 4, [note("today") | {"time": today()}, note("long ago")])
    assert len(turnlog.delete(any_store, None, where=OLD)) == 0


def test_a_fork_of_an_old_session_is_young_and_is_named_before_its_parent_goes(any_store):
    plant_old(any_store)
    any_store.fork("s", child_id="fork")
    any_store.fork("fork", child_id="grandfork")
    any_store.upgrade("s")
    size = any_store.stat("s").size + any_store.backups("s")[0].size
    [outcome] = turnlog.delete(any_store, None, where=OLD)
    assert (outcome.id, outcome.forks, outcome.size, len(outcome.backups)) == ("s", ("fork", "grandfork"), size, 1)


def test_a_session_whose_age_cannot_be_read_is_spared_and_reported(tmp_path):
    with turnlog.open(f"zstd://{tmp_path}") as store:
        plant_old(store)
        plant_subagent(store, "kid", "s")
        Path(store.stat("kid").location).write_bytes(
            stored_bytes(store, "kid")[:-20] + bytes(20) + frames.compress(b"x\n")
        )
        assert statuses(turnlog.delete(store, None, where=OLD)) == {"s": "failed", "kid": "failed"}
        assert ids(store) == ["kid", "s"]


def stored_bytes(store, session_id):
    return Path(store.stat(session_id).location).read_bytes()


def test_the_only_copy_of_an_event_is_freed_only_by_name(any_store, folder):
    plant_old(any_store)
    add_note(any_store, "s", "ONLY COPY")
    turnlog.copy(any_store, folder, backups=False)
    any_store.rollback("s", force=True)
    outcome = turnlog.free_backups(any_store)["s"]
    assert (outcome.status, "events that the live log lacks" in outcome.notes[0]) == ("unchanged", True)
    for target in (folder, turnlog.open(folder.location + "2")):
        assert turnlog.copy(any_store, target, backups=False).ok
        assert b"ONLY COPY" in b"".join(all_stored(target, "s"))
    [backup] = any_store.backups("s")
    assert turnlog.free_backups(any_store, ["s"], names=["nope"])["s"].status == "failed"
    assert turnlog.free_backups(any_store, ["s"], names=[backup.name])["s"].backups == (backup.name,)
    assert any_store.backups("s") == []


def test_backups_whose_events_the_live_log_has_are_freed_however_many_rewrites_ago(any_store):
    plant_old(any_store)
    for number in range(2):
        add_note(any_store, "s", number)
        any_store.move("s", f"/p{number}")
    assert len(turnlog.free_backups(any_store)["s"].backups) == 3


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["jsonl", "zstd"])
@pytest.mark.parametrize("version", [0, 4])
@pytest.mark.parametrize("ending", [b"", b"\r", b" "])
def test_a_whole_last_row_counts_without_its_line_feed(tmp_path, folder, scheme, version, ending):
    with turnlog.open(f"{scheme}://{tmp_path}/s") as store:
        plant(store, "s", version, turn(1, version=version))
        last = rows([note("LAST")], len(turn(1, version=version))).rstrip() + ending
        with open(store.stat("s").location, "ab") as file:
            file.write(frames.compress(last) if scheme == "zstd" else last)
        assert store.read("s", recovery="strict").events[-1].data == "LAST"
        turnlog.copy(store, folder)
        add_note(folder, "s", "NEXT")
        assert turnlog.copy(folder, store)["s"].status == "updated"
        turnlog.free_backups(store)
        assert [event.data for event in store.read("s").events[-2:]] == ["LAST", "NEXT"]


@pytest.mark.parametrize("rewrite", ["upgrade", "move", "resume", "repair"])
def test_every_rewrite_saves_a_torn_tail(folder, rewrite):
    events = turns(2, version=0)
    plant(folder, "s", 0, [each for each in events if rewrite != "repair" or each["type"] != "tool/result"])
    with open(folder.stat("s").location, "ab") as file:
        file.write(tail := b'{"type":"user/message","data":"half a thou')
    {
        "upgrade": lambda: folder.upgrade("s"),
        "move": lambda: folder.move("s", "/new"),
        "resume": lambda: folder.resume("s").close(),
        "repair": lambda: folder.repair("s", apply=True),
    }[rewrite]()
    assert turnlog.free_backups(folder)["s"].status == "freed"
    assert saved_tails(folder, "s") == [tail]


def test_a_backup_is_not_served_in_place_of_a_live_log_that_has_vanished(folder, store):
    plant_old(folder)
    add_note(folder, "s", "acknowledged")
    live = Path(folder.stat("s").location)
    live.rename(away := live.with_name("elsewhere"))
    for call in (folder.read, folder.resume, folder.messages, folder.upgrade, folder.rollback):
        with pytest.raises(turnlog.CorruptLogError, match="live log is missing"):
            call("s")
    assert not any(report.ok for report in (turnlog.verify(folder), turnlog.copy(folder, store)))
    assert folder.repair("s", apply=True).status == "declined"
    away.rename(live)
    assert folder.read("s").events[-1].data == "acknowledged"
    live.unlink()
    folder.rollback("s", force=True)
    assert folder.read("s").stored_version == 0


def test_a_backup_that_was_deleted_by_hand_is_no_vanished_live_log(folder):
    plant(folder, "s", 4, turn(1))
    folder.move("s", "/new")
    Path(folder.backups("s")[0].location).unlink()
    add_note(folder, "s", "fine")
    assert turnlog.verify(folder).ok


@pytest.mark.parametrize("version", [0, 4])
def test_a_refused_append_writes_nothing(any_store, version):
    plant(any_store, "s", version, rows(turn(1, version=version)) + b"\n")
    before = snapshot(any_store)
    with pytest.raises(turnlog.InvalidEventError):
        any_store.append("s", [{"type": "nope", "data": {}}], at=len(any_store.read("s").events))
    assert snapshot(any_store) == before


@pytest.mark.slow
@pytest.mark.parametrize("version", [0, 4])
def test_an_untouched_mirror_follows_a_source_that_grew_was_rewritten_and_freed_its_backups(any_store, folder, version):
    plant(folder, "s", version, turn(1, version=version))
    turnlog.copy(folder, any_store)
    grow_old(folder, "s", 2) if version == 0 else add_note(folder, "s", 2)
    folder.move("s", "/new")
    turnlog.free_backups(folder)
    assert turnlog.copy(folder, any_store)["s"].status == "updated"
    assert stored(any_store, "s") == stored(folder, "s")


def test_running_out_of_memory_fails_one_session_and_not_the_job(store):
    plant_old(store, "a")
    plant_old(store, "b")
    with just_before(SessionReader, "open_log", MemoryError()):
        report = turnlog.verify(store)
    assert statuses(report) == {"a": "failed", "b": "ok"}
    assert ("a" in report, report["a"] in report, "c" in report) == (True, True, False)


@pytest.mark.slow
def test_the_stores_own_move_and_delete_take_the_subagents_without_listing(store, monkeypatch):
    plant_old(store)
    plant_subagent(store, "kid", "s")
    assert store.move("s", "/a/b/") is True
    assert [info.header.cwd for info in store.list()] == ["/a/b", "/a/b"]
    assert [store.move("s", cwd) for cwd in ("/a/b//", "/", "C:\\x\\", "C:\\x", "C:\\")] == [
        False,
        True,
        True,
        False,
        True,
    ]
    if store.location.startswith("sqlite"):
        monkeypatch.setattr(store._backend, "list", None)
    assert store.delete("s") == ["s", "kid"]


def test_a_closed_store_accepts_no_write(store):
    plant_old(store)
    store.close()
    writes = [store.create, store.resume, store.fork, store.upgrade, store.rollback, store.delete]
    for write in (*writes, lambda _: store.append("s", [], at=0), lambda _: turnlog.upgrade(store)):
        with pytest.raises(turnlog.BackendError, match="closed"):
            write("s")


def test_a_writer_repeats_an_error_of_a_backends_own_class(store):
    class QuotaError(turnlog.BackendError):
        def __init__(self, used, allowed):
            super().__init__(f"{used} of {allowed}")

    with store.create("s") as writer:
        with just_before(type(writer._log.claim), "append", QuotaError(2, 1)), pytest.raises(QuotaError):
            writer.extend([note(1)])
        with pytest.raises(QuotaError, match=r"failed earlier \(2 of 1\)"):
            writer.extend([note(2)])


class TwoStores:
    """Random housekeeping on two stores. Each event has a word of its own, by which it is looked for in every log."""

    def __init__(self, stores, seed):
        self.stores, self.chance = stores, random.Random(seed)
        self.young = set()  # The words of today's events.
        self.count = 0
        for store in stores:
            create_store(store._backend)

    def word(self):
        self.count += 1
        return f"word{self.count}x"

    def words(self, store):
        """By session, the words in each of its logs."""
        return {
            each: [set(re.findall(r"word\d+x", log.decode())) for log in logs] for each, logs in snapshot(store).items()
        }

    def begin(self, store, session_id):
        parent = (
            {"parentSession": session_id, "origin": "subagent"} if session_id and self.chance.random() < 0.4 else {}
        )
        version = self.chance.choice([0, 4])
        plant(store, f"s{self.word()[4:]}", version, turn(1, version=version, says=self.word()), **parent)

    def append(self, store, session_id):
        word, is_young = self.word(), self.chance.random() < 0.3
        self.young |= {word} if is_young else set()
        event = note(word) | {"time": today() if is_young else 5000}
        if store.stat(session_id).stored_version == 0 and self.chance.random() < 0.5:  # As an old harness would.
            last = json.loads(stored(store, session_id).splitlines()[-1])
            grow(store, session_id, rows([event], last["seq"] + 1))
        else:
            with suppress(turnlog.WriteConflictError):  # After a rollback to another log of the same length.
                store.append(session_id, [event], at=len(store.read(session_id).events))

    def roll_back(self, store, session_id):
        if backups := store.backups(session_id):
            with suppress(turnlog.WriteConflictError):
                store.rollback(session_id, self.chance.choice(backups).name, force=self.chance.random() < 0.8)

    def free_by_name(self, store, session_id):
        if backups := store.backups(session_id):
            name = self.chance.choice(backups).name
            named = set(re.findall(r"word\d+x", stored(store, session_id, name).decode()))
            assert turnlog.free_backups(store, [session_id], names=[name]).ok
            return {session_id: named}
        return None

    def delete_by_age(self, store, session_id):
        before, parents = self.words(store), {info.id: info.header.subagent_of for info in store.list()}

        def root(member):
            return root(parents[member]) if parents.get(member) in parents else member

        gone = [outcome.id for outcome in turnlog.delete(store, None, where=OLD)]
        for member in before:
            if root(member) in map(root, gone):
                assert member in gone
                assert not self.young & set().union(*before[member])
        return {each: set().union(*before[each]) for each in gone}

    def step(self):
        store, other = self.chance.sample(self.stores, 2)
        session_id = self.chance.choice(ids(store) or [None])
        before = [self.words(each) for each in (store, other)]
        actions = [
            *[self.append] * 5,
            *[self.roll_back] * 3,
            self.begin,
            self.free_by_name,
            self.delete_by_age,
            lambda *_: store.fork(session_id, child_id=f"f{self.word()[4:]}") and None,
            lambda *_: store.upgrade(session_id) and None,
            *[lambda *_: store.move(session_id, f"/{self.chance.randrange(3)}") and None] * 2,
            *[lambda *_: turnlog.free_backups(store) and None] * 2,
            *[lambda *_: turnlog.copy(store, other, **self.copy_options()) and None] * 4,
        ]
        allowed = (self.chance.choice(actions) if session_id else self.begin)(store, session_id) or {}
        for each, was, may_go in zip((store, other), before, (allowed, {}), strict=True):
            now = self.words(each)
            for member, logs in was.items():
                assert set().union(*logs) - may_go.get(member, set()) <= set().union(*now.get(member, [])), member

    def copy_options(self):
        return {"backups": self.chance.random() < 0.5, "upgrade": self.chance.random() < 0.3}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_no_event_vanishes_unless_it_was_named_or_old(store, folder, seed):
    world = TwoStores([store, folder], seed)
    for _ in range(80):
        world.step()
