"""`TurnlogSaver` beside LangGraph's own `SqliteSaver` and `PostgresSaver`."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from benchmarks import langgraph_probes as probes
from benchmarks import servers
from benchmarks.results import Outcome, Series, target
from benchmarks.runner import CHECKOUT, Bench, Measurement, probe, require_agreement
from benchmarks.stores import url

OURS = "TurnlogSaver"
PEERS = {"SQLite": "SqliteSaver", "PostgreSQL": "PostgresSaver"}


class Place(NamedTuple):
    """A saver, and its database."""

    saver: str
    location: str


def size(bench: Bench) -> Outcome:
    turns = bench.scaled(200)
    series = {}
    with _databases(bench, fsync=False) as new:

        def measure(backend: str, saver: str, state: str) -> float:
            place = new(backend, saver)
            sample = probe(probes.fill, *place, turns, state)
            stored = _bytes_in(place.location)
            series[f"{backend}, `{saver}`, {state}"] = Series([sample], stored_bytes=stored)
            return stored

        peer = {state: measure("SQLite", "SqliteSaver", state) for state in ("messages", "files", "delta")}
        ours = {state: measure("SQLite", OURS, state) for state in ("messages", "files")}
        for saver in ("PostgresSaver", OURS):
            measure("PostgreSQL", saver, "messages")
    require_agreement(series)
    targets = [
        target("size of `SqliteSaver` against ours", peer["messages"] / ours["messages"], "at least", 100),
        target("the same with a growing dict", peer["files"] / ours["files"], "at least", 100),
        target("the same with `DeltaChannel` in `SqliteSaver`", peer["delta"] / ours["messages"], "at least", 3),
    ]
    return Outcome(f"The size of a LangGraph thread of {turns:,} turns", series, targets)


def speed(bench: Bench) -> Outcome:
    turns = bench.scaled(1000)
    early, load, later = "a turn at 10 turns", f"a first load at {turns:,} turns", f"a turn at {turns:,} turns"
    series: dict[str, Series] = {}
    with _databases(bench, fsync=True) as new:
        places = {(backend, saver): new(backend, saver) for backend, peer in PEERS.items() for saver in (peer, OURS)}

        def measure(what: str, function: Callable[..., object], *arguments: int) -> None:
            takes = {
                f"{backend}, `{saver}`, {what}": Measurement(partial(probe, function, *place, *arguments), 3)
                for (backend, saver), place in places.items()
            }
            require_agreement(measured := bench.alternate(takes))
            series.update(measured)

        measure(early, probes.early_turn, bench.scaled(10))
        # What our loads cost depends on the log, so it is made turn by turn. The others read only its last state.
        filled = kept_thread(bench, f"run-{turns}", lambda location: probe(probes.fill, OURS, location, turns))
        for place in places.values():
            if place.saver == OURS:
                probe(probes.replay, filled, place.location)
            else:
                probe(probes.seed, *place, turns)
        measure(load, probes.first_load)
        measure(later, probes.later_turn, bench.scaled(9))

    targets = []
    for backend, peer in PEERS.items():
        ratio = {
            what: series[f"{backend}, `{OURS}`, {what}"].seconds / series[f"{backend}, `{peer}`, {what}"].seconds
            for what in (early, load, later)
        }
        targets += [
            target(f"speed of {later} against `{peer}`", 1 / ratio[later], "at least", 3),
            target(f"time of {early} against `{peer}`", ratio[early], "at most", 1.25),
            target(f"time of {load} against `{peer}`", ratio[load], "at most", 1.5),
        ]
    return Outcome("Turns and loads of a LangGraph thread", series, targets)


def kept_thread(bench: Bench, name: str, fill: Callable[[str], object]) -> str:
    """The location of a SQLite store that `fill` has written. It is kept until the saver or the probes change."""
    sources = [*sorted(CHECKOUT.glob("storage/**/langgraph/*.py")), Path(probes.__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    folder = bench.stores.written_by_turnlog(f"thread-{name}-{digest}", lambda new: fill(url("sqlite", new)))
    return url("sqlite", folder)


@contextmanager
def _databases(bench: Bench, *, fsync: bool) -> Iterator[Callable[[str, str], Place]]:
    """Gives a call that makes a new database for a backend and a saver."""
    import psycopg

    folder, numbers = bench.disposable(), count()
    with servers.postgres(fsync=fsync) as server:

        def new(backend: str, saver: str) -> Place:
            name = f"threads_{next(numbers)}"
            if backend == "SQLite":
                return Place(saver, str(folder / f"{name}.db"))
            with psycopg.connect(server.url(), autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name}".encode())
            return Place(saver, server.url(name))

        yield new


def _bytes_in(location: str) -> int:
    """The size of a closed database with its schema and indexes, but without PostgreSQL's own tables and its WAL."""
    import psycopg

    if not location.startswith("postgresql:"):
        return sum(path.stat().st_size for path in map(Path, [location, f"{location}-wal"]) if path.exists())
    with psycopg.connect(location) as connection:
        [(total,)] = connection.execute("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")
    return int(total)
