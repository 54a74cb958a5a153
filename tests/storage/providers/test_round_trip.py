"""Whatever an answer holds goes back to its API as it came, wherever the session has been in between."""

import json
import random
import shutil
from pathlib import Path

import pytest

import turnlog
from tests.support import harness
from turnlog.providers import to_anthropic, to_openai, to_responses
from turnlog.providers.entries import well_formed_copy

TEXTS = ["Plain.", 'Quoted "文" 😀', "Two\n\nparagraphs", "A text that is longer than the shortest part", "assistant"]


class Answers:
    """Makes each API's answers, with unknown members at every level. Each comes with what must be sent back."""

    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0

    def value(self, depth=0):
        scalars = [*TEXTS, "", 0, -7, 1.5, True, False, None, None, 2**64, -(2**53)]
        scalars += [{"$text": []}, {"$text": [0, 2]}, {"$text": {"$text": []}}]
        values = [self.value(depth + 1) for _ in range(self.random.randrange(3) if depth < 2 else 0)]
        containers = [[*values, None], {f"k{at}": each for at, each in enumerate([*values, None])}, [], {}]
        return self.random.choice(scalars + containers * 2)

    def object(self, **members):
        return members | {f"x_{self.random.randrange(99)}": self.value() for _ in range(self.random.randrange(1, 3))}

    def text(self):
        return self.random.choice(TEXTS)

    def id(self):
        self.count += 1
        return f"id_{self.count}"

    def some(self, *makers):
        return [self.random.choice(makers)() for _ in range(self.random.randrange(4))]

    def chat(self):
        new, text, thought = self.object, self.text, self.text()
        calls = self.some(
            lambda: new(id=f"f.{self.id()}:0", type="function", function=new(name="f", arguments='{ "a":1}')),
            lambda: new(id=self.id(), type="custom", custom=new(name="sql", input=text())),
        )
        parts = [
            *self.some(lambda: new(type="thinking", thinking=[new(type="text", text=text())]), lambda: new(type="new")),
            new(type="text", text=text()),
        ]
        message = new(role="assistant", content=self.random.choice([text(), parts, *([None, ""] if calls else ())]))
        message |= {"tool_calls": calls} if calls else {}
        message |= self.random.choice(
            [{}, {"reasoning_content": ""}, {"reasoning": thought, "details": [new(text=thought, signature="s")]}]
        )
        choice = new(index=0, finish_reason="stop", message=message)
        usage = new(prompt_tokens=1, completion_tokens=2)
        return new(model="acme-1", choices=[choice], usage=usage), [message]

    def messages(self):
        new, text = self.object, self.text
        content = self.some(
            lambda: new(type="thinking", thinking=text(), signature=self.id()),
            lambda: new(type="redacted_thinking", data=self.id()),
            lambda: new(type="text", text=text(), citations=[new(type="web_search_result_location", title=None)]),
            lambda: new(type="brand_new", nested=new()),
        )
        search = self.id()
        content += [new(type="server_tool_use", id=search), new(type="web_search_tool_result", tool_use_id=search)]
        content += [new(type="text", text=text())]
        content += self.some(lambda: new(type="tool_use", id=self.id(), name="f", input=new()))
        usage = new(input_tokens=1, output_tokens=2)
        response = new(type="message", role="assistant", model="claude-opus-5-5", stop_reason="end_turn", usage=usage)
        return response | {"content": content}, [{"role": "assistant", "content": content}]

    def responses(self):
        new, text = self.object, self.text

        def message():
            parts = self.some(lambda: new(type="refusal", refusal=text()), lambda: new(type="new"))
            parts.append(new(type="output_text", text=text(), annotations=[new(type="url_citation")], logprobs=[]))
            return new(type="message", id=self.id(), role="assistant", content=parts)

        def reasoning():
            summary = self.some(lambda: new(type="summary_text", text=text()))
            return new(type="reasoning", id=self.id(), summary=summary, encrypted_content=self.id())

        output = [*self.some(message, reasoning, lambda: new(type="web_search_call", action=new())), message()]
        output += self.some(
            lambda: new(type="function_call", id=self.id(), call_id=self.id(), name="f", arguments='{ "a":1}'),
            lambda: new(type="custom_tool_call", call_id=self.id(), name="sql", input=text()),
            lambda: new(type="shell_call", id=self.id(), call_id=self.id(), action=new(commands=["ls"])),
        )
        usage = new(input_tokens=1, output_tokens=2, input_tokens_details=new())
        return new(model="gpt-5", status="completed", output=output, usage=usage), output


