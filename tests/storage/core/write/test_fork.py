import json
from pathlib import Path

import pytest

import turnlog
from tests.support.logs import plant, plant_old, snapshot, turn, turns, types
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
