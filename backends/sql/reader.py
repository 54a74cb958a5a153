"""Reading one log, a page of blocks at a time.

A stored block never changes, so a reader needs no transaction and holds no connection between pages.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Self

from turnlog.backends.reader import LogReader, whole_rows
from turnlog.backends.records import StoredLog
from turnlog.backends.sql import statements
from turnlog.backends.sql.blocks import MAX_BLOCK_BYTES, Position, damaged, unpack
from turnlog.backends.sql.database import Database, Row, Statement
from turnlog.format.errors import CorruptLogError, WriteConflictError, error_context

# Small blocks are given out together, up to this size. It is also how far apart a reader's positions are.
_GROUP_BYTES = 64 << 10
_SKIP = re.compile(r"[0-9]{0,7}")
_plain_end = itemgetter(0)


class LogRow(NamedTuple):
    """A log and its header, in the order in which the statements select them."""

    plain_size: int
    checksum: int
    header_line: bytes
    log_id: int
    state: str
    backup_order: int
    stored_size: int
    modified: float
    version: int | None

    @property
    def end(self) -> Position:
        """The position after the last block."""
        return Position(self.log_id, self.plain_size, self.checksum)

    @property
    def name(self) -> str:
        """What users call the log when it is a backup."""
        return f"v{'x' if self.version is None else self.version}-{self.log_id & 0xFFFFFFFF:08x}"

    def describe(self, location: str) -> StoredLog:
        """The log as the contract describes it."""
        return StoredLog(self.name, self.version, location, self.stored_size, self.modified, self.end.revision)


_LOG_ID = LogRow._fields.index("log_id")


class RowPosition(NamedTuple):
    """The end of a row: `skip` bytes past the end of a block, since a block may end in the middle of a row."""

    block_end: Position
    skip: int = 0

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """The inverse of `str`. None for text that is not a position."""
        revision, _, skip = text.partition("+")
        block_end = Position.parse(revision)
        return cls(block_end, int(skip or 0)) if block_end and _SKIP.fullmatch(skip) else None

    def __str__(self) -> str:
        return f"{self.block_end.revision}+{self.skip}" if self.skip else self.block_end.revision


def labels_from(labels_json: str | None) -> dict[str, str]:
    """A session's labels, as the statements select them."""
    return {} if labels_json is None or labels_json == "{}" else json.loads(labels_json)


def open_log(
    database: Database,
    session_id: str,
    by_schema: Mapping[int, Statement],
    after: str | None = None,
    until: str | None = None,
    **which_log: Any,
) -> LogReader | None:
    """Open the log that `OPEN_LIVE_LOG` or `OPEN_LOG` finds, in one round trip. None if it finds none."""
    start = RowPosition.parse(after or "")
    offset = start.block_end.plain_size if start else 0
    stop = RowPosition.parse(until or "")
    page_end = offset + MAX_BLOCK_BYTES
    if stop and not stop.skip:
        page_end = min(page_end, stop.block_end.plain_size)
    with database.borrowed() as connection:
        rows = connection.rows(by_schema[connection.schema_version], after=offset, until=page_end, **which_log)
    return reader_from(database, session_id, rows, after, until)


def reader_from(
    database: Database, session_id: str, rows: Sequence[Row], after: str | None = None, until: str | None = None
) -> LogReader | None:
    """A reader for the rows that one of those statements has given for one log."""
    log_row = next((row for row in rows if row[_LOG_ID] is not None), None)
    if log_row is None:
        return None
    log, (checksum_at_start, labels_json) = LogRow._make(log_row[:-2]), log_row[-2:]
    page = sorted([row for row in rows if row[_LOG_ID] is None], key=_plain_end)
    del page[bisect_right(page, log.plain_size, key=_plain_end) :]
    reader = _SqlReader(database, session_id, log, page, RowPosition.parse(until or ""))
    reader.labels = labels_from(labels_json)
    if after is not None:
        reader.seek(RowPosition.parse(after), checksum_at_start)
    return reader


