"""The connections that a process has to one PostgreSQL database: a bounded pool, and one more that holds the locks."""

import logging
import os
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
import sqlalchemy
from sqlalchemy import event, exc

from turnlog.backends.sql.database import Row
from turnlog.backends.sql.postgres_connection import DriverConnection, connect, translate
from turnlog.format.errors import BackendError

logger = logging.getLogger(__name__)

_KEPT_CONNECTIONS = 5
_MOST_CONNECTIONS = 10
_WAIT_SECONDS = 60

_pools: "weakref.WeakValueDictionary[str, Pool]" = weakref.WeakValueDictionary()
# Pools without users or connections. An engine asks the server about itself only once, so the next store saves that.
_unused_pools: "deque[Pool]" = deque(maxlen=8)


class LockConnection:
    """The one connection that holds every advisory lock of a process, so that they all end when the process does.

    The server lets a connection take the same lock twice, so claims within the process are kept apart here.
    It is not the engine's, which would close it when a statement is interrupted, and so drop every lock.
    """

    def __init__(self, connection: DriverConnection, token: int) -> None:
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
        return self._connection.closed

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
                row = self._run(query, {"id": lock_id, **parameters})[0]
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
                    self._run("SELECT pg_advisory_unlock(%(id)s)", {"id": lock_id})
            except BackendError as error:
                logger.warning("closing the connection that holds the locks, since one cannot be released: %s", error)
                self._connection.close()
            self._held.discard(self._to_release.popleft())
        if self._close_when_idle and not self._held:
            self._connection.close()

    def _run(self, query: str, parameters: Mapping[str, Any]) -> Sequence[Row]:
        return self._connection.run(query, parameters)[0]


class Pool:
    """The connections for one set of connection arguments, shared by every store in the process that has those."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._connector = _Connector(arguments)
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self.start_afresh()

    @classmethod
    def shared(cls, arguments: Mapping[str, Any], user: object) -> "Pool":
        """The pool for these arguments. It keeps its connections until every `user` has left it or been dropped."""
        environment = sorted(item for item in os.environ.items() if item[0].startswith("PG"))
        identity = repr((sorted(arguments.items()), environment))
        pool = _pools.get(identity) or _pools.setdefault(identity, cls(arguments))
        pool._users.add(user)
        with suppress(ValueError, IndexError):
            _unused_pools.remove(pool)
        return pool

    def start_afresh(self) -> None:
        """Forget every connection, as a forked child must."""
        self._mutex = threading.Lock()
        self._lock_connection: LockConnection | None = None
        connector = self._connector  # The engine must not refer to the pool, whose end closes the connections.
        self._engine = sqlalchemy.create_engine(
            "postgresql+psycopg://",
            creator=lambda: connector.connect(None),
            isolation_level="AUTOCOMMIT",  # Most calls are one statement, and so one round trip.
            pool_size=_KEPT_CONNECTIONS,
            max_overflow=_MOST_CONNECTIONS - _KEPT_CONNECTIONS,
            pool_timeout=_WAIT_SECONDS,
            pool_use_lifo=True,
            pool_reset_on_return=None,  # Every transaction has ended by then.
            use_native_hstore=False,
            hide_parameters=True,
        )
        event.listen(self._engine, "checkout", _refuse_dead_connection)

    def give_back(self, connection: sqlalchemy.Connection) -> None:
        """End the loan of a connection. It is closed if its store has been, as a writer may outlast its store."""
        connection.close()
        if not self._users:
            self._engine.dispose()

    def connect(self) -> sqlalchemy.Connection:
        """Borrow a connection, waiting for one if all are in use. The caller must `give_back` it."""
        try:
            return self._engine.connect()
        except exc.TimeoutError:
            raise BackendError(f"every connection to PostgreSQL has been busy for {_WAIT_SECONDS} seconds") from None
        except exc.DBAPIError as error:
            raise translate(error.orig or error, error.connection_invalidated) from error.orig
        except psycopg.Error as error:
            raise translate(error, is_lost=False) from error

    def lock_connection(self) -> LockConnection | None:
        """The connection that holds the locks, opened anew if it has ended. None behind a pooler."""
        with self._mutex:
            if self._lock_connection is not None and not self._lock_connection.resume():
                self._lock_connection = None
            if self._lock_connection is None and self._connector.was_direct:
                token = secrets.randbits(63)
                connection = self._connector.connect(token)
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
                self._engine.dispose()
                if self._lock_connection is not None:
                    self._lock_connection.close_when_idle()
                if self not in list(_unused_pools):
                    _unused_pools.append(self)


class _Connector:
    """Opens connections, and remembers whether the latest one led straight to a server."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self.was_direct = True

    def connect(self, lock: int | None) -> DriverConnection:
        connection = connect(self._arguments, lock)
        self.was_direct = connection.is_direct
        return connection


def _refuse_dead_connection(connection: DriverConnection, *_: object) -> None:
    """Make the engine replace a connection that the server closed while it was idle, as in a restart."""
    if not connection.is_alive():
        raise exc.DisconnectionError("the server has closed the connection")


def _forget_inherited() -> None:
    for pool in list(_pools.values()):
        pool.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited)
