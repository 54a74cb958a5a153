"""Running blocking writes from asyncio: in the order of the calls, and never abandoned halfway."""

import asyncio
import random
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Generic, TypeVar

from turnlog.aio.threads import executor_of
from turnlog.format.errors import TurnlogError
from turnlog.store import Store

_PAUSE_SECONDS = 0.01

_T = TypeVar("_T")


class RetryLater(Exception):
    """From a call that is to be made again shortly. It keeps its place in the lane, but frees its thread for others:
    what it waits for may itself be waiting for a thread."""

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = random.uniform(0, _PAUSE_SECONDS) if seconds is None else seconds


class _Call(Generic[_T]):
    """A call in a queue, and the task that awaits it."""

    result: _T

    def __init__(self, work: Callable[[], _T], executor: Executor | None) -> None:
        self.work, self.executor = work, executor
        self.loop = asyncio.get_running_loop()
        self.error: BaseException | None = None
        self.has_ended = False
        self.waiter: asyncio.Future[None] = self.loop.create_future()

    def wake(self) -> None:
        self.has_ended = True
        if not self.waiter.done():
            self.waiter.set_result(None)


class SerialQueue:
    """A queue of calls that run one at a time, on a store's own threads or else on the loop's default executor."""

    def __init__(self, store: Store | None = None) -> None:
        self._store = store
        self._calls: deque[_Call[Any]] = deque()  # The first is under way.
        self._mutex = threading.Lock()

    async def run(
        self, call: Callable[[], _T], undo: Callable[[_T], object] | None = None, *, reads: bool = False
    ) -> _T:
        """A thread cannot be stopped, so cancellation waits for the call to end. What it made then goes to `undo`.

        A call that only `reads` gets a thread that no writer can occupy.
        """
        queued = _Call(call, executor_of(self._store, reads=reads) if self._store else None)
        with self._mutex:
            if not self._calls:
                if queued.executor:
                    queued.executor.submit(self._drain)
                else:
                    queued.loop.run_in_executor(None, self._drain)
            self._calls.append(queued)
        cancellation = None
        while not queued.has_ended:
            try:
                with _shield() if cancellation else nullcontext():
                    await queued.waiter
            except asyncio.CancelledError as error:
                cancellation, queued.waiter = error, queued.loop.create_future()
        if cancellation is None:
            if queued.error:
                raise queued.error
            return queued.result
        if queued.error is None and undo:
            with suppress(TurnlogError):
                await self.run(lambda: undo(queued.result))
        raise cancellation

    def _drain(self) -> None:
        with self._mutex:
            call: _Call[Any] | None = self._calls[0]
        while call:
            try:
                try:
                    call.result = call.work()
                except RetryLater as pause:
                    threading.Timer(pause.seconds, self._drain).start()
                    return
            except BaseException as error:
                call.error = error
            with self._mutex:
                ended = self._calls.popleft()
                call = self._calls[0] if self._calls else None
            with suppress(RuntimeError):  # The loop has been closed.
                ended.loop.call_soon_threadsafe(ended.wake)
            if call and call.executor and call.executor is not ended.executor:
                with suppress(RuntimeError):  # The interpreter is ending, so this thread has to go on.
                    call.executor.submit(self._drain)
                    return


def _shield() -> AbstractContextManager[object]:
    """anyio, which the Claude Agent SDK uses, cancels a task again on every pass of the loop, and so would spin it."""
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else nullcontext()
