"""Random graphs, run in the same way on our saver and on LangGraph's in-memory one."""

import operator
import random
from typing import Annotated, Any, TypedDict

import pytest

from tests.support.graphs import CHANNELS, encrypting, thread

# isort: split
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

import turnlog
from turnlog.adapters.langgraph import TurnlogSaver, steps

ODD_VALUES = [1, True, 1.0, -0.0, None, "", "x" * 200, b"\xff", {1, 2}, [[1], {"$": 1}], {"7": 1, 7: [2], "": {"+": 3}}]
KINDS = ["say", "say", "edit", "remove", "file", "odd", "ask", "subgraph", "send"]


def node(kind, name, channel):
    def run(state):
        messages = state["messages"]
        mark = f"{name}-{state.get('turn')}-{len(messages)}"
        choice = random.Random(mark)
        if kind == "edit":
            message = choice.choice(messages)
            if channel == "delta":  # Its writes would change too, if they happen not to be stored yet.
                message = message.model_copy(deep=True)
            message.additional_kwargs["flag"] = choice.choice([1, True, 1.0, "one"])
            # A plain channel is stored whole, so the edit need not be written back.
            return {"messages": [AIMessage("edited", id=mark) if channel == "plain" else message]}
        if kind == "remove" and len(messages) > 2:
            return {"messages": [RemoveMessage(id=choice.choice(messages).id)]}
        if kind == "file":
            files = {**state.get("files", {}), choice.choice("abcdef"): mark * choice.choice([1, 30])}
            return {"files": dict(choice.sample(list(files.items()), max(1, len(files) - choice.randrange(2))))}
        if kind == "odd":
            return {"odd": choice.choice(ODD_VALUES), "notes": choice.choices(ODD_VALUES, k=3)}
        return {"messages": [AIMessage(interrupt(mark) if kind == "ask" else f"Said {mark}", id=mark)]}

    return run


def random_graph(choice, channel, prefix="n"):
    channels = {"messages": Annotated[list, CHANNELS[channel]()], "notes": Annotated[list, operator.add]}
    state = TypedDict("State", channels | {"files": dict, "odd": Any, "turn": int})
    graph, last = StateGraph(state), START
    for number in range(choice.randint(2, 4)):
        kind, name = choice.choice(KINDS), f"{prefix}{number}"
        if kind == "subgraph" and prefix == "n":
            graph.add_node(name, random_graph(choice, "plain", f"s{number}").compile()).add_edge(last, name)
        elif kind == "send":
            graph.add_node(name, lambda arg: {"notes": [[arg["part"], len(arg["state"]["messages"])]]})
            graph.add_conditional_edges(last, lambda s, to=name: [Send(to, {"part": n, "state": s}) for n in (1, 2)])
        else:
            graph.add_node(name, node(kind, name, channel)).add_edge(last, name)
        last = name
    return graph


def seen(snapshot):
    """As text, since `==` takes 1 for True. Ids and times differ from run to run."""
    tasks = [(task.name, [each.value for each in task.interrupts], task.result) for task in snapshot.tasks]
    metadata = sorted((snapshot.metadata | {"parents": None}).items())
    return repr([snapshot.values, snapshot.next, metadata, tasks])


def act(graph, choice, turn, history):
    """One random action. `history` has the checkpoints that may be gone back to, the latest first."""
    config, action = thread(), choice.choice(["talk", "talk", "talk", "travel", "update"])
    if history and action != "talk":
        config = choice.choice(history).config
    # Edits in place race with the writes in the background, on any saver.
    options = {"durability": "exit" if choice.random() < 0.2 else "sync"}
    if history and action == "update":
        graph.update_state(config, {"messages": [HumanMessage(f"Update {turn}", id=f"u{turn}")]}, as_node="n0")
    elif history and action == "travel":
        graph.invoke(None, config, **options)
    elif history and history[0].interrupts:
        graph.invoke(Command(resume=f"Answer {turn}"), config, **options)
    else:
        graph.invoke({"messages": [HumanMessage(f"Question {turn}", id=f"q{turn}")], "turn": turn}, config, **options)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 24))])
def test_states_and_history_are_those_of_the_in_memory_saver(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_KEYFRAME_EVENTS", 24)
    choice = random.Random(seed)
    builder = random_graph(choice, list(CHANNELS)[seed % 3])
    serde = encrypting() if seed % 4 == 1 else None
    theirs, pruned = builder.compile(InMemorySaver()), set()
    with turnlog.open(tmp_path / "threads.db") as store:
        ours = builder.compile(TurnlogSaver(store, serde=serde))
        histories = [[], []]
        for turn in range(10):
            for graph, history in zip((theirs, ours), histories, strict=True):
                act(graph, random.Random(f"{seed}-{turn}"), turn, history)
            if choice.random() < 0.15:
                ours.checkpointer.prune(["chat"])
                pruned |= {
                    each.config["configurable"]["checkpoint_id"] for each in [*theirs.get_state_history(thread())][1:]
                }
            if choice.random() < 0.3:
                ours = builder.compile(TurnlogSaver(store, serde=serde))  # It has nothing in memory.
            assert seen(ours.get_state(thread())) == seen(theirs.get_state(thread()))
            kept = [
                each
                for each in theirs.get_state_history(thread())
                if each.config["configurable"]["checkpoint_id"] not in pruned
            ]
            histories = [kept, [*ours.get_state_history(thread())]]
            assert [*map(seen, histories[1])] == [*map(seen, histories[0])]
        assert turnlog.verify(store).ok
