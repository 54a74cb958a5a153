"""Partial reads equal the same part of a full read, whatever has happened to the log and to its checkpoint."""

import asyncio
import random
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

import turnlog
from tests.support import harness
from tests.support.logs import grow, note, plant, rows, text, turn, turns
from tests.support.reads import counting_rows
from turnlog.adapters.openai_agents import TurnlogSession
from turnlog.core.follow import ranges, snapshot, state


@pytest.fixture
def frequent(monkeypatch):
    """Checkpoints and seek points every few rows, so that short logs meet every case."""
    monkeypatch.setattr(state, "CHECKPOINT_ROWS", 5)
    monkeypatch.setattr(ranges, "_GAP_ROWS", 3)
    monkeypatch.setattr(ranges, "_GAP_SHARE", 1 / 2)


def say(store, session_id, words, *, system="Be brief.", calls=0):
    with store.resume(session_id) as writer, writer.turn(system=system) as current:
        current.user(f"{words} " + "padding " * 40)
        for call in [current.tool_call("ls", {"n": number}) for number in range(calls)][::-1]:
            current.tool_result(call, f"result of {words}")
        current.assistant(f"answer to {words}")


def expected_window(messages, last, before):
    """The rule of `Store.messages`, stated over a full read."""
    end = len(messages) if before is None else max(n for n, each in enumerate(messages) if each["id"] == before)
    start = 0 if last is None else max(end - last, 0)
    for place in reversed(range(end)):
        if place >= start and messages[place]["role"] == "tool":
            asking = [n for n in range(place) if messages[place]["toolCallId"] in call_ids(messages[n])]
            start = min(start, asking[-1]) if asking else start
    return messages[start:end]


def call_ids(message):
    return [block["id"] for block in message["content"] if block["type"] == "tool-call"]


def assert_partial_reads_agree(store, session_id, chance):
    whole = store.read(session_id)
    messages = whole.messages()
    for last in (None, 0, 1, chance.randrange(2, 12)):
        for before in (None, *([chance.choice(messages)["id"]] if messages else [])):
            assert store.messages(session_id, last=last, before=before) == expected_window(messages, last, before)
    start = chance.randrange(len(whole.events) + 2)
    assert [event.line for event in store.events(session_id, start)] == [e.line for e in whole.events[start:]]
    assert list(store.cursor(session_id).earlier()) == list(whole.events[::-1])


class World:
    """One store, changed at random through two connections and from outside."""

    def __init__(self, location, seed):
        self.location, self.chance = location, random.Random(seed)
        self.stores = [turnlog.open(location), turnlog.open(location)]
        self.id = "s"
        plant(self.store, "s", seed % 2 * 4, turns(3, version=seed % 2 * 4))

    @property
    def store(self):
        return self.chance.choice(self.stores)

    def visible(self):
        session = self.store.read(self.id)
        ids = [message["id"] for message in session.messages()]
        carrying = {
            (e.data if e.type == "user/message" else e.data.get("message", {})).get("id"): e
            for e in session.events
            if e.surface_op
        }
        return [carrying[each] for each in ids if carrying[each].type != "system/message"]

    def talk(self):
        prompt = self.chance.choice(["Be brief.", "Be brief.", f"It is {self.chance.random()}."])
        say(self.store, self.id, self.chance.random(), system=prompt, calls=self.chance.randrange(3))

    def replace_messages(self):
        if visible := self.visible():
            first = self.chance.randrange(len(visible))
            seqs = [event.seq for event in visible[first : first + self.chance.randrange(1, 9)]]
            summary = {
                "id": f"m{self.chance.random()}",
                "role": "user",
                "source": {"kind": "user"},
                "content": text("so"),
            }
            operation = {"op": "replace", "startSeq": seqs[0], "endSeq": seqs[-1]}
            # It is refused if it parts a call from its result, and the writer must then go on.
            with self.store.resume(self.id) as writer:
                with suppress(turnlog.InvalidEventError):
                    writer.append("user/message", summary, surface_op=operation, source_event_seqs=sorted(seqs))
                writer.extend([note("after")])

    def prune_a_result(self):
        if results := [event for event in self.visible() if event.type == "tool/result"]:
            old = self.chance.choice(results)
            data = old.data
            data["message"]["content"] = text("pruned")
            operation = {"op": "replace", "startSeq": old.seq, "endSeq": old.seq}
            with self.store.resume(self.id) as writer, writer.turn():
                writer.append("tool/result", data, surface_op=operation, source_event_seqs=[old.seq])

    def leave_a_call_open(self):
        writer = self.store.resume(self.id)
        current = writer.turn().__enter__()
        current.user("run it " * 60)
        current.tool_call("run", {"secret": "x" * 600})
        writer.close()

    def append_from_outside(self):
        if self.store.stat(self.id).stored_version == 4:
            grow(self.store, self.id, rows([note(n) for n in range(9)], len(self.store.read(self.id).events)))

    def append_without_a_lock(self):
        self.store.append(self.id, [note("x" * 200)] * 4, at=len(self.store.read(self.id).events))

    def fork(self):
        at = self.chance.randrange(len(self.store.read(self.id).events))
        child = self.store.fork(self.id, at)
        assert (child, child.messages()) == (self.store.read(child.id), self.store.read(child.id).messages())
        self.id = child.id

    def upgrade(self):
        self.store.upgrade(self.id)

    def move(self):
        self.store.move(self.id, f"/{self.chance.random()}")

    def roll_back(self):
        if self.store.backups(self.id):
            self.store.rollback(self.id, force=True)

    def spoil_the_checkpoint(self):
        backend = self.store._backend
        stored = backend.checkpoints.load(self.id) or b"?"
        place = self.chance.randrange(len(stored))
        garbled = stored[:place] + bytes([stored[place] ^ 1]) + stored[place + 1 :]
        with backend.claim(self.id) as claim:
            spoilt = self.chance.choice([b"\0", stored[:place] or b"\0", garbled])
            entry = backend.stat(self.id)
            claim.save_checkpoint(entry.live.revision, entry.last_active or 0, spoilt)

    def step(self):
        rare = [self.fork, self.upgrade, self.move, self.roll_back, self.spoil_the_checkpoint, self.leave_a_call_open]
        usual = [self.replace_messages, self.prune_a_result, self.append_from_outside, self.append_without_a_lock]
        self.chance.choice([*rare, *usual * 2, *[self.talk] * 6])()
        with turnlog.open(self.location) as fresh:
            assert_partial_reads_agree(self.chance.choice([fresh, self.store]), self.id, self.chance)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_every_partial_read_equals_that_part_of_a_full_read(any_location, frequent, seed):
    world = World(any_location, seed)
    with world.stores[0], world.stores[1]:
        for _ in range(15 if any_location.startswith("s3") else 50):
            world.step()


