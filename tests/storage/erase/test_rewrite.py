"""Changing the payloads of stored events for good."""

import pytest

import turnlog
from tests.support.logs import plant, snapshot, turns
from tests.support.secrets import SECRET, is_gone


def add_notes(store, *values):
    with store.create("s", exist_ok=True) as writer:
        for value in values:
            writer.append("plugin:note", {"value": value}, ignorable=True)


def emptied(event):
    return {} if event.type == "plugin:note" and event.data != {"value": "kept"} else None


def test_payloads_go_for_good_and_every_seq_stays(any_store):
    plant(any_store, "s", 0, turns(1, version=0))
    add_notes(any_store, SECRET, "kept")
    before = any_store.read("s").events
    assert turnlog.rewrite_events(any_store, "s", emptied, at=len(before)) == 1
    after = any_store.read("s").events
    assert [(e.seq, e.type, e.time) for e in after] == [(e.seq, e.type, e.time) for e in before]
    assert [event.data for event in after[-2:]] == [{}, {"value": "kept"}] and after[:-2] == before[:-2]
    assert is_gone(any_store) and not any_store.backups("s")
    assert turnlog.rewrite_events(any_store, "s", emptied) == 0
    add_notes(any_store, "more")


def test_an_attachment_goes_with_its_last_reference(store):
    store.create("s").close()
    block = store.attach("s", SECRET.encode(), name="key")
    add_notes(store, block)
    turnlog.rewrite_events(store, "s", emptied)
    with pytest.raises(turnlog.AttachmentNotFoundError):
        store.read_attachment(block)


@pytest.mark.parametrize(
    ("new_data", "at", "error"),
    [
        (emptied, 1, turnlog.WriteConflictError),
        (lambda event: {"value": object()}, None, turnlog.InvalidEventError),
        (lambda event: {}, None, turnlog.InvalidEventError),
        (lambda event: 1 / 0, None, ZeroDivisionError),
    ],
)
def test_a_rewrite_that_fails_changes_nothing(store, new_data, at, error):
    plant(store, "s", 4, turns(1))
    add_notes(store, SECRET)
    before = snapshot(store)
    with pytest.raises(error):
        turnlog.rewrite_events(store, "s", new_data, at=at)
    assert snapshot(store) == before
