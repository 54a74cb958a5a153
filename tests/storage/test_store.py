"""Creating, appending and reading, alike on every backend."""

import enum
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import pytest

import turnlog
from tests.support.logs import (
    EXAMPLES,
    files,
    note,
    plant,
    rows,
    saved_tails,
    stored,
    turn,
    turns,
    types,
)
from turnlog.backends.contract import create_store


def test_what_is_appended_is_read_back(any_store):
    with any_store.create("s", cwd="/work") as writer:
        first = writer.append("turn/start", {"turn": 1}, time=5)
        rest = writer.extend(turn(1)[1:])
    session = any_store.read("s")
    assert session.events == (first, *rest)
    assert first.to_dict() == {"type": "turn/start", "seq": 0, "time": 5, "data": {"turn": 1}}
    assert [message["role"] for message in session.messages()] == ["user", "assistant", "tool"]
    assert (session.header.cwd, session.seed_length, session.torn_tail) == ("/work", 0, None)
    assert tuple(any_store.events("s", start=4)) == session.events[4:]
    [info] = any_store.list()
    assert (info.id, info.status, info.stored_version, info.header) == ("s", "current", 4, session.header)
    assert any_store.stat("s") == info


@pytest.mark.parametrize("session_id", ["..", "a/b\\c", "g[1]*", "\0", "\ud83d", "会话 '; DROP TABLE x;--"])
def test_any_text_is_kept_as_id_and_as_payload(any_store, session_id):
    payload = {session_id: "\ud83d \0 \u2028 \r\n"}
    with any_store.create(session_id, cwd=f"/{session_id}") as writer:
        writer.extend([note(payload)])
    assert [info.id for info in any_store.list()] == [session_id]
    assert any_store.read(session_id).events[0].data == payload


def test_a_store_that_was_never_written_is_not_an_empty_one(store, tmp_path):
    for attempt in (store.list, lambda: store.read("s"), lambda: store.resume("s"), lambda: store.events("s")):
        with pytest.raises(turnlog.ConfigError):
            attempt()
    assert not store.exists()
    assert list(tmp_path.iterdir()) == []


def test_ids_are_unique_and_must_exist(any_store):
    any_store.create("s", cwd="/a").close()
    with pytest.raises(turnlog.SessionExistsError):
        any_store.create("s", cwd="/b")
    for method in ("stat", "read", "events", "resume", "fork", "upgrade", "backups", "rollback", "delete"):
        with pytest.raises(turnlog.SessionNotFoundError, match="'other'"):
            getattr(any_store, method)("other")


@pytest.mark.parametrize("how", [{"session_id": ""}, {"session_id": 7}, {"cwd": "relative"}, {"origin": "x"}])
def test_a_header_that_would_be_refused_is_not_written(store, how):
    with pytest.raises(turnlog.InvalidEventError, match="no session was created"):
        store.create(**how)
    assert not store.exists()


def test_reading_an_old_store_writes_nothing():
    before = files(EXAMPLES)
    with turnlog.open(EXAMPLES) as store:
        assert {store.read(info.id).stored_version for info in store.list()} == {0, 1, 2, 3, 4}
    assert files(EXAMPLES) == before


def test_what_one_caller_does_to_a_payload_never_reaches_another(store):
    events = turn(1)
    with store.create("s") as writer:
        writer.extend(events)
    session = store.read("s")
    untouched = pickle.loads(pickle.dumps(session))
    for _ in range(2):
        session.messages()[0]["content"].clear()
        session.events[3].data["content"].clear()
    assert session.messages() == untouched.messages()
    assert session == untouched
    for frozen, attribute in ((session, "events"), (session.header, "id"), (session.events[0], "seq")):
        with pytest.raises(AttributeError):
            setattr(frozen, attribute, None)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


INVALID = {
    "NaN": note(float("nan")),
    "key that is not a string": note({1: 2}),
    "integer beyond": note([2**53]),
    "bytes": note(b"x"),
    "date": note(date(2026, 1, 1)),
    "nested deeper": note(nested(200)),
    "only resume and fork": {"type": "session/end-seed", "data": {}},
    "is unknown": {"type": "acme/thing", "data": {}},
    "still open": {"type": "turn/start", "data": {"turn": 3}},
    "the next is 11": note(1) | {"seq": 3},
    "unknown member": note(1) | {"extra": 1},
    "lacks data": {"type": "plan/mode"},
    "not earlier": turn(2)[2] | {"sourceEventSeqs": [11]},
    "neither an Event": "turn/start",
}


@pytest.mark.parametrize("complaint", INVALID)
def test_a_batch_with_an_invalid_event_leaves_no_trace(store, complaint):
    with store.create("s") as writer:
        writer.extend(turn(1))
        before = stored(store, "s")
        with pytest.raises(turnlog.InvalidEventError, match=complaint):
            writer.extend([turn(2)[0], INVALID[complaint]])
        assert stored(store, "s") == before
        writer.extend(turn(2))
    assert len(store.read("s").events) == 19


def test_a_batch_is_refused_if_a_crash_could_leave_an_invalid_part_of_it(store):
    with store.create("s") as writer:
        writer.append("compaction/start", {"compactionId": "k", "turn": None})
        with pytest.raises(turnlog.InvalidEventError, match="while a compaction is open"):
            writer.append("turn/start", {"turn": 1})


def test_values_are_stored_as_their_json_equivalents(store):
    class Colour(enum.StrEnum):
        RED = "red"

    with store.create("s") as writer:
        writer.extend([note({Colour.RED: (Colour.RED, -0.0, 2**53 - 1, nested(196))})])
    assert b'{"red":["red",0.0,9007199254740991,[[[' in stored(store, "s")


