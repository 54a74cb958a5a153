"""The statements on sessions and logs, each built once.

SQLAlchemy reserves a column's name in the statements that set it, so parameters have other names.
"""

import functools
import json
from collections.abc import Iterable
from typing import Any

from sqlalchemy import (
    ColumnElement,
    CompoundSelect,
    Select,
    Table,
    Text,
    Update,
    and_,
    bindparam,
    cast,
    delete,
    func,
    insert,
    literal_column,
    null,
    or_,
    select,
    union_all,
    update,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from turnlog.backends.sql.schema import (
    BACKUP,
    LIVE,
    SCHEMA_VERSION,
    STAGED,
    Int64,
    blocks,
    checkpoints,
    headers,
    labels,
    logs,
    sessions,
    tails,
)

_VERSIONS = range(1, SCHEMA_VERSION + 1)
KEY = bindparam("key", None, sessions.c.session_key.type)
_LOG = bindparam("log", None, logs.c.log_id.type)


class _JsonObject(FunctionElement[str]):
    """Gathers rows of a name and a value into one JSON object."""

    inherit_cache = True


@compiles(_JsonObject)
def _compile_json_object(element: _JsonObject, compiler: SQLCompiler, **options: Any) -> str:
    name = "json_group_object" if compiler.dialect.name == "sqlite" else "json_object_agg"
    return f"{name}({compiler.process(element.clauses, **options)})"


class _IsAmong(FunctionElement[bool]):
    """`column IN (subquery)` for a correlated subquery, in the form that each database answers from an index."""

    inherit_cache = True


@compiles(_IsAmong)
def _compile_is_among(element: _IsAmong, compiler: SQLCompiler, **options: Any) -> str:
    column, subquery = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN {subquery}" if compiler.dialect.name == "sqlite" else f"{column} = ANY(ARRAY{subquery})"


class _IsListed(FunctionElement[bool]):
    """`column IN (...)` for a JSON array of strings, so that one statement serves any number of them."""

    inherit_cache = True


@compiles(_IsListed)
def _compile_is_listed(element: _IsListed, compiler: SQLCompiler, **options: Any) -> str:
    column, array = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({array}))"
    return f"{column} = ANY(ARRAY(SELECT json_array_elements_text({array}::json)))"


def _is_listed(column: ColumnElement[Any]) -> ColumnElement[bool]:
    return _IsListed(column, bindparam("listed", None, Text))


def is_of_listed_sessions(table: Table) -> ColumnElement[bool]:
    """Whether a row belongs to a session whose key is listed, or to one of its logs."""
    if "session_key" in table.c:
        return _is_listed(table.c.session_key)
    return _IsAmong(table.c.log_id, select(logs.c.log_id).where(_is_listed(logs.c.session_key)).scalar_subquery())


def as_listed(texts: Iterable[str]) -> str:
    """The parameter `listed` of the statements on many sessions."""
    return json.dumps(list(texts), ensure_ascii=False)


class _Bytewise(FunctionElement[str]):
    """Text that is compared by its bytes. A language's collation does not keep the ids with one prefix together."""

    inherit_cache = True


@compiles(_Bytewise)
def _compile_bytewise(element: _Bytewise, compiler: SQLCompiler, **options: Any) -> str:
    column = compiler.process(element.clauses, **options)
    return column if compiler.dialect.name == "sqlite" else f'({column} COLLATE "C")'


def _typed(*columns: ColumnElement[Any]) -> list[ColumnElement[Any]]:
    """Cast columns to their own types. In SQLite, damage or an edit by hand can put any type into any column."""
    return [cast(column, column.type) for column in columns]


def _filled(*columns: ColumnElement[Any]) -> list[ColumnElement[Any]]:
    """As `_typed`, and replace a NULL that only damage can have put there. The stand-in then fails the checksum."""
    return [cast(func.coalesce(column, literal_column("'0'")), column.type) for column in columns]


def _log_columns(header_line: ColumnElement[Any], version: ColumnElement[Any]) -> list[ColumnElement[Any]]:
    """The fields of `reader.LogRow`. The first three have the same types as the columns of a block."""
    return [
        *_filled(logs.c.plain_size, logs.c.checksum, header_line),
        *_filled(*logs.c["log_id", "state", "backup_order", "stored_size", "modified"]),
        *_typed(version),
    ]


