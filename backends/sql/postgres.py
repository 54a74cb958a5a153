"""PostgreSQL. A claim holds advisory locks on the process's lock connection, and writes through the pool.

Behind a pooler a lock would stay with whichever server session took it, so claims take none there.
"""

import functools
import os
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    ColumnElement,
    Insert,
    Select,
    Table,
    Update,
    bindparam,
    cast,
    func,
    insert,
    literal_column,
    select,
)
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
    NewSession,
    Row,
    Statement,
    refuse_options,
    require_same_line,
    session_in_use,
    session_lock,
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
_OTHER_OWNER = """
    SELECT tableowner FROM pg_tables
    WHERE schemaname = %(schema)s AND tablename = 'turnlog_sessions' AND tableowner <> current_user
"""
_ARE_FREE = "SELECT bool_and(pg_try_advisory_xact_lock_shared(id)) FROM unnest(%(ids)s::bigint[]) AS id"
# Whether the session exists, and the columns of `statements.CLAIMED_SESSION`. Subqueries make it use the indexes.
_SESSION_COLUMNS = """,
    (SELECT true FROM {schema}.turnlog_sessions WHERE session_key = asked.key),
    (SELECT ARRAY[log_id, plain_size, checksum] FROM {schema}.turnlog_logs
     WHERE session_key = asked.key AND state = 'live' LIMIT 1),
    (SELECT json_object_agg(name, value)::text FROM {schema}.turnlog_labels WHERE session_key = asked.key)
"""
_CLAIMED_SESSION_IF_FREE = statements.CLAIMED_SESSION.add_columns(_is_free)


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
        with self._pool.borrowed(self.location, write=write) as connection:
            try:
                tables = self._tables or self._find_tables(connection, write, create)
                connection.schema_name, connection.schema_version = tables.schema_name, tables.version
                yield connection
            except BackendError as error:
                self.note_failure(error)
                raise

    def locks(self, create: bool) -> Locks:
        tables = self._tables_to_write(create)
        with error_context(None, self.location):
            return _AdvisoryLocks(self, tables, self._pool.lock_connection())

    def without_locks(self, session_key: str) -> Locks:
        return _WithoutLocks(self, self._tables_to_write(create=False), session_key)

    def _tables_to_write(self, create: bool) -> StoreTables:
        while (tables := self._tables) is None:
            with self.borrowed(write=True, create=create):
                pass
        return tables

    def monitor(self) -> Monitor:
        return PostgresMonitor(self, self._arguments)

    def creating(self, backend: Backend, ids: Collection[str]) -> Batch:
        return new_sessions(backend, self, ids, self._reserve)

    def _reserve(self, connection: Connection, session_keys: Sequence[str]) -> None:
        """Hold the sessions' locks until the transaction ends, or raise if a claim has one."""
        tables = self._tables
        ids = tables and [lock_id(f"{tables.store_id} {session_lock(key)}") for key in session_keys]
        if not ids or not connection.rows(_ARE_FREE, ids=ids)[0][0]:
            raise SessionLockedError("another writer is making one of the sessions")

    def other_owner(self) -> str | None:
        with self.borrowed() as connection:
            rows = connection.rows(_OTHER_OWNER, schema=connection.schema_name)
        return str(rows[0][0]) if rows else None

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
        # The parameters of `_may_write`. The holder's token is free only once the locks are lost.
        self._guard = {"lock": holder.token if holder else None, "refused_if_free": True}
        self._held: set[int] = set()
        self._process = os.getpid()
        self.are_exclusive = holder is not None
        if holder is not None:
            weakref.finalize(self, holder.release_soon, self._held).atexit = False

    def lock_session(self, session_key: str) -> Sequence[Row] | None:
        name = session_lock(session_key)
        if self._holder is None:
            # We can take no lock, but we can respect that of a writer with a direct connection.
            with self._database.borrowed() as connection:
                rows = connection.rows(_CLAIMED_SESSION_IF_FREE, key=session_key, lock=self._id(name))
            return [row[:-1] for row in rows] if all(row[-1] for row in rows) else None
        row = self._acquire(self._holder, name, _session_columns(self._tables.schema_name), session_key)
        if row is None:
            return None
        exists, end, labels = row
        return [(*(end or [None] * 3), labels)] if exists else []

    def try_acquire(self, name: str) -> bool:
        self._require_connected()
        return self._holder is None or self._acquire(self._holder, name) is not None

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

    def append_block(self, advance: Update, parameters: dict[str, Any]) -> bool:
        with _unless_isolation_is_strict():
            return bool(self._write_alone(_append_block(advance), parameters, durable=True))
        return super().append_block(advance, parameters)

    def add_session(self, new: NewSession) -> None:
        rows = {"session": new.session, "log": new.log, "header": new.header}
        rows |= {f"label{number}": label for number, label in enumerate(new.labels)}
        parameters = {f"{name}_{column}": value for name, row in rows.items() for column, value in row.items()}
        with _unless_isolation_is_strict():
            ((line,),) = self._write_alone(_add_session(len(new.labels)), parameters, durable=True)
            return require_same_line(line, new.header["line"])
        return super().add_session(new)

    def save_checkpoint(self, parameters: dict[str, Any], checkpoint: bytes | None) -> None:
        if checkpoint is None:
            self._write_alone(_SET_LAST_ACTIVE, parameters, durable=False)
        else:
            self._write_alone(_SAVE_CHECKPOINT, parameters | {"checkpoint": checkpoint}, durable=False)

    def _write_alone(self, statement: Statement, parameters: dict[str, Any], durable: bool) -> Sequence[Row]:
        """Run a statement that has `_may_write` as its own transaction. It gives a row if it has changed anything."""
        self._require_connected()
        with self._database.borrowed(write=True) as connection:
            try:
                changed = connection.run(statement, parameters | self._guard)[0]
            except ConnectionLostError as error:
                if durable:
                    raise unknown_outcome(error) from error
                raise
            if not changed and self._holder:
                self._require_held(connection)
        return changed

    def _acquire(self, holder: LockConnection, name: str, columns: str = "", key: str | None = None) -> Row | None:
        number = self._id(name)
        try:
            row = holder.try_acquire(number, columns, key)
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
        if self._holder is not None and connection.rows(_IS_FREE, lock=self._holder.token)[0][0]:
            self._holder.close()
            self._require_connected()


