"""What a fork costs: near the start of a long session against a short one, and at the end against reading it."""

import random
from functools import partial
from pathlib import Path

import turnlog
from benchmarks import probes
from benchmarks.probes import Clock, Facts
from benchmarks.results import Outcome, Sample, target
from benchmarks.runner import Bench, Measurement, probe
from benchmarks.stores import url

EARLY_SEQ = 4
BACKENDS = {"zstd": "zstd folder", "sqlite": "SQLite"}


def fork(bench: Bench) -> Outcome:
    few = 100
    many = few + bench.scaled(1500 - few)

    def take(backend: str, session_id: str, at: int | None) -> Sample:
        return probe(time_fork, url(backend, bench.disposable(parents(backend))), session_id, at)

    def parents(backend: str) -> Path:
        fill = partial(_fill, backend, {"short": few, "long": many})
        return bench.stores.written_by_turnlog(f"parents-{many}-{backend}", fill)

    series, targets = {}, []
    for backend, name in BACKENDS.items():
        measurements = {
            f"{name}: at seq {EARLY_SEQ} of {few} turns": partial(take, backend, "short", EARLY_SEQ),
            f"{name}: at seq {EARLY_SEQ} of {many:,} turns": partial(take, backend, "long", EARLY_SEQ),
            f"{name}: at the end of {many:,} turns": partial(take, backend, "long", None),
            f"{name}: reading {many:,} turns": partial(probe, probes.restore, url(backend, parents(backend)), "long"),
        }
        measured = bench.alternate({label: Measurement(each, 3) for label, each in measurements.items()})
        short, long, whole, reading = (each.seconds for each in measured.values())
        series |= measured
        targets += [
            target(f"an early fork, {many:,} turns against {few}, {name}", long / short, "at most", 2),
            target(f"a fork at the end against reading the parent, {name}", whole / reading, "at most", 4),
        ]
    return Outcome("Fork a session whose turns have 20 KB each", series, targets)


def time_fork(clock: Clock, location: str, session_id: str, at: int | None) -> Facts:
    probes.finish_start_up(location)
    with turnlog.open(location) as store:
        store.fork("short", 0)  # A process's first write imports what it needs.
        with clock:
            child = store.fork(session_id, at)
    return {"inherited": child.seed_length}


def _fill(backend: str, turns_by_id: dict[str, int], folder: Path) -> None:
    chance = random.Random(0)
    words = [chance.randbytes(4).hex() for _ in range(3000)]
    with turnlog.open(url(backend, folder)) as store:
        for session_id, turns in turns_by_id.items():
            with store.create(session_id) as writer:
                for _ in range(turns):
                    with writer.turn() as turn:
                        turn.user(" ".join(chance.choices(words, k=2200)))
                        turn.assistant(" ".join(chance.choices(words, k=50)))


if __name__ == "__main__":
    probes.main(globals())
