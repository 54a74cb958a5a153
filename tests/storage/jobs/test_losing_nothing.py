"""A command destroys only what was named or is old, and a job that has skipped something fails."""

import json
import os
import random
import re
import time
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest

import turnlog
from tests.support.killing import is_killed_at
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
    text,
    turn,
    turns,
)
from tests.support.meanwhile import just_before
from turnlog import Filter
from turnlog.backends.contract import create_store
from turnlog.backends.testing.attachments import attachments_of, content_of, ref_to
from turnlog.backends.zstd import frames
from turnlog.core.attachments import cleanup
from turnlog.core.read import SessionReader
from turnlog.core.subagents import Relations
from turnlog.format.attachments import find_references, reference_of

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
    """Random work on two stores, of which any step may be killed at any write.

    Each event has a word of its own, by which it is looked for in every log. An action prepares what it needs, and
    returns the work that may be killed: a function of the two stores.
    """

    def __init__(self, stores, seed):
        self.stores, self.chance = stores, random.Random(seed)
        self.count = 0
        self.young = set()  # The words of today's events.
        self.owners = {}  # By word: the `user` label of the session in which it was said.
        self.contents = [b"content 0"]
        self.unsent = {store: defaultdict(set) for store in stores}  # By session: attached, but in no message.
        self.strays = {store: set() for store in stores}  # The digests that a killed process may still hold.
        self.may_go = {}  # By session: the words that the present step may destroy.
        for store in stores:
            create_store(store._backend)

    def word(self, owner=None):
        self.count += 1
        self.owners[word := f"word{self.count}x"] = owner
        return word

    def content(self):
        """A new content or a recent one, so that sessions share some."""
        if self.chance.random() < 0.5:
            self.contents.append(b"content %d" % len(self.contents))
        return self.chance.choice(self.contents[-2:])

    def begin(self, store, session_id):
        is_subagent = session_id and self.chance.random() < 0.4
        parent = {"parentSession": session_id, "origin": "subagent"} if is_subagent else {}
        owner = owner_of(store, session_id) if is_subagent else self.chance.choice(["ann", "bob", None])
        version, word = self.chance.choice([0, 4]), self.word(owner)
        plant(store, new_id := f"s{word[4:]}", version, turn(1, version=version, says=word), **parent)
        store.label(new_id, {"user": owner})

    def create_subagent(self, store, session_id):
        word = self.word(owner_of(store, session_id))

        def work(store, _):
            with store.create(f"k{word[4:]}", parent_session=session_id, origin="subagent") as writer:
                writer.extend([note(word)])

        return work

    def relabel(self, store, session_id):
        topic = self.chance.choice(["tea", "bread", None])
        return lambda store, _: store.label(session_id, {"topic": topic})

    def append(self, store, session_id):
        word, is_young = self.word(owner_of(store, session_id)), self.chance.random() < 0.3
        self.young |= {word} if is_young else set()
        event = note(word) | {"time": today() if is_young else 5000}
        if store.stat(session_id).stored_version == 0 and self.chance.random() < 0.5:  # As an old harness would.
            last = json.loads(stored(store, session_id).splitlines()[-1])
            return grow(store, session_id, rows([event], last["seq"] + 1))

        def work(store, _):
            with suppress(turnlog.WriteConflictError):  # After a rollback to another log of the same length.
                store.append(session_id, [event], at=len(store.read(session_id).events))

        return work

    def attach(self, store, session_id):
        content = self.content()
        self.unsent[store][session_id].add(reference_of(store.attach(session_id, content, name="unsent.txt")))

    def send_file(self, store, session_id):
        word, content = self.word(owner_of(store, session_id)), self.content()
        name = self.chance.choice(["a.txt", "b.txt", "unsent.txt"])
        self.young.add(word)
        self.unsent[store][session_id].discard(ref_to(content, "unsent.txt"))

        def work(store, _):
            with store.resume(session_id) as writer, writer.turn() as this_turn:
                this_turn.user([*text(word), writer.attach(content, name=name)])

        return work

    def fork(self, store, session_id):
        child_id = f"f{self.word()[4:]}"
        return lambda store, _: store.fork(session_id, child_id=child_id)

    def salvage(self, store, session_id):
        if b"turn/end" not in stored(store, session_id):  # Only whole turns are salvaged.
            return
        store.upgrade(session_id)
        grow(store, session_id, b"garbage\n" + rows(turn(2), 999))
        self.may_go = self.words_of_family(store, session_id)

        def work(store, _):
            assert store.repair(session_id, apply=True, salvage=True).status == "salvaged"

        self.perform(work, store, store)
        work(store, store)  # In case that was killed.
        store.delete(session_id)

    def move(self, store, session_id):
        cwd = f"/{self.chance.randrange(3)}"
        return lambda store, _: store.move(session_id, cwd)

    def upgrade(self, store, session_id):
        return lambda store, _: store.upgrade(session_id)

    def roll_back(self, store, session_id):
        if not (backups := store.backups(session_id)):
            return None
        name, force = self.chance.choice(backups).name, self.chance.random() < 0.8

        def work(store, _):
            with suppress(turnlog.WriteConflictError):
                store.rollback(session_id, name, force=force)

        return work

    def free(self, store, session_id):
        return lambda store, _: turnlog.free_backups(store)

    def free_by_name(self, store, session_id):
        if not (backups := store.backups(session_id)):
            return None
        name = self.chance.choice(backups).name
        self.may_go = {session_id: words_in([stored(store, session_id, name)])}
        return lambda store, _: require_ok(turnlog.free_backups(store, [session_id], names=[name]))

    def delete(self, store, session_id):
        self.may_go = self.words_of_family(store, session_id)
        return lambda store, _: require_ok(turnlog.delete(store, [session_id]))

    def delete_by_age(self, store, session_id):
        before, relations = snapshot(store), Relations(store._backend.list())
        doomed = {outcome.id for outcome in turnlog.delete(store, None, where=OLD, dry_run=True)}
        self.may_go = {each: words_in(before[each]) for each in doomed}
        assert all(doomed.issuperset(relations.family(each)) for each in doomed)
        assert not any(self.young & words for words in self.may_go.values())
        return lambda store, _: require_ok(turnlog.delete(store, None, where=OLD))

    def copy(self, store, session_id):
        chances = {"backups": 0.5, "upgrade": 0.3, "keep_both": 0.6}
        options = {name: self.chance.random() < chance for name, chance in chances.items()}

        def work(store, other):
            assert not {"failed", "incomplete", "refused"} & turnlog.copy(store, other, **options).totals.keys()

        return work

    def words_of_family(self, store, session_id):
        family = Relations(store._backend.list()).with_descendants([session_id])
        return {each: words_in(all_stored(store, each)) for each in family}

    def perform(self, work, store, other):
        if self.chance.random() < 0.7:
            work(store, other)
        elif is_killed_at(self.chance.randrange(2 ** self.chance.randint(2, 7)), work, store, other):
            print("killed")
            for digests in self.strays.values():
                digests.update(ref_to(content).digest for content in self.contents)
            self.contents += [b"content %d" % (len(self.contents) + more) for more in (0, 1)]

    def step(self):
        store, other = self.chance.sample(self.stores, 2)
        session_id = self.chance.choice(ids(store) or [None])
        weights = {self.append: 5, self.send_file: 4, self.copy: 5, self.roll_back: 3, self.move: 2, self.free: 2}
        weights |= {self.begin: 2, self.free_by_name: 2}
        rare = self.create_subagent, self.relabel, self.attach, self.fork, self.salvage, self.upgrade, self.delete
        weights |= dict.fromkeys([*rare, self.delete_by_age], 1)
        [action] = self.chance.choices(list(weights), list(weights.values())) if session_id else [self.begin]
        print(action.__name__, session_id, store)  # Shown if the test fails.

        before, labels = {each: snapshot(each) for each in self.stores}, labels_of(store)
        self.may_go = {}
        if work := action(store, session_id):
            self.perform(work, store, other)
        for each in self.stores:
            now = snapshot(each)
            for member, logs in before[each].items():
                may_go = self.may_go.get(member, set()) if each is store else set()
                assert words_in(logs) - may_go <= words_in(now.get(member, [])), member
            self.check_labels(each, now)
            self.check_attachments(each, now)
            # A new session is derived from the one that was drawn, or by a copy from the one that its id begins with.
            for new_id in () if action == self.begin else now.keys() - before[each].keys():
                origin = session_id if each is store else new_id if new_id in labels else new_id.rpartition("-fork-")[0]
                assert labels_of(each)[new_id].items() >= labels[origin].items(), new_id
                if origin != new_id:  # A copy that is killed is finished by the next one.
                    assert each.repair(new_id).status == "sound", new_id

    def check_labels(self, store, logs):
        """Wherever a word has got to, the session has the label of the user who said it."""
        for session_id, labels in labels_of(store).items():
            assert {self.owners[word] for word in words_in(logs[session_id])} <= {labels.get("user")}, session_id

    def check_attachments(self, store, logs):
        unsent = self.unsent[store]
        for gone in unsent.keys() - logs.keys():
            del unsent[gone]
        needed = {ref for each in logs.values() for log in each for ref in find_references(log)}.union(*unsent.values())
        attachments = attachments_of(store._backend)
        assert [ref for ref in needed if content_of(attachments, ref) is None] == []
        kept = attachments.stored([ref_to(content, "a.txt") for content in self.contents])
        assert kept - self.strays[store] <= {ref.digest for ref in needed}

    def finish(self):
        """Deleting a user leaves none of their words, and deleting everything leaves no attachment."""
        for store in self.stores:
            require_ok(turnlog.delete(store, None, where=Filter(labels={"user": "ann"})))
            assert "ann" not in {self.owners[word] for logs in snapshot(store).values() for word in words_in(logs)}
            require_ok(turnlog.delete(store, ids(store)))
            with patch.object(cleanup, "ABANDONED_AFTER_SECONDS", -60):
                turnlog.delete(store, [])
            self.strays[store].clear()
            self.check_attachments(store, {})


def words_in(logs):
    return {word for log in logs for word in re.findall(r"word\d+x", log.decode())}


def labels_of(store):
    return {entry.id: dict(entry.labels) for entry in store._backend.list()}


def owner_of(store, session_id):
    return store._backend.stat(session_id).labels.get("user")


def require_ok(report):
    assert report.ok, list(report)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="the process that is killed must inherit the test")
@pytest.mark.parametrize("seed", range(int(os.environ.get("TURNLOG_TEST_HISTORIES", 2))))
def test_no_event_label_or_attachment_is_lost_and_no_attachment_is_left_behind(any_store, folder, seed):
    world = TwoStores([any_store, folder], f"{seed} {any_store.settings.url.partition(':')[0]}")
    for _ in range(25 if any_store.location.startswith("s3:") else 70):
        world.step()
    world.finish()
