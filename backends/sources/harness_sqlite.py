"""The harness's retired SQLite store, read-only. Each session is presented as the v0 log that it would have been."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import zstandard
from sqlalchemy import LargeBinary, Select, and_, bindparam, cast, column, func, select, table

from turnlog.backends.contract import Index
from turnlog.backends.records import Entry, StoredLog
from turnlog.backends.sources.sqlite import BEFORE_ANY_KEY, ROWS_PER_FETCH, Lines, SqliteSource, paged, rows_by_id
from turnlog.backends.sql.database import Row
from turnlog.backends.sql.sqlite_file import SqliteConnection
from turnlog.format.errors import ConfigError, CorruptLogError, UnsupportedFormatError, WriteConflictError
from turnlog.format.header import inspect_header
from turnlog.format.limits import MAX_ZSTD_WINDOW_BYTES
from turnlog.format.tables import (
    HEADER_COLUMNS,
    EventRow,
    harness_event_line,
    harness_header_line,
    require_row_within_limit,
)

APPLICATION_ID = 0x44534850
_KNOWN_SCHEMAS = (15, 17)
_LOG_NAME = "retired"
# Zstandard expands at most 32,768 times, so this much input gives no more than 32 MiB.
_INFLATE_STEP_BYTES = 1024

_sessions = table("sessions", *map(column, (*HEADER_COLUMNS.values(), "incarnation", "revision")))
_events = table(
    "events",
    *map(column, ("session_id", "seq", "type", "time", "data", "source_event_seqs", "surface_op", "ignorable")),
)
_EVENT_COLUMNS = (
    *_events.c["seq", "type", "time"],
    cast(_events.c.data, LargeBinary),
    func.typeof(_events.c.data),
    cast(_events.c.source_event_seqs, LargeBinary),
    cast(_events.c.surface_op, LargeBinary),
    _events.c.ignorable,
)
_own = _events.alias("own")
_of_session = _own.c.session_id == _sessions.c.id
_last_seq = select(func.max(_own.c.seq)).where(_of_session).scalar_subquery()
_size = select(func.sum(func.length(_own.c.data))).where(_of_session).scalar_subquery()
# Each session with its last event.
_SESSIONS: "Select[*tuple[Any, ...]]" = select(*_sessions.c, _size, *_EVENT_COLUMNS).select_from(
    _sessions.outerjoin(_events, and_(_events.c.session_id == _sessions.c.id, _events.c.seq == _last_seq))
)
_CHILDREN = _SESSIONS.where(_sessions.c.parent_session == bindparam("session"), _sessions.c.origin == "subagent")
_events_of = select(*_EVENT_COLUMNS).where(_events.c.session_id == bindparam("session"))
_EVENT = _events_of.where(_events.c.seq == bindparam("at"))
_EVENTS = _events_of.where(_events.c.seq > bindparam("after")).order_by(_events.c.seq).limit(ROWS_PER_FETCH)


class _Session:
    """A row of `_SESSIONS`."""

    def __init__(self, row: Row) -> None:
        header, rest = row[: len(HEADER_COLUMNS)], row[len(HEADER_COLUMNS) :]
        self.id = str(header[1])
        self.header_line = harness_header_line(header)
        self._version, self._created_at = header[0], header[2]
        self._incarnation, self._counter, self._size = rest[:3]
        self._last = None if rest[3] is None else EventRow._make(rest[3:])

    def position(self, last: EventRow | None) -> str:
        """Identify the log up to a row. The harness only ever replaced a log's end, so that one row is enough."""
        identity = self.header_line + str(self._incarnation).encode() + (last.as_stored() if last else b"")
        return f"{last.seq if last else 'empty'}:{hashlib.sha256(identity).hexdigest()[:16]}"

    def entry(self, location: str) -> Entry:
        modified = (self._last.time if self._last else self._created_at) / 1000
        size = len(self.header_line) + (self._size or 0)
        revision = f"{self.position(self._last)}:{self._counter}"
        log = StoredLog(_LOG_NAME, self._version, location, size, modified, revision)
        return Entry(self.id, inspect_header(self.header_line), log)

    def last_seq_at(self, connection: SqliteConnection, revision: str) -> int:
        """The seq of the last row that an earlier revision had."""
        position = revision.rpartition(":")[0]
        if position == self.position(None):
            return BEFORE_ANY_KEY
        seq = position.partition(":")[0]
        if seq.isdecimal() and len(seq) < 19:
            for row in connection.rows(_EVENT, session=self.id, at=int(seq)):
                if position == self.position(EventRow._make(row)):
                    return int(seq)
        raise WriteConflictError("the log was replaced since it was last read", hint="Read it again")


