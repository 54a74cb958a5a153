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
PING = "plugin:benchmark/ping"


def fill(clock: Clock, url: str, count: int) -> Facts:
    with turnlog.open(url) as store:
        for number in range(count):
            with store.create(f"s{number}") as writer:
                writer.append("plugin:benchmark/note", "x" * 200, ignorable=True)
    return {}


def _ping(url: str, count: int) -> None:
    """Append the time to some sessions, from another process."""
    with turnlog.open(url) as store:
        for writer in [store.resume(f"s{number}") for number in random.sample(range(count), min(EVENTS, count))]:
            time.sleep(random.uniform(0.05, 0.15))
            writer.append(PING, time.time(), ignorable=True)


def _start_watchers(url: str, count: int, how: str, got: Callable[[turnlog.Event], None]) -> None:
    """They run until the process ends. `how` is `asyncio`, `threads`, or `polling` for the floor."""
    store = turnlog.open(url)
    cursors = [store.cursor(f"s{number}") for number in range(count)]

    def follow(cursor: turnlog.Cursor) -> None:
        for event in store.watch(cursor.header.id, cursor.next_seq):
            got(event)

    def poll(cursor: turnlog.Cursor) -> None:
        time.sleep(random.uniform(0, 0.25))
        while True:
            for event in cursor.read():
                got(event)
            time.sleep(0.25)

    async def follow_all() -> None:
        async def one(cursor: turnlog.Cursor) -> None:
            async for event in awaitable.watch(cursor.header.id, cursor.next_seq):
                got(event)

        awaitable = turnlog.aio.AsyncStore(store)
        await asyncio.gather(*map(one, cursors))

    if how == "asyncio":
        threading.Thread(target=asyncio.run, args=(follow_all(),), daemon=True).start()
    for cursor in cursors if how != "asyncio" else ():
        threading.Thread(target=poll if how == "polling" else follow, args=(cursor,), daemon=True).start()


def watch(clock: Clock, url: str, count: int, how: str, idle_seconds: float) -> Facts:
    """The time is the median from the start of an append until its watcher has the event."""
    delays: list[float] = []
    _start_watchers(
        url, count, how, lambda event: delays.append(time.time() - event.data) if event.type == PING else None
    )
    time.sleep(idle_seconds)
    start, cpu = time.perf_counter(), time.process_time()
    time.sleep(idle_seconds)
    share = (time.process_time() - cpu) / (time.perf_counter() - start)
    writer = multiprocessing.get_context("spawn").Process(target=_ping, args=(url, count))
    writer.start()
    writer.join()
    deadline = time.monotonic() + 10
    while len(delays) < min(EVENTS, count):
        assert time.monotonic() < deadline, "a watcher missed its event"
        time.sleep(0.1)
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
