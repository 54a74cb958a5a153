"""Small scripted graphs for LangGraph. Importing this skips a test module if LangGraph is missing."""

import operator
import os
from typing import Annotated, TypedDict

import pytest

pytest.importorskip("langgraph.graph", reason="needs the extra `langgraph`")

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import _messages_delta_reducer, add_messages

CHANNELS = {
    "plain": lambda: add_messages,
    "delta": lambda: DeltaChannel(_messages_delta_reducer, snapshot_frequency=7),
    "transcript": lambda: TranscriptChannel,
}
USAGE = {"input_tokens": 12, "output_tokens": 3, "total_tokens": 15}


def thread(thread_id="chat", **more):
    return {"configurable": {"thread_id": thread_id, **more}}


def chat(saver, channel="plain"):
    """It echoes each question and keeps it as a file. One that begins with "look" goes to a tool first."""

    def model(state):
        last = state["messages"][-1]
        about = {"id": f"a-{last.id}", "usage_metadata": USAGE, "response_metadata": {"model_name": "scripted"}}
        if last.type == "human" and last.content.startswith("look"):
            call = {"name": "lookup", "args": {"id": last.content}, "id": f"c-{last.id}"}
            return {"messages": [AIMessage("", tool_calls=[call], **about)]}
        return {"messages": [AIMessage(f"Echo: {last.content}", **about)], "files": {f"/{last.id}": last.content}}

    def tools(state):
        [call] = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage(f"Found {call['args']['id']}", tool_call_id=call["id"], id=f"t-{call['id']}")]}

    channels = {"messages": Annotated[list, CHANNELS[channel]()], "files": Annotated[dict, operator.or_]}
    graph = StateGraph(TypedDict("State", channels)).add_node(model).add_node(tools)
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", lambda s: "tools" if s["messages"][-1].tool_calls else END, ["tools", END])
    return graph.compile(checkpointer=saver)


def question(number, text=None):
    return {"messages": [HumanMessage(text or f"Question {number}", id=f"q{number}")]}


def texts(graph, config=None):
    return [each.content for each in graph.get_state(config or thread()).values.get("messages", ())]


def log_size(store, session_id="langgraph.chat"):
    return sum(len(event.line) for event in store.events(session_id))


class _Cipher:
    """As with a real cipher, no two ciphertexts are alike."""

    def encrypt(self, plaintext):
        key = os.urandom(8)
        return "xor", key + self._mix(key, plaintext)

    def decrypt(self, name, ciphertext):
        return self._mix(ciphertext[:8], ciphertext[8:])

    def _mix(self, key, data):
        return bytes(byte ^ key[place % 8] for place, byte in enumerate(data))


def encrypting():
    return EncryptedSerializer(_Cipher())
