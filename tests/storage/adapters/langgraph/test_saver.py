import asyncio
import dataclasses
import datetime
import gc
import pickle
import subprocess
import sys
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Annotated, TypedDict

import pytest

from tests.support.graphs import CHANNELS, chat, encrypting, log_size, question, texts, thread
from tests.support.killing import is_killed_at
from tests.support.reads import counting_rows
from tests.support.secrets import SECRET, is_gone, raw_bytes

# isort: split
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import Send

import turnlog
from turnlog.adapters.langgraph import TurnlogSaver, private, threads

every_channel = pytest.mark.parametrize("channel", CHANNELS)


@dataclasses.dataclass
class Point:
    x: int


class Pickling:
    def dumps_typed(self, value):
        return "pickle", pickle.dumps(value)

    def loads_typed(self, typed):
        return pickle.loads(typed[1])


def put(saver, parent=None, *, checkpoint_id=None, metadata=None, **values):
    checkpoint = empty_checkpoint() | {"channel_values": values} | ({"id": checkpoint_id} if checkpoint_id else {})
    return saver.put(parent or thread(), checkpoint, metadata or {}, dict.fromkeys(values, 1))


def values_in(saver, config=None):
    return saver.get_tuple(config or thread()).checkpoint["channel_values"]


@every_channel
def test_a_chat_goes_on_in_another_process_and_under_asyncio(any_store, channel):
    chat(TurnlogSaver(any_store), channel).invoke(question(1, "look at this"), thread())

    async def go_on():
        async with await turnlog.aio.open(any_store.settings.url) as store:
            graph = chat(TurnlogSaver(store), channel)
            await graph.ainvoke(question(2), thread())
            return [each async for each in graph.aget_state_history(thread())]

    history = asyncio.run(go_on())
    assert [len(each.values["messages"]) for each in history] == [6, 5, 4, 4, 3, 2, 1, 0]
    assert texts(chat(TurnlogSaver(any_store), channel))[-3:] == [
        "Echo: Found look at this",
        "Question 2",
        "Echo: Question 2",
    ]


@pytest.mark.parametrize("make_serde", [JsonPlusSerializer, encrypting, Pickling])
def test_every_value_comes_back_as_the_serializer_gives_it(folder, make_serde):
    deep = "bottom"
    for _ in range(110):
        deep = {"in": [deep]}
    when = datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC)
    odd = [1, True, 1.0, -0.0, float("nan"), 2**60, None, "", "é\0" * 90, b"\xff", (1, 2), ("a", 1), {1}, when, deep]
    odd += [uuid.UUID(int=1), str(uuid.UUID(int=1)), {"$": 1, "+": [], "0": 2, 0: 3, "'": 4, "#1": 5, "": 6}, {None: 1}]
    odd += [{"json": 1}, {"role": "user", "content": "hi"}, Send("node", {"list": [1]}), [Send("node", 1)]]
    odd += [[{"type": "image", "attachment": {"attachmentId": "sha256:" + "0" * 64, "mediaType": "image/png"}}]]
    odd += [HumanMessage("a", own=1), AIMessageChunk("b"), ToolMessage("c", tool_call_id="1", artifact=when)]
    serde = make_serde()
    saver, config = TurnlogSaver(folder, serde=serde), None
    for value in odd:
        config = put(saver, config, alone=value, listed=[value, value], keyed={"key": value})
        back = serde.loads_typed(serde.dumps_typed(value))
        expected = repr({"alone": back, "listed": [back, back], "keyed": {"key": back}})
        assert repr(values_in(saver)) == repr(values_in(saver)) == expected
        assert repr(values_in(TurnlogSaver(folder, serde=serde))) == expected


