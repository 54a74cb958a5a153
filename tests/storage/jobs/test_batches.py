"""Jobs look up what was named, and take small sessions in batches."""

import gc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count
from random import Random
from unittest.mock import patch

import pytest

import turnlog
from benchmarks.proxy import Proxy
from tests.support.attachments import add_turn, has, png
from tests.support.killing import is_killed_at
from tests.support.logs import grow, ids, note, plant, plant_old, plant_subagent, rows, snapshot, statuses, turn
from tests.support.meanwhile import just_before
from tests.support.sql import SqlHooks, connection_class, row_counts, run_sql
from turnlog import Filter, Header
from turnlog.backends.sql.backend import SqlBackend
from turnlog.core.attachments import cleanup
from turnlog.jobs import batches


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    url = f"sqlite:///{tmp_path}/store.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")
    with turnlog.open(url) as store:
        yield store


@pytest.fixture(params=["postgres_url", "pgbouncer_url"])
def server(request, postgres_server):
    with turnlog.open(request.getfixturevalue(request.param)) as store:
        store.create("first").close()
        store.delete("first")
        yield store


@pytest.fixture(autouse=True)
def patient_batches(monkeypatch):
    monkeypatch.setattr(batches, "_LONGEST_SECONDS", 600)


def chats(store, number=5, turns=1):
    for each in range(number):
        with store.create(f"s{each}", labels={"user": str(each % 2)}) as writer:
            for _ in range(turns):
                with writer.turn() as said:
                    said.user(f"question {each}")
                    said.assistant("answer")
    return store


def never_listed():
    return patch.object(SqlBackend, "list", side_effect=AssertionError("the store was listed"))


