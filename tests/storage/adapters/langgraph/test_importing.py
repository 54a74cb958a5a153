import re
from pathlib import Path

import pytest

from tests.support.graphs import chat, question, texts, thread

# isort: split
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

import turnlog
from turnlog.adapters.langgraph import TurnlogSaver, import_threads, importing

ROOT = Path(__file__).resolve().parents[4]


@pytest.fixture(params=["sqlite", "postgres"])
def source(request, tmp_path):
    module = pytest.importorskip(f"langgraph.checkpoint.{request.param}", reason="needs the extra `bench`")
    if request.param == "sqlite":
        opened = module.SqliteSaver.from_conn_string(str(tmp_path / "old.db"))
    else:
        opened = module.PostgresSaver.from_conn_string(request.getfixturevalue("postgres_url"))
    with opened as saver:
        saver.setup()
        yield saver


def history(graph, thread_id):
    return [*graph.get_state_history(thread(thread_id))]


@pytest.mark.parametrize("channel", ["plain", "delta"])
def test_threads_come_over_with_their_history_and_go_on(source, folder, channel, monkeypatch):
    monkeypatch.setattr(importing, "_PAGE", 2)
    old, new, told = chat(source, channel), chat(TurnlogSaver(folder), channel), []
    for turn in range(4):
        old.invoke(question(turn, "look" if turn == 1 else None), thread("a"))
    old.invoke(question(4), history(old, "a")[3].config)
    for copy in "bc":  # These have the same checkpoint's id as the first thread.
        first = source.get_tuple(history(old, "a")[-1].config)
        source.put(
            thread(copy, checkpoint_ns=""), first.checkpoint, first.metadata, first.checkpoint["channel_versions"]
        )

    report = import_threads(source, new.checkpointer, progress=lambda outcome, total: told.append(total))
    assert report.totals == {"copied": 3} and told == [3, 3, 3]
    assert all(history(new, each) == history(old, each) for each in "abc")

    new.invoke(question(5), thread("a"))
    assert texts(new, thread("a")) == [*texts(old, thread("a")), "Question 5", "Echo: Question 5"]
    assert import_threads(source, new.checkpointer).totals == {"unchanged": 3}


def test_a_run_that_was_cut_short_is_finished_by_the_next(source, folder, monkeypatch):
    old, saver = chat(source), TurnlogSaver(folder)
    old.invoke(question(1) | {"files": {"odd": float("nan")}}, thread("a"))

    def fail(*arguments):
        raise turnlog.BackendError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(saver, "put_writes", fail)
        report = import_threads(source, saver, ["a", "missing"])
    assert report.totals == {"failed": 2} and "the disk is full" in report["a"].reason
    assert import_threads(source, saver).totals == {"copied": 1}
    assert texts(chat(saver), thread("a")) == texts(old, thread("a"))
    assert [len(each.pending_writes) for each in saver.list(None)] == [
        len(each.pending_writes) for each in source.list(None)
    ]


def test_what_differs_in_the_store_is_reported_and_left(folder):
    old, saver = chat(InMemorySaver(), "transcript"), TurnlogSaver(folder)
    for turn in range(2):
        old.invoke(question(turn, f"A secret {turn}"), thread())
    assert import_threads(old.checkpointer, saver).ok
    assert history(chat(saver, "transcript"), "chat") == history(old, "chat")
    turnlog.redact(folder, ["secret"])
    assert import_threads(old.checkpointer, saver).totals == {"diverged": 1}
    assert texts(chat(saver, "transcript"))[0] == "A [redacted] 0"


def test_a_thread_that_waits_in_a_subgraph_resumes_after_the_import(source, folder):
    from langgraph.graph import START, MessagesState, StateGraph

    inner = (
        StateGraph(MessagesState).add_node("ask", lambda s: {"messages": [interrupt("Sure?")]}).add_edge(START, "ask")
    )
    builder = StateGraph(MessagesState).add_node("inner", inner.compile()).add_edge(START, "inner")
    builder.compile(source).invoke(question(1), thread())
    saver = TurnlogSaver(folder)
    assert import_threads(source, saver).ok
    builder.compile(saver).invoke(Command(resume="Yes"), thread())
    assert texts(builder.compile(saver)) == ["Question 1", "Yes"]
    assert import_threads(source, saver).totals == {"unchanged": 1}


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    sqlite = pytest.importorskip("langgraph.checkpoint.sqlite", reason="needs the extra `bench`")
    monkeypatch.chdir(tmp_path)
    with sqlite.SqliteSaver.from_conn_string("checkpoints.db") as old:
        chat(old).invoke(question(1), thread())
    with turnlog.open("threads.db") as store:
        names = {"builder": chat(None).builder, "store": store, "SqliteSaver": sqlite.SqliteSaver}
        for page in ("README.md", "docs/adapters.md"):
            [example] = re.findall(r"^```py\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
            exec(example, names)
        assert {each.title for each in store.find()} == {"Will it rain?", "Question 1"}
