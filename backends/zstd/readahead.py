"""The quick way through the sound part of a zstd log: threads decompress ahead while the caller parses.

A log may have 300,000 frames of a few hundred bytes. `zstandard` takes the GIL back after each, so on a thread it
would only wait for the parser. cramjam decodes any number of frames in one call, and fails unless all are whole.
"""

import mmap
import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing
from typing import Protocol

import cramjam

from turnlog.backends.reader import BLOCK_BYTES
from turnlog.backends.zstd.workers import map_ahead
from turnlog.format.limits import MIB

MAGIC = b"\x28\xb5\x2f\xfd"
# A magic number and a length. Searching is fast only for a pattern that starts with fixed bytes.
SKIPPABLE = re.compile(rb"\x2a\x4d\x18(?<=[\x50-\x5f]...)(....)", re.DOTALL)

_READ_BYTES = 1 * MIB
_FIRST_RUN_BYTES = 1024
_MOST_TEXT_BYTES = 16 * MIB  # Of one run.


class SeekableFile(Protocol):
    """What reading needs of a binary file."""

    def read(self, size: int, /) -> bytes: ...
    def seek(self, offset: int, whence: int = ..., /) -> int: ...
    def close(self) -> None: ...


def read_ahead(file: SeekableFile, start: int, end: int) -> Iterator[tuple[bytes, list[bytes]]]:
    """Runs of whole, checked frames that end with a row: each as it is stored, and its text in pieces.

    Stops without a word before the first that is anything else, which is the caller's to look into.
    """
    runs = _Runs(file, start, end)
    # Two keep up with any parser. With only two cores, the second would take time from the caller's thread.
    threads = 2 if (os.cpu_count() or 1) > 2 else 1
    with closing(map_ahead(_Decoder().decode, runs, threads)) as texts:
        for run, pieces in texts:
            if not pieces:
                return
            runs.adjust(len(run), sum(map(len, pieces)))
            yield run, pieces


class _Runs:
    """Cuts a file into runs of frames with about `BLOCK_BYTES` of text each, since reading can resume only there.

    The cuts are guesses. Compressed bytes can look like a frame's start, and then the run does not decode.
    """

    def __init__(self, file: SeekableFile, start: int, end: int) -> None:
        self._file, self._start, self._end = file, start, end
        self._least_bytes = _FIRST_RUN_BYTES

    def adjust(self, stored_size: int, text_size: int) -> None:
        """Expect the next frames to compress as these did. Aiming low lets a frame of a whole block be a run alone."""
        self._least_bytes = max(1, min(8 * stored_size, stored_size * BLOCK_BYTES // text_size * 3 // 4))

    def __iter__(self) -> Iterator[bytes]:
        offset = self._start  # How far the file has been read.
        held, start = b"", 0  # The latest of it, and where the next run begins in that.
        while start < len(held) or offset < self._end:
            cut = held.find(MAGIC, start + self._least_bytes)
            if cut > 0:
                yield held[start:cut]
                start = cut
            elif offset == self._end:
                yield held[start:]
                return
            else:
                self._file.seek(offset)
                more = self._file.read(min(_READ_BYTES, self._end - offset))
                if not more or len(held) - start > self._least_bytes + _READ_BYTES:
                    return  # The file has shrunk, or a frame is too large to be decoded in one go.
                offset, held, start = offset + len(more), held[start:] + more, 0


class _Decoder(threading.local):
    """Decodes runs, into a buffer that each thread has for itself."""

    def __init__(self) -> None:
        # Only the pages that are written to take up memory. It goes with its last reference: closing it would fail in
        # a child that was forked while a thread was using it.
        self._buffer = mmap.mmap(-1, _MOST_TEXT_BYTES, access=mmap.ACCESS_COPY)

    def decode(self, run: bytes) -> tuple[bytes, list[bytes]]:
        """The run, and its text in pieces. There are none if it cannot be decoded here."""
        # A skippable frame would be passed over in silence, and the harness refuses it.
        if any(int.from_bytes(match[1], "little") < len(run) for match in SKIPPABLE.finditer(run)):
            return run, []
        text = self._buffer
        try:
            size = cramjam.zstd.decompress_into(run, text)
        except cramjam.DecompressionError:
            return run, []
        pieces, start = [], 0
        while start < size and text[size - 1] == ord("\n"):
            limit = min(start + BLOCK_BYTES, size)
            end = text.rfind(b"\n", start, limit) + 1 or limit
            pieces.append(text[start:end])
            start = end
        return run, pieces
