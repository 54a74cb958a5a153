"""What the backend needs from a database: connections, transactions and locks.

Statements are SQLAlchemy Core, compiled once for each dialect and run on the driver's own connection. Going through an
`Engine` costs ten times what SQLite takes for an append, and its pool cannot make SQLite safe across a fork.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

from sqlalchemy import ClauseElement, Dialect

from turnlog.format.errors import BackendError, ConfigError, TurnlogError, error_context

Statement = ClauseElement | str
Row = tuple[Any, ...]

_MOST_IDLE_CONNECTIONS = 4


class MissingStoreError(ConfigError):
    def __init__(
        self, reason: str = "there is no store here. Check the location", *, location: str | None = None
    ) -> None:
        super().__init__(reason, location=location)


class UnknownOutcomeError(BackendError):
    """A COMMIT failed in a way that leaves open whether it took effect."""


class Connection(ABC):
    """Outside any transaction unless asked, and used by one thread at a time. Raises only `TurnlogError`."""

    dialect: ClassVar[Dialect]

    def rows(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        return self._run(statement, parameters)[0]

    def execute(self, statement: Statement, /, **parameters: Any) -> int:
        """Returns the number of rows changed."""
        return self._run(statement, parameters)[1]

    def _run(self, statement: Statement, parameters: dict[str, Any]) -> tuple[list[Row], int]:
        if isinstance(statement, str):
            return self.send(statement, parameters)
        sql, constants = _compile(statement, self.dialect)
        return self.send(sql, constants | parameters)

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[None]:
        """A transaction. One that is not durable becomes so with the next one that is."""
        try:
            self.begin_writing(durable)
            yield
            try:
                self.execute("COMMIT")
            except TurnlogError as error:
                if durable and self.may_have_committed(error):
                    raise UnknownOutcomeError(
                        f"{error.reason}. The write is stored whole or not at all, but it is not known which: "
                        "open the session again to see"
                    ) from error
                raise
        except BaseException:
            self.roll_back()
            raise

    def roll_back(self) -> None:
        """End the transaction, if there is one. Never raises."""
        try:
            if self.in_transaction():
                self.execute("ROLLBACK")
        except TurnlogError:
            self.close()

    @abstractmethod
    def send(self, sql: str, parameters: dict[str, Any]) -> tuple[list[Row], int]: ...

    @abstractmethod
    def begin_reading(self) -> None:
        """Begin a transaction that sees one snapshot and holds up no writer."""

    @abstractmethod
    def begin_writing(self, durable: bool) -> None: ...

    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    def may_have_committed(self, error: TurnlogError) -> bool: ...

    @abstractmethod
    def is_usable(self) -> bool:
        """Whether it still leads to the store, after lying idle."""

    @abstractmethod
    def close(self) -> None:
        """Never raises, and may be called twice."""


class Locks(ABC):
    """The named locks of one claim. They exclude every other claim, and die with the process."""

    @abstractmethod
    def try_acquire(self, name: str) -> bool: ...

    @abstractmethod
    def connection(self) -> AbstractContextManager[Connection]:
        """A connection on which writing is covered by the locks."""

    @abstractmethod
    def release_all(self) -> None:
        """Never raises. The last call on this object."""


class Database(ABC):
    """Keeps a few idle connections, and opens another whenever none is idle: nobody ever waits for one."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._idle: list[Connection] = []  # Popping and appending are atomic, so threads need no lock.
        self._closed = False

    @abstractmethod
    def connect(self, create: bool) -> Connection:
        """A new connection to a store of a known schema. `MissingStoreError` if there is none, unless `create`."""

    @abstractmethod
    def locks(self, create: bool) -> Locks:
        """An empty set of locks on the store, which is checked or made as by `connect`."""

    def give_space_back(self, connection: Connection) -> None:  # noqa: B027 (a server sees to that itself)
        """Called after logs were destroyed. Never raises."""

    def take(self, create: bool = False) -> Connection:
        while (connection := self._pop_idle()) is not None:
            if connection.is_usable():
                return connection
            connection.close()
        with error_context(None, self.location):  # Whichever session was asked for, it is not the cause.
            return self.connect(create)

    def put_back(self, connection: Connection) -> None:
        connection.roll_back()
        if self._closed or len(self._idle) >= _MOST_IDLE_CONNECTIONS:
            connection.close()
        else:
            self._idle.append(connection)

    @contextmanager
    def borrowed(self) -> Iterator[Connection]:
        connection = self.take()
        try:
            yield connection
        finally:
            self.put_back(connection)

    def close(self) -> None:
        self._closed = True
        while (connection := self._pop_idle()) is not None:
            connection.close()

    def _pop_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


def refuse_options(options: Mapping[str, Any], location: str) -> None:
    if options:
        raise ConfigError(f"unknown option {next(iter(options))!r}: an SQL store has none", location=location)


@functools.cache
def _compile(statement: ClauseElement, dialect: Dialect) -> tuple[str, dict[str, Any]]:
    """The SQL, and the values of those parameters that the statement itself supplies."""
    compiled = statement.compile(dialect=dialect)
    return str(compiled), {name: value for name, value in (compiled.params or {}).items() if value is not None}
