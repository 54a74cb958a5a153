"""Work on a few sessions opens nothing of the others but what it must."""

import shutil
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest

import turnlog
from tests.support.attachments import add_turn, has, image_block, png, turn_with
from tests.support.killing import is_killed_at
from tests.support.logs import grow, plant, rows, turn
from turnlog.backends.folder import lookup, stamps

SEVEN = turnlog.Filter(labels={"user": "7"})


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "_FINE_TICK_NS", 0)
    with turnlog.open(f"jsonl://{tmp_path}/home/sessions") as store:
        for number in range(5, 10):
            plant(store, f"chat{number}", 4, turn(1))
            store.label(f"chat{number}", {"user": str(number)})
        yield store


def looked_at(work):
    with patch.object(lookup, "look_at", side_effect=lookup.look_at) as look_at:
        work()
    return {call.args[1][1] for call in look_at.call_args_list}


def test_find_by_label_looks_only_at_the_sessions_that_have_it(store):
    assert looked_at(lambda: store.find(SEVEN)) == {"chat7"}


def test_find_by_label_sees_that_a_session_is_stored_twice(store):
    folder = Path(store.stat("chat7").location).parent
    copy = shutil.copytree(folder, folder.parent.with_name("--other--") / folder.name)
    (copy / "turnlog.labels").unlink()
    assert "more than once" in store.find(SEVEN)[0].info.reason


@pytest.mark.slow
def test_find_by_label_agrees_with_a_listing_after_a_crash(store):
    for number in count():
        was_killed = is_killed_at(number, lambda it, n=number: it.create(f"new{n}", labels=SEVEN.labels).close(), store)
        expected = {each.id for each in store.find() if each.labels == SEVEN.labels}
        assert {each.id for each in store.find(SEVEN)} == expected
        if not was_killed:
            break
    assert number > 3


def test_a_second_delete_looks_only_at_the_sessions_that_have_changed(store, tmp_path):
    for shade in range(3):
        add_turn(store, f"doomed{shade}", 1, png(shade))
    store.delete("doomed0")
    grow(store, "chat5", rows(turn_with(2, image_block(png(1))), 10))
    assert looked_at(lambda: store.delete("doomed1")) - {"doomed2"} == {"doomed1", "chat5"}
    assert has(store, png(0), png(1)) == [False, True]
    assert b"chat" not in (tmp_path / "home/attachments/turnlog/searched.json").read_bytes()


def test_a_new_log_beside_one_that_was_searched_counts(store):
    for shade in range(2):
        add_turn(store, f"doomed{shade}", 1, png(shade))
    plant(store, "old", 3, turn(1, version=3))
    store.delete("doomed0")
    old = Path(store.stat("old").location)
    header = old.read_bytes().partition(b"\n")[0].replace(b'"version": 3', b'"version": 4')
    old.with_name("session.v4.jsonl").write_bytes(header + b"\n" + rows(turn_with(1, image_block(png(1)))))
    store.delete("doomed1")
    assert has(store, png(1)) == [True]
