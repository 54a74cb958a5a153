"""Writes in one step: appending without a lock, making a session, and sharing commits and round trips."""

import itertools
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import turnlog
from tests.support.logs import note
from tests.support.sql import connection_class, row_counts, run_sql
from turnlog.backends.contract import create_store
from turnlog.backends.registry import open_backend
from turnlog.backends.sql.combiner import Combiner
from turnlog.backends.sql.database import UnknownOutcomeError
from turnlog.backends.testing.direct import append_unlocked, make
from turnlog.backends.testing.logs import body, bulky_blocks, claimed, create, header_line, rows
from turnlog.format.errors import BackendError, SessionExistsError, SessionLockedError, WriteConflictError


@pytest.fixture(
    params=["sqlite", *(pytest.param(each, marks=pytest.mark.server) for each in ("postgres", "pgbouncer"))]
)
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue(f"{request.param}_url")


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("url", [pytest.param("pgbouncer", marks=pytest.mark.server)], indirect=True)
@pytest.mark.parametrize("is_large", [False, True])
def test_an_append_through_a_pooler_gives_way_to_a_claim_that_has_a_lock(backend, postgres_url, is_large):
    batch, at = b"".join(bulky_blocks(2)) if is_large else rows(0, 1), create(backend, "s")
    with closing(open_backend(postgres_url)) as other, other.claim("s"), pytest.raises(WriteConflictError):
        append_unlocked(backend, batch, at)
    append_unlocked(backend, batch, at)
    assert body(backend, "s") == batch


def test_of_two_that_make_a_session_without_locks_the_second_changes_nothing(pgbouncer_url):
    with closing(open_backend(pgbouncer_url)) as backend, claimed(backend, "s", header_line("s")) as late:
        make(backend, "s", {"user": "7"})
        with pytest.raises(SessionExistsError):
            backend.access.direct.create(late, header_line("s"), {"user": "8", "app": "x"}, 1)
        assert backend.stat("s").labels == {"user": "7"}
    assert row_counts(pgbouncer_url)["logs"] == 1


@pytest.mark.slow
def test_a_kill_at_any_statement_leaves_a_whole_session_and_whole_appends(backend, url):
    def write_until(fatal):
        calls, kind = itertools.count(), connection_class(url)
        kind.run = lambda *arguments, run=kind.run: os._exit(9) if next(calls) == fatal else run(*arguments)
        with turnlog.open(url) as store:
            store.create(f"s{fatal}", labels={"user": "7"}).close()
            store.append(f"s{fatal}", [note(0), note(1)], at=0)

    create_store(backend)
    for fatal in itertools.count():
        process = multiprocessing.get_context("fork").Process(target=write_until, args=(fatal,))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == 9
    with turnlog.open(url) as store:
        found = store.find(turnlog.Filter(labels={"user": "7"}))
        assert {len(store.read(each.id).events) for each in found} == {0, 2}
    counts = row_counts(url)
    assert {counts[table] for table in ("sessions", "logs", "headers", "labels")} == {len(found)}


@pytest.mark.slow
@pytest.mark.parametrize("url", ["sqlite", pytest.param("postgres", marks=pytest.mark.server)], indirect=True)
def test_a_writer_that_has_the_lock_never_loses_to_an_unlocked_append(url):
    def keep_appending():
        with turnlog.open(url) as store:
            while not is_over.is_set():
                with suppress(WriteConflictError, SessionLockedError):
                    store.append("s", [note("unlocked")], at=store.cursor("s"))
                    appended.value += 1

    forking = multiprocessing.get_context("fork")
    is_over, appended, written = forking.Event(), forking.Value("i"), 0
    with turnlog.open(url) as store:
        store.create("s").close()
        rival = forking.Process(target=keep_appending)
        rival.start()
        try:
            while rival.is_alive() and min(written, appended.value) < 60:
                with suppress(SessionLockedError), store.resume("s") as writer:
                    writer.extend([note("locked")])
                    written += 1
                time.sleep(0.001)
        finally:
            is_over.set()
            rival.join()
        notes = [event.data for event in store.read("s").events]
    assert (rival.exitcode, notes.count("locked"), notes.count("unlocked")) == (0, written, appended.value)


