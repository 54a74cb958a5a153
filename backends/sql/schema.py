"""The tables, and how any string fits into a text column. docs/sql-schema.md describes both for users."""

import hashlib
import json
import re

from sqlalchemy import (
    BigInteger,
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

from turnlog.format.errors import UnsupportedFormatError

SCHEMA_VERSION = 3
LABELS_SINCE = 2  # The schema that added labels, checkpoints, attachments and `last_active`.

# The states of a log.
LIVE = literal_column("'live'", Text)
BACKUP = literal_column("'backup'", Text)
STAGED = literal_column("'staged'", Text)

# In SQLite only a column declared INTEGER can be the row id, and it has 64 bits anyway.
Int64 = BigInteger().with_variant(Integer, "sqlite")
metadata = MetaData()

sessions = Table(
    "turnlog_sessions",
    metadata,
    Column("session_key", Text, primary_key=True),
    Column("id", Text, nullable=False),
    # The fork point. `seed_length` is NULL exactly if there is none.
    Column("parent_session", Text),
    Column("seed_length", Int64),
    Column("notes", LargeBinary, nullable=False),
)

# What an append changes is kept apart from the header, which may be large and never changes.
logs = Table(
    "turnlog_logs",
    metadata,
    Column("log_id", Int64, primary_key=True, autoincrement=False),
    Column("session_key", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("backup_order", Int64),
    Column("staged_by", Text),
    Column("plain_size", Int64, nullable=False),
    Column("stored_size", Int64, nullable=False),
    Column("checksum", Int64, nullable=False),
    Column("modified", Double, nullable=False),
    # The time of the live log's latest event. Each append sets it, to NULL if the time is not known.
    Column("last_active", Int64),
    Column("sort_id", LargeBinary),  # See `to_sort_id`. It is set together with `last_active`.
)

headers = Table(
    "turnlog_headers",
    metadata,
    Column("log_id", Int64, primary_key=True, autoincrement=False),
    Column("version", Int64),
    Column("created_at", Int64),
    Column("cwd", Text),
    Column("parent_session", Text),
    Column("is_seeded", Integer),
    Column("origin", Text),
    Column("delegation_depth", Int64),
    Column("agent_preset", Text),
    Column("subagent_of_key", Text),
    Column("line", LargeBinary, nullable=False),
)

blocks = Table(
    "turnlog_blocks",
    metadata,
    Column("log_id", Int64, primary_key=True),
    Column("plain_end", Int64, primary_key=True),
    Column("checksum", Int64, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

tails = Table(
    "turnlog_tails",
    metadata,
    Column("session_key", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

checkpoints = Table(
    "turnlog_checkpoints",
    metadata,
    Column("log_id", Int64, primary_key=True, autoincrement=False),
    Column("data", LargeBinary, nullable=False),
)

labels = Table(
    "turnlog_labels",
    metadata,
    Column("session_key", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Column("digest", Int64, nullable=False),  # Of the name and the value, which may be too long to index.
    # Copies from the live log, so that one index gives a label's sessions in order. A trigger updates `last_active`.
    Column("last_active", Int64),
    Column("sort_id", LargeBinary, nullable=False),
)

# An attachment counts as stored once it has a row here. Its chunks are written first.
attachments = Table(
    "turnlog_attachments",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("size", Int64, nullable=False),
    Column("chunks", Int64, nullable=False),
)

chunks = Table(
    "turnlog_attachment_chunks",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("number", Int64, primary_key=True),
    Column("padding", LargeBinary, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

holds = Table(
    "turnlog_attachment_holds",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("token", Text, primary_key=True),
    Column("session_key", Text, nullable=False),
    Column("taken", Double, nullable=False),
    Index("turnlog_attachment_holds_by_session", "session_key"),
)

# Sessions from schema 1, whose logs may refer to attachments that they do not hold.
unindexed = Table("turnlog_unindexed_sessions", metadata, Column("session_key", Text, primary_key=True))

_staged = logs.c.staged_by.is_not(None)
_subagent = headers.c.subagent_of_key.is_not(None)
_live = logs.c.state == LIVE
Index("turnlog_logs_by_session", logs.c.session_key, logs.c.state)
Index("turnlog_logs_staged", logs.c.staged_by, sqlite_where=_staged, postgresql_where=_staged)
Index("turnlog_headers_by_parent", headers.c.subagent_of_key, sqlite_where=_subagent, postgresql_where=_subagent)
Index("turnlog_labels_by_activity", labels.c.digest, labels.c.last_active, labels.c.sort_id)
logs_by_activity = Index(
    "turnlog_logs_by_activity", logs.c.last_active, logs.c.sort_id, sqlite_where=_live, postgresql_where=_live
)
_has_parent = headers.c.parent_session.is_not(None)
headers_by_parent_session = Index(
    "turnlog_headers_by_parent_session",
    headers.c.parent_session,
    sqlite_where=_has_parent,
    postgresql_where=_has_parent,
    postgresql_using="hash",  # An id may be too long for a B-tree.
)

SCHEMA_1_TABLES = (sessions, logs, headers, blocks, tails)

_NEEDS_QUOTING = re.compile('^"|[\0\ud800-\udfff]')
# PostgreSQL cannot index much more than 2,700 bytes.
_LONGEST_KEY = 256
LONGEST_SORT_ID = 512


def require_known_schema(version: int, location: str) -> None:
    """Refuse a store that a newer turnlog has written."""
    if version > SCHEMA_VERSION:
        raise UnsupportedFormatError(
            f"the database has schema version {version}, and this build reads up to {SCHEMA_VERSION}: "
            "it was written by a newer turnlog",
            hint="Upgrade turnlog",
            location=location,
        )


def to_text(string: str) -> str:
    """The string itself, or its JSON form if a database would refuse it or it could be taken for a JSON form."""
    return json.dumps(string) if _NEEDS_QUOTING.search(string) else string


def optional_text(string: str | None) -> str | None:
    """As `to_text`, for a column that may be NULL."""
    return None if string is None else to_text(string)


def from_text(text: str) -> str:
    """The inverse of `to_text`."""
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


def to_sort_id(session_id: str) -> bytes:
    """The start of an id as bytes, which every database sorts alike. It orders sessions of equal `last_active`."""
    return session_id.encode(errors="surrogatepass")[:LONGEST_SORT_ID]


def digest64(text: str) -> int:
    """A hash that fits a signed 64-bit column."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], signed=True)
