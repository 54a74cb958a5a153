"""`copy` into a zip in the harness's export layout."""

import errno
import hashlib
import os
import threading
import zipfile

import pytest

import turnlog
from tests.support.attachments import add_turn, has, image_block, png, put_unheld, turn_with
from tests.support.logs import grow, plant, plant_old, plant_subagent, statuses, stored, turns
from turnlog.backends import osfiles
from turnlog.backends.sources.export import archive, layout

PICTURE, TABLE = png(1), b"a, b\n"


def sha(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def source(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}/source") as store:
        yield store


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out" / "x.zip"


def export(source, path, ids="s", **options):
    with turnlog.open(path) as target:
        return turnlog.copy(source, target, ids, **options)


def names(path):
    with zipfile.ZipFile(path) as file:
        assert file.testzip() is None
        return file.namelist()


def test_a_session_goes_into_a_zip_and_out_again_with_its_subagents_and_attachments(store, path, tmp_path):
    add_turn(store, "s", 1, PICTURE)
    add_turn(store, "s", 2, PICTURE, TABLE)
    plant_subagent(store, "kid/1", "s")
    plant_subagent(store, "kid.1", "kid/1")
    turnlog.upgrade(store, ["kid.1"])  # It now has a backup, and the other subagent is still v0.
    plant_old(store, "unrelated")
    assert statuses(export(store, path)) == {"s": "copied", "kid/1": "copied", "kid.1": "copied"}
    assert names(path) == [
        "session.v4.jsonl",
        "subagents/kid_1/session.v4.jsonl",
        "subagents/kid_1-1/session.v4.jsonl",
        f"media/sha256:{sha(PICTURE)}.png",
        f"files/{sha(TABLE)[:2]}/{sha(TABLE)}/file",
    ]
    assert os.listdir(path.parent) == ["x.zip"]
    with turnlog.open(path) as zipped, turnlog.open(tmp_path / "back.db") as back:
        assert turnlog.verify(zipped).ok and turnlog.copy(zipped, back).totals == {"copied": 3}
        assert all(back.read(each).events == store.read(each).events for each in ("s", "kid/1", "kid.1"))
        assert stored(back, "s") == stored(store, "s") and has(back, PICTURE) == [True]


def test_a_zip_holds_one_session_and_the_forks_that_are_named(source, path):
    plant(source, "s", 4, turns(1))
    plant(source, "t", 4, turns(1))
    source.fork("s", child_id="fork")
    for ids in (None, ["s", "t"], []):
        with pytest.raises(turnlog.ConfigError, match="one session with its subagents"):
            export(source, path, ids)
    assert statuses(export(source, path, ["s", "typo"])) == {"s": "failed", "typo": "failed"}
    assert statuses(export(source, path, dry_run=True)) == {"s": "copied"}
    assert not path.parent.exists()
    assert export(source, path, ["fork", "s"]).ok
    assert names(path) == ["session.v4.jsonl", "subagents/fork/session.v4.jsonl"]


def test_a_zip_is_replaced_only_by_one_that_has_all_of_it(source, path):
    add_turn(source, "s", 1, PICTURE)
    plant(source, "t", 4, turns(1))
    export(source, path)
    first = path.stat().st_ino
    assert statuses(export(source, path)) == {"s": "unchanged"}
    assert statuses(export(source, path, "t")) == {"t": "diverged"}
    assert path.stat().st_ino == first
    add_turn(source, "s", 2)
    with turnlog.open(path) as target:
        assert len(target.read("s").events) < len(source.read("s").events)
        assert statuses(turnlog.copy(source, target, "s")) == {"s": "updated"}
        assert target.read("s").events == source.read("s").events
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("notes.txt", "mine")
    add_turn(source, "s", 3)
    assert "notes.txt" in export(source, path)["s"].reason and "notes.txt" in names(path)


def test_following_keeps_a_zip_current(source, path):
    add_turn(source, "s", 1)
    with turnlog.open(path) as target:
        rounds = turnlog.follow(source, target, "s", interval=0, stop=threading.Event())
        assert next(rounds).totals == {"copied": 1}
        add_turn(source, "s", 2)
        assert [next(rounds).totals, next(rounds).totals] == [{"updated": 1}, {"unchanged": 1}]


def test_a_refused_subagent_leaves_no_zip(source, path):
    plant(source, "s", 4, turns(1))
    plant_subagent(source, "kid", "s")
    grow(source, "kid", b'not json\n{"type":"turn/end","seq":99,"time":1,"data":{}}\n')
    assert statuses(export(source, path)) == {"s": "failed", "kid": "refused"}
    assert os.listdir(path.parent) == []


def test_a_damaged_attachment_leaves_no_zip_and_a_missing_one_is_reported(source, path):
    plant(source, "s", 4, turn_with(1, image_block(PICTURE)))
    outcome = export(source, path, dry_run=True)["s"]
    assert outcome.status == "incomplete" and sha(PICTURE) in outcome.reason
    put_unheld(source, PICTURE, stored_as=png(2))
    assert "does not match its hash" in export(source, path)["s"].reason
    assert os.listdir(path.parent) == []


def test_a_zip_whose_image_does_not_match_its_hash_gives_nothing_of_that_session(source, path, store):
    plant(source, "s", 4, turn_with(1, image_block(PICTURE)))
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("session.v4.jsonl", stored(source, "s"))
        file.writestr(f"media/sha256:{sha(PICTURE)}.png", png(2))
    with turnlog.open(path) as zipped:
        outcome = turnlog.copy(zipped, store)["s"]
    assert outcome.status == "refused" and "does not match its hash" in outcome.reason
    assert store.list() == [] and has(store, PICTURE) == [False]


def test_a_failed_write_leaves_the_old_zip(source, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    add_turn(source, "s", 1)
    export(source, path)
    before = path.read_bytes()
    add_turn(source, "s", 2)
    monkeypatch.setattr(osfiles, "sync", full)
    with pytest.raises(turnlog.BackendError, match="No space"):
        export(source, path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, ["x.zip"])


def test_no_zip_is_written_that_could_not_be_read(source, path, monkeypatch):
    add_turn(source, "s", 1)
    monkeypatch.setattr(archive, "MAX_ZIP_ENTRY_BYTES", 100)
    assert "larger than the limit" in export(source, path)["s"].reason
    assert not path.exists()


def test_what_is_left_out_is_mentioned(source, path):
    add_turn(source, "s", 1)
    source.label("s", {"user": "7"})
    grow(source, "s", b'{"type":')
    outcome = export(source, path)["s"]
    assert outcome.ok and ["torn tail" in outcome.notes[0], "labels" in outcome.notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("name", "harmless"), [("../../a.txt", "a.txt"), ("..", "file"), ("C:\\x\\a:b", "a_b"), ("é" * 200, "é" * 127)]
)
def test_a_files_name_from_a_log_cannot_leave_its_folder(name, harmless):
    assert layout.file_path("ab" * 32, name) == f"files/ab/{'ab' * 32}/{harmless}"
