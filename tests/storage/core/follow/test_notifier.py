"""Watchers are woken by their store's notifier, and do not poll."""

import asyncio
import gc
import queue
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest

import turnlog
import turnlog.aio
from tests.support.postgres import run_sql
from tests.support.sql import in_child
from turnlog import BackendError, Cursor, SessionNotFoundError, TurnlogError, WriteConflictError
from turnlog.backends.sql.monitor import SqliteMonitor
from turnlog.core.follow import notifier

WAIT = 20  # Far less than a watcher waits before it looks for itself.
LISTENERS = "SELECT DISTINCT pid FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 AND mode = 'ShareLock'"


@pytest.fixture(params=["zstd", "sqlite", "postgres_url", "pgbouncer_url"])
def url(request, tmp_path):
    local = {"zstd": f"zstd://{tmp_path}/sessions", "sqlite": f"sqlite:///{tmp_path}/store.db"}
    return local.get(request.param) or request.getfixturevalue(request.param)


@pytest.fixture
def postgres_monitor(postgres_url):
    from turnlog.backends.sql import postgres_monitor

    return postgres_monitor


def say(store, session_id, value):
    with store.resume(session_id) as writer:
        writer.append("plugin:note", value, ignorable=True)


def until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_notifying():
    return any(thread.name == "turnlog-notifier" for thread in threading.enumerate())


@contextmanager
def watching(store, session_id):
    """Gives a function that returns the next note, or the error that ended the watcher. It ends by a delete."""
    heard, events = queue.Queue(), store.watch(session_id)

    def watch():
        try:
            for event in events:
                if event.type == "plugin:note":
                    heard.put(event.data)
        except TurnlogError as error:
            heard.put(error)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    say(store, session_id, "ready")
    while heard.get(timeout=WAIT) != "ready":
        pass
    yield lambda: heard.get(timeout=WAIT)
    if thread.is_alive():
        with turnlog.open(store.settings.url) as other:
            turnlog.delete(other, [session_id])
    thread.join(WAIT)
    assert not thread.is_alive()


@pytest.fixture
def stores(url):
    with turnlog.open(url) as store, turnlog.open(url) as other:
        for session_id in ("s", "idle"):
            other.create(session_id, labels={"user": "7"}).close()
        yield store, other


def test_only_the_watchers_of_a_changed_log_look(stores):
    store, other = stores
    with watching(store, "s") as heard, watching(store, "idle"):
        time.sleep(0.5)
        with patch.object(Cursor, "read", autospec=True, side_effect=Cursor.read) as read:
            for number in range(3):
                say(other, "s", number)
                assert heard() == number
            time.sleep(0.6)
    looked = [call.args[0].header.id for call in read.call_args_list]
    assert looked.count("idle") <= 2 and "s" in looked


def test_a_watcher_learns_of_a_delete_and_of_a_replaced_log(stores):
    store, other = stores
    with watching(store, "s") as heard, watching(store, "idle") as idle_heard:
        other.delete("s")
        assert isinstance(heard(), SessionNotFoundError)
        turnlog.redact(other, "ready", ["idle"])
        assert isinstance(idle_heard(), WriteConflictError)


def test_scopes_share_one_thread_which_ends_with_the_last_watcher(stores):
    store, other = stores
    until(lambda: not is_notifying())
    for _ in range(2):
        with watching(store.scoped({"user": "7"}), "s") as heard, watching(store, "idle"):
            assert [thread.name for thread in threading.enumerate()].count("turnlog-notifier") == 1
            say(other, "s", "hello")
            assert heard() == "hello"
        until(lambda: not is_notifying())
        for session_id in ("s", "idle"):
            other.create(session_id, labels={"user": "7"}).close()


def test_a_dropped_watcher_and_a_closed_store_leave_no_thread(stores):
    store, other = stores
    say(other, "s", "first")
    next(store.watch("s"))
    gc.collect()
    until(lambda: not is_notifying())
    next(events := store.watch("s"))
    store.close()
    until(lambda: not is_notifying())
    threading.Timer(0.2, say, (other, "s", "after")).start()
    assert any(event.data == "after" for event in events)


