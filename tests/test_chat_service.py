"""`examples/chat_service.py` under a real server on loopback, with a scripted model behind the official client."""

import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path

import pytest

import turnlog
from tests.cli.running import eventually
from tests.support.model_apis import ModelApis, Stopped
from tests.support.scripted_model import Reply
from turnlog.aio import AsyncStore

httpx, openai, uvicorn, _ = map(pytest.importorskip, ("httpx", "openai", "uvicorn", "fastapi"))
pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[1] / "examples" / "chat_service.py"
ANN, BOB = {"X-User": "ann"}, {"X-User": "bob"}


@contextmanager
def serving(location, model):
    """One instance of the service, with a store of its own. Gives a client that is signed in as Ann."""
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(base_url=f"{model.url}/v1", api_key="dummy", max_retries=0, http_client=http)
    app = runpy.run_path(EXAMPLE)["create_app"](AsyncStore(turnlog.open(location)), client, "gpt")
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=10))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, headers=ANN, trust_env=False, timeout=60) as api:
                yield api
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def start(tmp_path):
    """`start(replies)` gives the scripted model and clients of two instances of the service on one store."""
    with ExitStack() as stack:

        def start(replies):
            model = stack.enter_context(ModelApis(replies))
            return model, *(stack.enter_context(serving(tmp_path / "chats.db", model)) for _ in range(2))

        yield start


def post(api, path, headers=ANN, **body):
    response = api.post(f"/chats/{path}", json=body, headers=headers)
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.text.splitlines()]


def texts(response):
    return [message["content"][0].get("text") for message in response.json()]


def test_each_user_has_pages_of_their_own_chats_and_reaches_no_other(start, tmp_path):
    _, api, other = start(["Good day."] * 4)
    assert (api.get("/chats").json(), api.get("/chats/one/messages").status_code) == ([], 404)
    for chat in ("one", "three", "two"):
        assert post(api, f"{chat}/turns", text=f"About {chat}") == [{"text": "Good"}, {"text": " day."}]
    post(api, "one/turns", BOB, text="Mine")
    with turnlog.open(tmp_path / "chats.db") as store:
        [chat] = store.find(turnlog.Filter(labels={"user": "ann"}), limit=1)
        store.create(parent_session=chat.id, origin="subagent", delegation_depth=1).close()  # It is not listed.

    first = other.get("/chats", params={"limit": 2}).json()
    second = other.get("/chats", params={"after": first[-1]["cursor"]}).json()
    assert [[chat["title"] for chat in page] for page in (first, second)] == [
        ["About two", "About three"],
        ["About one"],
    ]
    last = other.get("/chats/one/messages", params={"last": 1})
    earlier = other.get("/chats/one/messages", params={"last": 1, "before": last.json()[0]["id"]})
    assert (texts(earlier), texts(last)) == (["About one"], ["Good day."])

    assert [chat["title"] for chat in api.get("/chats", headers=BOB).json()] == ["Mine"]
    assert texts(api.get("/chats/one/messages", headers=BOB)) == ["Mine", "Good day."]
    assert [api.get(f"/chats/two/{path}", headers=BOB).status_code for path in ("messages", "tail")] == [404, 404]
    assert api.post("/chats/two/approval", json={"approve": True}, headers=BOB).status_code == 404
    assert [api.get(path).status_code for path in ("/chats?after=x", "/chats/a.b/messages")] == [422, 422]
    assert api.post("/chats/four/turns", json={}).status_code == 422
    assert len(api.get("/chats").json()) == 3


@pytest.mark.parametrize(("approve", "result"), [(True, "A trip to Oslo is booked."), (False, "did not approve")])
def test_a_turn_waits_for_an_approval_and_another_instance_finishes_it(start, approve, result):
    calls = (("book_trip", {"city": "Oslo"}), ("weather", {"city": "Oslo"}), ("weather", {"town": "Oslo"}))
    model, api, other = start([Reply(calls=calls), "Done."])
    [waiting] = post(api, "trip/turns", text="Book Oslo.")[-1]["awaiting_approval"]
    assert waiting["name"] == "book_trip"
    assert other.post("/chats/trip/turns", json={"text": "Hello?"}).status_code == 409
    assert post(other, "trip/approval", approve=approve) == [{"text": "Done."}]
    assert other.post("/chats/trip/approval", json={"approve": True}).status_code == 409
    booking, weather, mistaken = (it["content"] for it in model.requests[-1]["messages"] if it["role"] == "tool")
    assert weather == "It rains in Oslo." and "other arguments" in mistaken and result in booking


