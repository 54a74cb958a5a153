"""Random operations on a real store, beside a model in memory."""

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import turnlog
from tests.support.logs import note, plant_old, turn
from turnlog.backends.contract import create_store

pytestmark = pytest.mark.slow

IDS = st.sampled_from(["a", "B", "c/.."])
PAYLOADS = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53) + 1, 2**53 - 1) | st.text(max_size=5) | st.just("\ud83d"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
MARKER = ("session/end-seed", None)


def outline(events):
    """What the model keeps of each event."""
    return [(event["type"], event["data"] if event.get("ignorable") else None) for event in events]


class Log:
    def __init__(self, events=(), *, version=4, seed_length=0, cwd="/work"):
        self.events, self.version, self.seed_length, self.cwd = list(events), version, seed_length, cwd

    def replaced(self, cwd=None):
        return Log(self.events, seed_length=self.seed_length, cwd=cwd or self.cwd)

    def since(self, kind):
        """The types from the last event of a type on, or none if there is no such event."""
        kinds = [each for each, _ in self.events]
        return kinds[len(kinds) - 1 - kinds[::-1].index(kind) :] if kind in kinds else []

    def closers(self):
        in_turn = self.since("turn/start")
        pairs = [("assistant/message", "tool/result"), ("step/start", "step/end"), ("turn/start", "turn/end")]
        return [(end, None) for start, end in pairs if start in in_turn and end not in in_turn]


class Sessions(RuleBasedStateMachine):
    def __init__(self, location):
        super().__init__()
        self.location, self.store = location, turnlog.open(location)
        create_store(self.store._backend)
        self.logs = {}  # By id: the backups, oldest first, and then the live log.

    def teardown(self):
        turnlog.delete(self.store, [info.id for info in self.store.list()])
        self.store.close()

    def some(self, data):
        return data.draw(st.sampled_from(sorted(self.logs)))

    def make_current(self, session_id):
        logs = self.logs[session_id]
        if logs[-1].version < 4:
            logs.append(logs[-1].replaced())
        return logs[-1]

    @rule(session_id=IDS, is_old=st.booleans())
    def create(self, session_id, is_old):
        if session_id in self.logs:
            with pytest.raises(turnlog.SessionExistsError):
                self.store.create(session_id)
        elif is_old:
            plant_old(self.store, session_id)
            self.logs[session_id] = [Log(outline(turn(1)), version=0)]
        else:
            self.store.create(session_id, cwd="/work").close()
            self.logs[session_id] = [Log()]

    @precondition(lambda self: self.logs)
    @rule(data=st.data(), payload=PAYLOADS, length=st.integers(0, 10), tries_invalid=st.booleans())
    def resume_and_write(self, data, payload, length, tries_invalid):
        log = self.make_current(session_id := self.some(data))
        log.events += log.closers()
        log.events += [] if log.events[-1:] == [MARKER] else [MARKER]
        batch = [note(payload), *turn(1 + log.events.count(("turn/start", None)))[:length]]
        with self.store.resume(session_id) as writer:
            if tries_invalid:
                with pytest.raises(turnlog.InvalidEventError):
                    writer.extend([*batch, {"type": "turn/start", "data": {"turn": 0}}])
            writer.extend(batch)
        log.events += outline(batch)

    @precondition(lambda self: self.logs)
    @rule(data=st.data(), payload=PAYLOADS, is_stale=st.booleans())
    def append_at_position(self, data, payload, is_stale):
        log = self.make_current(session_id := self.some(data))
        self.store.upgrade(session_id)
        if is_stale:
            with pytest.raises(turnlog.WriteConflictError):
                self.store.append(session_id, [note(payload)], at=len(log.events) + 1)
        else:
            self.store.append(session_id, [note(payload)], at=len(log.events))
            log.events += outline([note(payload)])

    @precondition(lambda self: self.logs)
    @rule(data=st.data(), child_id=IDS)
    def fork(self, data, child_id):
        source = self.logs[session_id := self.some(data)][-1]
        if source.events and child_id not in self.logs:
            at = data.draw(st.integers(0, len(source.events) - 1))
            self.store.fork(session_id, at, child_id)
            child = Log([*source.events[: at + 1], MARKER], seed_length=at + 1, cwd=source.cwd)
            child.events += child.closers()
            self.logs[child_id] = [child]

    @precondition(lambda self: self.logs)
    @rule(data=st.data(), cwd=st.sampled_from(["/work", "/other"]))
    def move(self, data, cwd):
        logs = self.logs[session_id := self.some(data)]
        assert self.store.move(session_id, cwd) == (cwd != logs[-1].cwd)
        logs += [logs[-1].replaced(cwd)] if cwd != logs[-1].cwd else []

    @precondition(lambda self: any(len(logs) > 1 for logs in self.logs.values()))
    @rule(data=st.data())
    def roll_back(self, data):
        session_id = data.draw(st.sampled_from([each for each, logs in sorted(self.logs.items()) if len(logs) > 1]))
        logs = self.logs[session_id]
        index = data.draw(st.integers(0, len(logs) - 2))
        self.store.rollback(session_id, self.store.backups(session_id)[index].name, force=True)
        logs.append(logs.pop(index))

    @precondition(lambda self: self.logs)
    @rule(data=st.data(), backups_only=st.booleans())
    def remove(self, data, backups_only):
        session_id = self.some(data)
        if backups_only:
            *backups, live = self.logs[session_id]
            names = [backup.name for backup in self.store.backups(session_id)]
            outcome = turnlog.free_backups(self.store, [session_id])[session_id]
            kept = [log for name, log in zip(names, backups, strict=True) if name not in outcome.backups]
            assert outcome.ok
            assert all(log in kept for log in backups if log.events != live.events[: len(log.events)])
            self.logs[session_id] = [*kept, live]
        else:
            self.store.delete(session_id)
            del self.logs[session_id]

    @rule()
    def reopen(self):
        self.store.close()
        self.store = turnlog.open(self.location)

    @invariant()
    def agrees(self):
        assert [info.id for info in self.store.list()] == sorted(self.logs)
        for session_id, (*backups, log) in self.logs.items():
            session = self.store.read(session_id, recovery="strict")
            assert outline(event.to_dict() for event in session.events) == log.events
            assert (session.stored_version, session.seed_length) == (log.version, log.seed_length)
            assert session.header.cwd == log.cwd
            assert [(each.version, each.changed) for each in self.store.backups(session_id)] == [
                (each.version, False) for each in backups
            ]


def test_a_store_behaves_as_the_model_does(any_location):
    examples = 3 if any_location.startswith("s3") else 25  # Every request to the mock server takes its time.
    run_state_machine_as_test(
        lambda: Sessions(any_location),
        settings=settings(max_examples=examples, stateful_step_count=20, phases=[Phase.generate]),
    )
