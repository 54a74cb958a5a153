"""The official `openai` and `anthropic` clients hold a conversation with a server that enforces their rules."""

import base64
import json
import re
from functools import partial
from pathlib import Path

import pytest

from tests.support.model_apis import ModelApis, Stopped
from tests.support.scripted_model import Reply
from turnlog.providers import to_anthropic, to_openai, to_responses

pytest.importorskip("openai")
pytest.importorskip("anthropic")
pytestmark = pytest.mark.slow

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
BOTH = Reply("I will look.", (("weather", {"city": "Oslo"}), ("weather", {"city": "Atlantis"})))


def ask_openai(server, store, turn):
    messages = to_openai(store.messages("s"), store.read_attachment)
    turn.assistant(server.openai().chat.completions.create(model="gpt", messages=messages).model_dump())


def ask_anthropic(server, store, turn):
    request = to_anthropic(store.messages("s"), store.read_attachment)
    turn.assistant(server.anthropic().messages.create(model="claude", max_tokens=99, **request).model_dump())


def ask_responses(server, store, turn):
    items = to_responses(turn.messages(), store.read_attachment, model="gpt")
    turn.assistant(server.openai().responses.create(model="gpt", input=items))


def stream_responses(server, store, turn):
    items = to_responses(turn.messages(), store.read_attachment, model="gpt")
    with turn.stream() as stream, server.openai().responses.create(model="gpt", input=items, stream=True) as events:
        for event in events:
            if event.type == "response.output_text.delta":
                stream.text(event.delta)
        stream.finish(event.response)


def stream_openai(server, store, turn):
    messages = to_openai(store.messages("s"), store.read_attachment)
    with turn.stream() as stream, server.openai().chat.completions.stream(model="gpt", messages=messages) as events:
        for event in events:
            if event.type == "content.delta":
                stream.text(event.delta)
        stream.finish(events.current_completion_snapshot)


def stream_anthropic(server, store, turn):
    request = to_anthropic(store.messages("s"), store.read_attachment)
    with (
        turn.stream() as stream,
        server.anthropic().messages.stream(model="claude", max_tokens=99, **request) as events,
    ):
        for piece in events.text_stream:
            stream.text(piece)
        stream.finish(events.get_final_message())


def converse(server, store, ask, words):
    with store.create("s", exist_ok=True) as writer, writer.turn(system="Be brief.") as turn:
        picture = writer.attach(base64.b64decode(PNG))
        turn.user([words, picture])
        ask(server, store, turn)
        known, unknown = turn.pending_calls()
        turn.tool_result(unknown["id"], f"No {json.loads(unknown['arguments'])['city']}", is_error=True)
        turn.tool_result(known["id"], ["Rain", picture])
        ask(server, store, turn)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ask_openai, ask_openai),
        (ask_anthropic, ask_anthropic),
        (ask_openai, ask_anthropic),
        (ask_anthropic, ask_openai),
        (stream_openai, stream_anthropic),
        (stream_anthropic, stream_openai),
        (ask_responses, ask_responses),
        (stream_responses, ask_anthropic),
        (ask_anthropic, stream_responses),
    ],
)
def test_parallel_calls_an_image_and_a_compaction(store, first, second):
    with ModelApis([BOTH, "Wet."] * 3) as server:
        converse(server, store, first, "First question")
        converse(server, store, first, "Second question")
        with store.resume("s") as writer:
            assert writer.compact("It rains in Oslo.", keep_last=2)  # That is a result and the answer.
        converse(server, store, second, "Third question")

    before, after = (json.dumps(server.requests[index]) for index in (3, -1))
    assert "First question" in before and before.count(PNG) == 4
    assert "Second question" not in after and after.count(PNG) == 3
    assert all(words in after for words in ("Be brief.", "It rains in Oslo.", "Third question"))
    assert after.count("No Atlantis") == after.count("I will look.") == 2
    assert ("signed-3" in before) == (not first.__name__.endswith("openai"))
    assert ("signed-3" in after) == (first is second is ask_responses)  # Claude's covers what has been compacted.

    answers = [event.data for event in store.events("s") if event.type == "assistant/message"]
    for answer, ask in zip(answers, [first] * 4 + [second] * 2, strict=True):
        provider = "anthropic" if ask.__name__.endswith("anthropic") else "openai"
        model = "gpt-2026" if provider == "openai" else "claude-2026"
        assert answer["message"]["source"].items() >= {"kind": "model", "provider": provider, "model": model}.items()
        assert [answer["usage"][name] for name in ("inputTokens", "outputTokens", "cacheReadTokens")] == [10, 5, 20]
        assert any("texts" in record for record in answer["stream"]) == ask.__name__.startswith("stream")


