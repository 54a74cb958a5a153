"""The store under asyncio and under threads."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import turnlog
from tests.support.sql import in_child
from turnlog import aio
from turnlog.aio import queue
from turnlog.aio.queue import SerialQueue


def note(value):
    return {"type": "plugin:test/note", "data": value, "ignorable": True}


def notes(store, session_id="s"):
    return [event.data for event in store.events(session_id) if event.type == "plugin:test/note"]


class Gate:
    """Stops a method's next call until the event loop opens the gate, which a blocked loop never could."""

    def __init__(self, monkeypatch, owner, name):
        self._reached, self._opened = threading.Event(), threading.Event()
        method = getattr(owner, name)

        def gated(*args, **kwargs):
            self._reached.set()
            assert self._opened.wait(30)
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, gated)

    async def cancel_meanwhile(self, task):
        assert await asyncio.to_thread(self._reached.wait, 30)
        for _ in range(3):
            task.cancel()
            await asyncio.sleep(0)
        assert not task.done()
        self._opened.set()
        with pytest.raises(asyncio.CancelledError):
            await task


@pytest.mark.slow
def test_importing_turnlog_leaves_asyncio_out():
    subprocess.run([sys.executable, "-c", "import sys, turnlog; sys.exit('asyncio' in sys.modules)"], check=True)


@pytest.mark.parametrize(
    ("blocking", "mirror", "internal"),
    [
        (
            turnlog.Store,
            aio.AsyncStore,
            {"cursor", "require_open", "create_raw", "open_raw", "read_raw", "fetch_attachments"},
        ),
        (turnlog.Writer, aio.AsyncWriter, set()),
        (turnlog.Turn, aio.AsyncTurn, set()),
    ],
)
def test_every_method_has_an_async_twin(blocking, mirror, internal):
    assert {name for name in vars(blocking) if not name.startswith("_")} - set(vars(mirror)) == internal


def test_a_session_from_start_to_end(any_location):
    async def main():
        async with aio.open(any_location) as store:
            assert not await store.exists() or not await store.list()
            async with store.create("s") as writer, writer.turn(system="Be brief.") as turn:
                await turn.user("Hello")
                ids = await asyncio.gather(turn.tool_call("a", {}), turn.tool_call("b", {}))
                await asyncio.gather(*(turn.tool_result(call_id, "done") for call_id in ids))
                await turn.assistant("Hi")
            child = await store.fork("s", child_id="child")
            async with await store.resume("child") as writer, writer.turn() as turn:
                assert (writer.id, turn.number) == ("child", 2)
            assert [message["role"] for message in child.messages()] == (
                ["system", "user", "assistant", "assistant", "tool", "tool", "assistant"]
            )
            assert [event async for event in store.events("s", 2)] == list((await store.read("s")).events[2:])
            assert await store.delete("s") == ["s"]
            with pytest.raises(turnlog.SessionNotFoundError):
                await anext(store.events("s"))

    asyncio.run(main())


def test_events_span_blocks_and_end_in_the_refusal(location):
    with turnlog.open(location, event_types=["own"]) as store, store.create("s") as writer:
        writer.extend([*(note("x" * 300_000) for _ in range(9)), {"type": "own", "data": {}}])

    async def main():
        seqs = []
        async with aio.open(location) as store:
            with pytest.raises(turnlog.UnsupportedFormatError, match="own"):
                async for event in store.events("s"):
                    seqs.append(event.seq)
        return seqs

    assert asyncio.run(main()) == list(range(9))


def test_a_cancelled_append_is_stored_whole_and_later_ones_keep_their_order(store, monkeypatch):
    async def main():
        async with aio.AsyncStore(store).create("s") as writer:
            gate = Gate(monkeypatch, type(writer.sync._log.claim), "append")
            first = asyncio.create_task(writer.extend([note(0), note(1)]))
            later = [asyncio.create_task(writer.extend([note(number)])) for number in range(2, 30)]
            await gate.cancel_meanwhile(first)
            assert notes(store)[:2] == [0, 1]
            await asyncio.gather(*later)

    asyncio.run(main())
    assert notes(store) == list(range(30))


