"""A database of the OpenAI Agents SDK's `SQLiteSession`, read-only.

Each session is presented as the log that turnlog's own adapter would have written, with one event for each item.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import LargeBinary, Text, bindparam, cast, column, func, select, table
from sqlalchemy.sql.expression import ColumnClause, ColumnElement, TableClause

from turnlog.backends.contract import Backend, Claim
from turnlog.backends.reader import BLOCK_BYTES, LogReader, whole_rows
from turnlog.backends.records import Entry, StoredLog
from turnlog.backends.sql.database import Row, Statement
from turnlog.backends.sql.sqlite_file import SqliteConnection, connect_read_only
from turnlog.format import jsontext
from turnlog.format.errors import (
    ConfigError,
    SessionNotFoundError,
    UnsupportedFormatError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import CURRENT_VERSION, Header, inspect_header

ITEMS = "openai-agents/items"
UNREADABLE_ITEM = "openai-agents/unreadable-item"
_ROWS_A_FETCH = 256
_BEFORE_ANY_ID = -(2**63)

_TABLES_WITH_COLUMNS = """
    SELECT tables.name FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
    WHERE tables.type = 'table' AND tables.rootpage > 0 GROUP BY tables.name
    HAVING count(*) = :count AND sum(instr(:names, ' ' || columns.name || ' ') > 0) = :count
"""


class Tables(NamedTuple):
    """The names of the SDK's two tables, which its user may have chosen."""

    sessions: str
    messages: str


def find_tables(path: str) -> Tables | None:
    """Recognise the SDK's tables by their columns. None unless there is exactly one of each."""
    with closing(connect_read_only(path)) as connection:
        sessions, messages = (
            connection.rows(_TABLES_WITH_COLUMNS, names=f" {names} ", count=len(names.split()))
            for names in ("session_id created_at updated_at", "id session_id message_data created_at")
        )
    return Tables(sessions[0][0], messages[0][0]) if len(sessions) == len(messages) == 1 else None


def _messages(tables: Tables) -> TableClause:
    return table(tables.messages, *map(column, ("id", "session_id", "message_data", "created_at")))


def _summaries(tables: Tables, is_wanted: Callable[[ColumnClause[Any]], ColumnElement[bool]]) -> Statement:
    """A row for each session whose id is wanted, with what `_entry` needs."""
    sessions, messages = table(tables.sessions, column("session_id"), column("created_at")), _messages(tables)
    size = func.total(func.length(cast(messages.c.message_data, LargeBinary)))
    summary = func.max(messages.c.created_at), func.count(messages.c.id), func.max(messages.c.id), size
    belongs = messages.c.session_id == sessions.c.session_id
    listed = (
        select(cast(sessions.c.session_id, Text), sessions.c.created_at, *summary)
        .select_from(sessions.outerjoin(messages, belongs))
        .where(is_wanted(sessions.c.session_id))
        .group_by(sessions.c.session_id)
    )
    # The SDK reads only the table of messages, so it still serves a session whose own row was deleted.
    unlisted = (
        select(cast(messages.c.session_id, Text), func.min(messages.c.created_at), *summary)
        .select_from(messages.outerjoin(sessions, belongs))
        .where(is_wanted(messages.c.session_id), sessions.c.session_id.is_(None))
        .group_by(messages.c.session_id)
    )
    return listed.union_all(unlisted)


