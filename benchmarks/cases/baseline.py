"""This checkout beside an earlier commit, for the targets that are stated against turnlog 0.1.0."""

import io
import subprocess
import sys
import tarfile
from collections.abc import Callable
from functools import partial

from benchmarks import probes, servers
from benchmarks.cases.reading import DETAIL_RUNS
from benchmarks.cases.writing import TEXT
from benchmarks.results import MeasurementError, Outcome, Sample, Series, target
from benchmarks.runner import CHECKOUT, Bench, Measurement, probe
from benchmarks.stores import url

Probe = Callable[..., Sample]


def _earlier(bench: Bench, commit: str) -> Probe:
    """Like `probe`, in a process that imports turnlog as it was at that commit."""
    command = ["git", "archive", "--end-of-options", commit, "storage", "backends", "format"]
    archive = subprocess.run(command, cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        raise MeasurementError(archive.stderr.decode(errors="replace").strip())
    source = bench.scratch / "baseline"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(source, filter="data")
    package = (source / "storage").rename(source / "turnlog")
    for name in ("backends", "format"):
        (source / name).rename(package / name)
    subprocess.run([sys.executable, "-m", "compileall", "-q", package], check=True)
    return partial(probe, import_from=source)


def _both(bench: Bench, commit: str, takes: dict[str, Callable[[Probe], Sample]], runs: int) -> dict[str, Series]:
    sides = {f"at {commit}": _earlier(bench, commit), "now": probe}
    return bench.alternate(
        {
            f"{name}, {side}": Measurement(partial(take, run), runs)
            for name, take in takes.items()
            for side, run in sides.items()
        }
    )


def _ratio(series: dict[str, Series], name: str, commit: str) -> float:
    return series[f"{name}, now"].seconds / series[f"{name}, at {commit}"].seconds


def append(bench: Bench, commit: str) -> Outcome:
    count = bench.scaled(2000)

    def locally(backend: str, run: Probe) -> Sample:
        return run(probes.append, url(backend, bench.disposable()), count, TEXT)

    with servers.postgres(fsync=True) as server:

        def on_postgres(run: Probe) -> Sample:
            import psycopg

            with psycopg.connect(server.url(), autocommit=True) as connection:
                connection.execute("DROP DATABASE IF EXISTS appended")
                connection.execute("CREATE DATABASE appended")
            return run(probes.append, server.url("appended"), count, TEXT)

        takes = {"zstd": partial(locally, "zstd"), "sqlite": partial(locally, "sqlite"), "PostgreSQL": on_postgres}
        series = _both(bench, commit, takes, 9)
    targets = [target(f"time against {commit}, {name}", _ratio(series, name, commit), "at most", 1.1) for name in takes]
    return Outcome(f"Append one event durably, against {commit}", series, targets)


def jobs(bench: Bench, commit: str) -> Outcome:
    root = bench.stores.generated("many")
    takes: dict[str, Callable[[Probe], Sample]] = {
        "`verify`": lambda run: Sample(run(probes.command, "verify", root).seconds),
        "`upgrade`": lambda run: Sample(run(probes.command, "upgrade", bench.disposable(root)).seconds),
    }
    series = _both(bench, commit, takes, DETAIL_RUNS)
    targets = [
        target(f"speed of {name} against {commit}", 1 / _ratio(series, name, commit), "at least", 2) for name in takes
    ]
    return Outcome(f"Jobs on `many`, against {commit}", series, targets)


def ls(bench: Bench, commit: str) -> Outcome:
    root = bench.stores.generated("many")

    def take(run: Probe) -> Sample:
        return run(probes.whole_command, "ls", root, *(["-n", "20"] if run is probe else []))

    series = _both(bench, commit, {"`ls`": take}, 9)
    slower = target(f"time of `ls -n 20` against `ls` at {commit}", _ratio(series, "`ls`", commit), "at most", 2)
    return Outcome(f"`turnlog ls` of `many`, against {commit}", series, [slower])
