"""Appending to a log under its claim. `Writer`, `RawWriter` and `Store.append` all write through a `LogWriter`."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from turnlog.backends import Change, Claim, Entry
from turnlog.backends.attachments import not_stored
from turnlog.conversation.batch import now
from turnlog.conversation.rules import check_writable
from turnlog.core.attachments import hold_references
from turnlog.core.follow.cache import StateCache
from turnlog.core.follow.ranges import replaced
from turnlog.core.follow.state import LogState
from turnlog.core.history.backups import Backups
from turnlog.core.manifest import Manifest
from turnlog.core.write.rewrite import rewrite
from turnlog.format import jsontext
from turnlog.format.current import KNOWN_TYPES, CurrentCodec, Draft, Validator, draft_line
from turnlog.format.errors import BackendError, InvalidEventError, TurnlogError, copy_of, error_context
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.shapes import Violation

_Result = TypeVar("_Result")
# A writer's first appends bring the time of the last event along, which saves a request one write when it closes.
# A writer that stays open leaves the time to its checkpoints, since each new one changes the backend's indexes.
_TIMED_APPENDS = 8
_REOPEN_HINT = "Resume or open the session again"


def make_appendable(cache: StateCache, claim: Claim, entry: Entry, state: LogState | None = None) -> LogState:
    """Leave the log in the current format with nothing after its last row.

    `entry` is from after the claim was taken, and so is `state`, if the caller has one.
    """
    sessions = cache.sessions
    if entry.inspection.version != CURRENT_VERSION:
        return rewrite(sessions, claim, entry.id)
    state = state or cache.at_end(entry)
    if len(entry.backups) != len(Manifest.of(entry).backups):
        # A backup without a record is judged by the live log, so it gets one before that log grows.
        if entry.live.revision != state.revision:
            raise replaced()
        if (manifest := Backups(sessions, entry).manifest.encode()) != entry.notes:
            claim.commit(Change.of(entry, notes=manifest))
    if state.has_torn_tail and not state.has_debris and sessions.backend.folder:
        sessions.backend.folder.cut_tail(claim, str(state.revision))
        state = cache.at_end(sessions.entry(entry.id))
    return state if state.is_appendable else rewrite(sessions, claim, entry.id)


class LogWriter:
    """Owns a session's claim and the end of its log. Threads that share it make their calls through `run`.

    Rows that nobody has said, such as a turn's start, can be *held*: checked now, and stored with the next batch.
    """

    def __init__(self, cache: StateCache, claim: Claim, state: LogState) -> None:
        self.cache, self.claim, self.backend = cache, claim, cache.sessions.backend
        self.header = state.validator.header
        self.codec = CurrentCodec(self.header)
        self._process = os.getpid()
        self._mutex = threading.Lock()
        self._appends = 0
        self._refusal: TurnlogError | None = None  # Why it accepts no more rows.
        self.go_on_from(state)

    def go_on_from(self, state: LogState) -> None:
        """Take this state for that of the log's end."""
        self.state, self.next_seq, self.revision = state, state.next_seq, state.revision
        state.is_ready_to_append = True
        self.held: list[Event] = []  # `next_seq` counts them, and the validator has seen them.
        self.is_in_step = True  # Whether the validator has seen exactly the log's rows, and found them valid.
        self._unnoted_bytes = 0  # Stored since it last was in step.
        self._rows_in_doubt = b""  # A batch whose write was interrupted, and which may be stored or not.

    def go_on_unchecked(self, next_seq: int, revision: str) -> None:
        """Take this for the end of a log that the rules do not accept."""
        self.next_seq, self.revision, self.is_in_step = next_seq, revision, False

    def run(self, work: Callable[[], _Result]) -> _Result:
        """Do some work with no other in between. Any `TurnlogError` but a refused batch is the end of the writer."""
        self.require_usable()  # Before the mutex, which a forked child may have inherited locked.
        with self._mutex, error_context(self.header.id, self.backend.location):
            if self._refusal:
                raise copy_of(self._refusal)
            try:
                return work()
            except InvalidEventError:
                raise
            except TurnlogError as error:
                self.give_up(error)
                raise

    def give_up(self, error: TurnlogError) -> None:
        """Refuse all further work. After a failed write, nobody knows what the log holds until it is read again."""
        if self._refusal is None:
            self._refusal = copy_of(error)
            self._refusal.finding, self._refusal.hint = f"this writer failed earlier ({error.reason})", _REOPEN_HINT

    def require_usable(self) -> None:
        """Raise if the writer is closed, has failed, or was inherited by a forked child."""
        if os.getpid() != self._process:
            finding, hint = "the session was opened for writing by another process", "Open it again in this one"
            raise BackendError(finding, hint=hint, session_id=self.header.id, location=self.backend.location)
        if self._refusal:
            with error_context(self.header.id, self.backend.location):
                raise copy_of(self._refusal)

    def validator(self) -> Validator:
        """The rules' state at the log's end. After a refused or interrupted batch, the last rows are read again."""
        if self.is_in_step:
            return self.state.validator
        sessions, snapshot = self.cache.sessions, self.state.last_snapshot
        if self._rows_in_doubt:  # Ctrl-C most often comes during a sync, after the write. It may also tear the write.
            state = make_appendable(self.cache, self.claim, sessions.entry(self.header.id))
        else:
            state = LogState.restore(sessions, snapshot) if snapshot else LogState(sessions, self.state.stored_header)
            state.catch_up()
        # Where there is no lock, a rival's log or batch may stand in the place of ours.
        self.state.ranges.require_continued()
        held, stored = self.held, self.next_seq - len(self.held)
        added = state.ranges.lines(stored, state.next_seq - 1) if state.next_seq > stored else ()
        if state.next_seq < stored or b"".join(added) not in (b"", self._rows_in_doubt):
            raise replaced()
        self.go_on_from(state)
        if state.next_seq == stored:
            self.append_lines([event.line for event in held], hold=True)
        return state.validator

    def append_lines(self, lines: list[bytes], *, hold: bool = False) -> list[Event]:
        """Check a batch and store or `hold` it, or raise `InvalidEventError` and store nothing."""
        if not lines:
            return []
        events, rows = self.check(lines), b"".join(lines)
        if missing := hold_references(self.backend, self.header.id, [rows]):
            reason = f"nothing was written, since {not_stored(missing[0]).finding}"
            raise InvalidEventError(reason, hint="Attach it to this session first")
        if hold:
            self.held, self.next_seq, self.is_in_step = self.held + events, self.next_seq + len(events), True
        else:
            self.store(rows, len(lines), is_valid=True)
        return events

    def flush(self) -> None:
        """Store the rows that are held."""
        self.validator()
        if self.held:
            self.store(b"", 0, is_valid=True)

    def state_for_reader(self) -> LogState | None:
        """A state of the reader's own at the log's end. None if the writer is busy, so that no read waits for it."""
        if os.getpid() != self._process or not self._mutex.acquire(blocking=False):
            return None
        try:
            if self._refusal or not self.is_in_step:
                return None
            if any(event.type == "system/message" for event in self.held):
                self.flush()  # The model must not be sent the prompt that this one replaces.
            return None if self.held else LogState.restore(self.cache.sessions, self.state.snapshot())
        except TurnlogError as error:
            self.give_up(error)
            raise
        finally:
            self._mutex.release()

    def store(self, rows: bytes, count: int, *, is_valid: bool) -> None:
        """Store `count` rows whose attachments are held. `is_valid` says that the validator accepts the log so far."""
        if self.held:
            rows = b"".join([*(event.line for event in self.held), rows])
        self.is_in_step, self._rows_in_doubt = False, rows
        self._appends += 1
        if is_valid and self._appends <= _TIMED_APPENDS and (direct := self.backend.access.direct):
            self.revision = direct.append(self.claim, rows, str(self.revision), self.state.last_active)
            self.state.activity_saved_at = self.revision
        else:
            self.revision = self.claim.append(rows, str(self.revision))
        self._unnoted_bytes += len(rows)
        if is_valid:
            self.state.note_append(self.revision, self._unnoted_bytes)
            self._unnoted_bytes = 0
        self.next_seq, self.held, self.is_in_step, self._rows_in_doubt = self.next_seq + count, [], is_valid, b""
        if is_valid and self.state.is_checkpoint_due:
            self.state.save(self.claim)

    def encode(self, drafts: Iterable[Draft]) -> list[bytes]:
        """The lines that these drafts make at the log's end."""
        lines: list[bytes] = []
        time = now()
        for draft in drafts:
            try:
                lines.append(draft_line(draft, self.next_seq + len(lines), time))
            except Violation as violation:
                raise _invalid(self.next_seq + len(lines), violation) from None
        return lines

    def check(self, lines: list[bytes]) -> list[Event]:
        """Take the rules past these lines, or raise `InvalidEventError`. Each passes the rules that reading applies."""
        validator, self.is_in_step = self.validator(), False
        return [self._checked(validator, line) for line in lines]

    def close(self) -> None:
        """Save, unless the writer has failed, and give up the claim. Rows that are held are dropped."""
        if os.getpid() != self._process:
            self.claim.release()  # The log stays the parent's to write.
            return
        with self._mutex:
            is_sound, self._refusal = self._refusal is None, BackendError("this writer is closed", hint=_REOPEN_HINT)
            with self.claim:
                if self.held:
                    self._drop_held()
                if is_sound:
                    self.save()

    def save(self) -> None:
        """Save what the backend and the cache keep about the log's end."""
        if self.is_in_step and self.revision is not None:
            self.state.save(self.claim)
            self.cache.keep(self.state)

    def _drop_held(self) -> None:
        snapshot = self.state.last_snapshot
        self.next_seq, self.held, self.is_in_step = self.next_seq - len(self.held), [], False
        if snapshot and snapshot.revision == self.revision:
            with suppress(TurnlogError):
                self.go_on_from(LogState.restore(self.cache.sessions, snapshot))

    def _checked(self, validator: Validator, line: bytes) -> Event:
        # The rules see the line parsed again, which is what a reader will see.
        seq = validator.next_seq
        try:
            row = self.codec.check(jsontext.loads(line))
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