def test_a_change_in_place_is_stored_and_reaches_no_other_reader(folder):
    saver = TurnlogSaver(folder)
    messages = [HumanMessage("a", id=str(number), additional_kwargs={"n": [1]}) for number in range(20)]
    first = put(saver, put(saver, messages=messages), messages=messages, small=[{"n": 1}])
    for _ in range(2):  # The second load is from memory.
        loaded = values_in(saver, first)
        assert repr([loaded["messages"][0].additional_kwargs, loaded["small"]]) == "[{'n': [1]}, [{'n': 1}]]"
        loaded["messages"][0].additional_kwargs["n"][0] = loaded["small"][0]["n"] = True
        changed = values_in(saver, put(saver, first, **loaded))
        assert repr([changed["messages"][0].additional_kwargs, changed["small"]]) == "[{'n': [True]}, [{'n': True}]]"


@pytest.mark.parametrize(("channel", "serde"), [*((each, None) for each in CHANNELS), ("plain", encrypting())])
def test_a_turn_stores_no_more_as_the_thread_grows(folder, channel, serde):
    sizes = []
    for turn in range(31):
        graph = chat(TurnlogSaver(folder, serde=serde), channel) if turn % 4 == 0 else graph  # noqa: F821
        graph.invoke(question(turn, f"{turn} " + "word " * 200), thread())
        sizes.append(log_size(folder))
    assert sizes[30] - sizes[20] < 1.2 * (sizes[10] - sizes[0])


def test_the_state_in_a_send_or_a_subgraph_is_not_stored_again(folder):
    state = TypedDict("State", {"messages": Annotated[list, add_messages]})  # noqa: UP013
    inner = (
        StateGraph(state).add_node("say", lambda s: {"messages": [AIMessage("Hi")]}).add_edge(START, "say").compile()
    )
    builder = StateGraph(state).add_node("inner", inner).add_conditional_edges(START, lambda s: [Send("inner", s)])
    graph = builder.compile(TurnlogSaver(folder))
    graph.invoke({"messages": [HumanMessage(f"Old {n}", id=str(n)) for n in range(1000)]}, thread())
    sizes = [log_size(folder)]
    for turn in range(3):
        graph.invoke(question(turn), thread(), durability="sync")
        sizes.append(log_size(folder))
    assert sizes[3] - sizes[2] < 4500  # One more list of 1,000 references alone would be about as much.


def test_an_encrypting_serializer_leaves_no_plain_text(store):
    graph = chat(TurnlogSaver(store, serde=encrypting()))
    graph.invoke(question(1, f"look at {SECRET}") | {"files": {SECRET: 1}}, thread(note=SECRET))
    graph.checkpointer.prune(["chat"])
    assert is_gone(store) and not any(b"messages" in data for data in raw_bytes(store))
    assert texts(graph)[0] == f"look at {SECRET}"
    assert store.messages("langgraph.chat") == []


def test_a_saver_with_another_allowlist_builds_only_its_own_classes(folder):
    strict = TurnlogSaver(folder, serde=JsonPlusSerializer(allowed_msgpack_modules=None))
    allowing = strict.with_allowlist([(__name__, "Point")])
    put(allowing, points=[Point(1)])
    assert values_in(allowing) == values_in(allowing) == {"points": [Point(1)]}
    assert values_in(strict) == {"points": [{"x": 1}]}


def test_the_latest_checkpoint_is_the_greatest_however_long_ago_it_was_stored(folder):
    saver = TurnlogSaver(folder)
    saver.put_writes(thread(checkpoint_id="9"), [("early", 1)], "task")
    put(saver, checkpoint_id="1")
    put(saver, checkpoint_id="9")
    for number in range(100):
        put(saver, checkpoint_id=f"2-{number:03}")
    latest = TurnlogSaver(folder).get_tuple(thread())
    assert (latest.checkpoint["id"], latest.pending_writes) == ("9", [("task", "early", 1)])
    listed = TurnlogSaver(folder).list(thread(), limit=2)
    assert [each.checkpoint["id"] for each in listed] == ["9", "2-099"]


