"""Labels, titles and `Store.find`."""

import asyncio
from datetime import timedelta
from pathlib import Path

import pytest

import turnlog
from tests.support.logs import grow, note, plant, plant_old, rows, statuses, turn, turns
from turnlog import Filter, aio


def begin(store, session_id, time, **labels):
    with store.create(session_id, labels=labels) as writer:
        writer.extend([event | {"time": time} for event in turn(1, says=session_id)])


def ids(summaries):
    return [summary.id for summary in summaries]


def test_pages_hold_each_session_once_and_the_latest_first(any_store):
    times = {"a": 5, "b": 7, "é": 7, "Z": 7, "c": 1, "d": 6}
    for session_id, time in times.items():
        begin(any_store, session_id, time, user="7")
    begin(any_store, "theirs", 9, user="8")
    with any_store.resume("c") as writer:  # A writer that is still open counts too.
        writer.extend([note(1) | {"time": 8}])
        pages, after = [], None
        while page := any_store.find(Filter(labels={"user": "7"}), limit=2, after=after):
            pages.append(ids(page))
            after = page[-1].cursor
    assert pages == [["c", "é"], ["b", "Z"], ["d", "a"]]
    [first] = any_store.find(limit=1)
    assert (first.id, first.title, first.labels, first.last_active) == ("theirs", "theirs 1", {"user": "8"}, 9)
    assert first.info == any_store.stat("theirs")


def test_sessions_that_only_another_program_has_written_are_found(any_store):
    plant_old(any_store, "old")
    plant(any_store, "damaged", 4, rows(turns(2)) + b"garbage\n")
    plant(any_store, "empty", 4, [])
    found = [(each.id, each.title, each.last_active) for each in any_store.find()]
    assert found == [("damaged", "hi 1", 1018), ("old", "hi 1", 1008), ("empty", None, 1)]
    assert ids(any_store.find(Filter(project="/work/", older_than=timedelta(days=1)), limit=1)) == ["damaged"]
    assert any_store.find(Filter(newer_than=timedelta(days=1))) == any_store.find(Filter(project="/else")) == []


@pytest.mark.parametrize("length", [1, 300])
def test_the_title_is_the_label_or_the_latest_title_or_the_first_words(store, length):
    def title():
        return store.find()[0].title

    def titled(text):
        return {"type": "session/title", "data": {"title": text, "messageSeqs": [], "source": {"kind": "user"}}}

    with store.create("s") as writer:
        writer.extend(turns(length, says="你好\n  there " + "x" * 100))
        assert title() == "你好 there " + "x" * 70 + "…"
        writer.extend([titled("First"), titled("Second"), *turn(length + 1)])
        assert title() == "Second"
        store.label("s", {"title": "Mine"})
        assert title() == "Mine"


def test_labels_change_during_a_turn_and_survive_rewrites(any_store):
    with any_store.create("s", labels={"user": "7", "old": "1"}) as writer, writer.turn() as current:
        any_store.label("s", {"pinned": "'; --\"%_\\", "old": None, "title": "Mine", "empty": ""})
        current.user("Hello")
    any_store.move("s", "/new")
    any_store.rollback("s")
    any_store.fork("s", child_id="fork")
    inherited = {"user": "7", "pinned": "'; --\"%_\\", "empty": ""}
    assert {each.id: each.labels for each in any_store.find()} == {
        "s": inherited | {"title": "Mine"},
        "fork": inherited,
    }
    any_store.delete("s")
    any_store.create("s").close()
    assert ids(any_store.find(Filter(labels={"user": "7"}))) == ["fork"]
    with pytest.raises(turnlog.SessionNotFoundError):
        any_store.label("nope", {"a": "b"})


@pytest.mark.parametrize("labels", [{"": "x"}, {"a": 1}, {"a": "\0"}, {"\ud800": "x"}, {"a": "x" * 1025}, ["a"]])
def test_a_label_that_cannot_be_stored_creates_nothing(store, labels):
    with pytest.raises(turnlog.InvalidEventError, match="label"):
        store.create("s", labels=labels)
    assert not store.exists()


def test_a_copy_follows_the_sources_labels_and_keeps_the_targets_own(store, tmp_path):
    with turnlog.open(tmp_path / "source") as source:
        begin(source, "s", 1, user="7", pinned="1", colour="red")
        begin(source, "other", 1, user="8")
        assert statuses(turnlog.copy(source, store, where=Filter(labels={"user": "7"}))) == {"s": "copied"}
        store.label("s", {"own": "1", "colour": "blue"})
        assert turnlog.copy(source, store, ["s"])["s"].status == "unchanged"
        source.label("s", {"pinned": None, "user": "9"})
        assert turnlog.copy(source, store, ["s"], dry_run=True)["s"].status == "updated"
        assert turnlog.copy(source, store, ["s"])["s"].status == "updated"
        assert turnlog.copy(source, store, ["s"])["s"].status == "unchanged"
    assert store.find()[0].labels == {"user": "9", "own": "1", "colour": "blue"}


def test_rows_from_outside_move_a_session_to_the_top(any_store):
    begin(any_store, "a", 1)
    begin(any_store, "b", 2)
    grow(any_store, "a", rows([note(1)], 10))
    assert ids(any_store.find(limit=1)) == ["a"]


@pytest.mark.parametrize("cursor", ["", "!!", "bm9wZQ", 7])
def test_a_cursor_that_find_did_not_give_is_refused(store, cursor):
    begin(store, "s", 1)
    with pytest.raises(ValueError, match="cursor"):
        store.find(after=cursor)


def test_the_same_calls_for_asyncio(location):
    async def use():
        async with aio.open(location) as store:
            async with store.create("s", labels={"user": "7"}) as writer:
                await writer.extend(turn(1))
            await store.label("s", {"pinned": "1"})
            return await store.find(Filter(labels={"pinned": "1"})), await store.messages("s", last=3)

    found, messages = asyncio.run(use())
    assert (ids(found), [message["id"] for message in messages]) == (["s"], ["u1", "a1", "r1"])


@pytest.mark.parametrize("time", [10**30, -(10**30)])
def test_a_refused_log_with_an_absurd_time_is_copied_and_found(store, folder, time):
    plant(folder, "s", 4, [note(1) | {"time": time}])
    assert turnlog.copy(folder, store).ok
    [found] = store.find()
    assert (found.last_active > 0, store.find(after=found.cursor)) == (time > 0, [])


@pytest.mark.parametrize("condition", [{"project": Path("/work")}, {"newer_than": 60}, {"older_than": "1d"}])
def test_a_condition_of_the_wrong_type_is_named(store, condition):
    store.create("s", cwd="/work").close()
    with pytest.raises(turnlog.ConfigError, match="filter"):
        store.find(Filter(**condition))


def test_a_session_is_found_in_the_project_that_it_was_moved_to(store, tmp_path):
    store.create("s", cwd=tmp_path / "old").close()
    assert store.move("s", tmp_path / "new")
    assert ids(store.find(Filter(project=str(tmp_path / "new")))) == ["s"]
