"""The documented rules that depend on the model, or on what a particular answer holds."""

import json

import pytest

import turnlog
from tests.storage.providers.test_converting import IMAGE, call, message, read, result, text
from tests.support.model_rules import check_responses
from turnlog.providers import to_anthropic, to_openai, to_responses

THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}
MARK = {"cache_control": {"type": "ephemeral"}}


def from_messages_api(*content, model="claude-opus-5-5", stop="end_turn"):
    return {"type": "message", "role": "assistant", "model": model, "content": list(content), "stop_reason": stop}


def completion(model, **members):
    return {"model": model, "choices": [{"message": {"role": "assistant", "content": "Yes."} | members}]}


@pytest.fixture
def after(folder):
    """`after(*answers)` gives the messages of a conversation with these answers."""

    def converse(*answers):
        with folder.create() as writer, writer.turn() as turn:
            for answer in answers:
                turn.user("Go on.")
                for call_id in turn.assistant(answer):
                    turn.tool_result(call_id, "Done.")
            turn.user("Thanks.")
            return turn.messages()

    return converse


def test_only_a_vendors_own_models_are_sent_its_reasoning(after):
    def sent(model):
        return [each["thought"] for each in to_openai(messages, model=model) if "thought" in each]

    messages = after(*(completion(model, thought=model) for model in ("glm-4", "z/acme-1", "other-1", "acme-2")))
    assert sent(None) == sent("my-alias") == ["z/acme-1", "acme-2"]
    assert (sent("GLM-5"), sent("gpt-5")) == (["glm-4"], [])


def test_reasoning_that_deepseek_demands_is_sent_only_to_its_own_api():
    answer = message("assistant", {"type": "reasoning", "text": "Hm."}, call("a"))
    assert to_openai([answer], model="deepseek-v4")[0]["reasoning_content"] == "Hm."
    for model in ("deepseek-r1-distill-llama-70b", "deepseek-ai/DeepSeek-V4", "gpt-5"):
        assert "reasoning_content" not in to_openai([answer], model=model)[0]


def test_answers_in_a_row_keep_the_reasoning_of_both(folder):
    with folder.create("s") as writer, writer.turn() as turn:
        for thought in ("One.", "Two."):
            turn.assistant(completion("glm-5", reasoning_content=thought))
        assert to_openai(turn.messages()) == [
            {"role": "assistant", "content": "Yes.\n\nYes.", "reasoning_content": "One.\n\nTwo."}
        ]


def test_a_call_without_a_name_or_of_an_unknown_kind_does_not_cost_the_answer(after):
    calls = [{"id": 1, "type": "function", "function": {"arguments": "{"}}, {"id": "b", "type": "new", "new": {"a": 1}}]
    [_, answer, *results, _] = to_openai(after(completion("m", tool_calls=calls)))
    assert [each["function"]["name"] for each in answer["tool_calls"]] == ["unknown", "unknown"]
    assert answer["tool_calls"][1]["new"] == {"a": 1}
    assert [each["tool_call_id"] for each in results] == ["1", "b"]


@pytest.mark.parametrize("stop", ["schema_enforcement_failed", "refusal"])
def test_a_void_answer_is_an_attempt_and_its_calls_are_not_run(folder, stop):
    answer = from_messages_api({"type": "tool_use", "id": "t", "name": "rm", "input": {}}, stop=stop)
    with folder.create("s") as writer, writer.turn() as turn:
        turn.user("Clean up.")
        assert turn.assistant(answer) == turn.pending_calls() == []
        with turn.stream() as stream:
            stream.finish(answer)
        assert len(turn.messages()) == 1
    attempts = [json.dumps(event.data) for event in folder.events("s") if event.type == "assistant/attempt"]
    assert [stop in each and '"rm"' in each for each in attempts] == [True, True]


def test_thinking_can_be_left_out(after):
    messages = after(from_messages_api(THINKING, text("Yes.")))
    assert "SIGNED" in str(to_anthropic(messages)) and "SIGNED" not in str(to_anthropic(messages, thinking=False))
    messages = after(completion("claude-opus-5-5", thinking_blocks=[THINKING]))
    assert "SIGNED" in str(to_openai(messages)) and "SIGNED" not in str(to_openai(messages, thinking=False))


@pytest.mark.parametrize("change", ["nothing", "prompt", "compaction", "window"])
def test_a_signed_answer_from_before_checksums(folder, change):
    with folder.create("s") as writer, writer.turn(system="Old.") as turn:
        turn.user("One")
        turn.user("Two")
        answer = message("assistant", {"type": "reasoning", "text": "Hm.", "signature": "SIGNED"}, "Yes.")
        answer |= {"id": "a", "source": {"kind": "model", "provider": "anthropic", "model": "claude-opus-5-5"}}
        writer.append("assistant/message", {"turn": 1, "step": 1, "message": answer, "stream": []})
    with folder.resume("s") as writer, writer.turn(system="New." if change == "prompt" else None) as turn:
        turn.user("Three")
        if change == "compaction":
            writer.compact("A summary.", keep_last=3)
        messages = turn.messages(last=3 if change == "window" else None)
    assert ("SIGNED" in str(to_anthropic(messages))) == (change == "nothing")
    assert "SIGNED" in str(to_anthropic(messages, model="claude-opus-4-5"))


