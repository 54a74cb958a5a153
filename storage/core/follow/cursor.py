"""Following a session's events as they come, and looking back from there."""

import time
from collections.abc import Iterator
from itertools import islice, repeat

from turnlog.backends import Header
from turnlog.core.follow.cache import StateCache
from turnlog.core.follow.ranges import parse_known_row
from turnlog.core.follow.state import LogState
from turnlog.format.errors import error_context
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.session import TornTail

_FIRST_WINDOW_ROWS = 32
_WIDEST_WINDOW_ROWS = 4096


class Cursor:
    """A place in one session's events, from `Store.cursor`. It holds no lock and needs no closing.

    One thread uses it at a time. After an error, make a new one.
    """

    def __init__(self, cache: StateCache, session_id: str, start: int | None) -> None:
        if start is not None and not isinstance(start, int):
            raise ValueError(f"start is the seq of an event, not {start!r}")
        entry = cache.sessions.entry(session_id)
        with error_context(session_id, entry.live.location):
            if start is None:
                known: LogState | None = cache.at_end(entry)
            else:
                # Every row is wanted from seq 0, so a checkpoint would save nothing.
                known = cache.at_end_if_cheap(entry) if start > 0 else None
        self._cache = cache
        self._state = known or LogState(cache.sessions, entry.inspection.require())
        self._location = entry.live.location
        self.next_seq = self._state.next_seq if start is None else max(start, 0)  # Of the next event that `read` gives.

    @property
    def header(self) -> Header:
        """The session's header."""
        return self._state.validator.header

    @property
    def seed_length(self) -> int:
        """How many leading events are inherited from a parent, as far as the log has been read."""
        return self._state.validator.cut or 0

    @property
    def torn_tail(self) -> TornTail | None:
        """The unfinished end that was left out when the log was last read, unless a writer is still at it."""
        state = self._state
        if not state.unfinished_bytes or state.sessions.is_being_written(state.id, str(state.revision)):
            return None
        return TornTail(state.unfinished_bytes)

    def read(self) -> Iterator[Event]:
        """The events from `next_seq` to the log's present end, by any writer. There may be none.

        Raises `WriteConflictError` if the log has been replaced, as by an upgrade, a repair or a rollback.
        """
        with error_context(self._state.id, self._location):
            for event in self._state.events(self.next_seq):
                self.next_seq = event.seq + 1
                yield event
            if self._state.last_snapshot is None:
                self._cache.keep(self._state)  # So that an append which follows need not read the log again.
            elif self._state.is_appendable:
                self._state.snapshot()  # Otherwise a cursor's memory would grow with the log.

    def earlier(self) -> Iterator[Event]:
        """The events before `next_seq`, the latest first. The log is read only as far back as they are asked for."""
        with error_context(self._state.id, self._location):
            if self._state.next_seq < self.next_seq:
                self._state.catch_up()
            yield from events_backwards(self._state, min(self.next_seq, self._state.next_seq))

    def __repr__(self) -> str:
        return f"Cursor(id={self._state.id!r}, next_seq={self.next_seq})"


def follow(cursor: Cursor) -> Iterator[Event]:
    """The events from the cursor on, waiting for new ones without end."""
    intervals = poll_intervals()
    while True:
        for event in cursor.read():
            intervals = poll_intervals()
            yield event
        time.sleep(next(intervals))


def poll_intervals() -> Iterator[float]:
    """How long `watch` waits before each look, in seconds: briefly after an event, and longer while nothing comes."""
    yield from (0.01, 0.02, 0.05, 0.05, 0.1, 0.1)
    yield from repeat(0.25)


def events_backwards(state: LogState, end: int) -> Iterator[Event]:
    """The checked events before seq `end`, the latest first, read in windows that grow."""
    if state.stored_header.version != CURRENT_VERSION:  # An old log can only be converted from its start.
        yield from reversed(list(islice(state.events(0), end)))
        return
    width = _FIRST_WINDOW_ROWS
    while end > 0:
        first = state.ranges.point_before(max(end - width, 0)).seq  # The rows from there on are read in any case.
        lines = list(state.ranges.lines(first, end - 1))
        for seq in range(end - 1, first - 1, -1):
            row = parse_known_row(line := lines.pop(), seq)
            yield Event(row["type"], seq, row["time"], line)
        end, width = first, min(4 * width, _WIDEST_WINDOW_ROWS)
