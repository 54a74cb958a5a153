"""A log's rows in objects: cutting them into segments, merging small ones, and reading them back."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from turnlog.backends.objects import layout
from turnlog.backends.objects.files import Files
from turnlog.backends.objects.layout import Log, Segment
from turnlog.backends.reader import BLOCK_BYTES, LogReader, whole_rows
from turnlog.backends.records import StoredLog
from turnlog.format.errors import CorruptLogError, error_context
from turnlog.format.limits import MIB

SEGMENT_BYTES = 4 * MIB
# Rows stay in the journal's record, and are written again with each append, until there are this many bytes of them.
RECENT_BYTES = 64 * 1024


class MissingSegmentError(CorruptLogError):
    """Damage, unless a writer has merged or destroyed the segment since the record that names it was read."""


class Segments:
    """The data objects of one session."""

    def __init__(self, files: Files, key: str) -> None:
        self.files = files
        self.folder = f"{layout.DATA}/{key}"

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def read(self, segment: Segment) -> bytes:
        path = self.path(segment.name)
        frame = self.files.get(path)
        if frame is None:
            raise MissingSegmentError(f"the object {path} is missing. Restore it from a backup of the bucket")
        try:
            data = layout.decompress(frame, SEGMENT_BYTES)
            if (len(data), len(frame)) != (segment.length, segment.stored_size):
                raise ValueError("it has the wrong size")
        except ValueError as error:
            reason = f"the object {path} is damaged ({error}). Restore it from a backup of the bucket"
            raise CorruptLogError(reason) from None
        return data

    def describe(self, log: Log, record_size: int | None = None) -> StoredLog:
        """`record_size` is for the live log, whose recent rows make up most of the journal's record."""
        size = sum(segment.stored_size for segment in log.segments) + (record_size or len(log.header_line))
        return StoredLog(log.name, log.version, self.files.locate(self.folder), size, log.modified, log.revision)


def cut(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup bytes into full segments and a rest. They end anywhere, so a long row needs no large object."""
    waiting = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), SEGMENT_BYTES):
            waiting += piece[start : start + SEGMENT_BYTES]
            if len(waiting) >= SEGMENT_BYTES:
                yield bytes(waiting[:SEGMENT_BYTES])
                del waiting[:SEGMENT_BYTES]
    if waiting:
        yield bytes(waiting)


def kept_in_merge(segments: Sequence[Segment], added: int) -> int:
    """How many segments stay as they are when `added` bytes are stored after them. The others are merged with those.

    A segment is merged only into one half as large again, so a byte is rewritten about ten times at most. Those
    that stay more than halve from one to the next, so only about six follow the last full one.
    """
    kept = len(segments)
    while kept and (length := segments[kept - 1].length) < SEGMENT_BYTES and length <= 2 * added:
        kept, added = kept - 1, added + length
    return kept


class SegmentReader(LogReader):
    """`look_again` gives the log as it is stored now, or raises if it has been destroyed."""

    def __init__(
        self,
        session_id: str,
        segments: Segments,
        log: Log,
        *,
        look_again: Callable[[], Log],
        start: int = 0,
        record_size: int | None = None,
    ) -> None:
        super().__init__(session_id, segments.describe(log, record_size), log.header_line)
        self._session_id, self._segments, self._snapshot = session_id, segments, log
        self._look_again, self._start = look_again, start

    def blocks(self) -> Iterator[bytes]:
        pieces = (data[at : at + BLOCK_BYTES] for data in self._ranges() for at in range(0, len(data), BLOCK_BYTES))
        with error_context(self._session_id, self.log.location):
            self.torn_tail = yield from whole_rows(pieces)

    def close(self) -> None:
        """Nothing is held between requests."""

    def _ranges(self) -> Iterator[bytes]:
        # Merging moves bytes to other objects but never to other offsets, so a reader can go on in the new ones.
        log, position = self._snapshot, self._start
        recent_start = log.length - len(log.recent)
        while position < recent_start:
            end = 0
            for segment in log.segments:
                start, end = end, end + segment.length
                if position >= min(end, recent_start):
                    continue
                try:
                    data = self._segments.read(segment)
                except MissingSegmentError:
                    log = self._look_again()
                    if segment in log.segments or log.length - len(log.recent) < recent_start:
                        raise
                    break
                yield data[position - start : recent_start - start]
                position = min(end, recent_start)
        yield self._snapshot.recent[position - recent_start :]
