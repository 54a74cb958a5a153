"""Answers in the forms that real servers and clients give are stored, and sent back without what a client added."""

from typing import get_args

import pytest

import turnlog
from turnlog.conversation import ClaudeEntries, OpenAIItems
from turnlog.conversation.native import other_members
from turnlog.providers import to_anthropic, to_openai, to_responses

CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
TEXT = {"type": "text", "text": "Yes."}
SEARCH = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"type": "search", "query": "q"}}


def message(**members):
    return {"role": "assistant", "content": "Yes.", **members}


def completion(answer, model="acme", **members):
    return {"model": model, "choices": [{"finish_reason": "stop", "message": answer, **members}]}


def sent_back(answer, convert=to_openai, **options):
    with turnlog.open("memory://") as store, store.create("s") as writer, writer.turn() as turn:
        turn.user("Well?")
        turn.assistant(answer)
        request = convert(turn.messages(), **options)
    request = request["messages"] if convert is to_anthropic else request
    return [each for each in request if each.get("role") not in ("user", "tool")]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (completion(message(), seed=2**64 - 1), message()),
        (completion(message(score=float("-inf"))), message(score=None)),
        (completion(message(function_call={"name": "", "arguments": ""})), message()),
        (completion(message(content="", images=[{"url": "u"}])), message(content="", images=[{"url": "u"}])),
        (message(content=[THINKING, TEXT]), message(content=[THINKING, TEXT])),
        (message(model="acme", usage={"prompt_tokens": 1, "completion_tokens": 1}), message()),
        (message(content=[TEXT], id="m", stop_reason="end_turn"), message()),
        (message(content=[TEXT], id="m", source={"kind": "model", "provider": "p", "model": "m"}), message()),
        ({"output": [message(type="message")]}, message()),
    ],
)
def test_what_chat_completions_is_sent(answer, expected):
    assert sent_back(answer) == [expected]


def test_the_output_of_a_response_may_have_only_a_servers_calls():
    run = {"type": "code_interpreter_call", "id": "ci", "code": None, "outputs": None}  # The API requires these nulls.
    assert sent_back([SEARCH, run], to_responses) == [SEARCH, run]


def test_gemini_gets_its_stand_in_for_an_answer_of_an_unknown_model():
    [sent] = sent_back(message(annotations=[], tool_calls=[CALL]), model="gemini-3-pro")
    assert sent["tool_calls"][0]["extra_content"]["google"]["thought_signature"]


def test_openai_is_not_sent_the_reasoning_of_its_open_models():
    assert sent_back(completion(message(reasoning="Hm."), "openai/gpt-oss-120b"), model="gpt-5") == [message()]


def test_an_answer_that_holds_itself_is_refused():
    answer = message(loop=[])
    answer["loop"].append(answer)
    with pytest.raises(turnlog.InvalidEventError, match="nested too deeply"):
        sent_back(answer)


def test_a_servers_nulls_go_back_and_a_clients_do_not():
    types = pytest.importorskip("openai").types
    answer = message(tool_calls=[CALL | {"x": None}], x=None, y={"status": None})
    parsed = types.chat.ChatCompletion.construct(**completion(answer))
    assert sent_back(parsed) == sent_back(parsed.model_dump()) == sent_back(parsed.choices[0].message) == [answer]

    output = [{"type": "reasoning", "id": "rs", "summary": [], "x": None}, SEARCH]
    parsed = types.responses.Response.construct(model="gpt-5", output=output)
    assert sent_back(parsed, to_responses) == sent_back(parsed.output, to_responses) == output
    assert sent_back(parsed.model_dump(), to_responses)[0] == output[0]


def test_an_unknown_block_is_kept_in_the_parts_of_a_clients_response():
    content = [{"type": "brand_new", "x": None}, TEXT | {"x": 1}]
    parsed = pytest.importorskip("anthropic").types.Message.construct(**message(content=content, type="message"))
    assert sent_back(parsed.content, to_anthropic) == [message(content=content)]
    parsed = pytest.importorskip("openai").types.chat.ChatCompletionMessage.construct(**message(content=content))
    assert sent_back(parsed) == [message(content=content)]


