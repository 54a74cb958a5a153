"""`TurnlogSession`, alone and under the real `Runner`."""

import asyncio
import json
import shutil
import subprocess
import sys
from asyncio import run
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

import turnlog
from tests.storage.adapters.values import UNUSUAL, nested
from turnlog import aio
from turnlog.adapters import retry
from turnlog.adapters.openai_agents import TurnlogSession

needs_sdk = pytest.mark.skipif(not find_spec("agents"), reason="the OpenAI Agents SDK is not installed")


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


def items(store, session_id="s"):
    return run(TurnlogSession(store, session_id).get_items())


def test_add_pop_and_clear_are_events(any_store):
    async def main():
        session = TurnlogSession(aio.AsyncStore(any_store), "s")
        await session.add_items(said("a", "b"))
        await session.add_items([])
        await session.add_items(said("c\ud83d\0"))
        assert [len(await session.get_items(limit)) for limit in (None, 9, 0, -1)] == [3, 3, 0, 0]
        assert await session.get_items(2) == said("b", "c\ud83d\0")
        assert [await session.pop_item(), await session.pop_item()] == said("c\ud83d\0", "b")
        await session.clear_session()
        assert await session.pop_item() is None
        await session.add_items(said("d"))

    run(main())
    assert items(any_store) == said("d")
    events = any_store.read("s").events
    assert [event.type.split("/")[1] for event in events] == ["items", "items", "pop", "pop", "clear", "items"]
    assert [event.data for event in events[3:]] == [{}, {}, {"items": said("d")}]
    assert not any(event.ignorable for event in events)


def test_nothing_but_a_valid_item_creates_anything(store, tmp_path):
    session = TurnlogSession(store, "s")
    assert (run(session.get_items()), run(session.pop_item()), run(session.clear_session())) == ([], None, None)
    for bad, message in ((said(nested(950)), "limit of 900"), (said(b"x"), "bytes"), (["text"], "list of dicts")):
        with pytest.raises(turnlog.InvalidEventError, match=message):
            run(session.add_items(bad))
    assert not list(tmp_path.iterdir())
    run(session.add_items(said("a")))
    assert items(store, "other") == []
    assert [info.id for info in store.list()] == ["s"]


@pytest.mark.slow
@pytest.mark.parametrize("before", [[], ["first"]])
def test_a_writer_that_missed_anothers_items_adds_but_must_read_again_to_take_back(store, location, before):
    ours = TurnlogSession(store, "s")
    run(ours.add_items(said(*before)))
    assert run(ours.get_items()) == said(*before)
    with turnlog.open(location) as elsewhere:
        run(TurnlogSession(elsewhere, "s").add_items(said("theirs")))
    items(store)  # That some other session object has read them changes nothing.
    for number in range(2):  # Its own items on top do not make it know the others.
        for write in (ours.pop_item, ours.clear_session):
            with pytest.raises(turnlog.WriteConflictError, match="get_items"):
                run(write())
        run(ours.add_items(said(number)))
    assert run(ours.get_items()) == said(*before, "theirs", 0, 1)
    assert [run(ours.pop_item())] == said(1)


def test_a_session_begun_again_with_as_many_events_is_another(store, location):
    ours = TurnlogSession(store, "s")
    run(ours.add_items(said("old")))
    with turnlog.open(location) as elsewhere:
        elsewhere.delete("s")
        run(TurnlogSession(elsewhere, "s").add_items(said("new")))
    with pytest.raises(turnlog.WriteConflictError):
        run(ours.pop_item())
    run(ours.add_items(said("ours")))
    assert items(store) == said("new", "ours")


def test_housekeeping_between_calls_is_no_conflict(store):
    session = TurnlogSession(store, "s")
    for number, chore in enumerate([lambda: store.resume("s").close(), lambda: store.move("s", "/new"), store.list]):
        run(session.add_items(said(number)))
        chore()
    assert items(store) == said(0, 1, 2)


