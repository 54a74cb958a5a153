"""The sessions that hold a saver's threads, and what the saver keeps of them in memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeVar

from langgraph.checkpoint.serde.base import SerializerProtocol

from turnlog import SessionNotFoundError, Store, WriteConflictError
from turnlog.adapters import id_parts
from turnlog.adapters.item_log import UNWRITTEN, Batch, ItemLog, LogEnd, Mark
from turnlog.adapters.langgraph.values import Values
from turnlog.adapters.lru import REMEMBERED_SESSIONS
from turnlog.adapters.retry import Raced
from turnlog.conversation.mappings.langgraph.mapping import LangGraphMessages
from turnlog.conversation.mappings.langgraph.thread import NAME

MEMORY_BYTES = 64 * 1024 * 1024  # For all of a saver's threads, unless the one in use needs more.

_PREFIX = "langgraph."
_MAPPING = LangGraphMessages()

_T = TypeVar("_T")


def session_id_of(thread_id: object) -> str:
    return _PREFIX + id_parts.encode(str(thread_id))


class ThreadLog:
    """One thread's log. Its callbacks are given what is known of the thread, as of the log's end."""

    def __init__(self, threads: "Threads", thread_id: str) -> None:
        self.id = thread_id
        self.size = 0  # As `Threads` last counted it.
        self._threads = threads
        self._log = ItemLog(threads.store, _MAPPING, session_id_of(thread_id), labels=threads.labels)
        self._mutex = threading.Lock()
        self._values: Values | None = None
        self._generation = -1
        self._most_needed = 0  # The most memory that one call has added.

    def read(self, look: Callable[[Values], _T]) -> _T:
        return self._log.read(partial(self._call, look))

    async def aread(self, look: Callable[[Values], _T]) -> _T:
        return await self._log.aread(partial(self._call, look))

    def write(self, decide: Callable[[Values], Batch]) -> None:
        self._log.write(partial(self._decide, decide, []))

    async def awrite(self, decide: Callable[[Values], Batch]) -> None:
        await self._log.awrite(partial(self._decide, decide, []))

    def record_name(self) -> None:
        """Store the thread's id, if its session's id does not tell it."""
        if self._needs_name:
            self._log.write(lambda end: [(NAME, {"id": self.id})])

    @property
    def _needs_name(self) -> bool:
        return id_parts.is_digest(self._log.id.removeprefix(_PREFIX))

    def _decide(self, decide: Callable[[Values], Batch], refusals: list[Mark], end: LogEnd) -> Batch:
        try:
            batch = self._call(decide, end)
        except ValueError:
            if refusals:
                raise
            refusals.append(end.mark)
            # It may have missed another writer's events, so it is called once more, at the present end.
            raise Raced(WriteConflictError("another writer has changed the log")) from None
        return [*batch, (NAME, {"id": self.id})] if batch and end.mark == UNWRITTEN and self._needs_name else batch

    def _call(self, callback: Callable[[Values], _T], end: LogEnd) -> _T:
        with self._mutex:
            values = self._values
            # A thread that is in use without a break sheds its old values by starting afresh.
            has_outgrown = values and values.size > max(MEMORY_BYTES, 3 * self._most_needed)
            if values is None or has_outgrown or (end.generation != self._generation and values.thread.length):
                values = self._values = Values(end, self._threads.serde)
            self._generation, size = end.generation, values.size
            try:
                values.update(end)
                return callback(values)
            finally:
                self._most_needed = max(self._most_needed, values.size - size)
                self._threads.count(self, values.size)


class Threads:
    """The threads in a store, as one serializer sees them. Those that were used most recently stay in memory."""

    def __init__(self, store: Store, labels: Mapping[str, str] | None, serde: SerializerProtocol) -> None:
        self.store, self.labels, self.serde = store, labels, serde
        self._logs: OrderedDict[str, ThreadLog] = OrderedDict()
        self._size = 0
        self._mutex = threading.Lock()

    def get(self, thread_id: object) -> ThreadLog:
        thread_id = str(thread_id)
        with self._mutex:
            if thread_id not in self._logs:
                self._logs[thread_id] = ThreadLog(self, thread_id)
            self._logs.move_to_end(thread_id)
            return self._logs[thread_id]

    def count(self, log: ThreadLog, size: int) -> None:
        """Note how much memory a thread takes now, and drop others to make room."""
        with self._mutex:
            if self._logs.get(log.id) is log:
                self._size, log.size = self._size + size - log.size, size
            while len(self._logs) > REMEMBERED_SESSIONS or (self._size > MEMORY_BYTES and len(self._logs) > 1):
                self._size -= self._logs.popitem(last=False)[1].size

    def ids(self) -> Iterator[str]:
        """The id of every thread."""
        for info in self.store.list(prefix=_PREFIX) if self.store.exists() else ():
            thread_id = id_parts.decode(info.id.removeprefix(_PREFIX))
            yield from self._recorded_id(info.id) if thread_id is None else [thread_id]

    def _recorded_id(self, session_id: str) -> list[str]:
        with suppress(SessionNotFoundError):
            for event in self.store.events(session_id):
                # A copy begins with its original's id.
                if event.type == NAME and session_id_of(thread_id := event.data.get("id")) == session_id:
                    return [thread_id]
        return []
