"""Finding, making and migrating a store's tables in PostgreSQL."""

import logging
from typing import NamedTuple

import psycopg
from psycopg import sql

from turnlog.backends.sql import migration, schema
from turnlog.backends.sql.postgres_connection import DIALECT, NOT_UTF8_HINT, PostgresConnection
from turnlog.backends.sql.postgres_monitor import NOTIFY_TRIGGER
from turnlog.format.errors import BackendError, ConfigError

logger = logging.getLogger(__name__)

_ENCODINGS = ("UTF8", "SQL_ASCII")  # Those that hold any text. The second keeps bytes as they come.
_VERSION_TABLE = "turnlog_schema"
_REQUIRED_TABLES = [_VERSION_TABLE, *(table.name for table in schema.SCHEMA_1_TABLES)]
# In the order of the search path. There is a row even if no table is found.
_FIND_TABLES = """
    SELECT current_schema(), nspname, relname, pg_class.oid
    FROM (SELECT 1) AS one LEFT JOIN (pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace)
        ON relname = ANY(%(names)s) AND nspname = ANY(current_schemas(false))
    ORDER BY array_position(current_schemas(false), nspname)
"""
# What only PostgreSQL has, since schema 3. The trigger copies `last_active` to the session's labels.
_OWN_STEPS = (
    "DROP TRIGGER IF EXISTS turnlog_track_activity ON turnlog_logs",
    """CREATE OR REPLACE FUNCTION turnlog_track_activity() RETURNS trigger LANGUAGE plpgsql AS $$
       BEGIN
           EXECUTE format('UPDATE %I.turnlog_labels SET last_active = $1 WHERE session_key = $2', tg_table_schema)
           USING new.last_active, new.session_key;
           RETURN new;
       END $$""",
    """CREATE TRIGGER turnlog_track_activity BEFORE UPDATE OF last_active ON turnlog_logs FOR EACH ROW
       WHEN (old.last_active IS DISTINCT FROM new.last_active) EXECUTE FUNCTION turnlog_track_activity()""",
    'CREATE INDEX turnlog_sessions_by_bytes ON turnlog_sessions (session_key COLLATE "C")',
    *NOTIFY_TRIGGER,
)
_GRANTS = """
    SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = 'turnlog_sessions'::regclass
"""


class StoreTables(NamedTuple):
    """Where a store's tables are, and which schema version they have."""

    schema_name: str | None  # None if no schema on the search path exists.
    version: int  # 0 if there is no store yet.
    store_id: int  # Tells apart stores in different schemas, which share the database's advisory locks.


def lock_id(name: str) -> int:
    """The number of the advisory lock with this name."""
    return schema.digest64(f"turnlog {name}")


def find_store(connection: PostgresConnection, location: str) -> StoreTables:
    """Look for a store in the current schema, which is the first on the search path that exists."""
    if not connection.requested_settings().keys() & {"search_path", "role"}:
        return _find_store(connection, location)
    with connection.writing(durable=False):
        _use_requested_schema(connection)
        return _find_store(connection, location)


def _use_requested_schema(connection: PostgresConnection) -> None:
    """Apply the URL's search path to this transaction. A pooler may drop it, and tenants would then share a store."""
    requested = connection.requested_settings()
    if "search_path" in requested:
        connection.execute("SELECT set_config('search_path', %(path)s, true)", path=requested["search_path"])
    # The default search path begins with the schema of the role.
    if "role" in requested and connection.rows("SELECT current_setting('role')")[0][0] != requested["role"]:
        raise ConfigError("the role in the URL's options did not reach the server", hint="Log in as that role")


def _find_store(connection: PostgresConnection, location: str) -> StoreTables:
    rows = connection.rows(_FIND_TABLES, names=_REQUIRED_TABLES)
    current = rows[0][0]
    found = {table: oid for _, where, table, oid in rows if table is not None and where == current}
    if not found:
        for _, where, table, _ in rows:
            if table == _VERSION_TABLE:
                # It may be another tenant's, or ours from before the current schema existed. Only the user knows.
                raise ConfigError(
                    f"there is no store in the current schema {current!r}, but there is one in {where!r}, "
                    "later on the search path",
                    hint=f"To use that one, set search_path to {where!r}. For a new one, set it to {current!r} alone",
                )
        return StoreTables(current, 0, 0)
    if _VERSION_TABLE in found:
        versions = connection.rows(f"SELECT * FROM {sql.Identifier(current, _VERSION_TABLE).as_string()}")
        if len(versions) == 1 and type(version := versions[0][0]) is int and version > 0:
            schema.require_known_schema(version, location)
            if len(found) == len(_REQUIRED_TABLES):
                return StoreTables(current, version, found[_VERSION_TABLE])
    raise ConfigError(
        f"the database has a table {min(found)}, but not a whole turnlog store", hint="Check the location"
    )


def migrate(connection: PostgresConnection, location: str) -> StoreTables:
    """Make the store, or bring it to the current schema, in one transaction."""
    with connection.writing():
        connection.execute("SELECT pg_advisory_xact_lock(%(id)s)", id=lock_id("creating a store"))
        _use_requested_schema(connection)
        version = _find_store(connection, location).version  # Another process may have been quicker.
        encoding = connection.driver.info.parameter_status("server_encoding")
        if version == 0 and encoding not in _ENCODINGS:
            raise ConfigError(f"the database is in {encoding}, which cannot hold every id or label", hint=NOT_UTF8_HINT)
        if version < schema.SCHEMA_VERSION:
            logger.info("bringing %s from schema %d to %d", location, version, schema.SCHEMA_VERSION)
            try:
                _apply_steps(connection, version)
            except BackendError as error:
                if version and isinstance(error.__cause__, psycopg.errors.InsufficientPrivilege):
                    error.hint = (
                        "To migrate it, write to the store once as the tables' owner, as with `turnlog upgrade`"
                    )
                raise
        return _find_store(connection, location)


def _apply_steps(connection: PostgresConnection, version: int) -> None:
    for statement in (*migration.steps(version, DIALECT), *_OWN_STEPS):
        connection.execute(statement)
    if version == 0:
        connection.execute(f"CREATE TABLE {_VERSION_TABLE} (version INTEGER NOT NULL)")
        connection.execute(f"INSERT INTO {_VERSION_TABLE} VALUES ({schema.SCHEMA_VERSION})")
        return
    connection.execute(f"UPDATE {_VERSION_TABLE} SET version = {schema.SCHEMA_VERSION}")
    # Every role that could use the store must still be able to.
    new_tables = ", ".join(table.name for table in migration.new_tables(version))
    for privilege, quoted_role in connection.rows(_GRANTS) if new_tables else ():
        connection.execute(f"GRANT {privilege} ON {new_tables} TO {quoted_role}")
