"""What is known of a live log without holding it: where it ends, the state of the rules there, and where to seek.

Writers, cursors and partial reads all follow a log through one `LogState`. A checkpoint is such a state, stored.

Its *anchor* is the last place at which the log was seen to end cleanly, and is where reading goes on. Usually that is
the log's end. Rows that were read before a torn tail lie past the anchor: they are read again, but not checked again.
"""

import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from io import BytesIO
from itertools import islice
from typing import Self, TypeVar

from turnlog.backends import Claim, Header, LogReader
from turnlog.core.age import activity_time
from turnlog.core.follow import checkpoint
from turnlog.core.follow.lookback import NearbyLines
from turnlog.core.follow.seek import START, SeekIndex, SeekPoint
from turnlog.core.read import OpenLog, SessionReader
from turnlog.format import jsontext
from turnlog.format.chain import CHAIN
from turnlog.format.codec import NotJson
from turnlog.format.current import Validator, abridged_lines, parse_abridged
from turnlog.format.errors import TurnlogError, WriteConflictError, error_context
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.restore import Restoration
from turnlog.format.rows import Row
from turnlog.format.shapes import Violation

logger = logging.getLogger(__name__)

# A new checkpoint is due after this many rows or bytes, which is thus the most that a reader has to check again.
CHECKPOINT_ROWS = 64
CHECKPOINT_BYTES = 256 * 1024

_FEW_ROWS = 256  # A look back at more than this many is worth a read of its own.

_Item = TypeVar("_Item", Event, tuple[Row, bytes])


def replaced() -> WriteConflictError:
    """The error for a log that no longer begins with the rows that are known of it."""
    return WriteConflictError("another writer has changed the log", hint="Open it again")


