"""PostgreSQL as a server: lost connections, restarts, passwords and neighbours."""

import gc
import importlib
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from urllib.parse import quote

import pytest

import turnlog
from benchmarks.servers import PASSWORD
from tests.support.postgres import run_sql
from tests.support.sql import in_child, save_checkpoint
from turnlog.backends.records import ActivityQuery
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

psycopg = pytest.importorskip("psycopg", reason="the PostgreSQL tests need the driver: pip install -e '.[postgres]'")


@pytest.fixture
def url(postgres_url):
    return postgres_url


def count_connections(url):
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'turnlog' AND datname = current_database()"
    return run_sql(url, query)[0][0]


def count_locks(url):
    ours = "SELECT oid FROM pg_database WHERE datname = current_database()"
    return run_sql(url, f"SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND database = ({ours})")[0][0]


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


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
        assert eventually(lambda: count_locks(postgres_url) == 0)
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


@pytest.mark.parametrize(
    "form",
    [
        "127.0.0.1:{closed},127.0.0.1:{port}/{database}?target_session_attrs=read-write",
        "/{database}?host=127.0.0.1:{closed}&host=127.0.0.1:{port}",
        "{socket}:{port}/{database}",
        "/{database}?host={socket}&port={port}",
        "127.0.0.1:{port}/{database}?prepare_threshold=0",
        "127.0.0.1:{port}/{database}?prepare_threshold=None",
    ],
)
def test_host_lists_socket_paths_and_the_drivers_own_setting(backend, postgres_server, postgres_url, form):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = form.format(
            closed=not_listening.getsockname()[1],
            port=postgres_server.port,
            socket=quote(str(postgres_server.socket_folder), safe=""),
            database=postgres_url.rpartition("/")[2],
        )
        with closing(open_backend(f"postgresql://postgres:{PASSWORD}@{address}")) as other:
            create(other, "s", rows(0, 1))
            append(other, "s", rows(1, 2))
            assert PASSWORD not in other.location
    assert body(backend, "s") == rows(0, 2)


def with_search_path(url, path):
    return closing(open_backend(f"{url}?options={quote(f'-csearch_path={path}')}"))


def test_a_store_later_on_the_search_path_is_named_and_never_used(backend, url):
    create(backend, "of public")
    run_sql(url, "CREATE SCHEMA tenant")
    with with_search_path(url, "tenant,public") as tenant:
        for use in (tenant.exists, tenant.list, lambda: create(tenant, "s")):
            with pytest.raises(ConfigError, match=r"no store in the current schema 'tenant'.* one in 'public'"):
                use()
        with with_search_path(url, "tenant") as alone:
            create(alone, "of tenant")
        assert ids(tenant) == ["of tenant"]
        run_sql(url, "DROP SCHEMA tenant CASCADE")
        with pytest.raises(BackendError, match="does not exist"):
            tenant.list()
    assert ids(backend) == ["of public"]


def test_a_schema_may_have_any_name(url):
    name = '"Odd%s:name""--"'
    run_sql(url, f"CREATE SCHEMA {name}")
    with with_search_path(url, name) as backend:
        create(backend, "s")
        backend.labels.change("s", {"user": "7"})
        append(backend, "s", rows(0, 1))
        save_checkpoint(backend, "s", 5)
        assert [entry.last_active for entry in backend.index.candidates(ActivityQuery(labels={"user": "7"}))] == [5]


def test_an_idle_writer_outlasts_the_servers_idle_timeout(backend, url):
    run_sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET idle_session_timeout = 500")
    at = create(backend, "s")
    with claimed(backend, "s") as claim:
        time.sleep(0.8)
        claim.append(rows(0, 1), at)
    assert body(backend, "s") == rows(0, 1)


def test_no_statement_is_compiled_however_costly_the_planner_takes_it_to_be(backend, url):
    run_sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET jit_above_cost = 0")
    create(backend, "s")
    with backend._database.borrowed() as connection:
        plan = connection.rows("EXPLAIN SELECT count(*) FROM turnlog_sessions")
    assert plan and not any(line.startswith("JIT") for (line,) in plan)


@pytest.mark.slow
def test_a_thousand_writers_and_their_readers_need_at_most_twelve_connections(backend, url):
    create(backend, "large", *bulky_blocks(2))
    counts = []

    def write(number):
        writers[number].append("plugin:test/note", number, ignorable=True)
        if number % 100 == 50:
            counts.append(count_connections(url))

    with turnlog.open(url) as store, ExitStack() as stack, ThreadPoolExecutor(24) as pool:
        readers = [stack.enter_context(backend.read("large")) for _ in range(20)]
        writers = [stack.enter_context(writer) for writer in pool.map(store.create, map(str, range(1000)))]
        list(pool.map(write, range(1000)))
        assert max(counts) <= 12
        assert count_locks(url) == 1001  # One shows that the lock connection is alive.
        assert run_sql(url, "SELECT count(DISTINCT pid) FROM pg_locks WHERE locktype = 'advisory'") == [(1,)]
        assert {b"".join(reader.blocks()) for reader in readers} == {b"".join(bulky_blocks(2))}
        assert store.read("999").events[-1].data == 999
    assert count_locks(url) == 1