def test_many_asyncio_watchers_get_every_event_in_order(url, stores):
    _, other = stores

    async def notes(store, count):
        found = []
        async for event in store.watch("s"):
            found += [event.data] if event.type == "plugin:note" else []
            if len(found) == count:
                break
        return found

    async def main():
        async with turnlog.aio.open(url) as store:
            cancelled = asyncio.create_task(notes(store, 99))
            watchers = asyncio.gather(*(notes(store, 10) for _ in range(20)))
            for number in range(10):
                await asyncio.to_thread(say, other, "s", number)
                await asyncio.sleep(0.01 * number)
            assert await asyncio.wait_for(watchers, WAIT) == [list(range(10))] * 20
            cancelled.cancel()
            await asyncio.to_thread(until, lambda: not is_notifying())

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_a_notifier_of_its_own(stores):
    store, _ = stores

    def child():
        with watching(store, "idle") as heard:
            time.sleep(0.3)
            say(store, "idle", "in the child")
            return heard()

    with watching(store, "s") as heard:
        assert in_child(child) == "in the child"
        say(store, "s", "in the parent")
        assert heard() == "in the parent"


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("fault", ["misses it", "fails"])
def test_a_watcher_looks_for_itself_if_the_monitor_does_not_tell(stores, monkeypatch, fault):
    def wait(self, ids):
        if fault == "fails":
            raise BackendError("the disk has failed")
        time.sleep(0.01)
        return ()

    monkeypatch.setattr(SqliteMonitor, "wait", wait)
    if fault == "misses it":
        monkeypatch.setattr(notifier, "SLOW_LOOK_SECONDS", 0.2)
    with watching(stores[0], "s") as heard:
        say(stores[1], "s", "hello")
        assert heard() == "hello"


@pytest.mark.parametrize("url", ["postgres_url"], indirect=True)
class TestListening:
    def test_a_change_is_heard_without_a_look(self, url, stores, postgres_monitor, monkeypatch):
        monkeypatch.setattr(postgres_monitor, "SLOW_LOOK_SECONDS", 600)
        with watching(stores[0], "s") as heard:
            until(lambda: run_sql(url, LISTENERS))
            time.sleep(0.5)
            say(stores[1], "s", "hello")
            assert heard() == "hello"
        until(lambda: not run_sql(url, LISTENERS))

    def test_a_lost_notification_is_made_up_for(self, url, stores):
        with watching(stores[0], "s") as heard:
            until(lambda: run_sql(url, LISTENERS))
            time.sleep(0.5)
            run_sql(url, "ALTER TABLE turnlog_logs DISABLE TRIGGER turnlog_notify")
            say(stores[1], "s", "unannounced")
            assert heard() == "unannounced"

    def test_a_dropped_connection_loses_nothing_and_is_made_again(self, url, stores, postgres_monitor, monkeypatch):
        monkeypatch.setattr(postgres_monitor, "SLOW_LOOK_SECONDS", 600)
        monkeypatch.setattr(postgres_monitor, "RECONNECT_SECONDS", 2)
        with watching(stores[0], "s") as heard:
            until(lambda: run_sql(url, LISTENERS))
            ((dropped,),) = run_sql(url, LISTENERS)
            run_sql(url, "SELECT pg_terminate_backend(%s)", [dropped])
            say(stores[1], "s", "meanwhile")
            assert heard() == "meanwhile"
            until(lambda: run_sql(url, LISTENERS) not in ([], [(dropped,)]))
            time.sleep(0.5)
            say(stores[1], "s", "afterwards")
            assert heard() == "afterwards"

    def test_writers_notify_only_while_somebody_watches_and_never_give_an_id_away(self, url, stores):
        import psycopg

        with psycopg.connect(url, autocommit=True) as outsider:
            outsider.execute("LISTEN turnlog")
            say(stores[1], "s", "unwatched")
            assert not list(outsider.notifies(timeout=0.3))
            with watching(stores[0], "s"):
                until(lambda: run_sql(url, LISTENERS))
                say(stores[1], "s", "watched")
                assert all(each.payload.isdigit() for each in [next(outsider.notifies(timeout=WAIT))])

    def test_a_write_that_began_before_the_watcher_is_not_missed(self, url, stores, postgres_monitor, monkeypatch):
        import psycopg

        monkeypatch.setattr(postgres_monitor, "SLOW_LOOK_SECONDS", 600)
        monitor, watched = stores[0]._backend.index.monitor(), frozenset(["s"])
        with psycopg.connect(url) as writer:
            writer.execute("UPDATE turnlog_logs SET plain_size = plain_size + 1 WHERE session_key = 's'")
            assert [set(monitor.wait(watched)) for _ in range(4)] == [{"s"}, set(), set(), set()]
        until(lambda: monitor.wait(watched))
        monitor.close()
