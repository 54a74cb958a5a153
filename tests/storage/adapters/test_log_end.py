"""Both adapters work at the end of a log: they give what a full read gives, and do not read the rest."""

import json
import random
from asyncio import run
from pathlib import Path

import pytest

import turnlog
from turnlog.adapters import log_end
from turnlog.adapters.openai_agents import TurnlogSession

KEY = {"project_key": "project", "session_id": "x" * 99}  # So long that only its digest is in the id.
EVENTS = 600


@pytest.fixture
def sdk():
    return pytest.importorskip("claude_agent_sdk", reason="the Claude Agent SDK is not installed")


@pytest.fixture
def claude(sdk):
    from turnlog.adapters.claude import TurnlogSessionStore

    return TurnlogSessionStore


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


def entry(number, **more):
    return {"type": "user", "uuid": f"u{number}", "message": {"content": f"Question {number}"}, **more}


def count_rows(store, monkeypatch):
    """A list that gains the number of rows of each block that the store takes from its backend."""
    counts = []

    def counting(open_reader):
        def open_counting(*arguments, **options):
            reader = open_reader(*arguments, **options)
            if "blocks" not in vars(reader):  # One way of opening may call the other.
                blocks = reader.blocks
                reader.blocks = lambda: (counts.append(block.count(b"\n")) or block for block in blocks())
            return reader

        return open_counting

    for owner, name in ((store._backend, "read"), (store._backend.checkpoints, "read_range")):
        monkeypatch.setattr(owner, name, counting(getattr(owner, name)))
    return counts


@pytest.mark.slow
def test_a_new_process_reads_only_the_end_for_items(location, monkeypatch):
    with turnlog.open(location) as store, store.create("s") as writer:
        for number in range(EVENTS):
            writer.append("openai-agents/items", {"items": said(number)})
    calls = [
        (lambda store: run(TurnlogSession(store, "s").get_items(2)), said(EVENTS - 2, EVENTS - 1)),
        (lambda store: run(TurnlogSession(store, "s").add_items(said("a", "b"))), None),
        (lambda store: run(TurnlogSession(store, "s").pop_item()), said("b")[0]),
        (lambda store: [it["content"][0]["text"] for it in store.messages("s", last=1)], ["a"]),
    ]
    for call, expected in calls:
        with turnlog.open(location) as store:
            rows = count_rows(store, monkeypatch)
            assert call(store) == expected
            assert 0 < sum(rows) < EVENTS / 2


@pytest.mark.slow
def test_a_new_process_reads_only_the_end_to_append_entries_and_to_list(location, sdk, claude, monkeypatch):
    entries = [entry(number, gitBranch=f"b{number // 100}") for number in range(EVENTS + 1)]
    entries[40] = {"type": "custom-title", "customTitle": "Early"}

    async def fill(adapter):
        for each in entries[:-1]:
            await adapter.append(KEY, [each])

    with turnlog.open(location) as store:
        run(fill(claude(store)))
    summary = sdk.fold_session_summary(None, KEY, entries)["data"]
    calls = [
        (lambda adapter: run(adapter.append(KEY, entries[-2:])), None),
        (lambda adapter: [it["data"] for it in run(adapter.list_session_summaries("project"))], [summary]),
        (lambda adapter: [it["session_id"] for it in run(adapter.list_sessions("project"))], [KEY["session_id"]]),
    ]
    for call, expected in calls:
        with turnlog.open(location) as store:
            rows = count_rows(store, monkeypatch)
            assert call(claude(store)) == expected
            assert 0 < sum(rows) < EVENTS / 2
    with turnlog.open(location) as store:
        run(claude(store).append(KEY, entries[:3]))  # Too far back to be noticed until they are loaded.
        assert run(claude(store).load(KEY)) == entries
        assert store.read(claude.id_of(KEY)).events[-2].data["entries"] == entries[-1:]
        assert store.messages(claude.id_of(KEY), last=1)[0]["content"][0]["text"] == f"Question {EVENTS}"


