"""Keeping a large session small in memory: an event refers to its place in compressed text, and holds no line.

Lines are most of a session's memory, and most callers want only its messages. Going through the events in order, in
either direction, decompresses each block once.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache

import cramjam
import msgspec
import zstandard

from turnlog.backends import LogReader
from turnlog.backends.reader import BLOCK_BYTES
from turnlog.backends.zstd.workers import map_ahead
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.limits import MIB

PLAIN_BYTES = 1 * MIB  # This much of a log stays as it is, and so the whole of most logs.
_SHORT_LINE_BYTES = 256  # A reference would save nothing.
_BLOCKS_AT_HAND = 4

_Decompress = Callable[[bytes], bytes]


class _PackedLine(msgspec.Struct, frozen=True, gc=False):
    decompress: _Decompress
    frames: bytes
    start: int
    end: int

    def __bytes__(self) -> bytes:
        return self.decompress(self.frames)[self.start : self.end]


def packed(events: Iterator[Event], reader: LogReader) -> Iterator[Event]:
    """Equal events that take less memory. `events` is being made from the reader's blocks, one block after another."""
    yield from _first(events, PLAIN_BYTES)
    # Each session has its own cache, so that its text goes when its events do.
    decompress = lru_cache(_BLOCKS_AT_HAND)(_decompress)
    if reader.header.version < CURRENT_VERSION:  # Converted lines are nowhere in storage.
        yield from _in_new_frames(events, decompress)
    else:
        yield from _in_stored_frames(events, reader, decompress)


def _in_stored_frames(events: Iterator[Event], reader: LogReader, decompress: _Decompress) -> Iterator[Event]:
    block, offset = None, 0
    for event in events:
        if reader.compressed is not block:
            block, offset = reader.compressed, 0
        line = event.line
        # A line that the codec has tidied is not in the block, and stays as it is.
        if block and block.text.startswith(line, offset):
            event = _referring(event, decompress, block.frames, block.start + offset)
            offset += len(line)
        yield event


def _in_new_frames(events: Iterator[Event], decompress: _Decompress) -> Iterator[Event]:
    waiting: deque[list[Event]] = deque()

    def texts() -> Iterator[bytes]:
        while batch := list(_first(events, BLOCK_BYTES)):
            waiting.append(batch)
            yield b"".join([event.line for event in batch])

    for frame in map_ahead(_compress, texts(), threads=1):
        offset = 0
        for event in waiting.popleft():
            yield _referring(event, decompress, frame, offset)
            offset += len(event.line)


def _referring(event: Event, decompress: _Decompress, frames: bytes, start: int) -> Event:
    if (size := len(event.line)) <= _SHORT_LINE_BYTES:
        return event
    return Event(event.type, event.seq, event.time, _PackedLine(decompress, frames, start, start + size))


def _first(events: Iterator[Event], size: int) -> Iterator[Event]:
    """Take events until their lines come to `size` bytes."""
    for event in events:
        yield event
        if (size := size - len(event.line)) <= 0:
            return


def _compress(text: bytes) -> bytes:
    # zstandard's result keeps the room that it would have needed at worst, and a copy does not.
    return bytes(memoryview(zstandard.ZstdCompressor(level=1).compress(text)))


def _decompress(frames: bytes) -> bytes:
    return bytes(cramjam.zstd.decompress(frames))
