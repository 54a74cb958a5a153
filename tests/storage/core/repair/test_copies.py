"""A session that a sync or move tool has left in several projects."""

import os

import pytest

import turnlog
from tests.format.repairs import stuck
from tests.format.repairs.logs import Log, lines, snapshot, words
from tests.support import harness
from turnlog.backends.folder import layout
from turnlog.backends.folder.session_dir import SessionDir
from turnlog.backends.zstd import frames
from turnlog.format.header import Header


def chat(turns, version=4):
    log = Log(version)
    for number in range(turns):
        log.exchange(f"q{number}", f"a{number}")
    return log


def said(turns):
    return [f"{who}{number}" for number in range(turns) for who in "qa"]


def write(root, cwd, log, *, compressed=False, project=None):
    log.header["cwd"] = os.fspath(cwd)
    project = project or layout.home_of(Header(id="s", created_at=1, cwd=os.fspath(cwd)))[0]
    path = root / project / "s" / layout.Generation(log.version, compressed).name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(frames.compress if compressed else bytes, lines(log.rows()))))
    return path


def merged(root):
    """Repair the folder, check that no log is lost and nothing is left to do, and give the session."""
    before = snapshot(root)
    with turnlog.open(root) as store:
        assert turnlog.verify(store)["s"].repairable
        assert (turnlog.repair(store)["s"].status, snapshot(root)) == ("repairable", before)
        outcome = turnlog.repair(store, apply=True)["s"]
        assert (outcome.status, outcome.faults[0].kind, outcome.created) == ("repaired", "stored-twice", ())
        assert {data for path, data in before.items() if ".jsonl" in path.name} <= set(snapshot(root).values())
        assert [(each.status, each.notes) for each in turnlog.verify(store)] == [("ok", ())]
        assert len(list(root.glob("*/s"))) == 1
        return store.read("s")


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("version", [0, 3, 4])
@pytest.mark.parametrize("longest", "abc")
def test_the_copy_with_all_the_events_is_kept(tmp_path, longest, version, compressed):
    for turns, name in enumerate("abc", 1):
        write(tmp_path, f"/{name}", chat(4 if name == longest else turns, version), compressed=compressed)
    session = merged(tmp_path)
    assert (session.header.cwd, words(session.messages())) == (f"/{longest}", said(4))


@pytest.mark.parametrize("latest", "ab")
def test_of_equal_copies_the_one_written_last_is_kept(tmp_path, latest):
    for name in "ab":
        os.utime(write(tmp_path, f"/{name}", chat(1)), (1, 2 + (name == latest)))
    assert merged(tmp_path).header.cwd == f"/{latest}"


def test_the_kept_copy_is_also_put_in_its_place_and_mended(tmp_path):
    stuck.a_result_twice(short := Log(4)), stuck.a_result_twice(long := Log(4))
    write(tmp_path, "/a", short), write(tmp_path, "/a", long.exchange("q2", "a2"), project="--b--")
    assert words(merged(tmp_path).messages()) == [*stuck.TURN, "q2", "a2"]
    assert (tmp_path / "--a--/s").is_dir()


def test_an_upgraded_copy_brings_its_backups_and_labels(tmp_path):
    write(tmp_path, "/a", chat(1, 3))
    with turnlog.open(tmp_path) as store:
        store.upgrade("s"), store.label("s", {"topic": "tea", "owner": "old"})
    write(tmp_path, "/b", chat(2, 3)).with_name(layout.LABELS_FILE).write_text('{"labels": {"owner": "new"}}')
    assert words(merged(tmp_path).messages()) == said(2)
    with turnlog.open(tmp_path) as store:
        assert (store.find()[0].labels, len(store.backups("s"))) == ({"topic": "tea", "owner": "new"}, 2)


def test_copies_that_went_different_ways_are_left_alone(tmp_path):
    write(tmp_path, "/a", chat(2)), write(tmp_path, "/b", chat(1).exchange("other", "way"))
    before = snapshot(tmp_path)
    with turnlog.open(tmp_path) as store:
        assert (store.repair("s", apply=True).status, snapshot(tmp_path)) == ("declined", before)


def test_a_copy_that_is_in_use_is_not_merged(tmp_path):
    write(tmp_path, "/a", chat(1))
    with turnlog.open(tmp_path) as store, store.resume("s"):
        write(tmp_path, "/b", chat(0))
        assert turnlog.repair(store, apply=True)["s"].status == "failed"
        assert len(list(tmp_path.glob("*/s/session*.jsonl*"))) == 2


def test_an_interrupted_merge_can_be_repeated(tmp_path, monkeypatch):
    write(tmp_path, "/a", chat(1)), write(tmp_path, "/b", chat(2))
    with turnlog.open(tmp_path) as store:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(SessionDir, "delete_session", lambda _: 1 / 0)
            store.repair("s", apply=True)
        assert words(merged(tmp_path).messages()) == said(2)
        assert len(store.backups("s")) == 1


@pytest.mark.slow
@harness.needs_harness
def test_the_harness_lists_and_continues_the_merged_session(tmp_path):
    root = tmp_path / "sessions"
    write(root, "/gone", chat(1, 3), compressed=True), write(root, tmp_path, chat(2, 3), compressed=True)
    with pytest.raises(harness.Refused):
        harness.listing(root)
    merged(root)
    assert list(harness.listing(root)) == ["s"]
    with turnlog.open(root) as store:
        store.upgrade("s")
    assert "a1" in str(harness.resume(root, "s")["messages"])
