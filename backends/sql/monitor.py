"""Learning which of the watched logs have changed, with one query for them all."""

from collections.abc import Collection, Mapping

from turnlog.backends.monitor import PollingMonitor
from turnlog.backends.sql import statements
from turnlog.backends.sql.database import Database
from turnlog.backends.sql.schema import to_key

_SQLITE_INTERVAL_SECONDS = 0.01
# The first changes with each commit of another connection, and the second with each of this one.
_CHANGE_COUNTERS = "SELECT data_version, total_changes() FROM pragma_data_version"


class SqlMonitor(PollingMonitor):
    """A log's stamp is its `log_id` and its size."""

    def __init__(self, database: Database, interval: float) -> None:
        super().__init__(interval)
        self.database = database
        self.ids: Collection[str] = ()  # Those of the last look.
        self._by_key: dict[str, str] = {}
        self._listed = statements.as_listed(())

    def stamps(self, ids: Collection[str]) -> Mapping[str, tuple[int, int] | None]:
        if ids is not self.ids:
            self._by_key = {to_key(each): each for each in ids}
            self._listed = statements.as_listed(self._by_key)
        with self.database.borrowed() as connection:
            rows = connection.rows(statements.LIVE_LOG_ENDS, listed=self._listed)
        self.ids = ids
        return dict.fromkeys(ids) | {self._by_key[key]: (log_id, size) for key, log_id, size in rows}


class SqliteMonitor(SqlMonitor):
    """Asks for the logs only if something has been committed."""

    def __init__(self, database: Database) -> None:
        super().__init__(database, _SQLITE_INTERVAL_SECONDS)
        self._counted: object = None

    def wait(self, ids: Collection[str]) -> Collection[str]:
        self.pause()
        with self.database.borrowed() as connection:
            counted = connection, connection.rows(_CHANGE_COUNTERS)  # Each connection counts in its own way.
        if counted == self._counted and ids is self.ids:
            return ()
        changed = self.look(ids)
        self._counted = counted
        return changed