def test_what_a_declining_model_gave_is_left_out(after):
    def search(number):
        return {"type": "server_tool_use", "id": f"s{number}", "name": "web_search", "input": {}}

    use = {"type": "tool_use", "id": "t", "name": "rm", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
    kept = [text("Sure, "), search(1), found, {"type": "fallback", "from": {"model": "a"}}, THINKING, text("here.")]
    answer = from_messages_api(THINKING, {"type": "connector_text", "text": "So"}, use, search(2), *kept)
    assert to_anthropic(after(answer)[:-1])["messages"][1:] == [{"role": "assistant", "content": kept}]


def test_a_cited_answer_reads_the_same_through_every_api(after):
    of_document = {"type": "char_location", "document_index": 0}
    pieces = [text("It ") | {"citations": [of_document]}, text("rains."), text("\n\n"), text("Really.")]
    messages = after(from_messages_api(*pieces))
    assert to_anthropic(messages)["messages"][1]["content"] == [text("It "), text("rains."), text("\n\nReally.")]
    for convert in (to_openai, to_responses):
        assert convert(messages, model="gpt-5")[1]["content"] == "It rains.\n\nReally."


def test_marks_for_the_cache():
    said = [message("system", text("Prompt") | MARK), *(message("user", text(str(n)) | MARK) for n in range(4))]
    said += [message("assistant", call("a")), result("a", text("Done.") | MARK)]
    request = to_anthropic(said)
    assert request["system"] == [text("Prompt") | MARK]
    assert request["messages"][0]["content"] == [text("0"), text("1"), text("2") | MARK, text("3") | MARK]
    assert request["messages"][-1]["content"] == [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Done.")], **MARK}
    ]
    assert to_openai(said, model="claude-opus-5-5")[0]["content"] == [text("Prompt") | MARK]
    assert "cache_control" not in str(to_openai(said, model="gpt-5"))


@pytest.mark.parametrize(
    ("count", "side", "size", "sent"),
    [
        (1, 8000, 9, 1),
        (1, 8001, 9, 0),
        (1, 9, 4 * 10**6, 0),
        (101, 2000, 9, 100),
        (21, 2001, 9, 20),
        (9, 9, 3 * 10**6, 7),
    ],
)
def test_the_oldest_images_beyond_anthropics_limits_become_notes(count, side, size, sent):
    attachment = IMAGE["attachment"] | {"width": 1, "height": side, "bytes": size}
    [said] = to_anthropic([message("user", IMAGE | {"attachment": attachment}) for _ in range(count)], read)["messages"]
    assert [block["type"] for block in said["content"]] == ["text"] * (count - sent) + ["image"] * sent


@pytest.mark.parametrize(
    ("convert", "model", "roles"),
    [
        (to_anthropic, "claude-opus-5-5", ["user", "assistant", "user", "system"]),
        (to_anthropic, "claude-opus-4-5", ["user", "assistant", "user"]),
        (to_openai, "gpt-5", ["system", "user", "assistant", "system", "system", "user"]),
        (to_openai, "qwen3", ["system", "user", "assistant", "user", "user", "user"]),
        (to_openai, "gemma-3", ["system", "user", "assistant", "user"]),
        (to_responses, "gpt-5", ["system", "user", "assistant", "system", "system", "user"]),
    ],
)
def test_changed_sections_and_developer_messages_reach_the_model_in_order(convert, model, roles):
    sections = [{"name": "tone", "state": "active", "order": 1, "contentIndex": 1, "noticeIndex": [0]}]
    said = [
        message("system", "Be formal.", ""),
        message("user", "Hello."),
        message("assistant", "Good day."),
        message("system", "The old tone is void.", "Be casual.") | {"source": {"sections": sections}},
        message("developer", "Hurry."),
        message("user", "Hi."),
    ]
    request = convert(said, model=model)
    assert [each["role"] for each in (request["messages"] if convert is to_anthropic else request)] == roles
    places = [json.dumps(request).index(words) for words in ("Be formal.", "is void.", "Be casual.", "Hurry.")]
    assert places == sorted(places)


@pytest.mark.parametrize("convert", [to_openai, to_responses])
@pytest.mark.parametrize(
    ("history", "needing"),
    [
        ([message("assistant", "Welcome."), message("user", "Hi.")], ["gemma-3"]),
        ([message("assistant", call("a")), result("a", "Done."), message("user", "Hi.")], ["gemini-3", "gemma-3"]),
        ([message("assistant", call("a")), result("a", "Done.")], ["gemini-3", "gemma-3", "qwen3.5"]),
        ([message("user", "Hi."), message("assistant", call("a")), result("a", "Done.")], []),
    ],
)
def test_a_note_stands_for_the_user_only_where_the_model_needs_one(convert, history, needing):
    note = {"role": "user", "content": "[Earlier messages are left out.]"}
    models, said = ("gemini-3", "gemma-3", "gpt-5", "qwen3.5"), [message("system", "Be brief."), *history]
    assert [model for model in models if convert(said, model=model)[1] == note] == needing


@pytest.mark.parametrize(("convert", "key"), [(to_openai, "tool_call_id"), (to_responses, "call_id")])
@pytest.mark.parametrize(("model", "order"), [("qwen3", "abc"), ("gemini-3", "abc"), (None, "abc"), ("claude", "cba")])
def test_results_come_in_the_order_of_their_calls_unless_the_model_has_signed_another(convert, key, model, order):
    said = [message("user", "Go."), message("assistant", *map(call, "abc")), result("c", "C"), result("b", "B")]
    assert "".join(each[key] for each in convert(said, model=model)[-3:]) == order


def test_a_message_of_results_is_refused_with_the_way_to_record_them(folder):
    uses = [{"type": "tool_use", "id": each, "name": "f", "input": {}} for each in "ab"]
    with folder.create("s") as writer, writer.turn() as turn:
        ids = turn.assistant(from_messages_api(*uses))
        with pytest.raises(turnlog.InvalidEventError, match=r"block 0 has the type 'tool_result'.*turn\.tool_result"):
            turn.user([{"type": "tool_result", "tool_use_id": each, "content": "Done."} for each in ids])
        assert [each["id"] for each in turn.pending_calls()] == ids


@pytest.mark.parametrize("signature", [{}, {"signature": ""}])
@pytest.mark.parametrize(("model", "is_sent"), [("deepseek-v4", True), ("claude-opus-4-5", False), ("alias", False)])
def test_thinking_that_came_without_a_signature_goes_back_to_a_vendor_that_needs_none(after, signature, model, is_sent):
    thinking = {"type": "thinking", "thinking": "Hm.", **signature}
    messages = after(from_messages_api(thinking, text("Yes."), model=model))
    assert to_anthropic(messages)["messages"][1]["content"] == [thinking] * is_sent + [text("Yes.")]
    assert json.dumps(messages).count("Hm.") == 1


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ({"choices": [{"index": 0, "finish_reason": "content_filter"}]}, "content_filter"),
        ({"choices": [{"message": None, "finish_reason": "length"}]}, "length"),
        ({"object": "response", "status": "failed", "output": None}, "failed"),
    ],
)
def test_a_response_without_content_is_stored_with_its_reason(folder, answer, reason):
    with folder.create("s") as writer, writer.turn() as turn:
        assert turn.assistant(answer) == []
    [stored] = [event.data["message"] for event in folder.events("s") if event.type == "assistant/message"]
    assert (stored["content"], stored["source"]["stopReason"]) == ([], reason)


