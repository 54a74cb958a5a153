"""The end of an adapter's log, kept in memory between calls."""

import threading
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count, islice, takewhile
from typing import Any

from turnlog import (
    ConfigError,
    Cursor,
    Event,
    SessionExistsError,
    SessionNotFoundError,
    Store,
    TurnlogError,
    WriteConflictError,
)
from turnlog.adapters.lru import LruCache
from turnlog.adapters.retry import Raced
from turnlog.conversation import ItemMapping, is_conversation_event

RECENT_BYTES = 64 * 1024  # How much of each session's end stays in memory.
_FIRST_EVENTS = 16  # How many events are read when a session is first met.

# An event's seq and a hash of its line. It tells one end of a log from any other, even from one begun again.
Mark = tuple[int, int]
UNWRITTEN: Mark = (-1, 0)

_generations = count()
_cached: weakref.WeakKeyDictionary[object, LruCache["CachedEnd"]] = weakref.WeakKeyDictionary()


class LogEnd:
    """What an `ItemLog` hands to its callbacks: the adapter's events in one session, seen from the end.

    It may be used only during the callback.
    """

    mark: Mark  # Of the adapter's last event, or `UNWRITTEN`.
    recent: deque[Event]  # The adapter's events that are in memory, the latest first.
    # While this stays the same, the log has only grown. Whatever was derived under another number is void.
    generation: int
    _cursor: Cursor | None  # None also if there is no such session.
    _recent_bytes: int
    _recent_from: int  # The seq from which on `recent` has all of the adapter's events.

    def __init__(self, mapping: ItemMapping, session_id: str) -> None:
        self._mapping, self._id = mapping, session_id
        self._is_suspect = False  # Looking back has failed, so the log may be damaged and is to be checked in full.
        self._forget()

    @property
    def next_seq(self) -> int:
        """The number of events in the log."""
        return self._cursor.next_seq if self._cursor else 0

    def newest_first(self) -> Iterator[Event]:
        """The adapter's events, the latest first. The log is read only past those in memory, and only on demand."""
        yield from self.recent
        if self._cursor is None or self._recent_from == 0:
            return
        has_room = True
        with self._looking_back():
            for event in self._cursor.earlier():
                if event.seq >= self._recent_from:
                    continue
                is_ours = self._is_ours(event)
                has_room = has_room and (not is_ours or self._recent_bytes + len(event.line) <= RECENT_BYTES)
                if has_room:
                    self._recent_from = event.seq
                if has_room and is_ours:
                    self.recent.append(event)
                    self._recent_bytes += len(event.line)
                if is_ours:
                    yield event

    def at(self, seqs: Sequence[int]) -> list[Event]:
        """The adapter's events among these seqs, which ascend. Only the rows around them are read."""
        in_memory = bisect_left(seqs, self._recent_from)
        events: list[Event] = []
        if in_memory and self._cursor:
            with self._looking_back():
                events += filter(self._is_ours, self._cursor.at(seqs[:in_memory]))
        if wanted := set(seqs[in_memory:]):
            latest = list(takewhile(lambda event: event.seq >= seqs[in_memory], self.recent))
            events += (event for event in reversed(latest) if event.seq in wanted)
        return events

    def since(self, mark: Mark) -> list[Event]:
        """The adapter's events after the marked one, the latest first. In a log that was begun again, that is all."""
        return [] if mark == self.mark else list(takewhile(lambda event: mark_of(event) != mark, self.newest_first()))

    @contextmanager
    def _looking_back(self) -> Iterator[None]:
        try:
            yield
        except (WriteConflictError, SessionNotFoundError) as error:
            self._cursor, self._is_suspect = None, True
            raise Raced(error) from None
        except TurnlogError:
            self._cursor = None  # After an error, a cursor is of no further use.
            raise

    def _forget(self) -> None:
        self.mark, self.recent, self.generation = UNWRITTEN, deque(), next(_generations)
        self._cursor = None
        self._was_missing = False
        self._recent_bytes = 0
        self._recent_from = 0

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


class CachedEnd(LogEnd):
    """A `LogEnd` with the calls that move it, which are for the holder of `mutex`. It keeps no store alive."""

    def __init__(self, mapping: ItemMapping, session_id: str) -> None:
        super().__init__(mapping, session_id)
        self.mutex = threading.Lock()

    @staticmethod
    def of(store: Store, mapping: ItemMapping, session_id: str) -> "CachedEnd":
        """The one that all adapters on this store and scope share, so that an adapter made for one request is cheap."""
        ends = _cached.get(store.identity) or _cached.setdefault(store.identity, LruCache())
        key = frozenset(store.scope.items()), mapping.name, session_id
        return ends.get(key, lambda: CachedEnd(mapping, session_id))

    @property
    def exists(self) -> bool:
        """Whether the session was there when it was last looked for."""
        return self._cursor is not None

    @property
    def is_known(self) -> bool:
        """Whether there is an end to try an append at, though the log may have changed since."""
        return self.exists or self._was_missing

    def catch_up(self, store: Store) -> None:
        """Move to the log's present end. Nothing is kept of a log that has been rewritten or deleted."""
        if self._cursor is not None:
            # These mean that the log has been replaced, or that it or the whole store has been deleted.
            with suppress(WriteConflictError, SessionNotFoundError, ConfigError):
                self._read_on(self._cursor)
                return
        self._forget()
        try:
            if self._is_suspect:
                self._read_on(store.cursor(self._id, 0))
                self._is_suspect = False
            else:
                self._start_at(store.cursor(self._id))
        except (SessionNotFoundError, ConfigError) as error:
            # A store that is still to be made has no session. If another writer has just made it, look again.
            if isinstance(error, ConfigError) and store.exists():
                with suppress(SessionNotFoundError):
                    store.stat(self._id)
                    raise Raced(error) from None
            self._forget()
            self._was_missing = True
        except WriteConflictError as error:
            raise Raced(error) from None

    def append(self, store: Store, drafts: Sequence[Mapping[str, Any]]) -> list[Event]:
        """Add a batch if the log still ends here. An empty one makes sure that the last event is durable."""
        assert self._cursor is not None
        try:
            events = store.append(self._id, drafts, at=self._cursor)
        except (SessionNotFoundError, WriteConflictError, ConfigError) as error:
            raise Raced(error) from None
        self._add(events)
        return events

    def _start_at(self, cursor: Cursor) -> None:
        self._cursor, self._recent_from = cursor, cursor.next_seq
        try:
            latest = list(islice(self.newest_first(), _FIRST_EVENTS))
        except BaseException:
            self._cursor = None
            raise
        self.mark = mark_of(latest[0]) if latest else UNWRITTEN

    def _read_on(self, cursor: Cursor) -> None:
        self._cursor = None  # So that whatever goes wrong from here, the next call starts afresh.
        self._add(cursor.read())
        self._cursor = cursor

    def _add(self, events: Iterable[Event]) -> None:
        for event in filter(self._is_ours, events):
            self.mark = mark_of(event)
            self.recent.appendleft(event)
            self._recent_bytes += len(event.line)
            while self._recent_bytes > RECENT_BYTES:
                oldest = self.recent.pop()
                self._recent_bytes -= len(oldest.line)
                self._recent_from = oldest.seq + 1


def mark_of(event: Event) -> Mark:
    return event.seq, hash(event.line)