@pytest.mark.parametrize("ask", [stream_openai, stream_anthropic, stream_responses])
def test_a_streamed_answer_that_ends_at_the_token_limit_is_kept(store, ask):
    with ModelApis([Stopped("The dose is 1")]) as server, store.create("s") as writer, writer.turn() as turn:
        turn.user("How much?")
        ask(server, store, turn)
    answer = store.messages("s")[-1]
    assert answer["content"][-1]["text"] == "The dose is 1"
    assert answer["source"]["stopReason"] in ("length", "max_tokens", "max_output_tokens")
    assert store.read("s").events[-1].data["reason"] == {"kind": "max-tokens"}


def test_an_answer_is_kept_although_the_client_raises_for_it(store):
    import openai

    with ModelApis([Stopped("The dose is 1")]) as server, store.create("s") as writer, writer.turn() as turn:
        turn.user("How much?")
        completion = server.openai().chat.completions.stream(model="gpt", messages=to_openai(turn.messages()))
        with pytest.raises(openai.LengthFinishReasonError), turn.stream() as stream, completion as events:
            stream.finish(events.get_final_completion())
    assert to_openai(store.messages("s"))[-1] == {"role": "assistant", "content": "The dose is 1"}


def test_claude_goes_on_from_a_paused_search_or_is_asked_something_else(store):
    pause = Stopped("Searching.", reason="pause_turn")
    with ModelApis([pause, pause, "Yes."]) as server, store.create("s") as writer, writer.turn() as turn:
        turn.user("Search.")
        ask_anthropic(server, store, turn)
        ask_anthropic(server, store, turn)
        turn.user("Are you there?")
        ask_anthropic(server, store, turn)
    assert [re.findall(r"srvtoolu_(\d)", json.dumps(request)) for request in server.requests] == [[], ["1"], ["1", "1"]]


def test_the_server_refuses_what_the_apis_refuse():
    import openai

    with ModelApis([]) as server, pytest.raises(openai.BadRequestError, match="preceding tool call"):
        server.openai().chat.completions.create(model="gpt", messages=[{"role": "tool", "tool_call_id": "a"}])


def loop_in(name, model):
    page = Path(__file__).parents[3] / name
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], names := {})
    options = {"model": model, "tools": [{"type": "function", "function": {"name": "weather"}}]}
    return partial(names["chat"], run=lambda name, arguments: f"The {name} in {arguments['city']} is wet.", **options)


@pytest.mark.parametrize("model", ["gpt-5", "deepseek-v4", "gemini-3", "kimi-k2", "llama-4", "claude-opus-5-5"])
def test_the_readmes_loop_survives_broken_arguments_a_pause_and_a_refusal(folder, model):
    broken = Stopped(calls=(("weather", '{"city": "Os'),))
    replies = [broken, BOTH, Stopped("Wait.", reason="pause_turn"), "Wet.", Stopped("No.", reason="refusal"), "Bye."]
    with ModelApis(replies) as server:
        chat = partial(loop_in("README.md", model), folder, server.openai(), "s")
        assert [chat(words) for words in ("Rain?", "Break in.", "Thanks.")] == ["Wet.", "No.", "Bye."]
    assert "Invalid JSON" in server.requests[1]["messages"][-1]["content"]


def test_the_readmes_loop(store):
    with ModelApis([BOTH, "Wet.", "You are welcome."]) as server:
        answers = [loop_in("README.md", "gpt")(store, server.openai(), "s", words) for words in ("Rain?", "Thanks.")]
    assert answers == ["Wet.", "You are welcome."]
    assert [message["content"] for message in server.requests[-1]["messages"]][3:] == [
        "The weather in Oslo is wet.",
        "The weather in Atlantis is wet.",
        "Wet.",
        "Thanks.",
    ]
