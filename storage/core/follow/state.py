"""What is known of a live log without holding it: where it ends, and the state of the rules there.

Writers, cursors and partial reads each follow a log through a `LogState` of their own.

Reading goes on from the *anchor*, the last place at which the log was seen to end cleanly. Usually that is the log's
end. Rows that were read before a torn tail lie past the anchor: they are read again, but not checked again.
"""

import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from turnlog.backends import Claim, Header, LogReader
from turnlog.core.age import activity_time
from turnlog.core.follow.ranges import Ranges, SeekPoint, parse_known_row, replaced
from turnlog.core.follow.snapshot import Mark, Snapshot, encode_checkpoint
from turnlog.core.read import OpenLog, SessionReader
from turnlog.format import jsontext
from turnlog.format.chain import CHAIN
from turnlog.format.current import Validator
from turnlog.format.errors import TurnlogError, error_context
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.restore import Restoration
from turnlog.format.rows import Row

logger = logging.getLogger(__name__)

# A new checkpoint is due after this many rows or bytes, which is thus the most that a reader has to check again.
CHECKPOINT_ROWS = 64
CHECKPOINT_BYTES = 256 * 1024
_LONGEST_KEPT_PROMPT = 16 * 1024  # Each of thousands of snapshots may have another.

_Item = TypeVar("_Item", Event, tuple[Row, bytes])


