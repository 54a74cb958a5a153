"""A database of the OpenAI Agents SDK's `SQLiteSession` as a source, written by the SDK itself."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import turnlog
from turnlog.adapters.openai_agents import TurnlogSession

agents = pytest.importorskip("agents", reason="the OpenAI Agents SDK is not installed")

ITEMS = [
    {"role": "user", "content": "Will it rain? é \ud83d"},
    {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "x" * 1_200_000},
    {"role": "assistant", "content": [{"type": "output_text", "text": "No."}]},
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sdk.db"


@pytest.fixture
def target(tmp_path):
    with turnlog.open(tmp_path / "turnlog.db") as target:
        yield target


def add(path, session_id, items, **tables):
    with closing(agents.SQLiteSession(session_id, path, **tables)) as session:
        asyncio.run(session.add_items(items))


def change(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


def items_of(store, session_id):
    return asyncio.run(TurnlogSession(store, session_id).get_items())


def copy(path, target):
    with turnlog.open(path) as source:
        return {outcome.id: outcome.status for outcome in turnlog.copy(source, target)}


@pytest.mark.slow
@pytest.mark.parametrize("tables", [{}, {"sessions_table": "chats", "messages_table": "Lines"}])
def test_the_adapter_goes_on_where_the_sdk_left_off(path, store, tables):
    add(path, "a", ITEMS, **tables)
    add(path, "user/7 é", ITEMS[:1] * 600, **tables)
    before = path.read_bytes()
    assert copy(path, store) == {"a": "copied", "user/7 é": "copied"}
    assert path.read_bytes() == before
    assert (items_of(store, "a"), items_of(store, "user/7 é")) == (ITEMS, ITEMS[:1] * 600)
    asyncio.run(TurnlogSession(store, "a").add_items(ITEMS[:1]))
    assert items_of(store, "a") == ITEMS + ITEMS[:1]
    assert turnlog.verify(store).ok


def test_each_item_keeps_its_time_and_is_a_point_to_fork_at(path, target):
    add(path, "a", ITEMS)
    change(path, "UPDATE agent_messages SET created_at = '2025-01-01 00:00:0' || id")
    copy(path, target)
    assert [event.time for event in target.read("a").events] == [1735689600_000 + 1000 * n for n in (1, 2, 3, 4)]
    for at in range(4):
        assert items_of(target, target.fork("a", at).id) == ITEMS[: at + 1]


def test_copying_again_follows_the_sdk_and_loses_nothing_that_it_removed(path, target):
    add(path, "a", ITEMS[:2])
    assert [copy(path, target)["a"] for _ in range(2)] == ["copied", "unchanged"]
    add(path, "a", ITEMS[2:])
    assert copy(path, target) == {"a": "updated"}
    with closing(agents.SQLiteSession("a", path)) as session:
        asyncio.run(session.pop_item())
    assert copy(path, target) == {"a": "ahead"}
    add(path, "a", ITEMS[:1])
    assert copy(path, target) == {"a": "diverged"}
    assert items_of(target, "a") == ITEMS


def test_an_item_that_the_sdk_passes_over_is_kept_out_of_the_conversation(path, target):
    add(path, "a", ITEMS[:2])
    change(path, """UPDATE agent_messages SET message_data = '{"cut' WHERE id = 1""")
    copy(path, target)
    with closing(agents.SQLiteSession("a", path)) as session:
        assert items_of(target, "a") == asyncio.run(session.get_items()) == ITEMS[1:2]
    assert target.read("a").events[0].data == {"text": '{"cut'}


def test_a_session_that_would_read_differently_is_refused(path, target):
    from agents.extensions.memory import AdvancedSQLiteSession

    async def branch():
        with closing(AdvancedSQLiteSession(session_id="branched", db_path=path, create_tables=True)) as session:
            await session.add_items([ITEMS[3], {"role": "user", "content": "One"}, ITEMS[3]])
            await session.create_branch_from_turn(1, "other")
            await session.add_items([{"role": "user", "content": "Two"}])

    asyncio.run(branch())
    add(path, "list", [["no", "object"]])
    add(path, "sound", ITEMS[:1])
    assert copy(path, target) == {"branched": "refused", "list": "refused", "sound": "copied"}


def test_an_item_with_a_number_that_json_lacks_is_copied(path, target):
    items = [ITEMS[0], {"role": "user", "content": "How far?", "distance": float("inf")}]
    add(path, "a", items)
    assert copy(path, target) == {"a": "copied"}
    assert items_of(target, "a") == items


def test_items_whose_session_has_lost_its_row_are_copied(path, target):
    add(path, "a", ITEMS[:2])
    add(path, "b", ITEMS[:1])
    change(path, "DELETE FROM agent_sessions WHERE session_id = 'a'")
    assert copy(path, target) == {"a": "copied", "b": "copied"}
    with closing(agents.SQLiteSession("a", path)) as session:
        assert items_of(target, "a") == asyncio.run(session.get_items()) == ITEMS[:2]
    assert copy(path, target) == {"a": "unchanged", "b": "unchanged"}


def test_it_is_never_written_to(path):
    add(path, "a", ITEMS[:1])
    with turnlog.open(path) as source:
        for write in (
            source.resume,
            source.delete,
            lambda _: source.create("b"),
            lambda _: source.label("a", {"k": "v"}),
        ):
            with pytest.raises(turnlog.ConfigError, match="only ever read"):
                write("a")
        with pytest.raises(turnlog.SessionNotFoundError):
            source.read("\ud83d")


def test_a_session_with_an_empty_id_is_not_left_out_in_silence(path, target):
    add(path, "", ITEMS[:1])
    add(path, "a", ITEMS[:1])
    assert copy(path, target) == {"": "refused", "a": "copied"}
