"""Reading and writing the harness's export zip. Nothing is ever unpacked to the disk."""

import logging
import ntpath
import os
import stat
import tempfile
import threading
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, NamedTuple, Self

from turnlog.backends import osfiles
from turnlog.backends.attachments import CHUNK_BYTES
from turnlog.backends.folder.layout import is_project
from turnlog.backends.sources.export import layout
from turnlog.backends.sources.export.bundle import Bundle, OpenFile
from turnlog.format import jsontext
from turnlog.format.errors import ConfigError, CorruptLogError, UnsupportedFormatError
from turnlog.format.limits import MAX_ZIP_ENTRY_BYTES, MIB

logger = logging.getLogger(__name__)

_ENCRYPTED = 0x1  # A flag of an entry.
_WRITE = "write the zip"


class _OpenZip(NamedTuple):
    file: IO[bytes]
    archive: zipfile.ZipFile
    entries: dict[str, zipfile.ZipInfo]  # By their paths in the export.
    status: os.stat_result
    process: int


class ExportZip(Bundle):
    """An export zip on a disk. It stays open between calls, and is opened again if it has been replaced."""

    kind = "an export zip"

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._zip: _OpenZip | None = None
        self._opening = threading.Lock()

    def paths(self) -> list[str]:
        return [*self._current().entries]

    def open(self, path: str) -> OpenFile:
        current = self._current()
        if (entry := current.entries.get(path)) is None:
            raise FileNotFoundError(f"the zip no longer has {path!r}")
        with _damage_in(path):
            file = _EntryFile(path, current.archive.open(entry))
        tag = f"{entry.CRC:x}.{current.status.st_mtime_ns:x}"
        return OpenFile(file, f"{self.location}/{path}", entry.file_size, current.status.st_mtime, tag)

    def close(self) -> None:
        current, self._zip = self._zip, None
        if current:
            current.file.close()

    def _current(self) -> _OpenZip:
        with self._opening:
            now = os.stat(self.location)
            # A forked child would share the file's offset with its parent.
            if self._zip and self._zip.process == os.getpid() and _version(self._zip.status) == _version(now):
                return self._zip
            self._zip = _open_zip(self.location)  # The old one closes once its last reader has let go of it.
            return self._zip


class _EntryFile:
    """An open entry, whose damage is a `CorruptLogError`. Its CRC is checked when its last byte is read."""

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self._path, self._file = path, file

    def read(self, size: int, /) -> bytes:
        with _damage_in(self._path):
            return self._file.read(size)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        with _damage_in(self._path):
            return self._file.seek(offset, whence)

    def close(self) -> None:
        self._file.close()


@contextmanager
def _damage_in(path: str | None) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError) as error:
        what = "the zip" if path is None else f"the entry {jsontext.quote(path)} of the zip"
        raise CorruptLogError(f"{what} is damaged or cut short ({error})", hint="Get a new copy of it") from error


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open_zip(path: str) -> _OpenZip:
    with ExitStack() as on_error:
        file = on_error.enter_context(open(path, "rb", opener=osfiles.open_file))
        status = os.fstat(file.fileno())
        with _damage_in(None):
            archive = zipfile.ZipFile(file)
        entries = _below_main_log(_checked_entries(archive, status.st_size), path)
        on_error.pop_all()
    return _OpenZip(file, archive, entries, status, os.getpid())


def _checked_entries(archive: zipfile.ZipFile, zip_size: int) -> dict[str, zipfile.ZipInfo]:
    """The zip's files by path. Its table of contents alone shows whether it must be refused."""
    entries = {}
    for entry in archive.infolist():
        path, name = entry.filename.replace("\\", "/"), jsontext.quote(entry.filename)
        if path.startswith("/") or ntpath.splitdrive(path)[0] or ".." in path.split("/"):
            raise CorruptLogError(f"the zip has an entry whose path leaves its root: {name}")
        if entry.file_size > MAX_ZIP_ENTRY_BYTES:
            raise _too_large(entry.filename)
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedFormatError(
                f"the zip's entry {name} is encrypted, or compressed by another method than deflate",
                hint="Unpack the zip, and open the folder",
            )
        path = path.removeprefix("./")
        if path in entries:
            raise CorruptLogError(f"the zip has two entries named {name}")
        if path and not path.endswith("/"):
            entries[path] = entry
    # Entries that share their bytes would let a small zip unpack to any size.
    if sum(entry.compress_size for entry in entries.values()) > zip_size:
        raise CorruptLogError("the zip's entries claim more bytes than it has")
    return entries


