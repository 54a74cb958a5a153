"""Sessions in turnlog's own object layout."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from turnlog.backends.abilities import Checkpoints, Labels
from turnlog.backends.contract import Backend, Claim
from turnlog.backends.objects import layout
from turnlog.backends.objects.attachments import ObjectAttachments, WritableObjectAttachments
from turnlog.backends.objects.claim import ObjectClaim
from turnlog.backends.objects.files import FileInfo, Files, WritableFiles, require_writable
from turnlog.backends.objects.journal import Head, Journal
from turnlog.backends.objects.layout import Log
from turnlog.backends.objects.segments import SHORT_ROW_BYTES, SegmentReader, Segments, last_row_of
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry, StoredLog
from turnlog.format.errors import (
    ConfigError,
    CorruptLogError,
    SessionExistsError,
    SessionNotFoundError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import Header, inspect_header, malformed

logger = logging.getLogger(__name__)


class ObjectStore(Backend):
    """A store of journals and segments, whose marker has already been checked."""

    def __init__(self, files: Files, layout_version: int) -> None:
        self._files = files
        self.location = files.location
        self._labels = self.labels = _Labels(files, layout_version)
        self._checkpoints = self.checkpoints = _Checkpoints(files)

    def exists(self) -> bool:
        return True

    def list(self) -> Sequence[Entry]:
        def entry_of(key: str) -> Entry | None:
            head = Journal(self._files, key).head(listing=journals[key])
            live = head.record.state.live if head.record else None
            if live and (live.recent or not live.segments) and len(row := last_row_of(live.recent)) <= SHORT_ROW_BYTES:
                last_rows[live.revision] = row
            return self._entry(key, head) if head.holds_session else None

        last_rows: dict[str, bytes] = {}
        self._checkpoints.listed_last_rows = last_rows
        journals: dict[str, list[FileInfo]] = defaultdict(list)
        for found in self._files.below(layout.JOURNALS):
            journals[found.path.split("/")[1]].append(found)
        if not journals and self._files.get(layout.MARKER) is None:
            raise ConfigError("the store is no longer there", location=self.location)
        return [entry for entry in self._files.concurrently(entry_of, [*journals]) if entry]

    def stat(self, session_id: str) -> Entry:
        return self._entry(layout.key_of(session_id), _existing(self._files, session_id), session_id)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        return _reader(self._files, session_id, backup, after, None)

    def read_tail(self, session_id: str, name: str) -> bytes:
        with error_context(session_id, self.location):
            segments = _existing(self._files, session_id).state.tails.get(name)
            if segments is None:
                raise SessionNotFoundError(f"it has no saved tail {name!r}")
            return b"".join(map(Segments(self._files, layout.key_of(session_id)).read, segments))

    def attachments(self) -> ObjectAttachments:
        if isinstance(self._files, WritableFiles):
            return WritableObjectAttachments(self._files, self.list)
        return ObjectAttachments(self._files)

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        with error_context(session_id, self.location):
            head = Journal(self._files, layout.key_of(session_id)).head()
            claim = ObjectClaim(require_writable(self._files), session_id, head, self._labels.raise_layout)
            if creating and head.holds_session:
                raise SessionExistsError("it exists already")
            if creating or head.holds_session:
                return claim
            if head.number and not head.is_marked_seen:
                # A delete was cut short before it had removed the data. On a conflict, another writer sees to that.
                with suppress(WriteConflictError):
                    claim.delete()
            raise SessionNotFoundError("there is no such session")

    def close(self) -> None:
        self._files.close()

    def _entry(self, key: str, head: Head, session_id: str | None = None) -> Entry:
        size, modified = (head.listed.size, head.listed.modified) if head.listed else (0, 0.0)
        if head.record is None:
            where = self._files.locate(Journal(self._files, key).folder)
            unreadable = StoredLog("unreadable", None, where, size, modified, f"unreadable:{head.number}")
            return Entry(session_id or layout.id_of(key), malformed(str(head.fault)), unreadable)
        state, segments = head.state, Segments(self._files, key)
        assert state.live
        return Entry(
            id=layout.to_text(head.record.session_id),
            inspection=inspect_header(state.live.header_line),
            live=segments.describe(state.live, size),
            backups=tuple(map(segments.describe, state.backups)),
            tails=tuple(state.tails),
            fork=layout.decode_fork(state.fork),
            notes=state.notes,
            labels=dict(state.labels),
        )


class _Labels(Labels):
    def __init__(self, files: Files, layout_version: int) -> None:
        self._files = files
        self._layout = layout_version

    def change(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        bucket = require_writable(self._files)
        with ObjectClaim(bucket, session_id, _existing(bucket, session_id), self.raise_layout) as claim:
            claim.label(changes)

    def raise_layout(self) -> None:
        """Mark the store as one with labels, so that a turnlog that would lose them refuses it."""
        bucket, version = require_writable(self._files), layout.LAYOUT_WITH_LABELS
        if self._layout < version:
            if layout.check_marker(bucket.get(layout.MARKER) or b"", bucket.location) < version:
                bucket.put(layout.MARKER, layout.marker(version))
            self._layout = version


class _Checkpoints(Checkpoints):
    def __init__(self, files: Files) -> None:
        self._files = files
        # By revision, the last rows that the latest listing came across. They spare `last_row` its requests.
        self.listed_last_rows: dict[str, bytes] = {}

    def save(self, claim: Claim, at: str, last_active: int, checkpoint: bytes | None) -> None:
        assert isinstance(claim, ObjectClaim)
        claim.save_checkpoint(at, last_active, checkpoint)

    def load(self, session_id: str) -> bytes | None:
        return self._files.get(Segments(self._files, layout.key_of(session_id)).path(layout.CHECKPOINT))

    def read_range(self, session_id: str, after: str | None, until: str) -> LogReader:
        return _reader(self._files, session_id, None, after, until)

    def last_row(self, entry: Entry) -> bytes | None:
        if (row := self.listed_last_rows.get(entry.live.revision)) is not None:
            return row
        try:
            live = _existing(self._files, entry.id).state.live
            return Segments(self._files, layout.key_of(entry.id)).last_row(live) if live else None
        except CorruptLogError as error:  # A segment may just have been merged. A full read tells that from damage.
            logger.debug("session %r: cannot read the last row alone: %s", entry.id, error)
            return None


def _reader(files: Files, session_id: str, backup: str | None, after: str | None, until: str | None) -> LogReader:
    key, head = layout.key_of(session_id), _existing(files, session_id)
    with error_context(session_id, files.location):
        log = head.state.live if backup is None else _named(head.state.backups, backup)
        if log is None:
            raise SessionNotFoundError(f"it has no backup {backup!r}")
        start = 0 if after is None else log.offset_of(after)
        end = None if until is None else log.offset_of(until)

    def reload() -> Log:
        if current := _named(Journal(files, key).head().state.logs, log.name):
            return current
        raise WriteConflictError("another writer destroyed the log while it was being read")

    size = head.listed.size if head.listed and backup is None else None
    segments = Segments(files, key)
    return SegmentReader(session_id, segments, log, reload=reload, start=start, end=end, record_size=size)


def _existing(files: Files, session_id: str) -> Head:
    with error_context(session_id, files.location):
        head = Journal(files, layout.key_of(session_id)).head()
        if not head.holds_session:
            raise SessionNotFoundError("there is no such session")
        return head


def _named(logs: Sequence[Log], name: str) -> Log | None:
    return next((log for log in logs if log.name == name), None)
