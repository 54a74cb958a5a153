"""PostgreSQL. A claim holds advisory locks on the process's lock connection, and writes through the pool.

Behind a pooler a lock would stay with whichever server session took it, so claims take none there.
"""

import functools
import os
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import BigInteger, Boolean, ColumnElement, Update, bindparam, func, insert, literal_column, select
from sqlalchemy.dialects import postgresql

from turnlog.backends.contract import Backend, Batch, Monitor
from turnlog.backends.registry import without_password
from turnlog.backends.sql import schema, statements
from turnlog.backends.sql.backend import SqlBackend
from turnlog.backends.sql.database import (
    Connection,
    Database,
    Locks,
    MissingStoreError,
    Row,
    Statement,
    refuse_options,
    unknown_outcome,
)
from turnlog.format.errors import BackendError, ConfigError, SessionLockedError, error_context

try:
    import psycopg
    from psycopg import sql
except ImportError as error:
    raise ConfigError("PostgreSQL needs its driver: pip install 'turnlog[postgres]'") from error

from turnlog.backends.sql.postgres_batch import new_sessions
from turnlog.backends.sql.postgres_connection import SET_SYNC, ConnectionLostError, PostgresConnection
from turnlog.backends.sql.postgres_monitor import PostgresMonitor
from turnlog.backends.sql.postgres_pool import LockConnection, Pool
from turnlog.backends.sql.postgres_schema import StoreTables, find_store, lock_id, migrate
from turnlog.backends.sql.postgres_url import connection_arguments

# Taking a lock in shared mode, until the end of the statement, fails exactly if a lock connection has it.
# Without a lock to test, the result is NULL.
_is_free = func.pg_try_advisory_xact_lock_shared(bindparam("lock", None, BigInteger), type_=Boolean)
_IS_FREE = select(_is_free)
_TRY_LOCK = "SELECT pg_try_advisory_lock(%(id)s)"
_ARE_FREE = "SELECT bool_and(pg_try_advisory_xact_lock_shared(id)) FROM unnest(%(ids)s::bigint[]) AS id"
# The lock, whether the session exists, and the columns of `statements.SESSION_STATE`.
_LOCK_SESSION = """
    SELECT pg_try_advisory_lock(%(id)s), sessions.session_key IS NOT NULL, log_id, plain_size, checksum
    FROM (SELECT 1) AS one
    LEFT JOIN {schema}.turnlog_sessions AS sessions ON sessions.session_key = %(key)s
    LEFT JOIN {schema}.turnlog_logs AS logs ON logs.session_key = sessions.session_key AND state = 'live'
"""
_SESSION_STATE_IF_FREE = statements.SESSION_STATE.add_columns(_is_free)


def open_postgres(url: str, options: Mapping[str, Any]) -> Backend:
    """Open a PostgreSQL store. It connects when it is first used."""
    arguments, location = connection_arguments(url), without_password(url)
    refuse_options(options, location)
    return SqlBackend(_PostgresDatabase(arguments, location))


class _PostgresDatabase(Database):
    def __init__(self, arguments: Mapping[str, Any], location: str) -> None:
        super().__init__(location)
        self._arguments = arguments
        self._pool = Pool.shared(arguments, self)
        self._tables: StoreTables | None = None  # Remembered once they have the current schema.

    @contextmanager
    def borrowed(self, *, write: bool = False, create: bool = False) -> Iterator[Connection]:
        with self._pool.borrowed(self.location) as connection:
            try:
                tables = self._tables or self._find_tables(connection, write, create)
                connection.schema_name, connection.schema_version = tables.schema_name, tables.version
                yield connection
            except BackendError as error:
                self.note_failure(error)
                raise

    def locks(self, create: bool) -> Locks:
        while (tables := self._tables) is None:
            with self.borrowed(write=True, create=create):
                pass
        with error_context(None, self.location):
            return _AdvisoryLocks(self, tables, self._pool.lock_connection())

    def monitor(self) -> Monitor:
        return PostgresMonitor(self, self._arguments)

    def creating(self, backend: Backend, ids: Collection[str]) -> Batch:
        return new_sessions(backend, self, ids, self._reserve)

    def _reserve(self, connection: Connection, session_keys: Sequence[str]) -> None:
        """Hold the sessions' locks until the transaction ends, or raise if a claim has one."""
        tables = self._tables
        ids = tables and [lock_id(f"{tables.store_id} session {key}") for key in session_keys]
        if not ids or not connection.rows(_ARE_FREE, ids=ids)[0][0]:
            raise SessionLockedError("another writer is making one of the sessions")

    def close(self) -> None:
        self._pool.leave(self)

    def note_failure(self, error: BackendError) -> None:
        """Look for the tables again next time if they may have been dropped, or restored from a backup."""
        gone = (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn)
        if isinstance(error, ConnectionLostError) or isinstance(error.__cause__, gone):
            self._tables = None

    def _find_tables(self, connection: PostgresConnection, write: bool, create: bool) -> StoreTables:
        with error_context(None, self.location):
            tables = find_store(connection, self.location)
            if tables.version == 0 and not create:
                raise MissingStoreError
            if write and tables.version < schema.SCHEMA_VERSION:
                tables = migrate(connection, self.location)
        if tables.version == schema.SCHEMA_VERSION:
            self._tables = tables
        return tables


