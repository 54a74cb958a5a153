"""The backend that SQLite and PostgreSQL share."""

import logging
import os
import re
from collections.abc import Mapping, Sequence

from turnlog.backends.contract import Access, Backend, Checkpoints, Claim, DirectWrites, Index, Labels, Monitor
from turnlog.backends.reader import LogReader
from turnlog.backends.records import ActivityQuery, Entry, tail_name
from turnlog.backends.sql import statements
from turnlog.backends.sql.attachments import SqlAttachments
from turnlog.backends.sql.batches import SqlBatches
from turnlog.backends.sql.blocks import Position
from turnlog.backends.sql.claim import SqlClaim
from turnlog.backends.sql.database import Database, MissingStoreError
from turnlog.backends.sql.entries import LOST_LOG, entries_from, select_entries
from turnlog.backends.sql.labels import candidate_rows, change_labels
from turnlog.backends.sql.reader import LogRow, open_log
from turnlog.backends.sql.schema import LABELS_SINCE, to_key, to_text
from turnlog.format import jsontext
from turnlog.format.errors import CorruptLogError, SessionNotFoundError, UnsupportedFormatError, error_context
from turnlog.format.header import Header

logger = logging.getLogger(__name__)

_PLAIN_START = re.compile(r"[\w./:-]{1,200}", re.ASCII)  # What a key keeps as it is, even if it is quoted or shortened.


class SqlBackend(Backend):
    """Sessions in the tables of an SQL database."""

    def __init__(self, database: Database) -> None:
        self.location = database.location
        self._database = database
        self.access = Access(check_lock=_check_lock, direct=_DirectWrites(database), other_owner=database.other_owner)
        self.labels = _Labels(database)
        self.checkpoints = _Checkpoints(database)
        self.index = _Index(database)
        self.batches = SqlBatches(database, SqlBackend)
        self.attachments = SqlAttachments(database, lambda: select_entries(database, statements.ENTRIES))

    def exists(self) -> bool:
        try:
            with self._database.borrowed():
                return True
        except MissingStoreError:
            return False

    def list(self) -> Sequence[Entry]:
        return select_entries(self._database, statements.ENTRIES)

    def stat(self, session_id: str) -> Entry:
        for entry in select_entries(self._database, statements.ENTRY, key=to_key(session_id)):
            return entry
        raise SessionNotFoundError("there is no such session", session_id=session_id, location=self.location)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        if backup is None:
            return _read_live_log(self._database, session_id, after, None)
        with error_context(session_id, self.location):
            with self._database.borrowed() as connection:
                backups = connection.rows(statements.BACKUP_LOGS, key=to_key(session_id))
            for log in map(LogRow._make, backups):
                if log.name == backup and (
                    reader := open_log(self._database, session_id, statements.OPEN_LOG, after, log=log.log_id)
                ):
                    return reader
            self.stat(session_id)  # Raises if it is the whole session that is missing.
            raise SessionNotFoundError(f"there is no backup {jsontext.quote(backup)}")

    def read_tail(self, session_id: str, name: str) -> bytes:
        with error_context(session_id, self.location), self._database.borrowed() as connection:
            for (tail,) in connection.rows(statements.TAIL, key=to_key(session_id), tail=to_text(name)):
                if tail_name(tail) != name:
                    raise CorruptLogError(f"the saved tail {name} fails its checksum")
                return bytes(tail)
            raise SessionNotFoundError(f"there is no saved tail {jsontext.quote(name)}")

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        with error_context(session_id, self.location):
            return SqlClaim.take(self._database, session_id, creating is not None)

    def purge(self, session_ids: Sequence[str], texts: Sequence[str]) -> None:
        with error_context(None, self.location):
            with SqlClaim.take(self._database, os.urandom(8).hex(), True) as claim:
                claim.staging.remove_abandoned()
            self._database.purge()

    def close(self) -> None:
        self._database.close()


