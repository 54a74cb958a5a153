"""The compressor and decompressor that all backends share, one of each for a thread."""

import threading

import zstandard

from turnlog.format.limits import MAX_ZSTD_WINDOW_BYTES


def new_decompressor() -> zstandard.ZstdDecompressor:
    """A decompressor for a caller that keeps a stream open on it between other calls."""
    return zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_WINDOW_BYTES)


class _PerThread(threading.local):
    """These cost more to make than to use on a short text, and threads cannot share them."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(write_checksum=True)
        self.decompressor = new_decompressor()


_shared = _PerThread()


def compress(data: bytes) -> bytes:
    """Compress bytes into one frame that has a checksum."""
    return _shared.compressor.compress(data)


def decompressor() -> zstandard.ZstdDecompressor:
    """This thread's decompressor. Finish with it before calling anything else that may use it."""
    return _shared.decompressor
