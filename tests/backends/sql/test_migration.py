"""Stores of each schema open whole. One of an earlier schema is read as it is, and migrated by the first write."""

import hashlib
import itertools
import multiprocessing
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy

import turnlog
from benchmarks.servers import PASSWORD
from tests.support import postgres
from tests.support.sql import connection_class, in_child, run_sql, save_checkpoint
from turnlog.backends.contract import children_of, create_store
from turnlog.backends.records import ActivityQuery
from turnlog.backends.registry import open_backend
from turnlog.backends.sql.dictionary import DICTIONARY
from turnlog.backends.testing.logs import append, backup_bodies, body, delete, ids, rows
from turnlog.format.errors import BackendError

STORED = Path(__file__).parent / "stored"
SCHEMA_1_SAMPLE = Path(__file__).parents[2] / "storage/stored/0.1.0/sessions.sql"
SCHEMA_1_TABLES = [f"turnlog_{name}" for name in ("sessions", "logs", "headers", "blocks", "tails")]


def load_schema_1(url):
    """Put the pinned sample into either kind of database."""
    is_sqlite = url.startswith("sqlite")
    with closing(sqlite3.connect(url.removeprefix("sqlite:///") if is_sqlite else ":memory:")) as sample:
        sample.executescript(SCHEMA_1_SAMPLE.read_text())
        if not is_sqlite:
            import psycopg

            with psycopg.connect(url) as server:
                server.execute((STORED / "postgres-schema-1.sql").read_text())
                for table in SCHEMA_1_TABLES:
                    for row in sample.execute(f"SELECT * FROM {table}"):
                        server.execute(f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(row))})", row)


def load(url, schema):
    if schema == 1:
        load_schema_1(url)
    elif url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            database.executescript((STORED / f"sqlite-schema-{schema}.sql").read_text("utf-8"))
    else:
        postgres.run_sql(url, (STORED / f"postgres-schema-{schema}.sql").read_text("utf-8"))


def version(url):
    return run_sql(url, "PRAGMA user_version" if url.startswith("sqlite") else "SELECT * FROM turnlog_schema")[0][0]


def contents(backend):
    return {entry.id: (entry, body(backend, entry.id), backup_bodies(backend, entry.id)) for entry in backend.list()}


def structure(url):
    """The tables with their columns and indexes, and the triggers."""
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool)
    inspector = sqlalchemy.inspect(engine)
    tables = {
        table: (
            [(column["name"], str(column["type"]), column["nullable"]) for column in inspector.get_columns(table)],
            [(index["name"], index["column_names"]) for index in inspector.get_indexes(table)],
        )
        for table in inspector.get_table_names()
    }
    if url.startswith("sqlite"):
        return tables, run_sql(url, "SELECT name FROM sqlite_master WHERE type = 'trigger' ORDER BY 1")
    return tables, run_sql(url, "SELECT tgname FROM pg_trigger ORDER BY 1")


def test_reading_never_migrates(backend, url):
    load_schema_1(url)
    before = structure(url)
    entry = backend.stat("s")
    assert (entry.labels, entry.last_active, backend.checkpoints.load("s")) == ({}, None, None)
    assert backend.checkpoints.last_row(entry) == body(backend, "s").splitlines(keepends=True)[-1]
    assert backend.index.candidates(ActivityQuery(limit=1)) is None
    assert (len(contents(backend)), children_of(backend, "s")) == (4, [])
    assert (version(url), structure(url)) == (1, before)


@pytest.mark.parametrize("first_write", ["claim", "label"])
def test_the_first_write_migrates_and_keeps_everything(backend, url, first_write):
    load_schema_1(url)
    before = contents(backend)
    backend.claim("s").release() if first_write == "claim" else backend.labels.change("s", {"absent": None})
    assert (version(url), contents(backend)) == (3, before)
    delete(backend, "fork")
    del before["fork"]
    assert contents(backend) == before


@pytest.mark.parametrize("schema", [1, 2, 3])
def test_a_migrated_store_has_the_structure_of_a_new_one(url, schema):
    with closing(open_backend(url)) as backend:
        create_store(backend)
    new = structure(url)
    run_sql(url, "DROP VIEW turnlog_labels" if url.startswith("sqlite") else "SELECT 1")
    for table in new[0]:
        run_sql(url, f"DROP TABLE {table} {'' if url.startswith('sqlite') else 'CASCADE'}")
    if not url.startswith("sqlite"):
        run_sql(url, "DROP FUNCTION turnlog_track_activity, turnlog_notify")
    load(url, schema)
    with closing(open_backend(url)) as backend:
        backend.claim(ids(backend)[0]).release()
    assert structure(url) == new


