"""A monitor that compares what it sees of each live log with what it saw last."""

import time
from abc import abstractmethod
from collections.abc import Collection, Hashable, Mapping

from turnlog.backends.contract import Monitor

# The pause after a look is this many times the processor time that it took, so that looking takes 4% of a core at most.
_PAUSE_FOR_WORK = 25
_LONGEST_PAUSE_SECONDS = 1.0


class PollingMonitor(Monitor):
    """Looks at all the watched logs together, at most once in an `interval`."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._pause = 0.0
        self.seen: Mapping[str, Hashable] = {}

    @abstractmethod
    def stamps(self, ids: Collection[str]) -> Mapping[str, Hashable]:
        """For each id, a value that changes whenever its live log does, also if there is no such session."""

    def wait(self, ids: Collection[str]) -> Collection[str]:
        self.pause()
        return self.look(ids)

    def pause(self) -> None:
        """Sleep until the next look is due."""
        pause, self._pause = self._pause, self._interval
        time.sleep(pause)

    def look(self, ids: Collection[str]) -> Collection[str]:
        """The ids whose stamp is not what it was at the last look."""
        start = time.thread_time()
        before, self.seen = self.seen, self.stamps(ids)
        changed = [] if before == self.seen else [each for each, _ in self.seen.items() - before.items()]
        self._pause = max(self._interval, min(_PAUSE_FOR_WORK * (time.thread_time() - start), _LONGEST_PAUSE_SECONDS))
        return changed
