"""SQLite: a database in WAL mode, and beside it a folder with a file for each lock that is held."""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, suppress
from typing import Any

from turnlog.backends import osfiles
from turnlog.backends.contract import Backend
from turnlog.backends.sql import retired, schema
from turnlog.backends.sql.backend import SqlBackend
from turnlog.backends.sql.database import Connection, Database, Locks, MissingStoreError, refuse_options
from turnlog.backends.sql.sqlite_file import SqliteConnection, connect_read_only, files_lock
from turnlog.format.errors import BackendError, ConfigError, SessionLockedError, TurnlogError
from turnlog.format.limits import MIB

APPLICATION_ID = 0x544C4F47  # "TLOG"
_URL = re.compile(r"sqlite(?:\+pysqlite)?:///([^\0]+)", re.IGNORECASE)


def open_sqlite(url: str, options: Mapping[str, Any]) -> Backend:
    """The path is taken literally: `?`, `#` and `%` mean nothing special in it."""
    match = _URL.fullmatch(url)
    if match is None or match[1] == ":memory:":
        raise ConfigError(f"{url!r} names no file. Write sqlite:///relative/path.db or sqlite:////absolute/path.db")
    path = os.path.abspath(os.path.expanduser(match[1]))
    location = f"sqlite:///{path}"
    refuse_options(options, location)
    # As SQLite does, so that every name of the file leads to the same -wal file and the same locks.
    path = os.path.realpath(path)
    # Whatever is wrong with the file comes up again at its first use.
    with suppress(TurnlogError), closing(connect_read_only(path)) as connection:
        if connection.identify().application_id == retired.APPLICATION_ID:
            return retired.RetiredBackend(path, location)
    return SqlBackend(_SqliteDatabase(path, location))


class _SqliteDatabase(Database):
    def __init__(self, path: str, location: str) -> None:
        super().__init__(location)
        self._path = path

    def connect(self, create: bool) -> Connection:
        if create:
            self._make_file()
        writable = self._is_writable()
        if writable and os.path.exists(f"{self._path}-wal"):
            # A connection that can write would, on closing, fold that file into a database that may not be ours.
            with closing(SqliteConnection(self._path, "mode=ro")) as connection:
                self._recognise(connection)
        # Readers too get one that can write, since only such a one clears away the -wal and -shm files after it.
        connection = SqliteConnection(self._path, "mode=rw") if writable else connect_read_only(self._path)
        try:
            if not self._recognise(connection):
                if not create:
                    raise MissingStoreError
                self._create(connection)
            connection.execute("PRAGMA fullfsync = ON")  # A plain sync on macOS stops at the drive's cache.
            connection.execute(f"PRAGMA journal_size_limit = {8 * MIB}")
        except BaseException:
            connection.close()
            raise
        return connection

    def locks(self, create: bool) -> Locks:
        self.put_back(self.take(create))
        if not self._is_writable():
            raise ConfigError("the database or its folder is read-only. Check their permissions")
        return _FileLocks(self, f"{self._path}-locks")

    def give_space_back(self, connection: Connection) -> None:
        # The file shrinks only at a checkpoint. This kind does what it can without waiting for readers.
        with suppress(TurnlogError):
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def _is_writable(self) -> bool:
        return os.access(self._path, os.W_OK) and os.access(os.path.dirname(self._path), os.W_OK)

    def _make_file(self) -> None:
        """SQLite would let everybody read it. The -wal and -shm files take their mode from this one."""
        if os.path.exists(self._path):
            return
        with osfiles.os_errors("make the database"):
            osfiles.make_root(os.path.dirname(self._path))
            with files_lock, suppress(FileExistsError):
                os.close(osfiles.open_file(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY))

    def _recognise(self, connection: SqliteConnection) -> bool:
        """True for a store, False for an empty database."""
        identity = connection.identify()
        if identity.application_id == APPLICATION_ID:
            schema.require_known_schema(identity.schema_version, self.location)
            return True
        if any(identity):
            raise ConfigError("it is the SQLite database of another program, not a turnlog store. Check the location")
        return False

    def _create(self, connection: SqliteConnection) -> None:
        connection.execute("PRAGMA auto_vacuum = FULL")
        connection.execute("PRAGMA journal_mode = WAL")
        with connection.writing():
            if not self._recognise(connection):  # Another process may have been quicker.
                for statement in schema.CREATE_SCHEMA:
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {schema.SCHEMA_VERSION}")


class _FileLocks(Locks):
    def __init__(self, database: Database, folder: str) -> None:
        self._database = database
        self._folder = folder
        self._held: list[osfiles.Lock] = []
        self._process = os.getpid()

    def try_acquire(self, name: str) -> bool:
        path = os.path.join(self._folder, osfiles.digest(name)[:32])
        with osfiles.os_errors("lock the session"):
            osfiles.make_folder(self._folder)
            try:
                self._held.append(osfiles.Lock(path))
            except SessionLockedError:
                return False
        return True

    def connection(self) -> AbstractContextManager[Connection]:
        if os.getpid() != self._process:
            raise BackendError("the session was opened for writing by another process. Open it again in this one")
        return self._database.borrowed()

    def release_all(self) -> None:
        for lock in self._held:
            if os.getpid() == self._process:
                with suppress(OSError):
                    lock.remove()
            lock.release()