class _WithoutLocks(_AdvisoryLocks):
    """Each write has the session's lock in shared mode until its commit, so no claim can be taken meanwhile."""

    def __init__(self, database: _PostgresDatabase, tables: StoreTables, session_key: str) -> None:
        super().__init__(database, tables, None)
        self._guard = {"lock": self._id(session_lock(session_key)), "refused_if_free": False}

    def _require_held(self, connection: Connection) -> None:
        if not connection.rows(_IS_FREE, lock=self._guard["lock"])[0][0]:
            raise session_in_use()


class _unless_isolation_is_strict:
    """Behind a pooler, a lone statement has the server's default isolation level. Its failure for that is dropped."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, BackendError) and isinstance(error.__cause__, psycopg.errors.SerializationFailure)


@functools.cache
def _session_columns(schema_name: str) -> str:
    return _SESSION_COLUMNS.format(schema=sql.Identifier(schema_name).as_string().replace("%", "%%"))


def _may_write(durable: bool) -> ColumnElement[bool]:
    """A condition with which a statement does what `writing` does: test the locks, and set how the commit is synced."""
    sync: ColumnElement[Any] = literal_column(SET_SYNC[durable])
    are_locks_right = _is_free.is_distinct_from(bindparam("refused_if_free", None, Boolean))
    return select(are_locks_right & sync.is_not(None)).scalar_subquery()


@functools.cache
def _append_block(advance: Update) -> Statement:
    advanced = advance.where(_may_write(durable=True)).returning(schema.logs.c.log_id).cte("advanced")
    block = select(*statements.NEW_BLOCK.values()).select_from(advanced)
    return insert(schema.blocks).from_select(list(statements.NEW_BLOCK), block).returning(schema.blocks.c.log_id)


@functools.cache
def _add_session(label_count: int) -> Statement:
    """The other rows are selected from the session's, so that a taken id is met first."""

    def values(name: str, table: Table) -> "Select[*tuple[Any, ...]]":
        return select(*(cast(bindparam(f"{name}_{column.name}"), column.type) for column in table.c))

    def add(name: str, table: Table) -> Insert:
        return insert(table).from_select(list(table.c), values(name, table).select_from(session))

    session = (
        insert(schema.sessions)
        .from_select(list(schema.sessions.c), values("session", schema.sessions).where(_may_write(durable=True)))
        .returning(schema.sessions.c.session_key)
        .cte("new_session")
    )
    others = {"log": schema.logs} | {f"label{number}": schema.labels for number in range(label_count)}
    with_others = add("header", schema.headers).add_cte(*(add(*each).cte(f"new_{each[0]}") for each in others.items()))
    return with_others.returning(schema.headers.c.line)


_SET_LAST_ACTIVE = statements.SET_LAST_ACTIVE.where(_may_write(durable=False)).returning(schema.logs.c.log_id)
_current = _SET_LAST_ACTIVE.cte("current_log")
_add_checkpoint = postgresql.insert(schema.checkpoints).from_select(
    ["log_id", "data"], select(_current.c.log_id, bindparam("checkpoint", None, schema.checkpoints.c.data.type))
)
_SAVE_CHECKPOINT = _add_checkpoint.on_conflict_do_update(
    index_elements=["log_id"], set_={"data": _add_checkpoint.excluded.data}
).returning(schema.checkpoints.c.log_id)
