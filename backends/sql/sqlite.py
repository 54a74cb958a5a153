"""SQLite: a database in WAL mode, and beside it a folder with a file for each lock that is held."""

import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import itemgetter
from typing import Any, TypeVar

from turnlog.backends import osfiles
from turnlog.backends.contract import Monitor
from turnlog.backends.osfiles.network import network_file_system
from turnlog.backends.sql import migration, schema, sqlite_erase, statements
from turnlog.backends.sql.combiner import Combiner
from turnlog.backends.sql.database import (
    Connection,
    Database,
    DiskFullError,
    Locks,
    MissingStoreError,
    Row,
    UnknownOutcomeError,
    session_in_use,
    session_lock,
)
from turnlog.backends.sql.monitor import SqliteMonitor
from turnlog.backends.sql.sqlite_file import (
    DIALECT,
    Identity,
    SqliteConnection,
    connect_read_only,
    connect_without_locks,
    disk_full,
    files_lock,
    stat_database,
)
from turnlog.backends.sql.sqlite_reserve import Reserve
from turnlog.format.errors import BackendError, ConfigError, SessionLockedError, TurnlogError, error_context
from turnlog.format.limits import MIB

logger = logging.getLogger(__name__)

APPLICATION_ID = 0x544C4F47  # "TLOG"
_MOST_IDLE_CONNECTIONS = 20  # Opening one costs as much as twenty reads.

_Result = TypeVar("_Result")
_Write = tuple[Callable[[Connection], Any], bool]  # Some work, and whether it must be durable.


