"""Running blocking writes from asyncio: in the order of the calls, and never abandoned halfway."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from turnlog.format.errors import TurnlogError

_T = TypeVar("_T")


class Lane:
    """A queue of calls that run one at a time on the loop's default executor. It belongs to no loop or thread."""

    def __init__(self) -> None:
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._is_running = False
        self._mutex = threading.Lock()

    async def run(self, call: Callable[[], _T], undo: Callable[[_T], object] | None = None) -> _T:
        """A thread cannot be stopped, so cancellation waits for the call to end. What it made then goes to `undo`."""
        outcome: Future[_T] = Future()
        with self._mutex:
            if not self._is_running:
                asyncio.get_running_loop().run_in_executor(None, self._drain)
                self._is_running = True
            self._calls.append((call, outcome))
        ended, cancellation = asyncio.wrap_future(outcome), None
        while not ended.done():
            try:
                await asyncio.wait([ended])
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation is None:
            return ended.result()
        if ended.exception() is None and undo:
            with suppress(TurnlogError):
                await self.run(lambda: undo(outcome.result()))
        raise cancellation

    def _drain(self) -> None:
        while True:
            with self._mutex:
                if not self._calls:
                    self._is_running = False
                    return
                call, outcome = self._calls.popleft()
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)
