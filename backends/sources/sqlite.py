"""Another program's SQLite database as a read-only store."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from turnlog.backends.reader import LogReader, blocks_of
from turnlog.backends.records import Entry
from turnlog.backends.sources.base import ReadOnlyBackend
from turnlog.backends.sql.database import Row, Statement
from turnlog.backends.sql.sqlite_file import SqliteConnection, connect_read_only
from turnlog.format.errors import ConfigError, CorruptLogError, SessionNotFoundError, error_context

ROWS_PER_FETCH = 256
BEFORE_ANY_KEY = -(2**63)

# Gives the lines of a log, and then returns its torn tail.
Lines = Generator[bytes, None, bytes]


class SqliteSource(ReadOnlyBackend):
    """Presents a database's sessions as logs. No connection stays open between calls, since the file is not ours."""

    kind: str  # What to call the database in a message.
    every_session: Statement  # Selects a row for each session.
    one_session: Statement  # Selects that row for the session whose id is `:session`.

    def __init__(self, path: str, location: str) -> None:
        self.location = location
        self._path = path

    @abstractmethod
    def header_line(self, session: Row) -> bytes:
        """The header of the session with this row."""

    @abstractmethod
    def entry(self, session: Row) -> Entry:
        """Describe the session with this row."""

    @abstractmethod
    def lines(self, connection: SqliteConnection, session: Row, after: str | None) -> Lines:
        """The session's lines after a revision. Raises `WriteConflictError` at once if the log was replaced."""

    def check(self, connection: SqliteConnection) -> None:
        """Refuse a database that this build cannot read."""

    def refusal(self) -> ConfigError:
        hint = "Copy it elsewhere with `turnlog copy`, and write there"
        return ConfigError(f"this is {self.kind}, which is only ever read", hint=hint, location=self.location)

    def exists(self) -> bool:
        with self._connected(None):
            return True

    def list(self) -> Sequence[Entry]:
        with self._connected(None) as connection:
            return [self.entry(row) for row in connection.rows(self.every_session)]

    def stat(self, session_id: str) -> Entry:
        with self._connected(session_id) as connection:
            return self.entry(self._find(connection, session_id))

    def read_live(self, session_id: str, after: str | None) -> LogReader:
        with ExitStack() as on_error:
            connection = on_error.enter_context(closing(connect_read_only(self._path)))
            connection.execute("BEGIN")  # The database's owner may change rows, so they are read from a snapshot.
            self.check(connection)
            session = self._find(connection, session_id)
            lines = self.lines(connection, session, after)
            reader = _Reader(self.entry(session), self.header_line(session), lines, connection)
            on_error.pop_all()
            return reader

    def close(self) -> None:
        pass

    def _find(self, connection: SqliteConnection, session_id: str) -> Row:
        for row in rows_by_id(connection, self.one_session, session_id):
            return row
        raise SessionNotFoundError("there is no such session")

    @contextmanager
    def _connected(self, session_id: str | None) -> Iterator[SqliteConnection]:
        with error_context(session_id, self.location), closing(connect_read_only(self._path)) as connection:
            self.check(connection)
            yield connection


class _Reader(LogReader):
    def __init__(self, entry: Entry, header_line: bytes, lines: Lines, connection: SqliteConnection) -> None:
        super().__init__(entry.id, entry.live, header_line)
        self._lines, self._connection = lines, connection

    def blocks(self) -> Iterator[bytes]:
        damage = None

        def sound_lines() -> Iterator[bytes]:
            nonlocal damage
            try:
                self.torn_tail = yield from self._lines
            except CorruptLogError as error:
                damage = error  # The lines before the damage come first, so that they can be salvaged.

        with error_context(self.header.id, self.log.location):
            yield from blocks_of(sound_lines())
            if damage:
                raise damage

    def close(self) -> None:
        self._connection.close()


def rows_by_id(connection: SqliteConnection, query: Statement, session_id: str) -> Sequence[Row]:
    """Run a query for `:session`. No row has an id with a lone surrogate, and the driver refuses to look for one."""
    is_storable = session_id.encode(errors="replace").decode() == session_id
    return connection.rows(query, session=session_id) if is_storable else []


def paged(connection: SqliteConnection, query: Statement, after: int, **parameters: Any) -> Iterator[Row]:
    """All rows of a query that gives one page at a time: the rows whose first column is above `:after`."""
    while rows := connection.rows(query, after=after, **parameters):
        yield from rows
        after = rows[-1][0]
