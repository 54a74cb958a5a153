"""PostgreSQL. A claim keeps one connection, which holds its advisory locks and makes its writes."""

import hashlib
import os
import re
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from sqlalchemy import URL, make_url
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.exc import ArgumentError

from turnlog.backends.contract import Backend
from turnlog.backends.registry import without_password
from turnlog.backends.sql import schema
from turnlog.backends.sql.backend import SqlBackend
from turnlog.backends.sql.database import Connection, Database, Locks, MissingStoreError, Row, refuse_options
from turnlog.format.errors import BackendError, ConfigError, TurnlogError

try:
    import psycopg
except ImportError as error:
    raise ConfigError("PostgreSQL needs its driver: pip install 'turnlog[postgres]'") from error

_VERSION_TABLE = "turnlog_schema"
# The URL may override each of these. The last three end the wait for a server that has vanished.
_CONNECTION_DEFAULTS = {
    "application_name": "turnlog",
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "tcp_user_timeout": "120000",
}
# Commits wait for the disk, and for standbys if the server asks for that. The keepalives have the server free the locks
# of a machine that has vanished.
_CONFIGURE_SESSION = """
    SELECT set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false),
           set_config('tcp_keepalives_idle', '30', false), set_config('tcp_keepalives_interval', '10', false)
"""
_FIND_TABLES = "SELECT relname, oid FROM pg_class WHERE relname = ANY(%(names)s) AND pg_table_is_visible(oid)"
# The driver gives no error code for a failure to connect.
_WRONG_SETTINGS = re.compile("password|does not exist|pg_hba|permission denied|invalid|bad value")

_open_connections: "weakref.WeakSet[_PostgresConnection]" = weakref.WeakSet()


def open_postgres(url: str, options: Mapping[str, Any]) -> Backend:
    database = _PostgresDatabase(_parse(url))
    refuse_options(options, database.location)
    return SqlBackend(database)


def _parse(url: str) -> URL:
    """The URL is never quoted in an error: where it cannot be parsed, nobody knows which part is the password."""
    # With a stray @, part of the password would be taken for the host, and be shown as that.
    if url.count("@") <= 1 and not re.search(r"[?&]\w+=.*@", url, re.DOTALL) and url.isprintable():
        with suppress(ArgumentError, ValueError):
            return make_url(url)
    raise ConfigError(
        "the URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE. Write any other @ in it as %40"
    )


class _PostgresConnection(Connection):
    dialect = PGDialect_psycopg()  # type: ignore[no-untyped-call]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.store_id = 0  # Tells apart stores in different schemas, which share the database's advisory locks.
        try:
            self._driver = psycopg.connect(**arguments, autocommit=True)
        except psycopg.Error as error:
            reason = _first_line(error)
        else:
            _open_connections.add(self)
            return
        # Raised out here so as not to carry the driver's error, which holds the password.
        refusal = ConfigError if _WRONG_SETTINGS.search(reason) else BackendError
        raise refusal(f"cannot connect to PostgreSQL: {reason.removeprefix('connection failed: ')}")

    def send(self, sql: str, parameters: dict[str, Any]) -> tuple[list[Row], int]:
        try:
            cursor = self._driver.execute(sql, parameters or None, binary=True)
            return [] if cursor.rownumber is None else cursor.fetchall(), cursor.rowcount
        except psycopg.Error as error:
            if self._driver.closed:
                raise BackendError(f"the connection to PostgreSQL was lost ({_first_line(error)})") from error
            raise BackendError(f"PostgreSQL failed: {_first_line(error)}") from error

    def begin_reading(self) -> None:
        self.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def begin_writing(self, durable: bool) -> None:
        self.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        if not durable:
            self.execute("SET LOCAL synchronous_commit = off")

    def in_transaction(self) -> bool:
        return not self._driver.closed and self._driver.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE

    def may_have_committed(self, error: TurnlogError) -> bool:
        return self._driver.closed

    def is_usable(self) -> bool:
        """Only a round trip shows whether the server has restarted."""
        try:
            self.execute("")
        except TurnlogError:
            return False
        return True

    def close(self) -> None:
        _open_connections.discard(self)
        self._driver.close()

    def abandon(self) -> None:
        """Close our copy of the socket without saying goodbye, which would end the session of the parent process."""
        with suppress(psycopg.Error), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), self._driver.fileno(), inheritable=False)
        self.close()