def test_a_torn_tail_is_cut_by_the_next_add(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        session = TurnlogSession(store, "s")
        run(session.add_items(said("a")))
        with Path(store.stat("s").location).open("ab") as log:
            log.write(b'{"type":"openai-agents/items","se')
        run(session.add_items(said("b")))
        run(session.add_items(said("c")))
        assert items(store) == said("a", "b", "c")


def test_the_log_is_read_once_for_adding_by_any_number_of_sessions(any_store, any_location, whole_reads):
    with turnlog.open(any_location) as elsewhere:
        run(TurnlogSession(elsewhere, "s").add_items(said("first")))
        reads = whole_reads(any_store)
        for number in range(6):
            run(TurnlogSession(elsewhere if number % 3 == 2 else any_store, "s").add_items(said(number)))
            with pytest.raises(turnlog.InvalidEventError):
                run(TurnlogSession(any_store, "s").add_items(said({1, 2})))
    assert reads == ["s"]
    assert items(any_store) == said("first", *range(6))


def test_concurrent_calls_keep_their_order(store):
    async def main():
        session = TurnlogSession(store, "s")
        adds = [session.add_items(said(number)) for number in range(20)]
        return (await asyncio.gather(*adds, session.pop_item(), session.get_items()))[-2:]

    assert run(main()) == [*said(19), said(*range(19))]


def test_some_other_conversation_is_refused(store):
    with store.create("s") as writer, writer.turn() as turn:
        turn.user("Hello")
    before, session = store.read("s"), TurnlogSession(store, "s")
    for call in (session.get_items, lambda: session.add_items(said("a")), session.pop_item, session.clear_session):
        with pytest.raises(turnlog.SessionExistsError, match=r"session 's'.*some other conversation"):
            run(call())
    assert store.read("s") == before


def test_an_event_of_the_wrong_shape_is_not_read_as_items(store):
    with store.create("s") as writer:
        writer.append("openai-agents/items", {"items": "abc"})
    with pytest.raises(turnlog.CorruptLogError, match="no list of items"):
        items(store)


def test_a_session_held_open_is_waited_for_and_then_reported(store, monkeypatch):
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 0.05)
    with store.create("s"), pytest.raises(turnlog.SessionLockedError):
        run(TurnlogSession(store, "s").add_items(said("a")))


def test_waiting_for_a_lock_leaves_the_executor_to_its_holder(store):
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        writer, session = await aio.AsyncStore(store).create("s"), TurnlogSession(store, "s")
        await asyncio.gather(session.add_items(said("a")), session.add_items(said("b")), writer.close())

    run(main())
    assert items(store) == said("a", "b")


def test_forks_and_copies_go_on_alone(store, tmp_path):
    run(TurnlogSession(store, "s").add_items(said("a", "b")))
    store.fork("s", child_id="fork")
    fork = TurnlogSession(store, "fork")
    assert [run(fork.pop_item())] == said("b")
    run(fork.add_items(said("c")))
    with turnlog.open(tmp_path / "copy.db") as copy:
        assert turnlog.copy(store, copy).ok
        run(TurnlogSession(copy, "fork").add_items(said("d")))
        assert [items(copy), items(copy, "fork")] == [said("a", "b"), said("a", "c", "d")]
        assert turnlog.verify(copy).ok
    assert items(store, "fork") == said("a", "c")


RACER = """
import asyncio, sys, turnlog
from turnlog.adapters.openai_agents import TurnlogSession

async def main(store, name):
    for number in range(8):
        session = TurnlogSession(store, f"race{number}")
        assert await session.get_items() == []
        print("ready", flush=True)
        input()
        try:
            assert await session._atomic_replace_items([{"by": name}])
            print("won", flush=True)
        except turnlog.WriteConflictError:
            assert len(await session.get_items()) == 1
            print("lost", flush=True)
        await TurnlogSession(store, "unread").add_items([{"by": name}])

asyncio.run(main(turnlog.open(sys.argv[1]), sys.argv[2]))
"""


@pytest.mark.slow
def test_of_processes_racing_to_replace_one_wins_and_all_that_add_succeed(store, location):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    racers = {name: subprocess.Popen([sys.executable, "-c", RACER, location, name], **pipes) for name in "abc"}
    try:
        for number in range(8):
            assert [racer.stdout.readline() for racer in racers.values()] == ["ready\n"] * 3
            for racer in racers.values():
                racer.stdin.write("\n")
            verdicts = sorted((racer.stdout.readline(), name) for name, racer in racers.items())
            assert [verdict for verdict, _ in verdicts] == ["lost\n", "lost\n", "won\n"]
            assert items(store, f"race{number}") == [{"by": verdicts[-1][1]}]
    finally:
        for racer in racers.values():
            racer.communicate(timeout=60)
    assert sorted(item["by"] for item in items(store, "unread")) == sorted("abc" * 8)


