"""What `Store.append` remembers between calls."""

import pytest

import turnlog
from tests.support.logs import plant
from tests.support.reads import counting_rows
from turnlog.core.follow import cache

NOTE = {"type": "plugin:test/note", "data": {}, "ignorable": True}


def test_losing_race_after_race_does_not_read_the_log_again_each_time(store, location):
    with store.create("s") as writer:
        writer.extend([NOTE] * 1000)
    with turnlog.open(location) as rival, counting_rows(store) as reads:
        for at in range(1000, 1012, 2):
            store.append("s", [NOTE], at=at)
            rival.append("s", [NOTE], at=at + 1)
            with pytest.raises(turnlog.WriteConflictError):
                store.append("s", [NOTE], at=at + 1)
    assert reads.rows < 100
    assert len(store.read("s").events) == 1012


def test_the_least_recently_used_session_is_forgotten_and_read_again(store, monkeypatch, whole_reads):
    monkeypatch.setattr(cache, "REMEMBERED_SESSIONS", 2)
    reads, order = whole_reads(store), "abacab"
    for session_id in "abc":
        plant(store, session_id, 4, [])
    for number, session_id in enumerate(order):
        store.append(session_id, [NOTE], at=order[:number].count(session_id))
    assert reads == list("abcb")