class SqliteDatabase(Database):
    """Keeps a few idle connections, and opens another when none is idle, so that no reader waits for a writer."""

    def __init__(self, path: str, location: str) -> None:
        super().__init__(location)
        self._path = path
        self._idle: list[SqliteConnection] = []  # Popping and appending are atomic, so threads need no lock.
        self._closed = False
        self._commits: Combiner[_Write, Any] = Combiner()
        self._locks_folder = f"{path}-locks"
        self._reserve = Reserve(path, self._locks_folder)
        self._has_written = False
        self._network = network_file_system(path)

    @contextmanager
    def borrowed(self, *, write: bool = False, create: bool = False) -> Iterator[SqliteConnection]:
        connection = self._take(write, create)
        try:
            yield connection
        finally:
            self._give_back(connection)

    def locks(self, create: bool) -> Locks:
        try:
            with self.borrowed(write=True, create=create):
                self._reserve.refill()
        except DiskFullError:
            # The claim may be for a delete, which has the reserve. Any other write will fail for the same reason.
            if create:
                raise
        return _FileLocks(self, self._locks_folder)

    def without_locks(self, session_key: str) -> Locks:
        return _WithoutLocks(self, self._locks_folder, session_key)

    def write(self, work: Callable[[Connection], _Result], durable: bool) -> _Result:
        """Do a little work in a transaction. Threads that wait for their turn share the next commit, and its sync."""
        result: _Result = self._commits.run((work, durable), self._commit)
        return result

    def _commit(self, writes: list[_Write]) -> list[Any]:
        """The result or the error of each write. One that fails does not take the others with it."""
        results: list[Any] = []
        has_begun, connection = False, self._take(write=True, create=False)
        try:
            with connection.writing(durable=True in map(itemgetter(1), writes)):
                has_begun = True
                return [work(connection) for work, _ in writes]
        except TurnlogError as error:
            if len(writes) == 1 or not has_begun or isinstance(error, UnknownOutcomeError):
                raise
        finally:
            self._give_back(connection)
        for write in writes:
            try:
                results += self._commit([write])
            except TurnlogError as error:
                results.append(error)
        return results

    def monitor(self) -> Monitor:
        return SqliteMonitor(self)

    def reserve_room(self, coming_bytes: int) -> None:
        self._reserve.refill(coming_bytes)

    def room_to_delete(self) -> AbstractContextManager[None]:
        # No checkpoint comes first. On a full disk it would grow the database into the space that was just freed.
        return self._reserve.released_if_needed()

    def erase_deleted(self) -> None:
        with self.borrowed(write=True) as connection:
            sqlite_erase.erase_deleted(connection)

    def purge(self) -> None:
        with self.borrowed(write=True) as connection:
            sqlite_erase.purge(connection)

    def close(self) -> None:
        self._closed = True
        while (connection := self._pop_idle()) is not None:
            connection.close()
        if self._has_written:
            self._has_written = False
            self._reserve.refill()

    def _take(self, write: bool, create: bool) -> SqliteConnection:
        """An idle connection or a new one, prepared as `borrowed` promises."""
        if write and self._network:
            raise ConfigError(
                f"it is on a network file system ({self._network}), where writing can corrupt an SQLite database",
                hint="Use a local disk, or PostgreSQL or S3 for several machines. `turnlog copy` can still read it",
                location=self.location,
            )
        while (connection := self._pop_idle()) is not None and not connection.is_usable():
            connection.close()
        if connection is not None and connection.is_ready_to_write:
            return connection
        with error_context(None, self.location):  # Whichever session was asked for, it is not the cause.
            connection = connection or self._connect(create)
            try:
                if connection.schema_version < schema.SCHEMA_VERSION:  # Another process may have migrated it since.
                    connection.schema_version = self._schema_version(connection.identify())
                if connection.schema_version == 0 and not create:
                    raise MissingStoreError
                if write:
                    self._prepare_to_write(connection)
            except BaseException:
                connection.close()
                raise
        return connection

    def _give_back(self, connection: SqliteConnection) -> None:
        if self._closed or len(self._idle) >= _MOST_IDLE_CONNECTIONS:
            connection.close()
        else:
            self._idle.append(connection)

    def _pop_idle(self) -> SqliteConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _connect(self, create: bool) -> SqliteConnection:
        if create:
            self._make_file()
        stat_database(self._path)  # A file that is made a moment later must not pass for one that is not writable.
        try:
            if self._network or not self._is_writable():
                return self._recognised(connect_read_only(self._path))
            if os.path.exists(f"{self._path}-wal"):
                # A connection that can write would, on closing, fold that file into a database that may not be ours.
                self._recognised(SqliteConnection(self._path, "mode=ro")).close()
            # Readers too get one that can write, since only such a one clears away the -wal and -shm files after it.
            return self._recognised(sqlite_erase.ErasingConnection(self._path, "mode=rw"))
        except DiskFullError:
            logger.info("reading %s without locks, since the disk has no room for them", self.location)
            return self._recognised(connect_without_locks(self._path))

    def _recognised(self, connection: SqliteConnection) -> SqliteConnection:
        """Note the connection's schema version, or close it if the database is not one that we can use."""
        try:
            connection.schema_version = self._schema_version(connection.identify())
            # Even a reader checkpoints when it closes. A plain sync on macOS stops at the drive's cache.
            connection.execute("PRAGMA fullfsync = ON")
        except BaseException:
            connection.close()
            raise
        return connection

    def _schema_version(self, identity: Identity) -> int:
        """The version of a turnlog store, or 0 for an empty database. Anything else is refused."""
        if identity.application_id == APPLICATION_ID and identity.schema_version > 0:
            schema.require_known_schema(identity.schema_version, self.location)
            return identity.schema_version
        if any(identity):
            raise ConfigError(
                "it is the SQLite database of another program, not a turnlog store", hint="Check the location"
            )
        return 0

    def _prepare_to_write(self, connection: SqliteConnection) -> None:
        if not isinstance(connection, sqlite_erase.ErasingConnection):
            if self._is_writable():
                raise disk_full()
            raise ConfigError("the database or its folder is read-only", hint="Check their permissions")
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute(f"PRAGMA journal_size_limit = {8 * MIB}")
        if connection.schema_version == 0:
            connection.execute("PRAGMA auto_vacuum = FULL")
        connection.execute("PRAGMA journal_mode = WAL")  # Not only when new: VACUUM INTO makes a copy without it.
        if connection.schema_version < schema.SCHEMA_VERSION or not sqlite_erase.has_erasing_tables(connection):
            self._migrate(connection)
        try:
            sqlite_erase.empty_queued_blocks(connection)
        except BackendError as error:
            logger.warning("an interrupted delete in %s is not yet finished: %s", self.location, error)
        connection.is_ready_to_write = self._has_written = True

    def _migrate(self, connection: SqliteConnection) -> None:
        """Make the store, or bring it to the current schema."""
        with connection.writing():
            version = self._schema_version(connection.identify())  # Another process may have been quicker.
            if version < schema.SCHEMA_VERSION:
                logger.info("bringing %s from schema %d to %d", self.location, version, schema.SCHEMA_VERSION)
                for statement in (*migration.steps(version, DIALECT), "DROP TRIGGER IF EXISTS turnlog_log_changed"):
                    connection.execute(statement)
                if version < schema.LABELS_SINCE:
                    sqlite_erase.create_waste_counter(connection, migrating=version > 0)
                connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {schema.SCHEMA_VERSION}")
            if not sqlite_erase.has_erasing_tables(connection):
                sqlite_erase.create_erasing_tables(connection)
        connection.schema_version = schema.SCHEMA_VERSION

    def _is_writable(self) -> bool:
        return os.access(self._path, os.W_OK) and os.access(os.path.dirname(self._path), os.W_OK)

    def _make_file(self) -> None:
        """Make the file ourselves, as SQLite would let everybody read it. The -wal and -shm files get its mode."""
        if os.path.exists(self._path):
            return
        with osfiles.os_errors("make the database"):
            osfiles.make_root(os.path.dirname(self._path))
            with files_lock, suppress(FileExistsError):
                os.close(osfiles.open_file(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY))


