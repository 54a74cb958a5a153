"""The writer for harnesses that number their own events, and add their own markers and closers.

Such a harness cannot take an event back, so refusing one would lose the rest of a live conversation. This writer
therefore checks only each row's envelope and position. A broken rule is reported, and reading stays strict.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from itertools import islice
from typing import Self

from turnlog.backends import Change, Claim, Header
from turnlog.core.attachments import hold_references
from turnlog.core.follow.state import LogState, lines_of, replaced
from turnlog.core.follow.states import LogStates
from turnlog.core.write.append import make_appendable
from turnlog.core.write.staging import create_session, stage_unchecked
from turnlog.format import jsontext
from turnlog.format.codec import NotJson, parse_line
from turnlog.format.current import CurrentCodec
from turnlog.format.errors import (
    REFUSALS,
    REPAIR_HINT,
    BackendError,
    CorruptLogError,
    InvalidEventError,
    error_context,
)
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.limits import MAX_ROW_BYTES, MIB
from turnlog.format.rows import Row
from turnlog.format.shapes import Violation

logger = logging.getLogger(__name__)


class RawWriter:
    """Stores ready-made rows as they are, under the session's lock. From `Store.create_raw` or `Store.open_raw`."""

    def __init__(self, states: LogStates, claim: Claim, header: Header) -> None:
        """A writer for a session that is not stored yet."""
        self.header = header
        self.next_seq = 0
        self.seed_length = 0  # How many events were inherited from a parent, as of opening or the first batch.
        self.broken_rule: str | None = None  # Why reading will refuse the log, once that is so.
        self._states, self._claim = states, claim
        self._backend = states.sessions.backend
        self._codec = CurrentCodec(header)
        self._revision: str | None = None  # None until the session is stored.
        self._state: LogState | None = LogState(states.sessions, header)  # None once a rule is broken.
        # A rule that later rows may still meet, and the bytes stored since. No checkpoint is made meanwhile.
        self._unmet_rule: str | None = None
        self._unnoted_bytes = 0
        self._mutex = threading.Lock()
        self._refusal: str | None = None  # Why it accepts no more rows.

    @classmethod
    def open(
        cls, states: LogStates, claim: Claim, session_id: str, on_event: Callable[[Event], object] | None, strict: bool
    ) -> Self:
        """A writer at the end of a stored log. See `Store.open_raw`."""
        entry = states.sessions.entry(session_id)
        header = entry.inspection.require()
        try:
            state = _read_all(states, header, on_event) if on_event and header.version == CURRENT_VERSION else None
            state = make_appendable(states, claim, entry, state)
        except REFUSALS as error:
            if strict or header.version != CURRENT_VERSION:
                raise
            writer = cls(states, claim, header)
            writer._state, writer.broken_rule = None, error.finding
            writer._find_end()
            return writer
        if on_event and header.version != CURRENT_VERSION:
            state = _read_all(states, state.stored_header, on_event)
        if not state.is_saved:
            state.save(claim)
        writer = cls(states, claim, state.stored_header)
        writer._follow(state)
        return writer

    @property
    def id(self) -> str:
        """The session's id."""
        return self.header.id

    def append(self, rows: bytes) -> None:
        """Store one batch of JSON lines durably. The first call creates a new session, even with no rows.

        Raises `InvalidEventError` if a line is not an event or its seq is not the next. Nothing is stored then.
        """
        with self._operation():
            self._append(BytesIO(rows).readlines())

    def resend(self, rows: bytes, at: int) -> None:
        """Make the log end with these rows, the first of which has seq `at`, by appending those that it lacks.

        It is for a write whose outcome is unknown. Raises `WriteConflictError` if the log has other rows from `at` on.
        """
        lines = BytesIO(rows).readlines()
        with self._operation():
            known = self.next_seq - at
            if not 0 <= known <= len(lines) or list(self._stored_lines(at)) != lines[:known]:
                raise replaced()
            self._append(lines[known:])

    def check_lock(self) -> None:
        """Raise `BackendError` if the lock has been lost, as it is when a database server restarts."""
        with self._operation():
            self._claim.check_lock()

    def close(self) -> None:
        """Give up the lock. A new session that was never appended to does not come into being."""
        with self._mutex:
            is_sound, self._refusal = self._refusal is None, "this writer is closed"
            try:
                if is_sound and self._state and self._revision is not None:
                    if self._unmet_rule:
                        self._report("its end", self._unmet_rule)
                    else:
                        self._state.save(self._claim)
                        self._states.give_back(self._state)
            finally:
                self._claim.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"RawWriter(id={self.id!r}, next_seq={self.next_seq})"

    @contextmanager
    def _operation(self) -> Iterator[None]:
        with self._mutex, error_context(self.id, self._backend.location):
            if self._refusal:
                raise BackendError(self._refusal, hint="Open the session again")
            try:
                yield
            except InvalidEventError:
                raise
            except BaseException:
                # Nobody knows what the log holds until it is read again.
                self._refusal = "this writer failed earlier"
                raise

    def _append(self, lines: list[bytes]) -> None:
        if not lines and self._revision is not None:
            return
        rows = [self._parse(line, seq) for seq, line in enumerate(lines, self.next_seq)]
        self._apply_rules(rows)
        batch = b"".join(lines)
        hold_references(self._backend, self.id, [batch])
        if self._revision is not None:
            self._revision = self._claim.append(batch, self._revision)
        elif self._state and not self._unmet_rule:
            self._follow(create_session(self._states.sessions, self._claim, self.header, lines))
            return
        else:
            log = stage_unchecked(self._claim, self.header, lines)
            self._claim.commit(Change(expected=None, live=log, fork=None, notes=b""))
            self._revision = log.revision
        self.next_seq += len(lines)
        self._unnoted_bytes += len(batch)
        if self._state and not self._unmet_rule:
            self._state.note_append(self._revision, self._unnoted_bytes)
            self._unnoted_bytes = 0
            if not self._state.is_saved:
                self._state.save(self._claim)

    def _parse(self, line: bytes, seq: int) -> Row | None:
        """Check that the line is an event with this seq. Returns None if it is nested too deeply to be parsed."""
        if len(line) > MAX_ROW_BYTES:
            raise _invalid(seq, f"it is longer than the limit of {MAX_ROW_BYTES // MIB} MiB")
        if not line.startswith(b"{") or not line.endswith(b"}\n"):
            raise _invalid(seq, "it is not one JSON object and a line feed")
        try:
            row: Row = self._codec.check(parse_line(line))
        except jsontext.NestingError:
            return None
        except NotJson:
            raise _invalid(seq, "it is not JSON") from None
        except Violation as violation:
            raise _invalid(seq, str(violation)) from None
        if row["seq"] != seq:
            raise _invalid(seq, f"it has seq {row['seq']}")
        return row

    def _apply_rules(self, rows: Sequence[Row | None]) -> None:
        """Take the rules' state past these rows, or give it up at the first that breaks one."""
        if self._state is None:
            return
        validator = self._state.validator
        for seq, row in enumerate(rows, self.next_seq):
            if row is None:
                self._report(f"the event at seq {seq}", jsontext.NestingError().finding)
                return
            try:
                validator.check(row)
            except Violation as violation:
                self._report(f"the event at seq {seq} ({jsontext.quote(row['type'])})", str(violation))
                return
        try:
            validator.finish()
            self._unmet_rule = None
        except Violation as violation:
            # The closers of a turn that died in a compaction are valid only once the next batch's marker follows.
            self._unmet_rule = str(violation)

    def _report(self, subject: str, rule: str) -> None:
        self._state, self.broken_rule = None, f"{subject} breaks a rule of format v{CURRENT_VERSION}: {rule}"
        # The rule is not logged, since its wording may quote the conversation.
        message = "session %r: %s breaks a rule of the format. It is stored, but reading will refuse the session. %s"
        logger.warning(message, self.id, subject, REPAIR_HINT)

    def _follow(self, state: LogState) -> None:
        state.is_writers = True
        self._state, self._revision, self.next_seq = state, state.revision, state.next_seq
        self.seed_length = state.validator.cut or 0

    def _find_end(self) -> None:
        """Count the rows of a log that breaks a rule, and cut off its torn tail."""
        with self._backend.read(self.id) as reader:
            for line in lines_of(reader.blocks()):
                try:
                    self._parse(line, self.next_seq)
                except InvalidEventError:
                    raise _damaged(self.next_seq) from None
                self.next_seq += 1
        if reader.lacks_final_lf:
            raise _damaged(self.next_seq - 1)
        self._revision = self._claim.cut_tail(reader.log.revision) if reader.torn_tail else reader.log.revision

    def _stored_lines(self, first: int) -> Iterator[bytes]:
        if first == self.next_seq:
            return
        if self._state and not self._unmet_rule:
            yield from self._state.lines(first, self.next_seq - 1)
            return
        with self._backend.read(self.id) as reader:
            yield from islice(lines_of(reader.blocks()), first, None)


def _read_all(states: LogStates, header: Header, on_event: Callable[[Event], object]) -> LogState:
    state = LogState(states.sessions, header)
    for event in state.events(0):
        on_event(event)
    return state


def _invalid(seq: int, reason: str) -> InvalidEventError:
    return InvalidEventError(f"the row for seq {seq} is not valid, so nothing was written: {reason}")


def _damaged(seq: int) -> CorruptLogError:
    return CorruptLogError(f"the row for seq {seq} is damaged, so nothing can be appended", hint=REPAIR_HINT)
