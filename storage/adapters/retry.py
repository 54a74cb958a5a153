"""Making a call again while another writer is in the way, or while the store is out of reach."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from turnlog import BackendError, SessionLockedError, Store, TurnlogError
from turnlog.aio import RetryLater, SerialQueue

# Another adapter holds the lock for one append. Whoever holds it for this long has the session open for good.
PATIENCE_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 1.0

_T = TypeVar("_T")


class Raced(Exception):
    """Another writer came in between, and nothing was written. `error` is raised if that never ends."""

    def __init__(self, error: TurnlogError) -> None:
        self.error = error


class Retrying(Generic[_T]):
    """One call to a store, with as many attempts as it needs. A `BackendError` is waited out for `outage_seconds`."""

    def __init__(self, store: Store, call: Callable[[], _T], outage_seconds: float) -> None:
        self._store, self._call, self._outage_seconds = store, call, outage_seconds
        self._blocked_since: float | None = None
        self._failing_since: float | None = None
        self._task: asyncio.Task[object] | None = None

    def run(self) -> _T:
        """Make the attempts in this thread."""
        while True:
            try:
                return self._attempt()
            except RetryLater as retry:
                time.sleep(retry.seconds)

    async def run_in(self, queue: SerialQueue, *, reads: bool) -> _T:
        """Make the attempts after the queue's earlier calls. No thread is held between them."""
        self._task = asyncio.current_task()
        return await queue.run(self._attempt, reads=reads)

    def _attempt(self) -> _T:
        try:
            return self._call()
        except (Raced, SessionLockedError) as error:
            self._blocked_since = self._blocked_since or time.monotonic()
            if time.monotonic() - self._blocked_since > PATIENCE_SECONDS:
                raise (error.error if isinstance(error, Raced) else error) from None
            raise RetryLater from None
        except BackendError:
            self._failing_since = self._failing_since or time.monotonic()
            waited = time.monotonic() - self._failing_since
            if waited >= self._outage_seconds or (self._task and self._task.cancelling()):
                raise
            self._store.require_open()  # A closed store does not come back.
            raise RetryLater(min(0.05 + waited / 2, _LONGEST_PAUSE_SECONDS)) from None
