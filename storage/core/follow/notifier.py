"""Waking a store's watchers when their logs change. One thread looks for them all, and only while there are any."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

from turnlog.backends import Backend, Monitor
from turnlog.core.follow.cursor import Cursor
from turnlog.format.errors import TurnlogError
from turnlog.format.event import Event

logger = logging.getLogger(__name__)

# A watcher that nothing wakes looks for itself after this long, in case a change has escaped the monitor.
SLOW_LOOK_SECONDS = 60.0
# Without a monitor it does so all the time: soon after an event, and less often while nothing comes.
_POLL_SECONDS = (0.01, 0.02, 0.05, 0.05, 0.1, 0.1, 0.25)
_CLOSING_SECONDS = 2.0


class Notifier:
    """A store and its scopes share one."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._is_closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._mutex = threading.Lock()
        self._thread: threading.Thread | None = None
        self._watchers: dict[str, list[Callable[[], object]]] = {}
        self._have_ids_changed = False

    def follow(self, cursor: Cursor) -> Iterator[Event]:
        """The events from the cursor on, waiting for new ones without end."""
        woken, empty_looks = threading.Event(), 0
        with self.watching(cursor.header.id, woken.set):
            while True:
                woken.clear()
                for event in cursor.read():
                    empty_looks = 0
                    yield event
                woken.wait(self.patience(empty_looks))
                empty_looks += 1

    @contextmanager
    def watching(self, session_id: str, wake: Callable[[], object]) -> Iterator[None]:
        """Within the block, another thread calls `wake` whenever the log may have changed. Read it after entering."""
        if self._process != os.getpid():  # A forked child has neither the thread nor the watchers.
            self._start_afresh()
        index = self._backend.index
        with self._mutex:
            wakes = self._watchers.setdefault(session_id, [])
            if not wakes:
                self._have_ids_changed = True
            wakes.append(wake)
            if not self._thread and not self._is_closed and (monitor := index and index.monitor()):
                thread = threading.Thread(target=self._run, args=(monitor,), name="turnlog-notifier", daemon=True)
                thread.start()
                self._thread = thread
        try:
            yield
        finally:
            # Without the mutex, since the garbage collector may end a watcher in the thread that holds it.
            wakes.remove(wake)
            if not wakes:
                self._have_ids_changed = True

    def patience(self, empty_looks: int) -> float:
        """How many seconds a watcher waits to be woken, if it has looked this often since its last event."""
        if self._thread and not self._is_closed and self._process == os.getpid():
            return SLOW_LOOK_SECONDS
        return _POLL_SECONDS[min(empty_looks, len(_POLL_SECONDS) - 1)]

    def close(self) -> None:
        """End the thread, and with it the monitor's connection. Watchers that go on poll for themselves."""
        self._is_closed = True
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join(_CLOSING_SECONDS)

    def _run(self, monitor: Monitor) -> None:
        ids = frozenset[str]()
        with closing(monitor):
            while ids := self._watched(ids):
                try:
                    self._wake(monitor.wait(ids))
                except Exception as error:  # Each watcher then meets the cause in its own read, and raises it.
                    level = logging.INFO if isinstance(error, TurnlogError) else logging.ERROR
                    logger.log(level, "cannot tell which logs of %s have changed: %s", self._backend.location, error)
                    time.sleep(_POLL_SECONDS[-1])
                    self._wake(ids)
        if self._is_closed:
            self._wake(list(self._watchers))

    def _wake(self, ids: Iterable[str]) -> None:
        for session_id in ids:
            for wake in tuple(self._watchers.get(session_id, ())):
                wake()

    def _watched(self, before: frozenset[str]) -> frozenset[str]:
        """The ids, as the same object for as long as they stay the same. If there are none, the thread must end."""
        with self._mutex:
            if self._have_ids_changed:
                self._have_ids_changed = False
                self._watchers = {each: wakes for each, wakes in self._watchers.items() if wakes}
                before = frozenset(self._watchers)
            if not before:
                self._thread = None
            return frozenset() if self._is_closed else before
