"""Every statement that the backend runs, built once. Parameters are named apart from the columns they are set to."""

from typing import Any

from sqlalchemy import (
    ColumnElement,
    Select,
    and_,
    bindparam,
    cast,
    delete,
    func,
    insert,
    literal_column,
    null,
    select,
    update,
)

from turnlog.backends.sql.schema import BACKUP, LIVE, STAGED, blocks, headers, logs, sessions, tails

_KEY = bindparam("key", None, sessions.c.session_key.type)
_LOG = bindparam("log", None, logs.c.log_id.type)


def _typed(*columns: ColumnElement[Any]) -> list[ColumnElement[Any]]:
    """In SQLite, damage or an edit by hand can put any type into any column."""
    return [cast(column, column.type) for column in columns]


def _filled(*columns: ColumnElement[Any]) -> list[ColumnElement[Any]]:
    """Damage can also put NULL where the schema forbids it. What stands in for it then fails the checksum."""
    return [cast(func.coalesce(column, literal_column("'0'")), column.type) for column in columns]


_LOG_COLUMNS = (
    *_filled(headers.c.line, *logs.c["log_id", "state", "backup_order"]),
    *_filled(*logs.c["plain_size", "stored_size", "checksum", "modified"]),
    *_typed(headers.c.version),
)
_kept = and_(logs.c.session_key == sessions.c.session_key, logs.c.state != STAGED)
_header_of_log = headers.c.log_id == logs.c.log_id

# Reading

_tail_of_session = tails.c.session_key == sessions.c.session_key
# A row for each log and tail. The joins are outer, so that a session that has lost its log can be seen and deleted.
ENTRIES: Select[*tuple[Any, ...]] = select(
    *_filled(sessions.c.id, sessions.c.notes),
    *_typed(sessions.c.parent_session, sessions.c.seed_length, tails.c.name),
    *_LOG_COLUMNS,
).select_from(sessions.outerjoin(logs, _kept).outerjoin(headers, _header_of_log).outerjoin(tails, _tail_of_session))
ENTRY = ENTRIES.where(sessions.c.session_key == _KEY)

_children = (
    select(logs.c.session_key)
    .join(headers, _header_of_log)
    .where(headers.c.subagent_of_key == _KEY, logs.c.state == LIVE)
    .correlate(None)
)
CHILDREN = ENTRIES.where(sessions.c.session_key.in_(_children))

SESSION_EXISTS = select(sessions.c.session_key).where(sessions.c.session_key == _KEY)
_with_header = select(*_LOG_COLUMNS).select_from(logs.outerjoin(headers, _header_of_log))
LIVE_LOG = _with_header.where(logs.c.session_key == _KEY, logs.c.state == LIVE)
BACKUP_LOGS = _with_header.where(logs.c.session_key == _KEY, logs.c.state == BACKUP)
LOG = _with_header.where(logs.c.log_id == _LOG)

BLOCKS = (
    select(*_filled(*blocks.c["plain_end", "checksum", "data"]))
    .where(blocks.c.log_id == _LOG, blocks.c.plain_end > bindparam("after"), blocks.c.plain_end <= bindparam("until"))
    .order_by(blocks.c.plain_end)
)
CHECKSUM_AT = select(blocks.c.checksum).where(blocks.c.log_id == _LOG, blocks.c.plain_end == bindparam("at"))
TAIL = select(*_filled(tails.c.data)).where(tails.c.session_key == _KEY, tails.c.name == bindparam("tail"))
TAIL_NAMES = select(tails.c.name).where(tails.c.session_key == _KEY)

# Writing

ADD_SESSION = insert(sessions)
ADD_LOG = insert(logs)
ADD_HEADER = insert(headers)
ADD_BLOCK = insert(blocks)
ADD_TAIL = insert(tails)

# Changes no row unless the log is as the writer last saw it.
ADVANCE_LOG = (
    update(logs)
    .where(
        logs.c.log_id == _LOG,
        logs.c.session_key == _KEY,
        logs.c.state == bindparam("expected_state"),
        logs.c.plain_size == bindparam("old_size"),
        logs.c.checksum == bindparam("old_checksum"),
    )
    .values(
        plain_size=bindparam("new_size"),
        checksum=bindparam("new_checksum"),
        stored_size=logs.c.stored_size + bindparam("added"),
        modified=bindparam("now"),
    )
)

LOGS_TO_CHANGE = (
    select(*_filled(*logs.c["log_id", "plain_size", "checksum", "state", "backup_order"]))
    .where(logs.c.session_key == _KEY)
    .with_for_update()
)
SET_STATE = (
    update(logs)
    .where(logs.c.log_id == _LOG)
    .values(state=bindparam("new_state"), backup_order=bindparam("place"), staged_by=null())
)
SET_METADATA = (
    update(sessions)
    .where(sessions.c.session_key == _KEY)
    .values(parent_session=bindparam("parent"), seed_length=bindparam("seed"), notes=bindparam("new_notes"))
)

STAGED_LOGS = select(logs.c.log_id, logs.c.staged_by).where(logs.c.staged_by.is_not(None))
STAGED_BY = select(logs.c.log_id).where(logs.c.staged_by == bindparam("owner")).with_for_update()

DESTROY_LOG = tuple(delete(table).where(table.c.log_id == _LOG) for table in (blocks, headers, logs))
DESTROY_SESSION = tuple(delete(table).where(table.c.session_key == _KEY) for table in (tails, sessions))