class OpenAiSqliteBackend(Backend):
    """It holds no connection between calls, since the file is not ours."""

    def __init__(self, path: str, location: str, tables: Tables) -> None:
        self.location = location
        self._path = path
        self._sessions = _summaries(tables, lambda session_id: session_id.is_not(None))
        self._session = _summaries(tables, lambda session_id: session_id == bindparam("session"))
        messages = _messages(tables)
        self._items = (
            select(messages.c.id, cast(messages.c.message_data, LargeBinary), messages.c.created_at)
            .where(messages.c.session_id == bindparam("session"), messages.c.id > bindparam("after"))
            .order_by(messages.c.id)
            .limit(_ROWS_A_FETCH)
        )

    def __repr__(self) -> str:
        return f"OpenAiSqliteBackend({self.location!r})"

    @property
    def is_read_only(self) -> bool:
        return True

    def exists(self) -> bool:
        with self._connected(None):
            return True

    def list(self) -> Sequence[Entry]:
        with self._connected(None) as connection:
            return [self._entry(row) for row in connection.rows(self._sessions)]

    def stat(self, session_id: str) -> Entry:
        with self._connected(session_id) as connection:
            return self._find(connection, session_id)

    def children(self, session_id: str) -> Sequence[Entry]:
        return []

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        with error_context(session_id, self.location):
            connection = connect_read_only(self._path)
            try:
                connection.execute("BEGIN")  # The SDK may remove items, so they are read from a snapshot.
                entry = self._find(connection, session_id)
                if backup is not None:
                    raise SessionNotFoundError(f"there is no backup {jsontext.quote(backup)}")
                if after not in (None, entry.live.revision):
                    raise WriteConflictError("its items have changed since they were last read", hint="Read it again")
                _refuse_branches(connection, session_id)
                return _Reader(connection, entry, iter(()) if after else self._rows(connection, entry))
            except BaseException:
                connection.close()
                raise

    def read_tail(self, session_id: str, name: str) -> bytes:
        finding = f"there is no saved tail {jsontext.quote(name)}"
        raise SessionNotFoundError(finding, session_id=session_id, location=self.location)

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        raise ConfigError(
            "this is a database of the OpenAI Agents SDK, which is only ever read",
            hint="Copy it elsewhere with `turnlog copy`, and write there",
            location=self.location,
        )

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _find(self, connection: SqliteConnection, session_id: str) -> Entry:
        # The driver refuses to look for a lone surrogate.
        if session_id.encode(errors="replace").decode() == session_id:
            for row in connection.rows(self._session, session=session_id):
                return self._entry(row)
        raise SessionNotFoundError("there is no such session")

    def _entry(self, row: Row) -> Entry:
        session_id, created, latest, _count, _last_id, size = row
        header = Header(id=session_id, created_at=_milliseconds(created) or 0)
        # The SDK never changes an item or reuses its id, so the summary changes whenever the items do.
        revision = hashlib.sha256(ascii(tuple(row)).encode()).hexdigest()[:16]
        modified = (_milliseconds(latest) or header.created_at) / 1000
        log = StoredLog("items", CURRENT_VERSION, self.location, int(size), modified, revision)
        return Entry(session_id, inspect_header(header.to_line()), log)

    def _rows(self, connection: SqliteConnection, entry: Entry) -> Iterator[bytes]:
        seq, after, time = 0, _BEFORE_ANY_ID, entry.inspection.require().created_at
        while items := connection.rows(self._items, session=entry.id, after=after):
            for _, stored, created in items:
                time = _milliseconds(created) or time
                yield jsontext.dumps(_event(seq, time, stored or b"")) + b"\n"
                seq += 1
            after = items[-1][0]

    @contextmanager
    def _connected(self, session_id: str | None) -> Iterator[SqliteConnection]:
        with error_context(session_id, self.location), closing(connect_read_only(self._path)) as connection:
            yield connection


class _Reader(LogReader):
    def __init__(self, connection: SqliteConnection, entry: Entry, rows: Iterator[bytes]) -> None:
        super().__init__(entry.id, entry.live, entry.inspection.require().to_line())
        self._connection, self._rows = connection, rows

    def blocks(self) -> Iterator[bytes]:
        with error_context(self.header.id, self.log.location):
            yield from whole_rows(self._pieces())

    def close(self) -> None:
        self._connection.close()

    def _pieces(self) -> Iterator[bytes]:
        pending = bytearray()
        for row in self._rows:
            pending += row
            while len(pending) >= BLOCK_BYTES:
                yield bytes(pending[:BLOCK_BYTES])
                del pending[:BLOCK_BYTES]
        if pending:
            yield bytes(pending)


def _event(seq: int, time: int, stored: bytes) -> dict[str, Any]:
    jsontext.check_nesting(stored)
    try:
        item = jsontext.loads(stored)
    except ValueError:
        item = None
    if isinstance(item, dict):
        return {"type": ITEMS, "seq": seq, "time": time, "data": {"items": [item]}}
    text = stored.decode(errors="replace")
    try:
        item = json.loads(text)
    except ValueError:  # The SDK passes over such an item too. Its text is kept, out of the conversation.
        return {"type": UNREADABLE_ITEM, "seq": seq, "time": time, "data": {"text": text}, "ignorable": True}
    if not isinstance(item, dict) or text.encode() != stored:
        raise UnsupportedFormatError(f"item {seq} is not a JSON object in UTF-8")
    # It holds NaN or Infinity, which a row cannot. The adapter stores such a payload as JSON text too.
    return {"type": ITEMS, "seq": seq, "time": time, "data": {"json": f'{{"items":[{text}]}}'}}


def _refuse_branches(connection: SqliteConnection, session_id: str) -> None:
    """`AdvancedSQLiteSession` keeps the items of all branches in the same table, where they would read as one."""
    if connection.rows("SELECT 1 FROM pragma_table_info('message_structure') WHERE name = 'branch_id'"):
        branched = "SELECT 1 FROM message_structure WHERE session_id = :session AND branch_id != 'main' LIMIT 1"
        if connection.rows(branched, session=session_id):
            raise UnsupportedFormatError(
                "it has branches, which cannot be told apart here",
                hint="Read each branch with the SDK's get_items, and add those to a TurnlogSession",
            )


def _milliseconds(timestamp: object) -> int | None:
    """SQLite's CURRENT_TIMESTAMP is text in UTC. None for anything else."""
    try:
        moment = datetime.fromisoformat(str(timestamp))
    except ValueError:
        return None
    return max(0, int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000))