@pytest.mark.slow
@pytest.mark.parametrize("recent_bytes", [0, 700, log_end.RECENT_BYTES])
def test_every_window_is_the_same_part_of_a_full_read(location, monkeypatch, recent_bytes):
    monkeypatch.setattr(log_end, "RECENT_BYTES", recent_bytes)
    dice, expected = random.Random(recent_bytes), []

    async def change(store, number):
        session, new = TurnlogSession(store, "s"), said(*(f"{number}.{at}" for at in range(dice.randint(1, 3))))
        match dice.choices(["add", "pop", "replace", "title", "clear", "delete"], [60, 25, 6, 6, 1, 1])[0]:
            case "pop":
                assert await session.pop_item() == (expected.pop() if expected else None)
            case "replace" if expected:
                count = dice.randint(0, 9)
                batch = [{"type": "openai-agents/replace", "data": {"items": new, "count": count}}]
                store.append("s", batch, at=store.cursor("s").next_seq)
                expected[max(len(expected) - count, 0) :] = new
            case "title" if expected:
                with store.resume("s") as writer:
                    writer.append("session/title", {"title": "T", "source": {"kind": "user"}, "messageSeqs": []})
            case "clear":
                await session.clear_session()
                expected.clear()
            case "delete" if expected:
                store.delete("s")
                expected.clear()
            case _:
                await session.add_items(new)
                expected.extend(new)

    async def main(stores):
        for number in range(150):
            await change(dice.choice(stores), number)
            store, limit = dice.choice(stores), dice.choice([1, 2, 7, 40, 999])
            assert await TurnlogSession(store, "s").get_items(limit) == expected[-limit:]
            if expected:
                whole = store.read("s").messages()
                assert [it["content"][0]["text"] for it in whole] == [it["content"] for it in expected]
                assert store.messages("s", last=limit) == whole[-limit:]
                assert store.messages("s", last=limit, before=whole[-1]["id"]) == whole[:-1][-limit:]

    with turnlog.open(location) as one, turnlog.open(location) as other:
        run(main([one, other]))


def test_damage_behind_the_end_is_named_when_it_is_read(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}") as store, store.create("s") as writer:
        for number in range(200):
            writer.append("openai-agents/items", {"items": said(number)})
        log = Path(store.stat("s").location)
    log.write_bytes(log.read_bytes().replace(b'"seq":3,', b'"seq":4,'))
    with log.open("a") as file:  # A new row hides from the checkpoint that the file was edited.
        file.write(json.dumps({"type": "openai-agents/pop", "seq": 200, "time": 1, "data": {}}) + "\n")
    with turnlog.open(f"jsonl://{tmp_path}") as store, pytest.raises(turnlog.CorruptLogError):
        run(TurnlogSession(store, "s").get_items())


def test_labels_cwd_and_titles(any_store, claude):
    options = {"labels": {"user": "7"}, "cwd": "/work"}
    run(
        TurnlogSession(any_store, "s", **options).add_items(
            [{"role": "system", "content": "Be brief."}, *said("Hello")]
        )
    )
    any_store.create("left empty by a crash", cwd="/work").close()
    run(TurnlogSession(any_store, "left empty by a crash", **options).add_items(said("Hi")))
    adapter = claude(any_store, **options)
    run(adapter.append(KEY, [{"type": "queue-operation"}, entry(0, isMeta=True)]))
    run(adapter.append(KEY, [entry(1, parentUuid="u0"), entry(2, parentUuid="u1")]))
    run(adapter.append(KEY | {"subpath": "a"}, [entry(3)]))
    found = any_store.find(turnlog.Filter(labels={"user": "7"}))
    assert sorted(summary.title for summary in found) == ["Hello", "Hi", "Question 1", "Question 3"]
    assert [info.header.cwd for info in any_store.list()] == ["/work"] * 4
    assert [info.id for info in any_store.subagents(adapter.id_of(KEY))] == [adapter.id_of(KEY | {"subpath": "a"})]
