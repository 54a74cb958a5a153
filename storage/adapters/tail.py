"""What both adapters share: reading a log from its end, and adding to it without holding a lock between calls."""

import reprlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from turnlog import (
    ConfigError,
    Cursor,
    Event,
    InvalidEventError,
    SessionExistsError,
    SessionLockedError,
    SessionNotFoundError,
    Store,
    TurnlogError,
    WriteConflictError,
)
from turnlog.adapters.lru import LruCache
from turnlog.aio import AsyncStore, RetryLater
from turnlog.conversation import ItemMapping, is_conversation_event

# Another adapter holds the lock for one append. Whoever holds it for this long has the session open for good.
PATIENCE_SECONDS = 10.0
RECENT_BYTES = 64 * 1024  # How much of each session's end stays in memory.
_FIRST_EVENTS = 16  # How many events are read when a session is first met.

# An event's seq and a hash of its line. It tells one state of a log from any other, even from one begun again.
Mark = tuple[int, int]
UNWRITTEN: Mark = (-1, 0)

_T = TypeVar("_T")

_TAILS: weakref.WeakKeyDictionary[Store, dict[str, LruCache["Tail"]]] = weakref.WeakKeyDictionary()


class _Raced(Exception):
    """Another writer came in between, and nothing was written. The call can be made again."""

    def __init__(self, error: TurnlogError) -> None:
        self.error = error


class Tail:
    """The end of one session's log, as this process knows it: a cursor there, and the adapter's latest events."""

    def __init__(self, mapping: ItemMapping, session_id: str) -> None:
        self.id = session_id
        self._mapping = mapping
        self._mutex = threading.Lock()
        self._is_suspect = False  # Looking back has failed, so the log may be damaged and is to be checked in full.
        self._forget()

    def _forget(self) -> None:
        self._cursor: Cursor | None = None  # None also if there is no such session.
        self.mark = UNWRITTEN  # Of the adapter's last event.
        self.recent: deque[Event] = deque()  # The adapter's events from `_known_from` on, the latest first.
        self._recent_bytes = 0
        self._known_from = 0

    @staticmethod
    def of(store: Store, mapping: ItemMapping, session_id: str) -> "Tail":
        """The one that all adapters on this store share, so that an adapter made for one request is cheap."""
        caches = _TAILS.setdefault(store, {})
        if mapping.name not in caches:
            caches.setdefault(mapping.name, LruCache(partial(Tail, mapping)))
        return caches[mapping.name][session_id]

    def at_end(self, store: Store, work: Callable[[], _T]) -> _T:
        """Catch up with the log, and run `work`. The other members may be used only in there."""
        with self._mutex:
            try:
                self._catch_up(store)
                return work()
            except TurnlogError as error:
                if error.session_id is None and error.location is None:
                    error.session_id, error.location = self.id, store.location
                raise

    def newest_first(self) -> Iterator[Event]:
        """The adapter's events, the latest first. The log is read only past those in memory, and only on demand."""
        yield from self.recent
        if self._cursor is None or self._known_from == 0:
            return
        has_room = True
        try:
            for event in self._cursor.earlier():
                if event.seq >= self._known_from:
                    continue
                is_ours = self._is_ours(event)
                has_room = has_room and (not is_ours or self._recent_bytes + len(event.line) <= RECENT_BYTES)
                if has_room:
                    self._known_from = event.seq
                if has_room and is_ours:
                    self.recent.append(event)
                    self._recent_bytes += len(event.line)
                if is_ours:
                    yield event
        except (WriteConflictError, SessionNotFoundError) as error:
            self._cursor, self._is_suspect = None, True
            raise _Raced(error) from None
        except TurnlogError:
            self._cursor = None  # After an error, a cursor is of no further use.
            raise

    @property
    def next_seq(self) -> int:
        """The number of events in the log."""
        return self._cursor.next_seq if self._cursor else 0

    def append(self, store: Store, event_type: str, data: Mapping[str, Any], **creation: Any) -> Mark:
        """Add one event and return its mark. `creation` is for `Store.create`, should the session be new."""
        try:
            if self._cursor is None:
                store.create(self.id, **creation).close()
            elif self.next_seq == 0 and creation.get("labels"):
                store.label(self.id, creation["labels"])  # Its creator may have died before it could store them.
            return mark_of(store.append(self.id, [{"type": event_type, "data": data}], at=self.next_seq)[0])
        except (SessionExistsError, SessionNotFoundError, WriteConflictError) as error:
            raise _Raced(error) from None

    def confirm(self, store: Store) -> None:
        """Make sure that the last event is durable. Its writer may still be syncing it, and may take it back."""
        try:
            if self.next_seq:
                store.append(self.id, [], at=self.next_seq)
        except (SessionNotFoundError, WriteConflictError) as error:
            raise _Raced(error) from None

    def _catch_up(self, store: Store) -> None:
        if self._cursor is not None:
            # These mean that the log has been replaced, or that it or the whole store has been deleted.
            with suppress(WriteConflictError, SessionNotFoundError, ConfigError):
                self._read_on(self._cursor)
                return
        self._forget()
        if not store.exists():
            return
        try:
            if self._is_suspect:
                self._read_on(store.cursor(self.id, 0))
                self._is_suspect = False
            else:
                self._start_at(store.cursor(self.id))
        except SessionNotFoundError:
            self._forget()
        except WriteConflictError as error:
            raise _Raced(error) from None

    def _start_at(self, cursor: Cursor) -> None:
        self._cursor, self._known_from = cursor, cursor.next_seq
        try:
            latest = list(islice(self.newest_first(), _FIRST_EVENTS))
        except BaseException:
            self._cursor = None
            raise
        self.mark = mark_of(latest[0]) if latest else UNWRITTEN

    def _read_on(self, cursor: Cursor) -> None:
        self._cursor = None  # So that whatever goes wrong from here, the next call starts afresh.
        for event in filter(self._is_ours, cursor.read()):
            self.mark = mark_of(event)
            self.recent.appendleft(event)
            self._recent_bytes += len(event.line)
            while self._recent_bytes > RECENT_BYTES:
                oldest = self.recent.pop()
                self._recent_bytes -= len(oldest.line)
                self._known_from = oldest.seq + 1
        self._cursor = cursor

    def _is_ours(self, event: Event) -> bool:
        """False for what any session may have, such as a title."""
        if event.type in self._mapping.event_types:
            return True
        if is_conversation_event(event.type):
            raise SessionExistsError(
                f"it holds some other conversation than one of the {self._mapping.name}: "
                f"the event at seq {event.seq} is a {event.type!r}",
                hint="Choose another id",
            )
        return False


def mark_of(event: Event) -> Mark:
    return event.seq, hash(event.line)


def retrying(call: Callable[[], _T]) -> Callable[[], _T]:
    """Wrap a call for a `SerialQueue`, so that it is made again while other writers are in the way."""
    deadline = 0.0

    def attempt() -> _T:
        nonlocal deadline
        deadline = deadline or time.monotonic() + PATIENCE_SECONDS
        try:
            return call()
        except (_Raced, SessionLockedError) as error:
            if time.monotonic() > deadline:
                raise (error.error if isinstance(error, _Raced) else error) from None
        raise RetryLater

    return attempt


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
