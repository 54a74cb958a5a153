"""Repair as a user meets it: what is written, what is not, and what a second run does."""

import copy
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

import turnlog
from tests.format.repairs.logs import Log, lines, put, snapshot, text, words
from tests.format.repairs.test_rules import rewind
from tests.support import harness
from turnlog.backends.contract import children_of
from turnlog.backends.zstd import frames
from turnlog.core.repair import apply as session

CLEAN = ["q1", "a1", "q2", "a2"]


def sound(version=0, id="s", **header):
    return Log(version, id, **header).exchange("q1", "a1").exchange("q2", "a2")


def unclosed(version=0, id="s", **header):
    log = sound(version, id, **header)
    log.events.remove(log.of_type("turn/end")[0])
    return log


def with_a_hole(version=0, id="s", **header):
    rows = sound(version, id, **header).rows()
    return [row for row in rows if row.get("data", {}).get("id") != "u-q2"]


def two_writers(version=0, **header):
    log = Log(version, **header).exchange("q1", "a1")
    other, shared = copy.deepcopy(log), len(log.rows())
    return log.exchange("first", "one").rows() + other.exchange("q2", "a2").rows()[shared:]


def said(store, id="s"):
    return words(store.read(id, recovery="strict").messages())


def stored(store, id="s"):
    with store._backend.read(id) as reader:
        return reader.header_line + b"".join(reader.blocks())


@pytest.fixture
def folder(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}/sessions") as store:
        yield store


def path_of(store, id="s"):
    return Path(store.stat(id).location)


def test_nothing_is_written_without_apply_nor_for_sound_or_declined_sessions(store, tmp_path):
    put(store, sound(id="sound")), put(store, with_a_hole(id="hole")), put(store, two_writers())
    for lock in tmp_path.rglob("session.lock"):
        lock.unlink()
    before = snapshot(tmp_path)

    assert turnlog.repair(store).totals == {"declined": 1, "repairable": 1, "sound": 1}
    assert store.repair("hole", salvage=True).status == "repairable"
    report = turnlog.repair(store, ["sound", "hole"], apply=True)

    assert [(each.status, each.ok) for each in report] == [("declined", False), ("sound", True)]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("version", [0, 4])
def test_a_repair_is_undone_by_rollback_and_comes_out_the_same_again(any_store, version):
    store = any_store
    put(store, unclosed(version))
    original, planned = stored(store), store.repair("s")

    done = store.repair("s", apply=True)

    assert (done.status, done.faults) == ("repaired", planned.faults)
    assert (store.stat("s").status, said(store)) == ("current", CLEAN)
    repaired = stored(store)
    assert store.repair("s", apply=True) == turnlog.Repair("s", "sound")
    assert len(store.backups("s")) == 1

    store.rollback("s")
    assert stored(store) == original
    assert store.repair("s", apply=True).status == "repaired"
    assert stored(store) == repaired


def test_a_log_that_only_the_harness_refuses_is_rewritten(store):
    log = sound()
    log.add("subagent/descriptor", {"version": 2, "mode": "one-shot", "provider": "spawn"})
    put(store, log)
    assert turnlog.verify(store)["s"].repairable

    [fault] = store.repair("s", apply=True).faults

    assert fault.kind == "unaccepted-form"
    assert (store.stat("s").status, store.repair("s").status) == ("current", "sound")


