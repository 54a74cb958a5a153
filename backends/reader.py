"""Reading one log: the refusal that comes before any row, and cutting a stream of bytes into whole rows."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from turnlog.backends.records import StoredLog
from turnlog.format.errors import UnsupportedFormatError, error_context
from turnlog.format.header import BYTE_ORDER_MARK, inspect_header
from turnlog.format.limits import MAX_HEADER_BYTES, MAX_ROW_BYTES, MIB

BLOCK_BYTES = 1 * MIB


class CompressedBlock(NamedTuple):
    """A block's `text`, and checked zstd frames that have it at offset `start` of theirs."""

    text: bytes
    frames: bytes
    start: int


class LogReader(ABC):
    """One log as it was when opened, whatever is appended or replaced meanwhile.

    Making one inspects the header, so no backend can hand out a row of a foreign version.
    """

    def __init__(self, session_id: str, log: StoredLog, header_line: bytes) -> None:
        with error_context(session_id, log.location):
            self.header = inspect_header(header_line).require()
        self.log = log
        self.header_line = header_line
        # The session's labels at the opening, if the backend learnt them anyway. It saves a scoped store a `stat`.
        self.labels: Mapping[str, str] | None = None
        # A value for `after` that skips exactly the rows given so far. A backend that can seek sets it before it
        # gives a block, and sets None for a block after which reading cannot begin.
        self.position: str | None = None
        self.compressed: CompressedBlock | None = None  # Optional: the latest block, for a caller that keeps it.
        # These three are complete once `blocks` has run out.
        self.torn_tail = b""  # The unfinished end, as stored.
        self.lacks_final_lf = False  # The last row is whole, but its LF was added here. Nothing can follow it yet.
        self.departures: list[str] = []  # What is read past here that the harness would refuse, each as a short phrase.

    @abstractmethod
    def blocks(self) -> Iterator[bytes]:
        """The rows after the header, once. Damaged storage is a `CorruptLogError`, never a shorter log."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def take_header_line(pieces: Iterator[bytes]) -> tuple[bytes, bytes]:
    """Split the header line, with any blank lines before it, from the rest of the piece in which it ends.

    Stops just past the limit, or at the end of the input, and leaves the verdict to `inspect_header`.
    """
    start = b""
    for piece in pieces:
        start += piece
        blank = len(start) - len(start.removeprefix(BYTE_ORDER_MARK).lstrip(b" \t\r\n"))
        if end := start.find(b"\n", blank) + 1:
            return start[:end], start[end:]
        if len(start) > MAX_HEADER_BYTES:
            break
    return start, b""


def whole_rows(pieces: Iterable[bytes]) -> Generator[bytes, None, bytes]:
    """Regroup pieces no longer than `BLOCK_BYTES` into blocks of whole rows. Returns what follows the last LF."""
    unfinished: list[bytes] = []
    size = 0
    for piece in pieces:
        first_end = piece.find(b"\n")
        if size + (len(piece) if first_end < 0 else first_end) > MAX_ROW_BYTES:
            raise UnsupportedFormatError(f"a row is longer than the limit of {MAX_ROW_BYTES // MIB} MiB")
        if first_end < 0:
            unfinished.append(piece)
            size += len(piece)
            continue
        end = piece.rfind(b"\n") + 1
        block = b"".join([*unfinished, memoryview(piece)[:end]]) if size else piece[:end]
        unfinished, size = [piece[end:]], len(piece) - end
        yield block
    return b"".join(unfinished)


def slices(data: bytes) -> list[bytes]:
    """Cut bytes into pieces no longer than `BLOCK_BYTES`, as `whole_rows` wants them."""
    return [data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES)]


def regroup(batches: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Regroup bytes for storage, into pieces of at most `size` bytes that end with a row wherever one fits."""
    pending = bytearray()
    for batch in batches:
        rest = memoryview(batch)
        while len(rest) > (room := size - len(pending)):
            pending += rest[:room]
            rest = rest[room:]
            end = pending.rfind(b"\n") + 1 or len(pending)
            yield bytes(pending[:end])
            del pending[:end]
        pending += rest
    if pending:
        yield bytes(pending)


def blocks_of(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Gather lines, each ended by LF, into blocks."""
    return whole_rows(regroup(lines, BLOCK_BYTES))
