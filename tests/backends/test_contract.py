"""The size of the contract, and a backend that has only its required methods."""

import inspect
import secrets
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import turnlog
from turnlog.backends import (
    Backend,
    Claim,
    ConfigError,
    Entry,
    LogReader,
    SessionExistsError,
    SessionNotFoundError,
    StoredLog,
    WriteConflictError,
    error_context,
    inspect_header,
    registry,
    resolve,
    slices,
    tail_name,
    whole_rows,
)
from turnlog.backends.testing import InProcessConformance

EXAMPLES = Path(__file__).parents[2] / "examples/sessions"
STORES = {}  # From a URL to its sessions, by id.
MUTEX = threading.RLock()


@dataclass(frozen=True)
class Log:
    header_line: bytes
    rows: bytes
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    modified: float = field(default_factory=time.time)

    @property
    def revision(self):
        return f"{self.name}:{len(self.rows)}"

    def describe(self):
        return StoredLog(
            self.name, inspect_header(self.header_line).version, "minimal", len(self.rows), self.modified, self.revision
        )


@dataclass
class Session:
    live: Log
    backups: list = field(default_factory=list)
    tails: dict = field(default_factory=dict)
    fork: object = None
    notes: bytes = b""


class Reader(LogReader):
    """It gives no positions."""

    def __init__(self, session_id, log, start=0):
        super().__init__(session_id, log.describe(), log.header_line)
        self._rows = log.rows[start:]

    def blocks(self):
        yield from whole_rows(slices(self._rows))

    def close(self):
        pass


class MinimalBackend(Backend):
    """It has no locks and no optional ability."""

    def __init__(self, url, options):
        self.location = url

    def exists(self):
        return self.location in STORES

    def list(self):
        with MUTEX:
            return [self.stat(session_id) for session_id in self._sessions()]

    def stat(self, session_id):
        with MUTEX:
            it = self._session(session_id)
            backups, inspection = tuple(log.describe() for log in it.backups), inspect_header(it.live.header_line)
            return Entry(session_id, inspection, it.live.describe(), backups, tuple(it.tails), it.fork, it.notes)

    def read(self, session_id, *, backup=None, after=None):
        with MUTEX, error_context(session_id, self.location):
            session = self._session(session_id)
            log = session.live if backup is None else {log.name: log for log in session.backups}.get(backup)
            if log is None:
                raise SessionNotFoundError("there is no such backup")
            name, _, start = (after or f"{log.name}:0").partition(":")
            if name != log.name or int(start) > len(log.rows):
                raise WriteConflictError("its log has been replaced")
            return Reader(session_id, log, int(start))

    def read_tail(self, session_id, name):
        if name not in (tails := self._session(session_id).tails):
            raise SessionNotFoundError("there is no such tail")
        return tails[name]

    def claim(self, session_id, *, creating=None):
        if creating is None:
            self._session(session_id)
        elif session_id in STORES.setdefault(self.location, {}):
            raise SessionExistsError("the id is taken")
        return MinimalClaim(self._sessions(), session_id)

    def close(self):
        pass

    def _sessions(self):
        if not self.exists():
            raise ConfigError("there is no store", location=self.location)
        return STORES[self.location]

    def _session(self, session_id):
        if session_id not in self._sessions():
            raise SessionNotFoundError("there is no such session", session_id=session_id, location=self.location)
        return self._sessions()[session_id]


class MinimalClaim(Claim):
    def __init__(self, sessions, session_id):
        self._sessions, self._id, self._staged = sessions, session_id, {}
        self._last_seen = self._live()

    def append(self, rows, at):
        with MUTEX:
            if not (log := self._live()) or log.revision != at:
                raise WriteConflictError("its log has changed")
            self._last_seen = self._sessions[self._id].live = Log(log.header_line, log.rows + rows, log.name)
            return self._last_seen.revision

    def stage(self, header_line, blocks):
        log = Log(header_line, b"".join(blocks))
        self._staged[log.name] = log
        return log.describe()

    def read_staged(self, log):
        return Reader(self._id, self._staged[log.name])

    def commit(self, change):
        with MUTEX:
            old = self._sessions.get(self._id) or Session(None)
            self._last_seen, backups = resolve(change, old.live, old.backups, self._staged.values())
            tails = old.tails | {tail_name(tail): tail for tail in change.tails}
            self._sessions[self._id] = Session(self._last_seen, backups, tails, change.fork, change.notes)
            for log in (self._last_seen, *backups):
                self._staged.pop(log.name, None)

    def delete(self):
        with MUTEX:
            if self._live() not in (None, self._last_seen):
                raise WriteConflictError("its log has changed")
            self._sessions.pop(self._id, None)

    def release(self):
        self._staged.clear()

    def _live(self):
        return self._sessions[self._id].live if self._id in self._sessions else None


@pytest.fixture
def minimal(monkeypatch):
    monkeypatch.setitem(registry._BUILT_IN, "minimal", f"{__name__}:MinimalBackend")
    yield "minimal://store"
    STORES.clear()


def public_members(cls):
    return {name for name in (*vars(cls), *inspect.get_annotations(cls)) if not name.startswith("_")}


def test_the_contract_has_at_most_twenty_two_members():
    assert Backend.__abstractmethods__ | Claim.__abstractmethods__ < public_members(Backend) | public_members(Claim)
    assert len(public_members(Backend)) + len(public_members(Claim)) <= 22


def test_the_minimal_backend_has_only_the_required_methods():
    assert public_members(MinimalBackend) == Backend.__abstractmethods__
    assert public_members(MinimalClaim) == Claim.__abstractmethods__


class TestMinimal(InProcessConformance):
    locks = False

    @pytest.fixture
    def location(self, minimal):
        return minimal

    def plant(self, location, session_id, version, header_line, body):
        STORES.setdefault(location, {})[session_id] = Session(Log(header_line, body))


def test_a_store_on_it_gives_the_answers_of_any_other(minimal):
    def answers(store):
        with turnlog.open(EXAMPLES) as source:
            assert turnlog.copy(source, store).ok
        assert turnlog.upgrade(store).ok
        for number in range(30):
            with store.create("chat", exist_ok=True) as writer, writer.turn() as turn:
                turn.user(f"Question {number}")
                turn.assistant(f"Answer {number}")
        store.fork("chat", child_id="fork")
        store.delete("chat")
        assert turnlog.verify(store).ok
        return {
            found.id: (
                [message["content"] for message in store.messages(found.id, last=3)],
                [info.id for info in store.subagents(found.id)],
            )
            for found in store.find()
        }

    with turnlog.open(minimal) as store, turnlog.open("memory://") as reference:
        assert answers(store) == answers(reference) != {}


def test_a_store_on_it_refuses_labels_and_attachments_and_makes_nothing(minimal):
    with turnlog.open(minimal) as store:
        with store.create("s") as writer, pytest.raises(turnlog.BackendError, match="cannot store attachments"):
            writer.attach(b"content", name="a.txt")
        for call in (lambda: store.label("s", {"user": "7"}), lambda: store.create("t", labels={"user": "7"})):
            with pytest.raises(turnlog.BackendError, match="cannot keep labels"):
                call()
        assert [info.id for info in store.list()] == ["s"]
