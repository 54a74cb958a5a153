"""What is particular to folders: the files that are left, the oddities that are found, and the operating system."""

import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import harness
from tests.support.folders import plant, raising, tree
from turnlog.backends import osfiles
from turnlog.backends.contract import create_store
from turnlog.backends.records import ForkPoint, tail_name
from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import (
    append,
    backup_bodies,
    body,
    change,
    claimed,
    commit,
    create,
    delete,
    header_line,
    ids,
    replace,
    revision,
    rows,
)
from turnlog.format.errors import (
    BackendError,
    ConfigError,
    InvalidEventError,
    SessionExistsError,
    SessionLockedError,
    SessionNotFoundError,
    WriteConflictError,
)


class TestWhatIsStored:
    def test_names_contents_and_modes(self, backend, root):
        original = header_line("a b", 0, cwd="/w") + rows(0, 1)
        create(backend, "a b", rows(0, 1), header=header_line("a b", 0, cwd="/w"))
        replace(backend, "a b", header=header_line("a b", cwd="/w"))
        replace(backend, "a b", header=header_line("a b", cwd="/w"), fork=ForkPoint("p", 3), notes=b"n", tails=(b"t",))
        folder = root / "--w--" / "a~0020b"
        assert tree(folder) == [
            "meta.json",
            "session.jsonl",
            "session.v4.jsonl",
            "session.v4.jsonl.1.bak",
            f"torn-{tail_name(b't')}.tail",
            "turnlog.backups",
            "turnlog.json",
        ]
        assert os.listdir(root) == ["--w--"]
        assert (folder / "session.jsonl").read_bytes() == original
        assert json.loads((folder / "meta.json").read_bytes()) == {"parentSession": "p", "seedLength": 3}
        for path in (root.parent, root, *root.rglob("*")):
            assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
        commit(backend, "a b", drop=backend.stat("a b").backups[1:])
        assert tree(folder) == ["session.jsonl", "session.v4.jsonl", f"torn-{tail_name(b't')}.tail"]

    def test_a_new_store_is_an_empty_folder(self, backend, root):
        create_store(backend)
        assert (os.listdir(root), backend.list()) == ([], [])

    def test_added_backups_get_their_generation_name_where_they_can(self, backend):
        headers = [header_line("s", 0), header_line("s", 0), header_line("s", 2, cwd="/other"), header_line("s", 3)]
        with claimed(backend, "s", header_line("s")) as claim:
            added = tuple(claim.stage(header, []) for header in headers)
            claim.commit(change(None, live=claim.stage(header_line("s"), []), add=added))
        names = [backup.name for backup in backend.stat("s").backups]
        assert names == ["session.jsonl.2.bak", "session.jsonl", "session.v2.jsonl.1.bak", "session.v3.jsonl"]

    def test_the_latest_backup_is_the_one_displaced_last_even_by_a_harness(self, backend, root):
        create(backend, "s", rows(0, 1), header=header_line("s", 0))
        replace(backend, "s", rows(0, 2))
        commit(backend, "s", live=backend.stat("s").backups[0])
        plant(root, "_no-cwd/s/session.v4.jsonl", header_line("s"))
        assert backup_bodies(backend, "s") == [rows(0, 2), rows(0, 1)]

    def test_a_move_takes_other_files_along_and_hides_old_generations(self, backend, root):
        for name, version in (("session.jsonl", 0), ("session.v3.jsonl", 3)):
            plant(root, f"--a--/s/{name}", header_line("s", version, cwd="/a"))
        plant(root, "--a--/s/plugin/data", b"")
        plant(root, "--b--/s/left-behind", b"")
        with claimed(backend, "s") as claim:
            claim.commit(change(revision(backend, "s"), live=claim.stage(header_line("s", cwd="/b"), [])))
            with pytest.raises(SessionLockedError):
                backend.claim("s")
        found, *others = tree(root / "--b--" / "s")
        assert found.endswith("/left-behind")
        assert others == [
            "plugin/data",
            "session.jsonl.1.bak",
            "session.v3.jsonl.2.bak",
            "session.v4.jsonl",
            "turnlog.backups",
        ]
        assert tree(root / "--a--") == []

    @pytest.mark.parametrize("garbled", [b"", b"{", b"[]", b'{"seedLength":true}', b"[" * 9999, b"\xff"], ids=range(6))
    def test_garbled_metadata_refuses_nothing(self, backend, root, garbled):
        create(backend, "s", rows(0, 1))
        for name in ("meta.json", "turnlog.backups", "turnlog.commit"):
            plant(root, f"_no-cwd/s/{name}", garbled)
        assert (backend.stat("s").fork, body(backend, "s")) == (None, rows(0, 1))
        commit(backend, "s")
        assert tree(root) == ["_no-cwd/s/session.v4.jsonl"]

    def test_a_journal_cannot_rename_anything_outside_its_folder(self, backend, root):
        create(backend, "s")
        create(backend, "t")
        journal = {"before": [], "switch": ["gone", "meta.json"], "after": [["session.v4.jsonl", "../t/taken"]]}
        plant(root, "_no-cwd/s/turnlog.commit", json.dumps(journal).encode())
        backend.claim("s").release()
        assert tree(root) == ["_no-cwd/s/session.v4.jsonl", "_no-cwd/t/session.v4.jsonl"]


