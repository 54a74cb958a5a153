"""Finds out, on first use, which kind of store an fsspec URL holds, and makes one where there is nothing."""

import threading
from collections.abc import Sequence

from turnlog.backends.contract import Backend, Claim
from turnlog.backends.objects import layout
from turnlog.backends.objects.files import Files
from turnlog.backends.objects.mirror import MirroredFolder, not_ours
from turnlog.backends.objects.store import ObjectStore
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry
from turnlog.format.errors import ConfigError, CorruptLogError
from turnlog.format.header import Header


class RemoteBackend(Backend):
    def __init__(self, files: Files) -> None:
        self._files = files
        self.location = files.location
        self._found: Backend | None = None
        self._first_write = threading.Lock()
        self._writable = False

    def exists(self) -> bool:
        return (store := self._find()) is not None and store.exists()

    def list(self) -> Sequence[Entry]:
        return self._store().list()

    def stat(self, session_id: str) -> Entry:
        return self._store().stat(session_id)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        return self._store().read(session_id, backup=backup, after=after)

    def read_tail(self, session_id: str, name: str) -> bytes:
        return self._store().read_tail(session_id, name)

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        with self._first_write:
            if not self._writable:
                self._prepare_to_write(creating is not None)
                self._writable = True
        return self._store().claim(session_id, creating=creating)

    def close(self) -> None:
        self._files.close()

    def _store(self) -> Backend:
        if store := self._find():
            return store
        raise ConfigError("there is no store there. Check the location", location=self.location)

    def _find(self) -> Backend | None:
        if self._found:
            return self._found
        top = self._files.children()
        names = {found.name for found in top}
        if layout.MARKER in names:
            layout.check_marker(self._files.get(layout.MARKER) or b"", self.location)
            self._found = ObjectStore(self._files)
        elif layout.JOURNALS in names and names <= {layout.JOURNALS, layout.DATA}:
            reason = f"{layout.MARKER} is missing. Restore it from a backup of the bucket"
            raise CorruptLogError(reason, location=self.location)
        elif top:
            self._found = MirroredFolder(self._files)
        return self._found

    def _prepare_to_write(self, may_create: bool) -> None:
        bucket = self._files.for_writing()
        store = self._find() if may_create else self._store()
        if store and not isinstance(store, ObjectStore):
            raise not_ours(self.location)
        made = store is None and bucket.create(layout.MARKER, layout.marker())
        # Some servers accept the condition and ignore it. Two writers there would overwrite each other unawares.
        if bucket.create(layout.MARKER, layout.marker()):
            if made:
                bucket.remove([layout.MARKER])
            raise ConfigError(
                "the server ignores conditional writes (If-None-Match), so turnlog cannot write to it safely",
                location=self.location,
            )
