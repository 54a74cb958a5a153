"""Durable appends of one event. A sample is the mean over many in one process."""

from functools import partial
from pathlib import Path

from benchmarks import probes
from benchmarks.cases.reading import DETAIL_RUNS, HARNESS, TURNLOG
from benchmarks.results import Outcome, Sample, target
from benchmarks.runner import Bench, Measurement, in_harness, probe
from benchmarks.stores import BACKENDS, url

TEXT = "x" * 400
FLAT = 1.5  # The most that an append to a large log may cost against one to a small log.


def append(bench: Bench) -> Outcome:
    count = bench.scaled(2000)

    def by_harness() -> Sample:
        return in_harness("time-append", bench.disposable(), probes.SESSION, count=count, text=TEXT)

    def to_new_log(backend: str) -> Sample:
        return probe(probes.append, url(backend, bench.disposable()), count, TEXT)

    def to_large_log(backend: str) -> Sample:
        large = bench.stores.on_backend(bench.stores.as_v4("seed"), "big", backend)
        return probe(probes.append, url(backend, bench.disposable(large)), count, TEXT, "big")

    def by_sqlite_session() -> Sample:
        return probe(probes.add_items_to_sqlite_session, bench.disposable() / "agents.db", count, TEXT)

    labels = {backend: TURNLOG if backend == "zstd" else f"turnlog, {backend}" for backend in BACKENDS}
    peer = "openai-agents `SQLiteSession`"
    measurements = {HARNESS: Measurement(by_harness)}
    for backend, label in labels.items():
        measurements[label] = Measurement(partial(to_new_log, backend))
        measurements[f"{label}, at the end of `seed` (v4)"] = Measurement(partial(to_large_log, backend), DETAIL_RUNS)
    measurements[peer] = Measurement(by_sqlite_session)
    floor = "floor: `write` and `fdatasync`"
    measurements[floor] = Measurement(lambda: probe(probes.append_bare, bench.disposable() / "log", count, TEXT))
    series = bench.alternate(measurements)

    seconds = {label: measured.seconds for label, measured in series.items()}
    targets = [target("time against a bare write and sync", seconds[TURNLOG] / seconds[floor], "at most", 1.5)]
    for backend, label in labels.items():
        growth = seconds[f"{label}, at the end of `seed` (v4)"] / seconds[label]
        targets.append(target(f"time on a large log against a new one, {backend}", growth, "at most", FLAT))
    against_peer = seconds[labels["sqlite"]] / seconds[peer]
    targets.append(target("time on SQLite against `SQLiteSession`", against_peer, "at most", 1))
    return Outcome("Append one event durably", series, targets)


def append_through_adapter(bench: Bench) -> Outcome:
    few, many = bench.scaled(100), bench.scaled(10_000)

    def add(backend: str, stored: int) -> Sample:
        def fill(folder: Path) -> None:
            # One call an item, as a conversation leaves them. The probe adds one more before it starts the clock.
            probe(probes.add_items, url(backend, folder), stored - 1, TEXT)

        filled = bench.stores.written_by_turnlog(f"items-{stored}-{backend}", fill)
        return probe(probes.add_items, url(backend, bench.disposable(filled)), few, TEXT)

    labels = {(b, stored): f"{b}, {stored:,} items stored" for b in ("zstd", "sqlite") for stored in (few, many)}
    series = bench.alternate({label: Measurement(partial(add, *key)) for key, label in labels.items()})
    targets = []
    for backend in ("zstd", "sqlite"):
        growth = series[labels[backend, many]].seconds / series[labels[backend, few]].seconds
        targets.append(target(f"time at {many:,} items against {few:,}, {backend}", growth, "at most", FLAT))
    return Outcome("Add one item through `TurnlogSession`", series, targets)