class TestOddities:
    @pytest.mark.parametrize(
        ("path", "listed_as", "reason"),
        [
            ("--other--/s/session.jsonl", "s", "belongs in --w--/s"),
            ("--w--/s (copy)/session.jsonl", "s (copy)", "belongs in --w--/s"),
            ("--w--/s/session.v3.jsonl", "s", "says v0"),
            ("--w--/s/session.v4.jsonl", "s", "says v0"),
            ("--w--/s/session.v7.jsonl", "s", "says v0"),
        ],
    )
    def test_a_misplaced_log_is_flagged_read_and_put_right_by_a_replace(self, backend, root, path, listed_as, reason):
        original = header_line("s", 0, cwd="/w") + rows(0, 1)
        plant(root, path, original)
        (entry,) = backend.list()
        assert (entry.id, reason in entry.obstacle, body(backend, listed_as)) == (listed_as, True, rows(0, 1))
        replace(backend, listed_as, rows(0, 2), header=header_line("s", cwd="/w"))
        assert [(entry.id, entry.obstacle) for entry in backend.list()] == [("s", None)]
        (backup,) = backend.stat("s").backups
        assert Path(backup.location).read_bytes() == original
        assert backup.name == ("session.v7.jsonl.1.bak" if "v7" in path else "session.jsonl")

    def test_a_copied_folder_never_overwrites_the_session_it_came_from(self, backend, root):
        create(backend, "s", rows(0, 1))
        shutil.copytree(root / "_no-cwd/s", root / "_no-cwd/s.bak")
        before = tree(root)
        with pytest.raises(SessionExistsError, match="belongs under the id 's'"):
            replace(backend, "s.bak", header=header_line("s"))
        assert (tree(root), backend.stat("s").obstacle, body(backend, "s")) == (before, None, rows(0, 1))

    def test_a_doubled_id_is_listed_once_and_can_only_be_deleted(self, backend, root):
        create(backend, "s")
        shutil.copytree(root / "_no-cwd", root / "--copy--")
        assert backend.list() == [entry := backend.stat("s")]
        assert "--copy--" in entry.obstacle and "_no-cwd" in entry.obstacle
        for write in (replace, commit, lambda *session: append(*session, rows(0, 1))):
            with pytest.raises(ConfigError, match="more than once"):
                write(backend, "s")
        delete(backend, "s")
        assert tree(root) == []

    def test_nothing_in_the_tree_spoils_a_sound_session(self, backend, root):
        create(backend, "s", rows(0, 1))
        for path in ("index.jsonl", "_no-cwd/stray.jsonl", "_no-cwd/none/notes.jsonl", "_no-cwd/empty/session.jsonl"):
            plant(root, path, b"")
        for name in ("folder", "pipe", "dangling"):
            (root / "_no-cwd" / name).mkdir()
        (root / "_no-cwd/folder/session.jsonl").mkdir()
        os.mkfifo(root / "_no-cwd/pipe/session.jsonl")
        (root / "_no-cwd/dangling/session.jsonl").symlink_to("nowhere")
        (root / "_no-cwd/loop").symlink_to("loop")
        (root / "alias").symlink_to("_no-cwd")
        unreadable = ["dangling", "empty", "folder", "pipe"]
        found = {entry.id: (entry.inspection.status, entry.obstacle) for entry in backend.list()}
        assert found == {"s": ("current", None)} | dict.fromkeys([*unreadable, "loop"], ("malformed", None))
        with pytest.raises(BackendError, match="regular file"):
            backend.read("pipe")
        with pytest.raises(SessionNotFoundError):
            backend.stat("stray.jsonl")
        for session_id in unreadable:
            delete(backend, session_id)
        assert (ids(backend), body(backend, "s")) == (["loop", "s"], rows(0, 1))

    def test_deleting_a_link_to_a_session_leaves_the_session(self, backend, root):
        create(backend, "s", rows(0, 1))
        (root / "_no-cwd/latest").symlink_to("s")
        delete(backend, "latest")
        assert (ids(backend), body(backend, "s")) == (["s"], rows(0, 1))

    def test_a_lookup_lists_no_other_session(self, backend, root, monkeypatch):
        create(backend, "s")
        create(backend, "t")
        listed, scandir = set(), os.scandir
        monkeypatch.setattr(os, "scandir", lambda path: (listed.add(Path(path)), scandir(path))[1])
        backend.stat("s")
        assert listed == {root, root / "_no-cwd/s"}

    @pytest.mark.parametrize("mistake", ["_no-cwd", "_no-cwd/s"])
    def test_a_folder_one_level_off_is_no_empty_store(self, backend, root, mistake):
        create(backend, "s")
        wrong = open_backend(str(root / mistake))
        for use in (wrong.list, lambda: wrong.stat("s"), lambda: create(wrong, "t")):
            with pytest.raises(ConfigError, match=f"Try {root}$"):
                use()

    def test_an_empty_folder_is_an_empty_store_and_a_file_is_none(self, tmp_path):
        assert open_backend(str(tmp_path)).list() == []
        wrong = open_backend(f"zstd://{plant(tmp_path, 'session.jsonl', b'')}")
        for use in (wrong.exists, wrong.list, lambda: wrong.read("s"), lambda: create(wrong, "s")):
            with pytest.raises(ConfigError, match="is a file"):
                use()

    def test_there_are_no_options(self, tmp_path):
        with pytest.raises(ConfigError, match="'level'"):
            open_backend(str(tmp_path), {"level": 3})


