"""Resume, upgrade, backups and rollback."""

import os
from pathlib import Path

import pytest
import zstandard

import turnlog
from tests.support.logs import (
    all_stored,
    grow,
    note,
    plant,
    plant_old,
    plant_subagent,
    rows,
    saved_tails,
    snapshot,
    statuses,
    stored,
    turn,
    turns,
    types,
)
from turnlog.backends.zstd import frames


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
    assert types(events) == [*added, "session/end-seed"]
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
        assert types(store.read(f"crashed-{count}").events[-2:]) == ["turn/end", "session/end-seed"]


@pytest.mark.parametrize("scheme", ["jsonl", "zstd"])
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


@pytest.mark.parametrize("changed", ["s", "kid"])
def test_an_upgrade_gives_up_if_an_old_harness_writes_meanwhile(tmp_path, monkeypatch, changed):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        plant_old(store)
        plant_subagent(store, "kid", "s")
        stage = turnlog.core.rewrite.stage_current

        def stage_and_be_overtaken(*arguments):
            staged = stage(*arguments)
            with open(store.stat(changed).location, "ab") as file:
                file.write(rows([note(1)], 9 if changed == "s" else 10))
            return staged

        monkeypatch.setattr(turnlog.core.rewrite, "stage_current", stage_and_be_overtaken)
        with pytest.raises(turnlog.WriteConflictError):
            store.upgrade("s")
        assert (store.stat("s").stored_version, store.backups("s")) == (0, [])


def test_a_whole_store_is_upgraded_with_one_listing_and_one_bad_session_stops_nothing(store, monkeypatch):
    plant_old(store, "parent")
    plant_subagent(store, "kid", "parent")
    plant(store, "new", 4, turn(1))
    plant(store, "bad", 0, turn(2, version=0))
    before, parent = snapshot(store), store.read("parent").events
    monkeypatch.setattr(store.backend, "children", None)
    expected = {"parent": "upgraded", "kid": "upgraded", "new": "current", "bad": "refused"}
    assert statuses(turnlog.upgrade(store, dry_run=True)) == expected
    assert snapshot(store) == before
    seen = []
    assert (
        statuses(turnlog.upgrade(store, progress=lambda outcome, total: seen.append((outcome.id, total)))) == expected
    )
    assert seen[-1] == ("parent", 4)
    assert store.read("parent").events == parent
    assert turnlog.upgrade(store).totals == {"current": 3, "refused": 1}


def test_rollback_swaps_the_live_log_and_its_backup(any_store):
    plant_old(any_store)
    with pytest.raises(turnlog.SessionNotFoundError, match="no backup"):
        any_store.rollback("s")
    assert (any_store.upgrade("s"), any_store.upgrade("s")) == (True, False)
    old, new = all_stored(any_store, "s")
    any_store.rollback("s")
    assert all_stored(any_store, "s") == [new, old]
    any_store.rollback("s")
    assert all_stored(any_store, "s") == [old, new]
    assert not any(backup.changed for backup in any_store.backups("s"))


def test_rollback_needs_force_once_the_log_has_grown_at_any_stage(store):
    plant_old(store)
    store.resume("s").close()
    store.move("s", "/elsewhere")
    oldest, grown, moved = all_stored(store, "s")
    with pytest.raises(turnlog.WriteConflictError, match="force"):
        store.rollback("s", store.backups("s")[0].name)
    with pytest.raises(turnlog.SessionNotFoundError, match="no backup 'x'"):
        store.rollback("s", "x")
    store.rollback("s", store.backups("s")[0].name, force=True)
    assert all_stored(store, "s") == [grown, moved, oldest]
    assert (store.stat("s").status, store.stat("s").header.cwd) == ("migration-required", "/work")


def test_a_damaged_live_log_can_be_rolled_back_by_force(tmp_path):
    with turnlog.open(tmp_path) as store:
        plant_old(store)
        store.upgrade("s")
        Path(store.stat("s").location).write_bytes(b"not a log any more")
        with pytest.raises(turnlog.WriteConflictError):
            store.rollback("s")
        store.rollback("s", force=True)
        assert len(store.read("s").events) == 10
        assert Path(store.backups("s")[0].location).read_bytes() == b"not a log any more"


def flagged(store):
    return [note for note in turnlog.verify(store)["s"].notes if "has changed" in note]


def test_a_backup_that_an_old_harness_wrote_to_is_flagged_and_never_freed_or_left_out(tmp_path, location):
    with turnlog.open(tmp_path / "home") as store, turnlog.open(location) as target:
        plant_old(store)
        store.upgrade("s")
        assert flagged(store) == []
        with open(store.backups("s")[0].location, "ab") as file:
            file.write(zstandard.compress(rows(turn(2, version=0), 9)))
        grow(store, "s", rows([note(1)], 10))
        assert len(flagged(store)) == 1
        assert statuses(turnlog.free_backups(store)) == {"s": "unchanged"}
        turnlog.copy(store, target, backups=False)
        assert all_stored(target, "s") == all_stored(store, "s")
        assert len(flagged(target)) == 1


@pytest.mark.parametrize("was_written_to", [False, True])
def test_without_a_record_a_backup_is_judged_by_its_events_and_the_verdict_lasts(tmp_path, location, was_written_to):
    with turnlog.open(tmp_path / "home") as store, turnlog.open(location) as target:
        plant_old(store)
        store.upgrade("s")
        live = Path(store.stat("s").location)
        live.with_name("turnlog.json").unlink()
        os.utime(live, (2000, 2000))
        if was_written_to:
            with open(store.backups("s")[0].location, "ab") as file:
                file.write(frames.compress(rows(turn(2, version=0), 9)))
        os.utime(store.backups("s")[0].location, (0, 1000 if was_written_to else 3000))  # File times mislead.
        turnlog.copy(store, target)
        store.resume("s").close()
        assert len(flagged(store)) == len(flagged(target)) == was_written_to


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
