"""Storing the pieces of an answer while it arrives, for `turn.stream(live=True)`."""

import threading
from collections.abc import Callable
from itertools import count

from turnlog.format.rows import Row

PAUSE_SECONDS = 0.25  # From the end of one write to the start of the next.


class PieceWriter:
    """Stores pieces from a thread of its own, so that the caller never waits for the store, nor a piece for the next.

    `store` is given the number of the event, counted from 0, and the text that has come since the last one.
    """

    def __init__(self, store: Callable[[int, list[Row]], None]) -> None:
        self._store = store
        self._changed = threading.Condition()
        self._waiting: dict[tuple[int, str], list[str]] = {}  # By the index and the type of their block.
        self._is_stopped = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="turnlog-live", daemon=True)
        self._thread.start()

    def add(self, index: int, kind: str, piece: str) -> None:
        """Raises the error of an earlier write, so that the caller stops paying for an answer that cannot be stored."""
        if self._error:
            raise self._error
        with self._changed:
            if not self._waiting:
                self._changed.notify()
            self._waiting.setdefault((index, kind), []).append(piece)

    def stop(self) -> None:
        """Wait for a write that is under way. Pieces that still wait are dropped, since the whole answer comes next."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        for number in count():
            with self._changed:
                if number:
                    self._changed.wait_for(lambda: self._is_stopped, PAUSE_SECONDS)
                self._changed.wait_for(lambda: self._waiting or self._is_stopped)
                if self._is_stopped:
                    return
                waiting, self._waiting = self._waiting, {}
            deltas = [
                {"type": f"{kind}-delta", "index": index, "text": "".join(pieces)}
                for (index, kind), pieces in waiting.items()
            ]
            try:
                self._store(number, deltas)
            except Exception as error:
                self._error = error
                return
