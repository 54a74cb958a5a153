"""`turn.pause()` and `writer.paused`: a turn that waits for an approval."""

import asyncio
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import turnlog
from tests.support import harness
from turnlog import aio

ASK_AND_WAIT = """
import sys, turnlog
with turnlog.open(sys.argv[1]).create("s") as writer, writer.turn(model="m") as turn:
    turn.user("Delete it.")
    turn.tool_call("rm", {"path": "a"}, id="c")
    turn.pause()
    print("paused", flush=True)
    input()
"""


def pause_at_a_call(store, **options):
    with store.create("s", **options) as writer, writer.turn(model="m") as turn:
        turn.user("Delete it.")
        turn.tool_call("rm", {"path": "a"}, id="c")
        turn.pause()


def texts(store, session_id="s"):
    return [message["content"][0].get("text") for message in store.read(session_id).messages()]


def endings(store):
    return [event.data["reason"]["kind"] for event in store.events("s") if event.type == "turn/end"]


def resume_once_free(store):
    """A server frees a dead process's lock a moment after its death."""
    deadline = time.monotonic() + 30
    while True:
        try:
            return store.resume("s")
        except turnlog.SessionLockedError:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.slow
def test_another_process_finishes_the_turn_of_one_that_was_killed(any_store, any_location):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ASK_AND_WAIT, any_location], **pipes) as process:
        assert process.stdout.readline() == "paused\n"
        process.kill()
    with resume_once_free(any_store) as writer:
        with writer.paused as turn:
            assert turn.pending_calls() == [
                {"type": "tool-call", "id": "c", "name": "rm", "arguments": '{"path": "a"}'}
            ]
            turn.tool_result("c", "Deleted.")
            turn.assistant("It is gone.")
        assert writer.paused is None
    assert (texts(any_store), endings(any_store)) == (["Delete it.", None, "Deleted.", "It is gone."], ["completed"])
    assert any_store.read("s").messages()[-1]["source"]["model"] == "m"


def test_it_stays_paused_whatever_else_is_done_with_the_session(store, tmp_path):
    pause_at_a_call(store)
    with store.resume("s") as writer:
        writer.append("session/title", {"title": "T", "source": {"kind": "user"}, "messageSeqs": []})
        with pytest.raises(turnlog.InvalidEventError, match=r"writer\.paused"), writer.turn():
            pass
        assert writer.compact("Something is to be deleted.")
        writer.append("compaction/start", {"compactionId": "left open", "turn": 1})
    store.move("s", "/elsewhere")
    store.repair("s", apply=True)
    assert turnlog.verify(store).ok
    with turnlog.open(tmp_path / "copy.db") as copy:
        assert turnlog.copy(store, copy).ok
        for each in (store, copy):
            with each.resume("s") as writer:
                assert [call["id"] for call in writer.paused.pending_calls()] == ["c"]
    with store.resume(store.fork("s").id) as writer:
        assert writer.paused is None  # Only one of the two may run the call.


def test_a_crash_after_the_approval_does_not_leave_the_call_to_be_run_again(store):
    pause_at_a_call(store)
    with store.resume("s") as writer:
        writer.paused.__enter__()
    with store.resume("s") as writer:
        assert writer.paused is None
    assert "outcome is unknown" in texts(store)[-1]


def test_a_paused_turn_is_taken_up_once(store):
    pause_at_a_call(store)
    with store.resume("s") as writer:
        first, second = writer.paused, writer.paused
        with first:
            with pytest.raises(turnlog.InvalidEventError, match="no longer paused"), second:
                pass
            first.tool_result("c", "Deleted.")
    assert endings(store) == ["completed"]


def test_it_can_pause_again_and_neither_a_result_nor_an_exception_ends_the_pause(store):
    async def main():
        async with aio.AsyncStore(store).resume("s") as writer:
            with pytest.raises(PermissionError):
                async with writer.paused as turn:
                    await turn.tool_result("c", "Deleted.")
                    slow, _ = await turn.assistant(tool_calls=[{"name": "ls"}, {"name": "rm"}])
                    await turn.pause()
                    await turn.tool_result(slow, "b")
                    raise PermissionError
            return [call["name"] for call in await writer.paused.pending_calls()]

    pause_at_a_call(store)
    assert (asyncio.run(main()), endings(store)) == (["rm"], [])


def test_the_stored_form_never_changes(tmp_path):
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "sessions")
    with turnlog.open(tmp_path / "sessions") as store:
        with store.resume("paused") as writer, writer.paused as turn:
            turn.assistant("Yes.")
        assert store.read("paused").messages()[-1]["source"] == {"kind": "model", "provider": "p", "model": "second"}


@pytest.mark.slow
@harness.needs_harness
def test_the_official_harness_closes_a_paused_turn_and_goes_on(tmp_path):
    with turnlog.open(tmp_path / "sessions") as store:
        pause_at_a_call(store, cwd=tmp_path)
        harness.resume(tmp_path / "sessions", "s")
        with store.resume("s") as writer:
            assert writer.paused is None
        assert endings(store) == ["interrupted", "completed"]
