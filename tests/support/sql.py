"""An SQL store as seen from outside its backend."""

import multiprocessing
import os
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import zstandard

from tests.support import postgres
from turnlog.backends.sql.dictionary import DICTIONARY
from turnlog.backends.sql.sqlite_file import SqliteConnection

TABLES = ("sessions", "logs", "headers", "blocks", "tails", "checkpoints", "labels")


def connection_class(url):
    """The backend's class of connections. PostgreSQL's needs psycopg, so it is imported only for its own tests."""
    if url.startswith("postgres"):
        from turnlog.backends.sql.postgres_connection import PostgresConnection

        return PostgresConnection
    return SqliteConnection


def run_sql(url, statement, *parameters):
    """Run one statement, with `?` for each parameter, on either kind of database. Returns its rows."""
    if url.startswith("postgres"):
        return postgres.run_sql(url, statement.replace("?", "%s"), parameters or None)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as connection:
        return connection.execute(statement, parameters).fetchall()


def row_counts(url):
    """The rows of each table, without the emptied blocks that SQLite keeps for a while."""
    only = {"blocks": "WHERE length(data) > 0"}
    return {name: run_sql(url, f"SELECT count(*) FROM turnlog_{name} {only.get(name, '')}")[0][0] for name in TABLES}


def save_checkpoint(backend, session_id, last_active, checkpoint=None):
    with backend.claim(session_id) as claim:
        claim.save_checkpoint(backend.stat(session_id).live.revision, last_active, checkpoint)


class SqlHooks:
    """What the conformance kit needs in order to get around the backend."""

    def plant(self, location, session_id, version, header_line, body):
        log_id = row_counts(location)["logs"] + 1
        run_sql(location, "INSERT INTO turnlog_sessions VALUES (?, ?, NULL, NULL, ?)", session_id, session_id, b"")
        log = (log_id, session_id, len(body), len(body))
        run_sql(location, "INSERT INTO turnlog_logs VALUES (?, ?, 'live', NULL, NULL, ?, ?, 0, 0, NULL, NULL)", *log)
        header = (log_id, version, header_line)
        run_sql(location, "INSERT INTO turnlog_headers (log_id, version, line) VALUES (?, ?, ?)", *header)
        run_sql(location, "INSERT INTO turnlog_blocks VALUES (?, ?, 0, ?)", log_id, len(body), body)

    def damage(self, location, session_id):
        live = "SELECT log_id FROM turnlog_logs WHERE session_key = ? AND state = 'live'"
        query = f"SELECT log_id, plain_end, data FROM turnlog_blocks WHERE log_id IN ({live}) ORDER BY plain_end"
        blocks = run_sql(location, query, session_id)
        log_id, end, data = blocks[len(blocks) // 2]
        changed = bytearray(data)
        changed[len(data) // 2] ^= 1
        update = "UPDATE turnlog_blocks SET data = ? WHERE log_id = ? AND plain_end = ?"
        run_sql(location, update, bytes(changed), log_id, end)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def frames_in(content):
    """The content of each whole zstd frame that lies anywhere in these bytes, as a block does in an SQLite file."""
    dictionary = zstandard.ZstdCompressionDict(DICTIONARY, zstandard.DICT_TYPE_RAWCONTENT)
    decompressor = zstandard.ZstdDecompressor(dictionary)
    for start in re.finditer(re.escape(zstandard.FRAME_HEADER), content):
        with suppress(zstandard.ZstdError):
            yield decompressor.decompressobj().decompress(content[start.start() : start.start() + 4096])


def in_child(function):
    """Call it in a forked process, which it may hobble, and return its result."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function()))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        process.join()


def without_write_access(source, function, folder_mode=0o555):
    """Call `function` with a copy of the folder's files that it can only read, and check that they stay as they are."""

    def unprivileged():
        if os.geteuid() == 0:  # Modes mean nothing to root.
            os.setuid(65534)
        return function(folder)

    # Not under pytest's own folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in filter(Path.is_file, source.iterdir()):
            shutil.copyfile(path, folder / path.name).chmod(0o444)
        folder.chmod(folder_mode)
        before = files_in(folder)
        result = in_child(unprivileged)
        assert files_in(folder) == before
        return result
