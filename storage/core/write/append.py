"""Appending to a log under its claim. Each row passes the rules that reading applies before it is stored."""

import time
from collections.abc import Iterable

from turnlog.backends import Change, Claim, Entry
from turnlog.conversation.rules import check_writable
from turnlog.core.attachments import hold_references
from turnlog.core.follow.state import LogState, replaced
from turnlog.core.follow.states import LogStates
from turnlog.core.history.backups import Backups
from turnlog.core.manifest import Manifest
from turnlog.core.write.rewrite import rewrite
from turnlog.format import jsontext
from turnlog.format.current import KNOWN_TYPES, CurrentCodec, Draft, Validator, draft_line
from turnlog.format.errors import InvalidEventError
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.shapes import Violation


def now() -> int:
    """The time for a new event, in milliseconds."""
    return time.time_ns() // 1_000_000


def make_appendable(states: LogStates, claim: Claim, entry: Entry, state: LogState | None = None) -> LogState:
    """Leave the log in the current format with nothing after its last row.

    `entry` is from after the claim was taken, and so is `state`, if the caller has one.
    """
    sessions = states.sessions
    if entry.inspection.version != CURRENT_VERSION:
        return rewrite(sessions, claim, entry.id)
    state = state or states.take(entry)
    if len(entry.backups) != len(Manifest.of(entry).backups):
        _record_backups(states, claim, entry, state)
    if state.has_torn_tail and not state.has_debris:
        claim.cut_tail(str(state.revision))
        state = states.take(sessions.entry(entry.id))
    return state if state.is_appendable else rewrite(sessions, claim, entry.id)


def _record_backups(states: LogStates, claim: Claim, entry: Entry, state: LogState) -> None:
    """A backup without a record is judged by the live log, so it gets one before that log grows."""
    if entry.live.revision != state.revision:
        raise replaced()
    manifest = Backups(states.sessions, entry).manifest.encode()
    if manifest != entry.notes:
        claim.commit(Change(expected=entry.live.revision, fork=entry.fork, notes=manifest))


class AppendState:
    """The end of a log, for one writer. After an error of the storage it is of no further use."""

    def __init__(self, state: LogState) -> None:
        self.header = state.validator.header
        self.next_seq = state.next_seq
        self.rows_in_doubt = b""  # A batch whose write was interrupted, and which may be stored or not.
        self._state, state.is_writers = state, True
        self._codec = CurrentCodec(self.header)
        self._is_spoilt = False  # The validator has seen rows that the log does not hold.

    @property
    def state(self) -> LogState:
        """The log's state. After a refused batch it is rebuilt from the last checkpoint and the few rows since."""
        if self._is_spoilt:
            state = self._state.at_last_checkpoint()
            state.catch_up()
            self._state.require_continued()  # Where there is no lock, a rival's log may have the same length.
            if state.next_seq != self.next_seq:
                raise replaced()
            self._state, self._is_spoilt = state, False
        return self._state

    def append(self, claim: Claim, drafts: Iterable[Draft]) -> list[Event]:
        """Check a batch and store it, or raise `InvalidEventError` and store nothing."""
        return self.append_lines(claim, self._lines_of(drafts))

    def append_lines(self, claim: Claim, lines: list[bytes]) -> list[Event]:
        """The same for rows that are encoded already."""
        if not lines:
            return []
        state, events, rows = self.state, self._check(lines), b"".join(lines)
        hold_references(state.sessions.backend, self.header.id, [rows])
        self.rows_in_doubt = rows
        state.note_append(claim.append(self.rows_in_doubt, str(state.revision)), len(self.rows_in_doubt))
        self.next_seq, self._is_spoilt, self.rows_in_doubt = state.next_seq, False, b""
        if not state.is_saved:
            state.save(claim)
        return events

    def rehearse(self, drafts: Iterable[Draft]) -> None:
        """Raise what `append` would raise about the batch, and store nothing."""
        self._check(self._lines_of(drafts))

    def finish(self, states: LogStates, claim: Claim) -> None:
        """Save what the backend keeps about the log's end, and hand the state on to the session's next user."""
        if not self._is_spoilt:
            self._state.save(claim)
            states.give_back(self._state)

    def after_interruption(self, states: LogStates, claim: Claim) -> "AppendState":
        """Find out whether `rows_in_doubt` were stored. Ctrl-C most often comes during a sync, after the write."""
        self._state.require_continued()
        state = make_appendable(states, claim, states.sessions.entry(self.header.id))
        stored = b"".join(state.lines(self.next_seq, state.next_seq - 1)) if state.next_seq > self.next_seq else b""
        # Where there is no lock, a rival's batch may stand in its place.
        if state.next_seq < self.next_seq or stored not in (b"", self.rows_in_doubt):
            raise replaced()
        return AppendState(state)

    def _lines_of(self, drafts: Iterable[Draft]) -> list[bytes]:
        lines: list[bytes] = []
        time = now()
        for draft in drafts:
            try:
                lines.append(draft_line(draft, self.next_seq + len(lines), time))
            except Violation as violation:
                raise _invalid(self.next_seq + len(lines), violation) from None
        return lines

    def _check(self, lines: list[bytes]) -> list[Event]:
        validator, self._is_spoilt = self.state.validator, True
        return [self._checked(validator, line) for line in lines]

    def _checked(self, validator: Validator, line: bytes) -> Event:
        # The rules see the line parsed again, which is what a reader will see.
        seq = validator.next_seq
        try:
            row = self._codec.check(jsontext.loads(line))
            if not row.get("ignorable") and row["type"] not in KNOWN_TYPES and row["type"] not in validator.event_types:
                raise Violation(
                    f"the type {jsontext.quote(row['type'])} is unknown. "
                    "Mark the event ignorable, or name the type in the store's event_types"
                )
            check_writable(validator, row)
            validator.check(row)
            validator.finish()  # A crash may keep any beginning of a batch, so each must be a valid log.
        except Violation as violation:
            raise _invalid(seq, violation) from None
        return Event(row["type"], seq, row["time"], line)


def _invalid(seq: int, violation: Violation) -> InvalidEventError:
    return InvalidEventError(f"the event for seq {seq} is not valid, so nothing was written: {violation}")
