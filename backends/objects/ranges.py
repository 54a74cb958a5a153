"""A remote file as the readers of log files want it: seekable, and fetched a range at a time."""

import os
from collections.abc import Callable

from turnlog.format.errors import WriteConflictError
from turnlog.format.limits import MIB

CHANGED = "the file has changed since it was last seen. Read it again"

# A listing wants only the header line, and a read wants few requests.
_FIRST_FETCH_BYTES = 16 * 1024
_FETCH_BYTES = 4 * MIB


class RangeFile:
    """Reads the first `size` bytes of a file. `fetch(start, end)` gives a range, or less if the file has changed."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes], close: Callable[[], None] = lambda: None) -> None:
        self._size, self._fetch, self._close = size, fetch, close
        self._offset = 0
        self._window_start, self._window = 0, b""

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._offset = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size}[whence]
        return self._offset

    def read(self, size: int, /) -> bytes:
        start, end = self._offset, min(self._offset + size, self._size)
        if start >= end:
            return b""
        if start < self._window_start or end > self._window_start + len(self._window):
            self._move_window(start, end)
        self._offset = end
        return self._window[start - self._window_start : end - self._window_start]

    def close(self) -> None:
        self._close()

    def _move_window(self, start: int, end: int) -> None:
        # What is at hand is not fetched again: going back in a zip member means inflating it from its start.
        at_hand = self._window[start - self._window_start :] if start >= self._window_start else b""
        first = start + len(at_hand)
        last = min(self._size, max(end, first + (_FETCH_BYTES if self._window else _FIRST_FETCH_BYTES)))
        fetched = self._fetch(first, last)
        if len(fetched) != last - first:
            raise WriteConflictError(CHANGED)
        self._window_start, self._window = start, at_hand + fetched