def test_every_null_that_the_installed_clients_fill_in_is_known():
    openai, anthropic = pytest.importorskip("openai.types.responses"), pytest.importorskip("anthropic.types.beta")
    from openai.types.chat import ChatCompletionMessage

    def optional_members(kind):
        fields = getattr(kind, "model_fields", {}).items()
        own = {key for name, field in fields if not field.is_required() for key in (name, field.alias or name)}
        return own.union(*map(optional_members, get_args(kind)))

    kinds = ChatCompletionMessage, openai.ResponseOutputItem, openai.ResponseOutputText, anthropic.BetaContentBlock
    required_in_requests = {"code", "outputs", "result"}
    nulls = dict.fromkeys(set().union(*map(optional_members, kinds)))
    assert other_members(nulls).keys() == required_in_requests


@pytest.mark.parametrize("members", [{}, {"async": True}])
def test_a_dumped_call_goes_back_with_the_apis_names(members):
    call = {"type": "function_call", "id": "fc", "call_id": "c", "name": "f", "arguments": "{}", **members}
    parsed = pytest.importorskip("openai.types.responses").Response.construct(model="gpt-5", output=[call])
    assert sent_back(parsed.model_dump(), to_responses)[0] == call


def test_kimi_gets_an_id_in_its_own_form_for_a_call_without_one():
    [sent] = sent_back([{"type": "tool-call", "name": "f"}], model="kimi-k2")
    assert sent["tool_calls"][0]["id"] == "functions.f:0"


def messages_of(event_type, payload):
    with turnlog.open("memory://") as store, store.create("s") as writer:
        writer.append(event_type, payload)
        return store.messages("s")


def test_a_document_in_a_claude_transcript_is_named_to_other_apis():
    document = {"type": "document", "title": "a.pdf", "source": {"type": "url", "url": "u"}}
    messages = messages_of(ClaudeEntries.ENTRIES, {"entries": [{"type": "user", "message": {"content": [document]}}]})
    assert to_anthropic(messages)["messages"] == [{"role": "user", "content": [document]}]
    assert to_openai(messages) == to_responses(messages) == [{"role": "user", "content": "[Attached file: a.pdf]"}]


def test_what_the_agents_sdk_has_compacted_goes_back_to_the_responses_api():
    items = [{"type": "compaction", "id": "c", "encrypted_content": "e"}, {"role": "user", "content": "Well?"}]
    messages = messages_of(OpenAIItems.ITEMS, {"items": items})
    assert (to_responses(messages), to_openai(messages)) == (items, items[1:])


def test_the_agents_sdks_phases_namespaces_and_custom_calls_go_back_to_the_responses_api():
    said = {"role": "assistant", "content": "I will look.", "phase": "commentary"}
    calls = [
        {"type": "function_call", "call_id": "a", "namespace": "crm", "name": "find", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "run", "input": "ls"},
    ]
    outputs = [{"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Done"} for call in calls]
    stored = said | {"type": "message", "id": "m", "content": [{"type": "output_text", "text": said["content"]}]}
    messages = messages_of(OpenAIItems.ITEMS, {"items": [stored, *(call | {"id": "i"} for call in calls), *outputs]})
    assert to_responses(messages) == [said, *calls, *outputs]
    [answer, *_] = to_openai(messages)
    assert answer.keys() == {"role", "content", "tool_calls"}
    assert [call.keys() for call in answer["tool_calls"]] == [{"id", "type", "function"}] * 2


def test_a_message_in_a_response_that_is_not_the_models_is_not_its_text():
    item = {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]}
    assert sent_back({"output": [item, message(type="message")]}) == [message()]
    assert sent_back({"output": [item]}, to_responses) == [item]


def test_an_image_of_a_type_that_claude_refuses_is_a_note():
    item = {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/heic;base64,QUJD"}]}
    messages = messages_of(OpenAIItems.ITEMS, {"items": [item]})
    assert to_anthropic(messages)["messages"][0]["content"] == [
        {"type": "text", "text": "[An image is left out here.]"}
    ]
    assert "QUJD" in str(to_openai(messages))


def test_the_stored_form_of_a_long_integer_never_changes():
    source = {"kind": "model", "native": {"openai": {"seed": {"$integer": "18446744073709551615"}}}}
    assert to_openai([message(content=[TEXT], source=source)]) == [message(seed=2**64 - 1)]
