"""`turn.messages`: what it gives, what it keeps in memory, and that memory never gives what the store would not."""

import asyncio
import random

import pytest

import turnlog
from tests.support.attachments import png
from turnlog import aio
from turnlog.core.attachments import cache
from turnlog.core.follow import remembered
from turnlog.core.follow.ranges import Ranges
from turnlog.providers import to_anthropic, to_openai


def texts(messages):
    return [block.get("text", block["type"]) for message in messages for block in message["content"]]


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or original(*args, **options))
    return calls


def test_the_system_prompt_comes_before_the_last_messages(any_store):
    with any_store.create("s") as writer, writer.turn(system="Old.") as turn:
        assert texts(turn.messages()) == texts(turn.messages(last=0)) == ["Old."]
        turn.user("One")
        turn.tool_result(turn.tool_call("ls", {}), "Two")
    with any_store.resume("s") as writer, writer.turn(system="New.") as turn:
        assert texts(turn.messages(last=1)) == ["New.", "tool-call", "Two"]
        turn.user("Three")
        assert texts(turn.messages(last=1)) == ["New.", "Three"]
        assert turn.messages(last=4) == turn.messages(last=9) == turn.messages() == any_store.messages("s")
        with pytest.raises(ValueError, match="number of messages"):
            turn.messages(last=-1)
        turn.assistant("Four")
    with turnlog.Store(any_store.settings) as store, store.resume("s") as writer, writer.turn() as turn:
        assert texts(turn.messages(last=1)) == ["New.", "Four"]


def test_changes_to_the_prompt_are_kept_and_are_not_all_that_is_sent(store):
    def change(words):
        message = {"id": words, "role": "system", "source": {"kind": "system-prompt"}}
        message["content"] = [{"type": "text", "text": words}]
        writer.append("system/message", {"turn": 1, "step": 1, "message": message})

    with store.create("s") as writer, writer.turn(system="Head.") as turn:
        turn.user("One")
        change("Early.")
        turn.user("Two")
        change("Late.")
        for _ in ("read", "remembered"):
            assert texts(turn.messages(last=1)) == ["Head.", "Early.", "Two", "Late."]
            turn.messages()


@pytest.mark.parametrize("seed", range(4))
def test_it_always_agrees_with_the_store(folder, seed):
    rng = random.Random(seed)
    for number in range(6):
        with folder.create("s", exist_ok=True) as writer, writer.turn(system=f"Prompt {number // 2}") as turn:

            def refused():
                with pytest.raises(turnlog.InvalidEventError):
                    writer.append("turn/start", {"turn": 99})

            steps = [
                lambda: turn.user(f"Question {rng.random()}"),
                lambda: turn.assistant(rng.choice(["", "Yes."])),
                lambda: turn.tool_result(turn.tool_call("ls", {}), "Seen."),
                lambda: writer.compact("Summary", keep_last=rng.randrange(5)),
                lambda: turn.system(f"Prompt {rng.random()}"),
                refused,
            ]
            for step in rng.choices(steps, [4, 4, 4, 1, 1, 1], k=25):
                step()
                last = rng.choice([None, 1, 3, 10])
                found, [head, *_], end = turn.messages(last), folder.messages("s"), folder.messages("s", last=last)
                assert found == (end if head in end else [head, *end])


def test_an_offloaded_image_is_not_sent_again(store):
    with store.create("s") as writer, writer.turn() as turn:
        turn.user([writer.attach(png(1))])
        assert "base64" in str(to_openai(turn.messages(), store.read_attachment))
        writer.append("image/offload", {"targets": [{"seq": writer.next_seq - 1, "imageIndexes": [0]}]})
        assert "base64" not in str(to_openai(turn.messages(), store.read_attachment))


def test_no_row_is_read_and_no_image_fetched_twice(store, monkeypatch):
    fetches = count_calls(monkeypatch, turnlog.Store, "stream_attachment")
    for number in range(2):
        with store.create("s", exist_ok=True) as writer, writer.turn(system="Be brief.") as turn:
            turn.user("Look.")
            turn.messages()
            reads = count_calls(monkeypatch, Ranges, "lines")
            for shade in range(3):
                turn.tool_result(turn.tool_call("look", {}), [writer.attach(png(3 * number + shade))])
                request = to_openai(turn.messages(), store.read_attachment)
            assert not reads
    assert len(fetches) == 6
    assert request == to_openai(store.messages("s"), store.read_attachment)


