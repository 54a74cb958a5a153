"""Single connections to PostgreSQL: opening one, running statements on it, and turning its errors into ours."""

import os
import re
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.types.numeric import Int8BinaryDumper
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from turnlog.backends.sql.database import Connection, DuplicateKeyError, Row
from turnlog.format.errors import BackendError, ConfigError, TurnlogError

DIALECT = PGDialect_psycopg(paramstyle="pyformat")  # type: ignore[no-untyped-call]

# A pooler answers the login itself, so the process id that it gives then is not the server's. Behind one, nothing may
# be set on the session, which other clients share. The keepalives make the server free a vanished machine's locks.
# Until a large table has statistics, the server takes a lookup for a costly query, and spends 25 ms on compiling it.
_CONFIGURE_IF_DIRECT = """
    SELECT CASE WHEN pg_backend_pid() = %(pid)s::bigint THEN concat(
        set_config('tcp_keepalives_idle', '30', false),
        set_config('tcp_keepalives_interval', '10', false),
        set_config('default_transaction_isolation', 'read committed', false),
        set_config('jit', 'off', false),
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
# A server setting in libpq's `options`, where a backslash escapes the next character.
_OPTION = re.compile(r"(?:-c\s*|--)([\w.-]+)=((?:\\.|\S)*)")
NOT_UTF8_HINT = "Use a database that was created with ENCODING 'UTF8'"

_open_connections: "weakref.WeakSet[PostgresConnection]" = weakref.WeakSet()


class ConnectionLostError(BackendError):
    """The connection ended, perhaps in the middle of a statement."""


class _BinaryCursor(psycopg.Cursor[Any]):
    """Fetches blocks as they are. In the text format they would come as hexadecimal, twice the size."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.format = psycopg.pq.Format.BINARY


class _Driver(psycopg.Connection[Any]):
    def __del__(self, *_: object) -> None:
        """Close without the driver's warning, since a store may be dropped unclosed."""
        self.pgconn.finish()


class PostgresConnection(Connection):
    """A connection to a server or a pooler. The driver is in autocommit mode, and transactions are sent as text."""

    dialect = DIALECT

    def __init__(self, driver: psycopg.Connection[Any]) -> None:
        self.driver = driver
        self.is_direct = False  # False if it leads to a pooler, where each transaction may run in another session.
        self._was_read_only = self._reports_read_only()
        self._has_refused_write = False
        _open_connections.add(self)

    def send(self, sql: str, parameters: dict[str, Any]) -> tuple[Sequence[Row], int]:
        try:
            cursor = self.driver.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.rownumber is not None else (), cursor.rowcount
        except psycopg.Error as error:
            if self.driver.closed:
                raise ConnectionLostError(f"the connection to PostgreSQL was lost ({_first_line(error)})") from error
            self._has_refused_write |= isinstance(error, psycopg.errors.ReadOnlySqlTransaction)
            kind = DuplicateKeyError if isinstance(error, psycopg.errors.UniqueViolation) else BackendError
            hint = NOT_UTF8_HINT if isinstance(error, psycopg.errors.UntranslatableCharacter) else None
            raise kind(f"PostgreSQL failed: {_first_line(error)}", hint=hint) from error

    def begin(self, durable: bool) -> None:
        self.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        self.execute(f"SELECT {SET_SYNC[durable]}")

    def roll_back(self) -> None:
        with suppress(psycopg.Error):  # The connection is then not idle, so the pool closes it.
            self.driver.rollback()

    def may_have_committed(self, error: TurnlogError) -> bool:
        return isinstance(error, ConnectionLostError)

    def requested_settings(self) -> dict[str, str]:
        """The server's settings that libpq's `options` ask for. A pooler may not have passed them on."""
        found = _OPTION.findall(self.driver.pgconn.options.decode(errors="replace"))
        return {name.lower().replace("-", "_"): re.sub(r"\\(.)", r"\1", value) for name, value in found}

    def is_idle(self) -> bool:
        """False if it is closed, or an interruption has left it within a statement or a transaction."""
        return self.driver.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE

    def is_alive(self) -> bool:
        """Whether the idle connection is still open at the other end. It costs no round trip."""
        try:
            # A server that shuts down sends a last message, so only the second read finds the end of the stream.
            self.driver.pgconn.consume_input()
            self.driver.pgconn.consume_input()
        except psycopg.Error:
            return False
        return not self.driver.closed

    def is_demoted(self) -> bool:
        """Whether its server has stopped taking writes, as the old primary does in a switchover."""
        return self._has_refused_write or (self.is_idle() and self._reports_read_only() and not self._was_read_only)

    def close(self) -> None:
        """Close it. May be called twice."""
        self.driver.close()

    def _reports_read_only(self) -> bool:
        # Servers since version 14 report a change with their next answer, so a process that only reads learns it too.
        return self.driver.pgconn.parameter_status(b"default_transaction_read_only") == b"on"


def connect(arguments: Mapping[str, Any], lock: int | None = None) -> PostgresConnection:
    """Open a connection, and find out whether it leads to a pooler. If it does not, it takes the advisory `lock`."""
    connection = None
    try:
        driver = _Driver.connect(**arguments, cursor_factory=_BinaryCursor)
        connection = PostgresConnection(driver)
        # The driver would choose each integer's type by its size, and prepare a statement anew for each mix of types.
        driver.adapters.register_dumper(int, Int8BinaryDumper)
        answer = driver.execute(_CONFIGURE_IF_DIRECT, {"pid": driver.info.backend_pid, "lock": lock}, prepare=False)
        connection.is_direct = answer.fetchone() == (True,)
        if not connection.is_direct:
            driver.prepare_threshold = None  # A prepared statement would stay behind in one server session.
        return connection
    except psycopg.Error as error:
        reason = _first_line(error)
    if connection is not None:
        connection.close()
    # Raised out here so as not to carry the driver's error, which holds the password.
    refusal = ConfigError if _WRONG_SETTINGS.search(reason) else BackendError
    raise refusal(f"cannot connect to PostgreSQL: {reason.removeprefix('connection failed: ')}")


def _first_line(error: BaseException) -> str:
    """The error's message, without the later lines, which may quote the statement and its parameters."""
    return " ".join(str(error).partition("\n")[0].split())


def _abandon_inherited() -> None:
    """Close the sockets in a forked child, which must neither use them nor keep its parent's locks alive."""
    for connection in list(_open_connections):
        # The driver says goodbye on closing, and that would end the parent's session.
        with suppress(psycopg.Error), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), connection.driver.fileno(), inheritable=False)
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited)
