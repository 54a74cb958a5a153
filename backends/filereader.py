"""Reading a log file of either encoding from any seekable binary file, on a disk or not."""

from collections.abc import Callable, Iterable, Iterator

from turnlog.backends.osfiles import os_errors
from turnlog.backends.reader import BLOCK_BYTES, LogReader, take_header_line, whole_rows
from turnlog.backends.records import StoredLog
from turnlog.backends.zstd import frames
from turnlog.backends.zstd.readahead import SeekableFile
from turnlog.format.errors import CorruptLogError, UnsupportedFormatError, error_context
from turnlog.format.header import Inspection, inspect_header, malformed
from turnlog.format.peek import seqs_of

_HEADER_PIECE_BYTES = 64 * 1024


class FileReader(LogReader):
    """Reads the first `log.size` bytes of `file`, and closes it, also if the header is refused.

    `start` and `end` are offsets at which a row ends, and in a zstd log a frame too. Only the rows between them are
    read. `position_at` turns such an offset into a `position`, for a backend that can resume there.
    """

    def __init__(
        self,
        session_id: str,
        log: StoredLog,
        file: SeekableFile,
        *,
        compressed: bool,
        start: int = 0,
        end: int | None = None,
        position_at: Callable[[int], str] | None = None,
    ) -> None:
        self._end = log.size if end is None else end
        self._position_at = position_at
        self._text: frames.Plaintext | None = None
        self._session_id, self._file, self._compressed, self._start = session_id, file, compressed, start
        self._latest_block = b""
        try:
            with error_context(session_id, log.location), os_errors("read the log"):
                header_line, well_framed = _read_header_line(file, log.size, compressed)
            super().__init__(session_id, log, header_line)
        except BaseException:
            file.close()
            raise
        if not well_framed:
            self.departures.append("a first zstd frame that is not the header line alone")

    def blocks(self) -> Iterator[bytes]:
        plain_offset = self._start or len(self.header_line)
        for block in self._blocks():
            self._latest_block = block
            plain_offset += len(block)
            self.position = self._position(self._text.boundary if self._text else plain_offset)
            self.compressed = self._text.compressed if self._text else None
            yield block

    def _position(self, offset: int | None) -> str | None:
        if self._position_at is None or self.lacks_final_lf or offset is None or offset > self.log.size:
            return None
        if offset == self.log.size:
            return self.log.revision
        with error_context(self._session_id, self.log.location), os_errors("read the log"):
            return self._position_at(offset)

    def _blocks(self) -> Iterator[bytes]:
        with error_context(self._session_id, self.log.location), os_errors("read the log"):
            if self._compressed:
                text = self._text = frames.Plaintext(self._file, self._end, self._start)
                rest = yield from whole_rows(_without_first(0 if self._start else len(self.header_line), text))
                self.lacks_final_lf = text.ends_in_whole_frame and self._is_next_row(rest)
                self.torn_tail = text.torn_tail
                self.departures += [
                    departure
                    for departure in text.departures
                    if not (self.lacks_final_lf and departure == frames.SPLIT_ROW)
                ]
            else:
                start = self._start or len(self.header_line)
                rest = self.torn_tail = yield from whole_rows(read_range(self._file, start, self._end))
                self.lacks_final_lf = self._is_next_row(rest)
            if self.lacks_final_lf:  # Editors drop it, and the row is no less a row for that.
                self.torn_tail = b""
                yield rest + b"\n"

    def _is_next_row(self, rest: bytes) -> bool:
        """Whether what follows the last LF is the log's next row, and not a torn tail."""
        if not rest.rstrip().endswith(b"}") or (seqs := seqs_of(rest)) is None:
            return False
        if rows := self._latest_block.rstrip():
            previous = seqs_of(rows[rows.rfind(b"\n") + 1 :])
            return previous is not None and previous.stop == seqs.start
        return seqs.start == 0 or bool(self._start or self._latest_block)  # The row before it was not read here.

    def close(self) -> None:
        self._file.close()


def inspect_file(file: SeekableFile, size: int, *, compressed: bool) -> Inspection:
    """Judge a log by its header line. Only the file's own errors are raised."""
    try:
        return inspect_header(_read_header_line(file, size, compressed)[0])
    except CorruptLogError as error:
        return malformed(error.finding)  # There is no repair without a header.
    except UnsupportedFormatError as error:
        return Inspection("unsupported", error.finding, hint=error.hint)


def usual_header_line(start: bytes, compressed: bool) -> bytes | None:
    """The header line from a file's first bytes, if it is short and stored as the harness would store it."""
    text = (frames.short_first_frame(start) or b"") if compressed else start
    end = text.find(b"\n") + 1
    return text[:end] if end and text.startswith(b"{") and (end == len(text) or not compressed) else None


def read_range(file: SeekableFile, start: int, end: int, piece_bytes: int = BLOCK_BYTES) -> Iterator[bytes]:
    file.seek(start)
    while start < end and (piece := file.read(min(piece_bytes, end - start))):
        start += len(piece)
        yield piece


def _read_header_line(file: SeekableFile, size: int, compressed: bool) -> tuple[bytes, bool]:
    file.seek(0)
    if line := usual_header_line(file.read(min(size, frames.SLICE_BYTES)), compressed):
        return line, True
    if compressed:
        return frames.read_header_line(file, size)
    return take_header_line(read_range(file, 0, size, _HEADER_PIECE_BYTES))[0], True


def _without_first(count: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        if count < len(piece):
            yield piece[count:]
        count = max(0, count - len(piece))
