"""Single connections to PostgreSQL: opening one, running statements on it, and turning its errors into ours."""

import functools
import logging
import os
import re
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import psycopg
import sqlalchemy
from psycopg.types.numeric import Int8BinaryDumper
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.exc import DBAPIError

from turnlog.backends.sql.database import Connection, DuplicateKeyError, Row, Statement
from turnlog.format.errors import BackendError, ConfigError, TurnlogError

logger = logging.getLogger(__name__)

DIALECT = PGDialect_psycopg(paramstyle="pyformat")  # type: ignore[no-untyped-call]

# A pooler answers the login itself, so the process id that it gives then is not the server's. Behind one, nothing may
# be set on the session, which other clients share. The keepalives make the server free a vanished machine's locks.
_CONFIGURE_IF_DIRECT = """
    SELECT CASE WHEN pg_backend_pid() = %(pid)s::bigint THEN concat(
        set_config('tcp_keepalives_idle', '30', false),
        set_config('tcp_keepalives_interval', '10', false),
        set_config('default_transaction_isolation', 'read committed', false),
        CASE WHEN current_setting('idle_session_timeout', true) IS NOT NULL
             THEN set_config('idle_session_timeout', '0', false) END,
        pg_advisory_lock(%(lock)s::bigint)
    ) END IS NOT NULL
"""
# For one transaction, by whether it is durable. A durable one also waits for standbys, if the server asks for that.
SET_SYNC = {
    True: "set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)",
    False: "set_config('synchronous_commit', 'off', true)",
}
# The driver gives no error code for a failure to connect.
_WRONG_SETTINGS = re.compile(
    "password|authentication|does not exist|no such database|pg_hba|permission denied|invalid|bad value|could not match"
)

_open_connections: "weakref.WeakSet[DriverConnection]" = weakref.WeakSet()


class ConnectionLostError(BackendError):
    """The connection ended, perhaps in the middle of a statement."""


class _BinaryCursor(psycopg.Cursor[Any]):
    """Fetches blocks as they are. In the text format they would come as hexadecimal, twice the size."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.format = psycopg.pq.Format.BINARY


class DriverConnection(psycopg.Connection[Any]):
    """The driver's connection, in autocommit mode."""

    is_direct = False  # False if it leads to a pooler, where each transaction may run in another server session.

    def run(self, query: str, parameters: Mapping[str, Any]) -> tuple[Sequence[Row], int]:
        """Run SQL text, and return its rows and the number of rows that it changed."""
        try:
            cursor = self.execute(query, parameters or None)
            return cursor.fetchall() if cursor.rownumber is not None else (), cursor.rowcount
        except psycopg.Error as error:
            raise translate(error, self.closed) from error

    def is_alive(self) -> bool:
        """Whether the idle connection is still open at the other end. It costs no round trip."""
        try:
            # A server that shuts down sends a last message, so only the second read finds the end of the stream.
            self.pgconn.consume_input()
            self.pgconn.consume_input()
        except psycopg.Error:
            return False
        return not self.closed

    def __del__(self, *_: object) -> None:
        """Close without the driver's warning, since a store may be dropped unclosed."""
        self.pgconn.finish()


def connect(arguments: Mapping[str, Any], lock: int | None = None) -> DriverConnection:
    """Open a connection, and find out whether it leads to a pooler. If it does not, it takes the advisory `lock`."""
    connection = None
    try:
        connection = DriverConnection.connect(**arguments, cursor_factory=_BinaryCursor)
        _open_connections.add(connection)
        # The driver would choose each integer's type by its size, and prepare a statement anew for each mix of types.
        connection.adapters.register_dumper(int, Int8BinaryDumper)
        parameters = {"pid": connection.info.backend_pid, "lock": lock}
        answer = connection.execute(_CONFIGURE_IF_DIRECT, parameters, prepare=False)
        connection.is_direct = answer.fetchone() == (True,)
        if not connection.is_direct:
            connection.prepare_threshold = None  # A prepared statement would stay behind in one server session.
        return connection
    except psycopg.Error as error:
        reason = _first_line(error)
    if connection is not None:
        connection.close()
    # Raised out here so as not to carry the driver's error, which holds the password.
    refusal = ConfigError if _WRONG_SETTINGS.search(reason) else BackendError
    raise refusal(f"cannot connect to PostgreSQL: {reason.removeprefix('connection failed: ')}")


