"""Sessions in turnlog's own object layout."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from turnlog.backends.attachments import Attachments
from turnlog.backends.blobs import Blob, BlobStore
from turnlog.backends.contract import Access, Backend, Checkpoints, Claim, Labels
from turnlog.backends.objects import layout
from turnlog.backends.objects.attachments import ObjectAttachments, WritableObjectAttachments
from turnlog.backends.objects.blobs import Blobs, concurrently, locate
from turnlog.backends.objects.claim import ObjectClaim
from turnlog.backends.objects.journal import Head, Journal, Journals
from turnlog.backends.objects.layout import Log
from turnlog.backends.objects.marker import Marker
from turnlog.backends.objects.probe import check_server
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
    """A store of journals and segments, on any `BlobStore`. Where there is nothing, the first write makes it."""

    def __init__(self, driver: BlobStore, location: str, *, is_read_only: bool = False) -> None:
        self.location, self.access = location, Access(is_read_only=is_read_only)
        self._blobs = Blobs(driver, location)
        self._marker = Marker(self._blobs)
        self._journals = Journals(self._blobs)
        self._is_ready_to_write = False
        # By process id, since a child that is forked during the probe would find its parent's lock taken for ever.
        self._first_write_locks: dict[int, threading.Lock] = {}
        self.labels = _Labels(self._claim)
        self._checkpoints = self.checkpoints = _Checkpoints(self._journals, self._marker)

    def exists(self) -> bool:
        return self._marker.version() is not None

    def list(self) -> Sequence[Entry]:
        def entry_of(key: str) -> Entry | None:
            head = Journal(self._journals, key).head_in(journals[key])
            live = head.record.state.live if head.record else None
            if live and (live.recent or not live.segments) and len(row := last_row_of(live.recent)) <= SHORT_ROW_BYTES:
                last_rows[live.revision] = row
            return self._entry(key, head) if head.holds_session else None

        self._marker.require()
        last_rows: dict[str, bytes] = {}
        self._checkpoints.listed_last_rows = last_rows
        journals: dict[str, list[Blob]] = defaultdict(list)
        for found in self._blobs.below(layout.JOURNALS):
            journals[found.key.split("/")[1]].append(found)
        if not journals and self._blobs.get(layout.MARKER) is None:
            raise ConfigError("the store is no longer there", location=self.location)
        return [entry for entry in concurrently(entry_of, [*journals]) if entry]

    def stat(self, session_id: str) -> Entry:
        head = _existing(self._marker, self._journals, session_id)
        return self._entry(layout.key_of(session_id), head, session_id)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        return _reader(self._marker, self._journals, session_id, backup, after, None)

    def read_tail(self, session_id: str, name: str) -> bytes:
        with error_context(session_id, self.location):
            segments = _existing(self._marker, self._journals, session_id).state.tails.get(name)
            if segments is None:
                raise SessionNotFoundError(f"it has no saved tail {name!r}")
            return b"".join(map(Segments(self._blobs, layout.key_of(session_id)).read, segments))

    @property
    def attachments(self) -> Attachments:  # type: ignore[override]
        self._marker.require()
        if self.access.is_read_only:
            return ObjectAttachments(self._blobs)
        return WritableObjectAttachments(self._blobs, self._marker, self.list)

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        just_seen = None if creating else self._journals.of(session_id).just_seen()
        return self._claim(session_id, just_seen, creating=creating is not None)

    def purge(self, session_ids: Sequence[str], texts: Sequence[str]) -> None:
        def purge_one(session_id: str) -> None:
            with suppress(SessionNotFoundError), self._claim(session_id) as claim:
                claim.purge()

        concurrently(purge_one, session_ids)

    def close(self) -> None:
        self._blobs.driver.close()

    def _claim(self, session_id: str, just_seen: Head | None = None, *, creating: bool = False) -> ObjectClaim:
        self._prepare_to_write(may_create=creating)
        with error_context(session_id, self.location):
            head = just_seen or self._journals.of(session_id).head()
            claim = ObjectClaim(self._journals, session_id, head)
            if creating and head.holds_session:
                raise SessionExistsError("it exists already")
            if creating or head.holds_session:
                return claim
            if head.number and not head.is_marked_seen:
                # A delete was cut short before it had removed the data. On a conflict, another writer sees to that.
                with suppress(WriteConflictError):
                    claim.delete()
            raise SessionNotFoundError("there is no such session")

    def _prepare_to_write(self, *, may_create: bool) -> None:
        """Once for each open store: test the server, and then make the store or bring its layout up to date."""
        if self.access.is_read_only:
            raise ConfigError(
                "it is read-only: of fsspec's filesystems, turnlog writes only to s3://, where it can check that "
                "creating an object is atomic",
                hint="Copy the sessions to another store to change them",
                location=self.location,
            )
        with self._first_write_locks.setdefault(os.getpid(), threading.Lock()):
            if not self._is_ready_to_write:
                version = self._marker.version() if may_create else self._marker.require()
                check_server(self._blobs)
                if version is None:
                    self._marker.create()
                self._marker.raise_to(layout.LAYOUT_WITH_LABELS)
                self._is_ready_to_write = True

    def _entry(self, key: str, head: Head, session_id: str | None = None) -> Entry:
        size, modified = (head.listed.size, head.listed.modified) if head.listed else (0, 0.0)
        if head.record is None:
            where = locate(self.location, Journal(self._journals, key).folder)
            unreadable = StoredLog("unreadable", None, where, size, modified, f"unreadable:{head.number}")
            return Entry(session_id or layout.id_of(key), malformed(str(head.fault)), unreadable)
        state, segments = head.state, Segments(self._blobs, key)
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
    def __init__(self, claim: Callable[[str], ObjectClaim]) -> None:
        self._claim = claim

    def change(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        with self._claim(session_id) as claim:
            claim.label(changes)


class _Checkpoints(Checkpoints):
    def __init__(self, journals: Journals, marker: Marker) -> None:
        self._journals, self._blobs, self._marker = journals, journals.blobs, marker
        # By revision, the last rows that the latest listing came across. They spare `last_row` its requests.
        self.listed_last_rows: dict[str, bytes] = {}

    def save(self, claim: Claim, at: str, last_active: int, checkpoint: bytes | None) -> None:
        assert isinstance(claim, ObjectClaim)
        claim.save_checkpoint(at, last_active, checkpoint)

    def load(self, session_id: str) -> bytes | None:
        return self._blobs.get(Segments(self._blobs, layout.key_of(session_id)).path(layout.CHECKPOINT))

    def read_range(self, session_id: str, after: str | None, until: str) -> LogReader:
        return _reader(self._marker, self._journals, session_id, None, after, until)

    def last_row(self, entry: Entry) -> bytes | None:
        if (row := self.listed_last_rows.get(entry.live.revision)) is not None:
            return row
        try:
            live = _existing(self._marker, self._journals, entry.id).state.live
            return Segments(self._blobs, layout.key_of(entry.id)).last_row(live) if live else None
        except CorruptLogError as error:  # A segment may just have been merged. A full read tells that from damage.
            logger.debug("session %r: cannot read the last row alone: %s", entry.id, error)
            return None


def _reader(
    marker: Marker, journals: Journals, session_id: str, backup: str | None, after: str | None, until: str | None
) -> LogReader:
    blobs, head = journals.blobs, _existing(marker, journals, session_id)
    with error_context(session_id, blobs.location):
        log = head.state.live if backup is None else _named(head.state.backups, backup)
        if log is None:
            raise SessionNotFoundError(f"it has no backup {backup!r}")

    def reload() -> Log:
        if current := _named(journals.of(session_id).head().state.logs, log.name):
            return current
        raise WriteConflictError("another writer destroyed the log while it was being read")

    size = head.listed.size if head.listed and backup is None else None
    segments = Segments(blobs, layout.key_of(session_id))
    reader = SegmentReader(session_id, segments, log, reload=reload, after=after, until=until, record_size=size)
    reader.labels = dict(head.state.labels)
    return reader


def _existing(marker: Marker, journals: Journals, session_id: str) -> Head:
    marker.require()
    with error_context(session_id, journals.blobs.location):
        head = journals.of(session_id).head()
        if not head.holds_session:
            raise SessionNotFoundError("there is no such session")
        return head


def _named(logs: Sequence[Log], name: str) -> Log | None:
    return next((log for log in logs if log.name == name), None)
