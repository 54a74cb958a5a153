"""The benchmark tool at a tiny scale: that it measures what it says, never how fast anything is."""

import hashlib
import json
import math
import shutil
import statistics
import subprocess
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest
import zstandard

from benchmarks import probes, servers, synthetic
from benchmarks.cases import CASES
from benchmarks.results import MeasurementError, Outcome, Run, Sample, Series, target
from benchmarks.runner import CHECKOUT, Bench, Measurement, probe, require_agreement
from benchmarks.stores import Stores
from tests.support.harness import needs_harness

EXAMPLES = CHECKOUT / "examples" / "sessions"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
needs_extra = pytest.mark.skipif(
    not (find_spec("matplotlib") and find_spec("agents") and servers.postgres_binaries()),
    reason="needs PostgreSQL and the extra: pip install '.[bench]'",
)


def run_tool(tmp_path, *arguments):
    command = [sys.executable, "-m", "benchmarks", "--cache", tmp_path / "cache", "--output", tmp_path / "out"]
    return subprocess.run([*command, "--runs", "1", *arguments], cwd=CHECKOUT, capture_output=True, text=True)


def cases_of(tmp_path):
    return json.loads((tmp_path / "out" / "results.json").read_text())["cases"]


def median_seconds(series):
    return statistics.median(sample["seconds"] for sample in series["samples"])


def snapshot(root):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in [root, *root.rglob("*")]}


@pytest.mark.slow
@needs_harness
@needs_extra
def test_one_command_measures_every_case_and_reports_it(tmp_path):
    done = run_tool(tmp_path, "--scale", "0.005")

    assert done.returncode == 0, done.stdout + done.stderr
    cases = cases_of(tmp_path)
    assert list(cases) == list(CASES)
    for name, case in cases.items():
        assert {t["verdict"] for t in case["targets"]} in ({"met"}, {"MISSED"}, {"met", "MISSED"}), name
        assert f"### {case['title']}\n" in done.stdout
    series, speed = cases["restore-seed"]["series"], cases["restore-seed"]["targets"][0]
    assert speed["measured"] == median_seconds(series["harness"]) / median_seconds(series["turnlog"])
    assert sum(cases["restore-seed"]["stages"].values()) == pytest.approx(median_seconds(series["turnlog"]))
    # Two turns, each of a prompt, six replies and five tool results, under one system message.
    assert series["harness"]["samples"][0]["facts"]["messages"] == 25
    assert series["turnlog, without the compiled module"]["samples"][0]["facts"]["messages"] == 25
    assert series["turnlog, sqlite"]["samples"][0]["facts"]["messages"] == 25
    assert cases["list-sqlite"]["series"]["turnlog"]["samples"][0]["facts"] == {"sessions": 100, "queries": 1}
    assert cases["append-adapter"]["series"]["sqlite, 50 items stored"]["samples"][0]["facts"] == {"items": 53}
    assert (tmp_path / "out" / "results.md").read_text() == done.stdout
    assert "Restore seed (v0)" in ElementTree.parse(tmp_path / "out" / "chart.svg").getroot().itertext()
    assert not list((tmp_path / "cache").rglob("unfinished-*"))


@needs_extra
def test_a_missed_target_fails_the_run_at_the_scale_that_it_is_set_for():
    from benchmarks.__main__ import exit_status

    def status(measured, scale, error=None):
        outcome = Outcome("A case", targets=[target("time", measured, "at most", 1)], error=error)
        return exit_status(Run({}, {"case": outcome}), scale)

    assert [status(1, 1), status(2, 1), status(2, 0.5), status(2, 1, "no server")] == [0, 3, 0, 1]


@pytest.mark.slow
@needs_harness
@needs_extra
def test_a_folder_of_the_users_is_measured_and_left_as_it_was(tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "sessions")
    before = snapshot(folder)

    done = run_tool(tmp_path, "--folder", folder, "--session", "hello-v0")

    assert done.returncode == 0, done.stdout + done.stderr
    cases = cases_of(tmp_path)
    assert cases["restore"]["series"]["turnlog, zstd"]["samples"][0]["facts"] == {"events": 14, "messages": 5}
    assert cases["list"]["series"]["harness"]["samples"][0]["facts"] == {"sessions": 7}
    assert snapshot(folder) == before
    assert not list((tmp_path / "cache").iterdir())  # No copy of a private session is left behind.


@pytest.mark.slow
@needs_harness
@needs_extra
@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["restor"], 2, "no case matches 'restor'"),
        (["--folder", "{tmp}"], 2, "must lie outside it"),
        (["--folder", "{tmp}/typo"], 2, "there is no folder"),
        (["--folder", str(EXAMPLES), "--session", "nobody", "restore"], 1, "nobody"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, arguments, status, said):
    done = run_tool(tmp_path, *(argument.replace("{tmp}", str(tmp_path)) for argument in arguments))

    assert done.returncode == status
    assert said in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("profile", "digest"), [("seed", "d5d788696579d7cd"), ("long", "916ceea4ed2be91d"), ("many", "6eac7e49bbcb55d1")]
)
def test_generated_logs_never_change(tmp_path, profile, digest):
    synthetic.generate(profile, tmp_path, 0.001)

    rows = hashlib.sha256()
    for path in sorted(tmp_path.glob("*/*/*")):
        rows.update(zstandard.ZstdDecompressor().stream_reader(path.read_bytes(), read_across_frames=True).read())
    assert rows.hexdigest()[:16] == digest


def test_peak_memory_is_not_inherited_from_the_parent(tmp_path):
    ballast = b"x" * (200 << 20)

    sample = probe(probes.append_bare, tmp_path / "log", 1, "text")

    assert 5 < sample.peak_mib < len(ballast) >> 20


def test_measurements_take_turns_and_a_failed_one_gives_no_figure(tmp_path):
    order = []

    def take(label):
        order.append(label)
        if order.count("b") == 2 and label == "b":
            return probe(probes.restore, tmp_path / "missing", "s1")
        return Sample(len(order))

    series = Bench(Stores(tmp_path, 1), tmp_path, None).alternate(
        {"a": Measurement(lambda: take("a"), 3), "b": Measurement(lambda: take("b"), 3)}
    )

    assert order == ["a", "b", "a", "b", "a"]
    assert series["a"].seconds == 3
    assert math.isnan(series["b"].seconds)
    assert "missing" in series["b"].error


def test_sides_that_did_different_work_are_not_compared():
    series = {side: Series([Sample(1, facts={"events": count})]) for side, count in (("harness", 14), ("turnlog", 13))}

    with pytest.raises(MeasurementError, match="harness found 14 events, but turnlog found 13"):
        require_agreement(series)


@pytest.mark.parametrize(
    ("measured", "bound", "verdict"),
    [
        (2, "at least", "met"),
        (1.99, "at least", "MISSED"),
        (2, "at most", "met"),
        (2.01, "at most", "MISSED"),
        (0, "exactly", "MISSED"),
        (math.nan, "at most", "not measured"),
    ],
)
def test_verdicts(measured, bound, verdict):
    assert target("speed", measured, bound, 2).verdict == verdict
