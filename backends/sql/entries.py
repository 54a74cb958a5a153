"""Turning the rows of a listing into entries."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from turnlog.backends.records import Entry, ForkPoint, Problem, StoredLog
from turnlog.backends.sql.database import Database, Row, Statement
from turnlog.backends.sql.reader import LogRow, labels_from
from turnlog.backends.sql.schema import from_text
from turnlog.format import jsontext
from turnlog.format.errors import error_context
from turnlog.format.header import inspect_header, malformed

# A row of `statements.ENTRIES` has the session's columns first, and then these.
_TAIL_NAME, _LAST_ACTIVE, _FIRST_LOG_COLUMN = 5, 6, 7
LOST_LOG = "the database has lost the session's live log"


def select_entries(database: Database, by_schema: Mapping[int, Statement], **parameters: Any) -> Sequence[Entry]:
    with error_context(None, database.location), database.borrowed() as connection:
        rows = connection.rows(by_schema[connection.schema_version], **parameters)
    return entries_from(database, rows)


def entries_from(database: Database, rows: Iterable[Row]) -> Sequence[Entry]:
    rows_by_session = defaultdict(list)
    for row in rows:
        rows_by_session[row[0]].append(row)
    return [_entry(database, rows) for rows in rows_by_session.values()]


def _entry(database: Database, rows: Sequence[Row]) -> Entry:
    """One session, from a row for each pair of its logs and its tails."""
    stored_id, notes, parent, seed_length, labels_json = rows[0][:_TAIL_NAME]
    session_id = from_text(stored_id)
    live, last_active, backups = None, None, set()
    for row in rows:
        log = LogRow._make(row[_FIRST_LOG_COLUMN:])
        if log.state == "live":
            live, last_active = log, row[_LAST_ACTIVE]
        elif log.state == "backup":
            backups.add(log)
    inspection = inspect_header(live.header_line) if live else malformed(LOST_LOG)
    problems = []
    if inspection.header and inspection.header.id != session_id:
        finding = f"its header has the id {jsontext.quote(inspection.header.id)}"
        problems.append(Problem("needs-a-person", finding, "Restore the log from a backup"))
    return Entry(
        id=session_id,
        inspection=inspection,
        live=live.describe(database.location) if live else StoredLog("lost", None, database.location, 0, 0.0, "lost"),
        backups=tuple([log.describe(database.location) for log in sorted(backups, key=lambda log: log.backup_order)]),
        tails=tuple(sorted({row[_TAIL_NAME] for row in rows} - {None})),
        fork=None if seed_length is None else ForkPoint(parent and from_text(parent), seed_length),
        notes=notes,
        problems=tuple(problems),
        labels=labels_from(labels_json),
        last_active=last_active,
    )
