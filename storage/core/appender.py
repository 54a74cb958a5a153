"""Appending at an expected position, for callers that can hold no lock between calls."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from turnlog.backends import Claim, Entry
from turnlog.core.append import AppendState
from turnlog.core.read import OpenLog, SessionReader
from turnlog.core.rewrite import needs_rewriting
from turnlog.format.current import Draft
from turnlog.format.errors import InvalidEventError, WriteConflictError, error_context
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION

# A server sees sessions without end. One that has dropped out costs one more reading of its log.
REMEMBERED_SESSIONS = 4096

_T = TypeVar("_T")


class LruCache(Generic[_T]):
    """A value for each of the sessions used most recently, made from its id when there is none."""

    def __init__(self, make: Callable[[str], _T]) -> None:
        self._make = make
        self._values: OrderedDict[str, _T] = OrderedDict()
        self._mutex = threading.Lock()

    def __getitem__(self, session_id: str) -> _T:
        with self._mutex:
            if session_id not in self._values:
                self._values[session_id] = self._make(session_id)
            self._values.move_to_end(session_id)
            if len(self._values) > REMEMBERED_SESSIONS:
                self._values.popitem(last=False)
            return self._values[session_id]


class _Slot:
    def __init__(self) -> None:
        self.mutex = threading.Lock()
        self.tip: AppendState | None = None
        # A write that the backend refuses spoils the tip, and so costs a reading of the whole log. Once another
        # writer has been met, it is cheaper to look for its events before each write.
        self.is_contended = False


class Appender:
    """Remembers where each session's log ended, so that an append costs the same however long the log is."""

    def __init__(self, logs: SessionReader) -> None:
        self._logs = logs
        self._slots = LruCache(lambda session_id: _Slot())

    def append(self, session_id: str, events: Iterable[Draft], at: int) -> list[Event]:
        backend, drafts, slot = self._logs.backend, list(events), self._slots[session_id]
        with slot.mutex, error_context(session_id, backend.location), backend.claim(session_id) as claim:
            tip, slot.tip = slot.tip, None
            if tip and tip.next_seq == at and drafts and not slot.is_contended:
                try:
                    return _append(slot, tip, claim, drafts)
                except WriteConflictError:
                    pass  # Perhaps only a crashed writer's torn tail. The log will tell.
            slot.is_contended = slot.is_contended or tip is not None
            expected = tip.mark if tip and tip.next_seq == at else None
            if tip is None or not tip.catch_up():
                self._check_before_upgrading(session_id, at)
                tip = AppendState.prepare(self._logs, claim, session_id)
            if tip.next_seq != at or expected not in (None, tip.mark):
                slot.tip = tip
                raise _conflict(tip.next_seq, at)
            return _append(slot, tip, claim, drafts)

    def take_over(self, entry: Entry, log: OpenLog) -> None:
        """Go on from a log that the caller has just read through with every check, to save reading it again."""
        if entry.backups or log.torn_tail or needs_rewriting(log):
            return  # `AppendState.prepare` may have work to do under the lock.
        slot = self._slots[entry.id]
        with slot.mutex:
            slot.tip = AppendState(self._logs, log.restoration.validator, log.reader.log.revision)

    def _check_before_upgrading(self, session_id: str, at: int) -> None:
        """An append at the wrong position must not take an old log away from the harness that is using it."""
        if self._logs.entry(session_id).inspection.version != CURRENT_VERSION:
            log = self._logs.check(session_id)
            if log.restoration.validator.next_seq != at:
                raise _conflict(log.restoration.validator.next_seq, at)


def _conflict(count: int, at: int) -> WriteConflictError:
    how = "it is another of the same length" if count == at else f"it has {count} events, and this writer knows of {at}"
    return WriteConflictError(f"another writer has changed the log: {how}. Read it again first")


def _append(slot: _Slot, tip: AppendState, claim: Claim, drafts: list[Draft]) -> list[Event]:
    """The tip is kept unless the storage has failed or the append was interrupted."""
    try:
        appended = tip.append(claim, drafts)
    except InvalidEventError:
        slot.tip = tip
        raise
    slot.tip = tip
    return appended
