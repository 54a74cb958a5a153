"""The probes for LangGraph: a scripted chat on one checkpointer, which is named by `saver` and `location`.

A turn is a question of 120 characters and an answer of 400. Every third also has a tool call with a result of 800. The
text is English prose, so that it compresses as real text does.
"""

import gc
import operator
import os
import random
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pydoc_data.topics import topics
from typing import Annotated, Any, TypedDict

import turnlog
from benchmarks.probes import Clock, Facts, main

_PROSE = " ".join(" ".join(topics.values()).split())
_USAGE = {"input_tokens": 1200, "output_tokens": 90, "total_tokens": 1290}
_LONG_SESSION = "langgraph.long"


def fill(clock: Clock, saver: str, location: str, turns: int, state: str = "messages") -> Facts:
    """Run a thread for that many turns."""
    with _graph(saver, location, state) as graph, clock:
        for turn in range(turns):
            messages = _turn(graph, "long", turn)
    return _facts(messages)


def seed(clock: Clock, saver: str, location: str, turns: int) -> Facts:
    """Give a thread the messages of that many turns in one step, which spares the official savers gigabytes."""
    with _graph(None, location) as unsaved, _graph(saver, location) as graph:
        messages = [message for turn in range(turns) for message in _turn(unsaved, "long", turn)]
        graph.update_state(_config("long"), {"messages": messages}, as_node="model")
    return _facts(messages)


def replay(clock: Clock, source: str, target: str) -> Facts:
    """Give an empty store the long thread of another, in the appends in which `TurnlogSaver` made it."""
    with turnlog.open(source) as original, turnlog.open(target) as store:
        store.create(_LONG_SESSION).close()
        cursor, batch = store.cursor(_LONG_SESSION), []
        for event in original.events(_LONG_SESSION):
            batch.append(event)
            if event.type in ("langgraph/step", "langgraph/task"):
                store.append(_LONG_SESSION, batch, at=cursor)
                batch = []
    return {"events": cursor.next_seq}


def first_load(clock: Clock, saver: str, location: str) -> Facts:
    """`get_state` in a process that has connected, and has loaded only another, short thread."""
    with _graph(saver, location) as graph:
        graph.get_state(_config("short"))
        gc.collect()  # Or the imports leave a full collection due, which takes longer than a load.
        with clock:
            messages = graph.get_state(_config("long")).values["messages"]
    return _facts(messages)


def later_turn(clock: Clock, saver: str, location: str, count: int) -> Facts:
    """The mean of some more turns of the long thread, after one that is not timed."""
    with _graph(saver, location) as graph:
        first = sum(each.type == "human" for each in graph.get_state(_config("long")).values["messages"])
        _turn(graph, "long", first)
        with clock:
            for turn in range(first + 1, first + 1 + count):
                _turn(graph, "long", turn)
    clock.seconds /= count
    return {"turns": count}


def early_turn(clock: Clock, saver: str, location: str, threads: int) -> Facts:
    """The mean of turns 2 to 10 of some new threads."""
    with _graph(saver, location) as graph:
        names = [uuid.uuid4().hex for _ in range(threads)]
        for name in ["short", *names]:
            _turn(graph, name, 0)
        with clock:
            for name in names:
                for turn in range(1, 10):
                    messages = _turn(graph, name, turn)
    clock.seconds /= 9 * threads
    return _facts(messages)


@contextmanager
def _graph(saver: str | None, location: str, state: str = "messages") -> Iterator[Any]:
    """`state` is `messages`, `delta` for the same in a `DeltaChannel`, or `files` for a dict that grows as well."""
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    from langchain_core.messages import AIMessage, ToolMessage
    from langgraph.channels.delta import DeltaChannel
    from langgraph.graph import END, START, StateGraph
    from langgraph.graph.message import _messages_delta_reducer, add_messages

    def model(values: dict[str, Any]) -> dict[str, Any]:
        last = values["messages"][-1]
        common = {"id": _id(last.id), "usage_metadata": _USAGE, "response_metadata": {"model_name": "scripted"}}
        if last.type == "human" and int(last.content.split()[0]) % 3 == 0:
            call = {"name": "lookup", "args": {"query": _text(last.id, 40)}, "id": _id("call" + last.id)}
            return {"messages": [AIMessage("", tool_calls=[call], **common)]}
        files = {f"/notes/{last.id[:8]}.md": _text("file" + last.id, 800)}
        return {"messages": [AIMessage(_text(last.id, 400), **common)]} | ({"files": files} if state == "files" else {})

    def tools(values: dict[str, Any]) -> dict[str, Any]:
        last = values["messages"][-1]
        return {"messages": [ToolMessage(_text(last.id, 800), tool_call_id=last.tool_calls[0]["id"], id=_id(last.id))]}

    channels = {
        "messages": Annotated[list, DeltaChannel(_messages_delta_reducer) if state == "delta" else add_messages]
    }
    if state == "files":
        channels["files"] = Annotated[dict, operator.or_]
    graph = StateGraph(TypedDict("State", channels)).add_node("model", model).add_node("tools", tools)
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", lambda s: "tools" if s["messages"][-1].tool_calls else END, ["tools", END])
    with _saver(saver, location) as checkpointer:
        yield graph.compile(checkpointer=checkpointer)


@contextmanager
def _saver(name: str | None, location: str) -> Iterator[Any]:
    if name is None:
        yield None
    elif name == "TurnlogSaver":
        from turnlog.adapters.langgraph import TurnlogSaver

        with turnlog.open(location) as store:
            yield TurnlogSaver(store)
    else:
        from langgraph.checkpoint.postgres import PostgresSaver
        from langgraph.checkpoint.sqlite import SqliteSaver

        with (SqliteSaver if name == "SqliteSaver" else PostgresSaver).from_conn_string(location) as saver:
            saver.setup()
            yield saver


def _turn(graph: Any, thread_id: str, turn: int) -> list[Any]:
    from langchain_core.messages import HumanMessage

    question = HumanMessage(f"{turn} {_text(f'q{turn}', 120)}", id=_id(f"q{turn}"))
    return graph.invoke({"messages": [question]}, _config(thread_id))["messages"]


def _config(thread_id: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": thread_id}}


def _text(seed: str, size: int) -> str:
    start = random.Random(seed).randrange(len(_PROSE) - size)
    return _PROSE[start : start + size]


def _id(seed: str) -> str:
    return str(uuid.UUID(int=random.Random(seed).getrandbits(128)))


def _facts(messages: list[Any]) -> Facts:
    return {"messages": len(messages), "checksum": zlib.crc32("".join(each.content for each in messages).encode())}


if __name__ == "__main__":
    main(globals())
