"""`writer.compact()`, and the rule that no replacement parts a call from its result."""

import asyncio
import json

import pytest

import turnlog
from tests.support import harness
from turnlog import aio

ALL = ["Hello", "a", "b", "B", "A", "Done"]


def converse(writer):
    with writer.turn(system="Be brief.") as turn:
        turn.user("Hello")
        first, second = turn.tool_call("a", {}), turn.tool_call("b", {})
        turn.tool_result(second, "B")
        turn.tool_result(first, "A")
        turn.assistant("")  # The model is never sent this one, so it does not count.
        turn.assistant("Done")


def texts(store):
    """After the system prompt."""
    return [block.get("text") or block["name"] for it in store.read("s").messages()[1:] for block in it["content"]]


def seqs(store):
    """Of the messages in `ALL`."""
    events = [event for event in store.events("s") if event.surface_op and event.type != "system/message"]
    return [event.seq for event in events if event.data.get("message", event.data)["content"]]


def replace(writer, replaced):
    message = {"id": "r", "role": "user", "source": {"kind": "acme"}, "content": [{"type": "text", "text": "Short"}]}
    span = {"op": "replace", "startSeq": replaced[0], "endSeq": replaced[-1]}
    writer.append("user/message", message, surface_op=span, source_event_seqs=range(replaced[0], replaced[-1] + 1))


@pytest.mark.parametrize(("keep_last", "kept"), [(0, 0), (1, 1), (2, 5), (3, 5), (4, 5), (5, 5)])
def test_it_keeps_the_prompt_and_whole_calls(store, keep_last, kept):
    with store.create("s") as writer:
        converse(writer)
    with store.resume("s") as writer:
        assert writer.compact("Short", keep_last=keep_last)
        assert texts(store) == ["Short", *ALL[len(ALL) - kept :]]
        converse(writer)
        assert writer.compact("Shorter", keep_last=1)
    assert texts(store) == ["Shorter", "Done"]
    assert [message["source"]["kind"] for message in store.read("s").messages()][:2] == [
        "system-prompt",
        "compact-checkpoint",
    ]


def test_with_nothing_to_replace_or_a_bad_argument_nothing_is_written(store):
    with store.create("s") as writer:
        assert not writer.compact("Short")
        converse(writer)
        before = writer.next_seq
        assert not writer.compact("Short", keep_last=6)
        for summary, keep_last, message in ((" ", 0, "empty"), (None, 0, "text"), ("Short", -1, "number of messages")):
            with pytest.raises(turnlog.InvalidEventError, match=message):
                writer.compact(summary, keep_last=keep_last)
        assert writer.next_seq == before
    with store.create("items") as writer, pytest.raises(turnlog.InvalidEventError, match="only that SDK"):
        writer.append("openai-agents/items", {"items": [{"role": "user", "content": "Hello"}]})
        writer.compact("Short")


def test_inside_a_turn_a_call_that_awaits_its_result_stays(store):
    async def main():
        async with aio.AsyncStore(store).create("s") as writer, writer.turn(system="Be brief.") as turn:
            await turn.user("Hello")
            call_id = await turn.tool_call("a", {})
            await writer.compact("Short")
            await turn.tool_result(call_id, "A")

    asyncio.run(main())
    assert texts(store) == ["Short", "a", "A"]


@pytest.mark.parametrize("start", range(6))
def test_a_replacement_takes_both_a_call_and_its_result_or_neither(tmp_path, start):
    for end in range(start, 6):
        with turnlog.open(tmp_path / str(end)) as store, store.create("s") as writer:
            converse(writer)
            taken = ALL[start : end + 1]
            if all((call in taken) == (call.upper() in taken) for call in "ab"):
                replace(writer, seqs(store)[start : end + 1])
                assert texts(store) == [*ALL[:start], "Short", *ALL[end + 1 :]]
            else:
                with pytest.raises(turnlog.InvalidEventError, match="part the tool call"):
                    replace(writer, seqs(store)[start : end + 1])
                assert texts(store) == ALL


def test_a_shortened_result_is_still_bound_to_its_call_and_so_is_one_to_come(store):
    with store.create("s") as writer, writer.turn() as turn:
        call_id = turn.tool_call("a", {})
        with pytest.raises(turnlog.InvalidEventError, match="still awaits"):
            replace(writer, seqs(store))
        turn.tool_result(call_id, "A")
        call, result = seqs(store)
        span = {"op": "replace", "startSeq": result, "endSeq": result}
        shorter = writer.append(
            "tool/result", store.read("s").events[result].data, surface_op=span, source_event_seqs=[result]
        )
        for half in (call, shorter.seq):
            with pytest.raises(turnlog.InvalidEventError, match="part the tool call"):
                replace(writer, [half])


@pytest.mark.slow
@harness.needs_harness
def test_the_official_harness_continues_a_session_that_was_streamed_and_compacted(tmp_path):
    root = tmp_path / "sessions"
    answer = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "id": "c", "name": "ls", "input": {}},
    ]
    with turnlog.open(root) as store:
        with store.create("s", cwd=tmp_path) as writer:
            converse(writer)
            writer.compact("First summary")
            with writer.turn() as turn:
                turn.user("What is here?")
                with pytest.raises(OSError), turn.stream() as stream:
                    stream.text("Lost")
                    raise OSError
                with turn.stream() as stream:
                    stream.text("One moment.")
                    stream.finish(answer, usage={"inputTokens": 1, "outputTokens": 2})
                turn.tool_result("c", "a.txt")
                writer.compact("Second summary", keep_last=1)
                with turn.stream() as stream:
                    stream.reasoning("Easy.")
                    stream.text("One ")
                    stream.text("file.")
        sent = json.dumps(harness.resume(root, "s", "Go on.")["messages"])
        assert all(words in sent for words in ("Second summary", "One moment.", "a.txt", "One file.", "Go on."))
        assert not any(words in sent for words in ("First summary", "Hello", "What is here?", "Lost"))
        assert harness.read(root, "s")["s"]["messages"] == store.read("s").messages()
