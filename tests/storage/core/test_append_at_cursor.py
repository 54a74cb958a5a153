"""`Store.append` at a cursor builds on exactly the log that the cursor has seen."""

import pytest

import turnlog

NOTE = [{"type": "app/note", "data": {}, "ignorable": True}]


def test_the_cursor_moves_on_past_what_it_appends(any_store):
    any_store.create("s").close()
    cursor = any_store.cursor("s")
    assert [any_store.append("s", NOTE, at=cursor)[0].seq for _ in range(3)] == [0, 1, 2]
    assert (cursor.next_seq, list(cursor.read())) == (3, [])
    assert [event.seq for event in cursor.earlier()] == [2, 1, 0]


def test_after_a_conflict_the_cursor_reads_on_and_appends(any_store):
    any_store.create("s").close()
    cursor = any_store.cursor("s")
    any_store.append("s", NOTE, at=0)
    with pytest.raises(turnlog.WriteConflictError):
        any_store.append("s", NOTE, at=cursor)
    assert [event.seq for event in cursor.read()] == [0]
    assert any_store.append("s", NOTE, at=cursor)[0].seq == 1


def test_a_rewritten_log_of_the_same_length_is_a_conflict(any_store):
    any_store.create("s").close()
    cursor = any_store.cursor("s")
    any_store.append("s", NOTE, at=cursor)
    any_store.move("s", "/elsewhere")
    any_store.messages("s")  # The store knows the new log, and the cursor does not.
    with pytest.raises(turnlog.WriteConflictError):
        any_store.append("s", NOTE, at=cursor)


def test_a_cursor_of_another_session_is_refused(any_store):
    for session_id in "ab":
        any_store.create(session_id).close()
    with pytest.raises(ValueError, match="cursor of this session"):
        any_store.append("a", NOTE, at=any_store.cursor("b"))


def test_a_cursor_goes_on_from_where_it_was_after_an_append_has_failed(any_store):
    any_store.create("s").close()
    cursor, start = any_store.cursor("s"), {"type": "turn/start", "data": {"turn": 1}}
    any_store.append("s", NOTE, at=cursor)
    with pytest.raises(turnlog.InvalidEventError):
        any_store.append("s", [start, start], at=cursor)
    any_store.append("s", NOTE, at=cursor)
    any_store.append("s", NOTE, at=2)
    with pytest.raises(turnlog.WriteConflictError):
        any_store.append("s", [start], at=cursor)
    assert [event.seq for event in cursor.read()] == [2]
    assert any_store.append("s", [start], at=cursor)[0].seq == 3


def test_an_append_within_a_read_leaves_the_cursor_after_it(any_store):
    any_store.create("s").close()
    any_store.append("s", NOTE, at=0)
    any_store.append("s", NOTE, at=1)
    cursor = any_store.cursor("s", 1)
    for _ in cursor.read():
        any_store.append("s", NOTE, at=cursor)
    assert list(cursor.read()) == []
    assert any_store.append("s", NOTE, at=cursor)[0].seq == 3
    assert [event.seq for event in any_store.events("s")] == [0, 1, 2, 3]
