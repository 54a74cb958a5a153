"""A session of the OpenAI Agents SDK, kept in a store. Importing this module does not import the SDK."""

import os
import sys
import weakref
from collections.abc import Callable, Mapping
from itertools import dropwhile, islice
from typing import TYPE_CHECKING, Any

import msgspec

from turnlog import Store
from turnlog.adapters.item_log import UNWRITTEN, Batch, ItemLog, LogEnd, require_objects
from turnlog.aio import AsyncStore
from turnlog.conversation import OpenAIItems, Usage, usage_if_any

if TYPE_CHECKING:
    from agents import RunContextWrapper, SessionSettings, TResponseInputItem
    from agents.memory.session import _CompactionSnapshot

_MAPPING = OpenAIItems()
_HINT = "Read them again with get_items"
# For each run, how many of its requests have their usage stored. A resumed run begins with those before its pause.
_counted_requests: "weakref.WeakKeyDictionary[RunContextWrapper[Any], int]" = weakref.WeakKeyDictionary()


class TurnlogSession:
    """Implements `agents.Session`. It is cheap to make, holds no lock between calls and needs no closing.

    The session is created at its first write, with `labels` and `cwd`. Items are always added, after whatever is there.
    Taking items back raises `WriteConflictError` if another writer has come in since this object's last `get_items`.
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
        self._log = ItemLog(store, _MAPPING, session_id, labels=labels, cwd=cwd)
        if isinstance(session_settings, dict):
            from agents import SessionSettings

            session_settings = SessionSettings(**session_settings)
        self.session_id = session_id
        self.session_settings = session_settings

    async def get_items(
        self, limit: int | None = None, *, wrapper: "RunContextWrapper[Any] | None" = None
    ) -> "list[TResponseInputItem]":
        """The items in order, or the latest `limit` of them."""
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        self._report_limit(limit)
        if wrapper:
            _counted_requests.setdefault(wrapper, len(wrapper.usage.request_usage_entries))

        def look(end: LogEnd) -> list[Any]:
            items = _latest(end, limit)
            self._log.seen = end.mark
            return items

        return await self._log.aread(look)

    async def add_items(
        self, items: "list[TResponseInputItem]", *, wrapper: "RunContextWrapper[Any] | None" = None
    ) -> None:
        """Add items at the end, as one event, so all or none. A runner passes `wrapper`, which has the token counts."""
        if items := require_objects(items, "items"):
            usage = _new_usage(wrapper) if wrapper else []
            payload = {"items": items, "usage": usage} if usage else {"items": items}
            await self._log.awrite(lambda end: [(_MAPPING.ITEMS, payload)])

    async def pop_item(self, *, wrapper: "RunContextWrapper[Any] | None" = None) -> "TResponseInputItem | None":
        """Take back the latest item and return it, or None if there is none."""
        latest: list[TResponseInputItem] = []

        def pop(end: LogEnd) -> Batch:
            self._log.require_seen(end, _HINT)
            latest[:] = _latest(end, 1)
            return [(_MAPPING.POP, {})] if latest else []

        return latest[0] if await self._log.awrite(pop) else None

    async def clear_session(self, *, wrapper: "RunContextWrapper[Any] | None" = None) -> None:
        """Take back all items. They stay in the log, which only grows. `Store.delete` destroys them."""

        def clear(end: LogEnd) -> Batch:
            self._log.require_seen(end, _HINT)
            return [] if end.mark == UNWRITTEN else [(_MAPPING.CLEAR, {})]

        await self._log.awrite(clear)

    def __repr__(self) -> str:
        return f"TurnlogSession({self._log.store!r}, {self.session_id!r})"

    # The SDK looks for the next three on a session. Its own sessions have them, though they are not in its protocol.

    _windowed_get_items = get_items

    async def _atomic_replace_items(self, items: "list[TResponseInputItem]") -> bool:
        """Replace all items in one event, for manual compaction. Clearing and then adding could stop halfway."""
        if self._is_customised():
            return False
        payload = {"items": require_objects(items, "items")}

        def replace(end: LogEnd) -> Batch:
            self._log.require_seen(end, _HINT)
            return [(_MAPPING.REPLACE, payload)]

        await self._log.awrite(replace)
        return True

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[Any], bool] | None = None, **unknown: object
    ) -> "_CompactionSnapshot | None":
        """The last items and a way to replace some, for automatic compaction. That gives way to another writer.

        `prune_prefix` tells the items that have expired, which go too if they begin the history.
        """
        from agents.memory.session import _CompactionSnapshot

        if self._is_customised() or unknown:  # A later SDK may ask for more than this can do.
            return None
        items, mark = await self._log.aread(lambda end: (_latest(end, limit + 1), end.mark))
        is_complete = len(items) <= limit
        window = items if is_complete else items[1:]

        async def replace_suffix(start: int, output: "list[TResponseInputItem]") -> bool:
            output, count = require_objects(output, "items"), len(window[start:])

            def replace(end: LogEnd) -> Batch:
                if end.mark != mark:
                    return []
                earlier = _latest(end, None)[: -count or None] if prune_prefix else []
                if prune_prefix and earlier and prune_prefix(earlier[0]):
                    return [(_MAPPING.REPLACE, {"items": [*dropwhile(prune_prefix, earlier), *output]})]
                return [(_MAPPING.REPLACE, {"items": output, "count": count})]

            return bool(await self._log.awrite(replace))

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


def _new_usage(wrapper: "RunContextWrapper[Any]") -> list[Usage]:
    """The token counts of the run's requests since the last call."""
    requests = wrapper.usage.request_usage_entries
    counted, _counted_requests[wrapper] = _counted_requests.get(wrapper, len(requests)), len(requests)
    as_dicts = msgspec.to_builtins(requests[counted:], enc_hook=lambda details: details.model_dump())
    return [usage for usage in map(usage_if_any, as_dicts) if usage]


def _latest(end: LogEnd, limit: int | None) -> list[Any]:
    """The latest `limit` items, or all, in order."""
    count = None if limit is None else min(max(limit, 0), sys.maxsize)
    return [item.value for item in islice(_MAPPING.newest_items(end.newest_first()), count)][::-1]
