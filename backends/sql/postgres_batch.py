"""Making many sessions in PostgreSQL with one transaction.

They are first made in the ordinary way, in an SQLite database in memory that has the same tables. Then their rows are
moved, a table at a time, and read back.
"""

import functools
import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from sqlalchemy import ARRAY, Table, bindparam, cast, func, insert, select, update

from turnlog.backends.attachments import Attachments
from turnlog.backends.contract import Backend, Batch
from turnlog.backends.records import Entry
from turnlog.backends.sql import migration, schema, statements
from turnlog.backends.sql.backend import SqlBackend
from turnlog.backends.sql.database import Connection, Database, Locks, Row, Statement
from turnlog.backends.sql.schema import LIVE, SCHEMA_VERSION, labels, logs, to_key
from turnlog.backends.sql.sqlite_file import DIALECT
from turnlog.format.errors import BackendError, TurnlogError, error_context
from turnlog.format.limits import MIB

_MOST_BYTES = 32 * MIB
_PAGE_BYTES = 4096
_TABLES = [table for table in schema.metadata.tables.values() if "session_key" in table.c or "log_id" in table.c]
# In a store, a trigger does this.
_COPY_ACTIVITY = update(labels).values(
    last_active=select(logs.c.last_active)
    .where(logs.c.session_key == labels.c.session_key, logs.c.state == LIVE)
    .scalar_subquery()
)

# Raises unless the transaction could keep every writer from claiming the sessions with these keys.
Reserve = Callable[[Connection, Sequence[str]], None]


def new_sessions(backend: Backend, database: Database, ids: Collection[str], reserve: Reserve) -> Batch:
    """See `Batches.creating`."""
    scratch = _Scratch(database.location)

    def commit(chosen: Collection[str]) -> None:
        # In order, so that two batches with the same ids cannot deadlock.
        keys = sorted(map(to_key, chosen))
        listed = statements.as_listed(keys)
        scratch.connection.execute(_COPY_ACTIVITY)
        with error_context(None, database.location), database.borrowed(write=True) as server, server.writing():
            reserve(server, keys)
            for table in _TABLES:
                if rows := scratch.connection.rows(_rows_of_sessions(table), listed=listed):
                    columns = zip(table.c, zip(*rows, strict=True), strict=True)
                    server.run(_add_rows(table), {f"all_{column.name}": list(values) for column, values in columns})
                    if not set(server.rows(_rows_of_sessions(table), listed=listed)).issuperset(rows):
                        raise BackendError("what was just written does not read back the same")

    return Batch(frozenset(ids), _NewSessions(scratch, backend, frozenset(ids)), commit)


@functools.cache
def _rows_of_sessions(table: Table) -> Statement:
    return select(table).where(statements.is_of_listed_sessions(table)).order_by(*table.primary_key)


@functools.cache
def _add_rows(table: Table) -> Statement:
    """It takes an array for each column, so that one statement serves any number of rows."""
    arrays = [cast(bindparam(f"all_{column.name}"), ARRAY(column.type)) for column in table.c]
    return insert(table).from_select(list(table.c), select(*map(func.unnest, arrays)))


class _NewSessions(SqlBackend):
    """Has the batch's sessions, and looks any other up in the store."""

    def __init__(self, scratch: Database, store: Backend, ids: Collection[str]) -> None:
        super().__init__(scratch)
        self._store, self._ids = store, ids

    @property
    def attachments(self) -> Attachments | None:
        """A copy checks a session's attachments again once it is committed, which it could not do in a batch."""
        raise BackendError("a batch takes no session with attachments")

    @attachments.setter
    def attachments(self, unused: Attachments | None) -> None: ...

    def stat(self, session_id: str) -> Entry:
        return super().stat(session_id) if session_id in self._ids else self._store.stat(session_id)


class _MemoryConnection(Connection):
    dialect = DIALECT
    schema_version = SCHEMA_VERSION

    def __init__(self) -> None:
        self._driver = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self.execute("PRAGMA temp_store = MEMORY")
        self.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        self.execute(f"PRAGMA max_page_count = {_MOST_BYTES // _PAGE_BYTES}")
        for statement in _new_store():
            self.execute(statement)

    def __del__(self) -> None:
        self._driver.close()

    def send(self, sql: str, parameters: dict[str, Any]) -> tuple[Sequence[Row], int]:
        try:
            cursor = self._driver.execute(sql, parameters)
            return cursor.fetchall(), cursor.rowcount
        except sqlite3.Error as error:
            raise BackendError(f"the batch cannot take the session: {error}") from error

    def begin(self, durable: bool) -> None:
        self.execute("BEGIN")

    def roll_back(self) -> None:
        self._driver.rollback()

    def may_have_committed(self, error: TurnlogError) -> bool:
        return False


@functools.cache
def _new_store() -> list[Statement]:
    return list(migration.steps(0, DIALECT))


class _Scratch(Database, Locks):
    """One thread has it to itself, so every lock is free."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.connection = _MemoryConnection()

    def borrowed(self, *, write: bool = False, create: bool = False) -> AbstractContextManager[Connection]:
        return nullcontext(self.connection)

    def locks(self, create: bool) -> Locks:
        return self

    def without_locks(self, session_key: str) -> Locks:
        return self

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[Connection]:
        with self.connection.writing():
            yield self.connection

    def lock_session(self, session_key: str) -> Sequence[Row] | None:
        return self.connection.rows(statements.CLAIMED_SESSION, key=session_key)

    def try_acquire(self, name: str) -> bool:
        return True

    def is_held(self, name: str) -> bool:
        return True

    def release(self, name: str) -> None: ...

    def release_all(self) -> None: ...

    def close(self) -> None: ...
