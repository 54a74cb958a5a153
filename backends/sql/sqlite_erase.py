"""Making sure that deleted text is gone from an SQLite store's files.

Three things would keep it there:

1. Freed space is not overwritten, unless `secure_delete` is on. Every connection turns it on.
2. A DELETE makes SQLite move the neighbouring rows between pages. That leaves stray copies of them, which even
   `secure_delete` misses when those rows are deleted later. So a block is emptied in place and never deleted. When
   emptied blocks waste half of the file, the table is rebuilt without them.
3. The write-ahead log keeps old versions of pages. It is truncated after every delete.
"""

import logging
import time

from turnlog.backends.sql.sqlite_file import SqliteConnection
from turnlog.format.errors import BackendError

logger = logging.getLogger(__name__)

_WAIT_FOR_READERS_SECONDS = 10
_CHECKPOINT_TIMEOUT_MILLISECONDS = 2000
# The most that an emptied block leaves unused in its page, and the size of its key in the table and in the index.
_MOST_BYTES_IN_PAGE, _KEY_BYTES = 4096, 50


def create_waste_counter(connection: SqliteConnection, migrating: bool) -> None:
    """Add the table that counts the bytes wasted by emptied blocks."""
    connection.execute("CREATE TABLE turnlog_waste (bytes INTEGER NOT NULL)")
    # Deletes under schema 1 may have left stray copies, so the first delete in such a store rebuilds the table.
    connection.execute("INSERT INTO turnlog_waste VALUES (:bytes)", bytes=1 << 60 if migrating else 0)


class ErasingConnection(SqliteConnection):
    """A connection to a turnlog store, which deletes text without leaving copies."""

    def destroy_blocks(self, log_id: int) -> None:
        wasted = f"SELECT total(min(length(data), {_MOST_BYTES_IN_PAGE}) + {_KEY_BYTES}) FROM turnlog_blocks"
        self.execute(f"UPDATE turnlog_waste SET bytes = bytes + ({wasted} WHERE log_id = :log)", log=log_id)
        self.execute("UPDATE turnlog_blocks SET data = x'' WHERE log_id = :log", log=log_id)

    def destroy_tails(self, session_key: str) -> None:
        # Tails are rare, so their table is small enough to rebuild each time.
        if self.rows("SELECT 1 FROM turnlog_tails WHERE session_key = :key", key=session_key):
            _rebuild(self, "turnlog_tails", "session_key != :key", key=session_key)


def erase_deleted(connection: SqliteConnection) -> None:
    """Give wasted space back if there is much of it, and empty the write-ahead log."""
    try:
        _drop_emptied_blocks(connection)
    except BackendError as error:
        logger.warning("the space of deleted sessions is not given back yet: %s", error)
    try:
        _truncate_wal(connection)
    except BackendError as error:
        raise TextRemainsError(
            f"the change is stored, but the deleted text is still in the database's files: {error.finding}",
            hint="It goes with the next delete, or when the last program closes the database",
        ) from error


class TextRemainsError(BackendError):
    """A delete has taken effect, but what it deleted can still be found in the files."""


def _drop_emptied_blocks(connection: SqliteConnection) -> None:
    is_due = "SELECT 1 FROM turnlog_waste, pragma_page_count, pragma_page_size WHERE 2 * bytes > page_count * page_size"
    if connection.rows(is_due):
        with connection.writing():
            if connection.rows(is_due):  # Another process may have been quicker.
                _rebuild(connection, "turnlog_blocks", "length(data) > 0")
                connection.execute("UPDATE turnlog_waste SET bytes = 0")


def _rebuild(connection: SqliteConnection, table: str, keep: str, **parameters: str) -> None:
    """Keep only some rows of a table. Emptying it whole and filling it from the start moves no row between pages."""
    connection.execute(f"CREATE TABLE turnlog_rebuilding AS SELECT * FROM {table} WHERE {keep}", **parameters)
    connection.execute(f"DELETE FROM {table}")
    connection.execute(f"INSERT INTO {table} SELECT * FROM turnlog_rebuilding")
    connection.execute("DROP TABLE turnlog_rebuilding")


def _truncate_wal(connection: SqliteConnection) -> None:
    """Move the write-ahead log into the database, and cut it to nothing. That has to wait for every open read."""
    deadline = time.monotonic() + _WAIT_FOR_READERS_SECONDS
    while True:
        # Before SQLite 3.51.3, a checkpoint that runs beside a commit can lose that commit (the "WAL-reset bug").
        # A TRUNCATE checkpoint keeps writers out, but runs beside them if it cannot get the write lock in time.
        # So we first wait for our turn to write, and then give it a timeout far longer than a write takes.
        with connection.writing():
            pass
        started = time.monotonic()
        connection.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MILLISECONDS}")
        try:
            is_blocked = connection.rows("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
        finally:
            connection.execute("PRAGMA busy_timeout = 0")
        if not is_blocked:
            return
        if time.monotonic() > deadline:
            raise BackendError("another program is in the middle of reading it")
        time.sleep(max(0.002, time.monotonic() - started))  # Writers were kept out meanwhile, so give them as long.
