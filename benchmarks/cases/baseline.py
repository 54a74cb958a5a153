"""This checkout beside an earlier commit: writing must not get slower."""

import io
import subprocess
import sys
import tarfile
from collections.abc import Callable
from functools import partial

from benchmarks import probes, servers, service_probes
from benchmarks.cases.batches import new_database
from benchmarks.cases.serving import FEW_TURNS
from benchmarks.cases.writing import TEXT
from benchmarks.results import MeasurementError, Outcome, Sample, target
from benchmarks.runner import CHECKOUT, Bench, Measurement, probe
from benchmarks.stores import url

Probe = Callable[..., Sample]


def append(bench: Bench, commit: str) -> Outcome:
    return _compare(bench, commit, "Append one event durably", probes.append, bench.scaled(2000), TEXT)


def request(bench: Bench, commit: str) -> Outcome:
    return _compare(bench, commit, "One request of a chat service", service_probes.request_in_open_store, FEW_TURNS)


def _compare(bench: Bench, commit: str, title: str, function: Callable[..., object], *arguments: object) -> Outcome:
    """Run a probe on a new store of each kind. The earlier commit is not compiled, so neither side is."""
    sides = {f"at {commit}": _earlier(bench, commit), "now": probe}
    with servers.postgres(fsync=True) as server:

        def take(run: Probe, backend: str) -> Sample:
            location = new_database(server) if backend == "PostgreSQL" else url(backend, bench.disposable())
            return run(function, location, *arguments, pure_python=True)

        backends = ("zstd", "sqlite", "PostgreSQL")
        series = bench.alternate(
            {
                f"{backend}, {side}": Measurement(partial(take, run, backend), 9)
                for backend in backends
                for side, run in sides.items()
            }
        )
    ratios = {each: series[f"{each}, now"].seconds / series[f"{each}, at {commit}"].seconds for each in backends}
    targets = [target(f"time against {commit}, {backend}", ratio, "at most", 1.1) for backend, ratio in ratios.items()]
    return Outcome(f"{title}, against {commit}", series, targets)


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