class LogState:
    """Follows one live log as it grows. One thread uses it at a time, and after an error it is of no further use."""

    def __init__(self, sessions: SessionReader, stored_header: Header) -> None:
        """The state before any row has been read."""
        self.sessions = sessions
        self.stored_header = stored_header
        self.validator = Validator(CHAIN.header(stored_header), sessions.event_types)
        self.index = SeekIndex()
        self.nearby_lines = NearbyLines()
        self.revision: str | None = None  # Of the log when it was last read to its end or appended to.
        self.needs_rewriting = stored_header.version < CURRENT_VERSION
        self.has_torn_tail = False
        self.unfinished_bytes = 0  # Of the torn tail and the debris.
        self.has_debris = False  # Whole lines at the end that are no rows.
        self.is_writers = False  # A writer has had it, so the session needs no further preparing for an append.
        self._has_departures = False  # Whether a row before the anchor is in a form that the harness refuses.
        self._anchor = START
        self._checkpoint: bytes | None = None  # The latest that this state has made or was loaded from.
        self._is_checkpoint_stored = False
        self._rows_at_checkpoint = 0
        self._bytes_since_checkpoint = 0

    @classmethod
    def from_checkpoint(cls, sessions: SessionReader, header: Header, stored: bytes, *, is_stored: bool) -> Self | None:
        """The state as of a checkpoint, or None if that does not apply. Whether the log still fits shows on reading."""
        found = checkpoint.decode(stored, header, sessions.event_types)
        if found is None:
            return None
        state = cls(sessions, header)
        state.index, state.revision = SeekIndex(found.points), found.revision
        state._anchor = SeekPoint(Validator.length_of(found.rules), found.revision)
        state._checkpoint, state._is_checkpoint_stored = stored, is_stored
        state._rows_at_checkpoint = state._anchor.seq
        state.validator.restore(found.rules, state.rows)
        return state

    @property
    def id(self) -> str:
        """The session's id."""
        return self.stored_header.id

    @property
    def next_seq(self) -> int:
        """How many rows have been checked."""
        return self.validator.next_seq

    @property
    def mark(self) -> tuple[int, str | None, int]:
        """Tells this log from one of the same length that has taken its place."""
        return self.stored_header.created_at, self.validator.last_type, self.validator.last_time

    @property
    def is_appendable(self) -> bool:
        """Whether the log is in the current format and has nothing after its last row."""
        return self.revision is not None and not self.needs_rewriting and not self.has_torn_tail

    @property
    def is_saved(self) -> bool:
        """Whether the backend has the latest checkpoint, or the log is too short to need one."""
        return self._checkpoint is None or self._is_checkpoint_stored

    def copy(self) -> "LogState":
        """A state of its own at the same place. Only for one that `is_appendable`."""
        twin = self.from_checkpoint(self.sessions, self.stored_header, self._encode(), is_stored=False)
        assert twin is not None
        twin._checkpoint, twin._is_checkpoint_stored = self._checkpoint, self._is_checkpoint_stored
        twin._rows_at_checkpoint, twin._bytes_since_checkpoint = self._rows_at_checkpoint, self._bytes_since_checkpoint
        return twin

    def at_last_checkpoint(self) -> "LogState":
        """A state of its own, as this one was at its last checkpoint, or else at the start."""
        sessions, header, stored = self.sessions, self.stored_header, self._checkpoint
        if stored is not None:
            with suppress(WriteConflictError):  # Restoring may look back at rows, and find the log replaced.
                if earlier := self.from_checkpoint(sessions, header, stored, is_stored=self._is_checkpoint_stored):
                    return earlier
        return LogState(sessions, header)

    def catch_up(self) -> None:
        """Check the rows that have been appended since. Raises `WriteConflictError` if the log was replaced."""
        with self._reading(self._anchor) as log:
            if log:
                self.check(log, log.reader.blocks())

    def check(self, log: OpenLog, blocks: Iterable[bytes]) -> None:
        """Check the blocks of a log that is open at this state's end, with `restoration_for`."""
        deque(self._after_known(log.restoration.rows(self._indexed(log, blocks))), maxlen=0)
        self._reached_end(log)

    def events(self, start: int) -> Iterator[Event]:
        """The events from seq `start` to the log's present end. Those that are new to this state are checked."""
        is_new = start >= self.next_seq
        with self._reading(self._anchor if is_new else self.index.before(start), unless_unchanged=is_new) as log:
            if log:
                for event in self._after_known(log.restoration.events(self._indexed(log, log.reader.blocks()))):
                    if event.seq >= start:
                        yield event
                self._reached_end(log)

    def lines(self, first: int, last: int, *, abridged: bool = False) -> Generator[bytes, None, None]:
        """The lines from seq `first` to `last`, which have been checked already. Only their part of the log is read.

        `abridged` lines may lack the tokens of their stream, and are for `parse_known_row` with the same option.
        """
        if self.stored_header.version < CURRENT_VERSION:
            yield from (event.line for event in islice(self.events(first), last - first + 1))
            return
        start, stop = self.index.before(first), self.index.after(last)
        until = stop.position if stop else self._anchor.position if last < self._anchor.seq else None
        backend, missing = self.sessions.backend, last - first + 1
        opened = backend.read_range(self.id, start.position, until) if until else self._open_at(start)
        with opened as reader, error_context(self.id, reader.log.location):
            self._require_same_log(reader)
            lines = (abridged_lines if abridged else lines_of)(reader.blocks())
            for line in islice(lines, first - start.seq, last - start.seq + 1):
                missing -= 1
                yield line
        if missing:
            raise replaced()

    def rows(self, first: int, last: int) -> Iterator[Row]:
        """The same lines parsed, for the rules to look back at."""
        lines = map(self._line, range(first, last + 1)) if last - first < _FEW_ROWS else self.lines(first, last)
        for seq, line in enumerate(lines, first):
            yield parse_known_row(line, seq)

    def require_continued(self) -> None:
        """Raise `WriteConflictError` unless the stored log still begins with the rows up to the anchor."""
        if self._anchor.position is not None:
            self._open_at(self._anchor).close()

    def note_append(self, revision: str, size: int) -> None:
        """Move on past a batch of that many bytes, which the validator has seen and the backend has stored."""
        self.nearby_lines.clear()
        self.index.offer(self.next_seq, revision, size)
        self._bytes_since_checkpoint += size
        self.revision, self._anchor = revision, SeekPoint(self.next_seq, revision)
        self._make_checkpoint_if_due()

    def save(self, claim: Claim) -> None:
        """Hand the backend the time of the last event, and the checkpoint if it lacks that. Failing does no harm."""
        if not self.is_appendable:
            return
        active = activity_time(self.stored_header, self.validator.last_time if self.next_seq else None)
        unsaved, self._is_checkpoint_stored = None if self.is_saved else self._checkpoint, True
        try:
            claim.save_checkpoint(str(self.revision), active, unsaved)
        except TurnlogError as error:
            logger.warning("the checkpoint of session %r was not saved: %s", self.id, error.reason)

    def restoration_for(self, reader: LogReader, first_seq: int = 0) -> OpenLog:
        """Prepare to read a log of the current format from that seq, with this state's validator."""
        restoration = Restoration(reader.header)
        restoration.continue_with(self.validator, first_seq)
        return OpenLog(reader, restoration, ())

    @contextmanager
    def _reading(self, start: SeekPoint, *, unless_unchanged: bool = True) -> Iterator[OpenLog | None]:
        """Open the log at a seek point. Gives None if there is nothing new to read."""
        if self.stored_header.version == CURRENT_VERSION:
            with self._open_at(start) as reader, error_context(self.id, reader.log.location):
                if unless_unchanged and reader.log.revision == self.revision:
                    yield None
                    return
                self._require_same_log(reader, is_proven=start.position is not None and start == self._anchor)
                yield self.restoration_for(reader, start.seq)
            return
        # An old log is converted from its start each time, since its rows do not map to events one by one.
        entry = self.sessions.entry(self.id)
        if unless_unchanged and entry.live.revision == self.revision:
            yield None
            return
        with self.sessions.open_log(entry, None) as log:
            self._require_same_log(log.reader)
            log.restoration.continue_with(self.validator, 0)
            yield log

    def _line(self, seq: int) -> bytes:
        if line := self.nearby_lines.get(seq):
            return line
        first, following = self.index.before(seq).seq, self.index.after(seq)
        end = following.seq if following else max(self._anchor.seq, seq + 1)
        with closing(self.lines(first, end - 1)) as lines:
            return self.nearby_lines.keep_around(seq, enumerate(lines, first))

    def _open_at(self, start: SeekPoint) -> LogReader:
        return self.sessions.backend.read(self.id, after=start.position)

    def _require_same_log(self, reader: LogReader, *, is_proven: bool = False) -> None:
        """Raise `WriteConflictError` if the reader is of a log that has taken this one's place.

        The backend vouches only for the rows before the point at which a reader was opened. `is_proven` says that this
        was the anchor. Otherwise it is asked about the anchor too.
        """
        if reader.header != self.stored_header:
            raise replaced()
        if not is_proven and reader.log.revision != self.revision:
            self.require_continued()

    def _after_known(self, items: Iterator[_Item]) -> Iterator[_Item]:
        """Pass events or rows on, and make sure that the log still reaches as far as it did, with the same last row."""
        known, last = self.next_seq, (self.validator.last_type, self.validator.last_time)
        if self._anchor.seq == known:
            return items  # The backend has vouched for every known row.
        return _require_row(items, known - 1, last)

    def _indexed(self, log: OpenLog, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass the blocks on, and note where each has ended once its rows have been decoded."""
        reader, codec = log.reader, log.restoration.codec
        for block in blocks:
            position = reader.position
            yield block
            if codec.version == CURRENT_VERSION and codec.next_seq > self._anchor.seq:
                self._bytes_since_checkpoint += len(block)
                is_clean_end = not codec.debris_bytes and not reader.lacks_final_lf
                self.index.offer(codec.next_seq, position if is_clean_end else None, len(block))

    def _reached_end(self, log: OpenLog) -> None:
        reader, codec = log.reader, log.restoration.codec
        self.revision, self.has_torn_tail = reader.log.revision, bool(reader.torn_tail)
        self.has_debris, self.unfinished_bytes = bool(codec.debris_bytes), codec.debris_bytes + len(reader.torn_tail)
        is_unfinished = self.has_torn_tail or self.has_debris or reader.lacks_final_lf
        # What is wrong with an unfinished end is found again by the next reading, if it is still there.
        self.needs_rewriting = self._has_departures or log.needs_rewriting
        if codec.version == CURRENT_VERSION and not is_unfinished:
            self._has_departures = self.needs_rewriting
            self.note_append(self.revision, 0)

    def _make_checkpoint_if_due(self) -> None:
        size = self._bytes_since_checkpoint
        is_due = self.next_seq - self._rows_at_checkpoint >= CHECKPOINT_ROWS or size >= CHECKPOINT_BYTES
        # A large checkpoint waits for as many bytes of rows, so that it never costs more than they did.
        if not is_due or size < len(self._checkpoint or b"") or not self.is_appendable:
            return
        self._checkpoint, self._is_checkpoint_stored = self._encode(), False
        self._rows_at_checkpoint, self._bytes_since_checkpoint = self.next_seq, 0

    def _encode(self) -> bytes:
        """Fold the rules and thin the index, which bounds the memory of both, and return them as a checkpoint."""
        rules, title = self.validator.fold(self.rows), self.validator.titles.latest
        ends = [seq for each in self.validator.surface.ranges() for seq in (each.first, each.last)]
        self.index.thin(self.next_seq, [0, *ends, title or 0])
        made = checkpoint.Checkpoint(str(self.revision), rules, self.index.points)
        return made.encode(self.stored_header, self.sessions.event_types)


def parse_known_row(line: bytes, seq: int, *, abridged: bool = False) -> Row:
    """Parse a line that was the row at this seq when it was checked. If it no longer is, the log was changed."""
    try:
        row: Row = jsontext.loads(line) if abridged else parse_abridged(line)
        if row["seq"] == seq:
            return row
    except (ValueError, TypeError, KeyError, NotJson, Violation):
        pass
    raise replaced()


def lines_of(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The lines as the codec gives them: without space around them, and without the blank ones."""
    for block in blocks:
        for line in BytesIO(block):
            if line.endswith(b"}\n") or (line := line.strip(b" \t\r\n") + b"\n") != b"\n":
                yield line


def _require_row(items: Iterator[_Item], seq: int, type_and_time: object) -> Iterator[_Item]:
    """Pass the items on, and raise `WriteConflictError` unless the one at that seq has this type and time."""
    is_met = False
    for item in items:
        if not is_met:
            event = item if isinstance(item, Event) else Event(item[0]["type"], item[0]["seq"], item[0]["time"], b"")
            if (is_met := event.seq >= seq) and (event.type, event.time) != type_and_time:
                raise replaced()
        yield item
    if not is_met:
        raise replaced()
