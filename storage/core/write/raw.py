"""The writer for harnesses that number their own events, and add their own markers and closers.

Such a harness cannot take an event back, so refusing one would lose the rest of a live conversation. This writer
therefore checks only each row's envelope and position. A broken rule or an unknown value is reported, and reading
stays strict.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from itertools import islice
from typing import Self

from msgspec.structs import replace

from turnlog.backends import Claim, ForkPoint, Header
from turnlog.core.attachments import hold_references
from turnlog.core.follow.cache import StateCache
from turnlog.core.follow.ranges import lines_of, replaced
from turnlog.core.follow.state import LogState
from turnlog.core.unjudged import Parsed, damaged, parse_row, stored_rows
from turnlog.core.write.publish import parents_labels, publish
from turnlog.core.write.staging import Staged, stage_current, stage_unchecked
from turnlog.core.write.writer import LogWriter, make_appendable
from turnlog.format import jsontext
from turnlog.format.errors import REFUSALS, BackendError, InvalidEventError, TurnlogError, UnsupportedFormatError
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION, unlisted_in
from turnlog.format.rows import is_inherited_marker
from turnlog.format.shapes import Violation, refusal

logger = logging.getLogger(__name__)


class RawWriter:
    """Stores ready-made rows as they are, under the session's lock. From `Store.create_raw` or `Store.open_raw`."""

    def __init__(self, cache: StateCache, claim: Claim, state: LogState) -> None:
        """A writer at the end of `state`'s log. If that has no revision, the session is still to be made."""
        self.header = state.stored_header
        self.seed_length = state.validator.cut or 0  # How many events were inherited, as of opening or the first batch.
        self.refusal: TurnlogError | None = None  # What reading will refuse the log with, once that is so.
        self._log = LogWriter(cache, claim, state)
        self._unmet_rule: Violation | None = None  # A rule that later rows may still meet.

    @classmethod
    def open(
        cls, cache: StateCache, claim: Claim, session_id: str, on_event: Callable[[Event], object] | None, strict: bool
    ) -> Self:
        """A writer at the end of a stored log. See `Store.open_raw`."""
        entry = cache.sessions.entry(session_id)
        header = entry.inspection.require()
        next_seq = 0

        def pass_on(event: Event) -> None:
            """A log that is refused is read a second time, and the caller has had its beginning."""
            nonlocal next_seq
            if on_event and event.seq == next_seq:
                on_event(event)
                next_seq += 1

        try:
            state = _read_all(cache, header, pass_on) if on_event and header.version == CURRENT_VERSION else None
            state = make_appendable(cache, claim, entry, state)
        except REFUSALS as error:
            if strict or header.version != CURRENT_VERSION:
                raise
            writer = cls(cache, claim, LogState(cache.sessions, header))
            writer.refusal = error
            writer._find_end(pass_on)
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
    def broken_rule(self) -> str | None:
        """Why reading will refuse the log, once that is so."""
        return self.refusal.finding if self.refusal else None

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
        rows = [self._parse(line, seq) for seq, line in enumerate(lines, self.next_seq)]
        self._apply_rules(rows)
        batch, is_valid = b"".join(lines), not self.refusal and not self._unmet_rule
        hold_references(log.backend, self.id, [batch])  # A missing attachment is no reason to lose the rows.
        if log.revision is not None:
            log.store(batch, len(lines), is_valid=is_valid)
            return
        sessions = log.cache.sessions
        for parsed in rows:
            self._note_cut(parsed)
        if is_valid:
            staged: Staged = stage_current(sessions, log.claim, self.header, lines)
        else:
            fork = ForkPoint(self.header.parent_session, self.seed_length) if self.seed_length else None
            staged = replace(stage_unchecked(log.claim, self.header, lines), fork=fork)
        publish(sessions, log.claim, staged, labels=parents_labels(sessions, self.header))
        if staged.state:
            log.go_on_from(staged.state)
        else:
            log.go_on_unchecked(len(lines), staged.log.revision)

    def _parse(self, line: bytes, seq: int) -> Parsed:
        try:
            return parse_row(self._log.codec, line, seq)
        except Violation as violation:
            raise InvalidEventError(
                f"the row for seq {seq} is not valid, so nothing was written: {violation}"
            ) from None

    def _apply_rules(self, batch: Sequence[Parsed]) -> None:
        """Take the rules' state past these rows, or give it up at the first that reading refuses."""
        if self.refusal:
            return
        if self._log.revision is None and (unlisted := unlisted_in(self.header)):
            self._report("the session", unlisted)
            return
        validator = self._log.state.validator
        for event, row, objection in batch:
            try:
                if objection:
                    raise objection
                validator.check(row)
            except Violation as violation:
                self._report(f"the event at seq {event.seq} ({jsontext.quote(event.type)})", violation)
                return
        try:
            validator.finish()
            self._unmet_rule = None
        except Violation as violation:
            # The closers of a turn that died in a compaction are valid only once the next batch's marker follows.
            self._unmet_rule = violation

    def _report(self, subject: str, violation: Violation) -> None:
        verdict = f"breaks a rule of format v{CURRENT_VERSION}"
        self.refusal, self._unmet_rule = refusal(violation, subject, verdict, is_current=True), None
        if isinstance(self.refusal, UnsupportedFormatError):
            verdict = "has something that this build cannot read"
        # The rule is not logged, since its wording may quote the conversation.
        message = "session %r: %s %s. It is stored, but turnlog will refuse to read the session. %s"
        logger.warning(message, self.id, subject, verdict, self.refusal.hint or "")

    def _note_cut(self, parsed: Parsed) -> None:
        if parsed.row and is_inherited_marker(parsed.row):
            self.seed_length = parsed.event.seq

    def _find_end(self, on_event: Callable[[Event], object]) -> None:
        """Go through the rows of a log that reading refuses, and cut off its torn tail."""
        count = 0
        with self._log.backend.read(self.id) as reader:
            for parsed in stored_rows(reader):
                self._note_cut(parsed)
                on_event(parsed.event)
                count += 1
        if reader.lacks_final_lf:
            raise damaged(count - 1)
        revision = reader.log.revision
        if reader.torn_tail:
            if (folder := self._log.backend.folder) is None:
                raise damaged(count)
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