def test_the_other_branch_is_made_once_even_if_the_first_run_dies(store, monkeypatch):
    put(store, two_writers(origin="subagent", parentSession="boss"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session, "replace_live", Mock(side_effect=KeyboardInterrupt))
        store.repair("s", apply=True)
    [fork_id] = {info.id for info in store.list()} - {"s"}

    assert store.repair("s", apply=True).status == "repaired"

    assert turnlog.repair(store, apply=True).totals == {"sound": 2}
    assert (said(store), said(store, fork_id)) == (CLEAN, ["q1", "a1", "first", "one"])
    header = store.read(fork_id).header
    assert (header.parent_session, header.origin, header.is_seeded) == ("s", None, True)
    assert store._backend.stat(fork_id).fork.seed_length == store.read(fork_id).seed_length


def test_a_salvage_is_a_new_session_and_leaves_the_damaged_one_alone(store):
    put(store, with_a_hole(origin="subagent", parentSession="boss"))
    original = stored(store)

    first, second = (store.repair("s", apply=True, salvage=True) for _ in range(2))

    assert (first.status, second.status, second.created, second.reason) == ("salvaged", "salvaged", (), first.reason)
    assert "6 readable events, 1 of them messages" in first.reason
    [new_id] = first.created
    assert (said(store, new_id), store.read(new_id).header.origin) == (["q1", "a1"], None)
    assert (stored(store), len(store.list())) == (original, 2)


def test_a_salvage_stops_at_a_damaged_frame(tmp_path):
    rows = lines(sound().rows())
    pieces = [bytearray(frames.compress(row)) for row in rows]
    pieces[-4][-1] ^= 1
    (tmp_path / "--work--/s").mkdir(parents=True)
    (tmp_path / "--work--/s/session.jsonl.zstd").write_bytes(b"".join(pieces))
    with turnlog.open(tmp_path) as store:
        outcome = store.repair("s", apply=True, salvage=True)
        assert [fault.kind for fault in outcome.faults] == ["damaged-bytes"]
        assert said(store, *outcome.created) == ["q1", "a1", "q2"]


def test_a_session_in_use_is_not_repaired(store):
    put(store, two_writers())
    with store._backend.claim("s"), turnlog.open(store.settings.url) as other:
        assert turnlog.repair(other, apply=True)["s"].status == "failed"
    assert len(store.list()) == 1


def test_rows_appended_during_the_examination_are_not_lost(folder, monkeypatch):
    put(folder, log := unclosed())
    claim, count = folder._backend.claim, len(log.rows())

    def append_then_claim(id):
        with path_of(folder).open("ab") as file:
            file.writelines(lines(log.exchange("q3", "a3").rows()[count:]))
        return claim(id)

    with monkeypatch.context() as patch, pytest.raises(turnlog.WriteConflictError):
        patch.setattr(folder._backend, "claim", append_then_claim)
        folder.repair("s", apply=True)
    folder.repair("s", apply=True)
    assert said(folder) == [*CLEAN, "q3", "a3"]


def test_subagents_are_repaired_first_so_that_their_parent_can_list_them(store):
    child = unclosed(id="z-child", origin="subagent", parentSession="a-parent")
    child.add("subagent/descriptor", {"version": 3, "mode": "one-shot", "provider": "spawn", "label": "helper"})
    put(store, child), put(store, unclosed(id="a-parent"))
    with ThreadPoolExecutor(2) as executor:
        assert turnlog.repair(store, apply=True, executor=executor).totals == {"repaired": 2}
    assert store.read("a-parent").events[-1].data["label"] == "helper"


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_backup_that_was_written_to_becomes_a_session(folder, is_faulty):
    put(folder, log := sound(origin="subagent", parentSession="boss"))
    old, count = path_of(folder), len(log.rows())
    folder.upgrade("s")
    log.exchange("q3", "a3")
    if is_faulty:
        del log.of_type("user/message")[-1].data["id"]
    with old.open("ab") as file:
        file.writelines(lines(log.rows()[count:]))
    live = stored(folder)

    [new_id] = folder.repair("s", apply=True).created

    assert (said(folder, new_id), stored(folder)) == ([*CLEAN, "q3", "a3"], live)
    assert [entry.id for entry in children_of(folder._backend, "boss")] == ["s"]
    assert [backup.changed for backup in folder.backups("s")] == [False]
    assert turnlog.repair(folder, apply=True).totals == {"sound": 2}
    with pytest.raises(turnlog.WriteConflictError):
        folder.rollback("s")


@pytest.mark.parametrize(
    "wrong", ["--other--/s/session.jsonl", "--work--/x/session.jsonl", "--work--/s/session.v3.jsonl"]
)
def test_a_misplaced_or_misnamed_log_goes_where_its_header_belongs(tmp_path, wrong):
    path = tmp_path / wrong
    path.parent.mkdir(parents=True)
    path.write_bytes(original := b"".join(lines(unclosed().rows())))
    with turnlog.open(tmp_path) as store:
        [outcome] = turnlog.repair(store, apply=True)
        assert [fault.kind for fault in outcome.faults] == ["misplaced", "unclosed-turn"]
        assert (path_of(store), said(store)) == (tmp_path / "--work--/s/session.v4.jsonl", CLEAN)
        assert turnlog.repair(store, apply=True).totals == {"sound": 1}
    assert original in snapshot(tmp_path).values()


@pytest.mark.parametrize(("place", "id"), [("--other--/s", "s"), ("--work--/s-copy", "s-copy")])
def test_a_second_copy_of_a_session_overwrites_nothing(folder, tmp_path, place, id):
    put(folder, sound())
    original = path_of(folder)
    copy = shutil.copytree(original.parent, tmp_path / "sessions" / place) / original.name
    copy.write_bytes(original.read_bytes().replace(b'"text":"q2"', b'"text":"another"'))
    before = snapshot(tmp_path)
    outcome = folder.repair(id, apply=True, salvage=True)
    assert (outcome.status, [fault.kind for fault in outcome.faults]) == ("declined", ["misplaced"])
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("line", "kind"), [(b'{"version":5}\n', "foreign-version"), (b"{\n", "bad-header")])
def test_a_log_with_a_foreign_header_is_declined_untouched(tmp_path, line, kind):
    (tmp_path / "p/s").mkdir(parents=True)
    (tmp_path / "p/s/session.v5.jsonl").write_bytes(line + b"garbage\n")
    before = snapshot(tmp_path)
    with turnlog.open(tmp_path) as store:
        outcome = store.repair("s", apply=True, salvage=True, ignore_types=["*"])
    assert (outcome.status, outcome.faults[0].kind, snapshot(tmp_path)) == ("declined", kind, before)


