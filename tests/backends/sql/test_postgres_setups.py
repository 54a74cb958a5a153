"""PostgreSQL as people set it up: a schema for each tenant behind a pooler, a switchover, and other encodings."""

import time
import uuid
from contextlib import closing
from urllib.parse import quote

import pytest

import turnlog
from benchmarks import servers
from tests.support.postgres import run_sql
from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import append, body, claimed, create, ids, rows
from turnlog.format.errors import BackendError, ConfigError

pytestmark = pytest.mark.server


@pytest.mark.parametrize("form", ["-csearch_path={}", "-c lock_timeout=9s -c search_path={}", "--Search-Path={},\\ x"])
@pytest.mark.parametrize("in_environment", [False, True])
def test_tenants_stay_apart_behind_a_pooler_that_drops_their_options(
    postgres_url, pgbouncer_url, monkeypatch, form, in_environment
):
    run_sql(postgres_url, "CREATE SCHEMA a; CREATE SCHEMA b")
    for tenant in "ab":
        options = form.format(tenant)
        with monkeypatch.context() as patch:
            if in_environment:
                patch.setenv("PGOPTIONS", options)
            with turnlog.open(
                pgbouncer_url if in_environment else f"{pgbouncer_url}?options={quote(options)}"
            ) as store:
                assert not store.exists()
                with store.create(tenant, labels={"user": "7"}) as writer, writer.turn() as turn:
                    turn.user([writer.attach(b"bytes")])
                assert [info.id for info in store.list()] == [tenant]
        assert run_sql(postgres_url, f"SELECT id FROM {tenant}.turnlog_sessions") == [(tenant,)]
    assert run_sql(postgres_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []
    assert {run_sql(pgbouncer_url, "SHOW search_path")[0][0] for _ in range(4)} == {'"$user", public'}


def test_a_role_that_a_pooler_drops_is_refused(postgres_url, pgbouncer_url):
    with closing(open_backend(f"{postgres_url}?options=-crole%3Dpostgres")) as direct:
        create(direct, "s")
    with closing(open_backend(f"{pgbouncer_url}?options=-crole%3Dpg_monitor")) as pooled:
        for use in (pooled.list, lambda: create(pooled, "t")):
            with pytest.raises(ConfigError, match=r"role .* did not reach the server"):
                use()


@pytest.mark.slow
@pytest.mark.parametrize("noticed_by", ["a write", "a read", "a write on a server that does not report it"])
def test_after_a_switchover_that_keeps_connections_the_store_moves_to_the_new_primary(
    postgres_server, postgres_url, monkeypatch, noticed_by
):
    if "does not report" in noticed_by:
        name = "turnlog.backends.sql.postgres_connection.PostgresConnection._reports_read_only"
        monkeypatch.setattr(name, lambda _: False)
    database = postgres_url.rpartition("/")[2]
    with servers.postgres(fsync=False) as old, closing(open_backend(postgres_url)) as on_new:
        run_sql(old.url(), f"CREATE DATABASE {database}")
        hosts = f":{old.port},127.0.0.1:{postgres_server.port}/"
        url = old.url(database).replace(f":{old.port}/", hosts) + "?target_session_attrs=read-write"
        with closing(open_backend(url)) as backend:
            at = create(backend, "s", rows(0, 1))
            create(on_new, "s", rows(0, 2))
            with claimed(backend, "s") as claim:
                run_sql(old.url(), "ALTER SYSTEM SET default_transaction_read_only = on")
                run_sql(old.url(), "SELECT pg_reload_conf()")
                while run_sql(old.url(), "SHOW default_transaction_read_only") != [("on",)]:
                    time.sleep(0.02)
                if noticed_by == "a read":
                    ids(backend)
                with pytest.raises(BackendError, match="was lost" if noticed_by == "a read" else "read-only"):
                    claim.append(rows(1, 2), at)
            assert body(backend, "s") == rows(0, 2)
            append(backend, "s", rows(2, 3))
        assert body(on_new, "s") == rows(0, 3)


@pytest.fixture
def in_encoding(postgres_server):
    database = f"test_{uuid.uuid4().hex[:12]}"

    def make(encoding):
        run_sql(postgres_server.url(), f"CREATE DATABASE {database} ENCODING '{encoding}' TEMPLATE template0")
        return postgres_server.url(database)

    yield make
    run_sql(postgres_server.url(), f"DROP DATABASE {database} WITH (FORCE)")


def test_no_store_is_made_in_a_database_that_cannot_hold_every_script(in_encoding):
    with turnlog.open(in_encoding("LATIN1")) as store:
        with pytest.raises(ConfigError, match=r"in LATIN1.*ENCODING 'UTF8'"):
            store.create("s")
        assert not store.exists()


def test_a_store_that_is_already_in_such_a_database_goes_on_and_names_the_cause(in_encoding, monkeypatch):
    with turnlog.open(url := in_encoding("LATIN1")) as store, monkeypatch.context() as patch:
        patch.setattr("turnlog.backends.sql.postgres_schema._ENCODINGS", ["LATIN1"])
        store.create("old").close()
    with turnlog.open(url) as store:
        store.create("é").close()
        with pytest.raises(BackendError, match="ENCODING 'UTF8'"):
            store.create("s", cwd="/项目")
        assert {info.id for info in store.list()} == {"old", "é"}


def test_a_database_without_an_encoding_holds_every_script(in_encoding):
    with turnlog.open(in_encoding("SQL_ASCII")) as store:
        store.create("李", cwd="/项目", labels={"user": "李"}).close()
        assert [(found.id, found.labels) for found in store.find()] == [("李", {"user": "李"})]
