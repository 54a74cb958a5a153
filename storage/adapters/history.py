"""Following and extending an adapter's log without holding a lock, at a cost that does not grow with the log."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, ClassVar, Self, TypeVar

from turnlog.adapters.lru import LruCache
from turnlog.aio import AsyncStore
from turnlog.aio.queue import RetryLater
from turnlog.conversation import ItemMapping
from turnlog.conversation.mappings import mapping_for
from turnlog.conversation.rules import TURN_TYPES
from turnlog.core.cursor import Cursor
from turnlog.format.current import draft_line
from turnlog.format.errors import (
    ConfigError,
    InvalidEventError,
    SessionExistsError,
    SessionLockedError,
    SessionNotFoundError,
    WriteConflictError,
    error_context,
)
from turnlog.format.event import Event
from turnlog.format.jsontext import quote
from turnlog.format.shapes import Violation
from turnlog.store import Store

# Another adapter holds the lock for one append. Whoever holds it for this long has the session open for good.
PATIENCE_SECONDS = 10.0

# Of an event. It tells one state of a log from every other, even after the session has been deleted and begun again.
Mark = tuple[int, int]
UNWRITTEN: Mark = (-1, 0)

_T = TypeVar("_T")

_SHARED: weakref.WeakKeyDictionary[Store, dict[type, LruCache[Any]]] = weakref.WeakKeyDictionary()


class _Raced(Exception):
    """Another writer came first, and nothing was written. Its cause says how."""


def blocking(store: Store | AsyncStore) -> Store:
    if not isinstance(store, Store | AsyncStore):
        raise ConfigError(
            f"an adapter needs the store from turnlog.open() or await turnlog.aio.open(), not a {type(store).__name__}"
        )
    return store.sync if isinstance(store, AsyncStore) else store


def patient(call: Callable[[], _T]) -> Callable[[], _T]:
    """For a `SerialQueue`: the call is made again while other writers are in the way."""
    deadline = 0.0

    def attempt() -> _T:
        nonlocal deadline
        deadline = deadline or time.monotonic() + PATIENCE_SECONDS
        try:
            return call()
        except (_Raced, SessionLockedError) as error:
            if time.monotonic() > deadline:
                raise (error.args[0] if isinstance(error, _Raced) else error) from None
        raise RetryLater

    return attempt


def mark_of(event: Event) -> Mark:
    return event.seq, hash(event.line)


def require_objects(values: Any, name: str) -> list[Any]:
    if not isinstance(values, list | tuple) or not all(isinstance(each, dict) for each in values):
        raise InvalidEventError(f"{name} are a list of dicts, not {quote(values)}. Nothing was written")
    return list(values)


class History:
    """What this process knows of one session's log: where it ends, and whatever a subclass keeps of its events."""

    MAPPING: ClassVar[ItemMapping]

    def __init__(self, session_id: str) -> None:
        self.id = session_id
        self.mutex = threading.RLock()
        self.forget()

    @classmethod
    def of(cls, store: Store, session_id: str) -> Self:
        """The one that all adapters on this store share, so that a new adapter need not read the log again."""
        shared = _SHARED.setdefault(store, {})
        history: Self = (shared.get(cls) or shared.setdefault(cls, LruCache(cls)))[session_id]
        return history

    def forget(self) -> None:
        self._cursor: Cursor | None = None
        self._length: int | None = None  # In events. None if there is no such session.
        self.mark = UNWRITTEN  # Of the last event of the adapter.

    def take(self, event: Event) -> None:
        """Keep what is needed of the next event of the adapter."""

    def read(self, store: Store) -> list[Event]:
        """All the events of the adapter. A session or a store that does not exist has none."""
        with self.mutex:
            self.forget()
            events: list[Event] = []
            if store.exists():
                with suppress(SessionNotFoundError):
                    events = self._follow(store.cursor(self.id, 0))
            return events

    def catch_up(self, store: Store) -> None:
        """Take in what has been appended since, by us too. Reads the whole log only if it is new here or replaced."""
        with self.mutex:
            if self._cursor is not None:
                with suppress(WriteConflictError, SessionNotFoundError, ConfigError):
                    self._follow(self._cursor)
                    return
            self.read(store)

    def append(self, store: Store, compose: Callable[[], dict[str, Any] | None], **header: Any) -> Event | None:
        """Add the event that `compose` makes, after it has caught up, unless it makes none. Only within a `patient`
        call, since another writer may come in between. `header` is for `Store.create`, should the session be new."""
        with self.mutex, error_context(self.id, store.location):
            draft = compose()
            try:
                if draft is None:
                    # What made it needless may be a batch that its writer is still syncing, and may take back.
                    if self._length:
                        store.append(self.id, [], at=self._length)
                    return None
                if self._length is None:
                    _require_storable(draft)  # A refused call must not leave an empty session behind.
                    store.create(self.id, **header).close()
                return store.append(self.id, [draft], at=self._length or 0)[0]
            except (SessionExistsError, SessionNotFoundError, WriteConflictError) as error:
                raise _Raced(error) from None

    def _follow(self, cursor: Cursor) -> list[Event]:
        self._cursor = None  # So that whatever goes wrong from here, the next call starts afresh.
        self._length = self._length or 0
        events = list(self._own(cursor.read()))
        self._cursor = cursor
        return events

    def _own(self, events: Iterable[Event]) -> Iterable[Event]:
        for event in events:
            self._length = event.seq + 1
            if event.type in self.MAPPING.event_types:
                self.mark = mark_of(event)
                self.take(event)
                yield event
            elif event.type in TURN_TYPES or mapping_for(event.type):
                raise SessionExistsError(
                    f"it holds some other conversation than one of the {self.MAPPING.name}: "
                    f"the event at seq {event.seq} is a {quote(event.type)}. Choose another id"
                )


def _require_storable(draft: dict[str, Any]) -> None:
    try:
        draft_line(draft, 0, 0)
    except Violation as violation:
        raise InvalidEventError(f"the event for seq 0 is not valid, so nothing was written: {violation}") from None
