"""A title never quotes a message that was cleared or replaced, whether it comes from a scan or from a checkpoint."""

from asyncio import run

import pytest

import turnlog
from turnlog.adapters.openai_agents import TurnlogSession

pytestmark = pytest.mark.parametrize("answer", ["Short.", "Long. " * 60_000], ids=["scanned", "checkpointed"])


@pytest.fixture
def titles(folder):
    """The title as this store gives it, and as a newly opened one does."""

    def both():
        with turnlog.open(folder.settings.url) as other:
            return {folder.summary("s").title, other.summary("s").title}

    return both


def replace(writer, event, text):
    operation = {"op": "replace", "startSeq": event.seq, "endSeq": event.seq}
    message = {**event.data, "id": text, "content": [{"type": "text", "text": text}]}
    return writer.append("user/message", message, surface_op=operation, source_event_seqs=[event.seq])


@pytest.mark.parametrize(("source", "expected"), [(None, "hidden"), ("fallback", "hidden"), ("user", "Named")])
def test_a_replaced_first_message(folder, titles, answer, source, expected):
    with folder.create("s") as writer:
        for question in ("secret", "second"):
            with writer.turn(system=f"Before the {question} question") as turn:
                turn.user(question)
                turn.assistant(answer)
        first, second = (event for event in folder.events("s") if event.type == "user/message")
        if source:
            cited = [first.seq] * (source == "fallback")
            writer.append("session/title", {"title": "Named", "source": {"kind": source}, "messageSeqs": cited})
        replace(writer, second, "changed")
        assert titles() == {"Named" if source else "secret"}
        replace(writer, first, "hidden")
    assert titles() == {expected}


def test_a_first_message_that_was_compacted_away(folder, titles, answer):
    with folder.create("s") as writer:
        for question in ("first", "second"):
            with writer.turn() as turn:
                turn.user(question)
                turn.assistant(answer)
        writer.compact("A summary", keep_last=2)
    assert titles() == {"second"}


def test_an_adapters_title_is_from_the_items_that_remain(folder, titles, answer):
    session = TurnlogSession(folder, "s")

    def add(question):
        run(session.add_items([{"role": "user", "content": question}, {"role": "assistant", "content": answer}]))

    add("secret")
    run(session.pop_item())
    assert titles() == {"secret"}
    run(session.pop_item())
    assert titles() == {None}
    add("second")
    assert titles() == {"second"}
    run(session.clear_session())
    add("third")
    assert titles() == {"third"}
