"""Local files on every system. `.ci/windows` runs this file on Windows builds of Python too."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest

import turnlog
from turnlog.backends import osfiles

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "sessions"
OWNER = 65534

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
as_root = pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="needs root")


def test_a_lock_keeps_others_out_until_it_is_released(tmp_path):
    path = str(tmp_path / "session.lock")
    lock = osfiles.Lock(path)
    assert lock.is_held() and osfiles.is_locked(path)
    with pytest.raises(turnlog.SessionLockedError):
        osfiles.Lock(path)
    lock.release()
    assert not lock.is_held() and not osfiles.is_locked(path)


def test_a_lock_needs_its_folder(tmp_path):
    path = str(tmp_path / "missing" / "session.lock")
    with pytest.raises(FileNotFoundError):
        osfiles.Lock(path)
    assert not osfiles.is_locked(path)


def test_an_open_file_can_be_linked_renamed_and_removed(tmp_path):
    first, second, third = (str(tmp_path / name) for name in "abc")
    Path(first).write_bytes(b"one\r\n\x1atwo\n")
    with open(first, "rb", opener=osfiles.open_file) as file:
        assert osfiles.link(first, second)
        osfiles.rename(first, third)
        osfiles.remove(third)
        assert file.read() == b"one\r\n\x1atwo\n"
    assert os.listdir(tmp_path) == ["b"]


@windows_only
@pytest.mark.parametrize(
    ("usual", "unrestricted"), [(r"C:\a\b", r"\\?\C:\a\b"), (r"\\host\share\a", r"\\?\UNC\host\share\a")]
)
def test_the_two_forms_of_a_windows_path(usual, unrestricted):
    assert osfiles.unrestricted_path(usual) == osfiles.unrestricted_path(unrestricted) == unrestricted
    assert osfiles.usual_path(unrestricted) == usual


@windows_only
def test_a_writer_holds_the_semaphore_that_the_harness_looks_for(tmp_path):
    import ctypes

    name = "Local\\dsh-session-lock-" + osfiles.digest(f"{tmp_path}\\_no-cwd\\s\\session.lock".lower())
    with turnlog.open(tmp_path) as store, store.create("s"):
        handle = ctypes.windll.kernel32.OpenSemaphoreW(0x100000, False, name)
        assert handle and ctypes.windll.kernel32.CloseHandle(handle)


@pytest.fixture
def sync_on_a_mac(tmp_path, monkeypatch):
    """Sync a file on a volume that answers F_FULLFSYNC with this error. Returns how often `fsync` was called."""
    import fcntl

    def sync(number):
        def refuse(descriptor, command):
            raise OSError(number, os.strerror(number))

        calls = []
        with monkeypatch.context() as patch, open(tmp_path / "file", "wb") as file:
            patch.setattr(sys, "platform", "darwin")
            patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
            patch.setattr(fcntl, "fcntl", refuse)
            patch.setattr(os, "fsync", calls.append)
            osfiles.sync(file.fileno())
        return len(calls)

    return sync


@posix_only
@pytest.mark.parametrize("number", [errno.ENOTSUP, errno.ENOTTY, errno.EINVAL])
def test_a_volume_without_full_sync_gets_a_plain_one(sync_on_a_mac, number):
    assert sync_on_a_mac(number) == 1


@posix_only
def test_a_full_sync_that_fails_is_not_tried_again(sync_on_a_mac):
    with pytest.raises(osfiles.SyncError):
        sync_on_a_mac(errno.EIO)


def owners(folder):
    return {(path.lstat().st_uid, path.lstat().st_gid) for path in folder.rglob("*")}


@as_root
@pytest.mark.parametrize("name", ["sessions", "new/sessions", "new/sessions.db"])
def test_all_that_root_writes_belongs_to_the_stores_owner(tmp_path, name):
    shutil.copytree(EXAMPLES, tmp_path / "sessions")
    for path in (tmp_path, *tmp_path.rglob("*")):
        os.chown(path, OWNER, OWNER)
    with turnlog.open(EXAMPLES) as examples, turnlog.open(tmp_path / name) as store:
        assert turnlog.copy(examples, store).ok and turnlog.upgrade(store).ok
        store.move("dinner-v4", "/elsewhere")
        with store.create("new", cwd="/new"), store.resume("hello-v0"):
            assert owners(tmp_path) == {(OWNER, OWNER)}  # The locks and SQLite's -wal and -shm files are there now.


@as_root
def test_the_locks_of_a_database_belong_to_its_owner_not_its_folders(tmp_path):
    with turnlog.open(tmp_path / "s.db") as store:
        store.create("s").close()
    shutil.rmtree(tmp_path / "s.db-locks")
    os.chown(tmp_path / "s.db", OWNER, OWNER)
    with turnlog.open(tmp_path / "s.db") as store, store.resume("s"):
        assert owners(tmp_path) == {(OWNER, OWNER)}


@as_root
def test_root_gives_away_no_file_that_it_did_not_make(tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    os.chown(theirs, OWNER, OWNER)
    (roots := tmp_path / "roots").touch()
    (theirs / "session.lock").symlink_to(roots)
    osfiles.Lock(str(theirs / "session.lock")).release()
    assert roots.stat().st_uid == 0
    roots.unlink()
    with pytest.raises(FileNotFoundError):
        osfiles.Lock(str(theirs / "session.lock"))
    assert not roots.exists()
