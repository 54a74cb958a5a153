"""The backend that SQLite and PostgreSQL share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from turnlog.backends.contract import Backend, Claim
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry, ForkPoint, StoredLog, tail_name
from turnlog.backends.sql import statements
from turnlog.backends.sql.claim import SqlClaim
from turnlog.backends.sql.database import Connection, Database, MissingStoreError, Row, Statement
from turnlog.backends.sql.reader import LogRow, open_log
from turnlog.backends.sql.schema import from_text, to_key, to_text
from turnlog.format import jsontext
from turnlog.format.errors import CorruptLogError, SessionNotFoundError, error_context
from turnlog.format.header import Header, inspect_header, malformed

_SESSION_COLUMNS = 5  # How many columns of `statements.ENTRIES` come before those of the log.
_LOST_LOG = "the database has lost the session's live log"


class SqlBackend(Backend):
    def __init__(self, database: Database) -> None:
        self.location = database.location
        self._database = database

    def exists(self) -> bool:
        try:
            with self._database.borrowed():
                return True
        except MissingStoreError:
            return False

    def list(self) -> Sequence[Entry]:
        return self._entries(statements.ENTRIES)

    def stat(self, session_id: str) -> Entry:
        for entry in self._entries(statements.ENTRY, key=to_key(session_id)):
            return entry
        raise SessionNotFoundError("there is no such session", session_id=session_id, location=self.location)

    def children(self, session_id: str) -> Sequence[Entry]:
        entries = self._entries(statements.CHILDREN, key=to_key(session_id))
        return [e for e in entries if e.inspection.header and e.inspection.header.subagent_of == session_id]

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        key = to_key(session_id)

        def find(connection: Connection) -> LogRow:
            candidates = connection.rows(statements.LIVE_LOG if backup is None else statements.BACKUP_LOGS, key=key)
            for log in map(LogRow._make, candidates):
                if backup in (None, log.name):
                    return log
            if not connection.rows(statements.SESSION_EXISTS, key=key):
                raise SessionNotFoundError("there is no such session")
            if backup is None:
                raise CorruptLogError(f"{_LOST_LOG}. Restore the log from a backup")
            raise SessionNotFoundError(f"there is no backup {jsontext.quote(backup)}")

        return open_log(self._database, session_id, find, after)

    def read_tail(self, session_id: str, name: str) -> bytes:
        with error_context(session_id, self.location), self._database.borrowed() as connection:
            for (tail,) in connection.rows(statements.TAIL, key=to_key(session_id), tail=to_text(name)):
                if tail_name(tail) != name:
                    raise CorruptLogError(f"the saved tail {name} fails its checksum")
                return bytes(tail)
            raise SessionNotFoundError(f"there is no saved tail {jsontext.quote(name)}")

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        with error_context(session_id, self.location):
            return SqlClaim(self._database, session_id, creating is not None)

    def close(self) -> None:
        self._database.close()

    def _entries(self, statement: Statement, **parameters: Any) -> Sequence[Entry]:
        rows_by_session = defaultdict(list)
        with error_context(None, self.location), self._database.borrowed() as connection:
            for row in connection.rows(statement, **parameters):
                rows_by_session[row[0]].append(row)
        return [self._entry(rows) for rows in rows_by_session.values()]

    def _entry(self, rows: Sequence[Row]) -> Entry:
        stored_id, notes, parent, seed_length, _ = rows[0][:_SESSION_COLUMNS]
        session_id = from_text(stored_id)
        tails = {row[_SESSION_COLUMNS - 1] for row in rows} - {None}
        live, backups = None, []
        for log in map(LogRow._make, {row[_SESSION_COLUMNS:] for row in rows}):
            if log.state == "live":
                live = log
            elif log.state == "backup":
                backups.append(log)
        backups.sort(key=lambda log: log.backup_order)
        inspection = inspect_header(live.header_line) if live else malformed(_LOST_LOG)
        misplaced = None
        if inspection.header and inspection.header.id != session_id:
            misplaced = f"its header has the id {jsontext.quote(inspection.header.id)}. Restore the log from a backup"
        return Entry(
            id=session_id,
            inspection=inspection,
            live=live.describe(self.location) if live else StoredLog("lost", None, self.location, 0, 0.0, "lost"),
            backups=tuple([log.describe(self.location) for log in backups]),
            tails=tuple(sorted(tails)),
            fork=None if seed_length is None else ForkPoint(parent and from_text(parent), seed_length),
            notes=notes,
            misplaced=misplaced,
        )
