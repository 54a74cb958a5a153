"""What a listing says of folders that cannot be seen, of missing logs, and of a sync tool's copies."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import turnlog
from tests.support.folders import plant, raising, tree
from tests.support.logs import grow_old, plant_old
from tests.support.meanwhile import just_before
from turnlog.backends.folder.backend import FolderBackend
from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import body, commit, create, delete, header_line, ids, replace, rows
from turnlog.format.errors import BackendError, CorruptLogError, SessionExistsError


class TestUnreachable:
    @pytest.mark.parametrize(("linked", "listed_as"), [("--w--", "--w--"), ("--w--/s", "s")])
    def test_a_link_to_a_disk_that_is_away(self, backend, root, tmp_path, linked, listed_as):
        create(backend, "here")
        create(backend, "s", header=header_line("s", cwd="/w"))
        (root / linked).rename(tmp_path / "unplugged")
        (root / linked).symlink_to(tmp_path / "disk")
        assert ids(backend) == sorted(["here", listed_as])
        assert backend.stat(listed_as) in backend.list()
        assert "is a link to" in backend.stat(listed_as).inspection.reason
        for use in (lambda: backend.read("s"), lambda: delete(backend, "s"), lambda: create(backend, "s")):
            with pytest.raises(BackendError, match="is a link to"):
                use()
        with turnlog.open(root) as store, turnlog.open(tmp_path / "copy") as target:
            for report in (turnlog.verify(store), turnlog.copy(store, target), turnlog.upgrade(store)):
                assert (report["here"].ok, report[listed_as].ok) == (True, False)
        (tmp_path / "unplugged").rename(tmp_path / "disk")
        assert ids(backend) == ["here", "s"]

    def test_a_broken_link_that_cannot_be_a_project_or_session_is_ignored(self, backend, root):
        create(backend, "s")
        (root / "bin").mkdir()
        for link in (".#index", "bin/tool"):
            (root / link).symlink_to("nowhere")
        create(backend, "t")
        assert ids(backend) == ["s", "t"]

    @pytest.mark.parametrize("code", [errno.EACCES, errno.EIO])
    def test_a_project_that_cannot_be_searched_gives_the_systems_error(self, backend, monkeypatch, code):
        create(backend, "here", rows(0, 1))
        create(backend, "s", header=header_line("s", cwd="/closed"))
        real = os.lstat
        monkeypatch.setattr(
            os, "lstat", lambda path: (raising(code) if f"--closed--{os.sep}" in str(path) else real)(path)
        )
        for use in (backend.stat, backend.read, backend.claim, lambda id: create(backend, id)):
            with pytest.raises(BackendError, match=os.strerror(code)):
                use("s")
        assert body(backend, "here") == rows(0, 1)


class TestMissingLog:
    @pytest.mark.parametrize(
        "left",
        [
            "turnlog.json",
            "meta.json",
            "session.v4.jsonl.1.bak",
            "torn-0123456789abcdef.tail",
            "session.v4 2.jsonl",
            ".session.v4.jsonl.icloud",
        ],
    )
    def test_what_is_left_of_a_session_is_listed_and_keeps_its_id(self, backend, root, left):
        plant(root, f"--w--/s/{left}", header_line("s", cwd="/w"))
        (entry,) = backend.list()
        assert (entry.id, entry.inspection.status, "is missing" in entry.inspection.reason) == ("s", "malformed", True)
        with pytest.raises(SessionExistsError):
            create(backend, "s")
        assert not turnlog.verify(turnlog.open(root)).ok
        delete(backend, "s")
        assert os.listdir(root / "--w--") == []

    def test_a_backup_can_be_read_and_made_live(self, backend, root):
        create(backend, "s", rows(0, 1))
        replace(backend, "s", rows(0, 2))
        (root / "_no-cwd/s/session.v4.jsonl").unlink()
        (backup,) = backend.stat("s").backups
        assert body(backend, "s", backup=backup) == rows(0, 1)
        with pytest.raises(CorruptLogError, match="is missing"):
            backend.read("s")
        turnlog.open(root).rollback("s", force=True)
        assert body(backend, "s") == rows(0, 1)

    def test_an_older_log_is_not_served_for_one_that_icloud_has_taken(self, backend, root):
        create(backend, "s", header=header_line("s", 0))
        plant(root, "_no-cwd/s/.session.v4.jsonl.icloud", b"")
        with pytest.raises(CorruptLogError, match="iCloud"):
            turnlog.open(root).read("s")

    def test_remains_in_another_project_are_listed_and_do_not_hide_the_session(self, backend, root):
        create(backend, "s", rows(0, 1))
        plant(root, "--old--/s/turnlog.json", b"{}")
        assert ids(backend) == ["--old--/s", "s"]
        assert backend.stat("--old--/s") in backend.list()
        replace(backend, "s", rows(0, 2))
        assert (backend.stat("s").obstacle, body(backend, "s")) == (None, rows(0, 2))

    def test_another_programs_folder_is_no_session(self, backend, root):
        create(backend, "s")
        plant(root, "plugins/a/meta.json", b"{}")
        plant(root, "_no-cwd/new/session.v4.jsonl.0123456789ab.tmp", b"")
        assert ids(backend) == ["s"]


class TestConflictedCopies:
    @pytest.mark.parametrize(
        "name",
        [
            "session.v4 (conflicted copy 2026-12-31).jsonl",
            "session.v4 (Ann's MacBook (2)'s conflicted copy 2026-12-31).jsonl",
            "session.v4.jsonl (In Konflikt stehende Kopie von Jörg 2026-12-31).zstd",
            "session (conflicted copy 2026-12-31 101500).v4.jsonl",
            "session.v4.sync-conflict-20261231-101500-ABCDEFG.jsonl",
            "session.v4.jsonl.sync-conflict-20261231-101500-ABCDEFG.zstd",
            "session.v4_conflict-20261231-101500.jsonl",
            "session.v4 2.jsonl",
            "session.v4.jsonl 2.zstd",
            "session.v4-DESKTOP-4F2A1.jsonl",
            "session.v4 (1).jsonl",
        ],
    )
    def test_it_is_a_backup_that_survives_commits_until_it_is_dropped(self, root, name):
        backend = open_backend(f"{'zstd' if name.endswith('.zstd') else 'jsonl'}://{root}")
        create(backend, "s", rows(0, 1))
        plant(root, f"_no-cwd/s/{name}", header_line("s") + rows(0, 2))
        replace(backend, "s", rows(0, 1), header=header_line("s", cwd="/new"))
        copy, displaced = backend.stat("s").backups
        assert (copy.name, copy.version, body(backend, "s", backup=copy)) == (name, 4, rows(0, 2))
        assert (copy.is_conflicted_copy, displaced.is_conflicted_copy) == (True, False)
        commit(backend, "s", drop=(copy,))
        assert backend.stat("s").backups == (displaced,)
        assert not any(name in path for path in tree(root))

    def test_it_can_be_made_live(self, backend, root):
        create(backend, "s", rows(0, 1))
        plant(root, "_no-cwd/s/session.v4 2.jsonl", header_line("s") + rows(0, 2))
        commit(backend, "s", live=backend.stat("s").backups[0])
        (backup,) = backend.stat("s").backups
        assert (body(backend, "s"), body(backend, "s", backup=backup)) == (rows(0, 2), rows(0, 1))

    def test_its_events_are_reported_kept_and_made_a_session(self, root):
        with turnlog.open(f"jsonl://{root}") as store:
            plant_old(store)
            live = store.stat("s").location
            here = Path(live).read_bytes()
            grow_old(store, "s", 2)
            events = store.read("s").events
            copy = shutil.copy(live, live.replace("session.jsonl", "session (conflicted copy).jsonl"))
            os.utime(copy, (0, 0))
            Path(live).write_bytes(here)
            assert "conflicted copy" in " ".join(turnlog.verify(store)["s"].notes)
            turnlog.free_backups(store)
            assert os.path.exists(copy)
            (rescued,) = store.repair("s", apply=True).created
            assert len(store.read(rescued).events) == len(events)


def test_freeing_backups_beside_a_move_does_not_call_the_log_cut_short(root):
    with turnlog.open(f"jsonl://{root}") as store, turnlog.open(f"jsonl://{root}") as other:
        plant_old(store)
        store.upgrade("s")
        with just_before(FolderBackend, "read", lambda: other.move("s", "/new")):
            outcome = turnlog.free_backups(store)["s"]
        assert outcome.status == "failed" and "meanwhile" in outcome.reason, outcome