class _FileLocks(Locks):
    """A locked file for each name."""

    def __init__(self, database: SqliteDatabase, folder: str) -> None:
        self._database = database
        self._folder = folder
        self._held: dict[str, osfiles.Lock] = {}
        self._process = os.getpid()

    def lock_session(self, session_key: str) -> Sequence[Row] | None:
        # Not at exit, when a writer may still be at work. The system frees the locks then.
        weakref.finalize(self, _release_files, self._held, self._process).atexit = False
        if not self.try_acquire(session_lock(session_key)):
            return None

        def look(connection: Connection) -> Sequence[Row]:
            return connection.rows(statements.CLAIMED_SESSION, key=session_key)

        try:
            return self.write(look)  # So it follows an append that has just found the lock free.
        except DiskFullError:
            with self._database.borrowed() as connection:
                return look(connection)

    def try_acquire(self, name: str) -> bool:
        with osfiles.os_errors("lock the session"):
            osfiles.make_folder(self._folder, owner_of=self._folder.removesuffix("-locks"))
            try:
                self._held[name] = osfiles.Lock(self._path_of(name))
            except SessionLockedError:
                return False
        return True

    def is_held(self, name: str) -> bool:
        if not self.try_acquire(name):
            return True
        self.release(name)  # Which also removes the file that a dead holder has left.
        return False

    def release(self, name: str) -> None:
        if lock := self._held.pop(name, None):
            osfiles.remove_and_release(lock)

    def release_all(self) -> None:
        _release_files(self._held, self._process)

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[Connection]:
        with self._database.borrowed(write=True) as connection, connection.writing(durable=durable):
            yield connection

    def write(self, work: Callable[[Connection], _Result], *, durable: bool = True) -> _Result:
        return self._database.write(work, durable)

    def _path_of(self, name: str) -> str:
        return f"{self._folder}{os.sep}{osfiles.digest(name)[:32]}"


class _WithoutLocks(_FileLocks):
    """Looks at the session's lock from within each durable transaction."""

    def __init__(self, database: SqliteDatabase, folder: str, session_key: str) -> None:
        super().__init__(database, folder)
        self._lock_file = self._path_of(session_lock(session_key))

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[Connection]:
        with super().writing(durable=durable) as connection:
            if osfiles.is_locked(self._lock_file):
                raise session_in_use()
            yield connection

    def write(self, work: Callable[[Connection], _Result], *, durable: bool = True) -> _Result:
        if not durable:
            self._database.reserve_room(0)  # Otherwise each claim does it. A checkpoint marks some growth.
            return super().write(work, durable=False)
        # Raised afterwards, so that the shared transaction need not be undone.
        done = super().write(lambda connection: [] if osfiles.is_locked(self._lock_file) else [work(connection)])
        if not done:
            raise session_in_use()
        return done[0]


def _release_files(held: dict[str, osfiles.Lock], owner_process: int) -> None:
    """Release a claim's locks. A forked child leaves them alone, since they are still its parent's."""
    if os.getpid() == owner_process:
        while held:
            osfiles.remove_and_release(held.popitem()[1])
