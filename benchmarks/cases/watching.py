"""Many idle watchers: what they cost, how soon they get an event, and what notifying them costs writers."""

import math
from functools import partial

from benchmarks import servers, watch_probes
from benchmarks.results import Outcome, Sample, target
from benchmarks.runner import Bench, Measurement, probe
from benchmarks.stores import url

WRITERS = 16
PEER = "PostgreSQL, a cursor for each, read four times a second"


def watchers(bench: Bench) -> Outcome:
    count, idle_seconds = bench.scaled(500), min(3, 0.2 + 3 * bench.stores.scale)
    with servers.postgres(fsync=True) as server, servers.pgbouncer(server) as pooler_port:
        # Each store with its limits: the percentage of a core, and the delay in milliseconds.
        stores = {
            "PostgreSQL": (server.url(), 5, 25),
            "SQLite": (url("sqlite", bench.disposable()), 5, 25),
            "PgBouncer": (server.url().replace(f":{server.port}/", f":{pooler_port}/"), 10, 150),
            "zstd folder": (url("zstd", bench.scratch / "watched"), 10, 150),
        }
        for name in stores.keys() - {"PgBouncer"}:
            probe(watch_probes.fill, stores[name][0], count)
        cases = {f"{name}, {how}": (how, *store) for name, store in stores.items() for how in ("asyncio", "threads")}
        series = bench.alternate(
            {
                label: Measurement(partial(probe, watch_probes.watch, store, count, how, idle_seconds), 1)
                for label, (how, store, *_) in {PEER: ("polling", server.url()), **cases}.items()
            }
        )
    shares = {label: measured.fact("millionths of a core") / 1e4 for label, measured in series.items()}
    targets = []
    for label, (_, _, share, delay) in cases.items():
        targets.append(target(f"share of a core while idle, {label}", shares[label], "at most", share, "%"))
        targets.append(target(f"median delay, {label}", series[label].seconds * 1000, "at most", delay, " ms"))
    peer = "" if math.isnan(shares[PEER]) else f". Polling takes {shares[PEER]:.0f}% of a core"
    return Outcome(f"The delay of {count} watchers{peer}", series, targets)


def notifying(bench: Bench) -> Outcome:
    import psycopg

    appends = 10 + bench.scaled(490)

    def take(trigger: str, is_watched: bool) -> Sample:
        with psycopg.connect(server.url(), autocommit=True) as connection:
            connection.execute(f"ALTER TABLE turnlog_logs {trigger} TRIGGER turnlog_notify".encode())
        return probe(watch_probes.append_together, server.url(), WRITERS, appends, is_watched)

    takes = {
        "without the trigger": ("DISABLE", False),
        "nobody watches": ("ENABLE", False),
        "all are watched": ("ENABLE", True),
    }
    with servers.postgres(fsync=True) as server:
        probe(watch_probes.fill, server.url(), WRITERS)
        series = bench.alternate({label: Measurement(partial(take, *how)) for label, how in takes.items()})
    without, unwatched, _ = (measured.seconds for measured in series.values())
    cost = target("time while nobody watches, against no trigger", unwatched / without, "at most", 1.1)
    return Outcome(f"What `NOTIFY` costs {WRITERS} writers in PostgreSQL, for each commit", series, [cost])