@pytest.mark.slow
@harness.needs_harness
def test_the_harness_goes_on_past_a_checkpoint_and_is_followed(tmp_path, frequent):
    with turnlog.open(tmp_path / "sessions") as store:
        store.create("s", cwd=tmp_path, labels={"user": "7"}).close()
        for number in range(3):
            say(store, "s", number, calls=1)
        assert store._backend.checkpoints.load("s")
        harness.resume(tmp_path / "sessions", "s", "From the harness")
        with turnlog.open(tmp_path / "sessions") as fresh:
            for each in (store, fresh):
                assert_partial_reads_agree(each, "s", random.Random(0))
        say(store, "s", "and again")
        assert store.messages("s") == harness.read(tmp_path / "sessions", "s")["s"]["messages"]


@pytest.fixture
def long_session(store):
    """A thousand turns, stored in many small batches."""
    with store.create("s") as writer:
        for number in range(1, 1001, 5):
            writer.extend([event for each in range(number, number + 5) for event in turn(each)])
    return 9001


@pytest.mark.slow
def test_a_request_in_a_new_process_reads_only_the_end(location, long_session):
    with turnlog.open(location) as store, counting_rows(store) as reads:
        assert store.messages("s", last=3)[0]["content"] == text("hi 1000")
        say(store, "s", "more", system="Another prompt.")
        assert [event.seq for event in store.events("s", long_session)][:2] == [long_session, long_session + 1]
        store.append("s", [note(1)], at=store.cursor("s").next_seq)
        assert [summary.title for summary in store.find()] == ["hi 1"]
    assert reads.rows < long_session / 8


@pytest.mark.slow
def test_a_refused_batch_costs_no_full_read(store, long_session):
    with store.resume("s") as writer, counting_rows(store) as reads:
        with pytest.raises(turnlog.InvalidEventError):
            writer.extend([*turn(1001), *turn(1001)])
        writer.extend(turn(1001))
    assert reads.rows < 2 * state.CHECKPOINT_ROWS


def test_a_fork_reads_its_parent_once(store):
    plant(store, "s", 4, turns(20))
    with counting_rows(store) as reads:
        store.fork("s")
    assert reads.rows == len(turns(20))


@pytest.mark.slow
def test_the_checkpoint_stays_small_and_has_no_text(store, long_session):
    stored = store._backend.checkpoints.load("s")
    assert len(stored) < 4000
    assert b"hi 1" not in zlib.decompress(stored[stored.index(b"\n") + 17 :])


def test_only_upgrade_and_writers_add_a_checkpoint(any_store):
    plant(any_store, "s", 4, turns(20))
    any_store.messages("s", last=2), list(any_store.events("s", 5)), any_store.find(), turnlog.verify(any_store)
    assert any_store._backend.checkpoints.load("s") is None
    assert any_store.upgrade("s") is False
    assert any_store._backend.checkpoints.load("s")
    any_store.delete("s")
    any_store.create("s").close()
    assert any_store._backend.checkpoints.load("s") is None


@pytest.mark.parametrize("version", [0, 4])
def test_a_copy_gives_the_target_a_checkpoint(store, tmp_path, version):
    with turnlog.open(tmp_path / "source") as source:
        plant(source, "s", version, turns(20, version=version))
        turnlog.copy(source, store, upgrade=True)
    assert store._backend.checkpoints.load("s")


