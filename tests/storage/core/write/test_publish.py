"""A session comes into being with its labels, and whatever is derived from it has them too."""

import multiprocessing
import os
from contextlib import suppress
from itertools import count

import pytest

import turnlog
from tests.storage.test_crashes import failing_at
from tests.support.logs import grow, ids, plant_old, rows, statuses, turn, turns, write_to_backup

OWNER = {"user": "7"}


def say(store, words):
    with store.create("s", labels=OWNER | {"title": "Mine"}, exist_ok=True) as writer, writer.turn() as current:
        current.user(words)


def labels_of_others(store):
    return [summary.labels for summary in store.find() if summary.id != "s"]


def diverge(source, target):
    say(source, "one")
    turnlog.copy(source, target)
    say(source, "left"), say(target, "right")


def test_forks_and_subagents_have_their_parents_labels_but_not_its_title(any_store):
    say(any_store, "one")
    any_store.fork("s")
    any_store.create("sub", parent_session="s", origin="subagent").close()
    header = {"version": 4, "createdAt": 1, "isSeeded": False, "parentSession": "sub", "origin": "subagent"}
    for name, events in (("raw", turn(1)), ("raw and broken", turn(7))):
        with any_store.create_raw(header | {"id": name}) as writer:
            writer.append(rows(events))
    assert labels_of_others(any_store) == [OWNER] * 4


def test_a_child_may_have_labels_of_its_own_and_a_parent_that_is_not_there(any_store):
    any_store.create("orphan", parent_session="gone", labels={"a": "1", "b": "1"}).close()
    any_store.create("child", parent_session="orphan", labels={"b": "2"}).close()
    assert any_store.summary("child").labels == {"a": "1", "b": "2"}


def test_the_side_that_a_copy_keeps_has_the_labels_of_both(any_store, folder):
    diverge(folder, any_store)
    folder.label("s", {"left": "1"}), any_store.label("s", {"right": "1"})
    for words in ("made", "followed"):
        say(folder, words)
        assert statuses(turnlog.copy(folder, any_store, keep_both=True)) == {"s": "forked"}
        assert labels_of_others(any_store) == [OWNER | {"left": "1", "right": "1"}]
    turnlog.delete(any_store, None, where=turnlog.Filter(labels=OWNER))
    assert ids(any_store) == []


def test_a_salvaged_beginning_has_the_labels(any_store):
    with any_store.create("s", labels=OWNER) as writer:
        writer.extend(turns(2))
    grow(any_store, "s", b"not a row\n" + rows(turn(4), 28))
    assert any_store.repair("s", apply=True, salvage=True).status == "salvaged"
    assert labels_of_others(any_store) == [OWNER]


def test_a_rescued_backup_has_the_labels(any_store, folder):
    plant_old(folder)
    folder.upgrade("s")
    write_to_backup(folder)
    folder.label("s", OWNER)
    turnlog.copy(folder, any_store)
    assert any_store.repair("s", apply=True).created
    assert labels_of_others(any_store) == [OWNER]


def test_a_backend_without_labels_makes_no_session_that_needs_them(any_store, folder, monkeypatch):
    say(folder, "one")
    any_store.create("other").close()
    no_labels = property(lambda backend: None, lambda backend, labels: None)
    monkeypatch.setattr(type(any_store._backend), "labels", no_labels, raising=False)
    with pytest.raises(turnlog.BackendError, match="cannot keep labels"):
        any_store.create("s", labels=OWNER)
    assert statuses(turnlog.copy(folder, any_store)) == {"s": "failed"}
    assert ids(any_store) == ["other"]


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["create", "fork", "copy", "keep both", "keep both again"])
def test_a_kill_at_any_call_leaves_every_session_labelled_and_sound(location, tmp_path, operation):
    def perform(source, target):
        with suppress(turnlog.SessionExistsError):
            if operation == "create":
                target.create("new", labels=OWNER).close()
            elif operation == "fork":
                target.fork("s", child_id="new")
            else:
                turnlog.copy(source, target, ["new" if operation == "copy" else "s"], keep_both=True)

    def die(urls, number):
        with turnlog.open(urls[0]) as source, turnlog.open(urls[1]) as target:
            with failing_at(number, lambda _: os._exit(1)):
                perform(source, target)
            os._exit(0)

    for number in count():
        urls = f"jsonl://{tmp_path}/source{number}", location.replace("/sessions", f"/{number}")
        with turnlog.open(urls[0]) as source, turnlog.open(urls[1]) as target:
            diverge(source, target)
            source.create("new", labels=OWNER).close()
            if operation == "keep both again":
                perform(source, target)
                say(source, "more")
        child = multiprocessing.get_context("fork").Process(target=die, args=(urls, number))
        child.start()
        child.join()
        with turnlog.open(urls[0]) as source, turnlog.open(urls[1]) as target:
            assert labels_of_others(target) in ([], [OWNER]), number
            assert set(turnlog.verify(target).totals) == {"ok"}, number
            perform(source, target)
            assert (labels_of_others(target), turnlog.verify(target).totals) == ([OWNER], {"ok": 2}), number
        if child.exitcode == 0:
            break
    assert number > 3
