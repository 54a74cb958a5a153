"""The processes behind `--jobs`. Only the command hears Ctrl-C, and no worker outlives it."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import click

_T = TypeVar("_T")


class _Pool(ProcessPoolExecutor):
    def submit(self, task: Callable[..., _T], /, *arguments: Any, **keywords: Any) -> Future[_T]:
        # Workers start here, and inherit this. An initializer would come too late for a Ctrl-C during their imports.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            future = super().submit(task, *arguments, **keywords)
        finally:
            signal.signal(signal.SIGINT, handler)
        # In Python 3.11 the pool's own thread crashes on a cancelled future once a worker has ended.
        future.cancel = lambda: False  # type: ignore[method-assign]
        return future


@contextmanager
def pool(size: int) -> Iterator[Executor]:
    # A forked worker would share the command's database connections and locks.
    with _Pool(size, multiprocessing.get_context("spawn"), initializer=_watch_parent) as executor:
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


def _watch_parent() -> None:
    def exit_after_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()
