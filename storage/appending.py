"""Appending at an expected position, for callers that can hold no lock between calls."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from turnlog.format.errors import WriteConflictError, about
from turnlog.format.event import Event
from turnlog.format.v4.drafts import Draft
from turnlog.reading import Logs
from turnlog.tip import Tip

# A server sees sessions without end. One that has dropped out costs one more reading of its log.
REMEMBERED_SESSIONS = 4096


class _Slot:
    def __init__(self) -> None:
        self.mutex = threading.Lock()
        self.tip: Tip | None = None


class Appender:
    """Remembers where each session's log ended, so that an append costs the same however long the log is."""

    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._slots: OrderedDict[str, _Slot] = OrderedDict()
        self._mutex = threading.Lock()

    def append(self, session_id: str, events: Iterable[Draft], at: int) -> list[Event]:
        backend, drafts, slot = self._logs.backend, list(events), self._slot(session_id)
        with slot.mutex, about(session_id, backend.location), backend.claim(session_id) as claim:
            tip, slot.tip = slot.tip, None
            if tip and tip.next_seq == at and drafts:
                try:
                    appended = tip.append(claim, drafts)
                except WriteConflictError:
                    pass  # Perhaps only a crashed writer's torn tail. The log will tell.
                else:
                    slot.tip = tip
                    return appended
            expected = tip.mark if tip and tip.next_seq == at else None
            if tip is None or not tip.catch_up():
                tip = Tip.prepare(self._logs, claim, session_id)
            if tip.next_seq != at or expected not in (None, tip.mark):
                slot.tip = tip
                raise WriteConflictError(
                    f"another writer has changed the log: it has {tip.next_seq} events, and this writer knows of {at}. "
                    "Read it again first"
                )
            appended = tip.append(claim, drafts)
            slot.tip = tip
            return appended

    def _slot(self, session_id: str) -> _Slot:
        with self._mutex:
            slot = self._slots.setdefault(session_id, _Slot())
            self._slots.move_to_end(session_id)
            if len(self._slots) > REMEMBERED_SESSIONS:
                self._slots.popitem(last=False)
            return slot