class _PostgresDatabase(Database):
    def __init__(self, url: URL) -> None:
        super().__init__(without_password(url.render_as_string(hide_password=True)))
        try:
            _, given = _PostgresConnection.dialect.create_connect_args(url)  # type: ignore[no-untyped-call]
        except ArgumentError:
            raise ConfigError("the URL's hosts and ports do not match up", location=self.location) from None
        self._arguments = _CONNECTION_DEFAULTS | given | {"client_encoding": "utf8"}

    def connect(self, create: bool) -> Connection:
        connection = _PostgresConnection(self._arguments)
        try:
            connection.execute(_CONFIGURE_SESSION)
            if not self._recognise(connection):
                if not create:
                    raise MissingStoreError
                self._create(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def locks(self, create: bool) -> Locks:
        connection = self.take(create)
        assert isinstance(connection, _PostgresConnection)
        return _AdvisoryLocks(self, connection)

    def _recognise(self, connection: _PostgresConnection) -> bool:
        names = [_VERSION_TABLE, *schema.TABLE_NAMES]
        found = {name: oid for name, oid in connection.rows(_FIND_TABLES, names=names)}  # noqa: C416
        if not found:
            return False
        versions = connection.rows(f"SELECT * FROM {_VERSION_TABLE}") if _VERSION_TABLE in found else []
        if len(versions) == 1 and type(versions[0][0]) is int:
            schema.require_known_schema(versions[0][0], self.location)
            if len(found) == len(names):
                connection.store_id = found[_VERSION_TABLE]
                return True
        raise ConfigError(f"the database has a table {min(found)}, but not a whole turnlog store. Check the location")

    def _create(self, connection: _PostgresConnection) -> None:
        with connection.writing():
            connection.execute("SELECT pg_advisory_xact_lock(%(id)s)", id=_lock_id("creating a store"))
            if not self._recognise(connection):
                for statement in schema.CREATE_SCHEMA:
                    connection.execute(statement)
                connection.execute(f"CREATE TABLE {_VERSION_TABLE} (version INTEGER NOT NULL)")
                connection.execute(f"INSERT INTO {_VERSION_TABLE} VALUES ({schema.SCHEMA_VERSION})")
                self._recognise(connection)


class _AdvisoryLocks(Locks):
    """They die with their connection, and so does the means to write: a claim never reconnects."""

    def __init__(self, database: Database, connection: _PostgresConnection) -> None:
        self._database = database
        self._connection = connection

    def try_acquire(self, name: str) -> bool:
        lock_id = _lock_id(f"{self._connection.store_id} {name}")
        return self._connection.rows("SELECT pg_try_advisory_lock(%(id)s)", id=lock_id) == [(True,)]

    def connection(self) -> AbstractContextManager[Connection]:
        return nullcontext(self._connection)

    def release_all(self) -> None:
        try:
            self._connection.execute("SELECT pg_advisory_unlock_all()")
        except TurnlogError:
            self._connection.close()
        else:
            self._database.put_back(self._connection)


def _lock_id(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"turnlog {name}".encode()).digest()[:8], signed=True)


def _first_line(error: psycopg.Error) -> str:
    """Later lines may quote the statement and its parameters."""
    return " ".join(str(error).partition("\n")[0].split())


def _abandon_inherited() -> None:
    """A forked child must neither use its parent's connections nor keep their locks alive."""
    for connection in list(_open_connections):
        connection.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited)
