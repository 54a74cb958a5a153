"""Looking up and reading many sessions with one statement."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from turnlog.backends.contract import Backend, Batch, Batches, Claim
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry
from turnlog.backends.sql import statements
from turnlog.backends.sql.blocks import MAX_BLOCK_BYTES, Position
from turnlog.backends.sql.database import Database, Row
from turnlog.backends.sql.ends import FetchedEnds
from turnlog.backends.sql.entries import select_entries
from turnlog.backends.sql.reader import reader_from
from turnlog.backends.sql.schema import to_key, to_text
from turnlog.format.errors import error_context
from turnlog.format.header import Header


class SqlBatches(Batches):
    def __init__(self, database: Database, backend_of: Callable[[Database], Backend]) -> None:
        self._database, self._backend_of = database, backend_of

    @property
    def _backend(self) -> Backend:
        """A new one each time. Keeping the store's own would be a cycle, which keeps memory and connections in use."""
        return self._backend_of(self._database)

    def stat(self, ids: Collection[str]) -> Sequence[Entry]:
        return select_entries(self._database, statements.LISTED_ENTRIES, listed=statements.as_listed(map(to_key, ids)))

    def offspring(self, ids: Collection[str]) -> Sequence[Entry]:
        return select_entries(self._database, statements.OFFSPRING, listed=statements.as_listed(map(to_text, ids)))

    def fetch(self, ids: Collection[str]) -> Batch:
        """It takes the first page of each log. A session with backups is left out, since they may change places."""
        entries = [entry for entry in self.stat(ids) if not entry.backups]
        listed = statements.as_listed(to_key(entry.id) for entry in entries)
        rows_by_log = defaultdict(list)
        with error_context(None, self._database.location), self._database.borrowed() as connection:
            statement = statements.OPEN_LISTED_LOGS[connection.schema_version]
            for row in connection.rows(statement, listed=listed, after=0, until=MAX_BLOCK_BYTES):
                rows_by_log[row[-1]].append(row[:-1])
        fetched = {
            entry.id: (entry, rows_by_log[end.log_id])
            for entry in entries
            if (end := Position.parse(entry.live.revision)) and end.log_id in rows_by_log
        }
        return Batch(fetched.keys(), _Fetched(self._backend, self._database, fetched))

    def fetch_ends(self, entries: Sequence[Entry]) -> Backend:
        return _WithEnds(self._backend, self._database, entries)

    def creating(self, ids: Collection[str]) -> Batch | None:
        return self._database.creating(self._backend, ids)


class _Fetched(Backend):
    """A store in which some sessions and their live logs are as they were when fetched."""

    def __init__(self, store: Backend, database: Database, fetched: Mapping[str, tuple[Entry, Sequence[Row]]]) -> None:
        self._store, self._database, self._fetched = store, database, fetched
        self.location, self.access, self.attachments = store.location, store.access, store.attachments
        self.labels, self.checkpoints, self.index = store.labels, store.checkpoints, store.index

    def stat(self, session_id: str) -> Entry:
        return self._fetched[session_id][0] if session_id in self._fetched else self._store.stat(session_id)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        if session_id in self._fetched and backup is None and after is None:
            with error_context(session_id, self.location):
                if reader := reader_from(self._database, session_id, self._fetched[session_id][1]):
                    return reader
        return self._store.read(session_id, backup=backup, after=after)

    def exists(self) -> bool:
        return True

    def list(self) -> Sequence[Entry]:
        return self._store.list()

    def read_tail(self, session_id: str, name: str) -> bytes:
        return self._store.read_tail(session_id, name)

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        return self._store.claim(session_id, creating=creating)

    def close(self) -> None:
        """The connections stay, since they are the store's."""


class _WithEnds(_Fetched):
    """A store that has the ends of some live logs in memory."""

    def __init__(self, store: Backend, database: Database, entries: Sequence[Entry]) -> None:
        super().__init__(store, database, {entry.id: (entry, ()) for entry in entries})
        assert store.checkpoints
        self.checkpoints = self._ends = FetchedEnds(database, store.checkpoints, entries)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        reader = self._ends.open(session_id, after, None) if backup is None else None
        return reader or self._store.read(session_id, backup=backup, after=after)
