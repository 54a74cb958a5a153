"""The quick way through the sound part of a zstd log: a thread decompresses ahead while the caller parses.

A log may have 300,000 frames of a few hundred bytes. `zstandard` takes the GIL back after each, so on a thread it
would only wait for the parser. cramjam decodes any number of frames in one call, and fails unless all are whole.
"""

import mmap
import os
import re
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Protocol

import cramjam

from turnlog.backends.reader import BLOCK_BYTES
from turnlog.format.limits import MIB

MAGIC = b"\x28\xb5\x2f\xfd"
# A magic number and a length. Searching is fast only for a pattern that starts with fixed bytes.
SKIPPABLE = re.compile(rb"\x2a\x4d\x18(?<=[\x50-\x5f]...)(....)", re.DOTALL)

_STRETCH_BYTES = 1 * MIB
_MOST_TEXT_BYTES = 16 * MIB  # Of one stretch. Only the pages that are written to take up memory.
_STRETCHES_AHEAD = 2
_FIRST_RUN_BYTES = 1024


class SeekableFile(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def seek(self, offset: int, whence: int = ..., /) -> int: ...
    def close(self) -> None: ...


def read_ahead(file: SeekableFile, start: int, end: int) -> Iterator[tuple[int, list[bytes]]]:
    """Runs of whole, checked frames that end with a row: where each ends in the file, and its text in pieces.

    Stops without a word before the first that is anything else, which is the caller's to look into.
    """
    stretches = _stretches(file, start, end)
    # Goes with its last reference. Closing it would fail in a child that was forked while the thread was using it.
    scratch = mmap.mmap(-1, _MOST_TEXT_BYTES, access=mmap.ACCESS_COPY)
    if end - start <= _STRETCH_BYTES:
        texts = (run for stretch in stretches for run in _runs(stretch, scratch))
    else:
        texts = _texts_ahead(stretches, scratch)
    with closing(texts):
        for size, pieces in texts:
            if not pieces:
                return
            start += size
            yield start, pieces


def _stretches(file: SeekableFile, start: int, end: int) -> Iterator[bytes]:
    """The cuts are guesses. Compressed bytes can look like a frame's start, and then the stretch does not decode."""
    while start < end:
        file.seek(start)
        stretch = file.read(min(_STRETCH_BYTES, end - start))
        if start + len(stretch) < end:
            stretch = stretch[: max(stretch.rfind(MAGIC), 0)]
        if not stretch:
            return
        start += len(stretch)
        yield stretch


def _texts_ahead(stretches: Iterator[bytes], scratch: mmap.mmap) -> Generator[tuple[int, list[bytes]], None, None]:
    """Stops early where there is no thread: once the main one has ended, or in a child forked during the read."""
    process = os.getpid()
    with suppress(RuntimeError):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1, thread_name_prefix="turnlog-zstd") as thread:
            ahead = deque(thread.submit(_all_runs, each, scratch) for each in islice(stretches, _STRETCHES_AHEAD))
            while ahead and os.getpid() == process:
                ahead.extend(thread.submit(_all_runs, each, scratch) for each in islice(stretches, 1))
                yield from ahead.popleft().result()


def _all_runs(stretch: bytes, scratch: mmap.mmap) -> list[tuple[int, list[bytes]]]:
    return list(_runs(stretch, scratch))


def _runs(stretch: bytes, scratch: mmap.mmap) -> Iterator[tuple[int, list[bytes]]]:
    """Decode a stretch in runs of frames with about `BLOCK_BYTES` of text each, since reading can resume only there.

    Gives each run's stored size and its text. The last run has no text if it cannot be decoded here.
    """
    start, step, total = 0, _FIRST_RUN_BYTES, 0
    while start < len(stretch):
        end = stretch.find(MAGIC, start + step)
        size, pieces = _text(stretch[start : end if end > 0 else None], scratch)
        text_size = sum(map(len, pieces))
        total += text_size
        if not pieces or total > _MOST_TEXT_BYTES:
            yield size, []
            return
        yield size, pieces
        start += size
        # The next frames probably compress as these did. Aiming low lets a frame of a whole block be a run alone.
        step = max(1, min(8 * size, size * BLOCK_BYTES // text_size * 3 // 4))


def _text(stretch: bytes, scratch: mmap.mmap) -> tuple[int, list[bytes]]:
    # A skippable frame would be passed over in silence, and the harness refuses it.
    if any(int.from_bytes(match[1], "little") < len(stretch) for match in SKIPPABLE.finditer(stretch)):
        return len(stretch), []
    try:
        size = cramjam.zstd.decompress_into(stretch, scratch)
    except cramjam.DecompressionError:
        return len(stretch), []
    pieces, start = [], 0
    while start < size and scratch[size - 1] == ord("\n"):
        limit = min(start + BLOCK_BYTES, size)
        end = scratch.rfind(b"\n", start, limit) + 1 or limit
        pieces.append(scratch[start:end])
        start = end
    return len(stretch), pieces
