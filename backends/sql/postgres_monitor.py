"""Hearing from PostgreSQL which of the watched logs have changed.

`NOTIFY` makes every transaction that uses it, on the whole server, commit one after another. So the trigger notifies
only while somebody listens: logs fall into 256 groups by their id, and a listener holds a shared advisory lock for the
group of each log that it watches. A notification has the log's random id alone, since any role can hear it.
"""

import logging
import math
import time
from collections.abc import Collection, Mapping
from typing import Any, cast

import psycopg

from turnlog.backends.sql.database import Database
from turnlog.backends.sql.monitor import SqlMonitor
from turnlog.backends.sql.postgres_connection import PostgresConnection, connect
from turnlog.format.errors import TurnlogError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1  # Between two looks, where nothing can be heard.
_LISTEN_SECONDS = 0.05  # How long a new watcher waits at most before it is noticed.
SLOW_LOOK_SECONDS = 2.0  # Between two looks for a change whose notification was lost.
RECONNECT_SECONDS = 5.0

_LOCK_SPACE = 0x544C4F47  # "TLOG". It is the first of an advisory lock's two keys, and the group is the second.
_GROUP_MASK = 255

# A writer that gets the group's lock keeps it until its commit. So a listener that has the lock has either seen that
# write or will hear of it.
NOTIFY_TRIGGER = (
    """CREATE OR REPLACE FUNCTION turnlog_notify() RETURNS trigger LANGUAGE plpgsql AS $$
       BEGIN PERFORM pg_notify('turnlog', old.log_id::text); RETURN NULL; END $$""",
    f"""CREATE TRIGGER turnlog_notify AFTER UPDATE OF plain_size, state OR DELETE ON turnlog_logs FOR EACH ROW
        WHEN (CASE WHEN old.state = 'live'
              THEN NOT pg_try_advisory_xact_lock({_LOCK_SPACE}, (old.log_id & {_GROUP_MASK})::int) END)
        EXECUTE FUNCTION turnlog_notify()""",
)
# A standby passes no notifications on, and a store of an earlier schema has no trigger.
_CAN_HEAR = """
    SELECT NOT pg_is_in_recovery() AND EXISTS (
        SELECT FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid
        JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE tgname = 'turnlog_notify' AND tgenabled <> 'D' AND nspname = %(schema)s)
"""
_JOIN = f"SELECT n FROM unnest(%(groups)s::int[]) AS n WHERE pg_try_advisory_lock_shared({_LOCK_SPACE}, n)"
_LEAVE = f"SELECT pg_advisory_unlock_shared({_LOCK_SPACE}, n) FROM unnest(%(groups)s::int[]) AS n"


class PostgresMonitor(SqlMonitor):
    """Listens on a connection of its own. Where it cannot, as behind a pooler, it polls."""

    def __init__(self, database: Database, arguments: Mapping[str, Any]) -> None:
        super().__init__(database, _POLL_SECONDS)
        self._arguments = arguments
        self._listener: PostgresConnection | None = None
        self._groups: set[int] = set()  # Those whose lock the listener holds.
        self._by_log: dict[str, str] = {}  # From a notification's text to the session's id.
        self._has_joined_all = False  # Whether it had every watched log's group before the last look.
        self._last_look = self._next_connect = 0.0

    def wait(self, ids: Collection[str]) -> Collection[str]:
        if self._listener is None and time.monotonic() >= self._next_connect:
            self._connect()
        if self._listener is None:
            return super().wait(ids)
        try:
            heard = self._hear(self._listener)
            hears_all = self._has_joined_all and ids is self.ids
            if time.monotonic() - self._last_look < (SLOW_LOOK_SECONDS if hears_all else _LISTEN_SECONDS):
                return heard
            return heard.union(self._look_and_join(self._listener, ids))
        except (psycopg.Error, TurnlogError) as error:
            logger.info("watchers of %s poll until they can listen again: %s", self.database.location, error)
            self.close()
            self.seen = {}  # The last look's result was not passed on.
            return ()

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener, self._groups = None, set()

    def _connect(self) -> None:
        self._next_connect, self._has_joined_all = time.monotonic() + RECONNECT_SECONDS, False
        with self.database.borrowed() as pooled:
            if not cast(PostgresConnection, pooled).is_direct:
                self._next_connect = math.inf
                return
            if not pooled.rows(_CAN_HEAR, schema=pooled.schema_name)[0][0]:
                return
        try:
            self._listener = connect(self._arguments)
            self._listener.execute("LISTEN turnlog")
        except TurnlogError as error:  # The server may have no connection to spare.
            logger.info("watchers of %s poll, since they cannot listen: %s", self.database.location, error)
            self.close()

    def _hear(self, listener: PostgresConnection) -> set[str]:
        notifications = listener.driver.notifies(timeout=_LISTEN_SECONDS, stop_after=1)
        return {self._by_log[each.payload] for each in notifications if each.payload in self._by_log}

    def _look_and_join(self, listener: PostgresConnection, ids: Collection[str]) -> Collection[str]:
        """Look at every log, and have the locks of just their groups."""
        changed = self.look(ids)
        stamps = cast(Mapping[str, tuple[int, int] | None], self.seen)
        self._by_log = {str(stamp[0]): each for each, stamp in stamps.items() if stamp}
        wanted = {stamp[0] & _GROUP_MASK for stamp in stamps.values() if stamp}
        self._last_look, self._has_joined_all = time.monotonic(), wanted <= self._groups
        if needless := self._groups - wanted:
            listener.execute(_LEAVE, groups=list(needless))
            self._groups -= needless
        if lacking := wanted - self._groups:
            self._groups.update(group for (group,) in listener.rows(_JOIN, groups=list(lacking)))
        return changed
