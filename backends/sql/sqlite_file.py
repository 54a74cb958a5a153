"""Connections to an SQLite file, ours or anybody's.

Nothing here opens the file except through SQLite: closing any descriptor of it would drop this process's locks on it.
"""

import logging
import os
import sqlite3
import stat
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy.dialects import sqlite

from turnlog.backends.sql.database import Connection, DiskFullError, DuplicateKeyError, MissingStoreError, Row
from turnlog.format.errors import BackendError, ConfigError, CorruptLogError, TurnlogError

logger = logging.getLogger(__name__)

DIALECT = sqlite.dialect(paramstyle="named")
_IMMUTABLE = "immutable=1&mode=ro"
_BUSY_TIMEOUT_SECONDS = 60
_PRIMARY_CODE = 0xFF

# Held while a connection is opened, while a database file is made, and across a fork.
files_lock = threading.RLock()
_connections: "weakref.WeakSet[SqliteConnection]" = weakref.WeakSet()
_paused_for_fork: list["SqliteConnection"] = []


class Identity(NamedTuple):
    """What a database says about the program that it belongs to."""

    application_id: int
    schema_version: int
    has_tables: bool


class SqliteConnection(Connection):
    """A connection to an SQLite file. One that is `unlocked` takes no locks, and fails if the file changes."""

    dialect = DIALECT

    def __init__(self, path: str, uri_options: str, *, unlocked: bool = False) -> None:
        self._path = path
        self._opened_on = stat_database(path)
        self._unlocked = unlocked
        self.is_ready_to_write = False  # Set once the store has the current schema, and the pragmas are set.
        self._closed = False
        self._durable: bool | None = None
        self._in_use: threading.RLock = threading.RLock()
        uri = f"{Path(path).as_uri()}?{uri_options}"
        with files_lock:
            try:
                self._driver = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
            except sqlite3.Error as error:
                raise _translate(error) from error
            _connections.add(self)
        # One damaged string must not spoil every row that is selected with it.
        self._driver.text_factory = lambda text: text.decode(errors="replace")

    def identify(self) -> Identity:
        """Ask whose database it is."""
        (row,) = self.rows(
            "SELECT application_id, user_version, EXISTS (SELECT 1 FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        return Identity._make(row)

    def send(self, sql: str, parameters: dict[str, Any]) -> tuple[list[Row], int]:
        """Run SQL text, waiting while another connection has the database locked."""
        # SQLite's own waiting sleeps for far longer than a write takes, and does not cover the switch to WAL.
        pause, deadline = 0.00005, time.monotonic() + _BUSY_TIMEOUT_SECONDS
        while True:
            try:
                with self._in_use:
                    cursor = self._driver.execute(sql, parameters)
                    result = cursor.fetchall(), cursor.rowcount
            except UnicodeDecodeError as error:  # SQLite's complaint quotes the damaged definition of a table.
                raise _damaged() from error
            except sqlite3.Error as error:
                if _code(error) & _PRIMARY_CODE != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    self._require_unchanged()
                    raise _translate(error) from error
                time.sleep(pause)
                pause = min(pause * 1.3, 0.002)
            else:
                if self._unlocked:
                    self._require_unchanged()
                return result

    def begin(self, durable: bool) -> None:
        if durable != self._durable:
            # In WAL mode NORMAL still keeps the database sound, and the next FULL commit syncs all that came before.
            self.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        self.execute("BEGIN IMMEDIATE")

    def roll_back(self) -> None:
        try:
            if not self._closed and self._driver.in_transaction:
                self.execute("ROLLBACK")
        except TurnlogError as error:
            logger.warning("closing a connection to %s that cannot roll back: %s", self._path, error)
            self.close()

    def may_have_committed(self, error: TurnlogError) -> bool:
        # The mark that commits is written last, so a failed write leaves no doubt. A failed sync does.
        return _code(error.__cause__) not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)

    def is_usable(self) -> bool:
        """Whether it can be used again. It cannot once the file was deleted or replaced, as writes would be lost."""
        try:
            return not (self._closed or self._unlocked) and os.path.samestat(os.stat(self._path), self._opened_on)
        except OSError:
            return False

    def close(self) -> None:
        """Close it. Never raises, and may be called twice."""
        with self._in_use, suppress(sqlite3.Error):
            self._closed = True
            self._driver.close()

    def _require_unchanged(self) -> None:
        if self._unlocked:
            now, then = stat_database(self._path), self._opened_on
            if (now.st_mtime_ns, now.st_size) != (then.st_mtime_ns, then.st_size):
                raise BackendError("the database changed while it was being read", hint="Try again")


