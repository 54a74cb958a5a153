"""Doing the requests of many threads in one step, such as one commit or one round trip."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from turnlog.backends.sql.database import unknown_outcome
from turnlog.format.errors import BackendError, TurnlogError, copy_of

_Request = TypeVar("_Request")
_Result = TypeVar("_Result")


class _Call(Generic[_Request, _Result]):
    result: _Result | TurnlogError

    def __init__(self, request: _Request) -> None:
        self.request, self.has_ended = request, False


class Combiner(Generic[_Request, _Result]):
    """Requests that arrive while a step is under way go into the next one. No request waits for others to arrive.

    It has no thread of its own: one of the callers takes the step for all of them.
    """

    def __init__(self) -> None:
        self.start_afresh()
        _combiners.add(self)

    def start_afresh(self) -> None:
        """Forget the other threads, as a forked child must."""
        self._mutex = threading.Lock()
        self._changed = threading.Condition(self._mutex)
        self._waiting: list[_Call[_Request, _Result]] = []
        self._under_way: list[_Call[_Request, _Result]] = []

    def run(self, request: _Request, step: Callable[[list[_Request]], Sequence[_Result | TurnlogError]]) -> _Result:
        """The request's result. All callers pass the same `step`, which gives a result or an error for each request."""
        call: _Call[_Request, _Result] = _Call(request)
        taken: list[_Call[_Request, _Result]] = []
        results: Sequence[_Result | TurnlogError] | None = None
        try:
            with self._mutex:
                self._wait_for_turn(call)
                if not call.has_ended:
                    taken = self._under_way = self._waiting
                    self._waiting = []
            if taken:
                results = step([each.request for each in taken])
        except TurnlogError as error:
            results = [error if each is call else copy_of(error) for each in taken]
        finally:
            if taken:
                self._end(taken, results)
        if isinstance(call.result, TurnlogError):
            raise call.result
        return call.result

    def _wait_for_turn(self, call: _Call[_Request, _Result]) -> None:
        """After an interruption, the request is withdrawn or finished, so that it never takes effect later."""
        try:
            self._waiting.append(call)
            while self._under_way and not call.has_ended:
                self._changed.wait()
        except BaseException:
            if call in self._waiting:
                self._waiting.remove(call)
            while call in self._under_way:
                self._changed.wait()
            raise

    def _end(self, calls: list[_Call[_Request, _Result]], results: Sequence[_Result | TurnlogError] | None) -> None:
        if results is None:
            results = [unknown_outcome(BackendError("another thread was interrupted while it wrote")) for _ in calls]
        with self._mutex:
            for call, result in zip(calls, results, strict=True):
                call.result, call.has_ended = result, True
            self._under_way = []
            if self._waiting or len(calls) > 1:
                self._changed.notify_all()


_combiners: "weakref.WeakSet[Combiner[Any, Any]]" = weakref.WeakSet()


def _forget_inherited() -> None:
    for combiner in list(_combiners):
        combiner.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited)
