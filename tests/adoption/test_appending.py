"""What `Store.append` remembers between calls."""

import pytest

import turnlog
from turnlog.core import appender

NOTE = {"type": "plugin:test/note", "data": {}, "ignorable": True}


def test_losing_race_after_race_does_not_read_the_log_again_each_time(store, location, whole_reads):
    store.create("s").close()
    reads = whole_reads(store)
    with turnlog.open(location) as rival:
        for at in range(0, 12, 2):
            store.append("s", [NOTE], at=at)
            rival.append("s", [NOTE], at=at + 1)
            with pytest.raises(turnlog.WriteConflictError):
                store.append("s", [NOTE], at=at + 1)
    assert reads == ["s", "s"]
    assert len(store.read("s").events) == 12


def test_the_least_recently_used_session_is_forgotten_and_read_again(store, monkeypatch, whole_reads):
    monkeypatch.setattr(appender, "REMEMBERED_SESSIONS", 2)
    reads, order = whole_reads(store), "abacab"
    for session_id in "abc":
        store.create(session_id).close()
    for number, session_id in enumerate(order):
        store.append(session_id, [NOTE], at=order[:number].count(session_id))
    assert reads == list("abcb")
