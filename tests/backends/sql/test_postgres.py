"""PostgreSQL as a server: lost connections, restarts, passwords and neighbours."""

import importlib
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from tests.support.postgres import PASSWORD, run_sql
from tests.support.sql import save_checkpoint
from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import (
    append,
    body,
    bulky_blocks,
    change,
    claimed,
    create,
    header_line,
    ids,
    replace,
    revision,
    rows,
)
from turnlog.format.errors import BackendError, ConfigError, SessionLockedError, TurnlogError, WriteConflictError

pytest.importorskip("psycopg", reason="the PostgreSQL tests need the driver: pip install -e '.[postgres]'")


@pytest.fixture
def backend(postgres_url):
    with closing(open_backend(postgres_url)) as backend:
        yield backend


def when_unlocked(write):
    """The server takes a moment to notice that a connection is gone."""
    for _ in range(200):
        with suppress(SessionLockedError):
            return write()
        time.sleep(0.05)
    return write()


class Proxy:
    """Passes connections on to the server. Once `cut` is set, it drops the next commit or the answer to it."""

    def __init__(self, server_port):
        self.cut = None
        self.commit_marker = b"COMMIT\0"
        self.requests = 0
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                for ends in ((client, server, "request"), (server, client, "answer")):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target, direction):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                self.requests += direction == "request"
                if self.cut == direction and self.commit_marker in data:
                    self.cut = None
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(("lost", "stored"), [("request", False), ("answer", True)])
@pytest.mark.parametrize("write", ["append", "commit"])
def test_a_connection_lost_around_commit_says_so_and_ends_the_claim(
    backend, postgres_server, postgres_url, write, lost, stored
):
    at = create(backend, "s", rows(0, 1))
    with closing(Proxy(postgres_server.port)) as proxy:
        url = postgres_url.replace(f":{postgres_server.port}/", f":{proxy.port}/")
        with closing(open_backend(url)) as distant, claimed(distant, "s") as claim:
            staged = claim.stage(header_line("s"), [rows(0, 3)])
            if write == "append":  # It is a single statement.
                proxy.commit_marker = b"INSERT "
            proxy.cut = lost
            for message in ("was lost.*whole or not at all, but it is not known which", "may or may not"):
                with pytest.raises(BackendError, match=message):
                    claim.append(rows(1, 3), at) if write == "append" else claim.commit(change(at, live=staged))
    assert body(backend, "s") == rows(0, 3 if stored else 1)

    def retry():
        with claimed(backend, "s") as claim, suppress(WriteConflictError):
            claim.append(rows(1, 3), at)

    when_unlocked(retry)
    assert body(backend, "s") == rows(0, 3)


def test_a_writer_that_lost_its_connection_cannot_write_past_the_next(backend, postgres_url):
    at = create(backend, "s", rows(0, 1))
    with claimed(backend, "s") as first, closing(open_backend(postgres_url)) as other:
        with pytest.raises(SessionLockedError):
            other.claim("s")
        run_sql(postgres_url, "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'")
        second = when_unlocked(lambda: other.claim("s"))
        for _ in range(2):
            with pytest.raises(BackendError, match="connection to PostgreSQL was lost"):
                first.append(rows(1, 2, "first"), at)
        second.append(rows(1, 2), at)
        second.release()
    assert body(backend, "s") == rows(0, 2)


def test_a_restart_in_mid_append_loses_and_doubles_nothing(backend, postgres_server):
    under_way = threading.Event()

    def keep_appending():
        acknowledged = 0
        with claimed(backend, "s") as claim, pytest.raises(BackendError):
            at = revision(backend, "s")
            while True:
                at = claim.append(rows(acknowledged, acknowledged + 3), at)
                acknowledged += 3
                under_way.set()
        return acknowledged

    create(backend, "s")
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(keep_appending)
        under_way.wait(30)
        postgres_server.restart()
        acknowledged = writer.result()
    stored = body(backend, "s").count(b"\n")
    assert stored in (acknowledged, acknowledged + 3)
    append(backend, "s", rows(stored, stored + 1))
    assert body(backend, "s") == rows(0, stored + 1)


RECORD_SYNC_AT_COMMIT = """
    CREATE TABLE commits (number serial, setting text);
    CREATE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN INSERT INTO commits (setting) VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER record AFTER UPDATE ON turnlog_logs INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION record()
"""


