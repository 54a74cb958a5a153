"""Reading a large log, which takes a thread, in a program that ends, forks or loses interest."""

import os
import subprocess
import sys
import threading
from itertools import islice

import pytest

import turnlog
from tests.support.logs import note, plant

EVENTS = 1000
PROGRAMS = {
    "after the main thread has ended": """
def read():
    threading.main_thread().join()
    print(len(store.read("s").events))
threading.Thread(target=read).start()
""",
    "in a child forked meanwhile": """
events = store.events("s")
count = sum(1 for _ in itertools.islice(events, 300))
if os.fork():
    os.wait()
else:
    signal.alarm(20)
    print(count + sum(1 for _ in events))
""",
}


@pytest.fixture
def large(tmp_path):
    with turnlog.open(tmp_path) as store:
        plant(store, "s", 4, [])
        with store.resume("s") as writer:
            while writer.next_seq < EVENTS:
                writer.extend(note(os.urandom(8000).hex()) for _ in range(min(20, EVENTS - writer.next_seq)))
        yield store


@pytest.mark.parametrize("when", PROGRAMS)
@pytest.mark.slow
def test_it_is_read_whole(large, when):
    program = (
        "import itertools, os, signal, sys, threading, turnlog\nstore = turnlog.open(sys.argv[1])" + PROGRAMS[when]
    )
    done = subprocess.run([sys.executable, "-c", program, large.location], capture_output=True, text=True, check=True)
    assert done.stdout == f"{EVENTS}\n", done.stderr


@pytest.mark.slow
def test_an_abandoned_iterator_leaves_no_thread_or_descriptor(large):
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    events = large.events("s")
    assert len(list(islice(events, 300))) == 300
    assert set(threading.enumerate()) - threads
    del events
    # What earlier tests have left may go meanwhile.
    assert set(threading.enumerate()) <= threads
    assert len(os.listdir("/dev/fd")) <= descriptors
