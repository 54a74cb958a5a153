"""A throw-away PostgreSQL server and PgBouncer on loopback, and a fresh database for each test."""

import importlib.util
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from benchmarks import servers
from benchmarks.servers import PASSWORD, free_port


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
    """A PgBouncer in transaction mode, which gives each transaction the next of its server connections in turn."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        _give_up("the pooler tests need pgbouncer on PATH")
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="turnlog-pgbouncer-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "users").write_text(f'"postgres" "{PASSWORD}"\n')
        settings = [
            "[databases]",
            f"* = host=127.0.0.1 port={postgres_server.port}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {port}",
            "unix_socket_dir =",
            "auth_type = scram-sha-256",
            f"auth_file = {folder / 'users'}",
            "pool_mode = transaction",
            "default_pool_size = 4",
            "server_round_robin = 1",
            "ignore_startup_parameters = options",  # As many published configurations have it.
        ]
        (folder / "pgbouncer.ini").write_text("\n".join(settings) + "\n")
        as_owner = ["-u", "postgres"] if os.geteuid() == 0 else []
        log = folder / "log"
        with log.open("w") as output:
            process = subprocess.Popen([program, *as_owner, folder / "pgbouncer.ini"], stderr=output)
        try:
            deadline = time.monotonic() + 30
            while f"listening on 127.0.0.1:{port}" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)
            yield port
        finally:
            process.kill()
            process.wait()


@pytest.fixture
def pgbouncer_url(postgres_server, postgres_url, pgbouncer_port):
    """The database of `postgres_url`, through the pooler."""
    return postgres_url.replace(f":{postgres_server.port}/", f":{pgbouncer_port}/")
