"""A log's rows as stored blocks, and the positions between them."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

import zstandard

from turnlog.backends.reader import regroup
from turnlog.backends.sql.dictionary import DICTIONARY
from turnlog.backends.zstd.codec import Pool, compress, new_decompressor
from turnlog.format.errors import CorruptLogError

# Part of the schema: readers refuse a larger block, and so need no more memory whatever the database holds.
MAX_BLOCK_BYTES = 1 << 20
# New blocks are smaller than the limit, so that reading a few rows decompresses little else.
_NEW_BLOCK_BYTES = 256 << 10
# Below this, a block has too little of its own to refer to, and is compressed with the dictionary.
_SMALL_BLOCK_BYTES = 4096
_REVISION = re.compile(r"([0-7][0-9a-f]{15})-([0-9]{1,18})-([0-9a-f]{8})")

# A frame that was made without the dictionary reads the same with it.
_dictionary = partial(zstandard.ZstdCompressionDict, DICTIONARY, zstandard.DICT_TYPE_RAWCONTENT)
_small_compressors = Pool(lambda: zstandard.ZstdCompressor(dict_data=_dictionary()))
_decompressors = Pool(lambda: new_decompressor(_dictionary()))


class Position(NamedTuple):
    """A log up to the end of a block. As text, it is the log's revision."""

    log_id: int  # Random, so that a revision never comes back after a delete.
    plain_size: int
    checksum: int  # CRC-32 of the header line and of every block so far, as stored.

    @classmethod
    def start(cls, log_id: int, header_line: bytes) -> Self:
        """The position before the first block."""
        return cls(log_id, 0, zlib.crc32(header_line))

    @classmethod
    def parse(cls, revision: str) -> Self | None:
        """The inverse of `revision`. None for text that is not one."""
        match = _REVISION.fullmatch(revision)
        return cls(int(match[1], 16), int(match[2]), int(match[3], 16)) if match else None

    @property
    def revision(self) -> str:
        """The position as text."""
        return f"{self.log_id:016x}-{self.plain_size}-{self.checksum:08x}"


class Block(NamedTuple):
    """A piece of a log as it is stored."""

    end: Position
    data: bytes  # One zstd frame, or plain bytes that do not begin like one.


def pack(position: Position, rows: Iterable[bytes]) -> Iterator[Block]:
    """The blocks that continue a log from `position`. A long row spans several."""
    for plain in regroup(rows, _NEW_BLOCK_BYTES):
        frame = compress(plain, _small_compressors) if len(plain) < _SMALL_BLOCK_BYTES else compress(plain)
        data = frame if len(frame) < len(plain) or plain.startswith(zstandard.FRAME_HEADER) else plain
        position = Position(position.log_id, position.plain_size + len(plain), zlib.crc32(data, position.checksum))
        yield Block(position, data)


def unpack(start: Position, end: Position, stored: Sequence[bytes]) -> bytes:
    """The plain bytes of the blocks between two positions. One checksum shows a changed, missing or misplaced block."""
    if zlib.crc32(b"".join(stored), start.checksum) != end.checksum:
        raise damaged(start, "a block is missing or fails its checksum")
    room = end.plain_size - start.plain_size
    pieces = []
    try:
        with _decompressors.borrowed() as decompressor:
            for data in stored:
                if data.startswith(zstandard.FRAME_HEADER):
                    if not 0 < zstandard.frame_content_size(data) <= room:
                        raise damaged(start, "a block is larger than its place in the log")
                    data = decompressor.decompress(data)
                room -= len(data)
                pieces.append(data)
    except zstandard.ZstdError as error:
        raise damaged(start, "a block cannot be decompressed") from error
    if room:
        raise damaged(start, "the blocks do not have the recorded length")
    return b"".join(pieces)


def damaged(sound_until: Position, fault: str) -> CorruptLogError:
    """The error for a log that is sound only up to a position."""
    return CorruptLogError(
        f"the log is damaged after byte {sound_until.plain_size} of its rows: {fault}", hint="Restore it from a backup"
    )
