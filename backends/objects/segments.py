"""A log's rows in objects: which small segments to merge, and reading segments back."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain

from turnlog.backends.objects import layout
from turnlog.backends.objects.blobs import Blobs, locate
from turnlog.backends.objects.layout import Log, Position, Segment
from turnlog.backends.reader import LogReader, slices, whole_rows
from turnlog.backends.records import StoredLog
from turnlog.format.errors import CorruptLogError, error_context
from turnlog.format.limits import MIB

SEGMENT_BYTES = 4 * MIB
# Rows stay in the journal's record, and are written again with each append, until there are this many bytes of them.
RECENT_BYTES = 64 * 1024
# A last row up to this size is kept at hand, since a listing of sessions by activity wants it for every one.
SHORT_ROW_BYTES = 2 * 1024


class MissingSegmentError(CorruptLogError):
    """A segment is missing: damage, unless a writer has merged or destroyed it since the record was read."""


class Segments:
    """The data objects of one session."""

    def __init__(self, blobs: Blobs, key: str) -> None:
        self._blobs = blobs
        self.folder = f"{layout.DATA}/{key}"

    def path(self, name: str) -> str:
        """Where the data object of this name is."""
        return f"{self.folder}/{name}"

    def read(self, segment: Segment) -> bytes:
        """Fetch a segment, and check its checksum and size."""
        path = self.path(segment.name)
        frame = self._blobs.get(path)
        if frame is None:
            raise MissingSegmentError(f"the object {path} is missing", hint=layout.RESTORE_HINT)
        try:
            data = layout.decompress(frame, SEGMENT_BYTES)
            if (len(data), len(frame)) != (segment.length, segment.stored_size):
                raise ValueError("it has the wrong size")
        except ValueError as error:
            raise CorruptLogError(f"the object {path} is damaged ({error})", hint=layout.RESTORE_HINT) from None
        return data

    def last_row(self, log: Log) -> bytes | None:
        """A log's last row, in one request at most. None if that takes more."""
        if log.recent or not log.segments:
            return last_row_of(log.recent)
        data = self.read(log.segments[-1])
        row = last_row_of(data)
        return row if len(row) < len(data) or len(log.segments) == 1 else None

    def describe(self, log: Log, record_size: int | None = None) -> StoredLog:
        """A log as the contract shows it. `record_size` is for the live log, whose recent rows fill the record."""
        size = sum(segment.stored_size for segment in log.segments) + (record_size or len(log.header_line))
        where = locate(self._blobs.location, self.folder)
        return StoredLog(log.name, log.version, where, size, log.modified, log.revision)


def last_row_of(rows: bytes) -> bytes:
    """What follows the last LF but one; all of `rows` if there is none."""
    return rows[rows.rfind(b"\n", 0, -1) + 1 :]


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
        after: str | None = None,
        until: str | None = None,
        record_size: int | None = None,
    ) -> None:
        super().__init__(session_id, segments.describe(log, record_size), log.header_line)
        self._session_id, self._segments, self._snapshot = session_id, segments, log
        self._reload = reload
        with error_context(session_id, self.log.location):
            self._start = Position() if after is None else log.parse(after)
            self._end = log.length if until is None else max(self._start.offset, log.parse(until).offset)
            self._rest = self._seek(self._start)

    def blocks(self) -> Iterator[bytes]:
        position, unchecked = self._start, self._snapshot.unchecked
        with error_context(self._session_id, self.log.location):
            for block in whole_rows(piece for data in self._rest for piece in slices(data)):
                position = position.after(block, unchecked)
                self.position = self._snapshot.spell(position)
                yield block
            if position.offset != self._end:
                raise CorruptLogError("the log ends in the middle of a row", hint=layout.RESTORE_HINT)

    def close(self) -> None:
        """Nothing is held between requests."""

    def _seek(self, start: Position) -> Iterator[bytes]:
        """Check a position's CRC, from the nearest stored one, and give the bytes from there on."""
        log, unchecked = self._snapshot, self._snapshot.unchecked
        ends = map(Position, accumulate(each.length for each in log.segments), (each.crc for each in log.segments))
        known = [Position(min(start.offset, unchecked)), *ends, Position(log.length, log.crc)]
        reached = max(position for position in known if position.offset <= start.offset)
        rest, first = self._ranges(reached.offset), b""
        while missing := start.offset - reached.offset:
            data = next(rest)
            reached, first = reached.after(data[:missing], unchecked), data[missing:]
        if reached != start:
            raise layout.replaced_error()
        return chain([first], rest)

    def _ranges(self, offset: int) -> Iterator[bytes]:
        """The bytes from `offset` to the reader's end: first those in segments, then those among the recent rows."""
        log = self._snapshot
        recent_start = log.length - len(log.recent)
        segments_end = min(self._end, recent_start)
        while offset < segments_end:
            end = 0
            for segment in log.segments:
                start, end = end, end + segment.length
                if offset >= min(end, segments_end):
                    continue
                try:
                    data = self._segments.read(segment)
                except MissingSegmentError:
                    # Merging moves bytes to other objects but never to other offsets, so go on in the new ones.
                    log = self._reload()
                    if segment in log.segments or log.length - len(log.recent) < recent_start:
                        raise
                    break
                yield data[offset - start : segments_end - start]
                offset = min(end, segments_end)
        if offset < self._end:
            yield self._snapshot.recent[offset - recent_start : self._end - recent_start]
