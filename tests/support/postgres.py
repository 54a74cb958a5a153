"""A throw-away PostgreSQL server and PgBouncer on loopback, and a fresh database for each test."""

import importlib.util
import os
import uuid

import pytest

from benchmarks import servers


def _give_up(reason):
    (pytest.fail if os.environ.get("TURNLOG_REQUIRE_SERVERS") == "1" else pytest.skip)(reason)


def run_sql(url, statement, parameters=None):
    """Run one statement on a connection of its own, and return its rows."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []


@pytest.fixture(scope="session")
def postgres_server():
    if importlib.util.find_spec("psycopg") is None:
        _give_up("the PostgreSQL tests need the driver: pip install -e '.[postgres]'")
    if servers.postgres_binaries() is None:
        _give_up("the PostgreSQL tests need the server's initdb and pg_ctl on PATH")
    with servers.postgres(fsync=False) as server:  # Tests end the server's processes, never the machine.
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    database = f"test_{uuid.uuid4().hex[:12]}"
    run_sql(postgres_server.url(), f"CREATE DATABASE {database}")
    yield postgres_server.url(database)
    run_sql(postgres_server.url(), f"DROP DATABASE {database} WITH (FORCE)")


@pytest.fixture(scope="session")
def pgbouncer_port(postgres_server):
    if servers.pgbouncer_program() is None:
        _give_up("the pooler tests need pgbouncer on PATH")
    with servers.pgbouncer(postgres_server) as port:
        yield port


@pytest.fixture
def pgbouncer_url(postgres_server, postgres_url, pgbouncer_port):
    """The database of `postgres_url`, through the pooler."""
    return postgres_url.replace(f":{postgres_server.port}/", f":{pgbouncer_port}/")