_LOG_COLUMNS = _log_columns(headers.c.line, headers.c.version)
_header_of_log = headers.c.log_id == logs.c.log_id
_FEW_LOGS_COLUMNS = _log_columns(
    *(select(column).where(_header_of_log).correlate(logs).scalar_subquery() for column in headers.c["line", "version"])
)
_is_live_log = and_(logs.c.session_key == KEY, logs.c.state == LIVE)
_live_log_id = select(logs.c.log_id).where(_is_live_log).correlate(None).scalar_subquery()

# Listing sessions


def _entries(schema_version: int, *, of_few: bool) -> "Select[*tuple[Any, ...]]":
    """A row for each log and tail. The joins are outer, so that a session that has lost its log can still be seen.

    Without statistics PostgreSQL takes a session to have 0.5% of all logs, and joins by reading whole tables. So the
    form for a few sessions has subqueries instead, which it can only run one by one.
    """
    if of_few:
        own = logs.alias("own")
        ids = select(own.c.log_id).where(own.c.session_key == sessions.c.session_key, own.c.state != STAGED)
        joined = sessions.outerjoin(logs, _IsAmong(logs.c.log_id, ids.correlate(sessions).scalar_subquery()))
        log_columns = _FEW_LOGS_COLUMNS
    else:
        kept_logs = and_(logs.c.session_key == sessions.c.session_key, logs.c.state != STAGED)
        joined, log_columns = sessions.outerjoin(logs, kept_logs).outerjoin(headers, _header_of_log), _LOG_COLUMNS
    return select(
        *_filled(sessions.c.id, sessions.c.notes),
        *_typed(sessions.c.parent_session, sessions.c.seed_length),
        null() if schema_version == 1 else _labels_json(sessions.c.session_key),
        *_typed(tails.c.name),
        null() if schema_version == 1 else _typed(logs.c.last_active)[0],
        *log_columns,
    ).select_from(joined.outerjoin(tails, tails.c.session_key == sessions.c.session_key))


def _labels_json(session_key: ColumnElement[Any]) -> ColumnElement[Any]:
    gathered = cast(_JsonObject(*_filled(labels.c.name, labels.c.value)), Text)
    return select(gathered).where(labels.c.session_key == session_key).scalar_subquery()


_children = (
    select(logs.c.session_key)
    .join(headers, _header_of_log)
    .where(headers.c.subagent_of_key == KEY, logs.c.state == LIVE)
    .correlate(None)
)
# These have a form for each schema version, since reading never migrates a store.
ENTRIES = {version: _entries(version, of_few=False) for version in _VERSIONS}
FEW_ENTRIES = {version: _entries(version, of_few=True) for version in _VERSIONS}
ENTRY = {version: query.where(sessions.c.session_key == KEY) for version, query in FEW_ENTRIES.items()}
CHILDREN = {version: query.where(sessions.c.session_key.in_(_children)) for version, query in FEW_ENTRIES.items()}
LISTED_ENTRIES = {version: query.where(_is_listed(sessions.c.session_key)) for version, query in FEW_ENTRIES.items()}
_offspring = (
    select(select(logs.c.session_key).where(_header_of_log, logs.c.state == LIVE).correlate(headers).scalar_subquery())
    .where(_is_listed(headers.c.parent_session), headers.c.parent_session.is_not(None))
    .correlate(None)
    .scalar_subquery()
)
OFFSPRING = {
    version: query.where(_IsAmong(sessions.c.session_key, _offspring)) for version, query in FEW_ENTRIES.items()
}


def entries_of(keys: "Select[*tuple[Any, ...]]") -> "Select[*tuple[Any, ...]]":
    """The rows of `ENTRIES` for these sessions. The keys are found first, so that no planner can scan every session."""
    return FEW_ENTRIES[SCHEMA_VERSION].where(_IsAmong(sessions.c.session_key, keys.scalar_subquery()))


TOTALS = select(
    select(func.count()).select_from(sessions).scalar_subquery(),
    select(cast(func.coalesce(func.sum(logs.c.stored_size), 0), Int64)).where(logs.c.state != STAGED).scalar_subquery(),
)
# Two ranges of keys: those of plain ids, and those of ids that are stored in quotes.
_in_ranges = or_(
    *(
        _Bytewise(sessions.c.session_key).between(bindparam(first, None, Text), bindparam(last, None, Text))
        for first, last in (("first", "last"), ("first_quoted", "last_quoted"))
    )
)
IN_RANGES = {version: query.where(_in_ranges) for version, query in FEW_ENTRIES.items()}

