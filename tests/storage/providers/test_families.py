"""However a conversation is cut, killed, compacted or redacted, every family of models can be sent it."""

import json
import os
import random
from itertools import count
from pathlib import Path

import pytest

import turnlog
from tests.support.model_apis import ModelApis, Stopped
from tests.support.scripted_model import Reply
from turnlog.providers import to_anthropic, to_openai, to_responses
from turnlog.providers.families import FAMILIES, family_of

CLAUDES = ["claude-opus-4-5", "claude-opus-5-5", "claude-sonnet-5"]
MODELS = [*CLAUDES, "qwen3", "deepseek-v4", "host/deepseek-v4", "kimi-k2", "host/kimi-k2", "mistral-large", "gemini-3"]
MODELS += ["gemma-3", "gpt-5", "gpt-oss-120b", "glm-5", "grok-4", "llama-4", "minimax-m2"]
TARGETS = [
    *(("completions", model) for model in MODELS),
    *(("messages", model) for model in (*CLAUDES, "glm-5", "kimi-k2")),
    *(("responses", model) for model in ("gpt-5", "grok-4")),
]


def test_every_family_is_tried():
    assert {family_of(model) for model in MODELS} == set(FAMILIES)


def request_for(api, model, messages):
    if api == "messages":
        return {"model": model, **to_anthropic(messages, model=model)}
    if api == "responses":
        return {"model": model, "input": to_responses(messages, model=model)}
    return {"model": model, "messages": to_openai(messages, model=model)}


def check_every_family(server, messages):
    for api, model in TARGETS:
        server.respond(api, request_for(api, model, messages))


def replies(rng):
    for number in count():
        text = rng.choice(["", " ", f"Answer {number}.", f"Answer {number}. "])
        calls = (("look", {"n": number}),) * rng.randrange(1, 3)
        cut_call = Stopped(text, (("look", '{"n": '),))
        stopped = [Stopped(text), cut_call, Stopped("No.", reason="refusal"), Stopped(text, reason="pause_turn")]
        yield rng.choice([Reply(f"Answer {number}."), Reply(text, calls), Reply(text, calls), rng.choice(stopped)])


class Conversation:
    """Takes random steps. The scripted server checks every request, and raises if it breaks a rule."""

    def __init__(self, store, server, rng, targets):
        self.store, self.server, self.rng, self.targets = store, server, rng, targets
        self.id, self.prompt = "s0", "Be brief."

    def turn(self, number):
        rng = self.rng
        self.prompt = f"It is day {number}." if rng.random() < 0.15 else self.prompt
        with self.store.create(self.id, exist_ok=True) as writer:
            start = self.log().stat().st_size if number else None
            with writer.turn(system=self.prompt if number == 0 or rng.random() < 0.7 else None) as turn:
                turn.user(f"Question {number}?")
                self.answer(writer, turn, *rng.choice(self.targets))
            length = writer.next_seq
        if start and rng.random() < 0.35:
            self.kill(rng.randrange(start, self.log().stat().st_size))
        elif rng.random() < 0.2:
            self.store.fork(self.id, at=rng.randrange(max(length - 8, 5), length), child_id=f"s{number + 1}")
            self.id = f"s{number + 1}"
        elif rng.random() < 0.1:
            texts = [f"Question {rng.randint(0, number)}?", f"Thought {rng.randint(1, len(self.server.requests))}."]
            assert turnlog.redact(self.store, [rng.choice(texts)], [self.id]).ok

    def log(self):
        return Path(self.store.stat(self.id).location)

    def kill(self, size):
        """Leave what a process does that is killed in a write: the log up to some byte, and nothing in memory."""
        log, location = self.log(), self.store.location
        self.store.close()
        os.truncate(log, size)
        self.store = turnlog.open(location)
        self.check_every_family()

    def answer(self, writer, turn, api, model):
        rng = self.rng
        for _ in range(4):
            if rng.random() < 0.1:
                writer.compact("A summary.", keep_last=rng.randrange(1, 5))
            last = rng.choice([None, None, None, rng.randrange(1, 8)])
            messages = turn.messages(last=last) if last or rng.random() < 0.5 else self.store.messages(self.id)
            answer = self.server.respond(api, request_for(api, model, messages))
            turn.assistant(answer)
            calls = turn.pending_calls()
            for call in rng.sample(calls, len(calls)):
                if rng.random() < 0.1:
                    return
                turn.tool_result(call["id"], rng.choice(["", "Seen."]), is_error=rng.random() < 0.2)
            if calls and rng.random() < 0.15:
                self.change_prompt(writer, turn)
            if not calls and "pause_turn" not in json.dumps(answer):
                return

    def change_prompt(self, writer, turn):
        """As DeepSeek Harness does in mid-conversation."""
        step = next(it for it in reversed(self.store.read(self.id).events) if it.type == "step/start").data["step"]
        role, kind = self.rng.choice([("system", "system-prompt"), ("developer", "reminder")])
        message = {"id": f"m{writer.next_seq}", "role": role, "source": {"kind": kind}}
        message["content"] = [{"type": "text", "text": "Also be kind."}]
        writer.append(f"{role}/message", {"turn": turn.number, "step": step, "message": message})

    def check_every_family(self):
        with self.store.resume(self.id) as writer, writer.turn() as turn:
            turn.user("And now?")
            check_every_family(self.server, turn.messages())
            check_every_family(self.server, turn.messages(last=self.rng.randrange(1, 8)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2 * len(TARGETS)))
def test_no_event_makes_a_session_unsendable(tmp_path, seed):
    """Half of the conversations stay with one model, and the others change between several."""
    rng = random.Random(seed)
    targets = [TARGETS[seed % len(TARGETS)], *rng.sample(TARGETS, 3 * (seed // len(TARGETS) % 2))]
    with ModelApis(replies(rng)) as server:
        conversation = Conversation(turnlog.open(tmp_path / "sessions"), server, rng, targets)
        try:
            for number in range(10):
                conversation.turn(number)
                if number % 5 == 4:
                    conversation.check_every_family()
        finally:
            conversation.store.close()


@pytest.mark.parametrize("api", ["completions", "messages"])
@pytest.mark.parametrize("asks_the_turn", [False, True])
@pytest.mark.parametrize("change", ["nothing", "prompt", "compaction", "redaction"])
def test_claude_is_sent_all_the_reasoning_that_still_holds(store, api, asks_the_turn, change):
    def ask(words, system="Monday."):
        with store.create("s", exist_ok=True) as writer, writer.turn(system=system) as turn:
            turn.user(words)
            messages = turn.messages() if asks_the_turn else store.messages("s")
            turn.assistant(server.respond(api, request_for(api, "claude-opus-5-5", messages)))
        return [number for number in range(1, 5) if f'"signed-{number}"' in json.dumps(server.requests[-1])]

    with ModelApis(["Yes."] * 4) as server:
        assert (ask("First?"), ask("Second?")) == ([], [1])
        if change == "compaction":
            with store.resume("s") as writer:
                writer.compact("A summary.", keep_last=2)
        elif change == "redaction":
            turnlog.redact(store, ["Second"])
        system, earlier = "Tuesday." if change == "prompt" else "Monday.", [1, 2] if change == "nothing" else []
        assert (ask("Third?", system), ask("Fourth?", system)) == (earlier, [*earlier, 3])
