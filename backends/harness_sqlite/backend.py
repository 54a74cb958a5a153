"""The harness's retired SQLite store, read-only. Each session is presented as the v0 log that it would have been."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from sqlalchemy import LargeBinary, Select, and_, bindparam, cast, column, func, select, table

from turnlog.backends.contract import Backend, Claim
from turnlog.backends.harness_sqlite.rows import HEADER_COLUMNS, EventRow, event_line, header_line
from turnlog.backends.reader import BLOCK_BYTES, LogReader
from turnlog.backends.records import Entry, StoredLog
from turnlog.backends.sql.database import Row
from turnlog.backends.sql.sqlite_file import SqliteConnection, connect_read_only
from turnlog.format import jsontext
from turnlog.format.errors import (
    ConfigError,
    CorruptLogError,
    SessionNotFoundError,
    UnsupportedFormatError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import Header, inspect_header

APPLICATION_ID = 0x44534850
_KNOWN_SCHEMAS = (15, 17)
_LOG_NAME = "retired"
_BEFORE_ANY_SEQ = -(2**63)
_ROWS_PER_FETCH = 256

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
_SESSION = _SESSIONS.where(_sessions.c.id == bindparam("session"))
_CHILDREN = _SESSIONS.where(_sessions.c.parent_session == bindparam("session"), _sessions.c.origin == "subagent")
_events_of = select(*_EVENT_COLUMNS).where(_events.c.session_id == bindparam("session"))
_EVENT = _events_of.where(_events.c.seq == bindparam("at"))
_EVENTS = _events_of.where(_events.c.seq > bindparam("after")).order_by(_events.c.seq).limit(_ROWS_PER_FETCH)


class _Session:
    """A row of `_SESSIONS`."""

    def __init__(self, row: Row) -> None:
        header, rest = row[: len(HEADER_COLUMNS)], row[len(HEADER_COLUMNS) :]
        self.id = str(header[1])
        self.header_line = header_line(header)
        self._version, self._created_at = header[0], header[2]
        self._incarnation, self._counter, self._size = rest[:3]
        self._last = None if rest[3] is None else EventRow._make(rest[3:])

    def position(self, last: EventRow | None) -> str:
        """Identify the log up to a row. The harness only ever replaced a log's end, so that one row is enough."""
        identity = self.header_line + str(self._incarnation).encode() + (last.as_stored() if last else b"")
        return f"{last.seq if last else 'empty'}:{hashlib.sha256(identity).hexdigest()[:16]}"

    def describe(self, location: str) -> StoredLog:
        modified = (self._last.time if self._last else self._created_at) / 1000
        size = len(self.header_line) + (self._size or 0)
        revision = f"{self.position(self._last)}:{self._counter}"
        return StoredLog(_LOG_NAME, self._version, location, size, modified, revision)

    def entry(self, location: str) -> Entry:
        return Entry(self.id, inspect_header(self.header_line), self.describe(location))


class HarnessSqliteBackend(Backend):
    """Reads the harness's SQLite store. It holds no connection between calls, since the file is not ours."""

    def __init__(self, path: str, location: str) -> None:
        self.location = location
        self._path = path

    def __repr__(self) -> str:
        return f"HarnessSqliteBackend({self.location!r})"

    @property
    def is_read_only(self) -> bool:
        return True

    def exists(self) -> bool:
        with self._connected(None):
            return True

    def list(self) -> Sequence[Entry]:
        with self._connected(None) as connection:
            return [_Session(row).entry(self.location) for row in connection.rows(_SESSIONS)]

    def stat(self, session_id: str) -> Entry:
        with self._connected(session_id) as connection:
            return _find(connection, session_id).entry(self.location)

    def children(self, session_id: str) -> Sequence[Entry]:
        with self._connected(session_id) as connection:
            rows = connection.rows(_CHILDREN, session=session_id) if _is_storable(session_id) else []
        return [entry for row in rows if (entry := _Session(row).entry(self.location)).inspection.header]

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        with error_context(session_id, self.location):
            connection = connect_read_only(self._path)
            try:
                connection.execute("BEGIN")  # The harness may change rows, so they are read from a snapshot.
                schema_version = _known_schema(connection)
                session = _find(connection, session_id)
                if backup is not None:
                    raise SessionNotFoundError(f"there is no backup {jsontext.quote(backup)}")
                return _Reader(connection, schema_version, session, self.location, after)
            except BaseException:
                connection.close()
                raise

    def read_tail(self, session_id: str, name: str) -> bytes:
        reason = f"there is no saved tail {jsontext.quote(name)}"
        raise SessionNotFoundError(reason, session_id=session_id, location=self.location)

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        raise ConfigError(
            "this is the harness's retired SQLite store, which is only ever read",
            hint="Copy it elsewhere with `turnlog copy`, and write there",
            location=self.location,
        )

    def close(self) -> None:
        pass

    @contextmanager
    def _connected(self, session_id: str | None) -> Iterator[SqliteConnection]:
        with error_context(session_id, self.location), closing(connect_read_only(self._path)) as connection:
            _known_schema(connection)
            yield connection


class _Reader(LogReader):
    def __init__(
        self, connection: SqliteConnection, schema_version: int, session: _Session, location: str, after: str | None
    ) -> None:
        super().__init__(session.id, session.describe(location), session.header_line)
        self._connection = connection
        self._schema_version = schema_version
        self._session = session
        self._after_seq = _BEFORE_ANY_SEQ if after is None else self._locate(after)

    def blocks(self) -> Iterator[bytes]:
        """Rows that cannot be decoded are a torn tail if no sound row follows them, as the harness had it."""
        block = bytearray()
        undecodable: list[bytes] = []
        fault = ""
        with error_context(self._session.id, self.log.location):
            for row in self._rows():
                try:
                    line = event_line(row, self._schema_version)
                except ValueError as error:
                    fault = fault or f"the row at seq {row.seq} is damaged: {error}. Restore the file from a backup"
                    undecodable.append(row.as_stored())
                    continue
                if fault:
                    if block:
                        yield bytes(block)
                    raise CorruptLogError(fault)
                if block and len(block) + len(line) > BLOCK_BYTES:
                    yield bytes(block)
                    block.clear()
                block += line
        self.torn_tail = b"\n".join(undecodable)
        if block:
            yield bytes(block)

    def close(self) -> None:
        self._connection.close()

    def _rows(self) -> Iterator[EventRow]:
        after = self._after_seq
        while rows := self._connection.rows(_EVENTS, session=self._session.id, after=after):
            yield from map(EventRow._make, rows)
            after = rows[-1][0]

    def _locate(self, revision: str) -> int:
        position = revision.rpartition(":")[0]
        if position == self._session.position(None):
            return _BEFORE_ANY_SEQ
        seq = position.partition(":")[0]
        if seq.isdecimal() and len(seq) < 19:
            for row in self._connection.rows(_EVENT, session=self._session.id, at=int(seq)):
                if position == self._session.position(EventRow._make(row)):
                    return int(seq)
        raise WriteConflictError("the log was replaced since it was last read", hint="Read it again")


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


def _find(connection: SqliteConnection, session_id: str) -> _Session:
    if _is_storable(session_id):
        for row in connection.rows(_SESSION, session=session_id):
            return _Session(row)
    raise SessionNotFoundError("there is no such session")


def _is_storable(session_id: str) -> bool:
    """A text column cannot hold a lone surrogate, and the driver refuses to look for one."""
    return session_id.encode(errors="replace").decode() == session_id
