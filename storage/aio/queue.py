"""Running blocking writes from asyncio: in the order of the calls, and never abandoned halfway."""

import asyncio
import random
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from turnlog.format.errors import TurnlogError

_PAUSE_SECONDS = 0.01

_T = TypeVar("_T")


class RetryLater(Exception):
    """From a call that is to be made again shortly. It keeps its place in the lane, but frees its thread for others:
    what it waits for may itself be queued on the executor."""


class SerialQueue:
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
                with _shield() if cancellation else nullcontext():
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
                try:
                    outcome.set_result(call())
                except RetryLater:
                    with self._mutex:
                        threading.Timer(random.uniform(0, _PAUSE_SECONDS), self._drain).start()
                        self._calls.appendleft((call, outcome))
                    return
            except BaseException as error:
                outcome.set_exception(error)


def _shield() -> AbstractContextManager[object]:
    """anyio, which the Claude Agent SDK uses, cancels a task again on every pass of the loop, and so would spin it."""
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else nullcontext()
