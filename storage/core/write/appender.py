"""Appending at an expected position, for callers that can hold no lock between calls."""

import copy
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress

from turnlog.backends import Claim
from turnlog.core.follow.cache import StateCache
from turnlog.core.follow.cursor import Cursor
from turnlog.core.follow.ranges import replaced
from turnlog.core.follow.snapshot import Mark, Snapshot
from turnlog.core.follow.state import LogState
from turnlog.core.write.writer import LogWriter, make_appendable
from turnlog.format.attachments import find_references
from turnlog.format.current import Draft
from turnlog.format.errors import SessionNotFoundError, WriteConflictError, error_context
from turnlog.format.event import Event

_SPARE_STATES = 256


class _Turnstile:
    """A lock that can be referred to weakly, which Python 3.11's own cannot on every system."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


class Appender:
    """Carries out `Store.append`."""

    def __init__(self, cache: StateCache) -> None:
        self._cache = cache
        # Threads wait for each other here. At the session's lock, all but one would be refused.
        self._turnstiles: weakref.WeakValueDictionary[str, _Turnstile] = weakref.WeakValueDictionary()
        # The state after each session's last append. The next append takes it, instead of restoring a snapshot.
        self._spare_states: dict[str, LogState] = {}
        self._mutex = threading.Lock()

    def over(self, cache: StateCache) -> "Appender":
        """The appender of a scoped store. Its threads wait at the same turnstiles."""
        scoped = copy.copy(self)
        scoped._cache = cache
        return scoped

    def append(self, session_id: str, events: Iterable[Draft], at: int | Cursor) -> list[Event]:
        """Add one batch if the log has exactly `at` events, or is still as a cursor at its end last saw it."""
        if isinstance(at, int):
            stored, state = self._append_at(session_id, list(events), at, None)
            with self._mutex:
                if len(self._spare_states) >= _SPARE_STATES:
                    self._spare_states.clear()
                self._spare_states[session_id] = state
            return stored
        if not isinstance(at, Cursor) or at.header.id != session_id:
            # Reported as a conflict, it would have the caller try again for ever.
            raise ValueError(f"at is a number of events or a cursor of this session, not {at!r}")
        stored, state = self._append_at(session_id, list(events), at.next_seq, at)
        at._move_to(state)
        return stored

    def _append_at(
        self, session_id: str, drafts: list[Draft], at: int, cursor: Cursor | None
    ) -> tuple[list[Event], LogState]:
        """Returns the events, and the state after them."""
        cache, seen = self._cache, cursor._state if cursor else None
        backend = cache.sessions.backend
        with self._mutex:
            turnstile = self._turnstiles.setdefault(session_id, _Turnstile())
        with turnstile.lock, error_context(session_id, backend.location):
            known = cache.get(session_id) if seen is None else _snapshot_of(seen)
            mark = known.writers_mark if known and known.length == at else None
            if known and mark and drafts:
                # The backend compares revisions, so nothing is looked up first. A conflict may be only a torn tail.
                direct = backend.access.direct
                claim = direct.unlocked(session_id, {}) if direct else backend.claim(session_id)
                with claim, suppress(WriteConflictError, SessionNotFoundError):
                    writer = LogWriter(cache, claim, self._state_at(session_id, known, cursor))
                    lines = writer.encode(drafts)
                    # Only the lock keeps a job from freeing an attachment between its hold and the rows that need it.
                    if not direct or not any(find_references(b"".join(lines))):
                        return _append(writer, lines)
            with backend.claim(session_id) as claim:
                writer = LogWriter(cache, claim, self._look_up(claim, session_id, drafts, at, seen, mark))
                return _append(writer, writer.encode(drafts))

    def _state_at(self, session_id: str, snapshot: Snapshot, cursor: Cursor | None) -> LogState:
        """A state that the append may spoil. Restoring one costs a sixth of an append, so a spare one comes first."""
        sessions = self._cache.sessions
        spare = cursor._give_up_state(snapshot) if cursor else self._spare_states.pop(session_id, None)
        if spare and spare.last_snapshot is snapshot and spare.sessions is sessions:
            return spare
        return LogState.restore(sessions, snapshot)

    def _look_up(
        self, claim: Claim, session_id: str, drafts: list[Draft], at: int, seen: LogState | None, mark: Mark | None
    ) -> LogState:
        """The state at the log's end, ready for the drafts. Raises if that end is not the one that the caller knows."""
        cache = self._cache
        entry = cache.sessions.entry(session_id)
        if seen and seen.revision != entry.live.revision:
            raise replaced()
        state = cache.at_end(entry)
        if state.next_seq != at or mark not in (None, state.mark):
            raise _conflict(state.next_seq, at)
        if not state.is_appendable:
            # An append that is refused must not rewrite the log, which a harness may be using.
            rehearsal = LogWriter(cache, claim, state)
            rehearsal.check(rehearsal.encode(drafts))
        state = make_appendable(cache, claim, entry, state if state.is_appendable else None)
        if state.next_seq != at:
            raise _conflict(state.next_seq, at)
        return state


def _append(writer: LogWriter, lines: list[bytes]) -> tuple[list[Event], LogState]:
    events = writer.append_lines(lines)
    writer.save()
    return events, writer.state


def _snapshot_of(state: LogState) -> Snapshot | None:
    return state.snapshot() if state.is_appendable else None


def _conflict(count: int, at: int) -> WriteConflictError:
    how = "it is another of the same length" if count == at else f"it has {count} events, and this writer knows of {at}"
    return WriteConflictError(f"another writer has changed the log: {how}", hint="Read it again first")
