"""Resuming a log, whatever state it was left in."""

from pathlib import Path

import pytest

import turnlog
from tests.support.logs import (
    all_stored,
    note,
    plant,
    plant_old,
    rows,
    saved_tails,
    snapshot,
    stored,
    turn,
    turns,
    types,
)


def test_resuming_an_old_log_replaces_it_and_keeps_the_original(any_store):
    plant_old(any_store)
    original, before = stored(any_store, "s"), any_store.read("s").events
    with any_store.resume("s") as writer:
        writer.extend(turn(2))
    after = any_store.read("s")
    assert (after.stored_version, after.events[:10], after.events[10].type) == (4, before, "session/end-seed")
    [backup] = any_store.backups("s")
    assert (backup.version, backup.changed, stored(any_store, "s", backup.name)) == (0, False, original)


@pytest.mark.parametrize(
    ("kept", "added"),
    [
        (0, []),
        (1, ["turn/end"]),
        (4, ["step/end", "turn/end"]),
        (5, ["tool/result", "step/end", "turn/end"]),
        (6, ["tool/result", "step/end", "turn/end"]),
        (10, []),
    ],
)
def test_an_interrupted_turn_is_closed_once(store, kept, added):
    plant(store, "s", 4, turn(1)[:kept])
    store.resume("s").close()
    once = stored(store, "s")
    store.resume("s").close()
    assert stored(store, "s") == once
    events = store.read("s").events[kept:]
    assert types(events) == ([*added, "session/end-seed"] if added else [])
    if "tool/result" in added:
        assert events[0].data["error"]["code"] == {5: "TOOL_NOT_STARTED", 6: "TOOL_OUTCOME_UNKNOWN"}[kept]


def test_every_beginning_of_what_resume_adds_to_an_open_compaction_is_valid(store):
    plant(store, "s", 4, [*turn(1)[:6], {"type": "compaction/start", "data": {"compactionId": "k", "turn": 1}}])
    store.resume("s").close()
    events = store.read("s").events
    assert types(events[7:]) == ["session/end-seed", "tool/result", "step/end", "turn/end", "session/end-seed"]
    for count in range(8, len(events)):
        plant(store, f"crashed-{count}", 4, b"".join(event.line for event in events[:count]))
        store.resume(f"crashed-{count}").close()
        assert "turn/end" in types(store.read(f"crashed-{count}").events[-2:])


def test_a_writer_that_says_nothing_leaves_the_log_as_it_was(any_store):
    plant(any_store, "s", 4, turn(1))
    before = any_store.stat("s"), any_store.summary("s")
    with any_store.resume("s") as writer:
        assert writer.paused is None
    assert (any_store.stat("s"), any_store.summary("s")) == before
    any_store.append("s", [note(0)], at=writer.next_seq)
    assert types(any_store.read("s").events[10:]) == [note(0)["type"]]


def test_the_marker_and_a_turns_start_are_stored_with_the_first_thing_said(any_store):
    any_store.create("s").close()
    with any_store.resume("s") as writer, writer.turn(system="Be brief.") as exchange:
        assert len(any_store.read("s").events) == 0
        with pytest.raises(turnlog.InvalidEventError):
            exchange.tool_result("nobody", "x")
        exchange.user("Hello")
        said = ["session/end-seed", "turn/start", "step/start", "system/message", "user/message"]
        assert types(any_store.read("s").events) == said


def test_messages_have_the_prompt_of_a_turn_in_which_nothing_is_said_yet(store):
    for prompt in ("Old.", "New."):
        with store.create("s", exist_ok=True) as writer, writer.turn(system=prompt):
            assert store.messages("s")[0]["content"][0]["text"] == prompt


