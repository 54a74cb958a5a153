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
        with _ctrl_c_deferred():  # Workers start here.
            future = super().submit(task, *arguments, **keywords)
        # In Python 3.11 the pool's own thread crashes on a cancelled future once a worker has ended.
        future.cancel = lambda: False  # type: ignore[method-assign]
        return future


@contextmanager
def pool(size: int) -> Iterator[Executor]:
    # A forked worker would share the command's database connections and locks.
    with _Pool(size, multiprocessing.get_context("spawn"), initializer=_prepare_worker) as executor:
        try:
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
def _ctrl_c_deferred() -> Iterator[None]:
    """A process started meanwhile inherits the blocked signal, and so is safe from it even during its imports."""
    heard: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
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
    threading.Thread(target=exit_after_parent, daemon=True).start()
