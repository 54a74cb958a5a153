"""A checkpoint is served only for the log that it was saved for."""

import errno
import os
import shutil

import pytest

from tests.support.folders import raising, tree
from turnlog.backends import osfiles
from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import append, claimed, commit, create, delete, replace, revision, rows
from turnlog.format.errors import BackendError


@pytest.fixture
def log(backend, root):
    at = create(backend, "s", rows(0, 100, "abc"))
    with claimed(backend, "s") as claim:
        claim.save_checkpoint(at, 1, b"a longer first state")
        claim.save_checkpoint(at, 1, b"state")
    return root / "_no-cwd/s/session.v4.jsonl"


def append_and_close(backend, seq):
    with claimed(backend, "s") as claim:
        claim.save_checkpoint(claim.append(rows(seq, seq + 1), revision(backend, "s")), 2, None)


def edit_in_place(log):
    status = log.stat()
    log.write_bytes(log.read_bytes().replace(rows(50, 51, "abc"), rows(50, 51, "xyz")))
    os.utime(log, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))


def test_it_holds_while_the_log_only_grows(backend, log):
    append(backend, "s", rows(100, 101))
    assert backend.checkpoints.load("s") == b"state"
    append_and_close(backend, 101)
    commit(backend, "s", notes=b"n")
    assert backend.checkpoints.load("s") == b"state"


@pytest.mark.parametrize("restamped", [False, True])
def test_an_edit_in_place_ends_it_for_good(backend, log, restamped):
    if restamped:
        append_and_close(backend, 100)
    edit_in_place(log)
    assert backend.checkpoints.load("s") is None
    append_and_close(backend, 101)
    assert backend.checkpoints.load("s") is None


def test_it_is_not_served_for_a_shorter_log_or_a_copy(backend, root, tmp_path, log):
    shutil.copytree(root, tmp_path / "copy")
    assert open_backend(str(tmp_path / "copy")).checkpoints.load("s") is None
    os.truncate(log, log.stat().st_size - len(rows(99, 100, "abc")))
    assert backend.checkpoints.load("s") is None


def test_any_damage_is_noticed(backend, log):
    path = log.with_name("turnlog.checkpoint")
    stored = path.read_bytes()[:133]
    for offset in range(len(stored)):
        for damaged in (stored[:offset], stored[:offset] + b"?" + stored[offset + 1 :]):
            path.write_bytes(damaged)
            assert backend.checkpoints.load("s") is None


def test_it_goes_with_its_log_and_with_its_session(backend, root, log):
    replace(backend, "s")
    assert "_no-cwd/s/turnlog.checkpoint" not in tree(root)
    with claimed(backend, "s") as claim:
        claim.save_checkpoint(revision(backend, "s"), 1, b"next")
    delete(backend, "s")
    assert os.listdir(root / "_no-cwd") == []


def test_saving_makes_no_sync_and_a_failure_spoils_nothing(backend, log, monkeypatch):
    with claimed(backend, "s") as claim:
        at = claim.append(rows(100, 101), revision(backend, "s"))
        with monkeypatch.context() as patch:
            patch.setattr(osfiles, "sync", raising(errno.EIO))
            claim.save_checkpoint(at, 2, None)
            claim.save_checkpoint(at, 2, b"second")
            patch.setattr(osfiles, "write_all", raising(errno.ENOSPC))
            with pytest.raises(BackendError, match="No space"):
                claim.save_checkpoint(at, 2, b"third")
        claim.append(rows(101, 102), at)
    assert backend.checkpoints.load("s") == b"second"


def test_it_is_never_written_through_a_link(backend, log, tmp_path):
    (tmp_path / "precious").write_bytes(b"mine")
    log.with_name("turnlog.checkpoint").unlink()
    log.with_name("turnlog.checkpoint").symlink_to(tmp_path / "precious")
    with claimed(backend, "s") as claim:
        claim.save_checkpoint(revision(backend, "s"), 1, b"next")
    assert ((tmp_path / "precious").read_bytes(), backend.checkpoints.load("s")) == (b"mine", b"next")
