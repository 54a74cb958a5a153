"""`create(exist_ok=True)` and `fork(before=...)`: the two ways in which a chat service starts a turn."""

import pytest

import turnlog
from tests.support.meanwhile import just_before


def say(writer, text):
    with writer, writer.turn(system="Be brief.") as turn:
        turn.user(text)
        turn.tool_result(turn.tool_call("f", {}), "Done")


def test_exist_ok_creates_and_then_resumes(any_store):
    for text in ("One", "Two"):
        say(any_store.create("s", cwd=f"/{text}", exist_ok=True), text)
    session = any_store.read("s")
    assert (session.header.cwd, len(session.messages())) == ("/One", 7)
    with pytest.raises(turnlog.SessionExistsError):
        any_store.create("s")


def test_exist_ok_resumes_a_session_that_a_rival_has_just_created(store, location):
    with turnlog.open(location) as other, just_before(store._backend, "claim", lambda: say(other.create("s"), "One")):
        say(store.create("s", exist_ok=True), "Two")
    assert len(store.read("s").messages()) == 7


def test_a_fork_before_a_message_has_the_conversation_as_it_was_then(store):
    say(store.create("s"), "One")
    say(store.resume("s"), "Two")
    messages = store.read("s").messages()
    with store.resume("s") as writer:
        writer.compact("Short")
    summary = store.read("s").messages()[-1]
    for count, message in enumerate([*messages, summary]):
        if message["role"] != "tool":  # Before a result, the fork closes the call itself.
            assert store.fork("s", before=message["id"]).messages() == messages[:count]
    say(store.resume(store.fork("s", before=messages[4]["id"], child_id="edited").id), "Three")
    assert store.read("edited").messages()[4]["content"][0]["text"] == "Three"
    for options, message in (({"before": "nobody"}, "no message"), ({"before": summary["id"], "at": 1}, "not both")):
        with pytest.raises(turnlog.InvalidEventError, match=message):
            store.fork("s", **options)


def test_an_adapters_session_is_forked_between_its_events(store):
    with store.create("s") as writer:
        for texts in ("a", "bc"):
            writer.append("openai-agents/items", {"items": [{"role": "user", "content": text} for text in texts]})
    a, b, c = store.read("s").messages()
    assert [store.fork("s", before=it["id"]).messages() for it in (a, b)] == [[], [a]]
    with pytest.raises(turnlog.InvalidEventError, match=f"Fork before '{b['id']}'"):
        store.fork("s", before=c["id"])
