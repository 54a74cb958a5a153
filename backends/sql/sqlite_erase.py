"""Making sure that deleted text is gone from an SQLite store's files.

Three things would keep it there:

1. Freed space is not overwritten, unless `secure_delete` is on. Every connection turns it on.
2. A DELETE makes SQLite move the neighbouring rows between pages. That leaves stray copies of them, which even
   `secure_delete` misses when those rows are deleted later. So does an UPDATE that makes a row longer. Blocks and the
   texts of labels are therefore only appended to their tables, and emptied in place. When emptied rows waste half of
   the file, the tables are rebuilt without them.
3. The write-ahead log keeps old versions of pages. It is truncated after every delete.

A delete's own transaction only queues its logs. Their blocks are emptied afterwards in small steps, so that a delete
needs little free space and never keeps other writers waiting for long.
"""

import logging
import time

from turnlog.backends.sql.database import DiskFullError
from turnlog.backends.sql.sqlite_file import SqliteConnection
from turnlog.format.errors import BackendError

logger = logging.getLogger(__name__)

_WAIT_FOR_READERS_SECONDS = 10
_CHECKPOINT_TIMEOUT_MILLISECONDS = 2000
# The most that an emptied block leaves unused in its page, and the size of its key in the table and in the index.
_MOST_BYTES_IN_PAGE, _KEY_BYTES = 4096, 50
# A step empties this many blocks, each of which may lie in a page of its own, or fewer once they have this many bytes.
_STEP_BLOCKS, _STEP_BYTES = 64, 256 << 10

# The view takes every statement that the table took, so the schema's version stays the same.
_ERASING_TABLES = (
    "CREATE TABLE turnlog_erasing (log_id INTEGER PRIMARY KEY, emptied_to INTEGER NOT NULL)",
    "CREATE TABLE turnlog_label_texts (text_id INTEGER PRIMARY KEY, name TEXT, value TEXT)",
    """CREATE TABLE turnlog_label_index (
           text_id INTEGER PRIMARY KEY, session_key TEXT NOT NULL, digest INTEGER NOT NULL, last_active INTEGER,
           sort_id BLOB NOT NULL)""",
    "INSERT INTO turnlog_label_texts SELECT rowid, name, value FROM turnlog_labels ORDER BY rowid",
    "INSERT INTO turnlog_label_index SELECT rowid, session_key, digest, last_active, sort_id FROM turnlog_labels",
    "DROP TRIGGER IF EXISTS turnlog_activity_changed",
    "DROP TABLE turnlog_labels",
    "CREATE INDEX turnlog_labels_by_session ON turnlog_label_index (session_key)",
    "CREATE INDEX turnlog_labels_by_activity ON turnlog_label_index (digest, last_active, sort_id)",
    """CREATE VIEW turnlog_labels AS SELECT session_key, name, value, digest, last_active, sort_id
       FROM turnlog_label_index LEFT JOIN turnlog_label_texts USING (text_id)""",
    """CREATE TRIGGER turnlog_label_added INSTEAD OF INSERT ON turnlog_labels BEGIN
           INSERT INTO turnlog_label_texts (name, value) VALUES (new.name, new.value);
           INSERT INTO turnlog_label_index
           VALUES (last_insert_rowid(), new.session_key, new.digest, new.last_active, new.sort_id);
       END""",
    f"""CREATE TRIGGER turnlog_label_deleted INSTEAD OF DELETE ON turnlog_labels BEGIN
           UPDATE turnlog_waste SET bytes = bytes + length(CAST(old.name || old.value AS BLOB)) + {_KEY_BYTES};
           UPDATE turnlog_label_texts SET name = NULL, value = NULL WHERE name = old.name
               AND text_id IN (SELECT text_id FROM turnlog_label_index WHERE session_key = old.session_key);
           DELETE FROM turnlog_label_index WHERE session_key = old.session_key
               AND (SELECT name FROM turnlog_label_texts WHERE text_id = turnlog_label_index.text_id) IS NULL;
       END""",
    """CREATE TRIGGER turnlog_activity_changed AFTER UPDATE OF last_active ON turnlog_logs
       WHEN old.last_active IS NOT new.last_active
       BEGIN UPDATE turnlog_label_index SET last_active = new.last_active WHERE session_key = new.session_key; END""",
)


def create_waste_counter(connection: SqliteConnection, migrating: bool) -> None:
    """Add the table that counts the bytes wasted by emptied blocks."""
    connection.execute("CREATE TABLE turnlog_waste (bytes INTEGER NOT NULL)")
    # Deletes under schema 1 may have left stray copies, so the first delete in such a store rebuilds the table.
    connection.execute("INSERT INTO turnlog_waste VALUES (:bytes)", bytes=1 << 60 if migrating else 0)


def has_erasing_tables(connection: SqliteConnection) -> bool:
    """Whether `create_erasing_tables` has been done. A store of schema 2 may lack them until its next write."""
    return bool(connection.rows("SELECT 1 FROM sqlite_master WHERE name = 'turnlog_erasing'"))