AGENT = """
import json, sys, turnlog
from agents import Agent, Runner, Session, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call
from turnlog.adapters.openai_agents import TurnlogSession

set_tracing_disabled(True)

@function_tool
def weather(city: str) -> str:
    return f"Rain in {city}"

with turnlog.open(sys.argv[1]) as store:
    for session_id, city in json.loads(sys.argv[2]).items():
        model = ScriptedModel([[function_call("weather", {"city": city}, call_id=city)], [assistant_message("Wet.")]])
        session = TurnlogSession(store, session_id)
        assert isinstance(session, Session)
        Runner.run_sync(Agent("forecaster", model=model, tools=[weather]), f"And {city}?", session=session)
        print(json.dumps(model.calls[0].input))
"""


@pytest.mark.slow
@needs_sdk
def test_the_runner_keeps_a_conversation_across_processes_and_a_fork_goes_on_alone(tmp_path):
    def ask(**cities):
        """What the model was first sent in each session."""
        command = [sys.executable, "-c", AGENT, str(tmp_path / "agents.db"), json.dumps(cities)]
        return list(map(json.loads, subprocess.check_output(command, text=True).splitlines()))

    assert ask(s="Oslo") == [said("And Oslo?")]
    with turnlog.open(tmp_path / "agents.db") as store:
        first = items(store)
        assert [item.get("type") for item in first] == [None, "function_call", "function_call_output", "message"]
        store.fork("s", child_id="fork")
        assert ask(s="Lima", fork="Rome") == [first + said("And Lima?"), first + said("And Rome?")]
        for session_id, city in (("s", "Lima"), ("fork", "Rome")):
            outputs = [item["output"] for item in items(store, session_id) if "output" in item]
            assert outputs == ["Rain in Oslo", f"Rain in {city}"]


@needs_sdk
def test_session_settings_give_the_default_limit(tmp_path):
    from agents import SessionSettings

    with turnlog.open(tmp_path / "sessions") as store:
        session = TurnlogSession(store, "s", session_settings=SessionSettings(limit=1))
        run(session.add_items(said("a", "b")))
        assert [run(session.get_items()), run(session.get_items(2))] == [said("b"), said("a", "b")]
        assert run(TurnlogSession(store, "s", session_settings={"limit": 1}).get_items()) == said("b")


@needs_sdk
@pytest.mark.parametrize("value", UNUSUAL.values(), ids=UNUSUAL)
def test_it_stores_whatever_the_sdks_own_session_does(any_store, value):
    from agents import SQLiteSession

    async def kept_by(session):
        await session.add_items(said("a", value))
        return json.dumps([await session.get_items(), await session.pop_item()])

    with closing(SQLiteSession("s")) as theirs:
        assert run(kept_by(TurnlogSession(any_store, "s"))) == run(kept_by(theirs))
    assert turnlog.verify(any_store).ok


def test_the_stored_forms_never_change(tmp_path):
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "sessions")
    with turnlog.open(tmp_path / "sessions") as store:
        assert items(store, "chat") == said("all", "suffix", 2**64, float("inf"))


def test_a_title_or_a_rating_is_no_other_conversation(any_store):
    session = TurnlogSession(any_store, "s")
    run(session.add_items(said("a")))
    with any_store.resume("s") as writer:
        writer.append("session/title", {"title": "T", "source": {"kind": "user"}, "messageSeqs": []})
        writer.append("feedback/record", {"text": "Good"})
    run(session.add_items(said("b")))
    assert items(any_store) == said("a", "b")


def test_another_conversation_is_refused_when_it_is_written(any_store):
    run(TurnlogSession(any_store, "s").add_items(said("a")))
    with any_store.resume("s") as writer:
        with pytest.raises(turnlog.InvalidEventError, match="only its adapter"), writer.turn():
            pass
        with pytest.raises(turnlog.InvalidEventError, match="some other conversation"):
            writer.append("claude-agent/entries", {"entries": []})
    assert items(any_store) == said("a")
    refused = pytest.raises(turnlog.InvalidEventError, match="some other conversation")
    with any_store.create("turns") as writer, writer.turn(), refused:
        writer.append("openai-agents/items", {"items": []})


def compacting(session, during_request=None, **options):
    """The SDK's compaction wrapper, with a scripted client in place of the API."""
    from agents.memory import OpenAIResponsesCompactionSession

    async def compact(**request):
        if during_request:
            await during_request()
        return SimpleNamespace(output=said("summary"), usage=None)

    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    return OpenAIResponsesCompactionSession("s", session, client=client, compaction_mode="input", **options)


def run_agent(session, text):
    """One run with a scripted model. Returns what the model was sent."""
    from agents import Agent, RunConfig, Runner
    from agents.testing import ScriptedModel, assistant_message

    model = ScriptedModel([[assistant_message("Yes.")]])
    run(Runner.run(Agent("a", model=model), text, session=session, run_config=RunConfig(tracing_disabled=True)))
    return model.calls[0].input


