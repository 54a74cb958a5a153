"""The threads on which a store's blocking calls run for asyncio."""

import os
import weakref
from concurrent.futures import Executor, ThreadPoolExecutor

from turnlog.backends import Backend
from turnlog.core.view import unscoped
from turnlog.store import Store

# Over a network a thread mostly waits, and writes that wait side by side can share a commit.
_READING_THREADS = 16
_WRITING_THREADS = 32


class Threads:
    """Two pools, so that a read never waits for a thread behind writers. Threads start when they are needed."""

    def __init__(self) -> None:
        self.reading = ThreadPoolExecutor(_READING_THREADS, "turnlog-read")
        self.writing = ThreadPoolExecutor(_WRITING_THREADS, "turnlog-write")


# A store shares its threads with its scoped stores. They end when the last of those is dropped.
_by_backend: weakref.WeakKeyDictionary[Backend, Threads] = weakref.WeakKeyDictionary()


def executor_of(store: Store, *, reads: bool) -> Executor:
    """The store's pool for calls that only read, or that for all others."""
    backend = unscoped(store._backend)
    threads = _by_backend.get(backend) or _by_backend.setdefault(backend, Threads())
    return threads.reading if reads else threads.writing


def _forget_inherited() -> None:
    """A forked child has none of its parent's threads."""
    _by_backend.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited)
