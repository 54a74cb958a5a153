"""`turn.stream()`: an answer in pieces."""

import asyncio

import pytest

import turnlog
from turnlog import aio
from turnlog.providers import to_openai


def of_type(store, kind):
    return [event.data for event in store.events("s") if event.type == kind]


def test_the_pieces_are_stored_as_one_event_at_the_end(store):
    with store.create("s") as writer, writer.turn() as turn:
        turn.user("Hello")
        with turn.stream(model="m") as stream:
            before = writer.next_seq
            stream.reasoning("Hm.")
            for piece in ("One ", None, "", "moment \ud83d", "\ude00"):
                stream.text(piece)
            call_id = stream.tool_call("ls", {})
            stream.finish(usage={"input_tokens": 3, "output_tokens": 4})
            assert writer.next_seq == before
        assert [call["id"] for call in turn.pending_calls()] == [call_id]
        with pytest.raises(turnlog.InvalidEventError, match="no result yet"), turn.stream():
            pytest.fail("the model would be asked for an answer that cannot be stored")
        with pytest.raises(turnlog.InvalidEventError, match="not open"):
            stream.text("Too late")
    [answer] = of_type(store, "assistant/message")
    assert [block.get("text") for block in answer["message"]["content"]] == ["Hm.", "One moment 😀", None]
    assert [len(record.get("texts", ())) for record in answer["stream"]] == [1, 3, 0, 0, 0]
    assert (answer["usage"], answer["message"]["source"]["model"]) == ({"inputTokens": 3, "outputTokens": 4}, "m")


@pytest.mark.parametrize("error", [OSError("key sk-secret"), KeyboardInterrupt()])
def test_a_block_that_raises_leaves_an_attempt_and_the_model_can_be_asked_again(store, error):
    with store.create("s") as writer, writer.turn() as turn:
        turn.user("Hello")
        with pytest.raises(type(error)), turn.stream() as stream:
            stream.text("Goo")
            stream.tool_call("rm", {})
            raise error
        with turn.stream() as stream:
            stream.text("Good day")
    [attempt] = of_type(store, "assistant/attempt")
    assert attempt["stream"][0]["texts"] == ["Goo"] and "sk-secret" not in str(attempt)
    assert [message["content"][0]["text"] for message in store.read("s").messages()] == ["Hello", "Good day"]


def test_a_failure_to_store_the_attempt_never_hides_the_callers_exception(store):
    with store.create("s") as writer, pytest.raises(ZeroDivisionError) as caught, writer.turn() as turn, turn.stream():
        writer.close()
        raise ZeroDivisionError
    assert "not stored" in caught.value.__notes__[0]


def test_a_cancelled_stream_is_an_attempt(store):
    async def answer(has_begun):
        async with aio.AsyncStore(store).create("s", exist_ok=True) as writer, writer.turn() as turn:
            async with turn.stream() as stream:
                await stream.text("Whole")
            async with turn.stream() as stream:
                await stream.text("Hal")
                has_begun.set()
                await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(answer(has_begun := asyncio.Event()))
        await has_begun.wait()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert [it["stream"][0]["texts"] for it in of_type(store, "assistant/attempt")] == [["Hal"]]
    assert [message["content"][0]["text"] for message in store.read("s").messages()] == ["Whole"]
    assert of_type(store, "turn/end")[0]["reason"]["kind"] == "aborted"


@pytest.mark.parametrize("shown", [{}, {"reasoning": "Hm.Hm."}])
def test_names_that_the_client_has_joined_from_every_piece_go_back_once(folder, shown):
    detail = {"type": "reasoning.text", "index": 0, "id": "r1", "format": "acme-v1", "text": "Hm.Hm."}
    whole = {"type": "reasoning.encrypted", "index": 1, "id": "11", "format": "acme-v1", "data": "AAAA"}
    details = [detail | {"id": "r1" * 2, "format": "acme-v1" * 3}, whole]
    message = {"role": "assistant", "content": "Yes.", "reasoning_details": details, **shown}
    with folder.create("s") as writer, writer.turn() as turn:
        with turn.stream() as stream:
            stream.finish({"model": "acme", "choices": [{"message": message}]})
        assert to_openai(turn.messages())[0]["reasoning_details"] == [detail, whole]
