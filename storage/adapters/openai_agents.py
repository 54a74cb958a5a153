"""A session of the OpenAI Agents SDK, kept in a store. The SDK is needed only for its types."""

from typing import TYPE_CHECKING, Any

from turnlog.adapters.history import UNWRITTEN, History, Mark, blocking, mark_of, objects, patient, require_objects
from turnlog.aio import AsyncStore
from turnlog.aio.queue import SerialQueue
from turnlog.format.errors import ConfigError, WriteConflictError, error_context
from turnlog.format.event import Event
from turnlog.store import Store

if TYPE_CHECKING:
    from agents import SessionSettings, TResponseInputItem

ITEMS, POP, CLEAR = "openai-agents/items", "openai-agents/pop", "openai-agents/clear"


class _Items(History):
    OWNER = "OpenAI Agents SDK"
    TYPES = frozenset({ITEMS, POP, CLEAR})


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

        def read() -> list[Any]:
            history = self._history()
            with history.mutex:
                items, self._seen = self._read(history), history.mark
            return items if limit is None else items[max(len(items) - limit, 0) :]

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

    def _write(self, kind: str, data: dict[str, Any]) -> None:
        history = self._history()

        def compose() -> dict[str, Any] | None:
            history.catch_up(self._store)
            self._require_seen(history)
            return None if kind == CLEAR and history.mark == UNWRITTEN else {"type": kind, "data": data}

        self._note(history.append(self._store, compose))

    def _pop(self) -> "TResponseInputItem | None":
        history = self._history()
        last: list[Any] = []

        def compose() -> dict[str, Any] | None:
            last[:] = self._read(history)[-1:]
            self._require_seen(history)
            return {"type": POP, "data": {}} if last else None

        self._note(history.append(self._store, compose))
        return last[0] if last else None

    def _read(self, history: _Items) -> list[Any]:
        items: list[Any] = []
        with error_context(self.session_id, self._store.location):
            for event in history.read(self._store):
                if event.type == ITEMS:
                    items += objects(event, "items")
                else:
                    del items[-1 if event.type == POP else 0 :]
        return items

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