def test_a_number_that_no_client_can_encode_is_sent_as_null():
    request = to_anthropic([message("assistant", call("a", arguments='{"n": [1e999, 1.5]}'))])
    assert request["messages"][1]["content"][0]["input"] == {"n": [None, 1.5]}


def reasoning_item(number):
    summary = [{"type": "summary_text", "text": f"Thought {number}."}]
    return {"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": "SIGNED"}


def message_item(number):
    content = [{"type": "output_text", "text": "Yes."}]
    return {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content}


@pytest.mark.parametrize(
    ("outputs", "secret", "ids"),
    [
        ([[reasoning_item(1), {"type": "computer_call", "id": "cu_1", "call_id": "c", "action": {}}]], None, []),
        ([[reasoning_item(1)], [reasoning_item(2), message_item(2)]], None, ["rs_2", "msg_2"]),
        ([[reasoning_item(1), message_item(1), reasoning_item(2), message_item(2)]], "Thought 2", []),
    ],
    ids=["a call without its screenshot", "asked again after a cut-off", "one of two redacted"],
)
def test_reasoning_is_never_sent_without_the_item_that_followed_it(folder, outputs, secret, ids):
    with folder.create("s") as writer, writer.turn() as turn:
        turn.user("Go.")
        for output in outputs:
            turn.assistant({"model": "gpt-5", "output": output})
    if secret:
        turnlog.redact(folder, [secret])
    request = to_responses(folder.messages("s"))
    check_responses(request)
    assert [item["id"] for item in request if "id" in item] == ids
