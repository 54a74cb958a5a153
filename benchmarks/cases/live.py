"""Live chats on SQL, beside the OpenAI Agents SDK's own stores: requests a second, round trips, and bytes.

A request stores a question of 200 characters, reads the last 20 messages, and stores an answer of 800.
"""

import asyncio
import itertools
import statistics
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from msgspec.structs import replace

import turnlog
from benchmarks import probes, servers
from benchmarks.probes import Clock, Facts
from benchmarks.proxy import Proxy
from benchmarks.results import MeasurementError, Outcome, Sample, Series, target
from benchmarks.runner import Bench, Measurement, probe
from turnlog import aio

NATIVE, ADAPTER, PEER = "native turns", "`TurnlogSession`", "the SDK's own"
SESSIONS, LOAD_SECONDS = 200, 2.0
CHATS, TURNS = 40, 25
WINDOW = 20

Request = Callable[[str], Awaitable[None]]


def load(bench: Bench) -> Outcome:
    sessions, seconds = bench.scaled(SESSIONS), LOAD_SECONDS * min(1, bench.stores.scale)
    with servers.postgres(fsync=True) as server, Proxy(server.url()) as proxy:

        def take(delay_ms: int | None, interface: str) -> Sample:
            if delay_ms is None:
                return probe(serve, bench.disposable() / "chats.db", interface, sessions, seconds)
            proxy.set_delay(delay_ms)
            return probe(serve, proxy.reroute(_new_database(server)), interface, sessions, seconds)

        places = {"SQLite": None, "PostgreSQL at 1 ms": 1, "PostgreSQL at 10 ms": 10}
        series = bench.alternate(
            {
                f"{place}, {interface}": Measurement(partial(take, delay, interface))
                for place, delay in places.items()
                for interface in (PEER, ADAPTER, NATIVE)
            }
        )
    limits = {("SQLite", ADAPTER): 1.0}
    limits |= {(place, each): limit for place in list(places)[1:] for each, limit in ((ADAPTER, 2), (NATIVE, 1.25))}
    targets = []
    for (place, interface), limit in limits.items():
        ratio = series[f"{place}, {PEER}"].seconds / series[f"{place}, {interface}"].seconds
        targets.append(
            target(f"requests a second against the SDK's own, {place}, {interface}", ratio, "at least", limit)
        )
    return Outcome(f"The time that each request adds, with {sessions} sessions at once", series, targets)


def round_trips(bench: Bench) -> Outcome:
    limits = {(NATIVE, False): 7, (ADAPTER, False): 5, (NATIVE, True): 8, (ADAPTER, True): 8}
    names = {
        (interface, is_new): f"{interface}, a new chat" if is_new else interface
        for is_new in (False, True)
        for interface in (PEER, ADAPTER, NATIVE)
    }
    page = "a page of `find`"
    with servers.postgres(fsync=True) as server:

        def take(count: Callable[..., Facts], *arguments: object) -> Sample:
            return probe(count, _new_database(server), *arguments)

        measurements = {name: Measurement(partial(take, count_trips, *case), 1) for case, name in names.items()}
        series = bench.alternate(measurements | {page: Measurement(partial(take, count_trips_of_find), 1)})
    targets = [target(f"round trips, {page}", series[page].fact("round trips"), "at most", 2, unit="")]
    for (interface, is_new), limit in limits.items():
        name, peers = names[interface, is_new], series[names[PEER, is_new]].fact("round trips")
        what = f"round trips, {name} ({PEER}: {peers:.0f})"
        targets.append(target(what, series[name].fact("round trips"), "at most", limit, unit=""))
    return Outcome("The median request on PostgreSQL at 1 ms", _without_facts(series), targets)


def stored_bytes(bench: Bench) -> Outcome:
    chats, series = bench.scaled(CHATS), {}
    with servers.postgres(fsync=False) as server:
        for place, interface in itertools.product(("SQLite", "PostgreSQL"), (PEER, ADAPTER, NATIVE)):
            url = str(bench.disposable() / "chats.db") if place == "SQLite" else _new_database(server)
            sample = probe(write_chats, url, interface, chats)
            series[f"{place}, {interface}"] = Series([sample], stored_bytes=sample.facts["bytes"])
    targets = []
    for place, interface in itertools.product(("SQLite", "PostgreSQL"), (ADAPTER, NATIVE)):
        ratio = series[f"{place}, {interface}"].fact("bytes") / series[f"{place}, {PEER}"].fact("bytes")
        targets.append(target(f"bytes against the SDK's own, {place}, {interface}", ratio, "at most", 1))
    return Outcome(f"{chats} chats of {TURNS} turns, written live", _without_facts(series), targets)


def _without_facts(series: dict[str, Series]) -> dict[str, Series]:
    """The report takes a fact to hold for every series of a case, and here each has its own."""
    return {
        name: replace(each, samples=[replace(sample, facts={}) for sample in each.samples])
        for name, each in series.items()
    }


def _new_database(server: servers.PostgresServer) -> str:
    name = f"chats_{uuid.uuid4().hex}"
    _run_sql(server.url(), f"CREATE DATABASE {name}")
    return server.url(name)


def _run_sql(url: str, query: str) -> Any:
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query.encode())
        return cursor.fetchall()[0][0] if cursor.description else None