def test_a_first_load_reads_only_what_the_state_needs(location):
    with turnlog.open(location) as store:
        saver, config, prompt = TurnlogSaver(store), None, HumanMessage("First", id="first")
        for number in range(700):
            config = put(saver, config, messages=[prompt, AIMessage(f"Answer {number}", id=str(number))])
    with turnlog.open(location) as store, counting_rows(store) as reads:
        assert [each.content for each in values_in(TurnlogSaver(store))["messages"]] == ["First", "Answer 699"]
    assert reads.rows < 700  # Of 1,400.


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_load_leaves_the_collector_as_it_was(folder, is_enabled):
    put(TurnlogSaver(folder), messages=[HumanMessage("Hello")])
    try:
        if not is_enabled:
            gc.disable()
        assert values_in(TurnlogSaver(folder)) and gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_memory_is_bounded_however_many_threads_there_are(folder, monkeypatch):
    monkeypatch.setattr(threads, "MEMORY_BYTES", 100_000)
    saver, held = TurnlogSaver(folder), []
    for number in range(20):
        values_in(saver, put(saver, thread(number), messages=[HumanMessage("x" * 10_000)]))
        held.append(weakref.ref(saver._threads.get(number)))
    gc.collect()
    assert 2 <= sum(each() is not None for each in held) <= 10
    assert values_in(saver, thread(0))["messages"][0].content == "x" * 10_000


@every_channel
def test_overlapping_runs_become_branches(location, channel):
    def run(name):
        with turnlog.open(location) as store:
            graph = chat(TurnlogSaver(store), channel)
            return [graph.invoke(question(f"{name}{turn}"), thread())["messages"][-1].content for turn in range(4)]

    with ThreadPoolExecutor() as pool:
        answers = {answer for each in pool.map(run, "ab") for answer in each}
    with turnlog.open(location) as store:
        history = chat(TurnlogSaver(store), channel).get_state_history(thread())
        assert len(answers) == 8 and answers <= {m.content for each in history for m in each.values["messages"]}


def test_a_transcript_refuses_a_place_that_is_taken_and_stores_nothing(folder):
    def write(base, text):
        return private.TranscriptWrite("t", base, base + 1, [private.TranscriptEntry(base + 1, f"id-{text}", text)])

    ours, theirs = TurnlogSaver(folder), TurnlogSaver(folder)
    first = put(ours, messages=write(0, "a"))
    second = put(theirs, first, messages=write(1, "b"))
    before = log_size(folder)
    with pytest.raises(private.TranscriptConflictError):
        put(ours, first, messages=write(1, "c"))
    with pytest.raises(ValueError, match="its base is not the head"):
        put(ours, second, messages=write(5, "c"))
    assert log_size(folder) == before
    put(ours, first, checkpoint_id=second["configurable"]["checkpoint_id"], messages=write(1, "b"))
    assert ours.get_transcript(config=first, ref=private.TranscriptRef("t", 1)) == ("t", [(1, "id-a", "a", None)], True)


@pytest.mark.slow
@every_channel
def test_a_thread_survives_a_kill_at_each_write(store, channel):
    chat(TurnlogSaver(store), channel).invoke(question(1), thread("original"))
    expected = ["Question 1", "Echo: Question 1", "look", "", "Found look", "Echo: Found look"]
    for number in count():
        saver, config = TurnlogSaver(store), thread(number)
        saver.copy_thread("original", number)

        def work(opened, config=config):
            graph = chat(TurnlogSaver(opened), channel)
            graph.invoke(question(2, "look"), config)
            graph.checkpointer.prune([config["configurable"]["thread_id"]])

        was_killed = is_killed_at(number, work, store)
        graph = chat(saver, channel)
        assert texts(graph, config) == expected[: max(2, len(texts(graph, config)))]
        graph.invoke(None, config)
        if len(texts(graph, config)) == 2:  # The question itself was not stored.
            graph.invoke(question(2, "look"), config)
        assert texts(chat(TurnlogSaver(store), channel), config) == expected
        if not was_killed:
            break
    assert number > 8 and turnlog.verify(store).ok


