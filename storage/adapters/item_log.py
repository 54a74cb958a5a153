"""One session as an adapter uses it: reading from the end, and appending without holding a lock between calls."""

import json
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from turnlog import (
    BackendError,
    ConfigError,
    Event,
    InvalidEventError,
    SessionExistsError,
    SessionNotFoundError,
    Store,
    TurnlogError,
    WriteConflictError,
)
from turnlog.adapters.log_end import UNWRITTEN, CachedEnd, LogEnd, Mark, mark_of
from turnlog.adapters.retry import Raced, Retrying
from turnlog.aio import AsyncStore, SerialQueue
from turnlog.conversation import ItemMapping, pack

__all__ = ["UNWRITTEN", "Batch", "ItemLog", "LogEnd", "Mark"]

Batch = Sequence[tuple[str, Mapping[str, Any]]]  # Events to store, each as its type and its payload.

_T = TypeVar("_T")


class ItemLog:
    """One writer's handle on a session that holds a mapping's events. It is cheap to make, and needs no closing.

    The first write creates the session with `labels` and `cwd`, and as a subagent of `subagent_of` if that is given.
    A `BackendError` is waited out for `outage_seconds`. The async calls of logs that share a `queue` keep their order.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        mapping: ItemMapping,
        session_id: str,
        *,
        labels: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        subagent_of: str | None = None,
        outage_seconds: float = 0,
        queue: SerialQueue | None = None,
    ) -> None:
        if not isinstance(session_id, str) or not session_id:
            raise ConfigError(f"a session's id is text that is not empty, not {session_id!r}")
        self.store, self.id = blocking(store), session_id
        # The end that this writer knows, or None if it builds on nothing. A callback sets it after reading. A write
        # moves it on, unless it goes on top of events that this writer has not seen.
        self.seen: Mark | None = None
        self._mapping, self._labels, self._cwd, self._subagent_of = mapping, labels, cwd, subagent_of
        self._outage_seconds, self._queue = outage_seconds, queue or SerialQueue(self.store)

    def read(self, look: Callable[[LogEnd], _T]) -> _T:
        """What `look` makes of the log's present end. It is called again if the log is replaced meanwhile."""
        return self._retrying(partial(self._read, look)).run()

    def write(self, decide: Callable[[LogEnd], Batch]) -> list[Event]:
        """Store the events that `decide` gives, right after the end that it was shown, and return them.

        It is first shown the end that is in memory, which saves a read. If the log has changed since, or `decide`
        gives nothing, it is called again with the present end.
        """
        return self._retrying(partial(self._write, decide, [])).run()

    async def aread(self, look: Callable[[LogEnd], _T]) -> _T:
        """As `read`, in a thread, after the earlier calls."""
        return await self._retrying(partial(self._read, look)).run_in(self._queue, reads=True)

    async def awrite(self, decide: Callable[[LogEnd], Batch]) -> list[Event]:
        """As `write`, in a thread, after the earlier calls. A cancelled call ends before the cancellation is raised."""
        return await self._retrying(partial(self._write, decide, [])).run_in(self._queue, reads=False)

    def unseen(self, end: LogEnd) -> list[Event]:
        """The events that other writers have added since `seen`, the latest first."""
        return [] if self.seen is None else end.since(self.seen)

    def require_seen(self, end: LogEnd, hint: str = "Read it again first") -> None:
        """Raise `WriteConflictError` if another writer has changed the log since `seen`."""
        if self.seen not in (None, end.mark):
            raise WriteConflictError(
                "another writer has changed its items since this one saw them, so nothing was written", hint=hint
            )

    def __repr__(self) -> str:
        return f"ItemLog({self.store!r}, {self.id!r})"

    def _retrying(self, call: Callable[[], _T]) -> Retrying[_T]:
        return Retrying(self.store, call, self._outage_seconds)

    @contextmanager
    def _end(self) -> Iterator[CachedEnd]:
        end = CachedEnd.of(self.store, self._mapping, self.id)
        with end.mutex:
            try:
                yield end
            except TurnlogError as error:
                if error.session_id is None and error.location is None:
                    error.session_id, error.location = self.id, self.store.location
                raise

    def _read(self, look: Callable[[LogEnd], _T]) -> _T:
        with self._end() as end:
            end.catch_up(self.store)
            return look(end)

    def _write(self, decide: Callable[[LogEnd], Batch], in_doubt: list["_Attempt"]) -> list[Event]:
        """One attempt. `in_doubt` has the call's earlier appends that failed, and yet may have been stored."""
        with self._end() as end:
            if end.is_known and not in_doubt:
                with suppress(Raced):
                    if batch := decide(end):
                        return self._append(end, batch, in_doubt)
            end.catch_up(self.store)
            for attempt in in_doubt:
                if events := attempt.find(end):
                    end.append(self.store, [])
                    self._note_written(attempt.after, events)
                    return events
            if batch := decide(end):
                return self._append(end, batch, in_doubt)
            if end.next_seq:
                end.append(self.store, [])  # The last event's writer may still be syncing it, and may take it back.
            return []

    def _append(self, end: CachedEnd, batch: Batch, in_doubt: list["_Attempt"]) -> list[Event]:
        drafts: list[dict[str, Any]] = [{"type": event_type, "data": pack(payload)} for event_type, payload in batch]
        if not end.exists:
            self._create(end)
        elif end.next_seq == 0 and self._labels:
            try:
                self.store.label(self.id, self._labels)  # Whoever made the empty session may not have labelled it.
            except SessionNotFoundError as error:
                raise Raced(error) from None
        attempt = _Attempt(end.next_seq, end.mark, drafts)
        try:
            events = end.append(self.store, drafts)
        except BackendError:
            if attempt not in in_doubt:
                in_doubt.append(attempt)
            raise
        self._note_written(attempt.after, events)
        return events

    def _create(self, end: CachedEnd) -> None:
        as_subagent: dict[str, Any] = {"parent_session": self._subagent_of, "origin": "subagent", "delegation_depth": 1}
        try:
            members = as_subagent if self._subagent_of else {}
            self.store.create(self.id, labels=self._labels, cwd=self._cwd, **members).close()
        except SessionExistsError as error:
            end.catch_up(self.store)
            if not end.exists:  # It is another owner's.
                raise
            raise Raced(error) from None
        end.catch_up(self.store)
        if end.next_seq or not end.exists:
            raise Raced(WriteConflictError("another writer has changed the log"))

    def _note_written(self, after: Mark, events: list[Event]) -> None:
        if self.seen in (None, after):
            self.seen = mark_of(events[-1])


class _Attempt(NamedTuple):
    """An append, with the end at which it was made."""

    seq: int
    after: Mark
    drafts: list[dict[str, Any]]

    def find(self, end: LogEnd) -> list[Event]:
        """Its events if it was stored, or else none."""
        events = list(takewhile(lambda event: event.seq >= self.seq, end.newest_first()))[::-1][: len(self.drafts)]
        stored = [{"type": event.type, "data": event.data} for event in events]
        return events if stored == json.loads(json.dumps(self.drafts)) and events[0].seq == self.seq else []


def blocking(store: Store | AsyncStore) -> Store:
    """The blocking store behind either kind."""
    if not isinstance(store, Store | AsyncStore):
        raise ConfigError(
            f"an adapter needs the store from turnlog.open() or await turnlog.aio.open(), not a {type(store).__name__}"
        )
    return store.sync if isinstance(store, AsyncStore) else store


def require_objects(values: Any, name: str) -> list[Any]:
    """The values as a list, if they are all dicts."""
    if not isinstance(values, list | tuple) or not all(isinstance(each, dict) for each in values):
        raise InvalidEventError(f"{name} are a list of dicts, not {reprlib.repr(values)}, so nothing was written")
    return list(values)
