"""What `responses.compact` gives replaces the history for its own API, and is nobody's words anywhere else."""

import asyncio

import pytest

import turnlog
import turnlog.aio
from turnlog.providers import to_anthropic, to_openai, to_responses

QUESTION = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Is sk-4f9X a key?"}]}
CALL = {"type": "function_call", "id": "fc", "call_id": "c", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "c", "output": "It is."}
SUMMARY = {"type": "compaction", "id": "cmp", "encrypted_content": "e"}
HISTORY = [QUESTION, CALL, OUTPUT, SUMMARY]
PROMPT, NEXT = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "And now?"}
EARLIER = [PROMPT, {"role": "user", "content": "Is sk-4f9X a key?"}, {"role": "assistant", "content": "Yes."}]


def compacted(output=HISTORY):
    return {"object": "response.compaction", "output": output, "usage": {"input_tokens": 9, "output_tokens": 2}}


def write(store, *compactions):
    with store.create("s") as writer, writer.turn(system="Be brief.") as turn:
        turn.user("Is sk-4f9X a key?")
        turn.assistant("Yes.", model="gpt-5")
        for compaction in compactions:
            assert turn.assistant(compaction) == []
        turn.user("And now?")
    return store.messages("s")


@pytest.mark.parametrize("given", [compacted(), HISTORY], ids=["response", "output"])
def test_it_stands_for_all_before_it_but_the_prompt(store, given):
    assert to_responses(write(store, given)) == [PROMPT, *HISTORY, NEXT]
    store.fork("s", child_id="fork")
    assert to_responses(store.messages("fork")) == [PROMPT, *HISTORY, NEXT]


@pytest.mark.parametrize("part", [lambda it: it, lambda it: it.output, lambda it: it.model_dump(warnings=False)])
def test_the_clients_object_is_taken(store, part):
    response = pytest.importorskip("openai.types.responses").CompactedResponse.construct(**compacted())
    assert to_responses(write(store, part(response))) == [PROMPT, *HISTORY, NEXT]


def test_the_latest_counts_even_if_it_keeps_no_message(store):
    assert to_responses(write(store, compacted(), compacted([SUMMARY]))) == [PROMPT, SUMMARY, NEXT]


def test_a_prompt_that_it_has_kept_gives_way_to_the_one_in_force(store):
    write(store, compacted([PROMPT, *HISTORY]))
    with store.resume("s") as writer, writer.turn(system="Be kind.") as turn:
        assert to_responses(turn.messages()) == [PROMPT | {"content": "Be kind."}, *HISTORY, NEXT]


def test_other_apis_and_vendors_get_the_conversation_as_it_was(store):
    messages = write(store, compacted())
    assert to_openai(messages) == to_responses(messages, model="grok-4") == [*EARLIER, NEXT]
    texts = [block["text"] for message in to_anthropic(messages)["messages"] for block in message["content"]]
    assert texts == ["Is sk-4f9X a key?", "Yes.", "And now?"]


def test_the_transcript_has_each_text_once(store):
    write(store, compacted())
    said = [(each["role"], block["text"]) for each in store.transcript("s") for block in each["content"]]
    assert [each for each in said if each[1]] == [(each["role"], each["content"]) for each in [*EARLIER[1:], NEXT]]


def test_a_summary_of_a_redacted_text_is_no_longer_sent(store):
    write(store, compacted())
    assert turnlog.redact(store, ["sk-4f9X"]).ok
    question = {"role": "user", "content": "Is [redacted] a key?"}
    assert to_responses(store.messages("s")) == [PROMPT, question, EARLIER[2], NEXT]


def test_it_holds_in_a_scoped_store_after_a_reopen_and_in_a_copy(any_location, tmp_path):
    owner, expected = {"user": "7"}, [PROMPT, *HISTORY, NEXT]
    with turnlog.open(any_location) as store:
        write(store.scoped(owner), compacted())

    async def reopened():
        async with await turnlog.aio.open(any_location) as store:
            return await store.scoped(owner).messages("s")

    assert to_responses(asyncio.run(reopened())) == expected
    with turnlog.open(any_location) as store, turnlog.open(tmp_path / "copy.db") as copy:
        with store.resume("s") as writer, writer.turn() as turn:
            assert to_responses(turn.messages(last=3)) == expected
        assert turnlog.copy(store.scoped(owner), copy).ok
        assert store.delete("s") == ["s"]
        assert to_responses(copy.scoped(owner).messages("s")) == expected


def test_the_stored_form_never_changes():
    native = {"responses": {"type": "response.compaction", "output": HISTORY}}
    stored = {"role": "assistant", "content": [{"type": "reasoning", "text": "", "native": native}]}
    assert to_responses([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, stored]) == HISTORY
