"""Remembering something about the sessions that were used most recently."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

# A server sees sessions without end. One that has dropped out costs one more look at its log's end.
REMEMBERED_SESSIONS = 1024

_T = TypeVar("_T")


class LruCache(Generic[_T]):
    """A value for each of the keys that were used most recently."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, _T] = OrderedDict()
        self._mutex = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """The key's value, which is made if there is none."""
        with self._mutex:
            if key not in self._values:
                self._values[key] = make()
            self._values.move_to_end(key)
            if len(self._values) > REMEMBERED_SESSIONS:
                self._values.popitem(last=False)
            return self._values[key]
