"""What a turn takes as a message: both APIs' answers, their usage, and no malformed block."""

from types import MappingProxyType

import pytest

import turnlog

CALL = {"type": "tool-call", "id": "c", "name": "f", "arguments": '{"n": 1}'}
FUNCTION = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"n": 1}'}}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"n": 1}, "caller": None}
TEXT = {"type": "text", "text": "Hi"}
SEARCH = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
UPLOAD = {"type": "container_upload", "file_id": "f"}


@pytest.fixture
def store(tmp_path):
    with turnlog.open(tmp_path / "sessions") as store:
        yield store


def stored(store, *arguments, **options):
    with store.create("s") as writer, writer.turn() as turn:
        turn.assistant(*arguments, **options)
    return next(event.data for event in store.events("s") if event.type == "assistant/message")


def repeated_as(name):
    return {"native": {"openai": {name: {"$text": []}}}}


def kept(value):
    return {"type": "reasoning", "text": "", "anthropic": value}


@pytest.mark.parametrize(
    ("answer", "blocks"),
    [
        ({"role": "assistant", "content": None, "refusal": None, "tool_calls": [FUNCTION]}, [CALL]),
        ({"role": "assistant", "content": None, "refusal": "Hi", "tool_calls": None}, [TEXT | repeated_as("refusal")]),
        (
            {"role": "assistant", "content": "Hi", "reasoning_content": "Hm"},
            [{"type": "reasoning", "text": "Hm"} | repeated_as("reasoning_content"), TEXT],
        ),
        ({"choices": [{"message": {"role": "assistant", "content": "Hi", "tool_calls": [FUNCTION]}}]}, [TEXT, CALL]),
        ({"role": "assistant", "content": [TEXT | {"citations": None}, TOOL_USE]}, [TEXT, CALL]),
        ([TEXT, TOOL_USE, SEARCH], [TEXT, CALL, kept(SEARCH)]),
        ([UPLOAD, TEXT], [kept(UPLOAD), TEXT]),
        ([CALL | {"arguments": MappingProxyType({"n": 1})}], [CALL]),
        ([{"type": "tool-call", "id": "d", "name": "f"}], [CALL | {"id": "d", "arguments": "{}"}]),
        (
            [{"type": "thinking", "thinking": "Hm", "signature": "s"}, {"type": "redacted_thinking", "data": "x"}],
            [{"type": "reasoning", "text": "Hm", "signature": "s"}, kept({"type": "redacted_thinking", "data": "x"})],
        ),
        (
            {"type": "message", "role": "assistant", "stop_reason": "end_turn", "content": [{"type": "new"}, TEXT]},
            [kept({"type": "new"}), TEXT],
        ),
    ],
)
def test_an_answer_is_taken_as_it_comes_and_its_calls_are_tracked(store, answer, blocks):
    assert stored(store, answer)["message"]["content"] == blocks
    tracked = [event.data["callId"] for event in store.events("s") if event.type == "tool/call"]
    assert tracked == [block["id"] for block in blocks if block["type"] == "tool-call"]


def test_openais_calls_may_be_given_apart(store):
    assert stored(store, None, tool_calls=[FUNCTION])["message"]["content"] == [CALL]


@pytest.mark.parametrize(
    "usage",
    [
        {"inputTokens": 7, "outputTokens": 2, "cacheReadTokens": 3},
        {"prompt_tokens": 10, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 3}},
        {"input_tokens": 10, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 3}},
        {"input_tokens": 7, "output_tokens": 2, "cache_read_input_tokens": 3, "cache_creation_input_tokens": None},
    ],
)
def test_usage_is_counted_in_one_way(store, usage):
    assert stored(store, "Hi", usage=usage)["usage"] == {"inputTokens": 7, "outputTokens": 2, "cacheReadTokens": 3}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda turn: turn.user(["a", {"type": "txet", "text": "b"}]), "block 1 has the type 'txet'"),
        (lambda turn: turn.assistant({"role": "assistant", "content": [{"type": "txet"}]}), "block 0 .* 'txet'"),
        (lambda turn: turn.user([{"type": "text", "txet": "b"}]), r"block 0 \(text\) .* lacks text"),
        (lambda turn: turn.user([{"text": "b"}]), "block 0 is neither"),
        (lambda turn: turn.user([None]), "block 0 is neither"),
        (lambda turn: turn.user([CALL]), "but user messages take"),
        (lambda turn: turn.user([{"type": "image_url", "image_url": {"url": "x"}}]), r"writer\.attach"),
        (lambda turn: turn.user([{"type": "image", "source": {}}]), r"lacks attachment.*writer\.attach"),
        (lambda turn: turn.system([{"type": "reasoning", "text": "b"}]), "but system messages take"),
        (lambda turn: turn.assistant([{"type": "tool_use", "name": "f"}]), r"\(tool_use\) .* lacks id, input"),
        (lambda turn: turn.assistant([{"type": "thinking", "text": "b"}]), "lacks thinking"),
        (lambda turn: turn.assistant({"role": "user", "content": "a"}), "an answer is"),
        (lambda turn: turn.assistant({"choices": [{"message": {}}] * 2}), "2 choices"),
        (lambda turn: turn.assistant({"role": "assistant", "refusal": 5}), "a message is text"),
        (lambda turn: turn.assistant({"role": "assistant", "tool_calls": 5}), "a list of calls"),
        (lambda turn: turn.assistant(tool_calls=FUNCTION), "a list of calls"),
        (lambda turn: turn.assistant(tool_calls=[{"name": "f", "input": {"n": 1}}]), "'input', but no 'arguments'"),
        (lambda turn: turn.assistant([{"type": "tool-call", "name": "f", "args": {}}]), "'args', but no 'arguments'"),
        (lambda turn: turn.assistant("a", usage={"tokens": 3}), "no count of tokens"),
        (lambda turn: turn.assistant("a", usage={"inputTokens": -1, "outputTokens": 0}), "no count of tokens"),
    ],
)
def test_what_is_malformed_is_named_and_nothing_is_written(store, misuse, message):
    with store.create("s") as writer, writer.turn() as turn:
        with pytest.raises(turnlog.InvalidEventError, match=message):
            misuse(turn)
        assert writer.next_seq == 1


@pytest.mark.parametrize(
    "usage",
    [
        {
            "prompt_tokens": 14,
            "completion_tokens": 2,
            "prompt_tokens_details": {"cached_tokens": 3, "cache_write_tokens": 4},
            "completion_tokens_details": {"reasoning_tokens": 1},
        },
        {
            "input_tokens": 7,
            "output_tokens": 2,
            "cache_read_input_tokens": 3,
            "cache_creation_input_tokens": 4,
            "output_tokens_details": {"thinking_tokens": 1},
        },
    ],
)
def test_cache_writes_and_reasoning_are_counted_for_both_apis(store, usage):
    counts = {"inputTokens": 7, "outputTokens": 2, "cacheReadTokens": 3, "cacheWriteTokens": 4, "reasoningTokens": 1}
    assert stored(store, "Hi", usage=usage)["usage"] == counts


def test_a_response_with_incomplete_usage_is_stored_without_it(store, caplog):
    usage = {"prompt_tokens": 3, "completion_tokens": None}
    data = stored(store, {"choices": [{"message": {"role": "assistant", "content": "Hi"}}], "usage": usage})
    assert data["message"]["content"] == [TEXT]
    assert "usage" not in data
    assert "without its usage" in caplog.text