JOBS = {
    "verify": lambda store, other, **which: turnlog.verify(store, **which),
    "search": lambda store, other, **which: turnlog.search(store, "question", **which),
    "copy": lambda store, other, **which: turnlog.copy(store, other, **which),
    "upgrade": lambda store, other, **which: turnlog.upgrade(store, **which),
    "repair": lambda store, other, **which: turnlog.repair(store, **which),
    "redact": lambda store, other, **which: turnlog.redact(store, "question", **which),
    "move": lambda store, other, **which: turnlog.move(store, **which, cwd="/elsewhere"),
    "free_backups": lambda store, other, **which: turnlog.free_backups(store, **which),
    "delete": lambda store, other, **which: turnlog.delete(store, **which),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("which", [{"ids": ["s1", "s3"]}, {"ids": None, "where": Filter(labels={"user": "1"})}])
def test_a_job_on_some_ids_or_a_label_lists_no_database(database, tmp_path, job, which):
    add_turn(chats(database), "image", 1, png(1))
    with turnlog.open(tmp_path / "other.db") as other, never_listed():
        report = JOBS[job](database, other, **which)
    assert report.ok and sorted(statuses(report)) == ["s1", "s3"]


def test_a_lookup_finds_subagents_and_forks_at_any_depth(database):
    odd = '"\0é' + "x" * 300
    plant(database, odd, 4, turn(1))
    plant_subagent(database, "child", odd)
    plant_subagent(database, "grandchild", "child")
    database.fork(odd, child_id="fork")
    database.fork("fork", child_id="fork of fork")
    with never_listed():
        report = turnlog.delete(database, [odd, "nobody"])
    assert statuses(report) == {odd: "deleted", "child": "deleted", "grandchild": "deleted", "nobody": "failed"}
    assert report[odd].forks == ("fork", "fork of fork")


def test_an_old_subagent_of_a_young_parent_is_kept(database):
    chats(database, 1)
    plant_subagent(database, "child", "s0")
    with never_listed():
        assert not list(turnlog.delete(database, ["child"], where=Filter(older_than=timedelta(days=1))))
    assert ids(database) == ["child", "s0"]


@pytest.mark.parametrize("original", ["s", "é" * 40, "x" * 100])
def test_redact_finds_what_repair_has_set_apart(database, original):
    plant(database, original, 4, rows(turn(1, says="the secret")) + b"damage\n" + rows(turn(2), 10))
    (salvaged,) = turnlog.repair(database, apply=True, salvage=True)[original].created
    assert turnlog.redact(database, "the secret", [original])[salvaged].status == "redacted"


def test_a_delete_of_one_session_leaves_the_attachments_of_others(database, monkeypatch):
    monkeypatch.setattr(cleanup, "ABANDONED_AFTER_SECONDS", -60)
    for shade, session_id in enumerate(["a", "b", "c"]):
        add_turn(database, session_id, 1, png(shade))
    with never_listed():
        turnlog.delete(database, ["a"])
    add_turn(database, "é\n", 1, png(3))
    turnlog.delete(database, ["b"])
    assert has(database, *map(png, range(4))) == [False, False, True, True]


def test_reading_one_session_lists_no_folder(folder):
    with patch.object(type(chats(folder)._backend), "list", side_effect=AssertionError("the store was listed")):
        assert statuses(turnlog.search(folder, "question", ["s1", "nobody"])) == {"s1": "matched", "nobody": "failed"}


def test_small_sessions_take_a_fraction_of_a_round_trip_each(postgres_url, folder, tmp_path):
    chats(folder, 100)
    with Proxy(postgres_url) as proxy, turnlog.open(proxy.url) as database, turnlog.open(tmp_path / "out") as out:
        jobs = [
            (lambda: turnlog.copy(folder, database), "copied", 150),
            (lambda: turnlog.copy(database, out), "copied", 20),
            (lambda: turnlog.verify(database), "ok", 20),
            (lambda: turnlog.search(database, "question"), "matched", 20),
            (lambda: turnlog.verify(database.scoped({"user": "1"})), "ok", 20),
        ]
        for job, status, most in jobs:
            with proxy.counting() as counted:
                assert set(job().totals) == {status}
            assert counted["round_trips"] <= most
        assert snapshot(out) == snapshot(folder)


def test_a_damaged_session_in_a_batch_is_the_only_one_to_fail(database):
    SqlHooks().damage(chats(database).settings.url, "s2")
    assert [outcome.id for outcome in turnlog.verify(database).failures] == ["s2"]


def test_a_log_that_is_longer_than_its_fetched_page_is_read_whole(database):
    plant(chats(database), "long", 4, [*[note("x" * 100_000)] * 30, *turn(1, says="needle")])
    assert turnlog.search(database, "needle").totals == {"no-match": 5, "matched": 1}


def test_a_failure_is_never_reported_from_an_old_batch(database):
    add_turn(chats(database), "z", 1, png(1))
    report = turnlog.verify(database, progress=lambda outcome, _: outcome.id == "s0" and database.delete("z"))
    assert (report["z"].status, report["z"].reason) == ("failed", "there is no such session")


def test_a_slow_job_fetches_its_sessions_again(database, monkeypatch):
    monkeypatch.setattr(batches, "_LONGEST_SECONDS", -1)

    def after(outcome, total):
        if outcome.id == "s0":
            turnlog.redact(database, "question", ["s1"])

    assert turnlog.search(chats(database), "question", progress=after).totals == {"matched": 4, "no-match": 1}


def test_a_batch_stores_what_a_copy_of_each_session_would(server, folder, tmp_path):
    chats(folder, turns=12)
    folder.fork("s0", child_id="fork")
    plant_old(folder, "old")
    plant_old(folder, "upgraded")
    folder.upgrade("upgraded")
    plant_subagent(folder, "child", "old")
    plant(folder, 'odd "\0é', 4, rows(turn(1)) + b'{"torn')
    with turnlog.open(tmp_path / "one-by-one.db") as single, patch.object(batches, "logger") as log:
        assert turnlog.copy(folder, server).totals == turnlog.copy(folder, single).totals == {"copied": 10}
        assert snapshot(server) == snapshot(single) and not log.info.called
        assert row_counts(server.settings.url) == row_counts(single.settings.url)
        pages = [store.find(Filter(labels={"user": "0"})) for store in (server, single)]
        assert len({tuple((each.id, each.title, each.last_active) for each in page) for page in pages}) == 1
    assert not run_sql(server.settings.url, "SELECT * FROM turnlog_labels WHERE last_active IS NULL")
    assert set(turnlog.copy(folder, server).totals) == {"unchanged"}
    with server.resume("s1") as writer, writer.turn() as said:
        said.user("more")
    assert turnlog.verify(server).ok


def test_sessions_that_a_batch_cannot_take_are_copied_one_by_one(server, folder, monkeypatch):
    monkeypatch.setattr("turnlog.backends.sql.postgres_batch._MOST_BYTES", 256 << 10)
    add_turn(chats(folder), "image", 1, png(1))
    plant(folder, "large", 4, [note(bytes(range(256)).hex() * 1000)])
    for number in range(4):
        plant(folder, f"bulky{number}", 4, [note(Random(number).randbytes(80_000).hex())])
    assert turnlog.copy(folder, server).totals == {"copied": 11}
    assert snapshot(server) == snapshot(folder) and has(server, png(1)) == [True]


def test_a_dry_run_stores_no_batch(server, folder):
    assert turnlog.copy(chats(folder), server, dry_run=True).totals == {"copied": 5}
    assert ids(server) == []


def test_workers_make_batches_too(server, folder, monkeypatch):
    monkeypatch.setattr("turnlog.jobs.runner._SHARES", 2)
    with ThreadPoolExecutor(2) as executor, patch.object(type(server._backend._database), "locks") as locks:
        assert turnlog.copy(chats(folder, 8), server, executor=executor).totals == {"copied": 8}
    assert snapshot(server) == snapshot(folder) and not locks.called


@pytest.mark.parametrize(
    "fault",
    ["UPDATE turnlog_blocks SET data = 'x'", "UPDATE turnlog_headers SET line = 'x'", "DELETE FROM turnlog_blocks"],
)
def test_a_batch_that_does_not_read_back_the_same_is_not_committed(server, folder, fault):
    url = server.settings.url
    run_sql(url, f"CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {fault}; RETURN NULL; END $$")
    table = "turnlog_headers" if "headers" in fault else "turnlog_blocks"
    run_sql(url, f"CREATE TRIGGER spoil AFTER INSERT ON {table} EXECUTE FUNCTION spoil()")
    assert len(turnlog.copy(chats(folder), server).failures) == 5
    assert ids(server) == []


def before_commit(action):
    from turnlog.backends.sql.postgres_connection import PostgresConnection

    return just_before(PostgresConnection, "begin", action)


def test_a_session_that_is_made_meanwhile_is_left_alone(server, folder):
    with before_commit(lambda: plant(server, "s2", 4, [note("its own")])):
        report = turnlog.copy(chats(folder), server)
    assert report.totals == {"copied": 4, "diverged": 1}
    assert [event.data for event in server.events("s2")] == ["its own"]


def test_an_id_that_another_writer_has_claimed_is_not_taken(server, folder, postgres_url):
    with turnlog.open(postgres_url) as direct, direct._backend.claim("s2", creating=Header(id="s2", created_at=1)):
        report = turnlog.copy(chats(folder), server)
    if server.settings.url == postgres_url:  # Behind a pooler, writers race at their commits.
        assert report.totals == {"copied": 4, "failed": 1} and "s2" not in ids(server)
    assert {"s0", "s1", "s3", "s4"} <= set(ids(server))


def test_a_commit_whose_answer_is_lost_is_found_by_the_second_try(server, folder):
    from turnlog.backends.sql.postgres_connection import ConnectionLostError

    connection, lost = connection_class(server.settings.url), []
    commit = connection.commit

    def losing(self):
        commit(self)
        if not lost:
            lost.append(self)
            raise ConnectionLostError("the connection was lost")

    with patch.object(connection, "commit", losing):
        assert turnlog.copy(chats(folder), server).totals == {"unchanged": 5}
    assert snapshot(server) == snapshot(folder)


@pytest.mark.slow
def test_a_killed_copy_leaves_all_of_a_batch_or_none(server, folder):
    chats(folder)
    for number in count():
        was_killed = is_killed_at(number, turnlog.copy, folder, server)
        assert snapshot(server) in ({}, snapshot(folder))
        if not was_killed:
            break
        assert not any(row_counts(server.settings.url).values())
    assert number > 10 and snapshot(server) == snapshot(folder)


def test_a_batch_keeps_to_its_scope(server, folder):
    theirs, ours = server.scoped({"team": "a"}), server.scoped({"team": "b"})
    theirs.create("s0").close()
    theirs.create("parent").close()
    chats(folder)
    for child in ("child1", "child2"):
        plant_subagent(folder, child, "parent")
    report = turnlog.copy(folder, ours)
    assert sorted(outcome.id for outcome in report.failures) == ["child1", "child2", "s0"]
    assert (ids(theirs), ids(ours)) == (["parent", "s0"], ["s1", "s2", "s3", "s4"])
    assert turnlog.verify(ours, ["parent", "s0", "s1", "s2", "s3"]).totals == {"failed": 2, "ok": 3}
    assert set(ours._backend.batches.fetch(["s0", "s1"]).ids) == {"s1"}
    plant_subagent(theirs, "their child", "parent")
    assert not ours._backend.batches.offspring(["parent"])


def test_a_batch_is_brought_up_to_date_like_any_copy(server, folder):
    turnlog.copy(chats(folder), server)
    grow(folder, "s1", rows([note("more")], len(folder.read("s1").events)))
    assert turnlog.copy(folder, server).totals == {"unchanged": 4, "updated": 1}
    assert snapshot(server) == snapshot(folder)


def test_a_batch_is_freed_without_the_garbage_collector(server, folder, monkeypatch):
    from turnlog.backends.sql import postgres_batch

    monkeypatch.setattr(batches, "_MOST_SESSIONS", 3)
    chats(folder, 9)
    gc.collect()
    gc.disable()
    try:
        assert turnlog.copy(folder, server).ok
        assert not [each for each in gc.get_objects() if type(each) is postgres_batch._MemoryConnection]
    finally:
        gc.enable()