def translate(error: BaseException, is_lost: bool) -> BackendError:
    """Our error for one of the driver's."""
    if is_lost:
        return ConnectionLostError(f"the connection to PostgreSQL was lost ({_first_line(error)})")
    kind = DuplicateKeyError if isinstance(error, psycopg.errors.UniqueViolation) else BackendError
    return kind(f"PostgreSQL failed: {_first_line(error)}")


class PostgresConnection(Connection):
    """A connection borrowed from SQLAlchemy's engine, which also begins and ends its transactions.

    Statements are compiled once and go straight to the driver. That saves the engine's work on each call.
    """

    def __init__(self, connection: sqlalchemy.Connection) -> None:
        self._connection = connection
        self._driver = cast(DriverConnection, connection.connection.driver_connection)
        # Named with every table, so that the search path can never lead to another store.
        self.schema_name: str | None = None

    def run(self, statement: Statement, parameters: dict[str, Any]) -> tuple[Sequence[Row], int]:
        if not isinstance(statement, str):
            statement, constants = _compile(statement, self.schema_name)
            parameters = constants | parameters
        try:
            return self._driver.run(statement, parameters)
        except BaseException:
            # It is lost, or an interruption has left it in the middle of the statement.
            if self._driver.closed or self._driver.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                self._connection.invalidate()
            raise

    def begin(self, durable: bool) -> None:
        self._connection.execution_options(isolation_level="READ COMMITTED")
        self._connection.begin()
        self.execute(f"SELECT {SET_SYNC[durable]}")

    def commit(self) -> None:
        try:
            self._connection.commit()
        except DBAPIError as error:
            raise _translate_wrapped(error) from error.orig
        self._connection.execution_options(isolation_level="AUTOCOMMIT")

    def roll_back(self) -> None:
        try:
            self._connection.rollback()
            if not self._connection.invalidated:
                self._connection.execution_options(isolation_level="AUTOCOMMIT")
        except DBAPIError as error:
            logger.warning("closing a connection that cannot roll back: %s", _translate_wrapped(error))
            self._connection.invalidate()

    def may_have_committed(self, error: TurnlogError) -> bool:
        return isinstance(error, ConnectionLostError)


@functools.lru_cache(maxsize=4096)
def _compile(statement: sqlalchemy.ClauseElement, schema_name: str | None) -> tuple[str, dict[str, Any]]:
    """The SQL, and the values of those parameters that the statement itself supplies."""
    schemas: dict[str, Any] = {}
    if schema_name:
        schemas = {"schema_translate_map": {None: schema_name}, "render_schema_translate": True}
    compiled = statement.compile(dialect=DIALECT, **schemas)
    constants = {name: value for name, value in (compiled.params or {}).items() if value is not None}
    # Without parameters the driver takes the text as it is, so it must not have the escapes meant for that step.
    return str(compiled) if compiled.params else str(compiled).replace("%%", "%"), constants


def _translate_wrapped(error: DBAPIError) -> BackendError:
    return translate(error.orig or error, error.connection_invalidated)


def _first_line(error: BaseException) -> str:
    """The error's message, without the later lines, which may quote the statement and its parameters."""
    return " ".join(str(error).partition("\n")[0].split())


def _abandon_inherited() -> None:
    """Close the sockets in a forked child, which must neither use them nor keep its parent's locks alive."""
    for connection in list(_open_connections):
        # The driver says goodbye on closing, and that would end the parent's session.
        with suppress(psycopg.Error), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited)
