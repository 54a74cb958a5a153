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
from pathlib import Path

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


def with_checkpoint(store):
    plant_old(store, count=TURNS)
    store.upgrade("s")
    store.label("s", {"user": "7", "old": "1"})
    assert store._backend.checkpoints.load("s")


def add_turns(store):
    """Enough of them for a new checkpoint, which a folder writes over the one before."""
    store.append("s", turns(2 * TURNS)[len(turns(TURNS)) :], at=len(turns(TURNS)))


TURNS = 8  # So many have more rows than lie between two checkpoints.
OPERATIONS = {
    "first-checkpoint": (lambda store: plant(store, "s", 4, turns(TURNS)), lambda store: store.upgrade("s")),
    "next-checkpoint": (with_checkpoint, add_turns),
    "append-past-checkpoint": (with_checkpoint, lambda store: store.append("s", [note(1)], at=len(turns(TURNS)))),
    "move-with-checkpoint": (with_checkpoint, lambda store: store.move("s", "/new")),
    "rollback-with-checkpoint": (with_checkpoint, lambda store: store.rollback("s")),
    "first-label": (plant_old, lambda store: store.label("s", {"user": "7"})),
    "relabel": (with_checkpoint, lambda store: store.label("s", {"user": "8", "old": None})),
    "append": (lambda store: plant(store, "s", 4, turn(1)), append),
    "upgrade": (plant_old, lambda store: store.upgrade("s")),
    "fork": (plant_old, lambda store: store.fork("s", 4, "child")),
    "rollback": (upgraded, lambda store: store.rollback("s")),
    "move": (upgraded, lambda store: store.move("s", "/new")),
}


def assert_partial_reads_equal(store, session):
    assert store.messages(session.id) == session.messages()
    assert tuple(store.events(session.id, 3)) == session.events[3:]
    assert tuple(store.cursor(session.id).earlier()) == session.events[::-1]
    labels = store._backend.stat(session.id).labels
    found = {each.id: each.last_active for each in store.find(turnlog.Filter(labels=labels))}
    assert found[session.id] == max(session.events[-1].time, session.header.created_at)


def state(store):
    def describe(session_id):
        session, backups = store.read(session_id, recovery="strict"), store.backups(session_id)
        kept = [(stored(store, session_id, backup.name), backup.changed) for backup in backups]
        assert_partial_reads_equal(store, session)
        labels = store._backend.stat(session_id).labels
        return session.stored_version, session.header.cwd, [e.data for e in session.events], kept, labels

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
        with turnlog.open(url) as store:
            assert_partial_reads_equal(store, store.read("s"))
        if outcome == 0:
            break
    assert number >= (1 if operation == "first-checkpoint" else 2)  # In a folder, that is a single write.


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["jsonl", "zstd"])
def test_a_checkpoint_that_was_overwritten_up_to_any_byte_changes_no_answer(tmp_path, scheme):
    with turnlog.open(f"{scheme}://{tmp_path}") as store:
        with_checkpoint(store)
        path = Path(store.stat("s").location).with_name("turnlog.checkpoint")
        old = path.read_bytes()
        add_turns(store)
        new, session = path.read_bytes(), store.read("s")
    assert new[128:] != old[128:]
    for size in range(0, len(new), 7):
        for rest in (old[size:], b"", bytes(len(new) - size)):
            path.write_bytes(new[:size] + rest)
            with turnlog.open(f"{scheme}://{tmp_path}") as store:
                assert store.messages("s") == session.messages(), size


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
            return store._backend.claim("s").release()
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


@pytest.mark.slow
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