def create_erasing_tables(connection: SqliteConnection) -> None:
    """Add the queue of deleted logs, and part the labels' texts from their index, whose rows move with each append."""
    for statement in _ERASING_TABLES:
        connection.execute(statement)


class ErasingConnection(SqliteConnection):
    """A connection to a turnlog store, which deletes text without leaving copies."""

    def destroy_blocks(self, log_id: int) -> None:
        self.execute("INSERT OR REPLACE INTO turnlog_erasing VALUES (:log, 0)", log=log_id)

    def destroy_tails(self, session_key: str) -> None:
        # Tails are rare, so their table is small enough to rebuild each time.
        if self.rows("SELECT 1 FROM turnlog_tails WHERE session_key = :key", key=session_key):
            _rebuild(self, "turnlog_tails", "session_key != :key", key=session_key)


def erase_deleted(connection: SqliteConnection) -> None:
    """Empty the blocks of deleted logs, give wasted space back if there is much, and empty the write-ahead log."""
    try:
        empty_queued_blocks(connection)
        try:
            _drop_emptied_rows(connection)
        except BackendError as error:
            logger.warning("the space of deleted sessions is not given back yet: %s", error)
        truncate_wal(connection)
    except BackendError as error:
        raise TextRemainsError(
            f"the change is stored, but the deleted text is still in the database's files: {error.finding}",
            hint="It goes with the next delete",
        ) from error


def purge(connection: SqliteConnection) -> None:
    """Also rebuild the tables with text whose rows do move between pages: a header has the project's name."""
    with connection.writing():
        for table in ("turnlog_headers", "turnlog_sessions"):
            _rebuild(connection, table, "1")
    erase_deleted(connection)


class TextRemainsError(BackendError):
    """A delete has taken effect, but what it deleted can still be found in the files."""


def empty_queued_blocks(connection: SqliteConnection) -> None:
    """Empty the blocks of every deleted log, including those of a delete that was interrupted."""
    while connection.rows("SELECT 1 FROM turnlog_erasing LIMIT 1"):
        try:
            _empty_some_blocks(connection)
        except DiskFullError:
            truncate_wal(connection)  # The earlier steps have filled it.
            _empty_some_blocks(connection)


def _empty_some_blocks(connection: SqliteConnection) -> None:
    with connection.writing(durable=False):  # A step that a crash undoes is still in the queue.
        for log_id, start in connection.rows("SELECT log_id, emptied_to FROM turnlog_erasing LIMIT 1"):
            remaining = "log_id = :log AND plain_end > :start"
            query = f"SELECT plain_end, length(data) FROM turnlog_blocks WHERE {remaining} ORDER BY plain_end"
            blocks = connection.rows(f"{query} LIMIT {_STEP_BLOCKS}", log=log_id, start=start)
            end, size, wasted = start, 0, 0
            for plain_end, length in blocks:
                end, size = plain_end, size + length
                wasted += min(length, _MOST_BYTES_IN_PAGE) + _KEY_BYTES
                if size >= _STEP_BYTES:
                    break
            emptying = f"UPDATE turnlog_blocks SET data = x'' WHERE {remaining} AND plain_end <= :end"
            connection.execute(emptying, log=log_id, start=start, end=end)
            connection.execute("UPDATE turnlog_waste SET bytes = bytes + :wasted", wasted=wasted)
            if blocks:
                connection.execute(
                    "UPDATE turnlog_erasing SET emptied_to = :end WHERE log_id = :log", log=log_id, end=end
                )
            else:
                connection.execute("DELETE FROM turnlog_erasing WHERE log_id = :log", log=log_id)


def _drop_emptied_rows(connection: SqliteConnection) -> None:
    is_due = "SELECT 1 FROM turnlog_waste, pragma_page_count, pragma_page_size WHERE 2 * bytes > page_count * page_size"
    if connection.rows(is_due):
        with connection.writing():
            if connection.rows(is_due):  # Another process may have been quicker.
                _rebuild(connection, "turnlog_blocks", "length(data) > 0")
                _rebuild(connection, "turnlog_label_texts", "name IS NOT NULL")
                connection.execute("UPDATE turnlog_waste SET bytes = 0")


def _rebuild(connection: SqliteConnection, table: str, keep: str, **parameters: str) -> None:
    """Keep only some rows of a table. Emptying it whole and filling it from the start moves no row between pages."""
    connection.execute(f"CREATE TABLE turnlog_rebuilding AS SELECT * FROM {table} WHERE {keep}", **parameters)
    connection.execute(f"DELETE FROM {table}")
    connection.execute(f"INSERT INTO {table} SELECT * FROM turnlog_rebuilding")
    connection.execute("DROP TABLE turnlog_rebuilding")


def truncate_wal(connection: SqliteConnection) -> None:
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
