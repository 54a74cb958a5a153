"""Connections to an SQLite file, ours or anybody's.

Nothing here opens the file except through SQLite: closing any descriptor of it would drop this process's locks on it.
"""

import os
import sqlite3
import stat
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy.dialects import sqlite

from turnlog.backends.sql.database import Connection, MissingStoreError, Row
from turnlog.format.errors import BackendError, ConfigError, CorruptLogError, TurnlogError

_BUSY_TIMEOUT_SECONDS = 60
_NOT_A_DATABASE = "it is not an SQLite database. Check the location"
_DAMAGED = "the database file is damaged. Restore it from a backup"
_PRIMARY_CODE = 0xFF

# Held while a connection is opened, while a database file is made, and across a fork.
files_lock = threading.RLock()
_connections: "weakref.WeakSet[SqliteConnection]" = weakref.WeakSet()
_paused_for_fork: list["SqliteConnection"] = []


class Identity(NamedTuple):
    application_id: int
    schema_version: int
    has_tables: bool


class SqliteConnection(Connection):
    dialect = sqlite.dialect(paramstyle="named")

    def __init__(self, path: str, uri_options: str, *, unlocked: bool = False) -> None:
        self._path = path
        self._opened_on = _stat_database(path)
        self._unlocked = unlocked
        self._closed = False
        self._durable: bool | None = None
        self._at_work = threading.RLock()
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
        (row,) = self.rows(
            "SELECT application_id, user_version, EXISTS (SELECT 1 FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        return Identity._make(row)

    def send(self, sql: str, parameters: dict[str, Any]) -> tuple[list[Row], int]:
        # SQLite's own waiting sleeps for far longer than a write takes, and does not cover the switch to WAL.
        pause, deadline = 0.00005, time.monotonic() + _BUSY_TIMEOUT_SECONDS
        while True:
            try:
                with self._at_work:
                    cursor = self._driver.execute(sql, parameters)
                    result = cursor.fetchall(), cursor.rowcount
            except UnicodeDecodeError as error:  # SQLite's complaint quotes the damaged definition of a table.
                raise CorruptLogError(_DAMAGED) from error
            except sqlite3.Error as error:
                if _code(error) & _PRIMARY_CODE != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    self._require_unchanged()
                    raise _translate(error) from error
                time.sleep(pause)
                pause = min(pause * 1.3, 0.002)
            else:
                self._require_unchanged()
                return result

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[None]:
        with self._at_work, super().writing(durable=durable):
            yield

    def begin_reading(self) -> None:
        self.execute("BEGIN")

    def begin_writing(self, durable: bool) -> None:
        if durable != self._durable:
            # In WAL mode NORMAL still keeps the database sound, and the next FULL commit syncs all that came before.
            self.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        self.execute("BEGIN IMMEDIATE")

    def in_transaction(self) -> bool:
        return not self._closed and self._driver.in_transaction

    def may_have_committed(self, error: TurnlogError) -> bool:
        # The mark that commits is written last, so a failed write leaves no doubt. A failed sync does.
        return _code(error.__cause__) not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)

    def is_usable(self) -> bool:
        """Not once the file was deleted or replaced: what we wrote to the old one would be lost."""
        try:
            return not (self._closed or self._unlocked) and os.path.samestat(os.stat(self._path), self._opened_on)
        except OSError:
            return False

    def close(self) -> None:
        with self._at_work, suppress(sqlite3.Error):
            self._closed = True
            self._driver.close()

    def _require_unchanged(self) -> None:
        if self._unlocked:
            now, then = _stat_database(self._path), self._opened_on
            if (now.st_mtime_ns, now.st_size) != (then.st_mtime_ns, then.st_size):
                raise BackendError("the database changed while it was being read. Try again")


def connect_read_only(path: str) -> SqliteConnection:
    """A connection that cannot write, and that leaves no -wal file where there was none.

    SQLite's locks for a WAL database live in files beside it. Where we may not make those, the connection goes without,
    and instead fails if the database changes under it.
    """
    if not os.path.exists(f"{path}-wal") and not os.path.exists(f"{path}-journal"):
        return SqliteConnection(path, "immutable=1&mode=ro", unlocked=True)
    if os.path.exists(f"{path}-shm") or os.access(os.path.dirname(path), os.W_OK):
        return SqliteConnection(path, "mode=ro")
    # Only in exclusive mode does SQLite index the -wal file in memory, and a read-only file cannot be locked that way.
    connection = SqliteConnection(path, f"mode=ro&vfs={'win32' if os.name == 'nt' else 'unix'}-none", unlocked=True)
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


def _stat_database(path: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise MissingStoreError from None
    except OSError as error:
        raise BackendError(f"the database cannot be opened: {error.strerror}") from error
    # SQLite takes a file of one byte for an empty database, and would write over it.
    if not stat.S_ISREG(status.st_mode) or status.st_size == 1:
        raise ConfigError(_NOT_A_DATABASE)
    return status


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _translate(error: sqlite3.Error) -> TurnlogError:
    match _code(error) & _PRIMARY_CODE:
        case sqlite3.SQLITE_NOTADB:
            return ConfigError(_NOT_A_DATABASE)
        case sqlite3.SQLITE_CORRUPT:
            return CorruptLogError(_DAMAGED)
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
        connection._at_work.acquire()


def _resume_after_fork() -> None:
    while _paused_for_fork:
        _paused_for_fork.pop()._at_work.release()
    files_lock.release()


def _close_inherited() -> None:
    for connection in _paused_for_fork:
        connection.close()
    _resume_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_for_fork, after_in_parent=_resume_after_fork, after_in_child=_close_inherited)
