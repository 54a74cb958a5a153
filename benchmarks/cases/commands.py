"""The `turnlog` command: how its time and memory grow, what `--jobs` gains, and how fast it starts."""

import sys
import sysconfig
from functools import partial
from pathlib import Path

import turnlog
from benchmarks import probes
from benchmarks.cases.reading import DETAIL_RUNS
from benchmarks.results import MeasurementError, Outcome, Sample, target
from benchmarks.runner import CHECKOUT, Bench, Measurement, probe, whole_process
from benchmarks.stores import size_on_disk, url

LINEAR = 12  # The most that ten times the input may cost.


def on_large_log(bench: Bench, verb: str) -> Outcome:
    roots = {"`seed`": bench.stores.generated("seed"), "10 × `seed`": bench.stores.generated("seed", 10)}
    series = bench.alternate(_small_and_large(bench, verb, roots))
    small, large = series.values()
    targets = [
        target("peak memory on `seed`", small.peak_mib, "at most", 150, unit=" MiB"),
        target("time at ten times the size", large.seconds / small.seconds, "at most", LINEAR),
        target("peak memory at ten times the size", large.peak_mib / small.peak_mib, "at most", 2),
    ]
    return Outcome(f"`turnlog {verb}` of one large log", series, targets)


def on_many_sessions(bench: Bench, verb: str) -> Outcome:
    roots = {"a tenth of `many`": bench.stores.generated("many", 0.1), "`many`": bench.stores.generated("many")}
    series = bench.alternate(_small_and_large(bench, verb, roots))
    small, large = series.values()
    growth = target("time at ten times the sessions", large.seconds / small.seconds, "at most", LINEAR)
    return Outcome(f"`turnlog {verb}` of many sessions", series, [growth])


def usage_of_many(bench: Bench) -> Outcome:
    root = bench.stores.generated("many")
    verbs = ("verify", "usage")
    series = bench.alternate(
        {f"`{verb}`": Measurement(partial(probe, probes.command, verb, root), DETAIL_RUNS) for verb in verbs}
    )
    verify, usage = (measured.seconds for measured in series.values())
    return Outcome("`turnlog usage` of `many`", series, [target("time against `verify`", usage / verify, "at most", 1)])


def _small_and_large(bench: Bench, verb: str, roots: dict[str, Path]) -> dict[str, Measurement]:
    def take(root: Path) -> Sample:
        if verb == "copy":
            return _copy(root, url("sqlite", bench.disposable()))
        if verb == "upgrade":
            clone = bench.disposable(root)
            sample = probe(probes.command, verb, clone)
            if set(_versions(str(clone)).values()) != {4}:
                raise MeasurementError("some session was not upgraded")
            return sample
        return probe(probes.command, verb, root, *(["big"] if verb == "cat" else []))

    return {label: Measurement(partial(take, root), DETAIL_RUNS, size_on_disk(root)) for label, root in roots.items()}


def copy_many(bench: Bench) -> Outcome:
    root = bench.stores.generated("many")
    database = url("sqlite", bench.disposable())

    def first(jobs: int) -> Sample:
        bench.disposable()
        sample = _copy(root, database, "--jobs", str(jobs))
        return sample if jobs == 1 else Sample(sample.seconds)  # The peak would leave out the workers.

    series = bench.alternate(
        {
            "`--jobs 1`": Measurement(partial(first, 1), DETAIL_RUNS),
            "`--jobs 1` again, nothing changed": Measurement(
                partial(_copy, root, database, "--jobs", "1"), DETAIL_RUNS
            ),
            "`--jobs 2`": Measurement(partial(first, 2), DETAIL_RUNS),
        }
    )
    one, again, two = (measured.seconds for measured in series.values())
    targets = [
        target("speed with two jobs against one", one / two, "at least", 1.5),
        target("time of a rerun against the first", again / one, "at most", 0.1),
    ]
    return Outcome("`turnlog copy` of `many` into SQLite", series, targets)


def _copy(root: Path, database: str, *options: str) -> Sample:
    sample = probe(probes.command, "copy", root, database, *options)
    if _versions(database) != _versions(str(root)):
        raise MeasurementError("some session was not copied")
    return sample


def _versions(location: str) -> dict[str, int | None]:
    with turnlog.open(location) as store:
        return {info.id: info.stored_version for info in store.list()}


def start(bench: Bench) -> Outcome:
    commands: dict[str, list[str | Path]] = {
        "`python -c pass`": [sys.executable, "-c", "pass"],
        "`import turnlog`": [sys.executable, "-c", "import turnlog"],
        "`turnlog ls`": [Path(sysconfig.get_path("scripts"), "turnlog"), "ls", CHECKOUT / "examples" / "sessions"],
    }
    series = bench.alternate({label: Measurement(partial(whole_process, *c), 21) for label, c in commands.items()})
    bare, imported, listed = (measured.seconds for measured in series.values())
    targets = [
        target("`import turnlog` against the bare interpreter", imported / bare, "at most", 10),
        target("`turnlog ls` against the bare interpreter", listed / bare, "at most", 20),
    ]
    return Outcome("Start-up", series, targets)
