"""Jobs on many small sessions over a network, and on a few sessions in a large store."""

from functools import partial
from itertools import count
from pathlib import Path

from benchmarks import batch_probes, probes, servers
from benchmarks.results import Outcome, Sample, target
from benchmarks.runner import Bench, Measurement, probe, require_agreement
from benchmarks.stores import url

DELAY_MS = 1
_numbers = count()


def new_database(server: servers.PostgresServer) -> str:
    import psycopg

    name = f"store_{next(_numbers)}"
    with psycopg.connect(server.url(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}".encode())
    return server.url(name)


def over_network(bench: Bench) -> Outcome:
    number = 100 + bench.scaled(900)
    probe(batch_probes.fill_chats, source := bench.scratch / "chats", number, 25)
    with servers.postgres(fsync=True) as server:
        full = new_database(server)
        probe(batch_probes.job_over_network, "copy in", full, source, 0)

        def take(name: str) -> Sample:
            store, folder = (new_database(server), source) if name == "copy in" else (full, bench.disposable() / "out")
            return probe(batch_probes.job_over_network, name, store, folder, DELAY_MS)

        limits = {"copy in": 3, "copy out": 0.2, "verify": 0.2, "grep": 0.2}
        floor = {"one query for all blocks": Measurement(partial(probe, batch_probes.stream_blocks, full, DELAY_MS), 3)}
        series = bench.alternate(floor | {name: Measurement(partial(take, name), 3) for name in limits})
    trips = {name: series[name].fact(f"round trips of {name}") / number for name in limits}
    targets = [target(f"round trips a session, {name}", trips[name], "at most", limits[name], "") for name in limits]
    return Outcome(f"Jobs on {number:,} small sessions in PostgreSQL, at {DELAY_MS} ms", series, targets)


def named(bench: Bench) -> Outcome:
    few, many = 50 + bench.scaled(950), 50 + bench.scaled(99_950)

    def on_sqlite(number: int) -> str:
        def fill(folder: Path) -> None:
            probe(batch_probes.fill_database, url("sqlite", folder), number)

        return url("sqlite", bench.stores.written_by_turnlog(f"rows-{number}-sqlite", fill))

    def on_postgres(server: servers.PostgresServer, number: int) -> str:
        probe(batch_probes.fill_database, database := new_database(server), number)
        return database

    takes = {
        "`verify` of one id": lambda store: probe(batch_probes.named_job, "verify", store, False),
        "`copy` of one id": lambda store: probe(batch_probes.named_job, "copy out", store, False),
        "`rm --dry-run` of one label": lambda store: probe(batch_probes.named_job, "rm --dry-run", store, True),
        "the command `ls -n 20`": lambda store: probe(probes.whole_command, "ls", "-n", "20", store),
    }
    with servers.postgres(fsync=False) as server:
        makers = {"SQLite": on_sqlite, "PostgreSQL": partial(on_postgres, server)}
        stores = {(name, number): make(number) for name, make in makers.items() for number in (few, many)}
        series = bench.alternate(
            {
                f"{name}, {what}, among {number:,}": Measurement(partial(take, stores[name, number]), 3)
                for name in makers
                for what, take in takes.items()
                for number in (few, many)
            }
        )
    targets = []
    for case in (f"{name}, {what}" for name in makers for what in takes):
        growth = series[f"{case}, among {many:,}"].seconds / series[f"{case}, among {few:,}"].seconds
        targets.append(target(f"time among {many:,} against {few:,}, {case}", growth, "at most", 2))
    return Outcome("A job on a few sessions of a large database", series, targets)


def large_folder(bench: Bench) -> Outcome:
    number = 40 + bench.scaled(19_960)
    probe(batch_probes.fill_folder, folder := bench.disposable() / "sessions", number)
    takes = {
        "`stat` every log": partial(probe, batch_probes.touch_each, folder, "session.v4.jsonl.zstd"),
        "a second delete with an attachment": partial(probe, batch_probes.delete_with_attachment, folder),
        "read every file of labels": partial(probe, batch_probes.touch_each, folder, "turnlog.labels"),
        "`find` by label": partial(probe, batch_probes.find_by_label, folder),
    }
    series = bench.alternate({label: Measurement(take, 3) for label, take in takes.items()})
    require_agreement(series)
    stat, delete, read, find = (measured.seconds for measured in series.values())
    targets = [
        target("a second delete with an attachment against a `stat` of every log", delete / stat, "at most", 3),
        target("`find` by label against reading the labels", find / read, "at most", 3),
    ]
    return Outcome(f"One user's work in a folder of {number:,} sessions", series, targets)
