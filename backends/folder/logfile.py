"""One log file on a disk: its revision, its header, and appending to it."""

import errno
import io
import os
import stat
import zlib
from contextlib import suppress
from typing import NamedTuple

from turnlog.backends import osfiles
from turnlog.backends.filereader import FileReader, inspect_file, usual_header_line
from turnlog.backends.folder.layout import Generation
from turnlog.backends.records import StoredLog
from turnlog.backends.zstd import codec, frames
from turnlog.format.errors import WriteConflictError
from turnlog.format.header import Inspection, inspect_header

CHANGED = "the log has changed since it was last read. Read it again"

_EDGE_BYTES = frames.SLICE_BYTES


class Revision(NamedTuple):
    """What identifies a log file's content, or with a smaller `size` a position in it. All of it survives a rename.

    A file system may give a new file the inode of one that was just removed. `edges` tells the two apart.
    """

    inode: int
    size: int
    modified_ns: int
    edges: int  # A checksum of the first bytes and the last.

    def __str__(self) -> str:
        return f"{self.inode:x}.{self.size:x}.{self.modified_ns:x}.{self.edges:x}"

    @classmethod
    def parse(cls, text: str) -> "Revision":
        """The reverse of `str`. Any other text is no revision of this log, and so a `WriteConflictError`."""
        try:
            return cls(*(int(part, 16) for part in text.split(".")))
        except (TypeError, ValueError):
            raise WriteConflictError(CHANGED) from None


class LogFile:
    """An open log file. It describes the file as it was when opened, or after this object's last append."""

    def __init__(self, path: str, generation: Generation, flags: int = os.O_RDONLY) -> None:
        self.path, self.generation = path, generation
        self.descriptor = osfiles.open_file(path, flags)
        try:
            self.status = os.fstat(self.descriptor)
            if not stat.S_ISREG(self.status.st_mode):
                raise OSError(errno.EINVAL, "Not a regular file", path)
            self._first, self._last = self._edges(self.status.st_size)
        except BaseException:
            self.close()
            raise

    @property
    def revision(self) -> Revision:
        """The revision of the whole file."""
        status = self.status
        return Revision(status.st_ino, status.st_size, status.st_mtime_ns, zlib.crc32(self._first + self._last))

    def describe(self, name: str) -> StoredLog:
        """The log's record, under the name that it has in its session."""
        status = self.status
        return StoredLog(name, self.generation.version, self.path, status.st_size, status.st_mtime, str(self.revision))

    def inspect(self) -> Inspection:
        """Judge the header line."""
        if line := usual_header_line(self._first, self.generation.compressed):
            return inspect_header(line)
        with io.FileIO(self.descriptor, closefd=False) as file:
            return inspect_file(file, self.status.st_size, compressed=self.generation.compressed)

    def continues(self, earlier: Revision) -> bool:
        """Whether the file is the log of that revision, perhaps with more at its end. Its time does not matter."""
        if earlier.inode != self.status.st_ino or not 0 < earlier.size <= self.status.st_size:
            return False
        first, last = (self._first, self._last) if earlier.size == self.status.st_size else self._edges(earlier.size)
        return zlib.crc32(first + last) == earlier.edges

    def is_at(self, revision: Revision) -> bool:
        """Whether the file is the log of that revision, with nothing added."""
        return revision.size == self.status.st_size and self.continues(revision)

    def is_unchanged(self) -> bool:
        """Whether its path still leads to it, and nobody else has added to it."""
        try:
            now = os.stat(self.path)
        except FileNotFoundError:
            return False
        return now.st_ino == self.status.st_ino and now.st_size == self.status.st_size

    def append(self, rows: bytes) -> None:
        """Add a batch durably. If that fails, the file is cut back to what it was."""
        data = codec.compress(rows) if self.generation.compressed else rows
        try:
            osfiles.write_all(self.descriptor, data)
            osfiles.sync(self.descriptor, data_only=True)
        except BaseException as error:
            # Ctrl-C leaves a whole batch where it is, since a mirror may have it already.
            if isinstance(error, OSError) or os.fstat(self.descriptor).st_size != self.status.st_size + len(data):
                self._take_back()
            raise
        self.status = os.fstat(self.descriptor)
        if len(self._first) < _EDGE_BYTES:
            self._first = (self._first + data)[:_EDGE_BYTES]
        self._last = (self._last + data[-_EDGE_BYTES:])[-_EDGE_BYTES:]

    def reader(self, session_id: str, name: str, start: int = 0, end: int | None = None) -> FileReader:
        """Read the rows between two offsets. The reader takes over the open file."""
        file, self.descriptor = _ShrinkingFile(self.descriptor), -1

        def position_at(offset: int) -> str:
            last = file.bytes_before(offset)
            return str(Revision(self.status.st_ino, offset, 0, zlib.crc32(self._first[:offset] + last)))

        log, compressed = self.describe(name), self.generation.compressed
        return FileReader(session_id, log, file, compressed=compressed, start=start, end=end, position_at=position_at)

    def close(self) -> None:
        """Close the file, unless a reader has taken it over. It may be called twice."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            with suppress(OSError):  # Whatever was written has been synced.
                os.close(descriptor)

    def __enter__(self) -> "LogFile":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _edges(self, size: int) -> tuple[bytes, bytes]:
        first = osfiles.read_at(self.descriptor, min(size, _EDGE_BYTES), 0)
        if size <= _EDGE_BYTES:
            return first, first
        return first, osfiles.read_at(self.descriptor, _EDGE_BYTES, size - _EDGE_BYTES)

    def _take_back(self) -> None:
        try:
            os.ftruncate(self.descriptor, self.status.st_size)
        except OSError as error:
            raise osfiles.SyncError(*error.args) from error
        with suppress(OSError):  # Only its owner may set a file's time.
            os.utime(self.path, ns=(self.status.st_atime_ns, self.status.st_mtime_ns))
        osfiles.sync(self.descriptor)


class _ShrinkingFile:
    """A file object for reading a log whose end a writer may cut off and write anew.

    If the bytes that were read last have changed, the file counts as ended. Reading on would join the start of one row
    to the end of another.
    """

    def __init__(self, descriptor: int) -> None:
        self._file = io.FileIO(descriptor)
        self._offset, self._behind = 0, b""

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._offset, self._behind = self._file.seek(offset, whence), b""
        return self._offset

    def read(self, size: int, /) -> bytes:
        descriptor, behind = self._file.fileno(), self._behind
        data = osfiles.read_at(descriptor, size, self._offset)
        if behind and osfiles.read_at(descriptor, len(behind), self._offset - len(behind)) != behind:
            return b""
        self._offset += len(data)
        self._behind = data[-_EDGE_BYTES:] or behind
        return data

    def bytes_before(self, offset: int) -> bytes:
        length = min(offset, _EDGE_BYTES)
        return osfiles.read_at(self._file.fileno(), length, offset - length)

    def close(self) -> None:
        self._file.close()
