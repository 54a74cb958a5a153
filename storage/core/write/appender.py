"""Appending at an expected position, for callers that can hold no lock between calls."""

import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress

from turnlog.backends import Claim
from turnlog.core.follow.cache import StateCache
from turnlog.core.follow.state import LogState
from turnlog.core.write.writer import LogWriter, make_appendable
from turnlog.format.current import Draft
from turnlog.format.errors import WriteConflictError, error_context
from turnlog.format.event import Event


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
        self._mutex = threading.Lock()

    def append(self, session_id: str, events: Iterable[Draft], at: int) -> list[Event]:
        """Add one batch if the log has exactly `at` events."""
        if not isinstance(at, int):  # Reported as a conflict, it would have the caller try again for ever.
            raise ValueError(f"at is a number of events, not {at!r}")
        cache, drafts = self._cache, list(events)
        backend = cache.sessions.backend
        with self._mutex:
            turnstile = self._turnstiles.setdefault(session_id, _Turnstile())
        with turnstile.lock, error_context(session_id, backend.location), backend.claim(session_id) as claim:
            known = cache.get(session_id)
            mark = known.writers_mark if known and known.length == at else None
            if known and mark and drafts:
                # The backend compares revisions, so nothing is looked up first. A conflict may be only a torn tail.
                with suppress(WriteConflictError):
                    return self._append(claim, LogState.restore(cache.sessions, known), drafts)
            entry = cache.sessions.entry(session_id)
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
            return self._append(claim, state, drafts)

    def _append(self, claim: Claim, state: LogState, drafts: list[Draft]) -> list[Event]:
        writer = LogWriter(self._cache, claim, state)
        events = writer.append_lines(writer.encode(drafts))
        writer.save()
        return events


def _conflict(count: int, at: int) -> WriteConflictError:
    how = "it is another of the same length" if count == at else f"it has {count} events, and this writer knows of {at}"
    return WriteConflictError(f"another writer has changed the log: {how}", hint="Read it again first")
