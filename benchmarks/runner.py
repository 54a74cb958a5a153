"""Takes samples: each in a fresh process, and the measurements of a case in turn, so that drift hits all alike."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from benchmarks import harness
from benchmarks.results import MeasurementError, Sample, Series
from benchmarks.stores import Stores

CHECKOUT = Path(__file__).resolve().parent.parent


class Measurement(NamedTuple):
    take: Callable[[], Sample]
    runs: int = 5
    stored_bytes: int | None = None


class Bench:
    """What a case works with."""

    def __init__(self, stores: Stores, scratch: Path, runs: int | None) -> None:
        self.stores, self.scratch, self._runs = stores, scratch, runs

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.stores.scale))

    def disposable(self, like: Path | None = None) -> Path:
        """A folder to write in, empty or a clone of `like`. It lasts until the next call."""
        folder = self.scratch / "disposable"
        if folder.exists():
            shutil.rmtree(folder)
        if like:
            shutil.copytree(like, folder)
        else:
            folder.mkdir()
        os.sync()  # Or the measured syncs would pay for the writes above.
        return folder

    def alternate(self, measurements: dict[str, Measurement]) -> dict[str, Series]:
        samples: dict[str, list[Sample]] = {label: [] for label in measurements}
        errors: dict[str, str] = {}
        runs = {label: self._runs or measurement.runs for label, measurement in measurements.items()}
        for number in range(max(runs.values())):
            for label, measurement in measurements.items():
                if number < runs[label] and label not in errors:
                    try:
                        samples[label].append(measurement.take())
                    except (MeasurementError, harness.HarnessError) as error:
                        samples[label], errors[label] = [], str(error)
        return {label: Series(samples[label], errors.get(label), m.stored_bytes) for label, m in measurements.items()}


def probe(
    function: Callable[..., object], *arguments: Any, import_from: Path | None = None, pure_python: bool = False
) -> Sample:
    """Run a probe in a fresh process. `import_from` is a folder with another build of turnlog.

    With `pure_python`, turnlog does without its compiled module.
    """
    variables = {"PYTHONPATH": str(import_from)} if import_from else {}
    if pure_python:
        variables["TURNLOG_PURE_PYTHON"] = "1"
    with tempfile.NamedTemporaryFile() as result:
        encoded = json.dumps(arguments, default=os.fspath)
        _run(sys.executable, "-m", function.__module__, result.name, function.__name__, encoded, **variables)
        return msgspec.json.decode(result.read(), type=Sample)


def in_harness(verb: str, root: Path, *ids: str, **options: Any) -> Sample:
    [answer] = harness.ask(verb, root, *ids, **options)
    if not answer["ok"]:
        raise MeasurementError(answer["error"]["message"])
    return msgspec.convert(answer, Sample)


def whole_process(*command: str | Path) -> Sample:
    """The time from start to exit, for the case that is about start-up."""
    start = time.perf_counter()
    _run(*command)
    return Sample(time.perf_counter() - start)


def require_agreement(series: dict[str, Series]) -> None:
    """A ratio means something only if both sides did the same work."""
    first: dict[str, tuple[str, int]] = {}
    for label, measured in series.items():
        for name, count in (fact for sample in measured.samples for fact in sample.facts.items()):
            other, expected = first.setdefault(name, (label, count))
            if count != expected:
                raise MeasurementError(f"{other} found {expected} {name}, but {label} found {count}")


def _run(*command: str | Path, **variables: str) -> None:
    env = os.environ | {"OPENAI_AGENTS_DISABLE_TRACING": "1"} | variables
    done = subprocess.run(command, cwd=CHECKOUT, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MeasurementError(f"exit status {done.returncode}: {last_line}")