def test_threads_share_a_commit_in_sqlite_and_one_that_fails_spares_the_others(tmp_path):
    url, ids = f"sqlite:///{tmp_path}/store.db", [f"s{number}" for number in range(6)]
    with turnlog.open(url) as store, ThreadPoolExecutor(7) as pool:
        for session_id in ids:
            store.create(session_id).close()
        refuse = "WHEN new.session_key = 's3' BEGIN SELECT RAISE(ABORT, 'refused'); END"
        run_sql(url, f"CREATE TRIGGER refuse BEFORE UPDATE ON turnlog_logs {refuse}")
        database, may_end = store._backend._database, threading.Event()
        pool.submit(database.write, lambda connection: may_end.wait(30), False)
        until(lambda: database._commits._under_way)
        appends = [pool.submit(store.append, session_id, [note(0)], at=0) for session_id in ids]
        until(lambda: len(database._commits._waiting) == 6)
        may_end.set()
        errors = [append.exception() for append in appends]
        assert [error and error.session_id for error in errors] == [None, None, None, "s3", None, None]
        assert [len(store.read(session_id).events) for session_id in ids] == [1, 1, 1, 0, 1, 1]


@pytest.mark.parametrize("failure", [None, BackendError("it failed"), KeyboardInterrupt()])
def test_requests_that_wait_together_take_one_step_and_share_its_fate(failure):
    combiner, steps, may_end = Combiner(), [], threading.Event()

    def step(requests):
        steps.append(sorted(requests))
        may_end.wait(30)
        if failure and len(steps) == 2:
            raise failure
        return [-each for each in requests]

    with ThreadPoolExecutor(4) as pool:
        pool.submit(combiner.run, 9, step)
        until(lambda: steps)
        calls = [pool.submit(combiner.run, number, step) for number in (1, 2, 3)]
        until(lambda: len(combiner._waiting) == 3)
        may_end.set()
    assert steps == [[9], [1, 2, 3]]
    if failure is None:
        assert [call.result() for call in calls] == [-1, -2, -3]
    else:
        others = BackendError if isinstance(failure, BackendError) else UnknownOutcomeError
        kinds = [type(call.exception()) for call in calls]
        kinds.remove(type(failure))
        assert kinds == [others, others] and len({id(call.exception()) for call in calls}) == 3
    assert combiner.run(4, step) == -4


@pytest.mark.parametrize("url", [pytest.param("postgres", marks=pytest.mark.server)], indirect=True)
def test_threads_that_share_a_round_trip_get_each_lock_once(backend, url):
    def claim(session_id):
        with suppress(SessionLockedError):
            return backend.claim(session_id)

    ids = [f"s{number}" for number in range(8)]
    for session_id in ids:
        make(backend, session_id, {"id": session_id})
    with ThreadPoolExecutor(16) as pool:
        for _ in range(5):
            claims = list(filter(None, pool.map(claim, ids * 4)))
            assert sorted(each.labels["id"] for each in claims) == ids
            list(pool.map(lambda each: each.release(), claims))
    ours = "locktype = 'advisory' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    assert run_sql(url, f"SELECT count(*) FROM pg_locks WHERE {ours}") == [(1,)]  # The connection's own token.


@pytest.mark.parametrize("url", [pytest.param("postgres", marks=pytest.mark.server)], indirect=True)
def test_a_read_gets_a_connection_while_more_writers_wait_than_there_are(url):
    import psycopg

    with turnlog.open(url) as store, ThreadPoolExecutor(12) as pool, psycopg.connect(url) as blocker:
        ids = [f"s{number}" for number in range(12)]
        for session_id in ids:
            store.create(session_id).close()
        blocker.execute("SELECT FROM turnlog_logs FOR UPDATE")
        appends = [pool.submit(store.append, session_id, [note(0)], at=0) for session_id in ids]
        until(lambda: run_sql(url, "SELECT count(*) FROM pg_locks WHERE NOT granted")[0][0] >= 8)
        assert store.messages("s0") == []
        blocker.rollback()
        assert all(append.result() for append in appends)


def test_an_append_that_refers_to_an_attachment_takes_the_lock(url, monkeypatch):
    with turnlog.open(url) as store:
        store.create("s").close()
        block, claim, claims = store.attach("s", b"content", name="a.txt"), store._backend.claim, []
        monkeypatch.setattr(store._backend, "claim", lambda session_id: claims.append(session_id) or claim(session_id))
        store.append("s", [note(0)], at=0)
        assert claims == []
        store.append("s", [note([block])], at=1)
        assert claims == ["s"]