class TestEncodings:
    @pytest.mark.parametrize(("held", "suffix"), [(None, ".zstd"), ("zstd", ".zstd"), ("jsonl", ".jsonl")])
    def test_a_bare_path_keeps_to_what_the_folder_holds(self, root, held, suffix):
        if held:
            create(open_backend(f"{held}://{root}"), "first")
        create(open_backend(str(root)), "s")
        assert {Path(path).suffix for path in tree(root)} == {suffix}

    def test_the_other_encoding_is_flagged_and_not_written_to(self, backend, root):
        create(open_backend(f"zstd://{root}"), "s", rows(0, 1))
        assert "zstd://" in backend.list()[0].obstacle
        for write in (lambda: create(backend, "t"), lambda: replace(backend, "s"), lambda: append(backend, "s", b"\n")):
            with pytest.raises(ConfigError, match="zstd://"):
                write()
        assert (tree(root), body(backend, "s")) == (["_no-cwd/s/session.v4.jsonl.zstd"], rows(0, 1))

    def test_a_mixed_folder_is_written_to_again_once_the_odd_one_is_deleted(self, root):
        for session_id, suffix in (("a", ""), ("b", ""), ("odd", ".zstd")):
            plant(root, f"_no-cwd/{session_id}/session.v4.jsonl{suffix}", header_line(session_id))
        backend = open_backend(str(root))
        assert [entry.id for entry in backend.list() if entry.obstacle] == ["odd"]
        with pytest.raises(ConfigError, match="both"):
            create(backend, "c")
        delete(backend, "odd")
        create(backend, "c")
        assert backend.stat("c").live.name == "session.v4.jsonl"


