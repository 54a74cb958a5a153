"""Failures at every call that changes the storage, killed processes, and processes that race."""

import errno
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import count

import pytest

import turnlog
from tests.support.logs import all_stored, note, plant, plant_old, saved_tails, stored, turn, turns, types
from turnlog.backends.sql.sqlite_file import SqliteConnection
from turnlog.backends.zstd import frames

DISK_CALLS = ("write", "fsync", "fdatasync", "link", "replace", "unlink", "ftruncate", "mkdir", "rmdir")
forking = multiprocessing.get_context("fork")


@contextmanager
def failing_at(number, failure):
    """Call `failure` in place of that write, sync, rename or SQL statement. Gives a list that is empty until then."""
    calls, failed = count(), []

    def guarded(function, error):
        def call(*arguments, **keywords):
            if next(calls) == number:
                failed.append(function)
                failure(error)
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in DISK_CALLS:
            patch.setattr(os, name, guarded(getattr(os, name), OSError(errno.ENOSPC, "No space left on device")))
        patch.setattr(SqliteConnection, "send", guarded(SqliteConnection.send, turnlog.BackendError("disk is full")))
        yield failed


def throw(error):
    raise error


def append(store):
    store.append("s", turn(2), at=10)


def upgraded(store):
    plant_old(store)
    store.upgrade("s")


OPERATIONS = {
    "append": (lambda store: plant(store, "s", 4, turn(1)), append),
    "upgrade": (plant_old, lambda store: store.upgrade("s")),
    "fork": (plant_old, lambda store: store.fork("s", 4, "child")),
    "rollback": (upgraded, lambda store: store.rollback("s")),
    "move": (upgraded, lambda store: store.move("s", "/new")),
}


def state(store):
    def describe(session_id):
        session, backups = store.read(session_id, recovery="strict"), store.backups(session_id)
        kept = [(stored(store, session_id, backup.name), backup.changed) for backup in backups]
        return session.stored_version, session.header.cwd, [e.data for e in session.events], kept

    return {info.id: describe(info.id) for info in store.list()}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("is_fatal", [False, True], ids=["failure", "kill"])
@pytest.mark.slow
def test_a_fault_at_any_call_leaves_the_old_state_or_the_new(location, operation, is_fatal):
    prepare, perform = OPERATIONS[operation]

    def attempt(url, number):
        """0 if the fault never came, 1 if it was reported, 2 if it did not matter."""
        with turnlog.open(url) as store, failing_at(number, (lambda _: os._exit(1)) if is_fatal else throw) as failed:
            try:
                perform(store)
            except turnlog.BackendError:
                return 1
        return 2 if failed else 0

    with turnlog.open(location) as store:
        prepare(store)
        old = state(store)
        perform(store)
        new = state(store)
    for number in count():
        url = location.replace("/sessions", f"/{number}")
        with turnlog.open(url) as store:
            prepare(store)
        if is_fatal:
            child = forking.Process(target=lambda url=url, number=number: os._exit(attempt(url, number)))
            child.start()
            child.join()
        outcome = child.exitcode if is_fatal else attempt(url, number)
        with turnlog.open(url) as store:
            assert state(store) in ((old, new) if outcome == 1 else (new,)), number
            if state(store) == old:
                perform(store)
            assert state(store) == new, number
            store.resume("s").close()
        if outcome == 0:
            break
    assert number >= 2


@pytest.mark.parametrize("scheme", ["jsonl", "zstd"])
@pytest.mark.slow
def test_a_resume_killed_at_any_call_never_loses_the_torn_tail(tmp_path, scheme):
    torn = b'{"type":"tu' if scheme == "jsonl" else frames.compress(os.urandom(40).hex().encode())[:20]

    def resume(store, number):
        with failing_at(number, lambda _: os._exit(1)):
            store.resume("s").close()

    for number in count():
        with turnlog.open(f"{scheme}://{tmp_path}/{number}") as store:
            plant(store, "s", 4, turn(1)[:6])
            with open(store.stat("s").location, "ab") as file:
                file.write(torn)
            child = forking.Process(target=resume, args=(store, number))
            child.start()
            child.join()
            store.resume("s").close()
            assert types(store.read("s").events[6:]) == ["tool/result", "step/end", "turn/end", "session/end-seed"]
            assert saved_tails(store, "s") == [torn]
        if child.exitcode == 0:
            break
    assert number >= 4


def test_after_a_failed_write_a_writer_accepts_nothing_more(store):
    with store.create("s") as writer:
        writer.extend([note(0)])
        with failing_at(1, throw), pytest.raises(turnlog.BackendError):
            writer.extend([note(1)])
        with pytest.raises(turnlog.BackendError, match="failed earlier"):
            writer.extend([note(2)])
    assert [event.data for event in store.read("s", recovery="strict").events] == [0]


