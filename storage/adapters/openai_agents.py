"""A session of the OpenAI Agents SDK, kept in a store. The SDK is needed only for its types."""

import sys
from typing import TYPE_CHECKING, Any

from turnlog.adapters.history import UNWRITTEN, History, Mark, blocking, mark_of, patient, require_objects
from turnlog.aio import AsyncStore
from turnlog.aio.queue import SerialQueue
from turnlog.conversation import Item, pack
from turnlog.conversation.mappings.openai_agents import CLEAR, ITEMS, POP, REPLACE, OpenAIItems
from turnlog.format.errors import ConfigError, WriteConflictError, error_context
from turnlog.format.event import Event
from turnlog.store import Store

if TYPE_CHECKING:
    from agents import SessionSettings, TResponseInputItem
    from agents.memory.session import _CompactionSnapshot


class _Items(History):
    MAPPING = OpenAIItems()


class TurnlogSession:
    """Implements `agents.Session`. It is cheap to make, holds no lock between calls and needs no closing.

    Once it has read or written, it writes only on top of what it has seen. If another writer has come in between, it
    raises `WriteConflictError` until `get_items` is called again.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        session_id: str,
        *,
        session_settings: "SessionSettings | dict[str, Any] | None" = None,
    ) -> None:
        if not isinstance(session_id, str) or not session_id:
            raise ConfigError(f"a session's id is text that is not empty, not {session_id!r}")
        if isinstance(session_settings, dict):
            from agents import SessionSettings

            session_settings = SessionSettings(**session_settings)
        self.session_id = session_id
        self.session_settings = session_settings
        self._store = blocking(store)
        self._lane = SerialQueue()
        self._seen: Mark | None = None

    async def get_items(self, limit: int | None = None) -> "list[TResponseInputItem]":
        """The items in order, or the latest `limit` of them."""
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        self._report_limit(limit)

        def read() -> list[Any]:
            history = self._history()
            with history.mutex:
                items, self._seen = self._read(history), history.mark
            return [item.value for item in _last(items, limit)]

        return await self._lane.run(read)

    async def add_items(self, items: "list[TResponseInputItem]") -> None:
        """They are stored as one event, so all or none."""
        if items := require_objects(items, "items"):
            await self._lane.run(patient(lambda: self._write(ITEMS, {"items": items})))

    async def pop_item(self) -> "TResponseInputItem | None":
        return await self._lane.run(patient(self._pop))

    async def clear_session(self) -> None:
        """The items stay in the log, which only grows. `Store.delete` destroys them."""
        await self._lane.run(patient(lambda: self._write(CLEAR, {})))

    # The SDK looks for the next three on a session. Its own sessions have them, though they are not in its protocol.

    _windowed_get_items = get_items

    async def _atomic_replace_items(self, items: "list[TResponseInputItem]") -> bool:
        """Replace all items in one event, for manual compaction. Clearing and then adding could stop halfway."""
        if self._is_customised():
            return False
        items = require_objects(items, "items")
        await self._lane.run(patient(lambda: self._write(REPLACE, {"items": items})))
        return True

    async def _get_compaction_snapshot(self, limit: int) -> "_CompactionSnapshot | None":
        """The last items and a way to replace some of them, for automatic compaction. It gives way to other writers."""
        from agents.memory.session import _CompactionSnapshot

        if self._is_customised():
            return None
        history = self._history()

        def read() -> tuple[list[Item], Mark]:
            with history.mutex:
                return self._read(history), history.mark

        items, mark = await self._lane.run(read)
        window = _last(items, limit)

        async def replace_suffix(start: int, output: "list[TResponseInputItem]") -> bool:
            data = {"items": require_objects(output, "items"), "count": len(window[start:])}

            def compose() -> dict[str, Any] | None:
                history.catch_up(self._store)
                return {"type": REPLACE, "data": pack(data)} if history.mark == mark else None

            def write() -> bool:
                written = history.append(self._store, compose)
                if self._seen == mark:
                    self._note(written)
                return written is not None

            return await self._lane.run(patient(write))

        return _CompactionSnapshot([item.value for item in window], len(items) <= limit, replace_suffix)

    def _report_limit(self, limit: int | None) -> None:
        """Tell a runner that the history is cut off, so that it drops a tool's output whose call is not in it."""
        sdk = sys.modules.get("agents.memory.session")  # If it is not imported, no runner is asking.
        take_window = getattr(getattr(sdk, "SessionABC", None), "_take_history_window", None)
        if take_window and (window := take_window(self)):
            window.limit = limit

    def _is_customised(self) -> bool:
        """A subclass that changes how items are stored, as by encrypting them, must not be bypassed."""
        return type(self).add_items is not TurnlogSession.add_items

    def _write(self, kind: str, data: dict[str, Any]) -> None:
        history = self._history()

        def compose() -> dict[str, Any] | None:
            history.catch_up(self._store)
            self._require_seen(history)
            return None if kind == CLEAR and history.mark == UNWRITTEN else {"type": kind, "data": pack(data)}

        self._note(history.append(self._store, compose))
        if kind == CLEAR:
            self._seen = None  # What follows a clear builds on nothing, so it may come after another writer's items.

    def _pop(self) -> "TResponseInputItem | None":
        history = self._history()
        last: list[Any] = []

        def compose() -> dict[str, Any] | None:
            last[:] = self._read(history)[-1:]
            self._require_seen(history)
            return {"type": POP, "data": {}} if last else None

        self._note(history.append(self._store, compose))
        return last[0].value if last else None

    def _read(self, history: _Items) -> list[Item]:
        with error_context(self.session_id, self._store.location):
            return history.MAPPING.items(history.read(self._store))

    def _history(self) -> _Items:
        return _Items.of(self._store, self.session_id)

    def _require_seen(self, history: _Items) -> None:
        if self._seen not in (None, history.mark):
            raise WriteConflictError(
                "another writer has changed its items since this one saw them, so nothing was written. "
                "Read them again with get_items, or run the agent again"
            )

    def _note(self, written: Event | None) -> None:
        if written:
            self._seen = mark_of(written)


def _last(items: list[Item], limit: int | None) -> list[Item]:
    return items if limit is None else items[max(len(items) - limit, 0) :]