class HarnessSqliteBackend(SqliteSource, Index):
    """The sessions in the harness's tables `sessions` and `events`."""

    kind = "the harness's retired SQLite store"
    every_session = _SESSIONS
    one_session = _SESSIONS.where(_sessions.c.id == bindparam("session"))

    def check(self, connection: SqliteConnection) -> None:
        _known_schema(connection)

    @property
    def index(self) -> Index:  # type: ignore[override]
        return self

    def children(self, session_id: str) -> Sequence[Entry]:
        with self._connected(session_id) as connection:
            entries = map(self.entry, rows_by_id(connection, _CHILDREN, session_id))
        return [entry for entry in entries if entry.inspection.header]

    def header_line(self, session: Row) -> bytes:
        return _Session(session).header_line

    def entry(self, session: Row) -> Entry:
        return _Session(session).entry(self.location)

    def lines(self, connection: SqliteConnection, session: Row, after: str | None) -> Lines:
        found = _Session(session)
        after_seq = BEFORE_ANY_KEY if after is None else found.last_seq_at(connection, after)
        rows = map(EventRow._make, paged(connection, _EVENTS, after_seq, session=found.id))
        return _decode(rows, _known_schema(connection))


def _decode(rows: Iterable[EventRow], schema_version: int) -> Lines:
    """Rows that cannot be decoded are a torn tail if no sound row follows them, as the harness had it."""
    undecodable: list[bytes] = []
    fault = ""
    for row in rows:
        try:
            data = _inflate(row.data) if row.data_storage == "blob" else row.data
            line = harness_event_line(row, data, schema_version)
        except ValueError as error:
            fault = fault or f"the row at seq {row.seq} is damaged: {error}. Restore the file from a backup"
            undecodable.append(row.as_stored())
            continue
        if fault:
            raise CorruptLogError(fault)
        yield line
    return b"\n".join(undecodable)


def _inflate(frame: bytes) -> bytes:
    decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_WINDOW_BYTES).decompressobj()
    plain = bytearray()
    try:
        for start in range(0, len(frame), _INFLATE_STEP_BYTES):
            plain += decompressor.decompress(frame[start : start + _INFLATE_STEP_BYTES])
            require_row_within_limit(len(plain))
    except zstandard.ZstdError:
        raise ValueError("its data cannot be decompressed") from None
    if not decompressor.eof or decompressor.unused_data:
        raise ValueError("its data is not one whole zstd frame")
    return bytes(plain)


def _known_schema(connection: SqliteConnection) -> int:
    application_id, version, _ = connection.identify()
    if application_id != APPLICATION_ID:
        raise ConfigError("the file is no longer the harness's retired SQLite store", hint="Open it again")
    if version in _KNOWN_SCHEMAS:
        return version
    if version > max(_KNOWN_SCHEMAS):
        gap = "it was written by a newer harness. Upgrade turnlog"
    elif version < min(_KNOWN_SCHEMAS):
        gap = "it was written by an older harness, and there is no upgrade path. Export its sessions with that harness"
    else:
        gap = "no released harness wrote the schema between them. Export its sessions with the build that did"
    known = " and ".join(map(str, _KNOWN_SCHEMAS))
    raise UnsupportedFormatError(
        f"the harness's SQLite store has schema {version}, and this build reads {known}: {gap}"
    )
