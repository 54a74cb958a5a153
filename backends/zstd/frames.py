"""Logs as zstd frames (RFC 8878), one after another.

What is sound is decoded in a sweep that never looks at a frame in Python. From where that stops, the file is read frame
by frame, which tells a torn tail from damage.
"""

import io
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

import zstandard

from turnlog.backends.reader import BLOCK_BYTES, CompressedBlock, slices, take_header_line
from turnlog.backends.zstd.codec import compress, decompressors, new_decompressor
from turnlog.backends.zstd.readahead import MAGIC, SKIPPABLE, SeekableFile, read_ahead
from turnlog.format.errors import REPAIR_HINT, CorruptLogError, UnsupportedFormatError
from turnlog.format.limits import MAX_ROW_BYTES, MAX_ZSTD_WINDOW_BYTES, MIB

# Four bytes can stand for 128 KiB, so this much input makes at most 16 MiB of text.
SLICE_BYTES = 512

_CHECKSUM_BYTES = 4
_READ_BYTES = 256 * 1024
_SEAM_BYTES = 64
# UTF-8 cannot spell the magic number, so a torn frame holds it by rare chance only.
_MOST_CHANCE_MAGICS = 16


def compress_log(header_line: bytes, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The frames of a whole log: the header line alone, then the rows by about `BLOCK_BYTES`."""
    yield compress(header_line)
    text = bytearray()
    for block in blocks:
        if text and len(text) + len(block) > BLOCK_BYTES:
            yield compress(bytes(text))
            text.clear()
        text += block
    if text:
        yield compress(bytes(text))


def short_first_frame(start: bytes) -> bytes | None:
    """The text of the first frame, if it is sound and ends within the first `SLICE_BYTES` of `start`."""
    with suppress(zstandard.ZstdError), decompressors.borrowed() as decompressor:
        decoder = decompressor.decompressobj(write_size=4096)
        text = decoder.decompress(start[:SLICE_BYTES])
        return text if decoder.eof else None
    return None


def text_of_frame(frame: bytes, limit: int) -> bytes | None:
    """The text of `frame`, if that is exactly one sound frame with at most `limit` bytes of text."""
    text = bytearray()
    with suppress(zstandard.ZstdError), decompressors.borrowed() as decompressor:
        decoder = decompressor.decompressobj(write_size=64 * 1024)
        for offset in range(0, len(frame), SLICE_BYTES):
            text += decoder.decompress(frame[offset : offset + SLICE_BYTES])  # It raises after the frame's end.
            if len(text) > limit:
                return None
        return bytes(text) if decoder.eof and not decoder.unused_data else None
    return None


def read_header_line(file: SeekableFile, size: int) -> tuple[bytes, bool]:
    """The header line however it is framed, and whether the first frame is whole and holds just that."""
    frames = _Frames(file, size)
    if len(start := frames.at(0, 8)) == 8 and not start.startswith(MAGIC) and not _is_skippable(start):
        raise CorruptLogError("the file does not begin with a zstd frame (byte 0)")
    line, rest = take_header_line(Plaintext(file, size).frame_by_frame(frames))
    end = frames.whole_frame_end(0)
    if rest or end is None:
        return line, False
    length = 0
    for piece in frames.decode(0, end):
        if (length := length + len(piece)) > len(line):
            break
    return line, length == len(line)


SPLIT_ROW = "a whole zstd frame that ends inside the last row"


class Plaintext:
    """The text of a file up to byte `size`, from the frame at `start`, in pieces of at most `BLOCK_BYTES`.

    Once they have run out, `torn_tail` is all that follows the last whole frame that ends a row.
    """

    def __init__(self, file: SeekableFile, size: int, start: int = 0) -> None:
        self._file, self._size, self._start = file, size, start
        self.torn_tail = b""
        self.ends_in_whole_frame = True
        self.departures: list[str] = []
        # The offset in the file after the latest piece, if that piece ends both a frame and a row.
        self.boundary: int | None = None
        self.compressed: CompressedBlock | None = None  # The latest piece, if it came from the sweep.
        self._given = 0  # Bytes of text handed out frame by frame,
        self._seam = b""  # and the last of them.

    def __iter__(self) -> Iterator[bytes]:
        for run, pieces in read_ahead(self._file, self._start, self._size):
            self._start, offset = self._start + len(run), 0
            for piece in self._marking_boundary(pieces, self._start):
                self.compressed, offset = CompressedBlock(piece, run, offset), offset + len(piece)
                yield piece
        self.compressed = None
        while self._start < self._size:
            frames = _Frames(self._file, self._size)
            try:
                yield from self._not_yet_given(self.frame_by_frame(frames))
                return
            except CorruptLogError:
                # A writer that takes back a failed append, or cuts a torn tail, changes bytes under a reader.
                if _Frames(self._file, self._size).ending == frames.ending:
                    raise

    def frame_by_frame(self, frames: "_Frames") -> Iterator[bytes]:
        offset = rows_end = self._start
        length = 0
        self.departures = []
        while (end := frames.whole_frame_end(offset)) is not None:
            if not self.departures and frames.at(offset, 4) != MAGIC:
                self.departures.append("a skippable zstd frame")
            ends_row = rows_end == offset
            for piece in self._marking_boundary(_held_back(frames.decode(offset, end)), end):
                ends_row = piece.endswith(b"\n")
                length += len(piece)
                yield piece
            offset, rows_end = end, end if ends_row else rows_end

        if frames.size - rows_end > MAX_ROW_BYTES:
            limit = f"{MAX_ROW_BYTES // MIB} MiB"
            raise UnsupportedFormatError(f"the unfinished end from byte {rows_end} is longer than the limit of {limit}")
        self.torn_tail = frames.at(rows_end, frames.size - rows_end)
        self.ends_in_whole_frame = offset == frames.size
        if rows_end < offset:
            self.departures.append(SPLIT_ROW)
        if offset == frames.size:
            return
        frames.refuse_whole_frame_after(offset)
        start = frames.at(offset, 4)
        if len(start) == 4 and (start != MAGIC or frames.frame_end(offset) is not None):
            self.departures.append(
                "zero padding at the end" if frames.is_padded else "trailing bytes that are no frame"
            )
        # Nothing counts of a torn frame that does not decode. If some of it is out already, that is damage.
        if start == MAGIC and (self._given > length or frames.decodes(offset, frames.unpadded_size)):
            self.boundary = None
            yield from frames.decode(offset, frames.unpadded_size)

    def _marking_boundary(self, pieces: Iterable[bytes], end: int) -> Iterator[bytes]:
        """Pass on the text of the frames that stop at `end`, and set `boundary` before the last piece."""
        self.boundary = previous = None
        for piece in pieces:
            if previous is not None:
                yield previous
            previous = piece
        if previous is not None:
            self.boundary = end if previous.endswith(b"\n") else None
            yield previous

    def _not_yet_given(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        skip, seam = self._given, b""
        for piece in pieces:
            if skip:
                given, piece = piece[:skip], piece[skip:]
                skip, seam = skip - len(given), (seam + given[-_SEAM_BYTES:])[-_SEAM_BYTES:]
                if not skip and seam != self._seam:
                    return  # What went out last was a failed append, and another has taken its place.
            if piece:
                yield self._give(piece)

    def _give(self, piece: bytes) -> bytes:
        self._given += len(piece)
        self._seam = (self._seam + piece[-_SEAM_BYTES:])[-_SEAM_BYTES:]
        return piece


def text_of_tail(torn_tail: bytes) -> Iterable[bytes]:
    """What a reader took from the frames in a torn tail."""
    return Plaintext(io.BytesIO(torn_tail), len(torn_tail))


class _Frames:
    """Finds frames by walking their block headers, and decodes them one at a time."""

    def __init__(self, file: SeekableFile, size: int) -> None:
        self._file = file
        self._decompressor = new_decompressor()
        self._window, self._window_start = b"", 0
        self.size = self.unpadded_size = min(size, file.seek(0, os.SEEK_END))
        while self.unpadded_size:
            start = max(0, self.unpadded_size - _READ_BYTES)
            kept = self.at(start, self.unpadded_size - start).rstrip(b"\0")
            self.unpadded_size = start + len(kept)
            if kept:
                break
        self.is_padded = self.size - self.unpadded_size >= _CHECKSUM_BYTES
        self.ending = (self.size, self._window)

    def at(self, offset: int, length: int) -> bytes:
        length = max(0, min(length, self.size - offset))
        start = offset - self._window_start
        if start < 0 or start + length > len(self._window):
            self._file.seek(offset)
            self._window = self._file.read(max(0, min(max(length, _READ_BYTES), self.size - offset)))
            self._window_start, start = offset, 0
        return self._window[start : start + length]

    def frame_end(self, start: int) -> int | None:
        """Where the frame at `start` ends by its own account. None if there is none, or the file ends first."""
        head = self.at(start, 8)
        if len(head) < 8:
            return None
        if head[:4] != MAGIC:
            end = start + 8 + int.from_bytes(head[4:], "little")
            return end if _is_skippable(head) and end <= self.size else None
        flags = head[4]
        single_segment = flags >> 5 & 1
        end = start + 6 - single_segment + (0, 1, 2, 4)[flags & 3] + (single_segment, 2, 4, 8)[flags >> 6]
        while end < self.unpadded_size and len(block_header := self.at(end, 3)) == 3:
            block = int.from_bytes(block_header, "little")
            is_last, kind, size = block & 1, block >> 1 & 3, block >> 3
            if kind == 3:
                return end + 3  # There is no such kind, as decoding will say.
            end += 3 + (1 if kind == 1 else size)
            if is_last:
                end += _CHECKSUM_BYTES if flags & 4 else 0
                return end if end <= self.size else None
        return None

    def whole_frame_end(self, start: int) -> int | None:
        end = self.frame_end(start)
        # After a power cut a file may have its new length, and zeros in place of the last of its bytes.
        if end is not None and end - _CHECKSUM_BYTES >= self.unpadded_size and not self.decodes(start, end):
            return None
        return end

    def decode(self, start: int, end: int) -> Iterator[bytes]:
        decoder = self._decompressor.decompressobj()
        try:
            for offset in range(start, end, SLICE_BYTES):
                wanted = min(SLICE_BYTES, end - offset)
                if len(data := self.at(offset, wanted)) < wanted:
                    raise zstandard.ZstdError("the file has shrunk")
                yield from slices(decoder.decompress(data))
        except zstandard.ZstdError as error:
            if "too much memory" in str(error):
                raise UnsupportedFormatError(
                    f"the zstd frame at byte {start} needs a window larger than the limit of "
                    f"{MAX_ZSTD_WINDOW_BYTES // MIB} MiB. Compress the log again with a smaller one"
                ) from None
            cause = str(error).rpartition(": ")[2]
            raise CorruptLogError(f"the zstd frame at byte {start} is damaged ({cause})", hint=REPAIR_HINT) from None

    def decodes(self, start: int, end: int) -> bool:
        try:
            deque(self.decode(start, end), maxlen=0)
        except (CorruptLogError, UnsupportedFormatError):
            return False
        return True

    def refuse_whole_frame_after(self, start: int) -> None:
        """A damaged block size that points past the end of the file looks just like a torn frame."""
        rest, found = self.at(start, self.size - start), 0
        for _ in range(_MOST_CHANCE_MAGICS):
            if (found := rest.find(MAGIC, found + 1)) < 0:
                return
            if (end := self.frame_end(start + found)) is not None and self.decodes(start + found, end):
                break
        raise CorruptLogError(
            f"there is no whole zstd frame at byte {start}, but more follow at byte {start + found}", hint=REPAIR_HINT
        )


def _is_skippable(start: bytes) -> bool:
    return SKIPPABLE.match(start, 1) is not None


def _held_back(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Stay `BLOCK_BYTES` behind, so that nothing of a frame up to that size gets out before its checksum has passed."""
    held: deque[bytes] = deque()
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        while size - len(held[0]) >= BLOCK_BYTES:
            size -= len(held[0])
            yield held.popleft()
    yield from held
