"""The statements that make a new store, or bring one of an earlier schema up to date.

Each database runs them in one transaction, and adds its own triggers and its record of the version.
"""

from collections.abc import Iterable, Iterator

from sqlalchemy import Dialect, Table, insert, select
from sqlalchemy.schema import CreateColumn, CreateIndex, CreateTable

from turnlog.backends.sql import schema
from turnlog.backends.sql.database import Statement


def new_tables(from_version: int) -> list[Table]:
    """The tables that a store of this schema lacks. Version 0 is an empty database."""
    tables = schema.metadata.tables.values() if from_version < schema.LABELS_SINCE else ()
    return [table for table in tables if from_version == 0 or table not in schema.SCHEMA_1_TABLES]


def steps(from_version: int, dialect: Dialect) -> Iterator[Statement]:
    """The statements that lead from this schema to the current one. None of them rewrites a stored log."""
    if from_version == 1:
        for column in (schema.logs.c.last_active, schema.logs.c.sort_id):
            yield f"ALTER TABLE turnlog_logs ADD COLUMN {CreateColumn(column).compile(dialect=dialect)}"
        yield CreateIndex(schema.logs_by_activity)
    yield from _create(new_tables(from_version))
    if from_version == 1:
        yield insert(schema.unindexed).from_select(["session_key"], select(schema.sessions.c.session_key))
    if from_version > 0:
        yield CreateIndex(schema.headers_by_parent_session)


def _create(tables: Iterable[Table]) -> Iterator[Statement]:
    for table in tables:
        yield CreateTable(table)
        yield from map(CreateIndex, sorted(table.indexes, key=lambda index: str(index.name)))
