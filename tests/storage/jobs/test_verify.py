"""`ok` means that the session goes on, and what `repair` calls repaired, the harness continues."""

import errno
import itertools
import os

import pytest

import turnlog
from tests.format.repairs import stuck
from tests.format.repairs.logs import Log, lines, put, snapshot, words
from tests.support import harness
from tests.support.logs import (
    grow_old,
    plant_old,
    plant_subagent,
)
from tests.support.meanwhile import just_before
from turnlog.backends import osfiles
from turnlog.backends.zstd import frames
from turnlog.jobs import verify as verifying

VERSIONS = (0, 3, 4)


def sound(version=4, id="s", **header):
    return Log(version, id, **header).exchange("q", "a")


def write(root, log, *, compressed):
    """Put a log into a sessions folder behind turnlog's back."""
    name = f"session{f'.v{log.version}' if log.version else ''}.jsonl{'.zstd' if compressed else ''}"
    path = root / "--work--" / log.id / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(frames.compress if compressed else bytes, lines(log.rows()))))
    return path


def put_stuck(store, **header):
    """Every kind in three versions. Returns the texts that each session must come to have."""
    expected = {}
    for name, (make, _, versions) in stuck.KINDS.items():
        for version in [each for each in VERSIONS if each in versions]:
            log = Log(version, f"{name}-v{version}", **header)
            expected[log.id] = make(log)
            put(store, log)
    return expected


