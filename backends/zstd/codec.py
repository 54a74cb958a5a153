"""The compressors and decompressors that all backends share."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import zstandard

from turnlog.format.limits import MAX_ZSTD_WINDOW_BYTES

_MOST_IDLE = 8

_T = TypeVar("_T")


class Pool(Generic[_T]):
    """Lends objects that cost more to make than to use on a short text, and that serve one thread at a time.

    One for each thread would not do: many servers, and LangGraph, start a new thread for each request.
    """

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make = make
        self._idle: deque[_T] = deque(maxlen=_MOST_IDLE)  # Popping and appending are atomic.

    @contextmanager
    def borrowed(self) -> Iterator[_T]:
        """An idle object or a new one. After an error it is dropped."""
        try:
            lent = self._idle.pop()
        except IndexError:
            lent = self._make()
        yield lent
        self._idle.append(lent)


def new_decompressor(dictionary: zstandard.ZstdCompressionDict | None = None) -> zstandard.ZstdDecompressor:
    """A decompressor for a caller that keeps a stream open on it between other calls."""
    return zstandard.ZstdDecompressor(dictionary, max_window_size=MAX_ZSTD_WINDOW_BYTES)


decompressors = Pool(new_decompressor)
_compressors = Pool(lambda: zstandard.ZstdCompressor(write_checksum=True))


def compress(data: bytes, compressors: Pool[zstandard.ZstdCompressor] = _compressors) -> bytes:
    """Compress bytes into one frame, which by default has a checksum."""
    with compressors.borrowed() as compressor:
        return compressor.compress(data)
