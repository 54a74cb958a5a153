"""Chooses the backend for an SQLite file, by whose database it is: turnlog's, the harness's or the OpenAI SDK's."""

import os
import re
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from turnlog.backends.contract import Backend
from turnlog.backends.sources import harness_sqlite, openai_sqlite
from turnlog.backends.sql.backend import SqlBackend
from turnlog.backends.sql.database import DiskFullError, refuse_options
from turnlog.backends.sql.sqlite import APPLICATION_ID, SqliteDatabase
from turnlog.backends.sql.sqlite_file import Identity, connect_read_only, connect_without_locks
from turnlog.format.errors import ConfigError, TurnlogError

_URL = re.compile(r"sqlite(?:\+pysqlite)?:///([^\0]+)", re.IGNORECASE)


def open_sqlite(url: str, options: Mapping[str, Any]) -> Backend:
    """Open an SQLite store. The path is taken literally: `?`, `#` and `%` mean nothing special in it."""
    match = _URL.fullmatch(url)
    if match is None or match[1] == ":memory:":
        raise ConfigError(
            f"{url!r} names no file", hint="Write sqlite:///relative/path.db or sqlite:////absolute/path.db"
        )
    path = os.path.abspath(os.path.expanduser(match[1]))
    location = f"sqlite:///{path}"
    refuse_options(options, location)
    # As SQLite does, so that every name of the file leads to the same -wal file and the same locks.
    path = os.path.realpath(path)
    # Whatever is wrong with the file comes up again at its first use.
    with suppress(TurnlogError):
        application_id = _identify(path).application_id
        if application_id == harness_sqlite.APPLICATION_ID:
            return harness_sqlite.HarnessSqliteBackend(path, location)
        if application_id != APPLICATION_ID and (tables := openai_sqlite.find_tables(path)):
            return openai_sqlite.OpenAiSqliteBackend(path, location, tables)
    return SqlBackend(SqliteDatabase(path, location))


def _identify(path: str) -> Identity:
    """Ask whose database it is, without changing its files."""
    try:
        with closing(connect_read_only(path)) as connection:
            return connection.identify()
    except DiskFullError:
        with closing(connect_without_locks(path)) as connection:
            return connection.identify()
