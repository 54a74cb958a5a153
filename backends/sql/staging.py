"""Whose a staged log is, and when it may be removed."""

import logging
import os
import secrets
import time

from turnlog.backends.sql import statements
from turnlog.backends.sql.commit import destroy_logs
from turnlog.backends.sql.database import Database, Locks
from turnlog.format.errors import BackendError, SessionLockedError

logger = logging.getLogger(__name__)

# A stager whose name begins like this has no lock to show that it is alive. It counts as dead after a day's silence.
_UNLOCKED_STAGER = "unlocked-"
_ABANDONED_AFTER_SECONDS = 24 * 3600


class Staging:
    """The logs that one claim has staged and not yet committed."""

    def __init__(self, database: Database, locks: Locks) -> None:
        self._database, self._locks = database, locks
        self.stager: str | None = None  # Marks what this claim stages, and names a lock that shows it to be alive.
        self.log_ids: set[int] = set()
        self._process = os.getpid()

    def remove_abandoned(self) -> None:
        """Remove the logs that were staged, for any session, by claims that have died."""
        with self._database.borrowed() as connection:
            staged = connection.rows(statements.STAGED_LOGS)
        last_writes = dict(sorted((stager, modified) for stager, modified in staged))
        for stager, last_write in last_writes.items():
            if self._has_died(stager, last_write):
                logger.info("removing the staged logs of a writer that has gone from %s", self._database.location)
                self._destroy_staged(stager)

    def prepare(self) -> None:
        """Take the lock that protects our staged logs."""
        if self.stager is not None:
            return
        self.remove_abandoned()
        stager = ("" if self._locks.are_exclusive else _UNLOCKED_STAGER) + secrets.token_hex(8)
        if not self._locks.try_acquire(_staging_lock(stager)):
            raise SessionLockedError("the lock for staging a log is taken", hint="Try again")
        self.stager = stager

    def note_committed(self, log_ids: set[int]) -> None:
        """Note that these logs are live or backups now."""
        self.log_ids -= log_ids
        if self.stager and not self.log_ids:  # A server has room for only so many locks.
            self._locks.release(_staging_lock(self.stager))
            self.stager = None

    def discard(self) -> None:
        """Destroy what was staged and not committed."""
        # In a forked child, what is staged belongs to the parent, which may yet commit it.
        if self.log_ids and self.stager and os.getpid() == self._process:
            self.log_ids.clear()
            self._destroy_staged(self.stager)

    def _has_died(self, stager: str, last_write: float) -> bool:
        if stager.startswith(_UNLOCKED_STAGER):
            return time.time() - last_write > _ABANDONED_AFTER_SECONDS
        return not self._locks.is_held(_staging_lock(stager))

    def _destroy_staged(self, stager: str) -> None:
        # Looked up again in the transaction, since their claim may have committed them just before it let go.
        with self._locks.writing(durable=False) as connection:
            log_ids = [log_id for (log_id,) in connection.rows(statements.STAGED_BY, owner=stager)]
            destroy_logs(connection, log_ids)
        if log_ids:
            try:
                self._database.erase_deleted()
            except BackendError as error:  # Nobody asked for this delete, and the next one erases these too.
                logger.warning("a staged log is not yet erased: %s", error)


def _staging_lock(stager: str) -> str:
    return f"staging {stager}"
