"""Appending at an expected position, for callers that can hold no lock between calls."""

import threading
import weakref
from collections.abc import Iterable

from turnlog.backends import Claim
from turnlog.core.follow.state import LogState
from turnlog.core.follow.states import LogStates
from turnlog.core.write.append import AppendState, make_appendable
from turnlog.format.current import Draft
from turnlog.format.errors import InvalidEventError, WriteConflictError, error_context
from turnlog.format.event import Event


class _Turnstile:
    """A lock that can be referred to weakly, which Python 3.11's own cannot on every system."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


class Appender:
    """Carries out `Store.append`."""

    def __init__(self, states: LogStates) -> None:
        self._states = states
        # Threads wait for each other here. At the session's lock, all but one would be refused.
        self._turnstiles: weakref.WeakValueDictionary[str, _Turnstile] = weakref.WeakValueDictionary()
        self._mutex = threading.Lock()

    def append(self, session_id: str, events: Iterable[Draft], at: int) -> list[Event]:
        """Add one batch if the log has exactly `at` events."""
        if not isinstance(at, int):  # Reported as a conflict, it would have the caller try again for ever.
            raise ValueError(f"at is a number of events, not {at!r}")
        backend, drafts = self._states.sessions.backend, list(events)
        with self._mutex:
            turnstile = self._turnstiles.setdefault(session_id, _Turnstile())
        with turnstile.lock, error_context(session_id, backend.location), backend.claim(session_id) as claim:
            expected_mark = None
            if state := self._states.take_remembered(session_id):
                if state.next_seq == at and state.is_writers:
                    expected_mark = state.mark
                if expected_mark and drafts:
                    try:
                        return self._append(claim, state, drafts)
                    except WriteConflictError:
                        # Perhaps only a crashed writer's torn tail. The log will tell.
                        self._states.give_back(state.at_last_checkpoint())
                else:
                    self._states.give_back(state)

            entry = self._states.sessions.entry(session_id)
            state = self._states.take(entry)
            if state.next_seq != at or expected_mark not in (None, state.mark):
                self._states.give_back(state)
                raise _conflict(state.next_seq, at)
            if not state.is_appendable:
                # An append that is refused must not rewrite the log, which a harness may be using.
                AppendState(state).rehearse(drafts)
            state = make_appendable(self._states, claim, entry, state if state.is_appendable else None)
            if state.next_seq != at:
                raise _conflict(state.next_seq, at)
            return self._append(claim, state, drafts)

    def _append(self, claim: Claim, state: LogState, drafts: list[Draft]) -> list[Event]:
        end = AppendState(state)
        try:
            events = end.append(claim, drafts)
        except InvalidEventError:
            self._states.give_back(end.state)
            raise
        end.finish(self._states, claim)
        return events


def _conflict(count: int, at: int) -> WriteConflictError:
    how = "it is another of the same length" if count == at else f"it has {count} events, and this writer knows of {at}"
    return WriteConflictError(f"another writer has changed the log: {how}", hint="Read it again first")