def test_stores_share_connections_and_the_last_to_close_ends_them(url):
    with ExitStack() as stack:
        for number in range(15):
            backend = stack.enter_context(closing(open_backend(url)))
            create(backend, str(number))
            stack.enter_context(claimed(backend, str(number)))
        assert count_connections(url) == 2
    assert eventually(lambda: count_connections(url) == 0)


def test_a_store_that_is_dropped_unclosed_ends_its_connections(url):
    turnlog.open(url).create("s")
    gc.collect()
    assert eventually(lambda: count_connections(url) == 0)


def test_another_process_is_kept_out_until_the_lock_is_released(backend, url):
    def try_to_claim():
        with suppress(SessionLockedError), claimed(backend, "s"):
            return "claimed"

    create(backend, "s")
    with claimed(backend, "s"):
        assert in_child(try_to_claim) is None
    assert in_child(try_to_claim) == "claimed"


def test_after_a_restart_the_pool_recovers_and_only_old_claims_fail(backend, postgres_server):
    at = create(backend, "s")
    with ThreadPoolExecutor(4) as pool:  # Leaves several connections idle.
        list(pool.map(lambda _: backend.list(), range(40)))
    with claimed(backend, "s") as old:
        postgres_server.restart()
        assert ids(backend) == ["s"]
        with pytest.raises(BackendError, match="lost, and the session's lock with it"):
            old.append(rows(0, 1, "old"), at)
        with claimed(backend, "s") as new:
            old.release()
            with pytest.raises(SessionLockedError):
                backend.claim("s")
            new.append(rows(0, 1), at)
    assert body(backend, "s") == rows(0, 1)


def test_each_call_of_a_request_is_one_round_trip(postgres_server, url):
    with closing(Proxy(postgres_server.port)) as proxy:
        # Preparing a statement would be one more round trip, once for each connection.
        distant = url.replace(f":{postgres_server.port}/", f":{proxy.port}/") + "?prepare_threshold=none"
        with closing(open_backend(distant)) as backend:
            first = create(backend, "s", rows(0, 1))
            before = proxy.requests
            claim = backend.claim("s")
            backend.stat("s")
            backend.checkpoints.load("s")
            second = claim.append(rows(1, 2), first)
            assert body(backend, "s", after=first) == rows(1, 2)
            assert list(backend.checkpoints.read_range("s", None, first).blocks()) == [rows(0, 1)]
            claim.save_checkpoint(second, 1, None)
            claim.save_checkpoint(second, 1, b"checkpoint")
            claim.release()
            assert proxy.requests - before == 9


def test_a_store_that_is_opened_again_asks_only_for_its_tables(url, monkeypatch):
    def claim_in_new_store():
        with closing(open_backend(url)) as backend:
            backend.claim("s").release()

    with closing(open_backend(url)) as backend:
        create(backend, "s")
    del backend
    gc.collect()
    sent = record_statements(monkeypatch)
    claim_in_new_store()
    assert len(sent) == 6  # One to set up each of two connections, two to find the tables, the lock and its release.


def record_statements(monkeypatch):
    execute, sent = psycopg.Cursor.execute, []

    def recording(cursor, query, parameters=None, **options):
        sent.append((query, parameters))
        return execute(cursor, query, parameters, **options)

    monkeypatch.setattr(psycopg.Cursor, "execute", recording)
    return sent


def most_rows_handled(plan):
    handled = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return max([handled, *map(most_rows_handled, plan.get("Plans", []))])