def test_changing_what_was_given_changes_nothing_later(store):
    def spoil(value):
        for each in list(value.values() if isinstance(value, dict) else value):
            if isinstance(each, dict | list):
                spoil(each)
        value.clear()

    call = {"id": "c", "type": "function", "function": {"name": "f"}, "extra": {"nested": [1]}}
    with store.create("s") as writer, writer.turn(system="Be brief.") as turn:
        turn.user(["Look.", writer.attach(png(1))])
        turn.assistant({"choices": [{"message": {"role": "assistant", "tool_calls": [call], "more": [[1]]}}]})
        for last in (1, None):
            spoil(turn.messages(last))
            spoil(turn.pending_calls())
            for convert in (to_openai, to_anthropic):
                spoil(convert(turn.messages(last), store.read_attachment))
        assert turn.messages() == store.messages("s")
        assert turn.pending_calls() == store.messages("s")[-1]["content"]


def test_what_is_kept_is_bounded(store, monkeypatch):
    monkeypatch.setattr(remembered, "MOST_BYTES", 3000)
    monkeypatch.setattr(cache, "MOST_BYTES", len(png(1)) + len(png(2)))
    fetches = count_calls(monkeypatch, turnlog.Store, "stream_attachment")
    with store.create("s") as writer, writer.turn() as turn:
        turn.user([writer.attach(png(shade)) for shade in (1, 2, 3)])
        for _ in range(3):
            to_openai(turn.messages(), store.read_attachment)
        assert len(fetches) == 2 + 3
        turn.user("long " * 1000)
        reads = count_calls(monkeypatch, Ranges, "lines")
        assert turn.messages() == turn.messages()
        assert len(reads) == 2


def test_a_kept_image_is_given_neither_to_another_owner_nor_after_its_deletion(any_store):
    ann, bob = (any_store.scoped({"user": name}) for name in ("ann", "bob"))
    with ann.create("s") as writer, writer.turn() as turn:
        turn.user([image := writer.attach(png(1))])
        to_openai(turn.messages(), ann.read_attachment)
        with pytest.raises(turnlog.AttachmentNotFoundError):
            bob.read_attachment(image)
    with turnlog.Store(any_store.settings) as elsewhere:
        elsewhere.delete("s")
    with pytest.raises(turnlog.AttachmentNotFoundError):
        ann.read_attachment(image)


@pytest.mark.parametrize(
    "erase", [lambda store: turnlog.redact(store, ["0123456789"]), lambda store: turnlog.delete(store, ["s"])]
)
def test_no_text_is_given_after_it_was_erased(any_store, erase):
    """A lock keeps the job out. Where there is none, the writer must notice. The secret is as long as the marker."""
    with turnlog.Store(any_store.settings) as elsewhere, any_store.create("s") as writer:
        turn = writer.turn().__enter__()
        turn.user("The key is 0123456789.")
        turn.messages()
        if erase(elsewhere).ok:
            with pytest.raises((turnlog.WriteConflictError, turnlog.SessionNotFoundError)):
                turn.messages()
        else:
            assert turn.messages() == elsewhere.messages("s")


def test_a_pending_call_has_what_its_api_gave_also_after_a_pause(store):
    call = {"type": "tool_use", "id": "t", "name": "click", "input": {}, "toolset_name": "computer"}
    with store.create("s") as writer, writer.turn() as turn:
        turn.user("Go.")
        turn.assistant([call, call | {"id": "u"}])
        turn.tool_result("u", "Done.")
        [pending] = turn.pending_calls()
        turn.pause()
    with store.resume("s") as writer:
        assert writer.paused.pending_calls() == [pending]
    assert pending["native"] == {"anthropic": {"toolset_name": "computer"}}


def test_with_asyncio(store):
    async def main():
        async with aio.AsyncStore(store).create("s") as writer, writer.turn(system="Be brief.") as turn:
            *_, messages = await asyncio.gather(turn.user("One"), turn.user("Two"), turn.messages(last=1))
            return messages

    assert texts(asyncio.run(main())) == ["Be brief.", "Two"]