@pytest.mark.slow
def test_a_disk_that_really_fills_up_loses_nothing_acknowledged(location):
    def fill(acknowledged):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with turnlog.open(location) as store, store.create("s") as writer, suppress(turnlog.BackendError):
            resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
            for _ in range(1000):
                writer.extend([note(os.urandom(9000).hex())] * 2)
                acknowledged.value += 2

    acknowledged = forking.Value("i")
    child = forking.Process(target=fill, args=(acknowledged,))
    child.start()
    child.join()
    assert child.exitcode == 0
    with turnlog.open(location) as store:
        assert 0 < len(store.read("s", recovery="strict").events) == acknowledged.value < 2000


WRITER = """
import itertools, os, sys, turnlog
with turnlog.open(sys.argv[1]) as store, store.resume("s") as writer:
    for number in itertools.count():
        mark = f"{os.getpid()}-{number}"
        writer.extend([{"type": "plugin:n", "ignorable": True, "data": [mark, "x" * (number % 7 * 9000)]}] * 2)
        os.write(1, f"{mark} {writer.next_seq - 1}\\n".encode())
"""


@pytest.mark.slow
def test_a_writer_killed_again_and_again_loses_nothing_acknowledged(any_location):
    rng, acknowledged = random.Random(0), {}
    with turnlog.open(any_location) as store:
        plant_old(store, count=2)
        original = stored(store, "s")
        for _ in range(5):
            with subprocess.Popen([sys.executable, "-c", WRITER, any_location], stdout=subprocess.PIPE) as writer:
                lines = [writer.stdout.readline() for _ in range(rng.randint(1, 5))]
                time.sleep(rng.random() / 100)
                writer.kill()
                lines += writer.stdout.readlines()
            acknowledged |= {int(line.split()[1]): line.split()[0].decode() for line in lines}
            wait_until_free(store)
        store.resume("s").close()
        events = store.read("s", recovery="strict").events
        assert [event.seq for event in events] == list(range(len(events)))
        assert {seq: events[seq].data[0] for seq in acknowledged} == acknowledged
        assert all_stored(store, "s")[:-1] == [original]


def wait_until_free(store):
    """A server takes a moment to notice that its client has died."""
    for _ in range(500):
        with suppress(turnlog.SessionLockedError):
            return store.backend.claim("s").release()
        time.sleep(0.01)
    pytest.fail("the lock outlived its holder")


def race(location, work):
    def run(number):
        with turnlog.open(location) as store:
            start.wait()
            results.put(work(store, number))

    start, results = forking.Barrier(8), forking.SimpleQueue()
    racers = [forking.Process(target=run, args=(number,)) for number in range(8)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 8
    return [results.get() for _ in racers]


@pytest.mark.slow
def test_eight_processes_make_one_new_store_and_only_one_gets_a_contested_id(location):
    def create(store, number):
        store.create(f"own-{number}", cwd="/work").close()
        try:
            store.create("contested", cwd=f"/project-{number % 2}").close()
        except (turnlog.SessionExistsError, turnlog.SessionLockedError):
            return False
        return True

    assert sum(race(location, create)) == 1
    with turnlog.open(location) as store:
        assert turnlog.verify(store).totals == {"ok": 9}


@pytest.mark.slow
def test_eight_processes_resume_one_old_session_in_turn(location):
    def resume(store, number):
        while True:
            with suppress(turnlog.SessionLockedError), store.resume("s") as writer:
                return writer.extend([note(number)])[0].seq, number
            time.sleep(0.005)

    with turnlog.open(location) as store:
        plant(store, "s", 0, turns(2, version=0)[:-4])
    acknowledged = dict(race(location, resume))
    with turnlog.open(location) as store:
        events = store.read("s", recovery="strict").events
        assert {event.seq: event.data for event in events if event.ignorable} == acknowledged
        assert (len(acknowledged), types(events).count("turn/end"), len(store.backups("s"))) == (8, 2, 1)


def test_the_lock_dies_with_its_holder_even_if_a_forked_child_lives_on(location):
    def hold(child_id):
        writer = turnlog.open(location).create("s")
        if os.fork() == 0:
            child_id.put(os.getpid())
            time.sleep(60)
        os._exit(writer.next_seq)

    child_id = forking.SimpleQueue()
    holder = forking.Process(target=hold, args=(child_id,))
    holder.start()
    survivor = child_id.get()
    try:
        os.waitpid(holder.pid, 0)
        with turnlog.open(location) as store, store.resume("s") as writer:
            assert writer.next_seq == 1
    finally:
        os.kill(survivor, signal.SIGKILL)
