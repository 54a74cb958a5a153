"""The processes behind `--jobs`. Only the command hears Ctrl-C, and no worker outlives it."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import click

_T = TypeVar("_T")


class _Pool(ProcessPoolExecutor):
    def submit(self, task: Callable[..., _T], /, *arguments: Any, **keywords: Any) -> Future[_T]:
        with _signals_deferred():  # Workers start here.
            future = super().submit(task, *arguments, **keywords)
        # In Python 3.11 the pool's own thread crashes on a cancelled future once a worker has ended.
        future.cancel = lambda: False  # type: ignore[method-assign]
        return future


@contextmanager
def pool(size: int) -> Iterator[Executor]:
    """Enter it after opening the stores and before using them. Forked then, a worker has their backends' imports,
    which take most of a second, and no connection, lock or thread. Listing a folder leaves none of those."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with _Pool(size, context, initializer=_prepare_worker) as executor:
        try:
            executor.submit(int)  # The first call forks them all.
            yield executor
        except BrokenExecutor:
            raise click.ClickException(
                "a worker process died, perhaps for lack of memory. What was finished stays so. "
                "Run the command again, with fewer --jobs"
            ) from None
        except BaseException:
            # Every write survives a crash, so there is no need to wait for a long one.
            for worker in multiprocessing.active_children():
                worker.terminate()
            raise


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """A process started meanwhile inherits the blocked signals, and so is safe from them until it is prepared."""
    heard: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        yield
    finally:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])
        signal.signal(signal.SIGINT, handler)
        if heard:
            signal.raise_signal(signal.SIGINT)


def _prepare_worker() -> None:
    def exit_after_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    threading.Thread(target=exit_after_parent, daemon=True).start()