class TestAppending:
    @pytest.mark.slow
    @pytest.mark.parametrize("scheme", ["jsonl", "zstd"])
    def test_a_log_cut_at_any_byte_after_its_header_reads_and_continues(self, root, scheme):
        backend = open_backend(f"{scheme}://{root}")
        create(backend, "s")
        header_size = backend.stat("s").live.size
        ends = {}
        for start, stop in ((0, 2), (2, 3)):
            append(backend, "s", rows(start, stop))
            ends[backend.stat("s").live.size] = stop
        path = Path(backend.stat("s").live.location)
        stored = path.read_bytes()
        # A compressed header is all there before its checksum is.
        for size in range(header_size - (4 if scheme == "zstd" else 0), len(stored) + 1):
            path.write_bytes(stored[:size])
            with backend.read("s") as reader:
                kept = b"".join(reader.blocks()).count(b"\n")
            assert kept >= max((count for end, count in ends.items() if end <= size), default=0)
            if reader.lacks_final_lf:  # The coordinator rewrites such a log before it appends.
                assert stored[size : size + 1] == b"\n"
                continue
            with claimed(backend, "s") as claim:
                claim.append(rows(kept, 5), claim.cut_tail(reader.log.revision))
            with backend.read("s") as mended:
                assert (b"".join(mended.blocks()), mended.torn_tail, mended.departures) == (rows(0, 5), b"", [])
            for name in backend.stat("s").tails:
                assert stored[:size].endswith(backend.read_tail("s", name))
                path.with_name(f"torn-{name}.tail").unlink()

    def test_being_touched_is_no_conflict(self, backend, root):
        at = create(backend, "s")
        with claimed(backend, "s") as claim:
            for seq in range(2):
                os.utime(root / "_no-cwd/s/session.v4.jsonl", (seq, seq))
                at = claim.append(rows(seq, seq + 1), at)
        assert (at, body(backend, "s")) == (revision(backend, "s"), rows(0, 2))

    @pytest.mark.parametrize(
        ("version", "rival"),
        [(4, lambda *session: append(*session, rows(1, 2))), (4, replace), (0, replace), (4, delete)],
    )
    def test_a_writer_that_has_lost_its_lock_notices_a_rival(self, backend, root, version, rival):
        at = create(backend, "s", header=header_line("s", version))
        with claimed(backend, "s") as claim:
            at = claim.append(rows(0, 1), at)
            staged = claim.stage(header_line("s"), [])
            (root / "_no-cwd/s/session.lock").unlink()
            rival(backend, "s")
            left = backend.list()
            for write in (lambda: claim.append(rows(1, 2), at), lambda: claim.commit(change(at, live=staged))):
                with pytest.raises(WriteConflictError):
                    write()
        assert backend.list() == left

    def test_a_write_that_fails_half_way_is_taken_back(self, backend, monkeypatch):
        at, write = create(backend, "s"), os.write
        with claimed(backend, "s") as claim:
            with monkeypatch.context() as patch, pytest.raises(BackendError, match="No space left"):
                patch.setattr(
                    os, "write", lambda to, data: write(to, data[:9]) if data[99:] else raising(errno.ENOSPC)()
                )
                claim.append(rows(0, 3), at)
            assert revision(backend, "s") == at
            claim.append(rows(0, 1), at)
        assert body(backend, "s") == rows(0, 1)

    def test_after_a_failed_sync_the_claim_refuses_everything(self, backend, monkeypatch):
        at = create(backend, "s")
        with claimed(backend, "s") as claim:
            with monkeypatch.context() as patch, pytest.raises(BackendError, match="Input/output"):
                patch.setattr(os, "fdatasync", raising(errno.EIO))
                claim.append(rows(0, 1), at)
            for write in (lambda: claim.append(rows(0, 1), at), lambda: claim.commit(change(at)), claim.delete):
                with pytest.raises(BackendError, match="earlier write failed"):
                    write()
        assert (revision(backend, "s"), body(backend, "s")) == (at, b"")


