"""What the SQL backend needs from a database: connections, transactions and locks."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import ClauseElement, Dialect, Update

from turnlog.backends.contract import Backend, Batch, Monitor
from turnlog.backends.sql import statements
from turnlog.format.errors import BackendError, ConfigError, TurnlogError, WriteConflictError

Statement = ClauseElement | str
Row = Sequence[Any]
_Result = TypeVar("_Result")


class MissingStoreError(ConfigError):
    """Nothing has been stored at this location yet."""

    def __init__(self, finding: str = "there is no store here", *, location: str | None = None) -> None:
        super().__init__(finding, hint="Check the location", location=location)


class UnknownOutcomeError(BackendError):
    """A commit failed in a way that leaves open whether it took effect."""


class DiskFullError(BackendError):
    """SQLite has no room for the database, or for one of the files that it keeps beside it."""


class DuplicateKeyError(BackendError):
    """An insert met a row with the same key."""


def unknown_outcome(error: TurnlogError) -> UnknownOutcomeError:
    """The error to raise when `error` may have come before or after a commit."""
    return UnknownOutcomeError(
        f"{error.finding}. The write is stored whole or not at all, but it is not known which",
        hint="Open the session again to see",
    )


def session_in_use() -> WriteConflictError:
    """The error for a write without a lock that meets another writer's lock."""
    return WriteConflictError("another writer has the session open, so nothing was written")


def require_same_line(read_back: bytes, written: bytes) -> None:
    if read_back != written:
        raise BackendError("what was just written does not read back the same", hint="Check the storage")


def session_lock(session_key: str) -> str:
    """The name of a session's lock."""
    return f"session {session_key}"


class NewSession(NamedTuple):
    """The rows of a session whose log has only a header, by column."""

    session: dict[str, Any]
    log: dict[str, Any]
    header: dict[str, Any]
    labels: list[dict[str, Any]]


class Connection(ABC):
    """Runs statements for one thread at a time, and raises only `TurnlogError`.

    Outside `writing`, each statement is a transaction of its own.
    """

    dialect: Dialect
    _in_use: AbstractContextManager[Any] = nullcontext()  # Held for the length of a transaction.
    # Named with every table, so that PostgreSQL's search path can never lead to another store.
    schema_name: str | None = None
    schema_version = 0  # Of the store that it leads to. 0 until that is known.

    def run(self, statement: Statement, parameters: dict[str, Any]) -> tuple[Sequence[Row], int]:
        """Run a statement, and return its rows and the number of rows that it changed."""
        if isinstance(statement, str):
            return self.send(statement, parameters)
        sql, constants = _compile(statement, self.dialect, self.schema_name)
        return self.send(sql, constants | parameters if constants else parameters)

    def rows(self, statement: Statement, /, **parameters: Any) -> Sequence[Row]:
        """Run a query and return all of its rows."""
        return self.run(statement, parameters)[0]

    def execute(self, statement: Statement, /, **parameters: Any) -> int:
        """Run a statement and return the number of rows that it changed."""
        return self.run(statement, parameters)[1]

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[None]:
        """A transaction. One that is not `durable` skips the sync, so a crash of the machine may undo it."""
        with self._in_use:
            try:
                self.begin(durable)
                yield
                try:
                    self.commit()
                except TurnlogError as error:
                    if durable and self.may_have_committed(error):
                        raise unknown_outcome(error) from error
                    raise
            except BaseException:
                self.roll_back()
                raise

    def commit(self) -> None:
        """Commit the transaction."""
        self.execute("COMMIT")

    def destroy_blocks(self, log_id: int) -> None:
        """Remove the blocks of a log, within a transaction. Call `Database.erase_deleted` after the commit."""
        self.execute(statements.DELETE_BLOCKS, log=log_id)

    def destroy_tails(self, session_key: str) -> None:
        """Remove the saved tails of a session, in the same way."""
        self.execute(statements.DELETE_TAILS, key=session_key)

    @abstractmethod
    def send(self, sql: str, parameters: dict[str, Any]) -> tuple[Sequence[Row], int]:
        """Do the work of `run` for SQL text."""

    @abstractmethod
    def begin(self, durable: bool) -> None:
        """Begin a transaction that writes."""

    @abstractmethod
    def roll_back(self) -> None:
        """Undo the transaction, if there is one. Never raises."""

    @abstractmethod
    def may_have_committed(self, error: TurnlogError) -> bool:
        """Whether a commit that raised this error may still have taken effect."""


