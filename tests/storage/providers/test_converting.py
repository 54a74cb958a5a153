"""`to_openai` and `to_anthropic`: each documented rule, and that any history passes both APIs' own rules."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import turnlog
from tests.support.model_rules import BadRequest, check_anthropic, check_openai
from turnlog.providers import to_anthropic, to_openai

IMAGE = {"type": "image", "attachment": {"attachmentId": "sha256:" + "0" * 64, "mediaType": "image/png"}}
OPENAI_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5H"}}
ANTHROPIC_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "UE5H"}}


def read(block):
    return b"PNG"


def text(words):
    return {"type": "text", "text": words}


def call(call_id, name="f", arguments="{}"):
    return {"type": "tool-call", "id": call_id, "name": name, "arguments": arguments}


def message(role, *blocks):
    return {"role": role, "content": [text(block) if isinstance(block, str) else block for block in blocks]}


def result(call_id, *blocks, is_error=False):
    return message("tool", *blocks) | {"toolCallId": call_id, "isError": is_error}


def function(call_id, arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def use(call_id, **arguments):
    return {"type": "tool_use", "id": call_id, "name": "f", "input": arguments}


HISTORY = [
    message("system", "Be brief."),
    message("user", "Look.", IMAGE),
    message(
        "assistant", {"type": "reasoning", "text": "Hm.", "signature": "s"}, "Both.", call("a", arguments='{"n": 1}')
    ),
    message("assistant", call("b")),
    message("developer", "Hurry.", {"type": "tool-addition", "toolName": "g"}),
    result("b", "No file", is_error=True),
    result("a", "Here:", IMAGE),
    message("assistant", {"type": "reasoning", "text": "Unsigned."}, "Done."),
    message("user", "Thanks."),
]


def test_a_history_for_openai():
    assert to_openai(HISTORY, read) == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [text("Look."), OPENAI_IMAGE]},
        {"role": "assistant", "content": "Both.", "tool_calls": [function("a", '{"n": 1}'), function("b")]},
        {"role": "tool", "tool_call_id": "a", "content": "Here:\n[An image, which is in the next user message.]"},
        {"role": "tool", "tool_call_id": "b", "content": "The tool call failed.\nNo file"},
        {"role": "user", "content": [text("[From the result of a:]"), OPENAI_IMAGE]},
        {"role": "system", "content": "Hurry."},
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Thanks."},
    ]


def test_a_history_for_anthropic():
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": [text("No file")], "is_error": True},
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Here:"), ANTHROPIC_IMAGE]},
    ]
    assert to_anthropic(HISTORY, read, model="claude-opus-4-5") == {
        "system": "Be brief.\n\nHurry.",
        "messages": [
            message("user", "Look.", ANTHROPIC_IMAGE),
            message("assistant", thinking, "Both.", use("a", n=1), use("b")),
            message("user", *results),
            message("assistant", "Done."),
            message("user", "Thanks."),
        ],
    }


@pytest.mark.parametrize("convert", [to_openai, to_anthropic])
def test_an_image_is_never_left_out_by_accident(convert):
    with pytest.raises(turnlog.ConfigError, match=r"store\.read_attachment"):
        convert(HISTORY)
    left_out = convert([message("user", "[An image is left out here.]")])
    assert convert([message("user", IMAGE)], images=False) == left_out
    assert convert([message("user", IMAGE | {"offloaded": True})]) == left_out


def test_an_image_by_url_needs_no_store():
    said = [
        message("user", *({"type": "image", "url": it} for it in ("data:image/png;base64,UE5H", "https://a.test/b")))
    ]
    assert to_openai(said)[0]["content"][0] == OPENAI_IMAGE
    by_url = {"type": "image", "source": {"type": "url", "url": "https://a.test/b"}}
    assert to_anthropic(said)["messages"][0]["content"] == [ANTHROPIC_IMAGE, by_url]


def test_half_a_pair_is_completed_or_becomes_text():
    assert to_openai([result("gone", "42"), message("assistant", call("a"))]) == [
        {"role": "user", "content": "[The result of an earlier tool call:]\n\n42"},
        {"role": "assistant", "content": None, "tool_calls": [function("a")]},
        {
            "role": "tool",
            "tool_call_id": "a",
            "content": "The tool call failed.\nNo result was recorded for this call.",
        },
    ]


def test_a_repeated_id_is_replaced_in_the_same_way_as_the_history_grows():
    exchange = [message("assistant", call("a")), result("a", "done")]
    shorter, longer = to_openai(exchange * 2), to_openai(exchange * 3)
    assert longer[:4] == shorter
    assert len({each["tool_call_id"] for each in longer[1::2]}) == 3


def test_what_only_anthropic_takes_back():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    blocks = [{"type": "reasoning", "text": "", "anthropic": {"type": "redacted_thinking", "data": "xyz"}}]
    blocks += [
        {"type": "opaque", "format": owner, "value": search | {"caller": None}} for owner in ("anthropic", "acme")
    ]
    said = [message("assistant", *blocks, call("a", arguments='{"cut": "sh'))]
    assert to_anthropic(said)["messages"][:2] == [
        message("user", "[Earlier messages are left out.]"),
        message("assistant", {"type": "redacted_thinking", "data": "xyz"}, search, use("a", arguments='{"cut": "sh')),
    ]
    assert to_openai(said)[0]["content"] is None


_TEXTS = st.sampled_from(["", " \n", "Hi ", "\ud83d", "文"])
_IDS = st.sampled_from(["a", "b", "functions.f:0", "x" * 50, "\ud83d"])
_ARGUMENTS = st.sampled_from(["", "{}", "[1]", "{", '{"a": NaN}', '{"a": "\\ud83d"}', "[" * 2000, {"a": 1}, None])
_BLOCKS = st.one_of(
    st.builds(text, _TEXTS),
    st.builds(call, _IDS, st.sampled_from(["f", "", "a.b/c", "n" * 99, None]), _ARGUMENTS),
    st.fixed_dictionaries({"type": st.just("reasoning"), "text": _TEXTS}, optional={"signature": st.just("s")}),
    st.sampled_from([IMAGE, {"type": "image"}, {"type": "file"}, {"type": "text", "text": 7}, {"type": []}, {}, None]),
)
_MESSAGES = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["system", "developer", "user", "assistant", "assistant", "tool", "tool"]),
        "content": st.lists(_BLOCKS, max_size=3),
        "toolCallId": _IDS,
        "isError": st.booleans(),
    }
)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(_MESSAGES, max_size=8))
def test_any_history_passes_both_apis_rules_and_is_left_unchanged(messages):
    messages = [message("user", "Hello"), *messages]
    before = copy.deepcopy(messages)
    check_openai(to_openai(messages, read))
    check_anthropic(to_anthropic(messages, read))
    assert messages == before


def test_the_rules_refuse_a_call_that_is_parted_from_its_result():
    for at in (2, 3):
        messages, request = to_openai(HISTORY, read), to_anthropic(HISTORY, read)
        del messages[at], request["messages"][at - 1]["content"][-1]
        with pytest.raises(BadRequest, match="tool"):
            check_openai(messages)
        with pytest.raises(BadRequest, match="tool_result"):
            check_anthropic(request)


@pytest.mark.slow
@pytest.mark.parametrize("group", ["recorded", "upstream", "rules", "stuck"])
def test_every_session_of_the_corpus_that_opens_passes_both_apis_rules(corpus, group):
    count = 0
    for case in sorted(path for path in (corpus / group).iterdir() if path.is_dir()):
        with turnlog.open(case) as store:
            for info in store.list():
                try:
                    messages = [*store.read(info.id).messages(), message("user", "Go on.")]
                except (turnlog.CorruptLogError, turnlog.UnsupportedFormatError):
                    continue
                for_openai, for_anthropic = to_openai(messages, read), to_anthropic(messages, read)
                check_openai(for_openai)
                check_anthropic(for_anthropic)
                answers = [each["content"] for each in messages if each["role"] == "assistant"]
                calls = sum(block.get("type") == "tool-call" for blocks in answers for block in blocks)
                assert sum(each["role"] == "tool" for each in for_openai) == calls, case.name
                count += 1
    assert count


@pytest.mark.parametrize("convert", [to_openai, to_anthropic])
@pytest.mark.parametrize(
    "foreign",
    [
        {"role": "user", "content": "Hi"},
        message("usr", "Hi"),
        message("tool", "Hi") | {"tool_call_id": "a"},
        "Hi",
        message("user", *({"type": "tool_result", "tool_use_id": each, "content": "Done."} for each in "ab")),
        message("assistant", use("a")),
        message("assistant", "Hi") | {"tool_calls": [function("a")]},
        message("user", OPENAI_IMAGE),
        message("user", ANTHROPIC_IMAGE),
        message("user", {"type": "input_text", "text": "Hi"}),
    ],
)
def test_a_message_of_another_shape_is_refused_and_not_left_out(convert, foreign):
    with pytest.raises(turnlog.InvalidEventError, match="shape of a session's message"):
        convert([message("user", "Hello"), foreign])


def test_a_block_that_is_sent_back_has_no_half_of_a_surrogate_pair():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "a\ud83d"}}
    request = to_anthropic([message("assistant", {"type": "reasoning", "text": "", "anthropic": search})])
    assert request["messages"][-1]["content"] == [search | {"input": {"query": "a\ufffd"}}]