@pytest.mark.parametrize(("configured", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_commits_are_synchronous_whatever_the_server_prefers(backend, postgres_url, configured, used):
    run_sql(postgres_url, f"ALTER DATABASE {postgres_url.rpartition('/')[2]} SET synchronous_commit = {configured}")
    create(backend, "s")
    run_sql(postgres_url, RECORD_SYNC_AT_COMMIT)
    for write, setting in (
        (lambda: append(backend, "s", rows(0, 1)), used),
        (lambda: save_checkpoint(backend, "s", 1), "off"),
        (lambda: append(backend, "s", bulky_blocks(1)[0]), used),
        (lambda: save_checkpoint(backend, "s", 2, b"checkpoint"), "off"),
        (lambda: replace(backend, "s"), used),
    ):
        write()
        assert run_sql(postgres_url, "SELECT setting FROM commits ORDER BY number DESC LIMIT 1") == [(setting,)]


def test_a_store_shares_its_database_with_other_tables_and_other_stores(backend, postgres_url):
    run_sql(postgres_url, "CREATE TABLE sessions (id int); CREATE SCHEMA second")
    create(backend, "s", rows(0, 1))
    with claimed(backend, "s"), closing(open_backend(f"{postgres_url}?options=-csearch_path%3Dsecond")) as second:
        create(second, "s", rows(0, 2))
        assert (body(backend, "s"), body(second, "s")) == (rows(0, 1), rows(0, 2))
    others = "SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND tablename !~ '^turnlog_'"
    assert run_sql(postgres_url, others) == [("sessions",)]


def test_a_foreign_table_with_one_of_our_names_is_refused_and_left_alone(backend, postgres_url):
    run_sql(postgres_url, "CREATE TABLE turnlog_logs (line text)")
    with pytest.raises(ConfigError, match="turnlog_logs, but not a whole turnlog store"):
        create(backend, "s")
    assert run_sql(postgres_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [("turnlog_logs",)]


def test_a_refused_statement_is_one_line_without_its_sql_or_parameters(backend, postgres_url):
    create(backend, "s")
    run_sql(postgres_url, "ALTER TABLE turnlog_blocks ADD CONSTRAINT closed CHECK (false)")
    with pytest.raises(BackendError) as caught:
        append(backend, "s", rows(0, 1))
    reason = 'PostgreSQL failed: new row for relation "turnlog_blocks" violates check constraint "closed"'
    assert (caught.value.reason, body(backend, "s")) == (reason, b"")


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg"])
def test_other_spellings_of_the_scheme(backend, postgres_url, scheme):
    create(backend, "s")
    with closing(open_backend(postgres_url.replace("postgresql", scheme))) as other:
        assert ids(other) == ["s"]


def refusal(url):
    """The error from using the URL, which must show no password anywhere."""
    shown = []
    with pytest.raises(TurnlogError) as caught, closing(open_backend(url)) as backend:
        shown += backend.location, repr(backend), repr(vars(backend))
        backend.list()
    error = caught.value
    shown += repr(error), *traceback.format_exception(error)
    assert error.__context__ is None
    assert "hunter" not in "".join(shown)
    assert PASSWORD not in "".join(shown)
    assert "\n" not in str(error)
    return error


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgres:hunter2@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgres:hunter%402/hunter?@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("127.0.0.1:{port}/postgres?user=postgres&password=hunter2", "password authentication failed"),
        (f"postgres:{PASSWORD}@127.0.0.1:{{port}}/absent", '"absent" does not exist'),
        ("postgres:hunter2@127.0.0.1:{port}/postgres?typo=1", "typo"),
        ("postgres:a@hunter2@127.0.0.1:{port}/postgres", "%40"),
        ("127.0.0.1:{port}/postgres?password=a@hunter2", "%40"),
        ("postgres:hunter2/postgres", "not of the form"),
    ],
)
def test_wrong_settings_are_one_line_without_the_password(postgres_server, url, message):
    error = refusal("postgresql://" + url.format(port=postgres_server.port))
    assert type(error) is ConfigError
    assert message in str(error)


@pytest.mark.parametrize(("listening", "message"), [(False, "refused"), (True, "timeout")])
def test_an_unreachable_server_is_one_line_without_the_password(listening, message):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        error = refusal(f"postgresql://me:hunter2@127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=2")
    assert type(error) is BackendError
    assert message in str(error)


def test_a_missing_driver_names_the_extra(monkeypatch):
    importlib.import_module("turnlog.backends.sql.postgres")
    monkeypatch.delitem(sys.modules, "turnlog.backends.sql.postgres")
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigError, match=r"pip install 'turnlog\[postgres\]'"):
        open_backend("postgresql://127.0.0.1/db")
