"""Following a log as it grows: `Store.cursor` and `Store.watch`."""

import asyncio
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

import turnlog
from tests.support.logs import go_on, grow_old, note, plant, plant_old, rows, turn, turns
from turnlog import aio


def seqs(events):
    return [event.seq for event in events]


def test_a_cursor_gives_each_event_once(any_store):
    with any_store.create("s") as writer:
        writer.extend(turns(10))
        from_start, at_end, ahead = any_store.cursor("s", 0), any_store.cursor("s"), any_store.cursor("s", 93)
        assert seqs(islice(from_start.read(), 3)) == [0, 1, 2]
        assert seqs(from_start.read()) == list(range(3, 91))
        assert seqs(at_end.read()) == seqs(ahead.read()) == []
        writer.extend([note(n) for n in range(3)])
        assert seqs(from_start.read()) == seqs(at_end.read()) == [91, 92, 93]
        assert seqs(ahead.read()) == [93]
        assert seqs(islice(at_end.earlier(), 2)) == [93, 92]


@pytest.mark.parametrize("change", ["move", "delete and begin again", "rollback"])
def test_a_replaced_log_is_a_conflict(any_store, change):
    plant(any_store, "s", 4, turn(1))
    any_store.move("s", "/new")
    watch = any_store.watch("s", 9)
    assert next(watch).seq == 9
    if change == "move":
        any_store.move("s", "/other")
    elif change == "rollback":
        any_store.rollback("s")
    else:
        any_store.delete("s")
        plant(any_store, "s", 4, turns(2), cwd="/new", createdAt=2)
    with pytest.raises(turnlog.WriteConflictError):
        next(watch)


def test_an_old_log_is_followed_until_it_is_upgraded(store):
    plant_old(store)
    cursor = store.cursor("s", 0)
    seen = list(cursor.read())
    grow_old(store, "s", 2)
    assert (*seen, *cursor.read()) == store.read("s").events
    assert list(cursor.earlier()) == list(store.read("s").events[::-1])
    store.upgrade("s")
    with pytest.raises(turnlog.WriteConflictError):
        list(cursor.read())


def test_a_batch_that_is_seen_half_written_is_followed_byte_by_byte(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        store.create("s").close()
        cursor, seen = store.cursor("s"), []
        with Path(store.stat("s").location).open("ab", buffering=0) as file:
            for byte in rows([note(n) for n in range(3)]):
                file.write(bytes([byte]))
                seen += cursor.read()
        assert [event.data for event in seen] == [0, 1, 2]


def test_a_torn_tail_that_a_writer_cuts_off_does_not_end_a_watch(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        plant(store, "s", 4, rows(turn(1)))
        with Path(store.stat("s").location).open("ab") as file:
            file.write(b'{"type":"turn/st')
        watch = store.watch("s", 9)
        assert next(watch).type == "turn/end"
        go_on(store)
        assert next(watch).type == "session/end-seed"


@pytest.mark.slow
def test_watching_another_process(any_location):
    writing = """
import sys, time, turnlog
with turnlog.open(sys.argv[1]) as store, store.resume("s") as writer:
    for number in range(5):
        writer.append("plugin:note", number, ignorable=True)
        time.sleep(0.02)
"""

    async def watch():
        seen = []
        async with aio.open(any_location) as store:
            async for event in store.watch("s", 1):
                seen.append(event.data)
                if len(seen) == 5:
                    return seen
        return None

    with turnlog.open(any_location) as store:
        store.create("s").close()
    with subprocess.Popen([sys.executable, "-c", writing, any_location]):
        assert asyncio.run(asyncio.wait_for(watch(), 120)) == list(range(5))


@pytest.mark.parametrize("seq", ["0", 0.5])
def test_a_seq_that_is_no_integer_is_named(store, seq):
    store.create("s").close()
    for call in (store.events, store.watch, store.cursor):
        with pytest.raises(ValueError, match="start is"):
            call("s", seq)
    with pytest.raises(ValueError, match="at is"):
        store.append("s", [note(1)], at=seq)


def test_a_cursor_gives_the_events_at_some_seqs(store):
    with store.create("s") as writer:
        for number in range(20):
            writer.extend([note(f"{number} \ud83d")] * 50)
    events, cursor = store.read("s").events, store.cursor("s")
    for wanted in ([], [0], [3, 4, 70, 600, 999], range(1000)):
        assert list(cursor.at(wanted)) == [events[seq] for seq in wanted]
    for wrong in ([-1], [5, 5], [7, 2], [1000]):
        with pytest.raises(ValueError, match="must ascend"):
            list(cursor.at(wrong))
