"""Writing a session: store the data where no record names it, then publish the record that does."""

import logging
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from turnlog.backends.contract import LabelledClaim
from turnlog.backends.objects import layout
from turnlog.backends.objects.blobs import name_of
from turnlog.backends.objects.journal import RECORDS_KEPT, Head, Journals
from turnlog.backends.objects.layout import Log, Position, Segment, State
from turnlog.backends.objects.segments import (
    RECENT_BYTES,
    SEGMENT_BYTES,
    SHORT_ROW_BYTES,
    MissingSegmentError,
    SegmentReader,
    Segments,
    kept_in_merge,
    last_row_of,
)
from turnlog.backends.reader import LogReader, regroup
from turnlog.backends.records import Change, StoredLog, merge_labels, resolve, tail_name
from turnlog.backends.zstd.codec import compress
from turnlog.format.errors import (
    BackendError,
    SessionNotFoundError,
    TurnlogError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import inspect_header

logger = logging.getLogger(__name__)

# Labelling does not wait for a writer, so several processes may compete for the next record and all be right.
_ATTEMPTS = 30
_BACKOFF_SECONDS = 0.01
_WORTH_PRUNING = 8  # A writer that closes leaves fewer outdated records and marks than this to the next one.


class _StagedLogGoneError(WriteConflictError):
    """The bucket has been restored, unless a writer that was quicker has collected the log."""


class _Update(NamedTuple):
    """What a write makes of the journal's head."""

    state: State
    orphans: frozenset[str] = frozenset()  # Data objects that no record names, to remove if `state` is published.


class _Staged(NamedTuple):
    log: Log
    gc_token: str  # The session's, from before the log was stored. If that has changed, the log may be gone.


class ObjectClaim(LabelledClaim):
    """A writer of one session. It holds no lock: a write counts only if it directly follows the journal's head."""

    def __init__(self, journals: Journals, session_id: str, head: Head) -> None:
        self._blobs = journals.blobs
        self._session_id = session_id
        self._journal = journals.of(session_id)
        self._segments = Segments(self._blobs, self._journal.key)
        self._process = os.getpid()
        self._head = head
        self._staged: dict[str, _Staged] = {}
        self._unpublished: set[str] = set()  # Segments of this claim that no record names, for certain.
        self._garbage: set[str] = set()  # Segments that no record will name again.
        self._last_written: Head | None = None  # This claim's newest record, until it is marked as seen.
        self.labels = dict(head.state.labels) if head.record else {}

    def append(self, rows: bytes, at: str) -> str:
        def appended(head: Head) -> _Update:
            log = _live_at(head.state, at)
            log = replace(log.appended(rows), modified=time.time())
            if len(log.recent) >= RECENT_BYTES:
                log = self._move_recent_to_segments(log, kept_in_merge(log.segments, len(log.recent)))
            return _Update(replace(head.state, live=log))

        with self._errors():
            seen = self._journal.just_seen()
            is_as_expected = seen and seen.state.live and seen.state.live.revision == at
            live = self._write(appended, seen if is_as_expected else None).live
        assert live
        if self._garbage or len(self._head.listing) > 3 * RECORDS_KEPT:
            with self._best_effort("remove outdated objects"):
                self._collect_garbage(self._head.outdated(keeping=RECORDS_KEPT))
        return live.revision

    def stage(self, header_line: bytes, blocks: Iterable[bytes]) -> StoredLog:
        with self._errors():
            gc_token = self._head.state.gc_token
        segments, recent = self._store_but_last_row(blocks)
        version, end = inspect_header(header_line).version, _end_of(segments)
        log = Log(layout.fresh_name(), version, header_line, time.time(), segments, crc=end.crc, checked=end.offset)
        log = log.appended(recent)
        self._staged[log.name] = _Staged(log, gc_token)
        return self._segments.describe(log)

    def read_staged(self, log: StoredLog) -> LogReader:
        def reload() -> Log:
            return self._still_staged(log, self._journal.head().state)

        staged = self._still_staged(log, self._head.state)
        return SegmentReader(self._session_id, self._segments, staged, reload=reload)

    def commit(self, change: Change) -> None:
        def committed(head: Head) -> _Update:
            state = self._changed(head.state, change)
            stored = self._stored_data()
            if (state.segment_names() & self._unpublished) - stored:
                raise _StagedLogGoneError("the staged log is no longer in the store", hint="Try again")
            orphans = stored - self._unpublished - head.state.segment_names()
            if orphans - {layout.CHECKPOINT}:
                state = replace(state, gc_token=layout.fresh_name())
            return _Update(state, orphans if change.live else orphans - {layout.CHECKPOINT})

        erases = bool(
            change.drop or change.drop_tails or (change.live and change.discard_displaced and change.expected)
        )
        with self._errors():
            if erases:
                self._blobs.check_can_remove_versions()
            self._write(committed)
            if erases:
                self._erase(hint="Once that is put right, it goes with the next log of the session that is freed")
        if self._garbage:
            with self._best_effort("remove outdated objects"):
                self._collect_garbage(self._head.outdated())

    def save_checkpoint(self, at: str, last_active: int, checkpoint: bytes | None) -> None:
        with self._errors():
            live = self._head.state.live
            if checkpoint is None or live is None or live.revision != at:
                return
            path = self._segments.path(layout.CHECKPOINT)
            self._blobs.put(path, checkpoint)
            # A writer that has replaced or deleted the log meanwhile may have cleaned up before this arrived.
            # The claim's own head stays as it is, since `delete` must still notice that writer.
            now = self._journal.head(known=self._head).state.live
            if now is None or now.id != live.id:
                self._blobs.remove([path])
                self._blobs.remove_old_versions(self._segments.folder, keep=lambda name: name != layout.CHECKPOINT)

    def label(self, changes: Mapping[str, str | None]) -> None:
        """Do the work of `Backend.label`."""

        def labelled(head: Head) -> _Update:
            if head.state.live is None:
                raise SessionNotFoundError("there is no such session")
            return _Update(replace(head.state, labels=merge_labels(head.state.labels, changes)))

        with self._errors():
            before = self._head.state
            if labelled(self._head).state != before and before.labels.keys() - self._write(labelled).labels.keys():
                with self._best_effort("remove the records that have a removed label"):
                    self.purge()

    def purge(self) -> None:
        """Remove the session's earlier records, and the old versions of all its objects."""
        with self._errors():
            self._erase(hint="Once that is put right, redact again")

    def delete(self) -> None:
        last_seen = self._head

        def deleted(head: Head) -> _Update:
            if head.number != last_seen.number and not _differ_only_in_labels(head, last_seen):
                raise WriteConflictError("another writer has changed it meanwhile, so it was not deleted")
            return _Update(State(gc_token=layout.fresh_name()), self._stored_data() - self._unpublished)

        with self._errors():
            self._blobs.check_can_remove_versions()
            self._write(deleted)
            # The mark comes last, and only after success, so that it also says that the delete was carried through.
            written, self._last_written = self._last_written, None
            self._erase(hint="Once that is put right, `store.delete(id)` removes it")
            if written:
                self._journal.mark_seen(written)

    def release(self) -> None:
        if os.getpid() != self._process:
            return  # What is staged belongs to the parent process, which may yet commit it.
        self._staged.clear()
        unpublished, self._unpublished = self._unpublished, set()
        written, self._last_written = self._last_written, None
        finished = None
        # If the bucket has been restored since, what was outdated may be the session again.
        with self._best_effort("remove outdated objects"):
            if written or self._garbage:
                seen = self._journal.just_seen()
                self._head = seen if seen and seen.continues(self._head) else self._journal.head(known=self._head)
            needed = self._head.record.state.segment_names() if self._head.record else set()
            self._garbage = (self._garbage - needed) | unpublished
            finished = written if written and self._head.continues(written) else None
            outdated = finished.outdated() if finished else []
            self._collect_garbage(outdated if self._garbage or len(outdated) >= _WORTH_PRUNING else [])
        if finished:
            with self._best_effort("mark the newest record as seen"):
                self._journal.mark_seen(finished)

    def _errors(self) -> error_context:
        return error_context(self._session_id, self._blobs.location)

    @contextmanager
    def _best_effort(self, action: str) -> Iterator[None]:
        """For housekeeping after a write that is already stored. The session's next commit or delete catches up."""
        try:
            yield
        except TurnlogError as error:
            logger.warning("session %r: could not %s: %s", self._session_id, action, error)

    def _write(self, update_of: Callable[[Head], _Update], just_seen: Head | None = None) -> State:
        """Publish what `update_of` makes of the head. If another writer is quicker, it is called with the new head."""
        # Without this look a long-stale writer would still lose, but could not always tell that it had.
        self._head = just_seen or self._journal.head(known=self._head)
        for attempt in range(_ATTEMPTS):
            if attempt > 1:
                time.sleep(random.uniform(0, attempt * _BACKOFF_SECONDS))
                self._head = self._journal.head(known=self._head)
            before = self._head
            try:
                state, orphans = update_of(before)
            except (MissingSegmentError, _StagedLogGoneError):
                self._head = self._journal.head(known=before)
                if self._head.number == before.number:
                    raise
                continue
            if self._publish(state, before):
                superseded = before.record.state.segment_names() if before.record else set()
                self._garbage = (self._garbage | orphans | superseded) - state.segment_names()
                return state
        raise WriteConflictError("other writers keep changing it", hint="Try again")

    def _publish(self, state: State, before: Head) -> bool:
        """Try to make `state` the record after `before`. False if another writer was quicker."""
        # A request that fails may still take effect, even later. So until this one is known to have lost, the claim
        # gives up what the record names: it must neither remove those objects nor publish them a second time.
        staged, unpublished = self._staged, self._unpublished
        published_logs = {log.name for log in state.logs}
        self._staged = {name: entry for name, entry in staged.items() if name not in published_logs}
        self._unpublished = unpublished - state.segment_names()

        won, self._head = self._journal.publish(self._session_id, state, before)
        if not won:
            self._staged, self._unpublished = staged, unpublished
            with self._best_effort("remove outdated records"):  # Ours may be among them, as a stray.
                self._blobs.remove(self._head.outdated())
            return False
        for name, (log, gc_token) in self._staged.items():
            if before.record is None or gc_token == before.record.state.gc_token:
                self._staged[name] = _Staged(log, state.gc_token)  # A claim never collects what it has staged.
        self._last_written = self._head if self._head.number == before.number + 1 else None
        return True

    def _changed(self, state: State, change: Change) -> State:
        """The state after a commit. It stores the segments that the new state needs."""
        staged = [log for log, gc_token in self._staged.values() if gc_token == state.gc_token]
        live, backups = resolve(change, state.live, state.backups, staged)
        if backups and backups[-1] is state.live:  # Its recent rows would otherwise be written again with every record.
            backups[-1] = self._move_recent_to_segments(backups[-1], len(backups[-1].segments))

        tails = {name: segments for name, segments in state.tails.items() if name not in change.drop_tails}
        for tail in change.tails:
            if tail_name(tail) not in tails:
                tails[tail_name(tail)] = self._store([tail])

        return replace(
            state,
            live=live,
            backups=tuple(backups),
            tails=tails,
            fork=layout.encode_fork(change.fork),
            notes=change.notes,
            labels=merge_labels(state.labels, change.labels),
        )

    def _still_staged(self, wanted: StoredLog, state: State) -> Log:
        staged = self._staged.get(wanted.name)
        if staged is None or staged.gc_token != state.gc_token:
            raise WriteConflictError(
                "the staged log is gone, for another writer has changed the session", hint="Try again"
            )
        return staged.log

    def _move_recent_to_segments(self, log: Log, kept: int) -> Log:
        """The same log with no recent rows. They are merged with all but the first `kept` segments."""
        pieces = chain(map(self._segments.read, log.segments[kept:]), [log.recent])
        merged = self._store(pieces, log.segments[:kept], log.unchecked)
        return replace(log, segments=log.segments[:kept] + merged, recent=b"")

    def _store(self, pieces: Iterable[bytes], after: Sequence[Segment] = (), unchecked: int = 0) -> tuple[Segment, ...]:
        """Store bytes as new segments. A long row spans several, so that no object is large."""
        segments, end = [], _end_of(after)
        for data in regroup(pieces, SEGMENT_BYTES):
            name, frame = layout.fresh_name(), compress(data)
            self._unpublished.add(name)
            self._blobs.create(self._segments.path(name), frame)  # Only its own first attempt can have the name.
            end = end.after(data, unchecked)
            segments.append(Segment(name, len(data), len(frame), end.crc))
        return tuple(segments)

    def _store_but_last_row(self, blocks: Iterable[bytes]) -> tuple[tuple[Segment, ...], bytes]:
        """Store a log's rows as segments. A short last row is returned instead, to go in the record."""
        held_back = b""

        def all_but_last_row() -> Iterator[bytes]:
            nonlocal held_back
            for number, block in enumerate(filter(None, blocks)):
                yield held_back
                row = last_row_of(block)
                is_only_row = number == 0 and len(row) == len(block)
                held_back = b"" if is_only_row or len(row) > SHORT_ROW_BYTES else row
                yield block[: len(block) - len(held_back)]

        segments = self._store(all_but_last_row())
        return segments, held_back

    def _stored_data(self) -> frozenset[str]:
        """The names of the session's data objects."""
        return frozenset(name_of(found.key) for found in self._blobs.below(self._segments.folder))

    def _collect_garbage(self, records: list[str]) -> None:
        """Remove outdated segments and these records, with their versions where the credentials allow it."""
        had_segments = bool(self._garbage)
        self._remove_garbage(records)
        if not self._blobs.refuses_to_remove_versions:
            self._remove_old_versions(journal=bool(records), data=had_segments)

    def _erase(self, *, hint: str) -> None:
        """Leave no copy of a log that the last write destroyed, or raise. Older records hold rows of it too."""
        try:
            self._remove_garbage(self._head.outdated())
            self._remove_old_versions(journal=True, data=True)
        except TurnlogError as error:
            raise BackendError(
                f"the log is no longer listed, but its data is still in the bucket: {error.finding}",
                hint=hint,
            ) from error

    def _remove_garbage(self, records: list[str]) -> None:
        self._blobs.remove([*map(self._segments.path, self._garbage), *records])
        self._garbage.clear()

    def _remove_old_versions(self, *, journal: bool, data: bool) -> None:
        # If somebody has deleted an object that the session needs, its old version is the only copy left.
        if journal:
            self._blobs.remove_old_versions(self._journal.folder, keep=self._head.is_needed)
        if data and self._head.record:
            needed = self._head.record.state.segment_names()
            self._blobs.remove_old_versions(self._segments.folder, keep=needed.__contains__)


def _end_of(segments: Sequence[Segment]) -> Position:
    return Position(sum(segment.length for segment in segments), segments[-1].crc if segments else 0)


def _differ_only_in_labels(first: Head, second: Head) -> bool:
    if first.record is None or second.record is None:
        return False
    return first.state != second.state and replace(first.state, labels=second.state.labels) == second.state


def _live_at(state: State, revision: str) -> Log:
    if state.live is None:
        raise WriteConflictError("another writer has deleted it")
    if state.live.revision != revision:
        raise WriteConflictError("another writer has changed it", hint="Read it again before writing")
    return state.live
