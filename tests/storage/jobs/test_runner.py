"""Jobs on other processes and on a cluster, and jobs that are killed."""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import turnlog
from tests.support.logs import grow_old, plant, plant_old, plant_subagent, snapshot, turn
from turnlog.backends.folder.root import SessionsRoot
from turnlog.jobs import runner


@pytest.fixture
def source(tmp_path):
    with turnlog.open(tmp_path / "source") as store:
        for number in range(12):
            plant_old(store, f"s{number}", count=3)
            plant_subagent(store, f"kid{number}", f"s{number}")
        plant(store, "bad", 0, turn(2, version=0))
        yield store


@pytest.fixture(params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "dask":
        distributed = pytest.importorskip("distributed", reason="Dask is not installed")
        how = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with distributed.LocalCluster(**how) as cluster, distributed.Client(cluster) as client:
            yield client.get_executor()
    elif request.param == "processes":
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            yield pool
    else:
        with ThreadPoolExecutor(3) as pool:
            yield pool


@pytest.mark.slow
def test_any_executor_runs_the_same_jobs(source, tmp_path, executor):
    with turnlog.open(tmp_path / "target.db") as target:
        assert turnlog.copy(source, target, executor=executor).totals == {"copied": 25}
        grow_old(source, "s3", 4)
        assert turnlog.copy(source, target, executor=executor).totals == {"unchanged": 24, "updated": 1}
        assert snapshot(target) == snapshot(source)
        assert list(turnlog.verify(target, executor=executor)) == list(turnlog.verify(source))
        assert turnlog.upgrade(target, executor=executor).totals == {"upgraded": 24, "refused": 1}
        assert target.read("s3") == source.read("s3")
        assert turnlog.repair(target, executor=executor).totals["sound"] == 24


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_job_goes_through_a_folders_projects_only_to_list_them(tmp_path, monkeypatch, workers):
    def searches_with(count):
        with turnlog.open(tmp_path / f"a{count}") as one, turnlog.open(tmp_path / f"b{count}") as other:
            for number in range(count):
                plant_old(one, f"s{number}", cwd=f"/{number}")
                plant_subagent(one, f"kid{number}", f"s{number}")
            turnlog.copy(one, other)
            searches, projects = [], SessionsRoot.projects
            with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
                patch.setattr(runner, "_SHARES", 2)
                patch.setattr(SessionsRoot, "projects", lambda root: searches.append(root) or projects(root))
                executor = pool if workers else None
                assert turnlog.upgrade(one, executor=executor).totals == {"upgraded": 2 * count}
                assert turnlog.verify(one, executor=executor).totals == {"ok": 2 * count}
                assert turnlog.copy(one, other, executor=executor).totals == {"updated": 2 * count}
                assert turnlog.delete(one, [info.id for info in one.list()]).totals == {"deleted": 2 * count}
            return len(searches)

    assert 0 < searches_with(2) == searches_with(6)


def test_a_job_finds_a_session_that_has_moved_since_its_listing(source):
    def move_the_last(outcome, total):
        source.move("s9", "/elsewhere")

    assert turnlog.verify(source, ["s0", "s9"], progress=move_the_last).totals == {"ok": 2}


COPY = """
import signal, sys, turnlog
statuses = []
def report(outcome, total):
    statuses.append(outcome.status)
    print(outcome.status, flush=True)
    if statuses.count("copied") == 8:  # However late the kill comes, it leaves work to do.
        signal.pause()
with turnlog.open(sys.argv[1]) as source, turnlog.open(sys.argv[2]) as target:
    turnlog.copy(source, target, upgrade=True, progress=report)
"""


@pytest.mark.slow
def test_a_killed_copy_goes_on_where_it_stopped(source, any_location):
    for _ in range(2):
        with subprocess.Popen(
            [sys.executable, "-c", COPY, source.location, any_location], stdout=subprocess.PIPE
        ) as job:
            copied = 0
            while copied < 3:
                status = job.stdout.readline()
                assert status
                copied += status == b"copied\n"
            job.kill()
    deadline = time.monotonic() + 30
    with turnlog.open(any_location) as target:
        totals = turnlog.copy(source, target, upgrade=True).totals
        while "failed" in totals and time.monotonic() < deadline:  # A server may still be at the dead job's last write.
            totals = turnlog.copy(source, target, upgrade=True).totals
        assert totals["unchanged"] >= 6
        assert (totals["unchanged"] + totals.get("copied", 0), totals["not-upgraded"]) == (24, 1)
        assert {key: logs[0] for key, logs in snapshot(target).items()} == {
            k: v[0] for k, v in snapshot(source).items()
        }
        assert turnlog.verify(target).totals == {"ok": 24, "refused": 1}
