"""The backend for an fsspec URL. On first use it finds out which kind of store is there, and passes calls on to it."""

from collections.abc import Mapping, Sequence
from typing import Any

from turnlog.backends.attachments import Attachments
from turnlog.backends.contract import Access, Backend, Checkpoints, Claim, Index, Labels
from turnlog.backends.objects import layout
from turnlog.backends.objects.files import Files
from turnlog.backends.objects.store import ObjectStore
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry
from turnlog.backends.registry import without_password
from turnlog.backends.sources.export.backend import ExportBackend
from turnlog.backends.sources.export.layout import is_export
from turnlog.backends.sources.export.remote import RemoteExport
from turnlog.backends.sources.remote_folder import RemoteSessionsFolder
from turnlog.format.errors import ConfigError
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
        self._objects = ObjectStore(files.blob_store(), files.location, is_read_only=files.is_read_only)

    @property
    def access(self) -> Access:  # type: ignore[override]
        return (self._objects if self._files.is_read_only else self._store()).access

    @property
    def labels(self) -> Labels | None:  # type: ignore[override]
        return self._store().labels

    @property
    def checkpoints(self) -> Checkpoints | None:  # type: ignore[override]
        return self._store().checkpoints

    @property
    def index(self) -> Index | None:  # type: ignore[override]
        return self._store().index

    @property
    def attachments(self) -> Attachments | None:  # type: ignore[override]
        return self._store().attachments

    def exists(self) -> bool:
        return self._store().exists()

    def list(self) -> Sequence[Entry]:
        return self._store().list()

    def stat(self, session_id: str) -> Entry:
        return self._store().stat(session_id)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        return self._store().read(session_id, backup=backup, after=after)

    def read_tail(self, session_id: str, name: str) -> bytes:
        return self._store().read_tail(session_id, name)

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        return self._store().claim(session_id, creating=creating)

    def purge(self, session_ids: Sequence[str], texts: Sequence[str]) -> None:
        self._store().purge(session_ids, texts)

    def close(self) -> None:
        (self._detected or self._files).close()

    def _store(self) -> Backend:
        """The store at the location. As long as nothing is there, each call looks again."""
        if self._detected is None:
            names = {found.name for found in self._files.children()} - {layout.PROBES}
            if layout.MARKER in names or (layout.JOURNALS in names and names <= layout.FOLDERS):
                self._detected = self._objects
            elif is_export(names):
                self._detected = ExportBackend(RemoteExport(self._files))
            elif names:
                self._detected = RemoteSessionsFolder(self._files)
        return self._detected or self._objects