def test_a_checkpoint_made_with_other_event_types_hides_no_refusal(location):
    with turnlog.open(location, event_types=["acme/x"]) as store, store.create("s") as writer:
        writer.extend([{"type": "acme/x", "data": {}}, *turns(20)])
    with turnlog.open(location) as store:
        for call in (
            lambda: store.messages("s", last=1),
            lambda: list(store.events("s", 150)),
            lambda: store.resume("s"),
        ):
            with pytest.raises(turnlog.UnsupportedFormatError, match="acme/x"):
                call()


def test_a_broken_rule_after_the_checkpoint_is_refused_as_by_a_full_read(store):
    with store.create("s") as writer:
        writer.extend(turns(20))
    grow(store, "s", rows(turn(7), len(turns(20))))
    with pytest.raises(turnlog.CorruptLogError) as full:
        store.read("s")
    with pytest.raises(turnlog.CorruptLogError) as partial:
        store.messages("s", last=1)
    assert str(partial.value) == str(full.value)


@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_file_that_is_edited_in_place_is_read_again(tmp_path, is_new_process):
    with turnlog.open(f"jsonl://{tmp_path}") as store, turnlog.open(f"jsonl://{tmp_path}") as fresh:
        with store.create("s") as writer:
            writer.extend(turns(200))
        path = Path(store.stat("s").location)
        with path.open("r+b") as file:
            file.seek(path.read_bytes().index(b'{"turn":100}'))
            file.write(b'{"turn":900}')
        with pytest.raises(turnlog.CorruptLogError, match="next turn"):
            (fresh if is_new_process else store).messages("s", last=1)


def test_a_backend_without_the_optional_methods_gives_the_same_answers(store, frequent, monkeypatch):
    for name in ("labels", "checkpoints", "index"):
        monkeypatch.setattr(store._backend, name, None)
    store.create("s").close()
    for number in range(6):
        say(store, "s", number, system=f"Prompt {number}", calls=2)
    assert_partial_reads_agree(store, "s", random.Random(0))
    assert [summary.id for summary in store.find()] == ["s"]
    with pytest.raises(turnlog.BackendError, match="cannot keep labels"):
        store.label("s", {"user": "7"})


def test_asking_for_what_is_not_there(store):
    plant(store, "s", 4, turn(1))
    with pytest.raises(turnlog.SessionNotFoundError, match="no visible message"):
        store.messages("s", before="nope")
    with pytest.raises(ValueError, match="number of messages"):
        store.messages("s", last=-1)


def test_a_checkpoint_made_under_other_rules_is_ignored(store, location, monkeypatch, whole_reads):
    with store.create("s") as writer:
        writer.extend(turns(20))

    def reads_it_all():
        with turnlog.open(location) as fresh:
            ids = whole_reads(fresh)
            assert fresh.cursor("s").next_seq == len(turns(20))
        return bool(ids)

    assert not reads_it_all()
    monkeypatch.setattr(snapshot, "RULES_VERSION", "later")
    assert reads_it_all()
    with turnlog.open(location) as later:
        later.upgrade("s")
    assert not reads_it_all()


def test_an_adapters_events_that_are_marked_ignorable_are_messages_in_both_reads(store):
    asyncio.run(TurnlogSession(store, "model").add_items([{"role": "user", "content": "hi"}]))
    event = store.read("model").events[-1]
    with store.create("s") as writer:
        writer.extend([{"type": event.type, "data": event.data, "ignorable": True}] * 3)
    assert store.messages("s") == store.read("s").messages() != []


def test_a_users_block_that_only_looks_like_a_call_is_passed_over(store):
    message = {"id": "u", "role": "user", "source": {"kind": "user"}, "content": [{"type": "tool-call", "id": []}]}
    with store.create("s") as writer:
        writer.append("user/message", message)
    assert store.messages("s", last=1) == [message]


def test_a_negative_seq_is_never_taken_for_a_folded_range(store):
    operation = {"op": "replace", "startSeq": -6, "endSeq": 3}
    with store.create("s") as writer:
        writer.extend(turns(20))
        with pytest.raises(turnlog.InvalidEventError, match="startSeq is -6"):
            writer.append("user/message", turn(2)[2]["data"], surface_op=operation, source_event_seqs=[3])


def test_a_new_reader_does_not_read_what_a_compaction_has_replaced(tmp_path):
    with turnlog.open(tmp_path) as store:
        plant(store, "s", 4, [])
        events = turns(1000)
        for start in range(0, len(events), 50):
            grow(store, "s", rows(events[start : start + 50], start))
        store.upgrade("s")
    with turnlog.open(tmp_path) as store, store.resume("s") as writer:
        writer.compact("summary", keep_last=4)
    with turnlog.open(tmp_path) as store, counting_rows(store) as reads:
        assert store.messages("s", last=1)[-1]["id"] == "r1000"
    assert reads.rows < 2000
