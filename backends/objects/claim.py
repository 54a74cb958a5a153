"""Writing a session: store the data where no record names it, then publish the record that does."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from msgspec.structs import replace

from turnlog.backends.contract import Claim
from turnlog.backends.objects import layout
from turnlog.backends.objects.journal import RECORDS_KEPT, Head, Journal
from turnlog.backends.objects.layout import Log, Segment, State
from turnlog.backends.objects.segments import (
    RECENT_BYTES,
    MissingSegmentError,
    SegmentReader,
    Segments,
    cut,
    kept_in_merge,
)
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Change, StoredLog, tail_name
from turnlog.format.errors import SessionExistsError, TurnlogError, WriteConflictError, error_context
from turnlog.format.header import inspect_header

if TYPE_CHECKING:
    from turnlog.backends.objects.s3 import Bucket

_ATTEMPTS = 10

# From the journal's head to the next state, and the orphaned objects to remove if that state is published.
_Plan = Callable[[Head], tuple[State, set[str]]]


class ObjectClaim(Claim):
    """It excludes nobody. Each write is checked against the journal's head, and counts only if it follows that head."""

    def __init__(self, bucket: "Bucket", session_id: str, head: Head) -> None:
        key = layout.key_of(session_id)
        self._bucket, self._session_id, self._head = bucket, session_id, head
        self._journal, self._segments = Journal(bucket, key), Segments(bucket, key)
        self._staged: dict[str, tuple[Log, str]] = {}  # Each with the session's `sweep` from before it was staged.
        self._unpublished: set[str] = set()  # Objects of this claim that no record names, for certain.
        self._garbage: set[str] = set()  # Objects that no record will name again.
        self._unwitnessed: Head | None = None  # Where this claim last left the journal.

    def append(self, rows: bytes, at: str) -> str:
        def appended(head: Head) -> tuple[State, set[str]]:
            log = _live_at(head.state, at)
            log = replace(log, recent=log.recent + rows, modified=time.time())
            if len(log.recent) >= RECENT_BYTES:
                log = self._spill(log, kept_in_merge(log.segments, len(log.recent)))
            return replace(head.state, live=log), set()

        live = self._write(appended).live
        assert live
        if self._garbage or len(self._head.listing) > 3 * RECORDS_KEPT:
            with suppress(TurnlogError):  # The batch is stored. What is left over is tried again later.
                self._remove_garbage(self._head.outdated(keeping=RECORDS_KEPT))
        return live.revision

    def stage(self, header_line: bytes, blocks: Iterable[bytes]) -> StoredLog:
        with error_context(self._session_id, self._bucket.location):
            sweep = self._head.state.sweep
        segments = self._store(blocks)
        log = Log(layout.fresh_name(), inspect_header(header_line).version, header_line, time.time(), segments)
        self._staged[log.name] = (log, sweep)
        return self._segments.describe(log)

    def read_staged(self, log: StoredLog) -> LogReader:
        def look_again() -> Log:
            return self._still_staged(log, self._journal.head().state)

        staged = self._still_staged(log, self._head.state)
        return SegmentReader(self._session_id, self._segments, staged, look_again=look_again)

    def commit(self, change: Change) -> None:
        def committed(head: Head) -> tuple[State, set[str]]:
            state = self._changed(head.state, change)
            orphans = self._stored_names() - head.state.segment_names() - self._unpublished
            return replace(state, sweep=layout.fresh_name()) if orphans else state, orphans

        self._write(committed)
        if self._garbage:
            with suppress(TurnlogError):  # The change is made. What is left over is tried again on release.
                self._remove_garbage(self._head.outdated())

    def delete(self) -> None:
        last_seen = self._head.number

        def deleted(head: Head) -> tuple[State, set[str]]:
            if head.number != last_seen:
                raise WriteConflictError("another writer has changed it meanwhile, so it was not deleted")
            return State(sweep=layout.fresh_name()), self._stored_names() - self._unpublished

        self._write(deleted)
        self._tidy_up()

    def release(self) -> None:
        self._staged.clear()
        self._garbage |= self._unpublished
        self._unpublished.clear()
        with suppress(TurnlogError):  # Left-over objects do no harm, and the session's next commit sweeps them away.
            self._tidy_up()

    def _write(self, plan: _Plan) -> State:
        """Publish what `plan` makes of the head. If another writer is quicker, `plan` judges the new head."""
        with error_context(self._session_id, self._bucket.location):
            # Without this look a long-stale writer would still lose, but could not always tell that it had.
            self._head = self._journal.head(known=self._head)
            for _ in range(_ATTEMPTS):
                before = self._head
                try:
                    state, orphans = plan(before)
                except MissingSegmentError:
                    self._head = self._journal.head(known=before)
                    if self._head.number == before.number:
                        raise
                    continue
                if self._publish(state, before):
                    superseded = before.record.state.segment_names() if before.record else set()
                    self._garbage |= (orphans | superseded) - state.segment_names()
                    return state
            raise WriteConflictError("other writers keep changing it. Try again")

    def _publish(self, state: State, before: Head) -> bool:
        # A request that fails may still take effect, even later. So until this one is known to have lost, the claim
        # gives up what the record names: it must neither remove those objects nor publish them a second time.
        staged, unpublished = self._staged, self._unpublished
        published_logs = {log.name for log in state.logs}
        self._staged = {name: entry for name, entry in staged.items() if name not in published_logs}
        self._unpublished = unpublished - state.segment_names()

        won, self._head = self._journal.publish(self._bucket, self._session_id, state, before)
        if not won:
            self._staged, self._unpublished = staged, unpublished
            with suppress(TurnlogError):  # The record may have been stored as a stray.
                self._bucket.remove(self._head.outdated())
            return False
        for name, (log, sweep) in self._staged.items():
            if before.record is None or sweep == before.record.state.sweep:
                self._staged[name] = (log, state.sweep)  # A claim's own sweep spares what it has staged.
        self._unwitnessed = self._head if self._head.number == before.number + 1 else None
        return True

    def _changed(self, state: State, change: Change) -> State:
        if change.expected is not None:
            _live_at(state, change.expected)
        elif state.live:
            raise SessionExistsError("it exists already")
        live, backups = state.live, {log.name: log for log in state.backups}
        for dropped in change.drop:
            _take_backup(backups, dropped)
        backups |= {added.name: self._still_staged(added, state) for added in change.add}
        if change.live:
            staged = change.live.name in self._staged
            live = self._still_staged(change.live, state) if staged else _take_backup(backups, change.live)
            if state.live and not change.discard_displaced:
                # Its recent rows would otherwise be written again with every record.
                backups[state.live.name] = self._spill(state.live, len(state.live.segments))
        tails = dict(state.tails)
        for tail in change.tails:
            if tail_name(tail) not in tails:
                tails[tail_name(tail)] = self._store([tail])
        fork = None
        if change.fork:
            parent = change.fork.parent_session
            fork = (None if parent is None else layout.to_bytes(parent), change.fork.seed_length)
        return State(live, tuple(backups.values()), tails, fork, change.notes, state.sweep)

    def _still_staged(self, wanted: StoredLog, state: State) -> Log:
        log, sweep = self._staged.get(wanted.name, (None, None))
        if log is None or sweep != state.sweep:
            raise WriteConflictError("the staged log is gone, for another writer has changed the session. Try again")
        return log

    def _spill(self, log: Log, kept: int) -> Log:
        """Move the recent rows to segments, together with those of all but the first `kept` segments."""
        merged = self._store(chain(map(self._segments.read, log.segments[kept:]), [log.recent]))
        return replace(log, segments=log.segments[:kept] + merged, recent=b"")

    def _store(self, pieces: Iterable[bytes]) -> tuple[Segment, ...]:
        segments = []
        for data in cut(pieces):
            name, frame = layout.fresh_name(), layout.compress(data)
            self._unpublished.add(name)
            self._bucket.create(self._segments.path(name), frame)  # Only its own first attempt can have the name.
            segments.append(Segment(name, len(data), len(frame)))
        return tuple(segments)

    def _stored_names(self) -> set[str]:
        return {found.name for found in self._bucket.below(self._segments.folder)}

    def _remove_garbage(self, records: Iterable[str]) -> None:
        self._bucket.remove([*map(self._segments.path, self._garbage), *records])
        self._garbage.clear()

    def _tidy_up(self) -> None:
        head, self._unwitnessed = self._unwitnessed, None
        self._remove_garbage(head.outdated() if head else ())
        if head:
            self._journal.witness(self._bucket, head)  # Last, so that it also says that a delete was carried through.


def _live_at(state: State, revision: str) -> Log:
    if state.live is None:
        raise WriteConflictError("another writer has deleted it")
    if state.live.revision != revision:
        raise WriteConflictError("another writer has changed it. Read it again before writing")
    return state.live


def _take_backup(backups: dict[str, Log], wanted: StoredLog) -> Log:
    log = backups.pop(wanted.name, None)
    if log is None or log.revision != wanted.revision:
        raise WriteConflictError(f"its log {wanted.name} has changed or is gone. Read the session again")
    return log