@pytest.mark.parametrize("id", ["../up", "é" * 40, "nul\0*"])
def test_an_odd_id_can_have_a_branch(store, id):
    put(store, two_writers(id=id))
    [fork_id] = store.repair(id, apply=True).created
    assert store.read(fork_id).header.parent_session == id


def test_one_type_name_is_not_taken_for_a_collection(store):
    with pytest.raises(turnlog.ConfigError, match="collection"):
        store.repair("s", ignore_types="acme/*")


def test_verify_says_whether_and_how_repair_can_help(store):
    unknown, hopeless = sound(id="unknown"), sound(id="hopeless").rows()
    unknown.add("acme/note", {})
    for log in (unclosed(id="plain"), unknown, with_a_hole(id="hole"), hopeless[:1] + hopeless[3:]):
        put(store, log)

    report = turnlog.verify(store)

    assert [verdict.id for verdict in report if verdict.repairable] == ["plain"]
    for id, phrase in {
        "plain": "can bring",
        "unknown": "--ignore-type",
        "hole": "--salvage",
        "hopeless": "cannot",
    }.items():
        assert phrase in report[id].notes[0]


def test_importing_turnlog_does_not_load_the_rules():
    code = "import sys, turnlog; sys.exit('turnlog.format.repairs.mending' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def needing_many_repairs(cwd):
    log = Log(0, cwd=cwd)
    log.claim(), log.user("notice"), log.exchange("q1", "a1").exchange("regret", "a2")
    rewind(log, log.surface[3:])
    _, _, results = log.tool_turn("", "")
    log.events.remove(results[1])
    return log, ["notice", "q1", "a1", "q3", "a3", "r3.0"]


def continued_without_a_head(cwd):
    log = sound(4, cwd=cwd)
    [system] = log.of_type("system/message")
    log.events.remove(system)
    log.insert(log.of_type("user/message")[1], system).data["turn"] = 2
    system.message["content"] = text("An earlier prompt.")
    return log, CLEAN


@harness.needs_harness
@pytest.mark.parametrize("make", [needing_many_repairs, continued_without_a_head])
@pytest.mark.slow
def test_the_harness_goes_on_with_a_repaired_session(folder, tmp_path, make):
    log, history = make(os.fspath(tmp_path))
    put(folder, log)
    assert folder.repair("s", apply=True).status == "repaired"

    request = harness.resume(tmp_path / "sessions", "s")

    blocks = [block for message in request["messages"] for block in message["content"]]
    sent = [each.get("text") for block in blocks for each in block.get("content", [block])]
    assert [each for each in sent if each in history] == history
    assert "regret" not in sent
    assert all(message["content"] for message in request["messages"])
    assert "Continue." in " ".join(said(folder))
