"""Changing a session's labels, and finding sessions by label and activity from the indexes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    LargeBinary,
    and_,
    bindparam,
    delete,
    false,
    func,
    literal_column,
    select,
    tuple_,
    union_all,
)

from turnlog.backends.records import ActivityQuery
from turnlog.backends.sql import statements
from turnlog.backends.sql.database import Connection, Row, Statement
from turnlog.backends.sql.schema import (
    LIVE,
    LONGEST_SORT_ID,
    Int64,
    digest64,
    from_text,
    headers,
    labels,
    logs,
    to_key,
    to_sort_id,
    to_text,
)
from turnlog.backends.sql.statements import KEY
from turnlog.format.errors import SessionNotFoundError

_LARGEST = 2**63 - 1
_AFTER_ANY_ID = b"\xff"  # UTF-8 never has this byte.
_SLASHES = "/\\"
# Of several labels, the rarest is looked up in the index. Counting stops here, so that a common one costs little.
_COUNT_LIMIT = 200

_LOCK_LIVE_LOG = select(logs.c.last_active).where(logs.c.session_key == KEY, logs.c.state == LIVE).with_for_update()
_HAS_LABEL = select(labels.c.digest).where(labels.c.session_key == KEY, labels.c.name == bindparam("label"))
_DELETE_LABEL = delete(labels).where(labels.c.session_key == KEY, labels.c.name == bindparam("label"))


def change_labels(connection: Connection, session_id: str, changes: Mapping[str, str | None]) -> bool:
    """Set labels, and remove those whose value is None, within the caller's transaction. True if any was removed."""
    key = to_key(session_id)
    if not connection.rows(statements.LOCK_SESSION, key=key):
        raise SessionNotFoundError("there is no such session")
    # Locked, so that it cannot change before the trigger that copies it can see the new labels.
    live_log = connection.rows(_LOCK_LIVE_LOG, key=key)
    removed = [name for name, value in changes.items() if value is None]
    has_removed = any(connection.rows(_HAS_LABEL, key=key, label=name) for name in removed)
    for name, value in changes.items():
        connection.execute(_DELETE_LABEL, key=key, label=name)
        if value is not None:
            connection.run(
                statements.ADD_LABEL, label_row(session_id, name, value, live_log[0][0] if live_log else None)
            )
    return has_removed


def label_row(session_id: str, name: str, value: str, last_active: int | None) -> dict[str, Any]:
    """A label as its table has it."""
    return {
        "session_key": to_key(session_id),
        "name": name,
        "value": value,
        "digest": _digest(name, value),
        "last_active": last_active,
        "sort_id": to_sort_id(session_id),
    }


def candidate_rows(connection: Connection, query: ActivityQuery) -> Sequence[Row]:
    """The rows of `statements.ENTRIES` for a page's sessions, and for those whose activity is not known."""
    upper = (_LARGEST if query.latest is None else query.latest, _AFTER_ANY_ID)
    if query.after is not None:
        upper = min(upper, (query.after[0], to_sort_id(query.after[1])))
    parameters: dict[str, Any] = {
        "earliest": _clamp(-_LARGEST if query.earliest is None else query.earliest),
        "upper_time": _clamp(upper[0]),
        "upper_id": upper[1],
    }
    for number, (name, value) in enumerate(query.labels.items()):
        parameters |= {f"name{number}": name, f"value{number}": value, f"digest{number}": _digest(name, value)}
    # The upper bound is inclusive, so the last session of the page before may take up one place.
    limit = _LARGEST if query.limit is None else _clamp(query.limit + 1)
    if query.project is not None:
        if to_text(query.project) == query.project:
            parameters["project"] = query.project.rstrip(_SLASHES)
        else:
            limit = _LARGEST  # It is stored in quotes, so the coordinator has to compare it.

    search = _search(len(query.labels), "project" in parameters, query.subagents)
    found = connection.rows(search, most=limit, **parameters)
    if limit != _LARGEST and _has_shortened_ids(found):
        found = connection.rows(search, most=_LARGEST, **parameters)
    return found


def _has_shortened_ids(found: Sequence[Row]) -> bool:
    """Whether the index may have put some of these in the wrong order, since it holds only the start of each id."""
    return any(len(to_sort_id(from_text(row[0]))) == LONGEST_SORT_ID for row in found)


def _rarest_digest(label_count: int) -> ColumnElement[Any]:
    digests = [bindparam(f"digest{number}", None, Int64) for number in range(label_count)]
    if label_count == 1:
        return digests[0]
    counted = []
    for digest in digests:
        others = labels.alias()
        some = (
            select(others.c.digest)
            .where(others.c.digest == digest)
            .order_by(others.c.last_active)  # So that it follows the index, and can stop early.
            .limit(select(literal_column(str(_COUNT_LIMIT))).scalar_subquery())  # Hidden from the planner.
        )
        counted.append(select(digest.label("digest"), func.count().label("uses")).select_from(some.subquery()))
    counts = union_all(*counted).subquery()
    return select(counts.c.digest).order_by(counts.c.uses).limit(1).scalar_subquery()


@functools.cache
def _search(label_count: int, by_project: bool, with_subagents: bool) -> Statement:
    """The entries of a page's sessions, and of all that match but have no known activity."""
    source = labels if label_count else logs
    matching = select(source.c.session_key).where(
        labels.c.digest == _rarest_digest(label_count) if label_count else logs.c.state == LIVE
    )
    # The other conditions are subqueries for one value, which a planner runs row by row and cannot turn into a join.
    conditions = []
    for number in range(label_count if label_count > 1 else 0):
        other = labels.alias()
        value = select(other.c.value).where(
            other.c.session_key == source.c.session_key, other.c.name == bindparam(f"name{number}")
        )
        conditions.append(value.scalar_subquery() == bindparam(f"value{number}"))
    live = logs.alias()
    is_its_header = (
        live.c.session_key == source.c.session_key,
        live.c.state == LIVE,
        headers.c.log_id == live.c.log_id,
    )
    if not with_subagents:
        conditions.append(select(headers.c.subagent_of_key).where(*is_its_header).scalar_subquery().is_(None))
    if by_project:
        cwd = select(headers.c.cwd).where(*is_its_header)
        conditions.append(func.rtrim(cwd.scalar_subquery(), _SLASHES) == bindparam("project"))
    # Without statistics, PostgreSQL expects fewer rows than a page, and would fetch and sort all that there are.
    # It follows the index instead if it can see neither how many rows the conditions drop, nor how many are wanted.
    if conditions:
        matching = matching.where(func.coalesce(and_(*conditions), false()))
    most = select(bindparam("most", None, Int64)).scalar_subquery()
    upper = tuple_(bindparam("upper_time", None, Int64), bindparam("upper_id", None, LargeBinary))
    page = (
        matching.where(source.c.last_active >= bindparam("earliest"))
        .where(tuple_(source.c.last_active, source.c.sort_id) <= upper)
        .order_by(source.c.last_active.desc(), source.c.sort_id.desc())
        .limit(most)
    )
    keys = union_all(select(page.subquery()), matching.where(source.c.last_active.is_(None))).subquery()
    return statements.entries_of(select(keys.c.session_key))


def _digest(name: str, value: str) -> int:
    return digest64(f"{name}\0{value}")


def _clamp(number: int) -> int:
    return max(-_LARGEST, min(number, _LARGEST))
