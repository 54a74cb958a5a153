"""The writer for harnesses that number their own events, and add their own markers and closers.

Such a harness cannot take an event back, so refusing one would lose the rest of a live conversation. This writer
therefore checks only each row's envelope and position. A broken rule is reported, and reading stays strict.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from itertools import islice
from typing import Self

from turnlog.backends import Claim, Header
from turnlog.core.attachments import hold_references
from turnlog.core.follow.cache import StateCache
from turnlog.core.follow.ranges import lines_of, replaced
from turnlog.core.follow.state import LogState
from turnlog.core.write.publish import parents_labels, publish
from turnlog.core.write.staging import Staged, stage_current, stage_unchecked
from turnlog.core.write.writer import LogWriter, make_appendable
from turnlog.format import jsontext
from turnlog.format.codec import NotJson, parse_line
from turnlog.format.errors import (
    REFUSALS,
    REPAIR_HINT,
    BackendError,
    CorruptLogError,
    InvalidEventError,
)
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.limits import MAX_ROW_BYTES, MIB
from turnlog.format.rows import Row
from turnlog.format.shapes import Violation

logger = logging.getLogger(__name__)


class RawWriter:
    """Stores ready-made rows as they are, under the session's lock. From `Store.create_raw` or `Store.open_raw`."""

    def __init__(self, cache: StateCache, claim: Claim, state: LogState) -> None:
        """A writer at the end of `state`'s log. If that has no revision, the session is still to be made."""
        self.header = state.stored_header
        self.seed_length = state.validator.cut or 0  # How many events were inherited, as of opening or the first batch.
        self.broken_rule: str | None = None  # Why reading will refuse the log, once that is so.
        self._log = LogWriter(cache, claim, state)
        self._unmet_rule: str | None = None  # A rule that later rows may still meet.

    @classmethod
    def open(
        cls, cache: StateCache, claim: Claim, session_id: str, on_event: Callable[[Event], object] | None, strict: bool
    ) -> Self:
        """A writer at the end of a stored log. See `Store.open_raw`."""
        entry = cache.sessions.entry(session_id)
        header = entry.inspection.require()
        try:
            state = _read_all(cache, header, on_event) if on_event and header.version == CURRENT_VERSION else None
            state = make_appendable(cache, claim, entry, state)
        except REFUSALS as error:
            if strict or header.version != CURRENT_VERSION:
                raise
            writer = cls(cache, claim, LogState(cache.sessions, header))
            writer.broken_rule = error.finding
            writer._find_end()
            return writer
        if on_event and header.version != CURRENT_VERSION:
            state = _read_all(cache, state.stored_header, on_event)
        if state.is_checkpoint_due:
            state.save(claim)
        return cls(cache, claim, state)

    @property
    def next_seq(self) -> int:
        """The seq that the next row must have."""
        return self._log.next_seq

    @property
    def id(self) -> str:
        """The session's id."""
        return self.header.id

    def append(self, rows: bytes) -> None:
        """Store one batch of JSON lines durably. The first call creates a new session, even with no rows.

        Raises `InvalidEventError` if a line is not an event or its seq is not the next. Nothing is stored then.
        """
        self._run(lambda: self._append(BytesIO(rows).readlines()))

    def resend(self, rows: bytes, at: int) -> None:
        """Make the log end with these rows, the first of which has seq `at`, by appending those that it lacks.

        It is for a write whose outcome is unknown. Raises `WriteConflictError` if the log has other rows from `at` on.
        """
        lines = BytesIO(rows).readlines()

        def append_the_rest() -> None:
            known = self.next_seq - at
            if not 0 <= known <= len(lines) or list(self._stored_lines(at)) != lines[:known]:
                raise replaced()
            self._append(lines[known:])

        self._run(append_the_rest)

    def check_lock(self) -> None:
        """Raise `BackendError` if the lock has been lost, as it is when a database server restarts."""
        check = self._log.backend.access.check_lock
        self._run(lambda: check(self._log.claim) if check else None)

    def close(self) -> None:
        """Give up the lock. A new session that was never appended to does not come into being."""
        self._log.close()
        if self._unmet_rule:
            self._report("its end", self._unmet_rule)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"RawWriter(id={self.id!r}, next_seq={self.next_seq})"

    def _run(self, work: Callable[[], None]) -> None:
        """Any failure ends the writer with a `BackendError`, after which a harness opens it again and resends."""

        def guarded() -> None:
            try:
                work()
            except InvalidEventError:
                raise
            except BaseException as error:
                self._log.give_up(BackendError(type(error).__name__))
                raise

        self._log.run(guarded)

    def _append(self, lines: list[bytes]) -> None:
        log = self._log
        if not lines and log.revision is not None:
            return
        self._apply_rules([self._parse(line, seq) for seq, line in enumerate(lines, self.next_seq)])
        batch, is_valid = b"".join(lines), not self.broken_rule and not self._unmet_rule
        hold_references(log.backend, self.id, [batch])  # A missing attachment is no reason to lose the rows.
        if log.revision is not None:
            log.store(batch, len(lines), is_valid=is_valid)
            return
        sessions = log.cache.sessions
        if is_valid:
            staged: Staged = stage_current(sessions, log.claim, self.header, lines)
        else:
            staged = stage_unchecked(log.claim, self.header, lines)
        publish(sessions, log.claim, staged, labels=parents_labels(sessions, self.header))
        if staged.state:
            log.go_on_from(staged.state)
            self.seed_length = staged.state.validator.cut or 0
        else:
            log.go_on_unchecked(len(lines), staged.log.revision)

    def _parse(self, line: bytes, seq: int) -> Row | None:
        """Check that the line is an event with this seq. Returns None if it is nested too deeply to be parsed."""
        if len(line) > MAX_ROW_BYTES:
            raise _invalid(seq, f"it is longer than the limit of {MAX_ROW_BYTES // MIB} MiB")
        if not line.startswith(b"{") or not line.endswith(b"}\n"):
            raise _invalid(seq, "it is not one JSON object and a line feed")
        try:
            row: Row = self._log.codec.check(parse_line(line))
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
        if self.broken_rule:
            return
        validator = self._log.state.validator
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
        self.broken_rule, self._unmet_rule = f"{subject} breaks a rule of format v{CURRENT_VERSION}: {rule}", None
        # The rule is not logged, since its wording may quote the conversation.
        message = "session %r: %s breaks a rule of the format. It is stored, but reading will refuse the session. %s"
        logger.warning(message, self.id, subject, REPAIR_HINT)

    def _find_end(self) -> None:
        """Count the rows of a log that breaks a rule, and cut off its torn tail."""
        count = 0
        with self._log.backend.read(self.id) as reader:
            for line in lines_of(reader.blocks()):
                try:
                    self._parse(line, count)
                except InvalidEventError:
                    raise _damaged(count) from None
                count += 1
        if reader.lacks_final_lf:
            raise _damaged(count - 1)
        revision = reader.log.revision
        if reader.torn_tail:
            if (folder := self._log.backend.folder) is None:
                raise _damaged(count)
            revision = folder.cut_tail(self._log.claim, revision)
        self._log.go_on_unchecked(count, revision)

    def _stored_lines(self, first: int) -> Iterator[bytes]:
        if first == self.next_seq:
            return
        if self._log.is_in_step:
            yield from self._log.state.ranges.lines(first, self.next_seq - 1)
            return
        with self._log.backend.read(self.id) as reader:
            yield from islice(lines_of(reader.blocks()), first, None)


def _read_all(cache: StateCache, header: Header, on_event: Callable[[Event], object]) -> LogState:
    state = LogState(cache.sessions, header)
    for event in state.events(0):
        on_event(event)
    return state


def _invalid(seq: int, reason: str) -> InvalidEventError:
    return InvalidEventError(f"the row for seq {seq} is not valid, so nothing was written: {reason}")


def _damaged(seq: int) -> CorruptLogError:
    return CorruptLogError(f"the row for seq {seq} is damaged, so nothing can be appended", hint=REPAIR_HINT)
