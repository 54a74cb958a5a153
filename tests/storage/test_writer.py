"""A writer that is interrupted, or overtaken by a rival."""

import asyncio
import os
import threading

import pytest

import turnlog
from tests.support.logs import (
    note,
    plant,
    rows,
    statuses,
    turn,
)
from tests.support.meanwhile import just_before
from turnlog import aio
from turnlog.backends import osfiles


def test_a_batch_that_ctrl_c_interrupts_stays_since_a_mirror_may_have_it(folder, store):
    def copy_and_interrupt():
        turnlog.copy(folder, store)
        raise KeyboardInterrupt

    with folder.create("s") as writer:
        with just_before(osfiles, "sync", copy_and_interrupt), pytest.raises(KeyboardInterrupt):
            writer.extend([note("interrupted")])
        writer.extend([note("next")])
    assert statuses(turnlog.copy(folder, store)) == {"s": "updated"}
    assert [event.data for event in store.read("s").events] == ["interrupted", "next"]


def test_after_ctrl_c_a_writer_does_not_take_a_rivals_batch_for_its_own(s3_url):
    def lose_the_place_and_be_interrupted():
        rival.append("s", [note("them")], at=0)
        raise KeyboardInterrupt

    with turnlog.open(s3_url) as store, turnlog.open(s3_url) as rival, store.create("s") as writer:
        with (
            just_before(type(writer._log.claim), "append", lose_the_place_and_be_interrupted),
            pytest.raises(KeyboardInterrupt),
        ):
            writer.extend([note("ours")])
        with pytest.raises(turnlog.WriteConflictError):
            writer.extend([note("next")])
        assert [event.data for event in store.read("s").events] == ["them"]


@pytest.mark.parametrize("length", [0, 5])
def test_a_turn_on_a_session_that_a_rival_has_begun_again_is_a_conflict(s3_url, length):
    with turnlog.open(s3_url) as store:
        plant(store, "s", 4, turn(1))
        writer = store.resume("s")
        store.delete("s")
        store.create("s").extend([note("new")] * length)
        with pytest.raises(turnlog.WriteConflictError), writer.turn(system="Be brief."):
            pass


@pytest.mark.parametrize("setback", ["refused", "interrupted"])
def test_a_writer_that_recovers_does_not_go_on_in_a_rivals_log_of_the_same_length(s3_url, setback):
    def interrupt():
        raise KeyboardInterrupt

    with turnlog.open(s3_url) as store, store.create("s", created_at=1) as writer:
        writer.extend([note("ours")])
        if setback == "refused":
            with pytest.raises(turnlog.InvalidEventError):
                writer.extend(turn(7))
        else:
            with just_before(type(writer._log.claim), "append", interrupt), pytest.raises(KeyboardInterrupt):
                writer.extend([note("lost")])
        with turnlog.open(s3_url) as rival:
            rival.delete("s")
            rival.create("s", created_at=1).extend([note("theirs")])
        with pytest.raises(turnlog.WriteConflictError):
            writer.extend([note("next")])
        assert [event.data for event in store.read("s").events] == ["theirs"]


def test_a_closed_writer_stores_no_attachment(store):
    writer = store.create("s")
    writer.close()
    with pytest.raises(turnlog.BackendError, match="closed"):
        writer.attach(b"content")


def test_a_block_whose_attachment_is_missing_is_refused_and_the_writer_goes_on(any_store):
    any_store.create("draft").close()
    block = any_store.attach("draft", b"content")
    any_store.delete("draft")
    with any_store.create("s") as writer, writer.turn() as current:
        with pytest.raises(turnlog.InvalidEventError, match=r"sha256:\w+\) is missing"):
            current.user(["What is this?", block])
        current.user(["What is this?", writer.attach(b"another")])
    length = any_store.cursor("s").next_seq
    message = {"id": "m", "role": "user", "source": {"kind": "user"}, "content": [block]}
    event = {"type": "user/message", "data": message, "surfaceOp": "append"}
    with pytest.raises(turnlog.InvalidEventError, match=r"sha256:\w+\) is missing"):
        any_store.append("s", [event], at=length)
    assert statuses(turnlog.verify(any_store)) == {"s": "ok"}
    with any_store.open_raw("s") as raw:
        raw.append(rows([event], length))
    assert statuses(turnlog.verify(any_store)) == {"s": "incomplete"}


def test_asking_for_the_paused_turn_waits_for_no_write(any_store):
    async def main():
        async with aio.AsyncStore(any_store).create("s") as writer:
            async with writer.turn() as current:
                await current.pause()
            with just_before(type(writer.sync._log.claim), "append", lambda: (writing.set(), asked.wait(5))):
                write = asyncio.create_task(writer.extend([note("slow")]))
                await asyncio.to_thread(writing.wait, 30)
                assert (writer.paused.number, writer.next_seq) == (1, 2)
                asked.set()
                await write

    writing, asked = threading.Event(), threading.Event()
    asyncio.run(main())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_can_neither_use_a_writer_nor_spoil_it(any_store):
    with any_store.create("s") as writer:
        if not (child := os.fork()):
            try:
                writer.extend([note("child")])
            except turnlog.BackendError as error:
                writer.close()
                os._exit("another process" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        writer.extend([note("parent")])
    assert "child" not in repr(any_store.read("s").events) and "parent" in repr(any_store.read("s").events[-1].data)
