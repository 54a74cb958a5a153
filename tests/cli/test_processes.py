"""Signals, workers and `copy --follow`."""

import json
import os
import signal
from pathlib import Path

import pytest

import turnlog
from tests.cli.running import ALL, PATIENCE, eventually, run, started, user_message, write_log
from tests.support.logs import go_on
from turnlog.cli.reporting import worthwhile_processes

needs_proc = pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="finds the workers through /proc")


@pytest.mark.slow
def test_workers_write_to_and_read_from_every_backend(folder, any_location):
    assert "7 copied" in run("copy", folder, any_location, "--jobs", "2").stdout
    assert "5 upgraded" in run("upgrade", any_location, "--jobs", "2").stdout
    assert "7 ok" in run("verify", any_location, "--jobs", "2").stdout


def next_change(process):
    change = json.loads(process.stdout.readline())
    return change["id"], change["status"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_follow_prints_changes_outlasts_an_outage_and_ends_cleanly(folder, tmp_path, ending):
    write_log(folder, "future", version=5)
    with started("copy", folder, tmp_path / "mirror", "--follow", "--interval", "0.05", "--json") as process:
        assert dict(next_change(process) for _ in range(8)) == dict.fromkeys(ALL, "copied") | {"future": "refused"}

        away = folder.rename(tmp_path / "away")
        assert b"Trying again" in process.stderr.readline()
        with turnlog.open(away) as source:
            go_on(source, "dinner-v4")
            source.delete("future")
        away.rename(folder)
        # A round that the outage cut short may have reported its sessions as failed.
        eventually(lambda: next_change(process) == ("dinner-v4", "updated"))

        process.send_signal(ending)
        assert process.communicate(timeout=PATIENCE) == (b"", b"turnlog: copying again\n")
        assert process.returncode == 0


@pytest.mark.slow
def test_follow_catches_up_before_it_ends(folder, tmp_path):
    with started("copy", folder, tmp_path / "m.db", "dinner-v4", "--follow", "--interval", "1h", "-j2") as process:
        assert process.stdout.readline() == b"copied  dinner-v4\n"
        with turnlog.open(folder) as source:
            go_on(source, "dinner-v4")
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=PATIENCE) == (b"updated  dinner-v4\n", b"")
        assert process.returncode == 0


@pytest.fixture
def slow_folder(tmp_path):
    """It makes more batches than a pool takes at once, and some that take seconds."""
    for number in range(20):
        write_log(tmp_path, f"s{number}", [("user/message", user_message("Hello"))])
    for path in sorted(tmp_path.glob("*/*/*.jsonl"))[:2]:
        path.write_bytes(path.read_bytes() + b"\n" * 30_000_000)
    return tmp_path


@pytest.fixture
def busy(slow_folder):
    """A job whose two workers are frozen, so that it cannot end."""
    with started("verify", slow_folder, "--jobs", "2") as process:
        workers = eventually(lambda: len(found := workers_of(process.pid)) == 2 and found)
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)
        eventually(lambda: is_waiting(process.pid))
        yield process, workers


@needs_proc
def test_a_large_folder_is_verified_on_several_cores_by_default(slow_folder):
    if len(os.sched_getaffinity(0)) == 1:
        pytest.skip("needs two cores")
    with started("verify", slow_folder) as process:
        eventually(lambda: len(workers_of(process.pid)) >= 2)


@pytest.mark.parametrize(
    ("mibs", "ids", "cores", "expected"),
    [
        ([], None, 4, 1),
        ([1, 1, 1], None, 4, 1),
        ([40, 1], None, 4, 1),
        ([5, 5, 5], None, 4, 3),
        ([5, 5, 5], None, 2, 2),
        ([5, 5, 5], ["s0", "s1", "missing"], 4, 2),
        ([9, 9], None, 4, 2),
        ([5] * 12, None, 64, 8),
    ],
)
def test_the_default_number_of_processes_follows_the_work_and_the_cores(
    tmp_path, monkeypatch, mibs, ids, cores, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    for number, mib in enumerate(mibs):
        write_log(tmp_path, f"s{number}")
        os.truncate(next(tmp_path.glob(f"*/s{number}/*.jsonl")), mib << 20)
    with turnlog.open(tmp_path) as store:
        assert worthwhile_processes(store, ids) == expected


def workers_of(parent):
    children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    return [int(child) for child in children]


def is_waiting(pid):
    """Whether it has handed out its work, and only waits."""
    status = dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return status["State"].startswith("S") and not int(status["SigBlk"], 16)


def ending_of(process):
    """The workers share its stderr, so that ends only when every one of them has."""
    os.killpg(process.pid, signal.SIGCONT)
    errors = process.communicate(timeout=PATIENCE)[1].decode()
    return process.returncode, errors


@pytest.mark.slow
@needs_proc
def test_ctrl_c_ends_the_workers_quietly(busy):
    process, _ = busy
    os.killpg(process.pid, signal.SIGINT)
    assert ending_of(process) == (130, "turnlog: interrupted\n")


@pytest.mark.slow
@needs_proc
@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)])
def test_workers_do_not_outlive_the_command(busy, ending, status):
    process, _ = busy
    process.send_signal(ending)
    found, errors = ending_of(process)
    assert found == status and "Traceback" not in errors


@pytest.mark.slow
@needs_proc
def test_a_dead_worker_is_one_clear_error(busy):
    process, workers = busy
    os.kill(workers[0], signal.SIGKILL)
    status, errors = ending_of(process)
    assert status == 1 and errors.startswith("turnlog: a worker process died") and errors.count("\n") == 1


@pytest.mark.slow
@needs_proc
def test_ctrl_c_is_heard_while_the_workers_start(slow_folder):
    with started("verify", slow_folder, "--jobs", "4") as process:
        eventually(lambda: workers_of(process.pid))
        os.killpg(process.pid, signal.SIGINT)
        assert ending_of(process) == (130, "turnlog: interrupted\n")