def test_a_callers_own_types_are_required_of_every_reader(location):
    with turnlog.open(location, event_types=["acme/thing"]) as store:
        with store.create("s") as writer:
            writer.append("acme/thing", 1)
        assert types(store.fork("s").events) == ["acme/thing", "session/end-seed"]
    with turnlog.open(location) as store, pytest.raises(turnlog.UnsupportedFormatError, match=r"seq 0.*acme/thing"):
        store.read("s")


def test_a_session_has_one_writer_and_any_number_of_readers(store, location):
    with store.create("s") as writer, turnlog.open(location) as other:
        writer.extend(turn(1))
        for blocked in (other.resume, store.resume, other.delete):
            with pytest.raises(turnlog.SessionLockedError):
                blocked("s")
        assert len(other.read("s").events) == 10
    with pytest.raises(turnlog.BackendError, match="closed"):
        writer.extend(turn(2))
    store.resume("s").close()


def test_closing_the_store_closes_its_writers(location):
    with turnlog.open(location) as store:
        writer = store.create("s")
    with turnlog.open(location) as store:
        store.resume(writer.id).close()
        assert types(store.read("s").events) == []


def test_without_a_lock_the_writer_that_writes_later_is_fenced_off(s3_url):
    with turnlog.open(s3_url) as store, store.create("s") as first, store.resume("s") as second:
        second.extend([note("second")])
        for _ in range(2):
            with pytest.raises(turnlog.WriteConflictError):
                first.extend([note("first")])
        assert [event.data for event in store.read("s").events] == [{}, "second"]


@pytest.mark.slow
def test_readers_never_take_half_a_batch_for_damage(store):
    with store.create("s") as writer, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [writer.extend([note("é" * 30_000)] * 3) for _ in range(40)])
        counts = [len(store.read("s", recovery="strict").events)]
        while not writing.done():
            counts.append(len(store.read("s", recovery="strict").events))
        writing.result()
    assert counts == sorted(counts)


@pytest.mark.parametrize("scheme", ["jsonl", "zstd"])
def test_half_a_row_is_a_torn_tail_only_once_its_writer_is_gone(tmp_path, scheme):
    """The system shows a long write page by page, and may pause the writer between two for any time."""
    with turnlog.open(f"{scheme}://{tmp_path}/source") as store, turnlog.open(tmp_path / "copy.db") as target:
        with store.create("s") as writer:
            writer.extend([note("whole")])
            log = Path(store.stat("s").location)
            size = log.stat().st_size
            writer.extend([note("half")])
            os.truncate(log, size + 10)
            assert len(store.read("s", recovery="strict").events) == 1
            assert store.read("s").torn_tail is None
            assert turnlog.verify(store)["s"].notes == ()
            assert (turnlog.copy(store, target).ok, saved_tails(target, "s")) == (True, [])
        with pytest.raises(turnlog.CorruptLogError, match="torn tail of 10 bytes"):
            store.read("s", recovery="strict")
        assert "torn tail of 10 bytes" in turnlog.verify(store)["s"].notes[0]
        assert (turnlog.copy(store, target).ok, saved_tails(target, "s")) == (True, [log.read_bytes()[size:]])


def test_appending_at_a_position_never_merges_with_another_writer(any_location):
    with turnlog.open(any_location) as one, turnlog.open(any_location) as other:
        one.create("s").close()
        one.append("s", [note(0)], at=0)
        other.append("s", [note(1)], at=1)
        with pytest.raises(turnlog.WriteConflictError):
            one.append("s", [note("missed one")], at=1)
        one.append("s", [note(2)], at=2)
        assert [event.data for event in other.read("s").events] == [0, 1, 2]


def test_a_refusal_names_the_session_its_place_and_what_to_do(store):
    plant(store, "s", 4, rows(turns(1)) + rows(turn(2), 12))
    with pytest.raises(turnlog.CorruptLogError) as refusal:
        store.read("s")
    assert all(part in str(refusal.value) for part in ("'s'", store.stat("s").location, "line 12", "turnlog repair"))
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


@pytest.mark.parametrize("longest", ["x" * 255, "é" * 51])
def test_an_id_too_long_for_a_folder_is_refused_before_anything_is_made(tmp_path, longest):
    with turnlog.open(tmp_path / "sessions") as store:
        with pytest.raises(turnlog.InvalidEventError, match="Use a shorter id"):
            store.create(longest + "x")
        assert not store.exists()
        store.create(longest).close()


def test_damaged_bytes_are_refused_by_their_offset_with_a_pointer_to_repair(tmp_path):
    with turnlog.open(tmp_path) as store:
        with store.create("s") as writer:
            offset = store.stat("s").size
            writer.extend(turn(1))
        with open(store.stat("s").location, "r+b") as file:
            file.seek(offset + 50)
            file.write(b"damage")
        with pytest.raises(turnlog.CorruptLogError, match=f"byte {offset} .*turnlog repair"):
            store.read("s")
        assert "turnlog repair" not in store.repair("s").faults[0].problem


def test_the_first_log_in_a_folder_decides_its_encoding_whoever_writes_it(folder, tmp_path):
    create_store(folder._backend)
    with turnlog.open(tmp_path / "mirror") as mirror, turnlog.open(f"jsonl://{tmp_path}/mirror") as other:
        create_store(mirror._backend)
        turnlog.copy(folder, mirror)
        other.create("theirs").close()
        mirror.create("ours").close()
        assert [info.status for info in other.list()] == ["current", "current"]