def test_a_long_chat_is_compacted(start):
    model, api, _ = start([*["Yes."] * 20, "Twenty questions.", "Yes."])
    for number in range(21):
        post(api, "long/turns", text=f"Question {number}")
    sent = [message["content"] for message in model.requests[-1]["messages"]]
    assert (sent[1:3], len(sent)) == (["So far: Twenty questions.", "Question 15"], 13)
    assert texts(api.get("/chats/long/messages", params={"last": 100})) == [
        text for number in range(21) for text in (f"Question {number}", "Yes.")
    ]


def test_a_chat_is_not_compacted_without_a_whole_summary(start):
    failures = [Stopped("No.", reason="refusal"), "Yes.", Stopped("Twenty ques"), "Yes."]
    model, api, _ = start([*["Yes."] * 20, *failures])
    for number in range(22):
        post(api, "long/turns", text=f"Question {number}")
    sent = [message["content"] for message in model.requests[-1]["messages"]]
    assert sent[1::2] == [f"Question {number}" for number in range(22)]


def test_blank_text_is_refused_since_no_model_is_sent_it(start):
    model, api, _ = start([])
    assert (api.post("/chats/one/turns", json={"text": " \n"}).status_code, model.requests) == (422, [])


def test_the_tail_shows_what_another_instance_writes_but_no_prompt(start):
    _, api, other = start(["First.", "Second."])
    post(api, "live/turns", text="One")
    with api.stream("GET", "/chats/live/tail") as response:
        said = (it["message"]["content"][0]["text"] for it in map(json.loads, response.iter_lines()) if "message" in it)
        assert [next(said), next(said)] == ["One", "First."]
        post(other, "live/turns", text="Two")
        assert [next(said), next(said)] == ["Two", "Second."]


@contextmanager
def serving_in_a_process(location, model):
    """Gives the process, and a client like that of `serving`."""
    variables = {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": f"{model.url}/v1", "CHAT_MODEL": "gpt"}
    variables |= {"TURNLOG_STORE": str(location), "NO_PROXY": "*", "no_proxy": "*"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-B", "-m", "uvicorn", "--factory", "chat_service:from_environment"]
        command += ["--app-dir", EXAMPLE.parent, "--fd", str(listener.fileno()), "--log-level", "error"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            subprocess.Popen(command, env=os.environ | variables, pass_fds=[listener.fileno()]) as process,
            httpx.Client(base_url=url, headers=ANN, trust_env=False, timeout=120) as api,
        ):
            try:
                yield process, api
            finally:
                process.kill()


def half_an_answer(answering, other):
    """Ask one instance and drop the connection. Gives the last message, once the other has all that the model said."""
    with answering.stream("POST", "/chats/trip/turns", json={"text": "One"}) as response:
        assert json.loads(next(response.iter_lines())) == {"text": "It"}
    eventually(lambda: texts(other.get("/chats/trip/messages")) == ["One", "It rains"])
    return other.get("/chats/trip/messages").json()[-1]


def test_a_client_reconnects_in_mid_answer_to_another_process(start, tmp_path):
    model, other, _ = start(["It rains STALL in Oslo."])
    with serving_in_a_process(tmp_path / "chats.db", model) as (_, answering):
        half = half_an_answer(answering, other)
        assert half["incomplete"]
        with other.stream("GET", "/chats/trip/tail", params={"start": half["seq"] + 1}) as response:
            model.may_go_on.set()
            *pieces, whole = takewhile(lambda it: "end" not in it, map(json.loads, response.iter_lines()))
    assert " STALL in Oslo.".startswith("".join(piece["text"] for piece in pieces))
    assert {piece["id"] for piece in [*pieces, whole["message"]]} == {half["id"]}
    last = other.get("/chats/trip/messages")
    assert texts(last) == ["One", "It rains STALL in Oslo."] and "incomplete" not in last.json()[-1]


def test_half_an_answer_outlives_its_process(start, tmp_path):
    model, other, _ = start(["It rains STALL in Oslo.", "Yes."])
    with serving_in_a_process(tmp_path / "chats.db", model) as (process, answering):
        half = half_an_answer(answering, other)
        process.kill()
    post(other, "trip/turns", text="Two")
    found = other.get("/chats/trip/messages")
    assert texts(found) == ["One", "It rains", "Two", "Yes."] and found.json()[1] == half
    assert "It rains" not in json.dumps(model.requests[-1])


def test_a_stopped_answer_stays_and_frees_the_chat(start):
    _, api, other = start(["It rains STALL in Oslo.", "Yes."])
    half = half_an_answer(api, other)
    assert other.post("/chats/trip/turns", json={"text": "Two"}).status_code == 409
    assert [it.post("/chats/trip/stop").status_code for it in (other, api, api)] == [409, 204, 409]
    post(other, "trip/turns", text="Two")
    found = api.get("/chats/trip/messages")
    assert texts(found) == ["One", "It rains", "Two", "Yes."]
    assert (found.json()[1]["id"], found.json()[1]["incomplete"]) == (half["id"], True)
