"""A thread is a session like any other."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated, TypedDict

import pytest

from tests.support.graphs import CHANNELS, chat, question, texts, thread
from tests.support.secrets import MARKER, SECRET, holders, is_gone

# isort: split
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import add_messages

import turnlog
from turnlog.adapters.langgraph import TurnlogSaver
from turnlog.providers import to_openai

SESSION = "langgraph.chat"
every_channel = pytest.mark.parametrize("channel", CHANNELS)


def said(messages):
    return [block["text"] for message in messages for block in message["content"] if block["type"] == "text"]


@every_channel
def test_its_messages_are_those_of_the_latest_checkpoint(store, channel):
    graph = chat(TurnlogSaver(store, labels={"user": "7"}), channel)
    for turn in range(5):
        graph.invoke(question(turn, "look" if turn == 4 else None), thread())
    graph.update_state(thread(), {"messages": [RemoveMessage(id="q1"), AIMessage("Changed", id="a-q2")]}, "model")

    messages = store.messages(SESSION)
    assert said(messages) == [*filter(None, texts(graph))] and "Changed" in said(messages)
    assert messages == store.read(SESSION).messages() and messages[-1:] == store.messages(SESSION, last=1)
    assert messages[-1]["source"]["model"] == "scripted"
    call, result = to_openai(messages)[-3:-1]
    assert (
        call["tool_calls"][0]["function"]["name"] == "lookup" and result["tool_call_id"] == call["tool_calls"][0]["id"]
    )
    assert [(each.id, each.title) for each in store.find(turnlog.Filter(labels={"user": "7"}))] == [
        (SESSION, "Question 0")
    ]


def test_usage_counts_each_answer_once(folder):
    graph = chat(TurnlogSaver(folder))
    graph.invoke(question(1, "look"), thread())
    graph.checkpointer.copy_thread("chat", "copy")
    [row] = turnlog.usage(folder)
    assert (row["model"], row["inputTokens"], row["outputTokens"]) == ("scripted", 24, 6)


@pytest.mark.parametrize("given", [{"role": "user", "content": "Hello there"}, ("user", "Hello there")])
def test_a_message_that_gets_its_id_later_is_said_once(folder, given):
    state = TypedDict("State", {"messages": Annotated[list, add_messages]})  # noqa: UP013
    builder = (
        StateGraph(state).add_node("say", lambda s: {"messages": [AIMessage("Hello back")]}).add_edge(START, "say")
    )
    graph = builder.compile(TurnlogSaver(folder))
    for _ in range(2):
        graph.invoke({"messages": [given]}, thread(), durability="sync")
    assert said(folder.messages(SESSION)) == ["Hello there", "Hello back"] * 2
    assert [match.line for match in turnlog.search(folder, "Hello")[SESSION].matches] == [
        "Hello there",
        "Hello back",
    ] * 2
    graph.checkpointer.prune(["chat"])
    assert texts(builder.compile(TurnlogSaver(folder))) == ["Hello there", "Hello back"] * 2


@every_channel
def test_a_redacted_thread_goes_on_without_the_text(store, channel):
    graph = chat(TurnlogSaver(store), channel)
    graph.invoke(
        question(1, f"look at {SECRET}") | {"files": {f"/{SECRET}": SECRET.encode(), "in": {SECRET}}}, thread()
    )
    graph.update_state(thread(), {"messages": [ToolMessage(SECRET, tool_call_id="c", artifact=b"\xff")]}, "tools")
    assert holders(store) == [SESSION]

    assert turnlog.redact(store, [SECRET]).ok
    state = graph.invoke(question(2), thread())
    assert is_gone(store) and SECRET not in repr([*graph.get_state_history(thread())])
    assert state["messages"][0].content == f"look at {MARKER}" and f"/{MARKER}" in state["files"]


def test_redacting_a_number_leaves_the_references_alone(folder):
    graph = chat(TurnlogSaver(folder))
    notes = [f"Note {number} " * 20 for number in range(1100)]
    graph.invoke(question(1, "My PIN is 1042") | {"files": {"output": notes}}, thread())
    assert turnlog.redact(folder, ["1042"]).ok
    assert graph.get_state(thread()).values["files"]["output"] == [each.replace("1042", MARKER) for each in notes]


def test_redacted_keys_that_become_alike_keep_their_own_values(store):
    graph = chat(TurnlogSaver(store))
    for files in ({"ann@example.com": "a"}, {"bob@example.com": "b"}, {"x": 1, "y": 2}, {"x": 3}, {"y": 4}):
        graph.update_state(thread(), {"files": files}, "tools")
    assert turnlog.redact(store, ["ann@example.com", "bob@example.com"]).ok
    expected = {MARKER: "a", f"{MARKER}*": "b", "x": 3, "y": 4}
    assert graph.get_state(thread()).values["files"] == expected
    assert graph.invoke(question(1), thread())["files"] == expected | {"/q1": "Question 1"}


def test_an_id_in_a_graphs_state_is_redacted_but_not_that_of_a_checkpoint(store):
    graph = chat(TurnlogSaver(store))
    config = graph.update_state(thread(), {"files": {"user": {"id": SECRET, "type": SECRET}}}, "tools")
    assert not turnlog.redact(store, [config["configurable"]["checkpoint_id"]]).ok
    assert turnlog.redact(store, [SECRET]).ok and is_gone(store)
    assert graph.get_state(thread()).values["files"] == {"user": {"id": MARKER, "type": MARKER}}


def test_a_copy_and_a_fork_are_threads(store, folder):
    graph = chat(TurnlogSaver(store))
    for turn in (1, 2):
        graph.invoke(question(turn), thread(), durability="sync")
    store.fork(SESSION, before=store.messages(SESSION)[2]["id"], child_id=TurnlogSaver.id_of("fork"))
    assert turnlog.copy(store, folder).ok
    copied = chat(TurnlogSaver(folder))
    copied.invoke(question(3), thread("fork"))
    assert texts(copied) == texts(graph)
    assert texts(copied, thread("fork")) == ["Question 1", "Echo: Question 1", "Question 3", "Echo: Question 3"]


def test_a_scoped_store_has_only_its_owners_threads(store):
    ours, theirs = (chat(TurnlogSaver(store.scoped({"user": user}))) for user in "78")
    ours.invoke(question(1), thread(run_id="run"))
    assert texts(theirs) == [] and [*theirs.checkpointer.list(None)] == []
    with pytest.raises(turnlog.SessionExistsError):
        theirs.invoke(question(2), thread())
    theirs.checkpointer.delete_for_runs(["run"])
    theirs.checkpointer.prune(["chat"])
    theirs.checkpointer.delete_thread("chat")
    assert len([*ours.get_state_history(thread())]) == 3
    ours.checkpointer.prune(["chat"])
    ours.checkpointer.copy_thread("chat", "copy")
    assert texts(ours, thread("copy")) == ["Question 1", "Echo: Question 1"]
    assert {each.labels["user"] for each in store.find()} == {"7"}


@pytest.mark.parametrize(
    "data",
    [{"id": 5}, {"id": "z"}, {"id": "z", "value": 1}, {"id": "z", "base": 0, "value": {}}]
    + [{"id": "z", "value": {"channel_values": {"messages": [seq]}, "$M": {}}} for seq in (-1, 1, 999)],
)
def test_a_step_of_the_wrong_shape_is_refused_as_damage(folder, data):
    chat(TurnlogSaver(folder)).invoke(question(1), thread(), durability="sync")
    folder.append(SESSION, [{"type": "langgraph/step", "data": data}], at=folder.cursor(SESSION))
    with pytest.raises(turnlog.CorruptLogError):
        folder.messages(SESSION)
    with pytest.raises(turnlog.CorruptLogError):
        TurnlogSaver(folder).get_tuple(thread())


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "sessions")


@every_channel
def test_the_stored_form_never_changes(sample, channel):
    with turnlog.open(sample) as store:
        graph, config = chat(TurnlogSaver(store), channel), thread(channel)
        expected = ["Pruned", "Echo: Pruned", "look at this", "", "Found look at this", "Echo: Found look at this"]
        assert texts(graph, config) == expected
        assert said(store.messages(f"langgraph.{channel}")) == [*filter(None, expected)]
        assert graph.get_state(config).values["files"]["odd"] == {7: b"\xff", "$": [1, True, "x" * 120, {2}]}
        assert [len(each.values["messages"]) for each in graph.get_state_history(config)] == [6, 5, 4, 3, 2, 2]
        assert len(graph.invoke(question(3), config)["messages"]) == 8


@pytest.mark.slow
def test_the_command_needs_no_option_and_no_langgraph(sample, tmp_path):
    code = "import sys; sys.modules.update(langgraph=None, langchain_core=None, ormsgpack=None)\n"
    code += "from turnlog.cli import main; main()"

    def run(*arguments, given=None):
        done = subprocess.run([sys.executable, "-c", code, *arguments], input=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert run("ls", sample).count("Pruned") == 3
    assert run("show", sample, "langgraph.plain").count("Echo: Found look at this") == 1
    assert "Found look" in run("grep", "Found", sample, "langgraph.delta")
    assert "3 ok" in run("verify", sample)
    run("copy", sample, tmp_path / "copy.db")
    run("redact", sample, "--texts", "-", "--yes", given="at this\n")
    assert f"Echo: Found look {MARKER}" in run("show", sample, "langgraph.transcript")
    run("rm", sample, "--older-than", "1s", "--yes")
    assert not any(sample.rglob("*.jsonl"))


@every_channel
def test_its_title_never_quotes_a_message_that_was_removed(folder, channel):
    graph = chat(TurnlogSaver(folder), channel)
    for turn in range(2):
        graph.invoke(question(turn), thread())
    graph.update_state(thread(), {"messages": [RemoveMessage(id="q0")]}, "model")
    assert folder.summary(SESSION).title == "Question 1"


def request_of(store, *messages):
    builder = StateGraph(MessagesState).add_node("idle", lambda state: {}).add_edge(START, "idle")
    builder.compile(checkpointer=TurnlogSaver(store)).invoke({"messages": [*messages]}, thread())
    return to_openai(store.messages(SESSION))


RESULTS = [{"type": "tool_result", "tool_use_id": each, "content": each, "is_error": each == "b"} for each in "ab"]


@pytest.mark.parametrize(
    "rest",
    [
        [HumanMessage([*RESULTS, "Go on."])],
        [HumanMessage(RESULTS), "Go on."],
        [*(ToolMessage([each], tool_call_id=each["tool_use_id"]) for each in RESULTS), "Go on."],
    ],
)
def test_results_in_anthropics_form_answer_their_calls(folder, rest):
    asked = AIMessage("", tool_calls=[{"id": each, "name": "f", "args": {}} for each in "ab"])
    assert request_of(folder, asked, *rest)[1:] == [
        {"role": "tool", "tool_call_id": "a", "content": "a"},
        {"role": "tool", "tool_call_id": "b", "content": "The tool call failed.\nb"},
        {"role": "user", "content": "Go on."},
    ]
    messages = folder.messages(SESSION)
    assert folder.messages(SESSION, before=messages[2]["id"]) == messages[:2]


def test_an_inline_image_and_a_call_with_broken_arguments_are_in_its_messages(folder):
    image = HumanMessage([{"type": "image", "base64": "UE5H", "mime_type": "image/png"}])
    asked = AIMessage("", invalid_tool_calls=[{"id": "a", "name": "f", "args": "{", "error": None}])
    shown, answer, result = request_of(folder, image, asked, ToolMessage("No JSON", tool_call_id="a"))
    assert shown["content"] == [{"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5H"}}]
    assert answer["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"arguments": "{"}'}
    assert result["tool_call_id"] == "a"
