"""The connections that a process has to one PostgreSQL database: a bounded pool, and one more that holds the locks."""

import json
import logging
import os
import secrets
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from turnlog.backends.sql.combiner import Combiner
from turnlog.backends.sql.database import Row
from turnlog.backends.sql.postgres_connection import PostgresConnection, connect
from turnlog.format.errors import BackendError, error_context

logger = logging.getLogger(__name__)

_MOST_CONNECTIONS = 10
_MOST_FOR_WRITING = 8  # So that a read never waits behind writers.
_WAIT_SECONDS = 60

# Takes or gives up each lock in a JSON array, and selects further columns, which may refer to `asked.key`.
_CHANGE_LOCKS = """
    SELECT CASE WHEN is_wanted THEN pg_try_advisory_lock(id) ELSE pg_advisory_unlock(id) END {columns}
    FROM json_to_recordset(%(asked)s::json) AS asked (id bigint, is_wanted boolean, key text)
"""
# The arguments of `LockConnection.try_acquire`, and a list that gets the row if the lock is granted.
_LockRequest = tuple[int, str, str | None, list[Row]]

_pools: "weakref.WeakValueDictionary[str, Pool]" = weakref.WeakValueDictionary()


class LockConnection:
    """The one connection that holds every advisory lock of a process, so that they all end when the process does.

    The server lets a connection take the same lock twice, so claims within the process are kept apart here. Threads
    that wait for the connection share its next round trip.
    """

    def __init__(self, connection: PostgresConnection, token: int) -> None:
        self._connection = connection
        self._mutex = threading.Lock()
        self._held: set[int] = set()
        self._to_release: deque[int] = deque()
        self._close_when_idle = False
        self._requests: Combiner[_LockRequest | list[int], None] = Combiner()
        # It holds this lock all its life. A write on another connection tests it, to see that the locks still hold.
        self.token = token

    @property
    def is_closed(self) -> bool:
        """Whether its locks are known to be gone."""
        return self._connection.driver.closed

    def resume(self) -> bool:
        """Keep it open for a new claim. False if it has ended."""
        if self._mutex.locked() and not self._close_when_idle:
            return not self.is_closed  # The statement under way will find out.
        with self._exclusively():
            self._close_when_idle = False
            if not self._connection.is_alive():
                self._connection.close()
            return not self.is_closed

    def try_acquire(self, lock_id: int, columns: str = "", key: str | None = None) -> Row | None:
        """Take a lock, and return these columns of `_CHANGE_LOCKS`, each after a comma. None if the lock is taken."""
        granted: list[Row] = []
        try:
            self._requests.run((lock_id, columns, key, granted), self._send)
        except BaseException:
            if granted:  # This thread was interrupted while another took the lock for it.
                self.release_soon([lock_id])
            raise
        return granted[0] if granted else None

    def release(self, lock_ids: Iterable[int]) -> None:
        """Give up locks. Never raises."""
        pending = list(lock_ids)
        try:
            with suppress(BackendError):  # Another thread's request has failed, and the locks were released after it.
                self._requests.run(pending, self._send)
        finally:
            self.release_soon(pending)  # Any that an interruption has left.

    def release_soon(self, lock_ids: Iterable[int]) -> None:
        """As `release`, for the garbage collector, which may have interrupted this very thread and so cannot wait."""
        self._to_release.extend(lock_ids)
        self._release_pending_if_free()

    def close_when_idle(self) -> None:
        """Close it as soon as it holds no claim's lock."""
        with self._exclusively():
            self._close_when_idle = True

    def close(self) -> None:
        """Close it now, which frees every lock."""
        with self._exclusively():
            self._connection.close()

    def _send(self, requests: list[_LockRequest | list[int]]) -> list[None]:
        """Try some locks and give up others, which are in lists, in one round trip."""
        by_columns = defaultdict(list)
        with self._exclusively():
            for request in requests:
                if isinstance(request, list):
                    self._to_release.extend(request)
                    request.clear()
                else:
                    by_columns[request[1]].append(request)
            for columns, wanted in by_columns.items():
                self._change_locks(columns, wanted)
        return [None] * len(requests)

    def _change_locks(self, columns: str, requests: list[_LockRequest]) -> None:
        released = list(self._to_release.copy())
        self._held.difference_update(released)
        wanted = {request[0]: request for request in requests if request[0] not in self._held}
        asked: list[dict[str, Any]] = [{"id": each, "is_wanted": True, "key": wanted[each][2]} for each in wanted]
        asked += [{"id": each, "is_wanted": False} for each in released]
        try:
            rows = self._connection.rows(
                _CHANGE_LOCKS.format(columns=columns), asked=json.dumps(asked, ensure_ascii=False)
            )
        except BaseException:
            self._to_release.extend(wanted)  # The server may have granted them before the query failed.
            raise
        for _ in released:
            self._to_release.popleft()
        for (lock_id, *_, granted), row in zip(wanted.values(), rows, strict=False):
            if row[0]:
                self._held.add(lock_id)
                granted.append(row[1:])

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        try:
            with self._mutex:
                try:
                    yield
                finally:
                    self._release_pending()
        finally:
            self._release_pending_if_free()

    def _release_pending_if_free(self) -> None:
        # If the mutex is taken, its holder comes here after it lets go.
        while self._to_release and self._mutex.acquire(blocking=False):
            try:
                self._release_pending()
            finally:
                self._mutex.release()

    def _release_pending(self) -> None:
        try:
            if self._to_release and not self.is_closed:
                self._change_locks("", [])
        except BackendError as error:
            logger.warning("closing the connection that holds the locks, since one cannot be released: %s", error)
            self._connection.close()
        if self.is_closed:
            self._to_release.clear()
        elif self._close_when_idle and not self._held:
            self._connection.close()


