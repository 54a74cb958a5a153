import json
import random
from pathlib import Path

import pytest
import zstandard

import turnlog
from tests.support.logs import files, grow, plant, plant_old, rows, snapshot, turn, turns, types
from tests.support.reads import counting_rows
from turnlog.backends import ForkPoint


def test_a_fork_of_an_old_log_leaves_it_untouched_and_records_the_boundary_twice(any_store):
    plant_old(any_store, count=2, agentPreset="code")
    before = snapshot(any_store)
    child = any_store.fork("s", at=9, child_id="child")
    assert snapshot(any_store)["s"] == before["s"]
    assert child.inherited_events == any_store.read("s").events[:10]
    assert [(e.type, e.data) for e in child.own_events] == [("session/end-seed", {"inherited": True})]
    header = child.header
    assert (header.parent_session, header.cwd, header.is_seeded, header.agent_preset) == ("s", "/work", True, None)
    assert any_store._backend.stat("child").fork == ForkPoint("s", 10)
    with any_store.resume("child") as writer:
        writer.extend(turn(2))
    assert any_store.read("child").seed_length == 10


@pytest.mark.parametrize(("count", "seed_length"), [(0, 0), (4, 4), (10, 10), (15, 10), (19, 19)])
def test_the_default_boundary_is_the_end_of_the_last_finished_turn(store, count, seed_length):
    plant(store, "s", 4, turns(2)[:count])
    child = store.fork("s")
    assert child.seed_length == seed_length
    assert child.id.startswith("session-")


def test_any_seq_will_do_in_a_fork_of_a_fork(store):
    plant(store, "s", 4, turn(1))
    child = store.fork("s", at=4)
    assert types(child.own_events) == ["session/end-seed", "tool/result", "step/end", "turn/end"]
    for at in range(len(child.events)):
        grandchild = store.fork(child.id, at)
        assert (grandchild.inherited_events, grandchild.header.parent_session) == (child.events[: at + 1], child.id)
        with store.resume(grandchild.id) as writer:
            writer.append("turn/start", {"turn": 2})


@pytest.mark.parametrize("at", [-1, 10, True, "3"])
def test_a_boundary_that_is_no_seq_of_the_source_is_refused(store, at):
    plant(store, "s", 4, turn(1))
    with pytest.raises(turnlog.InvalidEventError, match="seqs are 0 to 9"):
        store.fork("s", at)
    assert len(store.list()) == 1


def test_a_fork_never_takes_another_sessions_id(store):
    plant(store, "s", 4, turn(1))
    before = snapshot(store)
    with pytest.raises(turnlog.SessionExistsError):
        store.fork("s", child_id="s")
    assert snapshot(store) == before


def test_the_log_decides_whatever_the_metadata_says(tmp_path):
    with turnlog.open(tmp_path) as store:
        plant(store, "s", 4, turn(1))
        meta = Path(store.fork("s", child_id="child").location).with_name("meta.json")
        assert json.loads(meta.read_text()) == {"parentSession": "s", "seedLength": 10}
        meta.write_text('{"parentSession": "s", "seedLength": 3}')
        assert store.read("child").seed_length == 10
        assert "does not match" in turnlog.verify(store)["child"].notes[0]
        meta.unlink()
        assert (store.read("child").seed_length, turnlog.verify(store)["child"].notes) == (10, ())


def test_the_metadata_of_an_old_fork_is_the_v4_cut(store):
    plant_old(store, count=2, parentSession="p", seedLength=9)
    for change in (store.upgrade, store.rollback):
        change("s")
        assert store._backend.stat("s").fork == ForkPoint("p", 10)


@pytest.mark.parametrize("version", [0, 4])
def test_an_early_fork_reads_only_the_beginning_of_its_parent(store, version):
    plant(store, "s", version, [])
    lines = rows(turns(400, version=version, says="lentils " * 2000)).splitlines(keepends=True)
    for start in range(0, len(lines), 100):
        grow(store, "s", b"".join(lines[start : start + 100]))
    with counting_rows(store) as reads:
        child = store.fork("s", 4)
    assert reads.rows < len(lines) / 4
    assert child.inherited_events == store.read("s").events[:5]


def test_a_fork_at_the_end_is_the_same_from_a_checkpoint_with_rows_after_it(any_store):
    events = turns(21)
    plant(any_store, "s", 4, events[:-12])
    any_store.upgrade("s")
    grow(any_store, "s", rows(events[-12:-1], len(events) - 12))
    child = any_store.fork("s")
    assert child.inherited_events == any_store.read("s").events[:-8]
    assert child == any_store.read(child.id)


@pytest.mark.parametrize("at", [None, 12])
def test_a_fault_in_what_would_be_inherited_is_reported_as_the_parents(store, at):
    plant(store, "s", 4, [*turn(1), *turn(7)])
    with pytest.raises(turnlog.CorruptLogError, match="seq 10") as refusal:
        store.fork("s", at)
    assert refusal.value.session_id == "s"
    assert len(store.list()) == 1


def test_an_early_fork_does_not_inherit_from_a_large_frame_that_fails_its_checksum(tmp_path):
    with turnlog.open(f"zstd://{tmp_path}") as store:
        plant(store, "s", 4, [])
        [log] = (path for path in files(tmp_path) if path.suffix == ".zstd")
        body = rows(turns(40, says=random.Random(0).randbytes(50_000).hex()))
        frame = zstandard.ZstdCompressor(write_checksum=True).compress(body)
        log.write_bytes(log.read_bytes() + frame[:-1] + bytes([frame[-1] ^ 1]))
        with pytest.raises(turnlog.CorruptLogError, match="damaged"):
            store.fork("s", 4)
