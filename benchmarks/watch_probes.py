"""What is timed of watchers. As in `probes`, each runs alone in a fresh process."""

import asyncio
import multiprocessing
import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import turnlog
import turnlog.aio
from benchmarks import probes
from benchmarks.probes import Clock, Facts

EVENTS = 40
NOTE = "plugin:benchmark/note"
PING = "plugin:benchmark/ping"


def fill(clock: Clock, url: str, count: int) -> Facts:
    with turnlog.open(url) as store:
        for number in range(count):
            with store.create(f"s{number}") as writer:
                writer.append(NOTE, "x" * 200, ignorable=True)
    return {}


def _ping(url: str, count: int) -> None:
    """Append the time to some sessions, from another process."""
    with turnlog.open(url) as store:
        for writer in [store.resume(f"s{number}") for number in random.sample(range(count), min(EVENTS, count))]:
            time.sleep(random.uniform(0.05, 0.15))
            writer.append(PING, time.time(), ignorable=True)


def _start_watchers(url: str, count: int, how: str, got: Callable[[turnlog.Event], None]) -> None:
    """They run until the process ends. `how` is `asyncio`, `threads`, or `polling` for a cursor each."""
    store, ids = turnlog.open(url), [f"s{number}" for number in range(count)]

    def follow(session_id: str) -> None:
        for event in store.watch(session_id):
            got(event)

    def poll(session_id: str) -> None:
        time.sleep(random.uniform(0, 0.25))
        cursor = store.cursor(session_id, 0)
        while True:
            for event in cursor.read():
                got(event)
            time.sleep(0.25)

    async def follow_all() -> None:
        async def one(session_id: str) -> None:
            async for event in awaitable.watch(session_id):
                got(event)

        awaitable = turnlog.aio.AsyncStore(store)
        await asyncio.gather(*map(one, ids))

    if how == "asyncio":
        threading.Thread(target=asyncio.run, args=(follow_all(),), daemon=True).start()
        return
    for session_id in ids:
        threading.Thread(target=poll if how == "polling" else follow, args=(session_id,), daemon=True).start()


def _await_length(items: list[Any], length: int) -> None:
    deadline = time.monotonic() + 60
    while len(items) < length:
        assert time.monotonic() < deadline, "a watcher missed its event"
        time.sleep(0.1)


def watch(clock: Clock, url: str, count: int, how: str, idle_seconds: float) -> Facts:
    """The time is the median from the start of an append until its watcher has the event."""
    notes: list[turnlog.Event] = []
    delays: list[float] = []

    def got(event: turnlog.Event) -> None:
        if event.type == NOTE:
            notes.append(event)
        elif event.type == PING and event.data > began:
            delays.append(time.time() - event.data)

    began = time.time()
    _start_watchers(url, count, how, got)
    _await_length(notes, count)
    time.sleep(idle_seconds / 2)
    start, cpu = time.perf_counter(), time.process_time()
    time.sleep(idle_seconds)
    share = (time.process_time() - cpu) / (time.perf_counter() - start)
    writer = multiprocessing.get_context("spawn").Process(target=_ping, args=(url, count))
    writer.start()
    writer.join()
    _await_length(delays, min(EVENTS, count))
    clock.seconds = statistics.median(delays)
    return {"millionths of a core": round(share * 1e6)}


def append_together(clock: Clock, url: str, writers: int, appends: int, is_watched: bool) -> Facts:
    """The time for each append, of writers that each have a session and a connection.

    They send the statement that advances a log and nothing else, so that the server's work is what is timed.
    """
    import psycopg

    advance = "UPDATE turnlog_logs SET plain_size = plain_size + %s WHERE session_key = %s"

    def write(connection: Any, number: int) -> None:
        for step in range(2 * (appends // 2)):
            connection.execute(advance, [-1 if step % 2 else 1, f"s{number}"])

    with turnlog.open(url) as store:
        monitor, watched = store._backend.index.monitor(), frozenset(f"s{number}" for number in range(writers))
        for _ in range(5 if is_watched else 0):
            monitor.wait(watched)
        connections = [psycopg.connect(url, autocommit=True) for _ in range(writers)]
        with clock, ThreadPoolExecutor(writers) as pool:
            list(pool.map(write, connections, range(writers)))
        monitor.close()
    clock.seconds /= writers * appends
    return {}


if __name__ == "__main__":
    probes.main(globals())
