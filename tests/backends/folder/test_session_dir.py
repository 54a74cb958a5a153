"""Moving and deleting touch only the session's own files, and deleting works on a full disk."""

import errno
import os

import pytest

import turnlog
from tests.support.folders import plant, raising, tree
from tests.support.logs import plant_old
from turnlog.backends import osfiles
from turnlog.backends.records import ForkPoint
from turnlog.backends.testing.logs import body, commit, create, delete, header_line, ids, replace, rows
from turnlog.format.errors import BackendError, ConfigError

LOG = header_line("s", 0, cwd="/w") + rows(0, 1)
MOVED = header_line("s", cwd="/new")


class TestOtherPeoplesFiles:
    @pytest.mark.parametrize(
        ("folder", "others"),
        [("ann/Downloads", ["receipt.txt"]), ("ann/Downloads", []), ("ann/s", ["a/b"]), ("--w--/stuff", ["a.txt"])],
    )
    def test_a_folder_that_is_not_the_sessions_is_neither_moved_nor_removed(self, backend, root, folder, others):
        plant(root, f"{folder}/session.jsonl", LOG)
        for name in others:
            plant(root, f"{folder}/{name}", b"mine")
        before = tree(root)
        (entry,) = backend.list()
        assert not entry.is_movable and "Move the log yourself" in entry.obstacle
        with pytest.raises(BackendError, match="Move the log yourself"):
            replace(backend, entry.id, header=header_line("s", cwd="/w"))
        assert tree(root) == before
        delete(backend, entry.id)
        assert sorted(os.listdir(root / folder)) == [name.split("/")[0] for name in others]

    @pytest.mark.parametrize("name", ["meta.json", "session (1).jsonl", "session-notes.jsonl", "session.jsonl.bak"])
    def test_a_name_like_ours_does_not_make_a_file_ours(self, backend, root, name):
        plant(root, "ann/Downloads/session.jsonl", LOG)
        plant(root, f"ann/Downloads/{name}", header_line("another"))
        commit(backend, "Downloads")
        delete(backend, "Downloads")
        assert tree(root) == [f"ann/Downloads/{name}"]

    def test_deleting_takes_all_of_the_sessions_files_and_no_other(self, backend, root):
        create(backend, "s", header=header_line("s", 0))
        replace(backend, "s")
        replace(backend, "s", fork=ForkPoint("p", 1), notes=b"n", tails=(b"t",))
        of_the_harness = ["session.v4.jsonl.0123456789ab.tmp", "session.migration.0123456789abcdef.jsonl.tmp"]
        for name in [*of_the_harness, "session.v4 2.jsonl", "notes.txt", "work/plan.md"]:
            plant(root, f"_no-cwd/s/{name}", header_line("s"))
        with backend.claim("s") as claim:
            assert "not the session's" in claim.delete()
        assert (ids(backend), tree(root)) == ([], ["_no-cwd/s/notes.txt", "_no-cwd/s/work/plan.md"])
        create(backend, "s", rows(0, 1))
        assert (backend.stat("s").backups, body(backend, "s")) == ((), rows(0, 1))

    def test_a_file_managers_litter_keeps_no_folder(self, backend, root):
        create(backend, "s")
        plant(root, "_no-cwd/s/.DS_Store", b"")
        delete(backend, "s")
        assert os.listdir(root / "_no-cwd") == []

    def test_a_folder_with_the_name_of_a_log_is_not_emptied(self, backend, root):
        plant(root, "_no-cwd/s/session.jsonl/mine", b"")
        with pytest.raises(BackendError, match="other files"):
            delete(backend, "s")
        assert tree(root) == ["_no-cwd/s/session.jsonl/mine"]

    @pytest.mark.parametrize("given", ["ann/Downloads", "ann"])
    def test_no_hint_names_a_folder_that_is_no_sessions_folder(self, tmp_path, given):
        plant(tmp_path, "ann/Downloads/session.jsonl", LOG)
        plant(tmp_path, "ann/Downloads/taxes.pdf", b"")
        with pytest.raises(ConfigError, match="not a sessions folder") as refusal:
            turnlog.open(tmp_path / given).list()
        assert str(tmp_path) not in refusal.value.reason

    def test_no_hint_names_any_folder_that_happens_to_be_called_sessions(self, tmp_path):
        plant(tmp_path, "sessions/monday.mp3", b"")
        with pytest.raises(ConfigError) as refusal:
            turnlog.open(tmp_path).list()
        assert str(tmp_path) not in refusal.value.reason

    def test_a_lone_log_that_is_put_into_a_new_folder_becomes_a_session(self, tmp_path):
        with turnlog.open(f"jsonl://{tmp_path}/new") as store:
            plant_old(store)
            folder = os.path.dirname(store.stat("s").location)
        (tmp_path / "new/_no-cwd").mkdir(exist_ok=True)
        os.rename(folder, tmp_path / "new/_no-cwd/x")
        with turnlog.open(tmp_path / "new") as store:
            assert turnlog.repair(store, apply=True).ok
            assert store.read("s").events


class TestLinks:
    @pytest.mark.parametrize("target", ["../../../disk/s", "absolute"])
    def test_a_linked_folder_is_moved_if_the_link_still_leads_there(self, backend, root, tmp_path, target):
        plant(tmp_path, "disk/s/session.jsonl", LOG)
        (root / "--w--").mkdir(parents=True)
        (root / "--w--/s").symlink_to(tmp_path / "disk/s" if target == "absolute" else target)
        replace(backend, "s", rows(0, 2), header=MOVED)
        assert (root / "--new--/s").is_symlink()
        assert (backend.stat("s").obstacle, body(backend, "s")) == (None, rows(0, 2))

    @pytest.mark.parametrize(("link", "target"), [("s", ".real/s"), ("s/session.jsonl", "../.real/s/session.jsonl")])
    def test_a_move_that_would_break_a_relative_link_is_refused(self, backend, root, link, target):
        plant(root, "--w--/.real/s/session.jsonl", LOG)
        (root / "--w--" / link).parent.mkdir(exist_ok=True)
        (root / "--w--" / link).symlink_to(target)
        before = backend.list()
        with pytest.raises(BackendError, match="relative link"):
            replace(backend, "s", header=MOVED)
        assert (backend.list(), body(backend, "s")) == (before, rows(0, 1))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
class TestFullDisk:
    @pytest.fixture
    def store(self, root, monkeypatch, code):
        with turnlog.open(f"jsonl://{root}") as store:
            plant_old(store)
            store.upgrade("s")
            store.move("s", "/new")
            monkeypatch.setattr(osfiles, "write_all", raising(code))
            yield store

    def test_a_session_can_be_deleted(self, store, root):
        assert turnlog.delete(store, ["s"]).totals == {"deleted": 1}
        assert tree(root) == []

    def test_backups_can_be_freed(self, store, root):
        events = store.read("s").events
        assert turnlog.free_backups(store).totals == {"freed": 1}
        assert tree(root) == ["--new--/s/session.v4.jsonl", "--new--/s/turnlog.backups", "--new--/s/turnlog.json"]
        assert store.read("s").events == events
        assert [(verdict.status, verdict.notes) for verdict in turnlog.verify(store)] == [("ok", ())]

    def test_any_other_change_fails_and_leaves_the_session(self, store, root, code):
        before = tree(root)
        with pytest.raises(BackendError, match=os.strerror(code)):
            store.rollback("s")
        assert tree(root) == before
