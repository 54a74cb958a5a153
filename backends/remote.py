"""The backend for an fsspec URL. On first use it finds out which kind of store is there, and passes calls on to it."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from turnlog.backends.abilities import Access, Checkpoints, Index, Labels
from turnlog.backends.attachments import Attachments
from turnlog.backends.contract import Backend, Claim
from turnlog.backends.objects import layout
from turnlog.backends.objects.files import Files, WritableFiles, require_writable
from turnlog.backends.objects.probe import check_server
from turnlog.backends.objects.store import ObjectStore
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry
from turnlog.backends.registry import without_password
from turnlog.backends.sources.export.backend import ExportBackend
from turnlog.backends.sources.export.layout import is_export
from turnlog.backends.sources.export.remote import RemoteExport
from turnlog.backends.sources.remote_folder import RemoteSessionsFolder, foreign_files_error
from turnlog.format.errors import ConfigError, CorruptLogError
from turnlog.format.header import Header


def open_fsspec(url: str, options: Mapping[str, Any]) -> Backend:
    """Open the store at an fsspec URL. `options` are the filesystem's storage options."""
    if url.partition("://")[0].lower() not in ("s3", "s3a"):
        return RemoteBackend(Files(url, options))
    try:
        from turnlog.backends.objects.s3 import Bucket
    except ImportError as error:
        raise ConfigError(
            "s3:// needs s3fs", hint="Run: pip install 'turnlog[s3]'", location=without_password(url)
        ) from error
    return RemoteBackend(Bucket(url, options))


class RemoteBackend(Backend):
    """An `ObjectStore`, a `RemoteSessionsFolder` or an export. Where there is nothing, a write makes the first."""

    folder = None  # The harness can open none of the three.

    def __init__(self, files: Files) -> None:
        self._files = files
        self.location = files.location
        self._detected: Backend | None = None
        self._is_ready_to_write = False
        # By process id, since a child that is forked during the probe would find its parent's lock taken for ever.
        self._first_write_locks: dict[int, threading.Lock] = {}

    @property
    def access(self) -> Access:  # type: ignore[override]
        is_writable = isinstance(self._files, WritableFiles) and isinstance(self._detect(), ObjectStore | None)
        return Access(is_read_only=not is_writable)

    @property
    def labels(self) -> Labels:  # type: ignore[override]
        return _Labels(self)

    @property
    def checkpoints(self) -> Checkpoints | None:  # type: ignore[override]
        return store.checkpoints if (store := self._detect()) else None

    @property
    def index(self) -> Index | None:  # type: ignore[override]
        return store.index if (store := self._detect()) else None

    def create(self) -> None:
        (self._detect() or self.store_to_write(may_create=True)).create()

    def exists(self) -> bool:
        return (store := self._detect()) is not None and store.exists()

    def list(self) -> Sequence[Entry]:
        return self._store().list()

    def stat(self, session_id: str) -> Entry:
        return self._store().stat(session_id)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        return self._store().read(session_id, backup=backup, after=after)

    def read_tail(self, session_id: str, name: str) -> bytes:
        return self._store().read_tail(session_id, name)

    def attachments(self) -> Attachments | None:
        return self._store().attachments()

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        return self.store_to_write(may_create=creating is not None).claim(session_id, creating=creating)

    def close(self) -> None:
        (self._detected or self._files).close()

    def _store(self) -> Backend:
        if store := self._detect():
            return store
        raise ConfigError("there is no store there", hint="Check the location", location=self.location)

    def _detect(self) -> Backend | None:
        """The store at the location, or None if nothing is there yet."""
        if self._detected:
            return self._detected
        # The probe runs before the store is made, so its objects say nothing about what is here.
        names = {found.name for found in self._files.children()} - {layout.PROBES}
        if layout.MARKER in names:
            version = layout.check_marker(self._files.get(layout.MARKER) or b"", self.location)
            self._detected = ObjectStore(self._files, version)
        elif layout.JOURNALS in names and names <= {layout.JOURNALS, layout.DATA, layout.ATTACHMENTS}:
            raise CorruptLogError(f"{layout.MARKER} is missing", hint=layout.RESTORE_HINT, location=self.location)
        elif is_export(names):
            self._detected = ExportBackend(RemoteExport(self._files))
        elif names:
            self._detected = RemoteSessionsFolder(self._files)
        return self._detected

    def store_to_write(self, *, may_create: bool) -> Backend:
        """The `ObjectStore` there, once the server has passed the probe."""
        with self._first_write_locks.setdefault(os.getpid(), threading.Lock()):
            if not self._is_ready_to_write:
                bucket = require_writable(self._files)
                store = self._detect() if may_create else self._store()
                if store and not isinstance(store, ObjectStore):
                    raise foreign_files_error(self.location)
                check_server(bucket)
                if store is None:
                    bucket.create(layout.MARKER, layout.marker())
                self._is_ready_to_write = True
        return self._store()


class _Labels(Labels):
    """Labelling is a write, so the server is probed first."""

    def __init__(self, backend: RemoteBackend) -> None:
        self._backend = backend

    def change(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        labels = self._backend.store_to_write(may_create=False).labels
        assert labels
        labels.change(session_id, changes)
