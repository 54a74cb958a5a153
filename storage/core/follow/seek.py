"""Where in a log's storage reading can begin, for a few of its seqs."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

# A new point is kept once this many rows or bytes lie behind the last one.
_GAP_ROWS = 64
_GAP_BYTES = 64 * 1024
# Further back, a gap may be this fraction of its distance from the end. So the points grow with the log's logarithm.
_GAP_SHARE = 1 / 16


class SeekPoint(NamedTuple):
    """Reading from `position`, a value for `Backend.read(after=)`, gives the row with this seq first."""

    seq: int
    position: str | None


START = SeekPoint(0, None)


class SeekIndex:
    """Seek points in ascending order, dense near the end of the log and sparse further back."""

    def __init__(self, points: Iterable[SeekPoint] = (START,)) -> None:
        self.points = list(points)
        self._bytes_since = 0

    def offer(self, seq: int, position: str | None, size: int) -> None:
        """Tell it of `size` more bytes of rows, which end at this seq and position."""
        self._bytes_since += size
        gap = seq - self.points[-1].seq
        if position is not None and gap > 0 and (gap >= _GAP_ROWS or self._bytes_since >= _GAP_BYTES):
            self.points.append(SeekPoint(seq, position))
            self._bytes_since = 0

    def before(self, seq: int) -> SeekPoint:
        """The last point from which reading reaches that seq."""
        return self.points[self._count_up_to(seq) - 1]

    def after(self, seq: int) -> SeekPoint | None:
        """The first point past that seq, if there is one."""
        place = self._count_up_to(seq)
        return self.points[place] if place < len(self.points) else None

    def thin(self, end: int, wanted: Iterable[int]) -> None:
        """Drop the points that the log has outgrown, but none next to a seq that is wanted often."""
        pinned = {place + side for place in map(self._count_up_to, wanted) for side in (-1, 0)}
        kept = self.points[:1]
        for place in range(1, len(self.points) - 1):
            following = self.points[place + 1].seq
            if place in pinned or following - kept[-1].seq > (end - following) * _GAP_SHARE:
                kept.append(self.points[place])
        self.points = kept + self.points[1:][-1:]

    def _count_up_to(self, seq: int) -> int:
        return bisect_right(self.points, seq, key=itemgetter(0))
