"""Remembering something about the sessions that were used most recently."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

# A server sees sessions without end. One that has dropped out costs one more look at its log's end.
REMEMBERED_SESSIONS = 1024

_T = TypeVar("_T")


class LruCache(Generic[_T]):
    """A value for each of the sessions used most recently, made from its id when there is none."""

    def __init__(self, make: Callable[[str], _T]) -> None:
        self._make = make
        self._values: OrderedDict[str, _T] = OrderedDict()
        self._mutex = threading.Lock()

    def __getitem__(self, session_id: str) -> _T:
        with self._mutex:
            if session_id not in self._values:
                self._values[session_id] = self._make(session_id)
            self._values.move_to_end(session_id)
            if len(self._values) > REMEMBERED_SESSIONS:
                self._values.popitem(last=False)
            return self._values[session_id]
