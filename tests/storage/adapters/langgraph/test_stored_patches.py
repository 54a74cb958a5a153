"""A pinned thread that has every form of a tree and of a patch, and whose id is too long for its session's id."""

import shutil
from pathlib import Path

import pytest

from tests.support.graphs import thread
from tests.support.transcripts import words

# isort: split
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.types import Send

import turnlog
from turnlog.adapters.langgraph import TurnlogSaver
from turnlog.adapters.langgraph.private import DeltaSnapshot

THREAD_ID = "A long name. " * 30
MESSAGES = [HumanMessage(f"Message {number}", id=f"m{number}") for number in range(24)]
STATES = [
    {"messages": MESSAGES[:20], "files": {"a": 1, "b": 2.5, "c": None, 7: "x" * 120, "$": [True, "text"]}},
    {"messages": MESSAGES[:21], "files": {"a": 1, "c": b"\xff"}},
    {"messages": MESSAGES[:21], "tasks": [Send("worker", {"messages": MESSAGES[:21]}), Send("other", 1)]},
    {"messages": [*MESSAGES[2:20], MESSAGES[22]], "counts": DeltaSnapshot([1, 2])},
    {"messages": [*MESSAGES[2:20], *MESSAGES[22:]]},
]
WRITES = [("messages", MESSAGES[2:20]), ("tasks", Send("worker", "x" * 120))]


def write(saver):
    config = thread(THREAD_ID, checkpoint_ns="")
    for number, state in enumerate(STATES):
        checkpoint = empty_checkpoint() | {"id": str(number), "channel_values": state}
        config = saver.put(config, checkpoint, {"step": number}, dict.fromkeys(state, 1))
    saver.put_writes(config, WRITES, "task", "path")


@pytest.mark.parametrize("is_pinned", [True, False])
def test_every_form_is_read_back(tmp_path, is_pinned):
    if is_pinned:
        shutil.copytree(Path(__file__).with_name("stored_patches"), tmp_path / "sessions")
    with turnlog.open(tmp_path / "sessions") as store:
        if not is_pinned:
            write(TurnlogSaver(store))
        stored = [*TurnlogSaver(store).list(None)]
        assert {each.config["configurable"]["thread_id"] for each in stored} == {THREAD_ID}
        assert [each.checkpoint["channel_values"] for each in reversed(stored)] == STATES
        assert stored[0].pending_writes == [("task", *each) for each in WRITES]
        assert words(store.messages(TurnlogSaver.id_of(THREAD_ID))) == [each.content for each in STATES[-1]["messages"]]