@pytest.mark.slow
def test_find_and_stat_read_no_whole_table_before_the_server_has_statistics(backend, url, monkeypatch):
    create(backend, "s")
    backend.labels.change("s", {"app": "chat", "plan": "free"})
    for table in ("sessions", "logs", "headers", "labels"):
        run_sql(url, f"ALTER TABLE turnlog_{table} SET (autovacuum_enabled = off)")
    many = "generate_series(1, 10000) AS n, md5(n::text) AS key"
    run_sql(
        url,
        f"""INSERT INTO turnlog_sessions SELECT key, key, NULL, NULL, '' FROM {many};
            INSERT INTO turnlog_logs SELECT n, key, 'live', NULL, NULL, 0, 0, 0, 0, n, key::bytea FROM {many};
            INSERT INTO turnlog_headers (log_id, line) SELECT n, line FROM turnlog_headers, {many};
            INSERT INTO turnlog_labels SELECT key, name, value, digest, n, key::bytea FROM turnlog_labels, {many}""",
    )
    with monkeypatch.context() as patch:
        sent = record_statements(patch)
        backend.stat("s")
        for labels in ({}, {"app": "chat"}, {"app": "chat", "plan": "free"}):
            assert len(backend.index.candidates(ActivityQuery(labels=labels, limit=20))) == 22
    for query, parameters in sent:
        ((explained,),) = run_sql(url, f"EXPLAIN (ANALYZE, FORMAT JSON) {query}", parameters)
        assert most_rows_handled(explained[0]["Plan"]) <= 200, query


def test_behind_a_pooler_nothing_stays_in_the_servers_sessions(url, pgbouncer_url):
    def session_state(_):
        return run_sql(
            pgbouncer_url,
            """SELECT (SELECT count(*) FROM pg_prepared_statements), pg_sleep(0.1)::text,
                      (SELECT array_agg(name) FROM pg_settings WHERE source = 'session' AND name != 'application_name'
                                                                     AND name != 'client_encoding')""",
        )[0]

    def write(session_id):
        create(backend, session_id)
        for seq in range(8):
            append(backend, session_id, rows(seq, seq + 1))
            save_checkpoint(backend, session_id, seq)
        return body(backend, session_id)

    with closing(open_backend(f"{pgbouncer_url}?prepare_threshold=0")) as backend, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write, "abcd")) == {rows(0, 8)}
        with claimed(backend, "a") as claim:
            claim.stage(header_line("a"), [])
            assert count_locks(url) == 0
        assert list(pool.map(session_state, range(4))) == [(0, "", None)] * 4


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_behind_a_pooler_one_of_many_racing_appends_wins(url, pgbouncer_url, isolation):
    def try_to_append(at):
        with claimed(backend, "s") as claim, suppress(WriteConflictError):
            start.wait()
            return claim.append(rows(0, 1), at)

    run_sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_isolation = '{isolation}'")
    start = threading.Barrier(4, timeout=30)
    with closing(open_backend(pgbouncer_url)) as backend, ThreadPoolExecutor(4) as pool:
        at = create(backend, "s")
        for _ in range(10):
            (at,) = filter(None, list(pool.map(try_to_append, [at] * 4)))
        assert body(backend, "s") == rows(0, 1) * 10


def test_behind_a_pooler_a_delete_loses_to_an_append_that_it_has_not_seen(pgbouncer_url):
    with closing(open_backend(pgbouncer_url)) as backend:
        create(backend, "s")
        with claimed(backend, "s") as claim:
            append(backend, "s", rows(0, 1))
            with pytest.raises(WriteConflictError):
                claim.delete()
        assert body(backend, "s") == rows(0, 1)


def test_writers_behind_a_pooler_and_direct_ones_leave_each_other_alone(backend, url, pgbouncer_url):
    at = create(backend, "direct")
    with closing(open_backend(pgbouncer_url)) as pooled, claimed(backend, "direct") as direct:
        with pytest.raises(SessionLockedError):
            pooled.claim("direct")
        staged_directly = direct.stage(header_line("direct"), [rows(0, 1)])
        with claimed(pooled, "pooled", header_line("pooled")) as claim:
            staged = claim.stage(header_line("pooled"), [rows(0, 2)])
            create(backend, "sweeper")
            claim.commit(change(None, live=staged))
        direct.commit(change(at, live=staged_directly))
    assert (body(backend, "direct"), body(backend, "pooled")) == (rows(0, 1), rows(0, 2))


def test_what_was_staged_behind_a_pooler_is_swept_after_a_day(url, pgbouncer_url):
    with closing(open_backend(pgbouncer_url)) as backend, claimed(backend, "s", header_line("s")) as claim:
        staged = claim.stage(header_line("s"), [rows(0, 1)])
        run_sql(url, "UPDATE turnlog_logs SET modified = modified - 25 * 3600")
        create(backend, "sweeper")
        with pytest.raises(WriteConflictError):
            claim.commit(change(None, live=staged))
        assert ids(backend) == ["sweeper"]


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
        ("postgres:hunter2@127.0.0.1:{port}/postgres?prepare_threshold=often", "prepare_threshold"),
    ],
)
def test_wrong_settings_are_one_line_without_the_password(postgres_server, url, message):
    error = refusal("postgresql://" + url.format(port=postgres_server.port))
    assert type(error) is ConfigError
    assert message in str(error)


@pytest.mark.slow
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