# No row if there is no such session. Otherwise the position of its live log, or NULLs if that is lost.
SESSION_STATE = (
    select(*logs.c["log_id", "plain_size", "checksum"])
    .select_from(sessions.outerjoin(logs, and_(logs.c.session_key == sessions.c.session_key, logs.c.state == LIVE)))
    .where(sessions.c.session_key == KEY)
)
CLAIMED_SESSION = SESSION_STATE.add_columns(_labels_json(sessions.c.session_key))

# Reading a log

_logs_with_headers = logs.outerjoin(headers, _header_of_log)
_AFTER = bindparam("after", None, blocks.c.plain_end.type)
_UNTIL = bindparam("until", None, blocks.c.plain_end.type)
_blocks_in_range = select(*_filled(*blocks.c["plain_end", "checksum", "data"])).where(
    blocks.c.plain_end > _AFTER, blocks.c.plain_end <= _UNTIL
)


def _log_and_blocks(
    which_log: ColumnElement[bool], log_id: ColumnElement[Any], schema_version: int
) -> "CompoundSelect[*tuple[Any, ...]]":
    """All that opening a reader needs, in one round trip and from one snapshot. The rows come in any order.

    One row is the log, followed by its checksum at `after` and its session's labels. The others are blocks, filled up
    with NULLs.
    """
    checksum = select(blocks.c.checksum).where(blocks.c.log_id == logs.c.log_id, blocks.c.plain_end == _AFTER)
    labels_json = null() if schema_version == 1 else _labels_json(logs.c.session_key)
    log = (
        select(*_LOG_COLUMNS, checksum.scalar_subquery(), labels_json).select_from(_logs_with_headers).where(which_log)
    )
    padding = [null() for _ in range(len(log.selected_columns) - len(_blocks_in_range.selected_columns))]
    return union_all(log, _blocks_in_range.add_columns(*padding).where(blocks.c.log_id == log_id))


OPEN_LIVE_LOG = {version: _log_and_blocks(_is_live_log, _live_log_id, version) for version in ENTRIES}
OPEN_LOG = {version: _log_and_blocks(logs.c.log_id == _LOG, _LOG, version) for version in ENTRIES}
_is_listed_live_log = and_(_is_listed(logs.c.session_key), logs.c.state == LIVE)
LIVE_LOG_ENDS = select(*logs.c["session_key", "log_id", "plain_size"]).where(_is_listed_live_log)


def _listed_logs_and_blocks(schema_version: int) -> "CompoundSelect[*tuple[Any, ...]]":
    """As `_log_and_blocks`, for the start of many live logs. Each row has its log's id as a further column."""
    labels_json = null() if schema_version == 1 else _labels_json(logs.c.session_key)
    log = select(*_FEW_LOGS_COLUMNS, null(), labels_json, logs.c.log_id).where(_is_listed_live_log)
    padding = [null() for _ in range(len(log.selected_columns) - len(_blocks_in_range.selected_columns) - 1)]
    log_ids = select(logs.c.log_id).where(_is_listed_live_log).scalar_subquery()
    pages = _blocks_in_range.add_columns(*padding, blocks.c.log_id).where(_IsAmong(blocks.c.log_id, log_ids))
    return union_all(log, pages)


OPEN_LISTED_LOGS = {version: _listed_logs_and_blocks(version) for version in ENTRIES}
BLOCKS = _blocks_in_range.where(blocks.c.log_id == _LOG).order_by(blocks.c.plain_end)
BEFORE_LAST_TWO_BLOCKS = (
    select(*_filled(blocks.c.plain_end, blocks.c.checksum))
    .where(blocks.c.log_id == _LOG, blocks.c.plain_end <= _UNTIL)
    .order_by(blocks.c.plain_end.desc())
    .offset(2)
    .limit(1)
)
LOG_EXISTS = select(logs.c.log_id).where(logs.c.log_id == _LOG)
BACKUP_LOGS = (
    select(*_LOG_COLUMNS).select_from(_logs_with_headers).where(logs.c.session_key == KEY, logs.c.state == BACKUP)
)
TAIL = select(*_filled(tails.c.data)).where(tails.c.session_key == KEY, tails.c.name == bindparam("tail"))
TAIL_NAMES = select(tails.c.name).where(tails.c.session_key == KEY)
CHECKPOINT = select(*_filled(checkpoints.c.data)).where(checkpoints.c.log_id == _live_log_id)

