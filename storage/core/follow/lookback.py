"""Fetching earlier rows for the rules, without a read of the storage for each of them.

A batch that prunes a thousand tool results asks for a thousand single rows. Reading can only begin at a seek point, so
each of those reads would pass over the same lines again.
"""

from collections import deque
from collections.abc import Iterable

_NEARBY_BYTES = 1024 * 1024  # How much is kept on either side of the line that was asked for.
_MAX_BYTES = 16 * 1024 * 1024


class NearbyLines:
    """The lines around those that were last looked up, by seq."""

    def __init__(self) -> None:
        self._lines: dict[int, bytes] = {}
        self._size = 0

    def get(self, seq: int) -> bytes | None:
        """The line with that seq, if it is here."""
        return self._lines.get(seq)

    def keep_around(self, seq: int, numbered: Iterable[tuple[int, bytes]]) -> bytes:
        """Take the line with that seq and its neighbours from lines in ascending order, and return that one."""
        kept: deque[tuple[int, bytes]] = deque()
        size = 0
        for number, line in numbered:
            while number <= seq and size > _NEARBY_BYTES:
                size -= len(kept.popleft()[1])
            kept.append((number, line))
            size += len(line)
            if number >= seq and size > 2 * _NEARBY_BYTES:
                break
        if self._size + size > _MAX_BYTES:
            self.clear()
        self._lines.update(kept)
        self._size += size
        return self._lines[seq]

    def clear(self) -> None:
        """Let go of the lines, so that a state at rest stays small."""
        self._lines.clear()
        self._size = 0