@pytest.mark.slow
def test_no_stuck_session_is_ok_until_it_is_repaired(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        expected = put_stuck(store)
        passed = {verdict.id: verdict.unknown_types for verdict in turnlog.verify(store) if verdict.ok}
        assert passed == {"a_private_block-v3": ("plugin:acme-picture",), "a_private_block-v4": ("acme-picture",)}

        assert turnlog.repair(store, apply=True, ignore_types=["acme-*"]).totals == {"repaired": len(expected)}

        assert [verdict for verdict in turnlog.verify(store) if not verdict.ok or verdict.notes] == []
        assert {id: words(store.read(id).messages()) for id in expected} == expected


@pytest.mark.slow
@harness.needs_harness
def test_the_harness_continues_every_stuck_session_after_repair(tmp_path):
    with turnlog.open(f"zstd://{tmp_path}/sessions") as store:
        ids = list(put_stuck(store, cwd=os.fspath(tmp_path)))
        assert turnlog.repair(store, apply=True, ignore_types=["acme-*"]).ok
    # This model is sent system updates where they lie, and so is the stricter one.
    with harness.sdk(tmp_path / "sessions", model="deepseek-flash") as (client, _):
        endings = {id: client.resume_session(id).run("Continue.").finish_reason for id in ids}
    assert endings == dict.fromkeys(ids, "completed")


@pytest.mark.parametrize("make", [stuck.a_summary_that_hides_a_call, stuck.strings_for_blocks])
def test_a_conversation_that_cannot_be_sent_needs_repair_in_any_store(store, make):
    make(log := Log(4))
    put(store, log)
    report = turnlog.verify(store)
    assert (report.totals, report.ok, report["s"].repairable) == ({"needs-repair": 1}, False, True)


def test_what_a_later_summary_hides_or_a_crash_left_open_is_no_fault(store):
    stuck.strings_for_blocks(log := Log(4))
    log.compact(log.surface[:], "summary")
    log.start_turn(), log.start_step(), log.call(log.answer("a", "running").calls[0])
    put(store, log)
    assert (turnlog.verify(store).totals, store.repair("s").status) == ({"ok": 1}, "sound")


def with_a_departure():
    log = sound(0)
    log.add("subagent/descriptor", {"version": 2, "mode": "one-shot", "provider": "spawn"})
    return log


def with_a_wrong_inbox():
    log = sound()
    log.claim()
    return log


def without_a_system_message():
    log = sound()
    log.events.remove(*log.of_type("system/message"))
    return log


@pytest.mark.parametrize("make", [with_a_departure, with_a_wrong_inbox, without_a_system_message])
def test_what_only_the_harness_minds_is_a_fault_only_in_a_sessions_folder(store, make):
    put(store, make())
    verdict = turnlog.verify(store)["s"]
    assert (verdict.status, verdict.repairable) == ("needs-repair" if store.is_sessions_folder else "ok", True)
    assert store.repair("s", apply=True).status == "repaired"
    assert turnlog.verify(store)["s"] == turnlog.Verdict("s", "ok")


def test_a_foreign_cwd_and_the_callers_own_types_are_no_faults(tmp_path):
    with turnlog.open(tmp_path, event_types=["acme/own"]) as store:
        log = sound(cwd="C:\\work")
        log.add("acme/own", {})
        put(store, log)
        assert turnlog.verify(store).totals == {"ok": 1}


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("has_a_copy", [False, True])
def test_a_log_in_the_other_encoding_blocks_the_folder_until_it_is_repaired(tmp_path, compressed, version, has_a_copy):
    for id in ("one", "two"):
        write(tmp_path, sound(id=id), compressed=compressed)
    write(tmp_path, sound(version), compressed=not compressed)
    if has_a_copy:
        write(tmp_path, sound(version), compressed=compressed)
    before = set(snapshot(tmp_path).values())
    with turnlog.open(tmp_path) as store:
        verdicts = turnlog.verify(store)
        assert [(each.ok, each.repairable, each.blocked_by_folder) for each in verdicts] == [
            (False, True, True),
            (False, True, False),
            (False, True, True),
        ]

        assert turnlog.repair(store, apply=True).totals == {"sound": 2, "repaired": 1}

        assert [(each.status, each.notes) for each in turnlog.verify(store)] == [("ok", ())] * 3
        assert (words(store.read("s").messages()), len(store.backups("s"))) == (["q", "a"], 1 + has_a_copy)
        store.create("new").close()
    assert not list(tmp_path.rglob("*.jsonl" if compressed else "*.jsonl.zstd"))
    assert before <= set(snapshot(tmp_path).values())


def test_two_different_logs_of_one_session_are_not_chosen_between(tmp_path):
    write(tmp_path, sound(), compressed=True), write(tmp_path, sound().exchange("more", "here"), compressed=False)
    before = snapshot(tmp_path)
    with turnlog.open(tmp_path) as store:
        outcome = turnlog.repair(store, apply=True)["s"]
    assert (outcome.status, outcome.faults[0].kind, snapshot(tmp_path)) == ("declined", "wrong-encoding", before)


def test_naming_the_wrong_encoding_does_not_convert_a_folder(tmp_path):
    write(tmp_path, sound(), compressed=False)
    before = snapshot(tmp_path)
    with turnlog.open(f"zstd://{tmp_path}") as store:
        assert turnlog.repair(store, apply=True).totals == {"declined": 1}
    assert snapshot(tmp_path) == before


def test_a_log_outside_any_sessions_folder_blocks_the_folder(tmp_path):
    write(tmp_path, sound(), compressed=False)
    (tmp_path / "--work--/export.jsonl").write_text("{}\n")
    with turnlog.open(tmp_path) as store:
        verdict = turnlog.verify(store)["s"]
    assert (verdict.status, verdict.repairable, "export.jsonl" in verdict.reason) == ("needs-repair", False, True)


def test_a_misplaced_session_blocks_the_old_ones(tmp_path):
    for log in (sound(0, "old"), sound(4, "new"), sound(4, "stray", cwd="/elsewhere")):
        write(tmp_path, log, compressed=False)
    with turnlog.open(tmp_path) as store:
        assert [each.status for each in turnlog.verify(store)] == ["ok", "needs-repair", "refused"]


@pytest.mark.parametrize("change", ["refreshed", "freed"])
def test_verify_finds_no_fault_in_backups_that_change_places_under_it(folder, store, change):
    plant_old(folder)
    turnlog.copy(folder, store, upgrade=True)
    grow_old(folder, "s", 2)
    changes = {
        "refreshed": lambda: turnlog.copy(folder, store, upgrade=True),
        "freed": lambda: turnlog.free_backups(store),
    }
    with just_before(verifying, "Backups", changes[change]):
        assert turnlog.verify(store)["s"] == verifying.Verdict("s", "ok")


@pytest.mark.slow
def test_running_out_of_descriptors_at_any_point_gives_no_verdict_on_a_log(folder):
    plant_old(folder)
    plant_subagent(folder, "kid", "s")
    folder.upgrade("kid")

    def look():
        with turnlog.open(folder.location) as store:  # An open store remembers headers, and would open fewer files.
            return store.list(), store.read("s"), store.backups("kid")

    expected, real, opened = look(), osfiles.open_file, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(osfiles, "open_file", lambda *arguments: opened.append(arguments) or real(*arguments))
        assert look() == expected
    for failing in range(len(opened)):
        is_due = map(failing.__eq__, itertools.count())
        shortage = OSError(errno.EMFILE, "Too many open files")
        with (
            just_before(osfiles, "open_file", shortage, lambda *_, is_due=is_due: next(is_due)),
            pytest.raises(turnlog.BackendError, match="Too many"),
        ):
            look()