def test_a_reader_that_has_the_store_open_sees_the_migration(backend, url):
    load_schema_1(url)
    assert backend.stat("s").labels == {}
    in_child(lambda: open_backend(url).labels.change("s", {"user": "7"}))
    assert backend.stat("s").labels == {"user": "7"}


def test_in_a_migrated_store_a_change_to_a_log_forgets_its_last_activity(backend, url):
    load_schema_1(url)
    backend.labels.change("chat", {"user": "7"})
    save_checkpoint(backend, "chat", 5)
    append(backend, "chat", rows(0, 1))
    (entry,) = backend.index.candidates(ActivityQuery(labels={"user": "7"}, earliest=6))
    assert entry.last_active is None


@pytest.mark.slow
@pytest.mark.parametrize("schema", [1, 2])
def test_a_kill_at_any_statement_leaves_the_old_schema_or_the_new(backend, url, schema):
    def migrate_until(fatal):
        calls = itertools.count()
        kind = connection_class(url)
        kind.run = lambda *arguments, run=kind.run: os._exit(9) if next(calls) == fatal else run(*arguments)
        open_backend(url).claim(min(before[0])).release()

    load(url, schema)
    before = contents(backend), structure(url)
    for fatal in itertools.count():
        process = multiprocessing.get_context("fork").Process(target=migrate_until, args=(fatal,))
        process.start()
        process.join()
        if version(url) == 3:
            break
        assert (process.exitcode, contents(backend), structure(url)) == (9, *before)
    assert fatal > 10
    assert contents(backend) == before[0]


@pytest.mark.slow
def test_processes_that_race_to_migrate_all_succeed_beside_a_reader(backend, url):
    def write(session_id):
        start.wait()
        append(backend, session_id, rows(0, 1))

    load_schema_1(url)
    before = {session_id: body(backend, session_id) for session_id in ids(backend)}
    forking = multiprocessing.get_context("fork")
    start = forking.Barrier(len(before))
    writers = [forking.Process(target=write, args=(session_id,)) for session_id in before]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert ids(backend) == list(before)
    assert [body(backend, session_id) for session_id in before] == [old + rows(0, 1) for old in before.values()]


def test_a_role_that_does_not_own_the_tables_is_told_what_to_do_and_keeps_its_rights(postgres_url):
    role = postgres_url.rpartition("/")[2]
    load_schema_1(postgres_url)
    run_sql(postgres_url, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    run_sql(postgres_url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    with closing(open_backend(postgres_url.replace("//postgres:", f"//{role}:"))) as application:
        with pytest.raises(BackendError, match="as the tables' owner"):
            application.claim("s")
        with closing(open_backend(postgres_url)) as owner:
            owner.claim("s").release()
        application.labels.change("s", {"user": "7"})
        save_checkpoint(application, "s", 5, b"checkpoint")
        assert (application.stat("s").labels, application.checkpoints.load("s")) == ({"user": "7"}, b"checkpoint")


@pytest.mark.parametrize("schema", [2, 3])
def test_a_pinned_store_opens_whole_and_can_be_continued(url, schema):
    load(url, schema)
    digest = hashlib.sha256(b"notes").hexdigest()
    notes = {"type": "file", "attachment": {"attachmentId": f"sha256:{digest}", "name": "notes.txt", "bytes": 5}}
    of_user_7 = turnlog.Filter(labels={"user": "7"})
    with turnlog.open(url) as store:
        assert turnlog.verify(store).totals == {"ok": 3}
        assert [(found.id, found.title) for found in store.find(of_user_7)] == [("b", "b 0"), ("a", "Grüße")]
        assert store._backend.checkpoints.load("a") is not None
        assert (len(store.messages("a")), store.messages("a", last=2)) == (28, store.read("a").messages()[-2:])
        assert store.read_attachment(notes) == b"notes"
        assert version(url) == schema
        with store.resume("a") as writer, writer.turn() as turn:
            turn.user("more")
        assert [found.id for found in store.find(of_user_7, limit=1)] == ["a"]
        assert version(url) == 3
        store.delete("b")
        assert turnlog.verify(store).totals == {"ok": 2}


def test_the_dictionary_of_schema_3_never_changes():
    assert hashlib.sha256(DICTIONARY).hexdigest()[:16] == "c5a3e1bab4cef844"
