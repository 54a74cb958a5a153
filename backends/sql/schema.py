"""The tables, and how any string fits into a text column. docs/sql-schema.md describes both for users."""

import hashlib
import json
import re

from sqlalchemy import (
    BigInteger,
    ClauseElement,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    literal_column,
)
from sqlalchemy.schema import CreateIndex, CreateTable

from turnlog.format.errors import UnsupportedFormatError

SCHEMA_VERSION = 1

# The states of a log.
LIVE = literal_column("'live'", Text)
BACKUP = literal_column("'backup'", Text)
STAGED = literal_column("'staged'", Text)

# In SQLite only a column declared INTEGER can be the row id, and it has 64 bits anyway.
_Int64 = BigInteger().with_variant(Integer, "sqlite")
_metadata = MetaData()

sessions = Table(
    "turnlog_sessions",
    _metadata,
    Column("session_key", Text, primary_key=True),
    Column("id", Text, nullable=False),
    # The fork point. `seed_length` is NULL exactly if there is none.
    Column("parent_session", Text),
    Column("seed_length", _Int64),
    Column("notes", LargeBinary, nullable=False),
)

# What an append changes is kept apart from the header, which may be large and never changes.
logs = Table(
    "turnlog_logs",
    _metadata,
    Column("log_id", _Int64, primary_key=True, autoincrement=False),
    Column("session_key", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("backup_order", _Int64),
    Column("staged_by", Text),
    Column("plain_size", _Int64, nullable=False),
    Column("stored_size", _Int64, nullable=False),
    Column("checksum", _Int64, nullable=False),
    Column("modified", Double, nullable=False),
)

headers = Table(
    "turnlog_headers",
    _metadata,
    Column("log_id", _Int64, primary_key=True, autoincrement=False),
    Column("version", _Int64),
    Column("created_at", _Int64),
    Column("cwd", Text),
    Column("parent_session", Text),
    Column("is_seeded", Integer),
    Column("origin", Text),
    Column("delegation_depth", _Int64),
    Column("agent_preset", Text),
    Column("subagent_of_key", Text),
    Column("line", LargeBinary, nullable=False),
)

blocks = Table(
    "turnlog_blocks",
    _metadata,
    Column("log_id", _Int64, primary_key=True),
    Column("plain_end", _Int64, primary_key=True),
    Column("checksum", _Int64, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

tails = Table(
    "turnlog_tails",
    _metadata,
    Column("session_key", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

_staged = logs.c.staged_by.is_not(None)
_subagent = headers.c.subagent_of_key.is_not(None)
_INDEXES = (
    Index("turnlog_logs_by_session", logs.c.session_key, logs.c.state),
    Index("turnlog_logs_staged", logs.c.staged_by, sqlite_where=_staged, postgresql_where=_staged),
    Index("turnlog_headers_by_parent", headers.c.subagent_of_key, sqlite_where=_subagent, postgresql_where=_subagent),
)

TABLE_NAMES = tuple(_metadata.tables)
CREATE_SCHEMA: list[ClauseElement] = [*map(CreateTable, _metadata.tables.values()), *map(CreateIndex, _INDEXES)]

_NEEDS_QUOTING = re.compile('^"|[\0\ud800-\udfff]')
# PostgreSQL cannot index much more than 2,700 bytes.
_LONGEST_KEY = 256


def require_known_schema(version: int, location: str) -> None:
    if version > SCHEMA_VERSION:
        raise UnsupportedFormatError(
            f"the database has schema version {version}, and this build reads up to {SCHEMA_VERSION}: "
            "it was written by a newer turnlog. Upgrade turnlog",
            location=location,
        )


def to_text(string: str) -> str:
    """The string itself, or its JSON form if a database would refuse it or it could be taken for a JSON form."""
    return json.dumps(string) if _NEEDS_QUOTING.search(string) else string


def optional_text(string: str | None) -> str | None:
    return None if string is None else to_text(string)


def from_text(text: str) -> str:
    if not text.startswith('"'):
        return text
    try:
        return str(json.loads(text))
    except ValueError:  # Edited by hand, which must not spoil the listing of every other session.
        return text


def to_key(session_id: str) -> str:
    """An id in a form short enough to index. A shortened one is longer than any other, so the two never meet."""
    text = to_text(session_id)
    if len(text) <= _LONGEST_KEY:
        return text
    return f"{text[:_LONGEST_KEY]}#{hashlib.sha256(text.encode()).hexdigest()}"