class TestOperatingSystem:
    @pytest.mark.parametrize("code", [errno.EPERM, errno.EACCES, errno.ENOTSUP])
    def test_without_hard_links_nothing_is_overwritten(self, backend, monkeypatch, code):
        monkeypatch.setattr(os, "link", raising(code))
        first = create(backend, "s", rows(0, 1))
        replace(backend, "s", rows(0, 2))
        with pytest.raises(SessionExistsError):
            create(backend, "s")
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (rows(0, 2), [rows(0, 1)])
        assert backend.stat("s").backups[0].revision == first

    @pytest.mark.parametrize("project", ["_no-cwd", "--other--"])
    def test_a_log_that_appears_while_one_is_being_created_wins(self, backend, root, project):
        with claimed(backend, "s", header_line("s")) as claim, pytest.raises(SessionExistsError):
            staged = claim.stage(header_line("s"), [])
            plant(root, f"{project}/s/session.v4.jsonl", header_line("s") + rows(0, 1))
            claim.commit(change(None, live=staged))
        assert (tree(root), body(backend, "s")) == ([f"{project}/s/session.v4.jsonl"], rows(0, 1))

    def test_a_parent_of_the_root_that_cannot_be_opened_is_not_fatal(self, backend, root, monkeypatch):
        real = os.open
        monkeypatch.setattr(
            os, "open", lambda path, *rest: (real if path.startswith(str(root)) else raising(errno.EACCES))(path, *rest)
        )
        create(backend, "s")
        assert ids(backend) == ["s"]

    def test_a_name_that_is_too_long_is_refused(self, backend, root):
        with pytest.raises(InvalidEventError, match="too long"):
            create(backend, "x" * 300)
        assert not root.exists()

    @pytest.mark.parametrize("scheme", ["jsonl", "zstd"])
    def test_a_failed_read_is_a_backend_error(self, root, monkeypatch, scheme):
        create(backend := open_backend(f"{scheme}://{root}"), "s", rows(0, 1))
        with backend.read("s") as reader, pytest.raises(BackendError, match="Input/output"):
            monkeypatch.setattr(osfiles, "read_at", raising(errno.EIO))
            list(reader.blocks())
        with pytest.raises(BackendError, match="Input/output"):
            backend.read("s")

    def test_a_folder_that_may_not_be_read_is_listed_as_such(self, backend, root, monkeypatch):
        for session_id, cwd in (("s", "/a"), ("closed", "/a"), ("hidden", "/closed")):
            create(backend, session_id, header=header_line(session_id, cwd=cwd))
        real = os.scandir
        monkeypatch.setattr(
            os, "scandir", lambda path: (raising(errno.EACCES) if "closed" in Path(path).name else real)(path)
        )
        denied = "cannot read it: Permission denied"
        reasons = {entry.id: entry.inspection.reason for entry in backend.list()}
        assert reasons == {"s": None, "closed": denied, "--closed--": denied}

    def test_without_fcntl_it_reads_and_says_why_it_cannot_write(self, backend, root):
        create(backend, "s", rows(0, 1))
        program = (
            "import sys; sys.modules['fcntl'] = None\n"
            "from turnlog.backends.registry import open_backend\n"
            "backend = open_backend(sys.argv[1])\n"
            "sys.stdout.buffer.writelines(backend.read('s').blocks()); backend.claim('s')"
        )
        result = subprocess.run([sys.executable, "-c", program, root], capture_output=True)
        assert result.stdout == rows(0, 1)
        assert b"BackendError" in result.stderr.splitlines()[-1] and b"fcntl" in result.stderr.splitlines()[-1]

    def test_a_reader_that_is_trying_the_lock_turns_no_writer_away(self, backend, root, monkeypatch):
        create(backend, "s")
        with next(root.rglob("session.lock")).open("rb") as trying:
            fcntl.flock(trying, fcntl.LOCK_SH)
            monkeypatch.setattr(osfiles.posix.time, "sleep", lambda seconds: trying.close())
            append(backend, "s", rows(0, 1))
            assert trying.closed

    @pytest.mark.slow
    @harness.needs_harness
    def test_the_lock_is_the_harnesss_own(self, backend, root):
        create(backend, "s", header=header_line("s", cwd="/w"))
        with harness.hold(root, "s"), pytest.raises(SessionLockedError):
            backend.claim("s")
        with claimed(backend, "s"), pytest.raises(harness.Refused, match="AlreadyOwned"), harness.hold(root, "s"):
            pass


@pytest.mark.parametrize("scheme", ["jsonl", "zstd"])
class TestRacingReaders:
    @pytest.mark.slow
    @pytest.mark.parametrize("pieces_read", range(4))
    def test_a_failed_append_that_is_replaced_by_another_is_no_damage(self, root, scheme, pieces_read):
        backend = open_backend(f"{scheme}://{root}")
        create(backend, "s", rows(0, 10))
        live = backend.stat("s").live
        failed, retried = (
            b"".join(rows(n, n + 1, os.urandom(size).hex()) for n in range(10, 3000)) for size in (900, 950)
        )
        append(backend, "s", failed)
        with backend.read("s") as reader:
            blocks = reader.blocks()
            given = [next(blocks) for _ in range(pieces_read)]
            os.truncate(live.location, live.size)
            append(backend, "s", retried)
            found = b"".join([*given, *blocks])
        assert len(found) >= len(rows(0, 10))
        assert any((rows(0, 10) + batch).startswith(found) for batch in (failed, retried))

    @pytest.mark.slow
    def test_a_session_is_whole_and_in_its_place_throughout_commits(self, root, scheme):
        backend = open_backend(f"{scheme}://{root}")
        create(backend, "s", rows(0, 1), notes=b"_no-cwd")

        def keep_committing():
            for number in range(60):
                cwd, version = "abbc"[number % 4], (4, 4, 4, 0, 3)[number % 5]
                backups = backend.stat("s").backups
                header = header_line("s", version, cwd=f"/{cwd}")
                replace(backend, "s", rows(0, 1), header=header, notes=f"/{cwd}".encode(), drop=backups[:-1])
                append(backend, "s", rows(1, 2))

        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(keep_committing)
            while not writer.done():
                for entry in (backend.stat("s"), backend.list()[0]):
                    assert (entry.obstacle, entry.notes.decode()) == (None, entry.inspection.header.cwd or "_no-cwd")
                assert body(backend, "s") in (rows(0, 1), rows(0, 2))
            writer.result()