def sent_back(api, messages):
    """What the request holds of the model's answers."""
    if api == "responses":
        items = to_responses(messages)
        return [it for it in items if it.get("role") != "user" and not it.get("type", "").endswith("_output")]
    request = to_openai(messages) if api == "chat" else to_anthropic(messages)["messages"]
    return [message for message in request if message["role"] == "assistant"]


def converse(store, session_id, responses, *, is_streamed=False, **header):
    with store.create(session_id, exist_ok=True, **header) as writer, writer.turn() as turn:
        for response in responses:
            turn.user("Go on.")
            if is_streamed:
                with turn.stream() as stream:
                    stream.text(TEXTS[0])
                    stream.finish(response)
            else:
                turn.assistant(response)
            for call in turn.pending_calls():
                turn.tool_result(call["id"], "Done.")
        turn.user("Thanks.")


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_unknown_members_at_every_level_come_back_after_a_reopen_a_fork_and_a_copy(tmp_path, api):
    cases = {}
    with turnlog.open(tmp_path / "sessions") as store:
        for seed in range(12):
            make = getattr(Answers(seed), api)
            cases[f"s{seed}"] = [make() for _ in range(8)]
            converse(store, f"s{seed}", [response for response, _ in cases[f"s{seed}"]], is_streamed=seed % 3 == 0)
    with turnlog.open(tmp_path / "sessions") as store, turnlog.open(tmp_path / "copy.db") as copy:
        for name in cases:
            store.fork(name, child_id=f"{name}-fork")
        assert turnlog.copy(store, copy).ok
        for name, answers in cases.items():
            for messages in (store.messages(name), store.messages(f"{name}-fork"), copy.messages(f"{name}-fork")):
                assert sent_back(api, messages) == [each for _, expected in answers for each in expected], name
                stored = [message["source"]["response"] for message in messages if message["role"] == "assistant"]
                for kept, (response, _) in zip(stored, answers, strict=True):
                    kept = well_formed_copy(kept)
                    assert all(kept[key] == response[key] for key in response if key.startswith(("x_", "usage")))


THOUGHT, WORDS = "First I think.", "Then I speak."
CHAT = {
    "id": "c1",
    "model": "google/gemini-3",
    "choices": [
        {
            "finish_reason": "tool_calls",
            "logprobs": {"content": [{"token": WORDS}]},
            "message": {
                "role": "assistant",
                "content": WORDS,
                "reasoning": THOUGHT,
                "reasoning_details": [{"type": "reasoning.text", "text": THOUGHT, "signature": "chat-signature"}],
                "annotations": [{"type": "url_citation"}],
                "tool_calls": [
                    {
                        "id": "call_1",
                        "type": "function",
                        "function": {"name": "ls", "arguments": "{}"},
                        "extra_content": {"google": {"thought_signature": "s"}},
                    }
                ],
            },
        }
    ],
}
MESSAGES = {
    "type": "message",
    "role": "assistant",
    "model": "claude-opus-5-5",
    "stop_reason": "tool_use",
    "container": {"id": "k"},
    "content": [
        {"type": "thinking", "thinking": THOUGHT, "signature": "messages-signature"},
        {"type": "text", "text": WORDS},
        {"type": "tool_use", "id": "toolu_1", "name": "screenshot", "input": {}, "toolset_name": "computer"},
    ],
}
RESPONSES = {
    "model": "gpt-5",
    "status": "completed",
    "output": [
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [{"type": "summary_text", "text": text} for text in (THOUGHT, "Then more.")],
            "encrypted_content": "responses-signature",
        },
        {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": WORDS}]},
        {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "ls", "arguments": "{}"},
    ],
}
SAMPLES = {
    "chat": (CHAT, [CHAT["choices"][0]["message"]]),
    "messages": (MESSAGES, [{"role": "assistant", "content": MESSAGES["content"]}]),
    "responses": (RESPONSES, RESPONSES["output"]),
}