def _below_main_log(entries: dict[str, zipfile.ZipInfo], location: str) -> dict[str, zipfile.ZipInfo]:
    """The entries by their paths from the main log's folder. Zipping an unpacked export again adds a folder on top."""
    logs = sorted(filter(layout.is_log, entries), key=lambda path: path.count("/"))
    if not logs:
        raise ConfigError("this zip holds no session log", hint="Check the path", location=location)
    *folders, _ = logs[0].split("/")
    top = "".join(f"{folder}/" for folder in folders)
    if len(folders) >= 2 and is_project(folders[-2]):
        raise ConfigError(
            "this zip holds a sessions folder, not an export",
            hint=f"Open it as zip://{'/'.join(folders[:-2])}::{location}",
            location=location,
        )
    if not all(path.startswith(top) for path in logs):
        top = ""
    return {path.removeprefix(top): entry for path, entry in entries.items()}


def _too_large(path: str) -> UnsupportedFormatError:
    limit = MAX_ZIP_ENTRY_BYTES // MIB
    return UnsupportedFormatError(f"the zip's entry {jsontext.quote(path)} is larger than the limit of {limit} MiB")


class ZipWriter:
    """Writes a zip beside its final place. Nothing is at that place until `publish`, and then all of it is.

    With `dry_run`, it writes to the system's temporary folder instead, and must not be published.
    """

    def __init__(self, path: str, *, dry_run: bool = False) -> None:
        self._path = path
        folder = tempfile.gettempdir() if dry_run else os.path.dirname(path)
        self._temporary = os.path.join(folder, f".turnlog-{os.urandom(8).hex()}.tmp")
        with osfiles.os_errors(_WRITE):
            osfiles.make_root(folder)
            self._file = open(self._temporary, "x+b", opener=osfiles.open_file)  # noqa: SIM115
        self._archive = zipfile.ZipFile(self._file, "w")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for step in (self._archive.close, self._file.close, lambda: osfiles.remove(self._temporary)):
            try:
                step()
            except OSError as failure:
                logger.info("cannot clear away %r: %s", self._temporary, failure)

    def add(self, path: str, chunks: Iterable[bytes]) -> None:
        """Add an entry. If `chunks` raises, a part of the entry stays, so the zip must not be published."""
        entry = zipfile.ZipInfo(path, time.localtime()[:6])
        entry.compress_type = zipfile.ZIP_DEFLATED
        entry.external_attr = (stat.S_IFREG | 0o600) << 16
        size = 0
        # Its size is not known beforehand, so it gets the header that can hold any.
        with osfiles.os_errors(_WRITE), self._archive.open(entry, "w", force_zip64=True) as file:
            for chunk in chunks:
                size += len(chunk)
                if size > MAX_ZIP_ENTRY_BYTES:
                    raise _too_large(path)
                file.write(chunk)

    def compare(self, old: Bundle) -> dict[str, bool | None]:
        """For each file of an earlier export: True if ours is the same, False if ours continues it, else None."""
        verdicts: dict[str, bool | None] = {}
        with osfiles.os_errors("compare it with the zip that is there"):
            for path in old.paths():
                verdicts[path] = None
                with suppress(KeyError), self._archive.open(path) as new_file, closing(old.open(path).file) as old_file:
                    chunks = iter(lambda: old_file.read(CHUNK_BYTES), b"")
                    if all(chunk == new_file.read(len(chunk)) for chunk in chunks):
                        verdicts[path] = not new_file.read(1)
        return verdicts

    def publish(self) -> None:
        """Put the zip in its place, in one durable step."""
        with osfiles.os_errors(_WRITE):
            self._archive.close()
            self._file.flush()
            osfiles.sync(self._file.fileno())
            self._file.close()
            osfiles.rename(self._temporary, self._path)
            osfiles.sync_folder(os.path.dirname(self._path))