class _Labels(Labels):
    def __init__(self, database: Database) -> None:
        self._database = database

    def change(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        with (
            error_context(session_id, self._database.location),
            self._database.borrowed(write=True) as connection,
            connection.writing(),
        ):
            has_removed = change_labels(connection, session_id, changes)
        if has_removed:
            with error_context(session_id, self._database.location):
                self._database.erase_deleted()


class _DirectWrites(DirectWrites):
    def __init__(self, database: Database) -> None:
        self._database = database

    def unlocked(self, session_id: str, labels: Mapping[str, str]) -> Claim:
        return SqlClaim(self._database, session_id, self._database.without_locks(to_key(session_id)), labels)

    def append(self, claim: Claim, rows: bytes, at: str, last_active: int) -> str:
        assert isinstance(claim, SqlClaim)
        return claim.append(rows, at, last_active)

    def create(self, claim: Claim, header_line: bytes, labels: Mapping[str, str], last_active: int) -> str:
        assert isinstance(claim, SqlClaim)
        return claim.create(header_line, labels, last_active)


class _Checkpoints(Checkpoints):
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, claim: Claim, at: str, last_active: int, checkpoint: bytes | None) -> None:
        assert isinstance(claim, SqlClaim)
        claim.save_checkpoint(at, last_active, checkpoint)

    def load(self, session_id: str) -> bytes | None:
        with error_context(session_id, self._database.location), self._database.borrowed() as connection:
            if connection.schema_version >= LABELS_SINCE:
                for (checkpoint,) in connection.rows(statements.CHECKPOINT, key=to_key(session_id)):
                    return bytes(checkpoint)
        return None

    def read_range(self, session_id: str, after: str | None, until: str) -> LogReader:
        return _read_live_log(self._database, session_id, after, until)

    def last_row(self, entry: Entry) -> bytes | None:
        end = Position.parse(entry.live.revision)
        if end is None:
            return None
        with error_context(entry.id, self._database.location):
            # Only the block before the last shows whether the last one begins with a row.
            with self._database.borrowed() as connection:
                before = connection.rows(statements.BEFORE_LAST_TWO_BLOCKS, log=end.log_id, until=end.plain_size)
            after = Position(end.log_id, *before[0]).revision if before else None
            try:
                reader = open_log(self._database, entry.id, statements.OPEN_LOG, after, end.revision, log=end.log_id)
                if reader is None:
                    return None
                rows = b"".join(reader.blocks())
            except (CorruptLogError, UnsupportedFormatError) as error:
                logger.debug("the last row is left to a full read: %s", error)
                return None
        start = rows.rfind(b"\n", 0, -1) + 1
        return rows[start:] if start or after is None else None


class _Index(Index):
    keeps_last_active = True

    def __init__(self, database: Database) -> None:
        self._database = database

    def children(self, session_id: str) -> Sequence[Entry]:
        entries = select_entries(self._database, statements.CHILDREN, key=to_key(session_id))
        return [e for e in entries if e.inspection.header and e.inspection.header.subagent_of == session_id]

    def candidates(self, query: ActivityQuery) -> Sequence[Entry] | None:
        if not query.labels and (start := _PLAIN_START.match(query.id_prefix)):
            first, last = start[0], start[0][:-1] + chr(ord(start[0][-1]) + 1)
            ranges = {"first": first, "last": last, "first_quoted": f'"{first}', "last_quoted": f'"{last}'}
            return select_entries(self._database, statements.IN_RANGES, **ranges)
        with error_context(None, self._database.location), self._database.borrowed() as connection:
            if connection.schema_version >= LABELS_SINCE:
                return entries_from(self._database, candidate_rows(connection, query))
        return None

    def totals(self) -> tuple[int, int]:
        with error_context(None, self._database.location), self._database.borrowed() as connection:
            ((count, size),) = connection.rows(statements.TOTALS)
        return count, size

    def monitor(self) -> Monitor | None:
        return self._database.monitor()


def _check_lock(claim: Claim) -> None:
    assert isinstance(claim, SqlClaim)
    claim.check_lock()


def _read_live_log(database: Database, session_id: str, after: str | None, until: str | None) -> LogReader:
    key = to_key(session_id)
    with error_context(session_id, database.location):
        if reader := open_log(database, session_id, statements.OPEN_LIVE_LOG, after, until, key=key):
            return reader
        with database.borrowed() as connection:
            state = connection.rows(statements.SESSION_STATE, key=key)
        if state and state[0][0] is None:
            raise CorruptLogError(LOST_LOG, hint="Restore the log from a backup")
        # If it has a live log now, it was created just after we looked.
        raise SessionNotFoundError("there is no such session")
