"""A session of the OpenAI Agents SDK, kept in a store. Importing this module does not import the SDK."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from turnlog import ConfigError, Store, WriteConflictError
from turnlog.adapters.tail import UNWRITTEN, Mark, Tail, blocking, require_objects, retrying
from turnlog.aio import AsyncStore, SerialQueue
from turnlog.conversation import OpenAIItems, pack

if TYPE_CHECKING:
    from agents import SessionSettings, TResponseInputItem
    from agents.memory.session import _CompactionSnapshot

_MAPPING = OpenAIItems()

_T = TypeVar("_T")


class TurnlogSession:
    """Implements `agents.Session`. It is cheap to make, holds no lock between calls and needs no closing.

    The session is created at its first write, with `labels` and `cwd`. Once this object has read or written, it writes
    only on top of what it has seen. If another writer has come in between, it raises `WriteConflictError` until
    `get_items` is called again.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        session_id: str,
        *,
        session_settings: "SessionSettings | dict[str, Any] | None" = None,
        labels: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(session_id, str) or not session_id:
            raise ConfigError(f"a session's id is text that is not empty, not {session_id!r}")
        if isinstance(session_settings, dict):
            from agents import SessionSettings

            session_settings = SessionSettings(**session_settings)
        self.session_id = session_id
        self.session_settings = session_settings
        self._store = blocking(store)
        self._labels, self._cwd = labels, cwd
        self._queue = SerialQueue()
        self._seen: Mark | None = None  # The log's last event when this object last read or wrote.

    async def get_items(self, limit: int | None = None) -> "list[TResponseInputItem]":
        """The items in order, or the latest `limit` of them."""
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        self._report_limit(limit)

        def read(tail: Tail) -> list[Any]:
            items = _latest(tail, limit)
            self._seen = tail.mark
            return items

        return await self._run(read)

    async def add_items(self, items: "list[TResponseInputItem]") -> None:
        """Add items at the end. They are stored as one event, so all or none."""
        if items := require_objects(items, "items"):
            await self._run(partial(self._write, _MAPPING.ITEMS, {"items": items}))

    async def pop_item(self) -> "TResponseInputItem | None":
        """Take back the latest item and return it, or None if there is none."""

        def pop(tail: Tail) -> "TResponseInputItem | None":
            self._require_seen(tail)
            latest: list[TResponseInputItem] = _latest(tail, 1)
            if not latest:
                tail.confirm(self._store)
                return None
            self._write(_MAPPING.POP, {}, tail)
            return latest[0]

        return await self._run(pop)

    async def clear_session(self) -> None:
        """Take back all items. They stay in the log, which only grows. `Store.delete` destroys them."""

        def clear(tail: Tail) -> None:
            self._require_seen(tail)
            if tail.mark != UNWRITTEN:
                self._write(_MAPPING.CLEAR, {}, tail)
            self._seen = None  # What follows builds on nothing, so it may come after another writer's items.

        await self._run(clear)

    def __repr__(self) -> str:
        return f"TurnlogSession({self._store!r}, {self.session_id!r})"

    # The SDK looks for the next three on a session. Its own sessions have them, though they are not in its protocol.

    _windowed_get_items = get_items

    async def _atomic_replace_items(self, items: "list[TResponseInputItem]") -> bool:
        """Replace all items in one event, for manual compaction. Clearing and then adding could stop halfway."""
        if self._is_customised():
            return False
        await self._run(partial(self._write, _MAPPING.REPLACE, {"items": require_objects(items, "items")}))
        return True

    async def _get_compaction_snapshot(self, limit: int) -> "_CompactionSnapshot | None":
        """The last items and a way to replace some, for automatic compaction. That gives way to another writer."""
        from agents.memory.session import _CompactionSnapshot

        if self._is_customised():
            return None
        items, mark = await self._run(lambda tail: (_latest(tail, limit + 1), tail.mark))
        is_complete = len(items) <= limit
        window = items if is_complete else items[1:]

        def replace(payload: dict[str, Any], tail: Tail) -> bool:
            if tail.mark != mark:
                return False
            written = tail.append(self._store, _MAPPING.REPLACE, pack(payload))
            if self._seen == mark:
                self._seen = written
            return True

        async def replace_suffix(start: int, output: "list[TResponseInputItem]") -> bool:
            payload = {"items": require_objects(output, "items"), "count": len(window[start:])}
            return await self._run(partial(replace, payload))

        return _CompactionSnapshot(window, is_complete, replace_suffix)

    def _report_limit(self, limit: int | None) -> None:
        """Tell a runner that the history is cut off, so that it drops a tool's output whose call is not in it."""
        sdk = sys.modules.get("agents.memory.session")  # If it is not imported, no runner is asking.
        take_window = getattr(getattr(sdk, "SessionABC", None), "_take_history_window", None)
        if take_window and (window := take_window(self)):
            window.limit = limit

    def _is_customised(self) -> bool:
        """A subclass that changes how items are stored, as by encrypting them, must not be bypassed."""
        return type(self).add_items is not TurnlogSession.add_items

    async def _run(self, work: Callable[[Tail], _T]) -> _T:
        """Run `work` in a thread, at the log's end, after this object's earlier calls."""
        tail = Tail.of(self._store, _MAPPING, self.session_id)
        return await self._queue.run(retrying(partial(tail.at_end, self._store, partial(work, tail))))

    def _write(self, event_type: str, payload: dict[str, Any], tail: Tail) -> None:
        self._require_seen(tail)
        self._seen = tail.append(self._store, event_type, pack(payload), labels=self._labels, cwd=self._cwd)

    def _require_seen(self, tail: Tail) -> None:
        if self._seen not in (None, tail.mark):
            raise WriteConflictError(
                "another writer has changed its items since this one saw them, so nothing was written",
                hint="Read them again with get_items, or run the agent again",
            )


def _latest(tail: Tail, limit: int | None) -> list[Any]:
    """The latest `limit` items, or all, in order."""
    count = None if limit is None else min(max(limit, 0), sys.maxsize)
    return [item.value for item in islice(_MAPPING.newest_items(tail.newest_first()), count)][::-1]
