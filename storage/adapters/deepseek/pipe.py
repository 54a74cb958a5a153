"""The framing between the plugin and its child process.

A frame is one line of JSON, followed by `size` bytes of log rows. The plugin sends `{"id", "size", "request"}`. The
child answers with any number of `{"id", "size"}` frames, and then `{"id", "result"}` or `{"id", "error"}`.
"""

import json
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import turnlog

logger = logging.getLogger(__name__)

# Rows are sent in pieces of this size, so that the plugin parses while we read and other answers get in between.
_PIECE_BYTES = 128 * 1024

# The kinds of error that the plugin tells apart.
_KINDS = (
    turnlog.SessionNotFoundError,
    turnlog.SessionExistsError,
    turnlog.SessionLockedError,
    turnlog.WriteConflictError,
    turnlog.CorruptLogError,
    turnlog.UnsupportedFormatError,
    turnlog.BackendError,
)


class Call:
    """One request, the rows that came with it, and the way to send rows back."""

    def __init__(self, number: int, request: dict[str, Any], rows: bytes, write: Callable[[bytes], None]) -> None:
        self.request = request
        self.rows = rows
        self._number = number
        self._write = write

    def send_rows(self, rows: bytes) -> None:
        """Send whole rows ahead of the result."""
        if rows:
            self._write(self._frame(size=len(rows)) + rows)

    def answer_with(self, handler: Callable[["Call"], object]) -> None:
        """Send what the handler returns or raises. The plugin waits for an answer, so every call gets one."""
        try:
            frame = self._frame(result=handler(self))
        except turnlog.TurnlogError as error:
            kind = next((kind for kind in _KINDS if isinstance(error, kind)), turnlog.TurnlogError)
            frame = self._frame(error={"kind": kind.__name__, "message": str(error), "reason": error.reason})
        except Exception as error:
            logger.exception("the request %r failed", self.request.get("op"))
            frame = self._frame(error={"kind": "Exception", "message": f"unexpected {type(error).__name__}"})
        self._write(frame)

    def _frame(self, **members: object) -> bytes:
        return json.dumps({"id": self._number, **members}).encode() + b"\n"


class RowBuffer:
    """Gathers rows into pieces, and passes each piece on."""

    def __init__(self, on_piece: Callable[[bytes], None]) -> None:
        self._on_piece = on_piece
        self._lines: list[bytes] = []
        self._size = 0

    def add(self, event: turnlog.Event) -> None:
        """Take one event's row."""
        self._lines.append(event.line)
        self._size += len(event.line)
        if self._size >= _PIECE_BYTES:
            self.flush()

    def flush(self) -> None:
        """Pass on the rows that are waiting."""
        piece, self._lines, self._size = b"".join(self._lines), [], 0
        self._on_piece(piece)


def serve(requests: IO[bytes], answers: IO[bytes], handler: Callable[[Call], object]) -> None:
    """Answer requests until the input ends. Each has a thread of its own, so a long read holds up no write."""
    mutex = threading.Lock()

    def write(frame: bytes) -> None:
        with mutex, suppress(OSError):  # The harness has died, and the input is about to end.
            answers.write(frame)
            answers.flush()

    while (line := requests.readline()).endswith(b"\n"):
        frame = json.loads(line)
        rows = requests.read(frame["size"])
        if len(rows) < frame["size"]:
            return  # The harness died while it was sending.
        call = Call(frame["id"], frame["request"], rows, write)
        threading.Thread(target=call.answer_with, args=(handler,), daemon=True).start()
