"""`store.transcript` of a thread."""

import operator
import random
from typing import Annotated, TypedDict

import pytest

from tests.support.graphs import CHANNELS, chat, encrypting, question, thread
from tests.support.reads import counting_rows
from tests.support.transcripts import in_pages, words

# isort: split
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.graph import START, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES

import turnlog
from turnlog.adapters.langgraph import TurnlogSaver

SESSION = "langgraph.chat"


@pytest.fixture
def store(tmp_path):
    with turnlog.open(tmp_path / "s.db") as store:
        yield store


def update(graph, messages, config=None):
    graph.update_state(config or thread(), {"messages": messages}, as_node="tools")


def removals(messages):
    return [RemoveMessage(each.id) for each in messages]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("channel", CHANNELS)
def test_the_pages_add_up_to_all_that_the_user_saw(store, channel, seed):
    graph, chance = chat(TurnlogSaver(store), channel), random.Random(seed)
    seen, earlier, config = {}, [], thread()  # Texts by id; and checkpoints to go back to, with what was seen there.
    for number in range(30):
        held = graph.invoke(question(number, f"look {number}" if number % 4 == 0 else None), config)["messages"]
        new = held[[each.id for each in held].index(f"q{number}") :]
        seen |= {each.id: each.content or "lookup" for each in new}
        earlier.append((graph.get_state(thread()).config, dict(seen)))
        config, roll = thread(), chance.random()
        if roll < 0.1 and len(held) > 2:
            update(graph, removals(held[: chance.randrange(1, len(held) - 1)]))
        elif roll < 0.2:
            summary = HumanMessage("So far", id=f"s{number}", additional_kwargs={"lc_source": "summarization"})
            kept = held[len(held) - chance.randrange(3) :]
            update(graph, [RemoveMessage(REMOVE_ALL_MESSAGES), summary, *kept])
        elif roll < 0.3:
            update(graph, removals(new[-1:]))
            del seen[new[-1].id]
        elif roll < 0.4:
            update(graph, [AIMessage(f"Edited {number}", id=new[-1].id)])
            seen[new[-1].id] = f"Edited {number}"
        elif roll < 0.5 and number < 29:
            config, before = chance.choice(earlier)
            seen = dict(before)
    whole = store.transcript(SESSION)
    assert words(whole) == list(seen.values())
    assert in_pages(store, SESSION, chance) == whole
    events = store.read(SESSION).events
    assert all((events[it["seq"]].type, events[it["seq"]].time) == ("langgraph/message", it["time"]) for it in whole)


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_thread_that_was_emptied_or_pruned(store, channel):
    saver = TurnlogSaver(store)
    graph = chat(saver, channel)
    graph.invoke(question(0), thread())
    update(graph, removals(graph.get_state(thread()).values["messages"]))
    assert store.transcript(SESSION) == []
    for number in (1, 2):
        graph.invoke(question(number), thread())
    whole = store.transcript(SESSION)
    saver.prune(["chat"])
    assert words(whole) == ["Question 1", "Echo: Question 1", "Question 2", "Echo: Question 2"]
    assert store.transcript(SESSION) == whole


def test_equal_messages_without_ids_are_all_there(store):
    state = TypedDict("State", {"messages": Annotated[list, operator.add]})  # noqa: UP013
    graph = StateGraph(state).add_node("model", lambda _: {"messages": [{"role": "assistant", "content": "Yes."}]})
    graph = graph.add_edge(START, "model").compile(checkpointer=TurnlogSaver(store))
    for _ in range(3):
        graph.invoke({"messages": [{"role": "user", "content": "Again"}]}, thread())
    assert words(in_pages(store, SESSION, random.Random(2))) == ["Again", "Yes."] * 3


def test_an_encrypted_thread_has_no_transcript(store):
    chat(TurnlogSaver(store, serde=encrypting())).invoke(question(0), thread())
    assert store.transcript(SESSION) == []


@pytest.mark.slow
@pytest.mark.parametrize("channel", CHANNELS)
def test_a_page_reads_only_the_end_of_the_log(store, channel):
    graph = chat(TurnlogSaver(store), channel)
    for number in range(200):
        graph.invoke(question(number), thread())
    with counting_rows(store) as reads:
        assert words(store.transcript(SESSION, last=20))[0] == "Question 190"
    assert reads.rows < store.cursor(SESSION).next_seq / 2


@pytest.mark.slow
@pytest.mark.parametrize("channel", ["plain", "transcript"])
def test_a_page_does_not_read_back_to_a_distant_keyframe(store, channel):
    graph = chat(TurnlogSaver(store), channel)
    update(graph, [HumanMessage(f"Old {number}", id=str(number)) for number in range(3000)])
    for number in range(45):  # The first is followed by a keyframe, and that is too large for another to be due.
        graph.invoke(question(number), thread())
    for read in (store.transcript, store.messages):
        with counting_rows(store) as reads:
            assert words(read(SESSION, last=4)) == [f"{echo}Question {n}" for n in (43, 44) for echo in ("", "Echo: ")]
        assert reads.rows < 250  # The turns have 315.
