"""Fetching the two ends and the checkpoints of several live logs with one statement, for a page of `find`."""

import functools
import json
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter

from turnlog.backends.contract import Checkpoints, Claim
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry
from turnlog.backends.sql.blocks import Position
from turnlog.backends.sql.database import Connection, Database, Row
from turnlog.backends.sql.reader import LogRow, RowPosition, reader_from
from turnlog.backends.sql.schema import LABELS_SINCE
from turnlog.format.errors import error_context

_WHOLE_LOG_BYTES = 16 << 10  # As stored.
_START_BYTES = 4 << 10
_END_BYTES = 24 << 10  # In a chat, more than lies between two checkpoints.
_HEADER, _CHECKPOINT = -1, -2  # In the place of a block's `plain_end`.
_plain_end = itemgetter(0)

# A range of blocks reaches up to the block in which its last byte lies. Its parts are the same in both databases.
_ROWS_OF_RANGE = """
    SELECT log_id, plain_end, checksum, CAST(data AS {bytes}) FROM {each}{schema}turnlog_blocks
    WHERE log_id = asked.id AND plain_end > asked.first AND plain_end <= (
        SELECT min(plain_end) FROM {schema}turnlog_blocks WHERE log_id = asked.id AND plain_end >= asked.last)
    UNION ALL SELECT log_id, -1, 0, CAST(line AS {bytes}) FROM {each}{schema}turnlog_headers
    WHERE log_id = asked.id AND asked.first = 0
    UNION ALL SELECT log_id, -2, 0, CAST(data AS {bytes}) FROM {each}{schema}turnlog_checkpoints
    WHERE log_id = asked.id AND asked.first = 0
"""
_SQLITE = """
    WITH asked AS (
        SELECT json_extract(value, '$.id') AS id, json_extract(value, '$.first') AS first,
            json_extract(value, '$.last') AS last
        FROM json_each(:ranges))
""" + _ROWS_OF_RANGE.format(each="asked CROSS JOIN ", schema="", bytes="BLOB")
# `OFFSET 0` keeps the planner from joining whole tables.
_POSTGRES = """
    SELECT found.* FROM json_to_recordset(%(ranges)s::json) AS asked (id bigint, first bigint, last bigint),
    LATERAL ({rows} OFFSET 0) AS found
"""


class _Ends:
    """What was fetched of one log."""

    def __init__(self, entry: Entry, end: Position, rows: Sequence[Row]) -> None:
        by_end = {row[0]: row for row in rows}
        self.checkpoint: bytes | None = by_end.pop(_CHECKPOINT, [None] * 3)[2]
        header_line, live = by_end.pop(_HEADER)[2], entry.live
        self.log = LogRow(*end[1:], header_line, end.log_id, "live", 0, live.size, live.modified, live.version)
        self._blocks = sorted(by_end.values(), key=_plain_end)
        self._labels_json = json.dumps(dict(entry.labels))
        # Blocks may be missing after the first range, up to the first block of the second.
        ranges = _ranges(entry, end)
        self._gap = bisect_left(self._blocks, ranges[0][1], key=_plain_end) + 1 if ranges[1:] else 0

    def rows_after(self, offset: int) -> list[Row] | None:
        """The rows that `OPEN_LIVE_LOG` would give, with fewer blocks. None if no fetched block ends at the offset."""
        first = bisect_right(self._blocks, offset, key=_plain_end)
        before = self._blocks[first - 1] if first else (0, None)
        if before[0] != offset:
            return None
        page = self._blocks[first : self._gap if first <= self._gap and self._gap else None]
        return [(*self.log, before[1], self._labels_json), *((*block, None) for block in page)]


class FetchedEnds(Checkpoints):
    """Serves what it has from memory, as it was at the entries' revisions, and anything else from the store."""

    def __init__(self, database: Database, store: Checkpoints, entries: Sequence[Entry]) -> None:
        self._database, self._store = database, store
        wanted = [(entry, end) for entry in entries if (end := Position.parse(entry.live.revision))]
        ranges = [{"id": end.log_id, "first": a, "last": b} for entry, end in wanted for a, b in _ranges(entry, end)]
        rows_by_log = defaultdict(list)
        with error_context(None, database.location), database.borrowed() as connection:
            if connection.schema_version >= LABELS_SINCE:
                for row in connection.rows(_query(connection), ranges=json.dumps(ranges)):
                    rows_by_log[row[0]].append(row[1:])
        self._ends = {
            entry.id: _Ends(entry, end, rows)
            for entry, end in wanted
            if _is_well_typed(rows := rows_by_log[end.log_id]) and _HEADER in map(_plain_end, rows)
        }

    def open(self, session_id: str, after: str | None, until: str | None) -> LogReader | None:
        """A reader that begins in what was fetched, or None."""
        start = RowPosition.parse(after or "")
        ends = self._ends.get(session_id)
        rows = ends.rows_after(start.block_end.plain_size if start else 0) if ends else None
        with error_context(session_id, self._database.location):
            return reader_from(self._database, session_id, rows, after, until) if rows else None

    def load(self, session_id: str) -> bytes | None:
        return self._ends[session_id].checkpoint if session_id in self._ends else self._store.load(session_id)

    def read_range(self, session_id: str, after: str | None, until: str) -> LogReader:
        return self.open(session_id, after, until) or self._store.read_range(session_id, after, until)

    def last_row(self, entry: Entry) -> bytes | None:
        return self._store.last_row(entry)

    def save(self, claim: Claim, at: str, last_active: int, checkpoint: bytes | None) -> None:
        self._store.save(claim, at, last_active, checkpoint)


def _ranges(entry: Entry, end: Position) -> list[tuple[int, int]]:
    if entry.live.size <= _WHOLE_LOG_BYTES or end.plain_size <= _START_BYTES + _END_BYTES:
        return [(0, end.plain_size)]
    return [(0, _START_BYTES), (end.plain_size - _END_BYTES, end.plain_size)]


def _is_well_typed(rows: Sequence[Row]) -> bool:
    """In SQLite, damage can put any type into any column. Such a log is left to the ordinary reader."""
    return all(type(end) is int and type(checksum) is int and data is not None for end, checksum, data in rows)


def _query(connection: Connection) -> str:
    return _SQLITE if connection.schema_name is None else _postgres_query(connection.schema_name)


@functools.cache
def _postgres_query(schema_name: str) -> str:
    schema = '"{}".'.format(schema_name.replace('"', '""').replace("%", "%%"))
    return _POSTGRES.format(rows=_ROWS_OF_RANGE.format(each="", schema=schema, bytes="bytea"))
