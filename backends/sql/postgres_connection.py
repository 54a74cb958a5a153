"""Single connections to PostgreSQL: opening one, running statements on it, and turning its errors into ours."""

import logging
import os
import re
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psycopg
import sqlalchemy
from sqlalchemy.exc import DBAPIError

from turnlog.backends.sql.database import Connection, DuplicateKeyError, Row, Statement
from turnlog.format.errors import BackendError, ConfigError, TurnlogError

logger = logging.getLogger(__name__)

# A pooler answers the login itself, so the process id that it gives then is not the server's. Behind one, nothing may
# be set on the session, which other clients share. The keepalives make the server free a vanished machine's locks.
_CONFIGURE_IF_DIRECT = """
    SELECT CASE WHEN pg_backend_pid() = %(pid)s::bigint THEN concat(
        set_config('tcp_keepalives_idle', '30', false),
        set_config('tcp_keepalives_interval', '10', false),
        set_config('default_transaction_isolation', 'read committed', false),
        CASE WHEN current_setting('idle_session_timeout', true) IS NOT NULL
             THEN set_config('idle_session_timeout', '0', false) END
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


def connect(arguments: Mapping[str, Any]) -> DriverConnection:
    """Open a connection, and find out whether it leads to a pooler."""
    connection = None
    try:
        connection = DriverConnection.connect(**arguments, cursor_factory=_BinaryCursor)
        _open_connections.add(connection)
        answer = connection.execute(_CONFIGURE_IF_DIRECT, {"pid": connection.info.backend_pid}, prepare=False)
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
    """A connection borrowed from SQLAlchemy's engine."""

    def __init__(self, connection: sqlalchemy.Connection) -> None:
        self._connection = connection

    @property
    def dialect(self) -> sqlalchemy.Dialect:
        """SQLAlchemy's knowledge of this server's SQL."""
        return self._connection.dialect

    def use_schema(self, name: str | None) -> None:
        """Name this schema with every table, so that the search path can never lead to another store."""
        self._connection.execution_options(schema_translate_map={None: name})

    def run(self, statement: Statement, parameters: dict[str, Any]) -> tuple[Sequence[Row], int]:
        try:
            if isinstance(statement, str):
                options = {"no_parameters": not parameters}
                result = self._connection.exec_driver_sql(statement, parameters or None, options)
            else:
                assert isinstance(statement, sqlalchemy.Executable)
                result = self._connection.execute(statement, parameters, execution_options={"preserve_rowcount": True})
            return result.fetchall() if result.returns_rows else (), result.rowcount
        except DBAPIError as error:
            raise _translate_wrapped(error) from error.orig

    def begin(self, durable: bool) -> None:
        self._connection.commit()  # Ends SQLAlchemy's record of the statements that ran in autocommit mode.
        self._connection.execution_options(isolation_level="READ COMMITTED")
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