class _AdvisoryLocks(Locks):
    """One claim's share of the lock connection. If that connection ends, the claim can write no more."""

    def __init__(self, database: _PostgresDatabase, tables: StoreTables, holder: LockConnection | None) -> None:
        self._database = database
        self._tables = tables
        self._holder = holder
        self._token = holder.token if holder else None
        self._held: set[int] = set()
        self._process = os.getpid()
        self.are_exclusive = holder is not None
        if holder is not None:
            weakref.finalize(self, holder.release_soon, self._held).atexit = False

    def lock_session(self, session_key: str) -> Sequence[Row] | None:
        name = f"session {session_key}"
        if self._holder is None:
            # We can take no lock, but we can respect that of a writer with a direct connection.
            with self._database.borrowed() as connection:
                rows = connection.rows(_SESSION_STATE_IF_FREE, key=session_key, lock=self._id(name))
            return [row[:-1] for row in rows] if all(row[-1] for row in rows) else None
        row = self._acquire(self._holder, name, _lock_session_query(self._tables.schema_name), key=session_key)
        if row is None:
            return None
        return [row[2:]] if row[1] else []

    def try_acquire(self, name: str) -> bool:
        self._require_connected()
        return self._holder is None or self._acquire(self._holder, name, _TRY_LOCK) is not None

    def is_held(self, name: str) -> bool:
        with self._database.borrowed() as connection:
            return not connection.rows(_IS_FREE, lock=self._id(name))[0][0]

    def release(self, name: str) -> None:
        self._release({self._id(name)} & self._held)

    def release_all(self) -> None:
        self._release(set(self._held))

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[Connection]:
        self._require_connected()
        with self._database.borrowed(write=True) as connection, connection.writing(durable=durable):
            self._require_held(connection)
            yield connection

    def check(self) -> None:
        self._require_connected()
        with self._database.borrowed() as connection:
            self._require_held(connection)

    def append_block(self, parameters: dict[str, Any]) -> bool:
        try:
            return self._write_alone(_APPEND_BLOCK, parameters, durable=True)
        except BackendError as error:
            # Behind a pooler, a lone statement has the server's default isolation level, which may be a strict one.
            if isinstance(error.__cause__, psycopg.errors.SerializationFailure):
                return super().append_block(parameters)
            raise

    def save_checkpoint(self, parameters: dict[str, Any], checkpoint: bytes | None) -> None:
        if checkpoint is None:
            self._write_alone(_SET_LAST_ACTIVE, parameters, durable=False)
        else:
            self._write_alone(_SAVE_CHECKPOINT, parameters | {"checkpoint": checkpoint}, durable=False)

    def _write_alone(self, statement: Statement, parameters: dict[str, Any], durable: bool) -> bool:
        """Run a `_guarded` statement as its own transaction, in one round trip. True if it changed a row."""
        self._require_connected()
        with self._database.borrowed(write=True) as connection:
            try:
                changed = connection.execute(statement, lock=self._token, **parameters)
            except ConnectionLostError as error:
                if durable:
                    raise unknown_outcome(error) from error
                raise
            if not changed:
                self._require_held(connection)
        return bool(changed)

    def _acquire(self, holder: LockConnection, name: str, query: str, **parameters: Any) -> Row | None:
        number = self._id(name)
        try:
            row = holder.try_acquire(number, query, parameters)
        except BackendError as error:
            self._database.note_failure(error)
            raise
        if row is not None:
            self._held.add(number)
        return row

    def _release(self, numbers: set[int]) -> None:
        self._held -= numbers
        if numbers and self._holder is not None and os.getpid() == self._process:
            self._holder.release(numbers)

    def _id(self, name: str) -> int:
        return lock_id(f"{self._tables.store_id} {name}")

    def _require_connected(self) -> None:
        """Refuse to write if this process already knows that it has lost the locks."""
        if self._holder is not None and self._holder.is_closed:
            raise BackendError(
                "the connection to PostgreSQL was lost, and the session's lock with it", hint="Open the session again"
            )

    def _require_held(self, connection: Connection) -> None:
        """Ask the server too, which may have ended the lock connection without our noticing."""
        if self._holder is not None and connection.rows(_IS_FREE, lock=self._token)[0][0]:
            self._holder.close()
            self._require_connected()


@functools.cache
def _lock_session_query(schema_name: str) -> str:
    return _LOCK_SESSION.format(schema=sql.Identifier(schema_name).as_string().replace("%", "%%"))


def _guarded(statement: Update, durable: bool) -> Update:
    """The update, made to do for itself what `writing` does: test the locks, and set how the commit is synced."""
    sync: ColumnElement[Any] = literal_column(SET_SYNC[durable])
    return statement.where(select(_is_free.is_not(True) & sync.is_not(None)).scalar_subquery())


_advanced = _guarded(statements.ADVANCE_LOG, durable=True).returning(schema.logs.c.log_id).cte("advanced")
_APPEND_BLOCK = insert(schema.blocks).from_select(
    list(statements.NEW_BLOCK), select(*statements.NEW_BLOCK.values()).select_from(_advanced)
)
_SET_LAST_ACTIVE = _guarded(statements.SET_LAST_ACTIVE, durable=False)
_current = _SET_LAST_ACTIVE.returning(schema.logs.c.log_id).cte("current_log")
_add_checkpoint = postgresql.insert(schema.checkpoints).from_select(
    ["log_id", "data"], select(_current.c.log_id, bindparam("checkpoint", None, schema.checkpoints.c.data.type))
)
_SAVE_CHECKPOINT = _add_checkpoint.on_conflict_do_update(
    index_elements=["log_id"], set_={"data": _add_checkpoint.excluded.data}
)
