"""Reading ranges of a live log's checked rows by seq, without reading the rest of the log."""

from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from io import BytesIO
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from turnlog.backends import Backend, Header, LogReader
from turnlog.format import jsontext
from turnlog.format.codec import NotJson
from turnlog.format.current import abridged_lines, parse_abridged
from turnlog.format.errors import WriteConflictError, error_context
from turnlog.format.rows import Row
from turnlog.format.shapes import Violation

# A new seek point is kept once this many rows or bytes lie behind the last one.
_GAP_ROWS = 64
_GAP_BYTES = 64 * 1024
# Further back, a gap may be this fraction of its distance from the end. So the points grow with the log's logarithm.
_GAP_SHARE = 1 / 16

_FEW_ROWS = 256  # A look back at more than this many is worth a read of its own.
_NEARBY_BYTES = 1024 * 1024  # How much is kept on either side of a line that the rules have asked for.
_MAX_NEARBY_BYTES = 16 * 1024 * 1024


class SeekPoint(NamedTuple):
    """Reading from `position`, a value for `Backend.read(after=)`, gives the row with this seq first."""

    seq: int
    position: str | None


START = SeekPoint(0, None)


class Ranges:
    """Reads parts of one log in the current format. Raises `WriteConflictError` if another log has taken its place."""

    def __init__(self, backend: Backend, header: Header) -> None:
        self._backend, self._header = backend, header
        self.points = [START]  # In ascending order: dense near the end of the log, and sparse further back.
        self.bytes_since_point = 0
        self.bytes_looked_back_at = 0  # By the rules, since the last checkpoint.
        self.anchor = START  # The last place at which the log was seen to end cleanly.
        self.revision: str | None = None  # Of the log when it was last read to its end or appended to.
        self.revision_seen: str | None = None  # Of the log when some of it was last read.
        self._nearby: dict[int, bytes] = {}
        self._nearby_bytes = 0

    def lines(self, first: int, last: int, *, abridged: bool = False) -> Generator[bytes, None, None]:
        """The lines from seq `first` to `last`. `abridged` lines may lack the tokens of their stream."""
        start, stop = self.point_before(first), self._point_after(last)
        until = stop.position if stop else self.anchor.position if last < self.anchor.seq else None
        checkpoints, missing = self._backend.checkpoints, last - first + 1
        if until and checkpoints:
            opened = checkpoints.read_range(self._header.id, start.position, until)
        else:
            opened = self.open_at(start)
        with opened as reader, error_context(self._header.id, reader.log.location):
            self.require_same_log(reader)
            lines = (abridged_lines if abridged else lines_of)(reader.blocks())
            for line in islice(lines, first - start.seq, last - start.seq + 1):
                missing -= 1
                yield line
        if missing:
            raise replaced()

    def rows(self, first: int, last: int) -> Iterator[Row]:
        """The same lines parsed, for the rules to look back at."""
        lines = map(self._line, range(first, last + 1)) if last - first < _FEW_ROWS else self.lines(first, last)
        for seq, line in enumerate(lines, first):
            self.bytes_looked_back_at += len(line)
            yield parse_known_row(line, seq)

    def open_at(self, start: SeekPoint) -> LogReader:
        """Open the log at a seek point. The backend vouches only for the rows before that point."""
        return self._backend.read(self._header.id, after=start.position)

    def require_continued(self) -> None:
        """Raise unless the stored log still begins with the rows up to the anchor."""
        if self.anchor.position is not None:
            self.open_at(self.anchor).close()

    def require_same_log(self, reader: LogReader, *, is_at_anchor: bool = False) -> None:
        """Raise if the reader is of a log that has taken this one's place."""
        self.revision_seen = reader.log.revision
        if reader.header != self._header:
            raise replaced()
        if not is_at_anchor and reader.log.revision != self.revision:
            self.require_continued()

    def point_before(self, seq: int) -> SeekPoint:
        """The last point from which reading reaches that seq."""
        return self.points[self._count_up_to(seq) - 1]

    def note_rows(self, end: SeekPoint, size: int) -> None:
        """Note `size` more bytes of rows. `end` has no position if reading cannot begin there."""
        self.bytes_since_point += size
        gap = end.seq - self.points[-1].seq
        if end.position is not None and gap > 0 and (gap >= _GAP_ROWS or self.bytes_since_point >= _GAP_BYTES):
            self.points.append(end)
            self.bytes_since_point = 0

    def note_end(self, next_seq: int, revision: str, size: int) -> None:
        """Note that the log ends cleanly at this revision, after `size` more bytes of rows."""
        self.revision, self.anchor = revision, SeekPoint(next_seq, revision)
        self.note_rows(self.anchor, size)
        self._nearby, self._nearby_bytes = {}, 0

    def thin(self, wanted: Iterable[int]) -> None:
        """Drop the points that the log has outgrown, but none next to a seq that is wanted often."""
        pinned = {place + side for place in map(self._count_up_to, wanted) for side in (-1, 0)}
        kept = self.points[:1]
        for place in range(1, len(self.points) - 1):
            following = self.points[place + 1].seq
            if place in pinned or following - kept[-1].seq > (self.anchor.seq - following) * _GAP_SHARE:
                kept.append(self.points[place])
        self.points = kept + self.points[1:][-1:]

    def _point_after(self, seq: int) -> SeekPoint | None:
        place = self._count_up_to(seq)
        return self.points[place] if place < len(self.points) else None

    def _count_up_to(self, seq: int) -> int:
        return bisect_right(self.points, seq, key=itemgetter(0))

    def _line(self, seq: int) -> bytes:
        """One line. Its neighbours are kept, since a batch that prunes a thousand results asks for a thousand rows."""
        if seq in self._nearby:
            return self._nearby[seq]
        first, following = self.point_before(seq).seq, self._point_after(seq)
        end = following.seq if following else max(self.anchor.seq, seq + 1)
        kept: deque[tuple[int, bytes]] = deque()
        size = 0
        with closing(self.lines(first, end - 1)) as lines:
            for number, line in enumerate(lines, first):
                while number <= seq and size > _NEARBY_BYTES:
                    size -= len(kept.popleft()[1])
                kept.append((number, line))
                size += len(line)
                if number >= seq and size > 2 * _NEARBY_BYTES:
                    break
        if self._nearby_bytes + size > _MAX_NEARBY_BYTES:
            self._nearby, self._nearby_bytes = {}, 0
        self._nearby.update(kept)
        self._nearby_bytes += size
        return self._nearby[seq]


def replaced() -> WriteConflictError:
    """The error for a log that no longer begins with the rows that are known of it."""
    return WriteConflictError("another writer has changed the log", hint="Open it again")


def parse_known_row(line: bytes, seq: int, *, already_abridged: bool = False) -> Row:
    """Parse a line that was the row at this seq when it was checked. If it no longer is, the log was changed."""
    try:
        row: Row = jsontext.loads(line) if already_abridged else parse_abridged(line)
        if row["seq"] == seq:
            return row
    except (ValueError, TypeError, KeyError, NotJson, Violation):
        pass
    raise replaced()


def lines_of(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The lines as the codec gives them: without space around them, and without the blank ones."""
    for block in blocks:
        for line in BytesIO(block):
            if line.endswith(b"}\n") or (line := line.strip(b" \t\r\n") + b"\n") != b"\n":
                yield line