@pytest.mark.parametrize("verb", ["create", "resume"])
def test_a_cancelled_opening_leaks_no_lock(store, monkeypatch, verb):
    if verb == "resume":
        store.create("s").close()
    leaked = []  # Keeps the writer alive, so that only closing it can free the lock.
    monkeypatch.setattr(store, "_adopt", lambda writer: leaked.append(writer) or writer)

    async def main():
        gate = Gate(monkeypatch, store._backend, "claim")
        await gate.cancel_meanwhile(asyncio.create_task(getattr(aio.AsyncStore(store), verb)("s")))

    asyncio.run(main())
    assert len(leaked) == 1
    with store.resume("s") as writer:
        writer.extend([note(1)])


@pytest.mark.parametrize("moment", ["entering", "inside"])
def test_cancellation_closes_the_turn(store, monkeypatch, moment):
    async def main():
        async with aio.AsyncStore(store).create("s") as writer:
            gates = asyncio.Queue()

            async def converse():
                if moment == "entering":
                    gates.put_nowait(Gate(monkeypatch, writer.sync._log, "check"))
                async with writer.turn() as turn:
                    gates.put_nowait(Gate(monkeypatch, type(writer.sync._log.claim), "append"))
                    await turn.tool_call("rm", {})

            task = asyncio.create_task(converse())
            await (await gates.get()).cancel_meanwhile(task)
            async with writer.turn():
                pass

    asyncio.run(main())
    endings = [event.data["reason"]["kind"] for event in store.events("s") if event.type == "turn/end"]
    assert endings == ["aborted", "completed"]


def test_threads_share_one_store(any_store):
    def work(number):
        session_id = f"s{number}"
        with any_store.create(session_id) as writer:
            for value in range(3):
                writer.extend([note(value)])
                shared.extend([note([number, value])])
        any_store.append(session_id, [note(3)], at=3)
        any_store.fork(session_id, child_id=f"fork{number}")
        assert {"shared", session_id} <= {info.id for info in any_store.list()}
        assert [number, 2] in notes(any_store, "shared")
        return notes(any_store, f"fork{number}")

    with any_store.create("shared") as shared, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [[0, 1, 2, 3]] * 6
    assert sorted(notes(any_store, "shared")) == [[number, value] for number in range(6) for value in range(3)]


def test_a_call_that_anyio_cancels_is_waited_for_without_spinning(monkeypatch):
    anyio = pytest.importorskip("anyio", reason="anyio is not installed")
    may_end, waits, shield = threading.Event(), [], queue._shield
    monkeypatch.setattr(queue, "_shield", lambda: waits.append(1) or shield())

    async def main():
        asyncio.get_running_loop().call_later(0.05, may_end.set)
        with pytest.raises(TimeoutError), anyio.fail_after(0):
            await SerialQueue().run(may_end.wait)

    asyncio.run(main())
    assert may_end.is_set() and len(waits) == 1


def test_a_read_gets_a_thread_while_more_writers_wait_than_there_are(tmp_path):
    async def main():
        async with aio.open(tmp_path / "store.db") as store:
            writers = [await store.create(f"s{number}") for number in range(40)]
            with closing(sqlite3.connect(tmp_path / "store.db")) as other:
                other.execute("BEGIN IMMEDIATE")
                writes = [asyncio.create_task(writer.extend([note(0)])) for writer in writers]
                await asyncio.sleep(0)
                assert await store.messages("s0") == []
                assert [event async for event in store.events("s39")] == []
                assert not any(write.done() for write in writes)
            assert all(await asyncio.gather(*writes))

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_threads_of_its_own(store):
    async def write(session_id):
        async with aio.AsyncStore(store).create(session_id) as writer:
            return len(await writer.extend([note(0)]))

    asyncio.run(write("parent"))
    assert in_child(lambda: asyncio.run(write("child"))) == 1