class _SqlReader(LogReader):
    def __init__(
        self, database: Database, session_id: str, log: LogRow, first_page: Sequence[Row], stop: RowPosition | None
    ) -> None:
        super().__init__(session_id, log.describe(database.location), log.header_line)
        self._database = database
        self._session_id = session_id
        self._page = first_page
        self._end = log.end
        self._read_to = Position.start(log.log_id, log.header_line)
        self._skip = 0
        self._stop_at = log.plain_size
        if stop and stop.block_end.log_id == log.log_id:
            self._stop_at = min(self._stop_at, stop.block_end.plain_size + stop.skip)
        self.position = self._read_to.revision

    def seek(self, start: RowPosition | None, stored_checksum: int | None) -> None:
        """Begin at a position, if it is one of this log's. `stored_checksum` is that of the block that ends there."""
        if start is not None:
            offset = start.block_end.plain_size
            known = (self._read_to, self._end, (self._end.log_id, offset, stored_checksum))
            if start.block_end in known and offset + start.skip <= self._end.plain_size:
                self._read_to, self._skip = start
                self.position = str(start)
                return
        raise WriteConflictError("the log was replaced since it was last read", hint="Read it again")

    def blocks(self) -> Iterator[bytes]:
        with error_context(self._session_id, self.log.location):
            try:
                unfinished_row = yield from whole_rows(self._pieces())
            except CorruptLogError:
                self._require_still_stored()
                raise
            if unfinished_row and self._read_to == self._end:
                raise CorruptLogError("the log ends in the middle of a row", hint="Restore it from a backup")

    def close(self) -> None:
        self._page = ()

    def _pieces(self) -> Iterator[bytes]:
        """The plain bytes, with `position` set to the last row that ends in each piece."""
        for start, plain in self._unpacked():
            skip = min(self._skip, len(plain))
            self._skip -= skip
            rows_end = plain.rfind(b"\n") + 1
            self.position = str(RowPosition(self._read_to) if rows_end == len(plain) else RowPosition(start, rows_end))
            yield plain[skip:]

    def _unpacked(self) -> Iterator[tuple[Position, bytes]]:
        """Each group of blocks, checked and decompressed, with the position at which it starts."""
        while self._read_to.plain_size < self._stop_at:
            page, self._page = self._page or self._fetch(), ()
            if not page:
                raise damaged(self._read_to, "a block is missing")
            done = 0
            while done < len(page) and self._read_to.plain_size < self._stop_at:
                group_end = max(done + 1, bisect_right(page, self._read_to.plain_size + _GROUP_BYTES, key=_plain_end))
                group, done = page[done:group_end], group_end
                try:
                    yield self._unpack(group)
                except CorruptLogError:
                    # Again, one by one, to give out the sound beginning and to say exactly where it ends.
                    for block in group:
                        yield self._unpack([block])
        if self._read_to.plain_size == self._end.plain_size and self._read_to != self._end:
            raise damaged(self._read_to, "it fails its checksum")

    def _unpack(self, group: Sequence[Row]) -> tuple[Position, bytes]:
        start, end = self._read_to, Position(self._end.log_id, group[-1][0], group[-1][1])
        plain = unpack(start, end, [block[2] for block in group])
        self._read_to = end
        return start, plain

    def _fetch(self) -> Sequence[Row]:
        """The next page: the blocks that end within the size of one full block, so one or thousands."""
        after = self._read_to.plain_size
        until = min(after + MAX_BLOCK_BYTES, self._end.plain_size)
        with self._database.borrowed() as connection:
            return connection.rows(statements.BLOCKS, log=self._end.log_id, after=after, until=until)

    def _require_still_stored(self) -> None:
        """Blocks that went with their log, between two pages, are not damage."""
        with self._database.borrowed() as connection:
            if not connection.rows(statements.LOG_EXISTS, log=self._end.log_id):
                raise WriteConflictError("the log was deleted while it was being read", hint="Read it again") from None