# Appending

_is_as_expected = and_(
    logs.c.log_id == _LOG,
    logs.c.session_key == KEY,
    logs.c.state == bindparam("expected_state"),
    logs.c.plain_size == bindparam("old_size"),
    logs.c.checksum == bindparam("old_checksum"),
)
NEW_BLOCK = {
    "log_id": _LOG,
    "plain_end": bindparam("new_size", None, blocks.c.plain_end.type),
    "checksum": bindparam("new_checksum", None, blocks.c.checksum.type),
    "data": bindparam("block", None, blocks.c.data.type),
}
ADD_BLOCK = insert(blocks).values(NEW_BLOCK)
# These change no row unless the log is as the writer last saw it.
_advance = (
    update(logs)
    .where(_is_as_expected)
    .values(
        plain_size=NEW_BLOCK["plain_end"],
        checksum=NEW_BLOCK["checksum"],
        stored_size=logs.c.stored_size + bindparam("added"),
        modified=bindparam("now"),
    )
)
ADVANCE_LOG = _advance.values(last_active=bindparam("time"), sort_id=bindparam("sort"))
# SQLite rewrites the indexes of every column that a statement names, even if its value stays NULL.
ADVANCE_UNTIMED_LOG = _advance.where(logs.c.last_active.is_(None))
SET_LAST_ACTIVE = update(logs).where(_is_as_expected).values(last_active=bindparam("time"), sort_id=bindparam("sort"))
ADD_CHECKPOINT = insert(checkpoints)


@functools.cache
def advance_log_with_labels(count: int) -> Update:
    """`ADVANCE_LOG` for a session that must have this many labels: `name0` with `value0`, and so on."""
    if count == 0:
        return ADVANCE_LOG
    values = (
        select(labels.c.value).where(labels.c.session_key == KEY, labels.c.name == bindparam(f"name{number}"))
        for number in range(count)
    )
    return ADVANCE_LOG.where(*(value.scalar_subquery() == bindparam(f"value{n}") for n, value in enumerate(values)))


# Staging and committing

ADD_SESSION = insert(sessions)
ADD_LOG = insert(logs)
ADD_HEADER = insert(headers)
ADD_TAIL = insert(tails)
ADD_LABEL = insert(labels)
HEADER_LINE = select(headers.c.line).where(headers.c.log_id == _LOG)

# Transactions lock rows in one order, which rules out deadlocks: the session, its logs, its labels.
LOCK_SESSION = select(sessions.c.session_key).where(sessions.c.session_key == KEY).with_for_update()
LOCK_LOGS = (
    select(*_filled(*logs.c["log_id", "plain_size", "checksum", "state", "backup_order"]))
    .where(logs.c.session_key == KEY)
    .with_for_update()
)
SET_STATE = (
    update(logs)
    .where(logs.c.log_id == _LOG)
    .values(state=bindparam("new_state"), backup_order=bindparam("place"), staged_by=null())
)
SET_METADATA = (
    update(sessions)
    .where(sessions.c.session_key == KEY)
    .values(parent_session=bindparam("parent"), seed_length=bindparam("seed"), notes=bindparam("new_notes"))
)
FORGET_LAST_ACTIVE = update(logs).where(logs.c.log_id == _LOG).values(last_active=null())

STAGED_LOGS = select(logs.c.staged_by, *_filled(logs.c.modified)).where(logs.c.staged_by.is_not(None))
STAGED_BY = select(logs.c.log_id).where(logs.c.staged_by == bindparam("owner")).with_for_update()

# Deleting

DELETE_BLOCKS = delete(blocks).where(blocks.c.log_id == _LOG)
DELETE_CHECKPOINT = delete(checkpoints).where(checkpoints.c.log_id == _LOG)
DELETE_HEADER = delete(headers).where(headers.c.log_id == _LOG)
DELETE_LOG = delete(logs).where(logs.c.log_id == _LOG)
DELETE_TAILS = delete(tails).where(tails.c.session_key == KEY)
DELETE_LABELS = delete(labels).where(labels.c.session_key == KEY)
DELETE_SESSION = delete(sessions).where(sessions.c.session_key == KEY)