def serve(clock: Clock, url: str, interface: str, sessions: int, seconds: float) -> Facts:
    """Each session sends one request after another. Those that are under way at the end are finished and counted."""

    async def client(request: Request, session_id: str, until: float) -> int:
        count = 0
        while count == 0 or time.perf_counter() < until:
            await request(session_id)
            count += 1
        return count

    async def main() -> int:
        ids = [f"s{number}" for number in range(sessions)]
        async with _service(url, interface) as request:
            await request("first")
            await asyncio.gather(*map(request, ids))
            with clock:
                until = time.perf_counter() + seconds
                return sum(await asyncio.gather(*(client(request, each, until) for each in ids)))

    requests = asyncio.run(main())
    clock.seconds /= requests
    return {}


def count_trips(clock: Clock, url: str, interface: str, is_new: bool) -> Facts:
    async def main() -> list[int]:
        trips = []
        async with _service(proxy.url, interface, {"user": "7"}) as request:
            for number in range(30):
                await request(f"warm{number}" if is_new else "chat")
            with clock:
                for number in range(40):
                    with proxy.counting() as counted:
                        await request(f"new{number}" if is_new else "chat")
                    trips.append(counted["round_trips"])
        return trips

    with Proxy(url, 1) as proxy:
        trips = asyncio.run(main())
    clock.seconds /= len(trips)
    return {"round trips": statistics.median_high(trips)}


def count_trips_of_find(clock: Clock, url: str) -> Facts:
    """The chats have 1 to 200 turns, and the store that looks has seen none of them."""
    say, where = _Text(), turnlog.Filter(labels={"user": "7"})
    with turnlog.open(url) as store:
        for length in [1, 3, 10, 25, 200] * 6:
            with store.create(labels={"user": "7"}) as writer:
                for _ in range(length):
                    with writer.turn(system="You are a helpful assistant.") as turn:
                        turn.user(say(200))
                        turn.assistant(say(800))
    with Proxy(url, 1) as proxy, turnlog.open(proxy.url) as earlier, turnlog.open(proxy.url) as store:
        for _ in range(5):  # The two stores share their connections, on which this prepares the statements.
            earlier.find(where, limit=20)
        store.exists()
        with proxy.counting() as counted, clock:
            page = store.find(where, limit=20)
    if sum(bool(each.title) for each in page) != 20:
        raise MeasurementError("the page lacks some sessions or their titles")
    return {"round trips": counted["round_trips"]}


def write_chats(clock: Clock, url: str, interface: str, chats: int) -> Facts:
    """On PostgreSQL, the bytes are those of tables, indexes and TOAST after a plain `VACUUM`."""

    async def main() -> None:
        async with _service(url, interface) as request:
            for number, _ in itertools.product(range(chats), range(TURNS)):
                await request(f"s{number}")

    with clock:
        asyncio.run(main())
    if not url.startswith("postgresql"):
        return {"bytes": sum(path.stat().st_size for path in (Path(url), Path(f"{url}-wal")) if path.exists())}
    _run_sql(url, "VACUUM")
    tables = "pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace"
    return {"bytes": int(_run_sql(url, f"SELECT sum(pg_total_relation_size(oid)) FROM {tables}"))}


class _Text:
    """Consecutive pieces of the English in Python's manual."""

    def __init__(self) -> None:
        paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
        self._all = " ".join(each for each in paragraphs if len(each) > 80 and ">>>" not in each and "---" not in each)
        self._end = 0

    def __call__(self, size: int) -> str:
        self._end = self._end + size if self._end + size <= len(self._all) else size
        return self._all[self._end - size : self._end]


@asynccontextmanager
async def _service(url: str, interface: str, labels: dict[str, str] | None = None) -> AsyncIterator[Request]:
    say = _Text()

    async def through_session(session: Any) -> None:
        """The calls that the SDK's `Runner.run` makes."""
        await session.get_items(WINDOW)
        await session.add_items([{"role": "user", "content": say(200)}])
        text = {"type": "output_text", "text": say(800), "annotations": []}
        answer = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "status": "completed"}
        await session.add_items([answer | {"content": [text]}])

    async def native(session_id: str) -> None:
        async with (
            store.create(session_id, exist_ok=True, labels=labels) as writer,
            writer.turn(system="You are a helpful assistant.") as turn,
        ):
            await turn.user(say(200))
            await store.messages(session_id, last=WINDOW)
            await turn.assistant(say(800))

    if interface == PEER:
        async with _sdk_sessions(url) as session_of:
            yield lambda session_id: through_session(session_of(session_id))
        return
    async with aio.open(url) as store:
        if interface == NATIVE:
            yield native
        else:
            from turnlog.adapters.openai_agents import TurnlogSession

            yield lambda session_id: through_session(TurnlogSession(store, session_id, labels=labels))


@asynccontextmanager
async def _sdk_sessions(url: str) -> AsyncIterator[Callable[[str], Any]]:
    """The objects are kept between requests, since making one is slow. The engine has its default pool."""
    from agents import SQLiteSession
    from agents.extensions.memory import SQLAlchemySession
    from sqlalchemy.ext.asyncio import create_async_engine

    engine = create_async_engine(url.replace(":", "+asyncpg:", 1)) if url.startswith("postgresql") else None
    sessions: dict[str, Any] = {}

    def session_of(name: str) -> Any:
        if name not in sessions and engine:
            sessions[name] = SQLAlchemySession(name, engine=engine, create_tables=not sessions)
        elif name not in sessions:
            sessions[name] = SQLiteSession(name, url)
        return sessions[name]

    yield session_of
    if engine:
        await engine.dispose()
    else:
        for session in sessions.values():
            session.close()


if __name__ == "__main__":
    probes.main(globals())
