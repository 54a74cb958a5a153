"""Telling logs apart by their rows, whichever backend holds them and however it compresses."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator

import msgspec

from turnlog.backends import Backend, LogReader
from turnlog.format.codec import is_debris
from turnlog.format.errors import error_context
from turnlog.format.limits import MAX_ROW_BYTES


class Fingerprint(msgspec.Struct, frozen=True):
    """The size and hash of a log's header line and whole rows, uncompressed."""

    size: int
    sha256: str

    @property
    def lineage(self) -> str:
        """The name of the lineage that begins with this log."""
        return self.sha256[:16]


class Digest:
    """Computes the fingerprint of a log as it streams by, and those of its prefixes of the given sizes."""

    def __init__(self, header_line: bytes, prefix_sizes: Collection[int] = ()) -> None:
        self.prefixes: set[Fingerprint] = set()
        self._hash = hashlib.sha256()
        self._size = 0
        self._prefix_sizes = sorted(prefix_sizes, reverse=True)
        self._add(header_line)

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self._size, self._hash.hexdigest())

    def over(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass the blocks on, and digest them on the way."""
        for block in blocks:
            self._add(block)
            yield block

    def finish(self, blocks: Iterable[bytes]) -> Fingerprint:
        """Digest the blocks, for a caller that has no other use for them."""
        deque(self.over(blocks), maxlen=0)
        return self.fingerprint

    def _add(self, data: bytes) -> None:
        while self._prefix_sizes and self._prefix_sizes[-1] <= self._size + len(data):
            size, partial = self._prefix_sizes.pop(), self._hash.copy()
            partial.update(data[: size - self._size])
            self.prefixes.add(Fingerprint(size, partial.hexdigest()))
        self._hash.update(data)
        self._size += len(data)


class WholeRows:
    """A log's rows as undecoded blocks, digested on the way. What follows the last row ends up in `tail`."""

    def __init__(self, reader: LogReader, prefix_sizes: Collection[int] = ()) -> None:
        self.reader = reader
        self.digest = Digest(reader.header_line, prefix_sizes)
        self.tail = b""

    def __iter__(self) -> Iterator[bytes]:
        return self.digest.over(self._without_debris())

    def fingerprint(self) -> Fingerprint:
        """Read to the end, for a caller that has no use for the rows."""
        return self.digest.finish(self._without_debris())

    def _without_debris(self) -> Iterator[bytes]:
        debris = bytearray()
        for block in self.reader.blocks():
            rows_end, debris_start = _find_end(block)
            if debris and (rows_end or len(debris) > MAX_ROW_BYTES):
                yield bytes(debris)  # It is in mid-log after all, or more than any crash leaves.
                debris.clear()
            split = 0 if debris else debris_start
            if split:
                yield block[:split]
            debris += block[split:]
        self.tail = bytes(debris) + self.reader.torn_tail


def _find_end(block: bytes) -> tuple[int, int]:
    """Where the last row ends (0 if there is none), and where the first line after it starts that is not blank."""
    debris_start = end = len(block)
    while end:
        start = block.rfind(b"\n", 0, end - 1) + 1
        if (line := block[start:end]).strip(b" \t\r\n"):
            if not is_debris(line):
                break
            debris_start = start
        end = start
    return end, debris_start


def digested(backend: Backend, session_id: str, backup: str | None = None, sizes: Collection[int] = ()) -> WholeRows:
    """Read the live log or a backup through, for its digest and its tail."""
    with backend.read(session_id, backup=backup) as reader, error_context(session_id, reader.log.location):
        rows = WholeRows(reader, sizes)
        rows.fingerprint()
    return rows
