"""The end of a live log, where appending goes on: its position, and the state of the rules there."""

import time
from collections.abc import Iterable
from typing import Self

from turnlog.backends import Change, Claim
from turnlog.conversation.rules import check_writable
from turnlog.core.history.backups import Backups
from turnlog.core.history.manifest import Manifest
from turnlog.core.read import SessionReader
from turnlog.core.rewrite import needs_rewriting, require_same_log, rewrite
from turnlog.format import jsontext
from turnlog.format.current import KNOWN_TYPES, CurrentCodec, Draft, Validator, draft_line
from turnlog.format.errors import InvalidEventError, WriteConflictError
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.restore import Restoration
from turnlog.format.shapes import Violation

CHANGED = "another writer has changed the log. Open it again"


def now() -> int:
    return time.time_ns() // 1_000_000


class AppendState:
    """Not for two threads at once. After an error of the storage, it is of no further use."""

    def __init__(self, logs: SessionReader, validator: Validator, revision: str) -> None:
        self.header = validator.header
        self.next_seq = validator.next_seq
        self._last_time = validator.last_time
        self.logs = logs
        self._codec = CurrentCodec(self.header)
        self._revision = revision
        self.rows_in_doubt = b""  # A batch whose write was interrupted, and which may be stored or not.
        # None while it has seen events that the log does not hold. Copying it before each batch, to undo those,
        # would make appending slower as the log grows, so it is rebuilt from the log when that is needed.
        self._validator: Validator | None = validator

    @classmethod
    def prepare(cls, logs: SessionReader, claim: Claim, session_id: str) -> Self:
        """Read the log through, and leave it as v4 with nothing after its last row."""
        entry = logs.entry(session_id)
        if entry.inspection.version == CURRENT_VERSION:
            log = logs.check(session_id)
            revision = log.reader.log.revision
            if len(entry.backups) > len(Manifest.of(entry).backups):
                require_same_log(entry, log.reader.log)
                notes = Backups(logs.backend, entry).notes.encode()
                claim.commit(Change(expected=revision, fork=entry.fork, notes=notes))
            if log.reader.torn_tail and not log.restoration.codec.debris_bytes:
                revision = claim.cut_tail(revision)
                if log.departures:  # The tail may have been the only one.
                    return cls.prepare(logs, claim, session_id)
            if not needs_rewriting(log):
                return cls(logs, log.restoration.validator, revision)
        staged = rewrite(logs, claim, session_id)
        return cls(logs, staged.validator, staged.log.revision)

    @property
    def mark(self) -> tuple[int, int]:
        """Tells this log from one of the same length that has taken its place."""
        return self.header.created_at, self._last_time

    @property
    def validator(self) -> Validator:
        if self._validator is None:
            log = self.logs.check(self.header.id)
            if log.restoration.validator.next_seq != self.next_seq:
                raise WriteConflictError(CHANGED)
            self._validator = log.restoration.validator
        return self._validator

    def catch_up(self) -> bool:
        """Take in what others have appended. False if the log has changed in some other way."""
        if self._validator is None:
            return False
        restoration = Restoration.continuing(self._validator)
        try:
            with self.logs.backend.read(self.header.id, after=self._revision) as reader:
                restoration.check(reader.blocks())
        except WriteConflictError:
            return False
        self._advance(self._validator, reader.log.revision)
        return not (reader.torn_tail or restoration.codec.debris_bytes or restoration.departures)

    def append(self, claim: Claim, drafts: Iterable[Draft]) -> list[Event]:
        lines: list[bytes] = []
        time = now()
        for draft in drafts:
            try:
                lines.append(draft_line(draft, self.next_seq + len(lines), time))
            except Violation as violation:
                raise _invalid(self.next_seq + len(lines), violation) from None
        return self.append_lines(claim, lines)

    def append_lines(self, claim: Claim, lines: list[bytes]) -> list[Event]:
        if not lines:
            return []
        validator, self._validator = self.validator, None
        events = [self._checked(validator, line) for line in lines]
        self.rows_in_doubt = b"".join(lines)
        self._advance(validator, claim.append(self.rows_in_doubt, self._revision))
        self.rows_in_doubt = b""
        return events

    def after_interruption(self, claim: Claim) -> Self:
        """Ctrl-C most often arrives during a sync, and is then raised after the batch has been stored."""
        tip = self.prepare(self.logs, claim, self.header.id)
        with self.logs.backend.read(self.header.id, after=self._revision) as reader:
            # Where there is no lock, a rival's batch may stand in its place.
            if b"".join(reader.blocks()) not in (b"", self.rows_in_doubt):
                raise WriteConflictError(CHANGED)
        return tip

    def _advance(self, validator: Validator, revision: str) -> None:
        self._validator, self._revision = validator, revision
        self.next_seq, self._last_time = validator.next_seq, validator.last_time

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