@pytest.mark.parametrize("channel", ["plain", "transcript"])
def test_pruning_frees_the_space_and_the_text(any_store, channel):
    graph, other = chat(TurnlogSaver(any_store), channel), chat(TurnlogSaver(any_store), channel)
    graph.invoke(question(1, SECRET * 1000), thread())
    removals = [RemoveMessage(id="q1"), RemoveMessage(id="a-q1")]
    other.update_state(thread(), {"messages": [*removals, AIMessage("Gone")], "files": {"/q1": ""}})
    before = log_size(any_store)
    graph.checkpointer.prune(["chat"])
    assert is_gone(any_store) and log_size(any_store) < before / 10
    other.invoke(question(2), thread())
    assert texts(graph) == ["Gone", "Question 2", "Echo: Question 2"]


def test_pruning_keeps_what_a_delta_channel_is_rebuilt_from_and_nothing_else(folder):
    graph = chat(TurnlogSaver(folder), "delta")
    for turn in range(6):
        graph.invoke(question(turn) | {"files": {"key": SECRET if turn == 4 else ""}}, thread())
        if turn >= 4:
            graph.checkpointer.prune(["chat"])
    assert len(texts(chat(TurnlogSaver(folder), "delta"))) == len(folder.messages("langgraph.chat")) == 12
    assert len([*graph.get_state_history(thread())]) == 1 and is_gone(folder)


@every_channel
def test_deleting_a_run_frees_its_branch_and_leaves_the_others_whole(store, channel):
    graph = chat(TurnlogSaver(store), channel)
    graph.invoke(question(1), thread(run_id="first"))
    fork = graph.get_state(thread()).config["configurable"]
    graph.invoke(question(2, SECRET), thread(run_id="second"))
    graph.invoke(question(3), thread(**fork, run_id="third"))
    graph.checkpointer.delete_for_runs(["first", "second"])
    assert is_gone(store)
    assert texts(graph) == ["Question 1", "Echo: Question 1", "Question 3", "Echo: Question 3"]
    assert {each.metadata["run_id"] for each in graph.get_state_history(thread())} == {"third"}


def test_a_deleted_thread_is_gone_and_its_id_can_be_used_again(store):
    graph, other = chat(TurnlogSaver(store)), chat(TurnlogSaver(store))
    graph.invoke(question(1, SECRET), thread())
    other.checkpointer.delete_thread("chat")
    assert is_gone(store) and store.list() == []
    graph.invoke(question(2), thread())
    assert texts(other) == ["Question 2", "Echo: Question 2"]


def test_any_id_names_a_thread_and_is_listed_as_text(folder):
    saver, ids = TurnlogSaver(folder), [7, uuid.UUID(int=1), "Ünï/code", "", "long" * 100]
    for thread_id in ids:
        put(saver, thread(thread_id), name=str(thread_id))
    saver.copy_thread(ids[-1], "copy" * 100)
    saver.prune(ids)
    listed = {each.config["configurable"]["thread_id"]: values_in(saver, each.config) for each in saver.list(None)}
    assert listed == {str(each): {"name": str(each)} for each in ids} | {"copy" * 100: {"name": ids[-1]}}


def test_wrong_arguments_destroy_nothing(folder):
    saver = TurnlogSaver(folder)
    put(saver, thread("a"), n=1)
    put(saver, thread("b"), n=2)
    with pytest.raises(turnlog.ConfigError, match="list of ids"):
        saver.prune("ab", strategy="delete")
    with pytest.raises(turnlog.ConfigError, match="strategy"):
        saver.prune(["a"], strategy="newest")
    with pytest.raises(turnlog.SessionExistsError):
        saver.copy_thread("a", "b")
    assert [values_in(saver, thread(each)) for each in "ab"] == [{"n": 1}, {"n": 2}]


@pytest.mark.slow
def test_a_version_that_lacks_a_private_name_is_refused_clearly():
    code = "import langgraph.graph, langgraph.checkpoint.serde.types as t; del t._TranscriptRef\n"
    done = subprocess.run(
        [sys.executable, "-c", code + "import turnlog.adapters.langgraph"], capture_output=True, text=True
    )
    assert "TurnlogSaver does not work with langgraph-checkpoint" in done.stderr and "_TranscriptRef" in done.stderr