@pytest.mark.parametrize("scheme", ["jsonl", "zstd"])
@pytest.mark.slow
def test_a_log_cut_at_any_byte_keeps_each_whole_batch_and_goes_on(tmp_path, scheme):
    with turnlog.open(f"{scheme}://{tmp_path}") as store:
        with store.create("s") as writer:
            path, ends = Path(store.stat("s").location), {0: store.stat("s").size}
            for batch in (turn(1)[:2], [note("é")]):
                writer.extend(batch)
                ends[writer.next_seq] = path.stat().st_size
        whole, events = path.read_bytes(), store.read("s").events
        for size in range(len(whole)):
            path.write_bytes(whole[:size])
            if size < ends[0]:
                continue
            session = store.read("s")
            assert session.events == events[: len(session.events)]
            assert len(session.events) >= max(count for count, end in ends.items() if end <= size)
            store.resume("s").close()
            resumed = store.read("s", recovery="strict")
            assert resumed.events[: len(session.events)] == session.events
            if session.torn_tail:
                assert whole[size - session.torn_tail.size : size] in saved_tails(store, "s")
            # Only a log whose last row lacks nothing but its LF is rewritten.
            backups = [backup.name for backup in store.backups("s")]
            assert len(backups) == (scheme == "jsonl" and whole[size : size + 1] == b"\n")
            if backups:
                for side_file in ("turnlog.json", *backups):
                    path.with_name(side_file).unlink()


def test_zero_padding_is_saved_and_cut_off(tmp_path):
    with turnlog.open(tmp_path) as store:
        plant(store, "s", 4, turn(1))
        with open(store.stat("s").location, "ab") as file:
            file.write(bytes(4096))
        assert store.read("s").torn_tail.size == 4096
        with pytest.raises(turnlog.CorruptLogError, match="torn tail of 4096 bytes"):
            store.read("s", recovery="strict")
        store.resume("s").close()
        assert (saved_tails(store, "s"), store.backups("s")) == ([bytes(4096)], [])


@pytest.mark.parametrize("oddity", [b"\n", b"debris\n"])
def test_nothing_is_appended_after_lines_at_which_the_harness_would_stop(store, oddity):
    plant(store, "s", 4, rows(turn(1)) + oddity)
    original = stored(store, "s")
    store.resume("s").close()
    backup, live = all_stored(store, "s")
    assert backup == original
    assert live.split(b"\n", 1)[1] == b"".join(event.line for event in store.read("s").events)


def test_a_refused_log_is_left_as_it_is(store):
    plant(store, "s", 0, [*turn(1, version=0), {"type": "acme/thing", "data": {}}])
    before = snapshot(store)
    for attempt in (store.resume, store.upgrade, store.fork):
        with pytest.raises(turnlog.UnsupportedFormatError):
            attempt("s")
    assert snapshot(store) == before


def test_verify_flags_what_we_read_but_the_harness_would_not(store):
    splice = {"type": "agent/inbox/spliced", "data": {"target": "next-turn", "start": 1, "inserted": []}}
    plant(store, "sound", 0, turns(2, version=0))
    plant(store, "member", 0, [{"type": "permission/preset", "data": {"preset": "p", "origin": "default"}}])
    plant(store, "windows", 4, [], cwd="C:\\work")
    plant(store, "headless", 4, turn(2)[2:3])
    plant(store, "inbox", 4, [splice])
    report = turnlog.verify(store)
    assert report.totals == ({"ok": 2, "needs-repair": 3} if store.is_sessions_folder else {"ok": 5})
    assert report["sound"].notes == ()
    expected = {"member": "payload member", "windows": "Windows cwd", "headless": "no system message", "inbox": "inbox"}
    for session_id, phrase in expected.items():
        assert phrase in " ".join([report[session_id].reason or "", *report[session_id].notes])


def test_an_append_at_the_wrong_position_leaves_an_old_log_as_it_is(store):
    plant_old(store)
    count = len(store.read("s").events)
    with pytest.raises(turnlog.WriteConflictError):
        store.append("s", turn(2), at=count - 1)
    assert store.stat("s").stored_version == 0
    assert store.append("s", turn(2), at=count)[0].seq == count
