"""The connections that a process has to one PostgreSQL database: a bounded pool, and one more that holds the locks."""

import logging
import os
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from turnlog.backends.sql.database import Row
from turnlog.backends.sql.postgres_connection import PostgresConnection, connect
from turnlog.format.errors import BackendError, error_context

logger = logging.getLogger(__name__)

_KEPT_CONNECTIONS = 5
_MOST_CONNECTIONS = 10
_WAIT_SECONDS = 60

_pools: "weakref.WeakValueDictionary[str, Pool]" = weakref.WeakValueDictionary()


class LockConnection:
    """The one connection that holds every advisory lock of a process, so that they all end when the process does.

    The server lets a connection take the same lock twice, so claims within the process are kept apart here.
    """

    def __init__(self, connection: PostgresConnection, token: int) -> None:
        self._connection = connection
        self._mutex = threading.Lock()
        self._held: set[int] = set()
        self._to_release: deque[int] = deque()
        self._close_when_idle = False
        # It holds this lock all its life. A write on another connection tests it, to see that the locks still hold.
        self.token = token

    @property
    def is_closed(self) -> bool:
        """Whether its locks are known to be gone."""
        return self._connection.driver.closed

    def resume(self) -> bool:
        """Keep it open for a new claim. False if it has ended."""
        with self._exclusively():
            self._close_when_idle = False
            if not self._connection.is_alive():
                self._connection.close()
            return not self.is_closed

    def try_acquire(self, lock_id: int, query: str, parameters: Mapping[str, Any]) -> Row | None:
        """Run a query whose first column tries the lock `%(id)s`, and return its row. None if the lock is taken."""
        with self._exclusively():
            if lock_id in self._held:
                return None
            self._held.add(lock_id)
            try:
                row = self._connection.rows(query, id=lock_id, **parameters)[0]
            except BaseException:
                self._to_release.append(lock_id)  # The server may have granted it before the query failed.
                raise
            if not row[0]:
                self._held.discard(lock_id)
                return None
            return row

    def release(self, lock_ids: Iterable[int]) -> None:
        """Give up locks. Never raises."""
        with self._exclusively():
            self._to_release.extend(lock_ids)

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
        while self._to_release:
            lock_id = self._to_release[0]
            try:
                if not self.is_closed:
                    self._connection.execute("SELECT pg_advisory_unlock(%(id)s)", id=lock_id)
            except BackendError as error:
                logger.warning("closing the connection that holds the locks, since one cannot be released: %s", error)
                self._connection.close()
            self._held.discard(self._to_release.popleft())
        if self._close_when_idle and not self._held:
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
        self._idle: list[PostgresConnection] = []  # Popping and appending are atomic, so threads need no lock.

    @contextmanager
    def borrowed(self, location: str) -> Iterator[PostgresConnection]:
        """Lend a connection, waiting for one if all are in use."""
        loans = self._loans
        if not loans.acquire(timeout=_WAIT_SECONDS):
            finding = f"every connection to PostgreSQL has been busy for {_WAIT_SECONDS} seconds"
            raise BackendError(finding, location=location)
        try:
            idle = self._idle
            with error_context(None, location):  # Whichever session was asked for, it is not the cause.
                connection = _pop_alive(idle) or self._connect(None)
            try:
                yield connection
            finally:
                self._give_back(connection, idle)
        finally:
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
        if idle is self._idle and self._users and connection.is_idle() and len(idle) < _KEPT_CONNECTIONS:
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
