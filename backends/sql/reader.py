"""Reading one log from a snapshot of the database."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from turnlog.backends.reader import LogReader, whole_rows
from turnlog.backends.records import StoredLog
from turnlog.backends.sql import statements
from turnlog.backends.sql.blocks import MAX_BLOCK_BYTES, Position, damaged, unpack
from turnlog.backends.sql.database import Connection, Database, Row
from turnlog.format.errors import CorruptLogError, WriteConflictError, error_context


class LogRow(NamedTuple):
    """A log and its header, in the order in which the statements select them."""

    header_line: bytes
    log_id: int
    state: str
    backup_order: int
    plain_size: int
    stored_size: int
    checksum: int
    modified: float
    version: int | None

    @property
    def end(self) -> Position:
        return Position(self.log_id, self.plain_size, self.checksum)

    @property
    def name(self) -> str:
        return f"v{'x' if self.version is None else self.version}-{self.log_id & 0xFFFFFFFF:08x}"

    def describe(self, location: str) -> StoredLog:
        return StoredLog(self.name, self.version, location, self.stored_size, self.modified, self.end.revision)


def open_log(
    database: Database, session_id: str, find: Callable[[Connection], LogRow], after: str | None = None
) -> LogReader:
    with error_context(session_id, database.location):
        connection = database.take()
        try:
            connection.begin_reading()
            return _SqlReader(database, connection, session_id, find(connection), after)
        except BaseException:
            database.put_back(connection)
            raise


class _SqlReader(LogReader):
    def __init__(
        self, database: Database, connection: Connection, session_id: str, log: LogRow, after: str | None
    ) -> None:
        super().__init__(session_id, log.describe(database.location), log.header_line)
        self._database = database
        self._connection: Connection | None = connection
        self._session_id = session_id
        self._end = log.end
        self._position = Position.start(log.log_id, self.header_line)
        if after is not None and after != self._position.revision:
            self._position = self._locate(connection, after)
        # Most logs end within the first fetch, and their readers then hold no connection.
        self._fetched = self._fetch()

    def blocks(self) -> Iterator[bytes]:
        with error_context(self._session_id, self.log.location):
            if (yield from whole_rows(self._pieces())):
                raise CorruptLogError("the log ends in the middle of a row. Restore it from a backup")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            self._database.put_back(connection)

    def _locate(self, connection: Connection, revision: str) -> Position:
        position = Position.parse(revision)
        if position is None or (
            position != self._end
            and (
                position.log_id != self._end.log_id
                or connection.rows(statements.CHECKSUM_AT, log=position.log_id, at=position.plain_size)
                != [(position.checksum,)]
            )
        ):
            raise WriteConflictError("the log was replaced since it was last read. Read it again")
        return position

    def _fetch(self) -> list[Row]:
        """The next blocks: as many as hold the bytes of one full block, so one or thousands."""
        if self._connection is None:
            raise ValueError("the reader is closed")
        after = self._position.plain_size
        until = min(after + MAX_BLOCK_BYTES, self._end.plain_size)
        found = self._connection.rows(statements.BLOCKS, log=self._end.log_id, after=after, until=until)
        if not found or found[-1][0] == self._end.plain_size:
            self.close()
        return found

    def _pieces(self) -> Iterator[bytes]:
        while self._fetched:
            ends, checksums, stored = zip(*self._fetched, strict=True)
            end = Position(self._end.log_id, ends[-1], checksums[-1])
            try:
                yield unpack(self._position, end, stored)
                self._position = end
            except CorruptLogError:
                # Again, one by one, to give out the sound beginning and to say exactly where it ends.
                for plain_end, checksum, data in self._fetched:
                    end = Position(self._end.log_id, plain_end, checksum)
                    yield unpack(self._position, end, [data])
                    self._position = end
            self._fetched = [] if end.plain_size == self._end.plain_size else self._fetch()
        if self._position.plain_size != self._end.plain_size:
            raise damaged(self._position, "a block is missing")
        if self._position != self._end:
            raise damaged(self._position, "it fails its checksum")
