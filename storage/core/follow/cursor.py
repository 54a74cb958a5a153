"""Following a session's events as they come, and looking back from there."""

import operator
from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec

from turnlog.backends import Header
from turnlog.core.follow.cache import StateCache
from turnlog.core.follow.ranges import parse_known_row
from turnlog.core.follow.snapshot import Snapshot
from turnlog.core.follow.state import LogState
from turnlog.format.errors import error_context
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.session import TornTail

_FIRST_WINDOW_ROWS = 32
_WIDEST_WINDOW_ROWS = 4096
_LEAST_SKIPPED_ROWS = 128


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
        self._known: LogState | Snapshot = known or LogState(cache.sessions, entry.inspection.require())
        self._open_reads = 0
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
            self._open_reads += 1
            try:
                for event in self._state.events(self.next_seq):
                    self.next_seq = event.seq + 1
                    yield event
            finally:
                self._open_reads -= 1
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

    def at(self, seqs: Sequence[int]) -> Iterator[Event]:
        """The events with these seqs, which ascend and lie before `next_seq`. Only the rows around them are read."""
        state = self._state
        with error_context(state.id, self._location):
            if state.next_seq < self.next_seq:
                state.catch_up()
            end = min(self.next_seq, state.next_seq)
            if not all(map(operator.lt, [-1, *seqs], [*seqs, end])):
                raise ValueError(f"seqs must ascend, and lie between 0 and {end - 1}")
            yield from _events_at(state, seqs)

    def __repr__(self) -> str:
        return f"Cursor(id={self._state.id!r}, next_seq={self.next_seq})"

    @property
    def _state(self) -> LogState:
        if isinstance(self._known, Snapshot):
            self._known = LogState.restore(self._cache.sessions, self._known)
        return self._known

    def _give_up_state(self, snapshot: Snapshot) -> LogState | None:
        """Hand the state to an append, unless a read is using it. If that fails, this snapshot of it is restored."""
        if self._open_reads:
            return None
        state, self._known = self._state, snapshot
        return state

    def _move_to(self, state: LogState) -> None:
        self._known, self.next_seq = state, state.next_seq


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
            yield _known_event(lines.pop(), seq)
        end, width = first, min(4 * width, _WIDEST_WINDOW_ROWS)


def _events_at(state: LogState, seqs: Sequence[int]) -> Iterator[Event]:
    wanted = set(seqs)
    if state.stored_header.version != CURRENT_VERSION:
        yield from (event for event in state.events(0) if event.seq in wanted)
        return
    first = 0
    for end in range(1, len(seqs) + 1):
        # One read goes on for as long as seeking would skip little.
        if end == len(seqs) or (
            seqs[end] - seqs[end - 1] > _LEAST_SKIPPED_ROWS
            and state.ranges.point_before(seqs[end]).seq - seqs[end - 1] > _LEAST_SKIPPED_ROWS
        ):
            for seq, line in enumerate(state.ranges.lines(seqs[first], seqs[end - 1]), seqs[first]):
                if seq in wanted:
                    yield _known_event(line, seq)
            first = end


class _Envelope(msgspec.Struct, gc=False):
    """Decoding only these members makes none of the payload's objects."""

    type: str
    seq: int
    time: int


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


def _known_event(line: bytes, seq: int) -> Event:
    """The event of a line that was checked at this seq. If it is another by now, the log was changed."""
    try:
        if (envelope := _decode_envelope(line)).seq == seq:
            return Event(envelope.type, seq, envelope.time, line)
    except ValueError:  # As for a lone surrogate, which only the slower way takes.
        pass
    row = parse_known_row(line, seq)
    return Event(row["type"], seq, row["time"], line)