class Pool:
    """The connections for one set of connection arguments, shared by every store in the process that has those."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self._was_direct = True  # Whether the latest connection led straight to a server.
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self.start_afresh()

    @classmethod
    def shared(cls, arguments: Mapping[str, Any], user: object) -> "Pool":
        """The pool for these arguments. It keeps its connections until every `user` has left it or been dropped."""
        environment = sorted(item for item in os.environ.items() if item[0].startswith("PG"))
        identity = repr((sorted(arguments.items()), environment))
        pool = _pools.get(identity) or _pools.setdefault(identity, cls(arguments))
        pool._users.add(user)
        return pool

    def start_afresh(self) -> None:
        """Forget every connection, as a forked child must."""
        self._mutex = threading.Lock()
        self._lock_connection: LockConnection | None = None
        self._loans = threading.Semaphore(_MOST_CONNECTIONS)
        self._writing_loans = threading.Semaphore(_MOST_FOR_WRITING)
        self._idle: list[PostgresConnection] = []  # Popping and appending are atomic, so threads need no lock.

    @contextmanager
    def borrowed(self, location: str, *, write: bool) -> Iterator[PostgresConnection]:
        """Lend a connection, waiting for one if all are in use."""
        taken = []
        try:
            for loans in (self._writing_loans, self._loans) if write else (self._loans,):
                if not loans.acquire(timeout=_WAIT_SECONDS):
                    finding = f"every connection to PostgreSQL has been busy for {_WAIT_SECONDS} seconds"
                    raise BackendError(finding, location=location)
                taken.append(loans)
            idle = self._idle
            with error_context(None, location):  # Whichever session was asked for, it is not the cause.
                connection = _pop_alive(idle) or self._connect(None)
            try:
                yield connection
            finally:
                self._give_back(connection, idle)
        finally:
            for loans in taken:
                loans.release()

    def lock_connection(self) -> LockConnection | None:
        """The connection that holds the locks, opened anew if it has ended. None behind a pooler."""
        with self._mutex:
            if self._lock_connection is not None and not self._lock_connection.resume():
                self._lock_connection = None
            if self._lock_connection is None and self._was_direct:
                token = secrets.randbits(63)
                connection = self._connect(token)
                if connection.is_direct:
                    self._lock_connection = LockConnection(connection, token)
                else:
                    connection.close()
            return self._lock_connection

    def leave(self, user: object) -> None:
        """Close the connections if no other store uses them. Claims that are still open keep their locks."""
        with self._mutex:
            self._users.discard(user)
            if not self._users:
                self._close_idle()
                if self._lock_connection is not None:
                    self._lock_connection.close_when_idle()

    def _connect(self, lock: int | None) -> PostgresConnection:
        connection = connect(self._arguments, lock)
        self._was_direct = connection.is_direct
        return connection

    def _give_back(self, connection: PostgresConnection, idle: list[PostgresConnection]) -> None:
        if connection.is_demoted():
            # libpq chooses among the URL's hosts only when it connects, so every connection must be made anew.
            with self._mutex:
                if idle is self._idle:
                    self._close_idle()
                    if self._lock_connection is not None:
                        self._lock_connection.close()
        # A writer may outlast its store, and the pool then has no users.
        if idle is self._idle and self._users and connection.is_idle():
            idle.append(connection)
        else:
            connection.close()

    def _close_idle(self) -> None:
        """Close the idle connections. Those on loan are closed when they come back, since their list is gone."""
        idle, self._idle = self._idle, []
        while connection := _pop_alive(idle):
            connection.close()


def _pop_alive(idle: list[PostgresConnection]) -> PostgresConnection | None:
    """Take the connection that was used last, and close any that the server has ended, as in a restart."""
    with suppress(IndexError):
        while not (connection := idle.pop()).is_alive():
            connection.close()
        return connection
    return None


def _forget_inherited() -> None:
    for pool in list(_pools.values()):
        pool.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited)
