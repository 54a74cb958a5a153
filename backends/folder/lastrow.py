"""Finding a log's last row from the end of its file, without reading the log through."""

from collections.abc import Iterator

import msgspec

from turnlog.backends import osfiles
from turnlog.backends.folder.logfile import LogFile
from turnlog.backends.zstd import frames
from turnlog.backends.zstd.readahead import MAGIC
from turnlog.format.header import BYTE_ORDER_MARK
from turnlog.format.limits import MIB

# The end of the file is read in these sizes, until the last row or frame fits.
_WINDOWS = (4096, 64 * 1024, 1 * MIB, 8 * MIB)
_MAX_FRAME_TEXT_BYTES = 16 * MIB


def last_row(log: LogFile) -> bytes | None:
    """The last line with its LF, or nothing if that is the header. None if the end is torn, huge or in doubt."""
    for offset, end in _ends(log):
        if not log.generation.compressed:
            if offset == 0 or end.find(b"\n", 0, -1) >= 0:
                return _last_line(end, is_whole_log=offset == 0)
        elif (start := end.rfind(MAGIC)) >= 0:
            text = frames.text_of_frame(end[start:], _MAX_FRAME_TEXT_BYTES)
            return _last_line(text, is_whole_log=offset + start == 0) if text else None
    return None


def _ends(log: LogFile) -> Iterator[tuple[int, bytes]]:
    """Ever longer ends of the file, each with its offset."""
    size = log.status.st_size
    for window in _WINDOWS:
        offset = max(0, size - window)
        yield offset, osfiles.read_at(log.descriptor, size - offset, offset)
        if offset == 0:
            return


def _last_line(text: bytes, *, is_whole_log: bool) -> bytes | None:
    if not text.endswith(b"\n"):
        return None
    start = text.rfind(b"\n", 0, -1) + 1
    if is_whole_log and not text[:start].removeprefix(BYTE_ORDER_MARK).strip():
        return b""
    line = text[start:]
    # A blank line or debris is no row, and neither is the rest of a row that began in the frame before.
    return line if line.startswith(b"{") and _is_json(line) else None


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True
