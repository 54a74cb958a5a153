"""`turn.stream(live=True)`: half an answer in the log, and what every other feature makes of it."""

import asyncio
import multiprocessing
import os
import shutil
import time
from itertools import pairwise
from pathlib import Path

import pytest

import turnlog
import turnlog.aio
from tests.cli.running import eventually
from tests.support import harness
from tests.support.secrets import SECRET, holders, is_gone
from turnlog.conversation import live

PIECE = "plugin:turnlog/piece"


def said(store, session_id="s"):
    """Each message's text, with an ellipsis if it is incomplete."""
    return [
        "|".join(block["text"] for block in message["content"]) + "…" * message.get("incomplete", False)
        for message in store.transcript(session_id)
    ]


def pieces(store):
    return [event for event in store.events("s") if event.type == PIECE]


def stored(writer, add, text):
    """Add a piece, and wait until it is an event of its own."""
    length = writer.next_seq
    add(text)
    eventually(lambda: writer.next_seq > length)


@pytest.fixture
def no_pause(monkeypatch):
    monkeypatch.setattr(live, "PAUSE_SECONDS", 0)


def crash_in_mid_answer(store, *texts, **options):
    def child():
        with turnlog.Store(store.settings).create("s", **options) as writer, writer.turn(model="m") as turn:
            turn.user("Rain?")
            with turn.stream(live=True) as stream:
                for text in texts:
                    stored(writer, stream.text, text)
                os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_another_store_sees_half_an_answer_while_the_model_stalls(any_store):
    with turnlog.Store(any_store.settings) as other, any_store.create("s") as writer, writer.turn(model="m") as turn:
        turn.user("Rain?")
        watched = (event for event in other.watch("s") if event.type == PIECE)
        with turn.stream(live=True) as stream:
            stream.reasoning("Hm.")
            assert next(watched).data["stream"] == [{"type": "reasoning-delta", "index": 0, "text": "Hm."}]
            stream.text("It ")
            stream.text("rains")
            eventually(lambda: said(other) == ["Rain?", "Hm.|It rains…"])
            half = other.transcript("s")[-1]
            assert (half["seq"], half["source"]["model"]) == (pieces(other)[-1].seq, "m")
            assert len(turn.messages()) == len(other.messages("s")) == 1
            stream.text(".")
        assert said(other) == ["Rain?", "Hm.|It rains."]
        assert other.transcript("s")[-1]["id"] == other.messages("s")[-1]["id"] == half["id"]
        watched.close()


def test_there_are_at_most_four_events_a_second_and_none_without_live(store):
    with store.create("s") as writer, writer.turn() as turn:
        with turn.stream() as stream:
            stream.text("Quiet")
            time.sleep(0.05)
        assert pieces(store) == []
        length = writer.next_seq
        with turn.stream(live=True) as stream:
            while writer.next_seq < length + 3:
                stream.text("word ")
                time.sleep(0.002)
    events = pieces(store)
    assert all(later.time - earlier.time >= 249 for earlier, later in pairwise(events))
    assert [event.data["number"] for event in events][:3] == [0, 1, 2] and all(event.ignorable for event in events)
    assert said(store)[-1].startswith("".join(event.data["stream"][0]["text"] for event in events))


@pytest.mark.slow
def test_a_crash_keeps_the_pieces_and_the_model_is_not_sent_them(any_store, no_pause):
    crash_in_mid_answer(any_store, "It ", "rains")
    assert said(any_store) == ["Rain?", "It rains…"]
    writer = eventually(lambda: resumed(any_store))  # A server needs a moment to notice that the lock's holder is gone.
    with writer, writer.turn() as turn:
        turn.user("Again")
        assert len(turn.messages()) == 2
        turn.assistant("Yes.")
    assert said(any_store) == ["Rain?", "It rains…", "Again", "Yes."]


def resumed(store):
    try:
        return store.resume("s")
    except turnlog.SessionLockedError:
        return None


