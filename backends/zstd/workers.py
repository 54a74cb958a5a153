"""Working ahead on other threads, which pays for a function that releases the GIL, as decompressing does."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable
from os import getpid
from typing import TYPE_CHECKING, Generic, TypeVar

from turnlog.format.limits import MIB

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_BYTES_BEFORE_THREADS = MIB // 2  # A short log is done before threads would pay.


def map_ahead(
    function: Callable[[bytes], Result], items: Iterable[bytes], threads: int
) -> Generator[Result, None, None]:
    """Like `map`, but `function` runs on threads, a few items ahead of the caller.

    Items are taken on the caller's thread. An error in taking one is raised only after the results of those before it.
    """
    workers = _Workers(function, threads)
    items, size = iter(items), 0
    failure = None
    try:
        while True:
            try:
                item = next(items)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            size += len(item)
            if size < _BYTES_BEFORE_THREADS:
                yield function(item)
                continue
            workers.start(item)
            if len(workers) > 2 * threads:
                yield workers.next_result()
        while workers:
            yield workers.next_result()
    finally:
        workers.stop()
    if failure:
        raise failure


class _Workers(Generic[Result]):
    """A queue of calls. Where there is no thread to make one, it is made when its result is asked for."""

    def __init__(self, function: Callable[[bytes], Result], threads: int) -> None:
        self._function, self._threads = function, threads
        self._process = getpid()  # A child that is forked during a read has none of the threads.
        self._pool: ThreadPoolExecutor | None = None
        self._calls: deque[tuple[bytes, Future[Result] | None]] = deque()

    def __len__(self) -> int:
        return len(self._calls)

    def start(self, item: bytes) -> None:
        future = None
        try:
            from concurrent.futures import ThreadPoolExecutor

            if getpid() == self._process:
                self._pool = self._pool or ThreadPoolExecutor(self._threads, thread_name_prefix="turnlog-read")
                future = self._pool.submit(self._function, item)
        except RuntimeError as error:  # The main thread has ended, or the system has no thread to spare.
            logger.debug("reading on without a thread: %s", error)
        self._calls.append((item, future))

    def next_result(self) -> Result:
        item, future = self._calls.popleft()
        return future.result() if future and getpid() == self._process else self._function(item)

    def stop(self) -> None:
        if self._pool and getpid() == self._process:
            self._pool.shutdown(cancel_futures=True)
