"""The official `openai` and `anthropic` clients hold a conversation with a server that enforces their rules."""

import base64
import json
import re
from pathlib import Path

import pytest

from tests.support.model_apis import ModelApis
from tests.support.scripted_model import Reply
from turnlog.providers import to_anthropic, to_openai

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


def stream_openai(server, store, turn):
    messages = to_openai(store.messages("s"), store.read_attachment)
    with turn.stream() as stream, server.openai().chat.completions.stream(model="gpt", messages=messages) as events:
        for event in events:
            if event.type == "content.delta":
                stream.text(event.delta)
        stream.finish(events.get_final_completion())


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
    assert ("signed-3" in before) == first.__name__.endswith("anthropic")
    assert "signed-3" not in after  # What came before it has been compacted.

    answers = [event.data for event in store.events("s") if event.type == "assistant/message"]
    for answer, ask in zip(answers, [first] * 4 + [second] * 2, strict=True):
        provider = ask.__name__.partition("_")[2]
        model = "gpt-2026" if provider == "openai" else "claude-2026"
        assert answer["message"]["source"].items() >= {"kind": "model", "provider": provider, "model": model}.items()
        assert [answer["usage"][name] for name in ("inputTokens", "outputTokens", "cacheReadTokens")] == [10, 5, 20]
        assert any("texts" in record for record in answer["stream"]) == ask.__name__.startswith("stream")


def test_the_server_refuses_what_the_apis_refuse():
    import openai

    with ModelApis([]) as server, pytest.raises(openai.BadRequestError, match="preceding tool call"):
        server.openai().chat.completions.create(model="gpt", messages=[{"role": "tool", "tool_call_id": "a"}])


@pytest.mark.parametrize("name", ["README.md", "docs/harnesses.md"])
def test_the_loop_in_the_docs(store, name):
    page = Path(__file__).parents[3] / name
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], names := {})
    options = {"model": "gpt", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    options["run"] = lambda name, arguments: f"The {name} in {arguments['city']} is wet."
    with ModelApis([BOTH, "Wet.", "You are welcome."]) as server:
        answers = [names["chat"](store, server.openai(), "s", words, **options) for words in ("Rain?", "Thanks.")]
    assert answers == ["Wet.", "You are welcome."]
    assert [message["content"] for message in server.requests[-1]["messages"]][3:] == [
        "The weather in Oslo is wet.",
        "The weather in Atlantis is wet.",
        "Wet.",
        "Thanks.",
    ]