def connect_read_only(path: str) -> SqliteConnection:
    """A connection that cannot write, and that leaves no -wal file where there was none.

    SQLite's locks for a WAL database live in files beside it. Where we may not make those, the connection goes without,
    and instead fails if the database changes under it.
    """
    if not os.path.exists(f"{path}-wal") and not os.path.exists(f"{path}-journal"):
        # No second look: without locks, SQLite would remove the journal of a writer that is just making the database.
        return SqliteConnection(path, _IMMUTABLE, unlocked=True)
    if os.path.exists(f"{path}-shm") or os.access(os.path.dirname(path), os.W_OK):
        return SqliteConnection(path, "mode=ro")
    return connect_without_locks(path)


def connect_without_locks(path: str) -> SqliteConnection:
    """A connection that only reads, and needs neither permission nor space to make a file."""
    if not _has_content(f"{path}-wal") and not _has_content(f"{path}-journal"):
        return SqliteConnection(path, _IMMUTABLE, unlocked=True)
    # Only in exclusive mode does SQLite index the -wal file in memory, and a read-only file cannot be locked that way.
    connection = SqliteConnection(path, f"mode=ro&vfs={'win32' if os.name == 'nt' else 'unix'}-none", unlocked=True)
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


def disk_full() -> DiskFullError:
    """The error for a write that has no room."""
    return DiskFullError(
        "the disk is full",
        hint="Free some space, as with `turnlog rm`, or copy the store to another disk with `turnlog copy`",
    )


def _has_content(path: str) -> bool:
    try:
        return os.path.getsize(path) > 0
    except OSError:
        return False


def _not_a_database() -> ConfigError:
    return ConfigError("it is not an SQLite database", hint="Check the location")


def _damaged() -> CorruptLogError:
    return CorruptLogError("the database file is damaged", hint="Restore it from a backup")


def stat_database(path: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise MissingStoreError from None
    except OSError as error:
        raise BackendError(f"the database cannot be opened: {error.strerror}") from error
    # SQLite takes a file of one byte for an empty database, and would write over it.
    if not stat.S_ISREG(status.st_mode) or status.st_size == 1:
        raise _not_a_database()
    return status


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _translate(error: sqlite3.Error) -> TurnlogError:
    if _code(error) == sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY:
        return DuplicateKeyError(f"SQLite failed: {error}")
    if _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE):
        return disk_full()
    match _code(error) & _PRIMARY_CODE:
        case sqlite3.SQLITE_NOTADB:
            return _not_a_database()
        case sqlite3.SQLITE_CORRUPT:
            return _damaged()
        case sqlite3.SQLITE_BUSY:
            return BackendError(f"another program has kept the database locked for {_BUSY_TIMEOUT_SECONDS} seconds")
    return BackendError(f"SQLite failed: {error}")


# A forked child inherits SQLite's record of which locks the process holds, but not the locks. Even its new connections
# would go by that record, and lose their writes when the parent closes its own. So the fork waits until no statement or
# write is under way, and the child closes every connection that it inherits.


def _pause_for_fork() -> None:
    files_lock.acquire()
    _paused_for_fork.extend(_connections)
    for connection in _paused_for_fork:
        connection._in_use.acquire()


def _resume_after_fork() -> None:
    while _paused_for_fork:
        _paused_for_fork.pop()._in_use.release()
    files_lock.release()


def _close_inherited() -> None:
    for connection in _paused_for_fork:
        connection.close()
    _resume_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_for_fork, after_in_parent=_resume_after_fork, after_in_child=_close_inherited)