class Locks(ABC):
    """The named locks of one claim, and the way to write under them.

    They are freed when the process dies, and when this object is dropped.
    """

    # False if the database offers no locks. Taking one then always succeeds, and writers race at their writes.
    are_exclusive = True

    @abstractmethod
    def lock_session(self, session_key: str) -> Sequence[Row] | None:
        """Take a session's lock and return the rows of `statements.CLAIMED_SESSION`. None if another claim has it."""

    @abstractmethod
    def try_acquire(self, name: str) -> bool:
        """Take a lock without waiting. False if another claim has it."""

    @abstractmethod
    def is_held(self, name: str) -> bool:
        """Whether any claim has this lock now. Asking may briefly keep others from taking it."""

    @abstractmethod
    def release(self, name: str) -> None:
        """Give up one lock, if this claim has it. Never raises."""

    @abstractmethod
    def release_all(self) -> None:
        """Give up every lock. Never raises."""

    @abstractmethod
    def writing(self, *, durable: bool = True) -> AbstractContextManager[Connection]:
        """A transaction. Raises `BackendError` if the locks have been lost."""

    def check(self) -> None:  # noqa: B027
        """Raise `BackendError` if the locks have been lost. Locks on files cannot be."""

    def write(self, work: Callable[[Connection], _Result], *, durable: bool = True) -> _Result:
        """Do a little work in a transaction, which the work of other threads may share."""
        with self.writing(durable=durable) as connection:
            return work(connection)

    def append_block(self, advance: Update, parameters: dict[str, Any]) -> bool:
        """Run a form of `ADVANCE_LOG`, and `ADD_BLOCK`, durably and atomically. False if the log is not as expected."""

        def append(connection: Connection) -> bool:
            is_untimed = advance is statements.ADVANCE_LOG and parameters["time"] is None
            for statement in (statements.ADVANCE_UNTIMED_LOG, advance) if is_untimed else (advance,):
                if connection.run(statement, parameters)[1]:
                    connection.run(statements.ADD_BLOCK, parameters)
                    return True
            return False

        return self.write(append)

    def add_session(self, new: NewSession) -> None:
        """Add the rows durably and atomically, and read the header back. `DuplicateKeyError` if the id is taken."""

        def add(connection: Connection) -> None:
            connection.run(statements.ADD_SESSION, new.session)
            connection.run(statements.ADD_LOG, new.log)
            connection.run(statements.ADD_HEADER, new.header)
            for label in new.labels:
                connection.run(statements.ADD_LABEL, label)
            require_same_line(connection.rows(statements.HEADER_LINE, log=new.log["log_id"])[0][0], new.header["line"])

        self.write(add)

    def save_checkpoint(self, parameters: dict[str, Any], checkpoint: bytes | None) -> None:
        """Run `SET_LAST_ACTIVE` without a sync and, if the log is as it expects, store the checkpoint, if any."""

        def save(connection: Connection) -> None:
            if connection.execute(statements.SET_LAST_ACTIVE, **parameters) and checkpoint is not None:
                connection.execute(statements.DELETE_CHECKPOINT, log=parameters["log"])
                connection.execute(statements.ADD_CHECKPOINT, log_id=parameters["log"], data=checkpoint)

        self.write(save, durable=False)


class Database(ABC):
    """One store's database. Threads share it, and nobody keeps a connection between calls."""

    def __init__(self, location: str) -> None:
        self.location = location

    def other_owner(self) -> str | None:
        """The role that owns the store's tables, unless that is ours."""
        return None

    @abstractmethod
    def borrowed(self, *, write: bool = False, create: bool = False) -> AbstractContextManager[Connection]:
        """Lend a connection for a few statements. Do not borrow a second one meanwhile: the pool is bounded.

        With `write`, a store of an earlier schema is migrated first. A missing store is a `MissingStoreError`, unless
        `create` is set as well.
        """

    @abstractmethod
    def locks(self, create: bool) -> Locks:
        """An empty set of locks for a new claim. The store is migrated, or made, as for `borrowed(write=True)`."""

    @abstractmethod
    def without_locks(self, session_key: str) -> Locks:
        """The way to write without a lock. A durable write raises `session_in_use` while the session's lock is held."""

    def monitor(self) -> Monitor | None:
        """See `Index.monitor`."""
        return None

    def creating(self, backend: Backend, ids: Collection[str]) -> Batch | None:
        """See `Batches.creating`. `backend` is the one that has this database."""
        return None

    def reserve_room(self, coming_bytes: int) -> None:  # noqa: B027
        """Set aside the disk space for `room_to_delete`, before the store grows by this much."""

    def room_to_delete(self) -> AbstractContextManager[None]:
        """Surrounds a delete and its `erase_deleted`, which may then use disk space that other writes may not."""
        return nullcontext()

    def erase_deleted(self) -> None:  # noqa: B027 (a server's files are not ours to change)
        """Remove what has been deleted from the database's files. Raises `BackendError` if some of it remains."""

    def purge(self) -> None:  # noqa: B027
        """The same, and also the stray copies of headers and manifests. Its cost grows with the store."""

    @abstractmethod
    def close(self) -> None:
        """Close the idle connections. May be called twice."""


def refuse_options(options: Mapping[str, Any], location: str) -> None:
    """Raise `ConfigError` for any option, since an SQL store has none."""
    if options:
        raise ConfigError(f"unknown option {next(iter(options))!r}: an SQL store has none", location=location)


# SQLAlchemy only compiles the statements, once each. Running them through its engine added about 160 µs to an append
# on SQLite, which takes 60 to 260 µs without it (benchmarks/sqlite_engine.py).
@functools.lru_cache(maxsize=4096)
def _compile(statement: ClauseElement, dialect: Dialect, schema_name: str | None) -> tuple[str, dict[str, Any]]:
    """The SQL, and the values of those parameters that the statement itself supplies."""
    schemas: dict[str, Any] = {}
    if schema_name:
        schemas = {"schema_translate_map": {None: schema_name}, "render_schema_translate": True}
    compiled = statement.compile(dialect=dialect, **schemas)
    constants = {name: value for name, value in (compiled.params or {}).items() if value is not None}
    # Without parameters psycopg takes the text as it is, so it must not have the escapes meant for that step.
    return str(compiled) if compiled.params else str(compiled).replace("%%", "%"), constants