class LogState:
    """Follows one live log as it grows. One thread uses it at a time, and after an error it is of no further use."""

    def __init__(self, sessions: SessionReader, stored_header: Header) -> None:
        """The state before any row has been read."""
        self.sessions = sessions
        self.stored_header = stored_header
        self.validator = Validator(CHAIN.header(stored_header), sessions.event_types)
        self.ranges = Ranges(sessions.backend, stored_header)
        self.last_snapshot: Snapshot | None = None  # The latest that this state has made or was restored from.
        self.needs_rewriting = stored_header.version < CURRENT_VERSION
        self.has_torn_tail = False
        self.unfinished_bytes = 0  # Of the torn tail and the debris.
        self.has_debris = False  # Whole lines at the end that are no rows.
        self.is_ready_to_append = False  # A writer has prepared the session, so the next one need not.
        # A system message that every turn would otherwise read back: its seq, and as JSON its content and the rest.
        self.prompt: tuple[int, str, str] | None = None
        self.activity_saved_at: str | None = None  # A revision with which the backend was given `last_active`.
        self._has_departures = False  # Whether a row before the anchor is in a form that the harness refuses.
        self._checkpoint_length = self._checkpoint_size = self._bytes_since_checkpoint = 0

    @classmethod
    def restore(cls, sessions: SessionReader, snapshot: Snapshot) -> Self:
        """The state as of a snapshot. The rules may look back at rows for it, and so find the log replaced."""
        state = cls(sessions, snapshot.header)
        state.last_snapshot, state.is_ready_to_append = snapshot, snapshot.writers_mark is not None
        state._checkpoint_length, state._checkpoint_size = snapshot.checkpoint_length, snapshot.checkpoint_size
        state._bytes_since_checkpoint, state.prompt = snapshot.bytes_since_checkpoint, snapshot.prompt
        ranges = state.ranges
        ranges.points, ranges.bytes_since_point = list(snapshot.points), snapshot.bytes_since_point
        ranges.revision, ranges.anchor = snapshot.revision, SeekPoint(snapshot.length, snapshot.revision)
        state.validator.restore(jsontext.loads(snapshot.rules), ranges.rows)
        return state

    def system_message(self, seq: int) -> Any:
        """The system message at that seq. It is read back unless it is the last one that was noted."""
        if self.prompt and self.prompt[0] == seq:
            return jsontext.loads(self.prompt[2].encode()) | {"content": jsontext.loads(self.prompt[1].encode())}
        [line] = self.ranges.lines(seq, seq)
        message = parse_known_row(line, seq)["data"]["message"]
        self.note_system_message(seq, message)
        return message

    def note_system_message(self, seq: int, message: Any) -> None:
        content = sys.intern(jsontext.dumps(message["content"]).decode())  # Most sessions have the same.
        self.prompt = seq, content, jsontext.dumps(message | {"content": None}).decode()

    def snapshot(self) -> Snapshot:
        """The state as a value, if it `is_appendable`. This folds the rules and thins the points, to bound memory."""
        last, ranges, validator = self.last_snapshot, self.ranges, self.validator
        if last and last.revision == self.revision:
            rules = last.rules
        else:
            rules = jsontext.dumps(validator.fold(ranges.rows))
            if last is None or len(ranges.points) > len(last.points):
                ends = [seq for each in validator.surface.ranges() for seq in (each.first, each.last)]
                ranges.thin([0, *ends, validator.titles.latest or 0])
        self.last_snapshot = Snapshot(
            header=self.stored_header,
            revision=str(self.revision),
            length=self.next_seq,
            rules=rules,
            points=tuple(ranges.points),
            checkpoint_length=self._checkpoint_length,
            checkpoint_size=self._checkpoint_size,
            bytes_since_checkpoint=self._bytes_since_checkpoint,
            bytes_since_point=ranges.bytes_since_point,
            writers_mark=self.mark if self.is_ready_to_append else None,
            prompt=self.prompt if self.prompt and len(self.prompt[1]) <= _LONGEST_KEPT_PROMPT else None,
        )
        return self.last_snapshot

    @property
    def id(self) -> str:
        """The session's id."""
        return self.stored_header.id

    @property
    def next_seq(self) -> int:
        """How many rows have been checked."""
        return self.validator.next_seq

    @property
    def revision(self) -> str | None:
        """The log's revision when it was last read to its end or appended to."""
        return self.ranges.revision

    @property
    def mark(self) -> Mark:
        """Tells this log from one of the same length that has taken its place."""
        return self.stored_header.created_at, self.validator.last_type, self.validator.last_time

    @property
    def last_active(self) -> int:
        """The time of the last event that has been checked."""
        return activity_time(self.stored_header, self.validator.last_time if self.next_seq else None)

    @property
    def is_appendable(self) -> bool:
        """Whether the log is in the current format and has nothing after its last row."""
        return self.revision is not None and not self.needs_rewriting and not self.has_torn_tail

    @property
    def is_checkpoint_due(self) -> bool:
        """A large checkpoint waits for as many bytes of rows, so that it never costs more than they did."""
        rows, size = self.next_seq - self._checkpoint_length, self._bytes_since_checkpoint
        # To check one compaction, each new reader would look back at all that it replaced.
        if rows and self.ranges.bytes_looked_back_at >= CHECKPOINT_BYTES:
            size += self.ranges.bytes_looked_back_at
        return (rows >= CHECKPOINT_ROWS or size >= CHECKPOINT_BYTES) and size >= self._checkpoint_size

    def catch_up(self) -> None:
        """Check the rows that have been appended since. Raises `WriteConflictError` if the log was replaced."""
        with self._reading(self.ranges.anchor) as log:
            if log:
                self.check(log, log.reader.blocks())

    def check(self, log: OpenLog, blocks: Iterable[bytes]) -> None:
        """Check the blocks of a log that is open at this state's end, with `restoration_for`."""
        deque(self._after_known(log.restoration.rows(self._indexed(log, blocks))), maxlen=0)
        self._reached_end(log)

    def events(self, start: int) -> Iterator[Event]:
        """The events from seq `start` to the log's present end. Those that are new to this state are checked."""
        is_new = start >= self.next_seq
        point = self.ranges.anchor if is_new else self.ranges.point_before(start)
        with self._reading(point, unless_unchanged=is_new) as log:
            if log:
                for event in self._after_known(log.restoration.events(self._indexed(log, log.reader.blocks()))):
                    if event.seq >= start:
                        yield event
                self._reached_end(log)

    def note_append(self, revision: str, size: int) -> None:
        """Move on past a batch of that many bytes, which the validator has seen and the backend has stored."""
        self.ranges.note_end(self.next_seq, revision, size)
        self._bytes_since_checkpoint += size

    def save(self, claim: Claim) -> None:
        """Hand the backend the time of the last event, and a checkpoint if one is due. Failing does no harm."""
        if not self.is_appendable or (self.activity_saved_at == self.revision and not self.is_checkpoint_due):
            return
        checkpoint = None
        if self.is_checkpoint_due:
            checkpoint = encode_checkpoint(self.snapshot())
            self._checkpoint_length, self._checkpoint_size = self.next_seq, len(checkpoint)
            self._bytes_since_checkpoint = self.ranges.bytes_looked_back_at = 0
        try:
            if checkpoints := self.sessions.backend.checkpoints:
                checkpoints.save(claim, str(self.revision), self.last_active, checkpoint)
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
        ranges = self.ranges
        if self.stored_header.version == CURRENT_VERSION:
            with ranges.open_at(start) as reader, error_context(self.id, reader.log.location):
                if unless_unchanged and reader.log.revision == self.revision:
                    yield None
                    return
                ranges.require_same_log(reader, is_at_anchor=start == ranges.anchor)
                yield self.restoration_for(reader, start.seq)
            return
        # An old log is converted from its start each time, since its rows do not map to events one by one.
        entry = self.sessions.entry(self.id)
        if unless_unchanged and entry.live.revision == self.revision:
            yield None
            return
        with self.sessions.open_log(entry, None) as log:
            ranges.require_same_log(log.reader)
            log.restoration.continue_with(self.validator, 0)
            yield log

    def _after_known(self, items: Iterator[_Item]) -> Iterator[_Item]:
        """Pass events or rows on, and make sure that the log still reaches as far as it did, with the same last row."""
        known, last = self.next_seq, (self.validator.last_type, self.validator.last_time)
        if self.ranges.anchor.seq == known:
            return items  # The backend has vouched for every known row.
        return _require_row(items, known - 1, last)

    def _indexed(self, log: OpenLog, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass the blocks on, and note where each has ended once its rows have been decoded."""
        reader, codec = log.reader, log.restoration.codec
        for block in blocks:
            position = reader.position
            yield block
            if codec.version == CURRENT_VERSION and codec.next_seq > self.ranges.anchor.seq:
                self._bytes_since_checkpoint += len(block)
                is_clean_end = not codec.debris_bytes and not reader.lacks_final_lf
                self.ranges.note_rows(SeekPoint(codec.next_seq, position if is_clean_end else None), len(block))

    def _reached_end(self, log: OpenLog) -> None:
        reader, codec = log.reader, log.restoration.codec
        self.ranges.revision, self.has_torn_tail = reader.log.revision, bool(reader.torn_tail)
        self.has_debris, self.unfinished_bytes = bool(codec.debris_bytes), codec.debris_bytes + len(reader.torn_tail)
        is_unfinished = self.has_torn_tail or self.has_debris or reader.lacks_final_lf
        # What is wrong with an unfinished end is found again by the next reading, if it is still there.
        self.needs_rewriting = self._has_departures or log.needs_rewriting
        if codec.version == CURRENT_VERSION and not is_unfinished:
            self._has_departures = self.needs_rewriting
            self.note_append(reader.log.revision, 0)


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
