"""A database of the OpenAI Agents SDK's `SQLiteSession`, read-only.

Each session is presented as the log that turnlog's own adapter would have written, with one event for each item.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import LargeBinary, Text, bindparam, cast, column, func, select, table
from sqlalchemy.sql.expression import ColumnClause, ColumnElement, TableClause

from turnlog.backends.contract import Index
from turnlog.backends.records import Entry, StoredLog
from turnlog.backends.sources.sqlite import BEFORE_ANY_KEY, ROWS_PER_FETCH, Lines, SqliteSource, paged
from turnlog.backends.sql.database import Row, Statement
from turnlog.backends.sql.sqlite_file import SqliteConnection, connect_read_only
from turnlog.format.errors import UnsupportedFormatError, WriteConflictError
from turnlog.format.header import CURRENT_VERSION, Header, inspect_header
from turnlog.format.tables import openai_item_line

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
    """A row for each session whose id is wanted, with what `entry` needs."""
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


class OpenAiSqliteBackend(SqliteSource, Index):
    """The sessions in the SDK's two tables."""

    kind = "a database of the OpenAI Agents SDK"

    def __init__(self, path: str, location: str, tables: Tables) -> None:
        super().__init__(path, location)
        self.every_session = _summaries(tables, lambda session_id: session_id.is_not(None))
        self.one_session = _summaries(tables, lambda session_id: session_id == bindparam("session"))
        messages = _messages(tables)
        self._items = (
            select(messages.c.id, cast(messages.c.message_data, LargeBinary), messages.c.created_at)
            .where(messages.c.session_id == bindparam("session"), messages.c.id > bindparam("after"))
            .order_by(messages.c.id)
            .limit(ROWS_PER_FETCH)
        )

    @property
    def index(self) -> Index:  # type: ignore[override]
        return self

    def children(self, session_id: str) -> Sequence[Entry]:
        return []

    def header_line(self, session: Row) -> bytes:
        return Header(id=session[0], created_at=_milliseconds(session[1]) or 0).to_line()

    def entry(self, session: Row) -> Entry:
        session_id, created, latest, _count, _last_id, size = session
        # The SDK never changes an item or reuses its id, so the summary changes whenever the items do.
        revision = hashlib.sha256(ascii(tuple(session)).encode()).hexdigest()[:16]
        modified = (_milliseconds(latest) or _milliseconds(created) or 0) / 1000
        log = StoredLog("items", CURRENT_VERSION, self.location, int(size), modified, revision)
        return Entry(session_id, inspect_header(self.header_line(session)), log)

    def lines(self, connection: SqliteConnection, session: Row, after: str | None) -> Lines:
        def item_lines() -> Lines:
            time = _milliseconds(session[1]) or 0
            for seq, (_, stored, created) in enumerate(items):
                time = _milliseconds(created) or time
                yield openai_item_line(seq, time, stored or b"")
            return b""

        if after not in (None, self.entry(session).live.revision):
            raise WriteConflictError("its items have changed since they were last read", hint="Read it again")
        _refuse_branches(connection, session[0])
        items = () if after else paged(connection, self._items, BEFORE_ANY_KEY, session=session[0])
        return item_lines()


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