@needs_sdk
@pytest.mark.parametrize("moment", range(1, 5))
def test_manual_compaction_loses_nothing_whenever_a_second_writer_comes(any_store, moment):
    session, steps = TurnlogSession(any_store, "s"), count(1)
    run(session.add_items(said("old")))

    async def rival():
        if next(steps) == moment:
            await TurnlogSession(any_store, "s").add_items(said("rival"))

    async def read_before_the_rival(limit=None):
        found = await TurnlogSession.get_items(session, limit)
        await rival()
        return found

    session.get_items = read_before_the_rival
    with suppress(turnlog.WriteConflictError):
        run(compacting(session, rival).run_compaction({"force": True}))
    run(rival())
    assert items(any_store) == said("summary" if moment == 4 else "old", "rival")
    assert [event.type for event in any_store.events("s")].count("openai-agents/replace") == (moment == 4)


@needs_sdk
@pytest.mark.parametrize("has_rival", [False, True])
def test_automatic_compaction_gives_way_to_a_second_writer(any_store, has_rival):
    async def rival():
        await TurnlogSession(any_store, "s").add_items(said("rival") * has_rival)

    session = compacting(TurnlogSession(any_store, "s"), rival, should_trigger_compaction=lambda context: True)
    run_agent(session, "Hello")
    texts = [item["content"] for item in items(any_store) if item["role"] == "user"]
    assert texts == (["Hello", "rival"] if has_rival else ["summary"])


@needs_sdk
def test_a_default_limit_never_sends_an_output_without_its_call(tmp_path):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "done"}
    with turnlog.open(tmp_path / "sessions") as store:
        session = TurnlogSession(store, "s", session_settings={"limit": 2})
        run(session.add_items([call, output, *said("a")]))
        assert run_agent(compacting(session), "b") == said("a", "b")


@needs_sdk
def test_compaction_goes_through_a_subclass_that_changes_what_is_stored(store):
    class Shouting(TurnlogSession):
        async def add_items(self, items):
            await TurnlogSession(store, "s").add_items(said("rival"))
            await super().add_items(said(*(item["content"].upper() for item in items)))

    run(TurnlogSession(store, "s").add_items(said("old")))
    run(compacting(Shouting(store, "s")).run_compaction({"force": True}))
    assert items(store) == said("rival", "SUMMARY")


@needs_sdk
def test_a_tool_that_ran_during_another_run_is_on_record(store):
    from agents import Agent, RunConfig, Runner, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call

    async def ask(text, *answers, tools=()):
        agent = Agent("a", model=ScriptedModel([[answer] for answer in answers]), tools=list(tools))
        await Runner.run(agent, text, session=TurnlogSession(store, "s"), run_config=RunConfig(tracing_disabled=True))

    @function_tool
    async def charge() -> str:
        await ask("Hello?", assistant_message("Hi."))
        return "charged"

    run(ask("Charge me", function_call("charge", {}, call_id="c"), assistant_message("Done."), tools=[charge]))
    kinds = [item.get("type") or item["content"] for item in items(store)]
    assert kinds == ["Charge me", "Hello?", "message", "function_call", "function_call_output", "message"]


@needs_sdk
@pytest.mark.parametrize("is_outside", [False, True])
def test_an_encrypted_session_is_compacted(store, is_outside):
    pytest.importorskip("cryptography")
    from agents.extensions.memory import EncryptedSession

    session, always = TurnlogSession(store, "s"), {"should_trigger_compaction": lambda context: True}
    if is_outside:
        session = EncryptedSession("s", compacting(session, **always), "k" * 32)
    else:
        session = compacting(EncryptedSession("s", session, "k" * 32), **always)
    run_agent(session, "Hello")
    assert run(session.get_items()) == said("summary")
    assert not any(word in event.line for event in store.events("s") for word in (b"Hello", b"summary"))


@needs_sdk
@pytest.mark.parametrize(("first", "kept"), [("old", ["a", "old"]), ("z", ["z", "old", "a", "old"])])
def test_compaction_drops_the_expired_items_at_the_start(store, first, kept):
    async def main():
        session = TurnlogSession(store, "s")
        await session.add_items(said(first, "old", "a", "old", "b", "c"))
        assert await session._get_compaction_snapshot(3, a_later_option=True) is None
        snapshot = await session._get_compaction_snapshot(3, prune_prefix=lambda item: item["content"] == "old")
        assert await snapshot.replace_suffix(1, said("summary"))

    run(main())
    assert items(store) == said(*kept, "summary")