@pytest.mark.parametrize("api", SAMPLES)
def test_no_text_is_stored_twice(store, api):
    converse(store, "s", [SAMPLES[api][0]])
    log = b"".join(event.line for event in store.events("s")).decode()
    assert log.count(THOUGHT) == log.count(WORDS) == 1


@pytest.mark.parametrize("api", SAMPLES)
def test_the_stored_form_never_changes(tmp_path, api):
    """Each sample has a replaced system prompt and a compaction, and then this answer."""
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "sessions")
    with turnlog.open(tmp_path / "sessions") as store:
        messages = store.messages(api)
    assert sent_back(api, messages[1:] if api == "responses" else messages) == SAMPLES[api][1]
    assert [message["source"].get("replaces") for message in messages[:2]] == [True, True]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("api", SAMPLES)
def test_redacted_reasoning_loses_its_signature_and_the_session_goes_on(store, api, is_streamed):
    converse(store, "s", [SAMPLES[api][0]], is_streamed=is_streamed)
    assert turnlog.redact(store, ["t I t"]).ok
    log = b"".join(event.line for event in store.events("s")).decode()
    assert "Firs[redacted]hink." in log and f"{api}-signature" not in log
    request = json.dumps(sent_back(api, store.messages("s")))
    assert WORDS in request and "$text" not in request
    assert '"rs_1"' not in request and '"msg_1"' not in request  # That API refuses an item without its reasoning.
    assert ('"reasoning": "Firs[redacted]hink."' in request) == (api == "chat")


@pytest.mark.parametrize("api", SAMPLES)
def test_a_redacted_text_goes_back_in_its_own_form(store, api):
    converse(store, "s", [SAMPLES[api][0]])
    assert turnlog.redact(store, ["speak"]).ok
    expected = json.loads(json.dumps(SAMPLES[api][1]).replace("speak", "[redacted]"))
    if api == "messages":
        del expected[0]["content"][0]  # Claude's signature covers more than its reasoning.
    assert sent_back(api, store.messages("s")) == expected


@pytest.mark.slow
@harness.needs_harness
def test_the_harness_continues_such_a_session(tmp_path):
    answers = Answers(0)
    with turnlog.open(tmp_path / "sessions") as store:
        converse(store, "s", [CHAT], cwd=tmp_path)
        with store.resume("s") as writer, writer.turn(system="A new prompt.") as turn:
            writer.compact("A summary.")
            turn.assistant(MESSAGES | {"stop_reason": "schema_enforcement_failed"})
            turn.assistant(MESSAGES | {"stop_reason": "max_tokens", "content": MESSAGES["content"][:2]})
        for is_streamed in (False, True):
            made = [make()[0] for make in (answers.chat, answers.messages, answers.responses) for _ in range(3)]
            converse(store, "s", [CHAT, MESSAGES, RESPONSES, *made], is_streamed=is_streamed)
        before = store.messages("s")
        assert harness.read(tmp_path / "sessions", "s")["s"]["messages"] == before
        sent = json.dumps(harness.resume(tmp_path / "sessions", "s", "And now?")["messages"])
        assert sent.count(WORDS) == 7 and "A summary." in sent
        assert all(message in store.messages("s") for message in before[1:])
        assert turnlog.verify(store)["s"].notes == ()