@pytest.mark.parametrize("is_live", [True, False])
def test_a_cancelled_answer_stays_in_the_transcript(location, is_live):
    async def main():
        async with turnlog.aio.open(location) as store, store.scoped({"user": "7"}).create("s") as writer:
            has_begun = asyncio.Event()

            async def answer():
                async with writer.turn() as turn:
                    await turn.user("Rain?")
                    async with turn.stream(model="m", live=is_live) as stream:
                        await stream.text("It ")
                        while is_live and len(await store.transcript("s")) < 2:
                            await asyncio.sleep(0.01)
                        await stream.text("rains")
                        await stream.tool_call("never", "{}")
                        has_begun.set()
                        await asyncio.sleep(60)

            task = asyncio.create_task(answer())
            await has_begun.wait()
            task.cancel()
            await asyncio.wait([task])
            assert (await store.transcript("s", last=1))[0]["source"]["model"] == "m"
            return said(store.sync)

    assert asyncio.run(main()) == ["Rain?", "It rains…"]


def test_a_piece_that_cannot_be_stored_stops_the_stream(store):
    def go_on(stream):
        stream.text("more")
        return False

    with pytest.raises(turnlog.BackendError, match="closed"), store.create("s") as writer, writer.turn() as turn:  # noqa: SIM117
        with turn.stream(live=True) as stream:
            writer.close()
            eventually(lambda: go_on(stream))


@pytest.mark.parametrize("fails", [False, True])
def test_a_fork_before_an_answer_has_none_of_its_pieces(store, no_pause, fails):
    with store.create("s") as writer, writer.turn() as turn:
        turn.user("Rain?")
        stream = turn.stream(live=True).__enter__()
        stored(writer, stream.text, "It ")
        stored(writer, stream.text, "rains")
        stream.__exit__(None, OSError() if fails else None, None)
    assert said(store, store.fork("s", before=store.transcript("s")[-1]["id"]).id) == ["Rain?"]
    assert said(store, store.fork("s", at=pieces(store)[0].seq).id) == ["Rain?", "It …"]


def test_redact_and_grep_find_a_text_across_the_pieces_of_interleaved_answers(any_store, no_pause):
    with any_store.create("s") as writer, writer.turn() as turn:
        turn.user("Key?")
        first, second = (turn.stream(live=True).__enter__() for _ in range(2))
        stored(writer, first.text, f"It is {SECRET[:5]}")
        stored(writer, second.text, "Another answer")
        stored(writer, first.text, SECRET[5:9])
        second.__exit__(None, None, None)
        stored(writer, first.text, f"{SECRET[9:]}.")
        first._live.stop()  # As after a crash, the pieces are all that there is of it.
    assert holders(any_store) == ["s"]
    assert turnlog.redact(any_store, [SECRET]).ok
    assert is_gone(any_store) and said(any_store) == ["Key?", "It is [redacted].…", "Another answer"]


def test_redact_takes_the_beginning_of_a_text_with_which_the_pieces_end(store, no_pause):
    with store.create("s") as writer, writer.turn() as turn, turn.stream(live=True) as stream:
        stored(writer, stream.text, f"It is {SECRET[:5]}")
        stored(writer, stream.text, SECRET[5:-1])
        stream.finish(f"It is {SECRET}")
    assert turnlog.redact(store, [SECRET]).ok
    assert is_gone(store, SECRET[5:-1]) and said(store) == ["It is [redacted]"]


def test_the_stored_form_never_changes(tmp_path):
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "sessions")
    with turnlog.open(tmp_path / "sessions") as store:
        found = store.transcript("live")
        assert said(store, "live") == ["Rain?", "Hm.|It rains.", "Snow?", "No, it…", "Wind?", "A little…"]
        assert [(it["seq"], it["source"]["model"]) for it in found[1::2]] == [(6, "m"), (13, "m"), (20, "m")]


@pytest.mark.slow
@harness.needs_harness
def test_the_official_harness_continues_a_session_with_pieces(tmp_path, no_pause):
    with turnlog.open(tmp_path / "sessions") as store:
        crash_in_mid_answer(store, "Crashed ", "here", cwd=tmp_path)
        assert "Crashed" not in str(harness.resume(tmp_path / "sessions", "s", "Two"))
        with store.resume("s") as writer, writer.turn() as turn:
            turn.user("Three")
            with pytest.raises(OSError), turn.stream(live=True) as stream:
                stored(writer, stream.text, "Failed")
                raise OSError
            with turn.stream(live=True) as stream:
                stored(writer, stream.text, "Whole")
        request = str(harness.resume(tmp_path / "sessions", "s", "Four"))
        assert "Whole" in request and "Failed" not in request
        assert said(store) == ["Rain?", "Crashed here…", "Two", "Noted.", "Three", "Failed…", "Whole", "Four", "Noted."]
