"""A chat service: what one request costs as its session grows, and one page of sessions as the store grows."""

from functools import partial
from pathlib import Path

import turnlog
from benchmarks import servers, service_probes
from benchmarks.cases.reading import HARNESS
from benchmarks.results import Outcome, Sample, target
from benchmarks.runner import Bench, Measurement, in_harness, probe, require_agreement
from benchmarks.stores import url

FEW_TURNS = 10
FLAT = 2  # The most that the large case may cost against the small one.


def long_session(bench: Bench, backend: str, turns: int) -> Path:
    def fill(folder: Path) -> None:
        probe(service_probes.fill, url(backend, folder), turns)

    return bench.stores.written_by_turnlog(f"turns-{turns}-{backend}", fill)


def request(bench: Bench) -> Outcome:
    turns = FEW_TURNS + bench.scaled(5000 - FEW_TURNS)

    def locally(backend: str, length: int | None) -> Sample:
        folder = bench.disposable(long_session(bench, backend, turns))
        return probe(service_probes.request_in_new_store, url(backend, folder), length)

    with servers.postgres(fsync=True) as server:
        probe(service_probes.fill, server.url(), turns)
        probe(service_probes.request_in_sqlalchemy_session, server.url(), turns)
        takes = {
            "zstd folder": partial(locally, "zstd"),
            "SQLite": partial(locally, "sqlite"),
            "PostgreSQL": partial(probe, service_probes.request_in_new_store, server.url()),
        }
        measurements = {}
        for name, take in takes.items():
            measurements[f"{name}, {FEW_TURNS} turns"] = Measurement(partial(take, FEW_TURNS))
            measurements[f"{name}, {turns:,} turns"] = Measurement(partial(take, None))
        ours, peer = f"PostgreSQL, {turns:,} turns, open store", f"`SQLAlchemySession`, {turns:,} turns"
        measurements[ours] = Measurement(partial(probe, service_probes.request_in_open_store, server.url()))
        measurements[peer] = Measurement(partial(probe, service_probes.request_in_sqlalchemy_session, server.url(), 0))
        series = bench.alternate(measurements)
    require_agreement(series)

    targets = []
    for name in takes:
        growth = series[f"{name}, {turns:,} turns"].seconds / series[f"{name}, {FEW_TURNS} turns"].seconds
        targets.append(target(f"time at {turns:,} turns against {FEW_TURNS}, {name}", growth, "at most", FLAT))
    against_peer = series[ours].seconds / series[peer].seconds
    targets.append(target("time through an open store against `SQLAlchemySession`", against_peer, "at most", 1.5))
    return Outcome("One request of a chat service", series, targets)


def request_on_s3(bench: Bench) -> Outcome:
    turns = FEW_TURNS + bench.scaled(5000 - FEW_TURNS)
    sources = {FEW_TURNS: bench.scratch / "short", turns: long_session(bench, "zstd", turns)}
    with servers.s3() as endpoint:
        count = partial(probe, service_probes.count_s3_requests, endpoint)
        series = bench.alternate(
            {f"{length:,} turns": Measurement(partial(count, root, length), 1) for length, root in sources.items()}
        )
    few, many = (measured.fact("requests") for measured in series.values())
    growth = target(f"S3 requests at {turns:,} turns (at {FEW_TURNS}: the limit)", many, "at most", few, unit="")
    return Outcome("One request on S3 (moto)", series, [growth])


def resume_seed(bench: Bench) -> Outcome:
    root = bench.stores.as_v4("seed")

    def with_checkpoint() -> Sample:
        clone = bench.disposable(root)
        with turnlog.open(clone) as store:
            store.upgrade("big")
        return probe(service_probes.resume_with_all_messages, clone, "big")

    ours = "turnlog, from a checkpoint"
    restore = partial(in_harness, "time-restore", root, "big")
    series = bench.alternate({HARNESS: Measurement(restore), ours: Measurement(with_checkpoint)})
    require_agreement(series)
    speed = target("speed against the harness's restore", series[HARNESS].seconds / series[ours].seconds, "at least", 5)
    return Outcome("Resume `seed` (v4) and get all its messages", series, [speed])


def find(bench: Bench) -> Outcome:
    few, many = 40 + bench.scaled(160), 40 + bench.scaled(19_960)
    queries = {"one user's": {"user": "7"}, "a label on all": {"app": "chat"}}

    def on_sqlite(count: int) -> str:
        def fill(folder: Path) -> None:
            probe(service_probes.fill_labelled, url("sqlite", folder), count)

        return url("sqlite", bench.stores.written_by_turnlog(f"labelled-{count}-sqlite", fill))

    def on_postgres(server: servers.PostgresServer, count: int) -> str:
        import psycopg

        with psycopg.connect(server.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE sessions_{count}".encode())
        probe(service_probes.fill_labelled, server.url(f"sessions_{count}"), count)
        return server.url(f"sessions_{count}")

    with servers.postgres(fsync=False) as server:
        stores = {
            (name, count): make(count)
            for name, make in (("SQLite", on_sqlite), ("PostgreSQL", partial(on_postgres, server)))
            for count in (few, many)
        }
        series = bench.alternate(
            {
                f"{name}, {what}, among {count:,}": Measurement(partial(probe, service_probes.find_page, store, labels))
                for (name, count), store in stores.items()
                for what, labels in queries.items()
            }
        )
    require_agreement(series)
    targets = []
    for case in (f"{name}, {what}" for name in ("SQLite", "PostgreSQL") for what in queries):
        growth = series[f"{case}, among {many:,}"].seconds / series[f"{case}, among {few:,}"].seconds
        targets.append(target(f"time among {many:,} against {few:,}, {case}", growth, "at most", FLAT))
    return Outcome("A page of 20 sessions from `find`", series, targets)
