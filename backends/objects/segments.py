"""A log's rows in objects: which small segments to merge, and reading segments back."""

from collections.abc import Callable, Iterator, Sequence

from turnlog.backends.objects import layout
from turnlog.backends.objects.files import Files
from turnlog.backends.objects.layout import Log, Segment
from turnlog.backends.reader import LogReader, slices, whole_rows
from turnlog.backends.records import StoredLog
from turnlog.format.errors import CorruptLogError, error_context
from turnlog.format.limits import MIB

SEGMENT_BYTES = 4 * MIB
# Rows stay in the journal's record, and are written again with each append, until there are this many bytes of them.
RECENT_BYTES = 64 * 1024


class MissingSegmentError(CorruptLogError):
    """A segment is missing: damage, unless a writer has merged or destroyed it since the record was read."""


class Segments:
    """The data objects of one session."""

    def __init__(self, files: Files, key: str) -> None:
        self.files = files
        self.folder = f"{layout.DATA}/{key}"

    def path(self, name: str) -> str:
        """Where the data object of this name is."""
        return f"{self.folder}/{name}"

    def read(self, segment: Segment) -> bytes:
        """Fetch a segment, and check its checksum and size."""
        path = self.path(segment.name)
        frame = self.files.get(path)
        if frame is None:
            raise MissingSegmentError(f"the object {path} is missing", hint=layout.RESTORE_HINT)
        try:
            data = layout.decompress(frame, SEGMENT_BYTES)
            if (len(data), len(frame)) != (segment.length, segment.stored_size):
                raise ValueError("it has the wrong size")
        except ValueError as error:
            raise CorruptLogError(f"the object {path} is damaged ({error})", hint=layout.RESTORE_HINT) from None
        return data

    def describe(self, log: Log, record_size: int | None = None) -> StoredLog:
        """A log as the contract shows it. `record_size` is for the live log, whose recent rows fill the record."""
        size = sum(segment.stored_size for segment in log.segments) + (record_size or len(log.header_line))
        return StoredLog(log.name, log.version, self.files.locate(self.folder), size, log.modified, log.revision)


def kept_in_merge(segments: Sequence[Segment], added: int) -> int:
    """How many segments stay as they are when `added` bytes are stored after them. The others are merged with those.

    A segment is merged only into one half as large again, so a byte is rewritten about ten times at most. Those
    that stay more than halve from one to the next, so only about six follow the last full one. A segment counts as
    full from half of `SEGMENT_BYTES`, since it ends with a row and so may fall short.
    """
    kept = len(segments)
    while kept and (length := segments[kept - 1].length) <= SEGMENT_BYTES // 2 and length <= 2 * added:
        kept, added = kept - 1, added + length
    return kept


class SegmentReader(LogReader):
    """Reads a log's segments. `reload` gives the log as it is stored now, or raises if it has been destroyed."""

    def __init__(
        self,
        session_id: str,
        segments: Segments,
        log: Log,
        *,
        reload: Callable[[], Log],
        start: int = 0,
        record_size: int | None = None,
    ) -> None:
        super().__init__(session_id, segments.describe(log, record_size), log.header_line)
        self._session_id, self._segments, self._snapshot = session_id, segments, log
        self._reload, self._start = reload, start

    def blocks(self) -> Iterator[bytes]:
        pieces = (piece for data in self._ranges() for piece in slices(data))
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
                    log = self._reload()
                    if segment in log.segments or log.length - len(log.recent) < recent_start:
                        raise
                    break
                yield data[position - start : recent_start - start]
                position = min(end, recent_start)
        yield self._snapshot.recent[position - recent_start :]
