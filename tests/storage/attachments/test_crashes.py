"""A kill at every call that changes the storage leaves no row whose attachment is not stored."""

import os
from functools import partial
from itertools import count

import pytest

import turnlog
from tests.support.attachments import add_turn, has, png
from tests.support.killing import is_killed_at
from turnlog.backends.contract import create_store
from turnlog.core.attachments import cleanup

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(os, "fork"), reason="the child must inherit the test"),
    pytest.mark.parametrize("any_location", ["jsonl", "sqlite", "postgres", "s3"], indirect=True),
]


def assert_whole(store):
    """Every row that can be read has its attachments."""
    for info in store.list():
        for message in store.read(info.id).messages():
            assert all(store.read_attachment(block) for block in message["content"] if block["type"] == "image")


@pytest.mark.parametrize("is_new", [True, False], ids=["create", "extend"])
def test_a_killed_copy_leaves_no_row_without_its_image_and_is_finished_by_the_next(any_location, tmp_path, is_new):
    with turnlog.open(tmp_path / "source") as source, turnlog.open(any_location) as target:
        create_store(target._backend)
        for number in count():
            session_id = f"s{number}"
            if not is_new:
                add_turn(source, session_id, 1)
                turnlog.copy(source, target, session_id)
            add_turn(source, session_id, 1 if is_new else 2, png(number))
            if not is_killed_at(number, partial(turnlog.copy, ids=session_id), source, target):
                break
            assert_whole(target)
            assert turnlog.copy(source, target, session_id).ok
            assert has(target, png(number)) == [True]
            assert turnlog.verify(target).ok
            target.delete(session_id)
    assert number > 2


def test_a_killed_delete_spares_what_is_in_use_and_is_finished_by_a_later_one(any_location, monkeypatch):
    monkeypatch.setattr(cleanup, "ABANDONED_AFTER_SECONDS", -60)
    with turnlog.open(any_location) as store:
        add_turn(store, "kept", 1, png(255))
        for number in count():
            add_turn(store, "doomed", 1, png(255), png(number))
            if not is_killed_at(number, lambda store: store.delete("doomed"), store):
                break
            assert_whole(store)
            assert turnlog.delete(store, [info.id for info in store.list() if info.id == "doomed"]).ok
            assert has(store, png(255), png(number)) == [True, False]
    assert number > 1
