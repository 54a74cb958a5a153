"""SQLite as a file: its name, its mode, its neighbours, and a disk that fills up."""

import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress
from unittest.mock import patch

import pytest

import turnlog
from tests.support.meanwhile import just_before
from tests.support.sql import files_in, in_child, run_sql, without_write_access
from turnlog.backends.osfiles import network
from turnlog.backends.registry import open_backend
from turnlog.backends.sql.sqlite_file import SqliteConnection, connect_read_only, disk_full
from turnlog.backends.testing.logs import (
    append,
    body,
    bulky_blocks,
    claimed,
    commit,
    create,
    delete,
    ids,
    replace,
    rows,
)
from turnlog.format.errors import BackendError, ConfigError, SessionLockedError, TurnlogError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


def make_store(path):
    with closing(open_backend(str(path))) as backend:
        create(backend, "s", rows(0, 3))


@pytest.mark.parametrize("name", ["a?mode=ro.db", "a#b.db", "100%25 sure.db", "é\udcff.db"])
@pytest.mark.parametrize("scheme", ["", "sqlite:///"])
def test_the_path_is_literal_and_fixed_at_opening(tmp_path, monkeypatch, scheme, name):
    monkeypatch.chdir(tmp_path)
    with closing(open_backend(scheme + name)) as backend:
        monkeypatch.chdir("/")
        create(backend, "s")
    assert sorted(files_in(tmp_path)) == [name, f"{name}-locks/reserve"]


@pytest.mark.parametrize("url", ["sqlite://", "sqlite:///", "sqlite://a.db", "sqlite:///:memory:", "sqlite:///a\0"])
def test_a_url_without_a_file_is_refused(url):
    with pytest.raises(ConfigError, match=r"names no file|not a store's location"):
        open_backend(url)


def test_only_the_owner_has_access(tmp_path):
    with closing(open_backend(f"{tmp_path}/a/b/store.db")) as backend:
        create(backend, "s")
        with claimed(backend, "s"):
            modes = [(entry.is_dir(), entry.stat().st_mode & 0o777) for entry in tmp_path.rglob("*")]
    assert sorted(modes) == [(False, 0o600)] * 5 + [(True, 0o700)] * 3


def test_every_acknowledged_write_commits_with_full_sync_in_wal_mode(backend, monkeypatch):
    send, commits = SqliteConnection.send, []

    def spying(connection, sql, parameters):
        if sql == "COMMIT":
            commits.extend(connection.rows("SELECT * FROM pragma_journal_mode, pragma_synchronous"))
        return send(connection, sql, parameters)

    monkeypatch.setattr(SqliteConnection, "send", spying)
    for write in (create, replace, lambda *session: append(*session, rows(0, 1)), delete):
        write(backend, "s")
        assert commits[-1] == ("wal", 2)


def test_reading_a_missing_store_makes_nothing(tmp_path):
    with pytest.raises(ConfigError, match="no store"):
        open_backend(f"{tmp_path}/typo/store.db").list()
    assert list(tmp_path.iterdir()) == []


def test_an_empty_file_is_no_store_until_it_is_written_to(backend, path):
    path.touch()
    assert (backend.exists(), files_in(path.parent)) == (False, {"store.db": b""})
    create(backend, "s")
    assert ids(backend) == ["s"]


def test_connecting_while_the_last_writer_leaves_and_another_comes_and_goes(backend, path, monkeypatch):
    leaving, exists = open_backend(str(path)), os.path.exists
    create(leaving, "first")

    def look_as_it_leaves(name):
        found = exists(name)
        if name == f"{path}-wal":
            leaving.close()
        return found

    def come_and_go():
        with closing(open_backend(str(path))) as other:
            create(other, "second")

    monkeypatch.setattr(os.path, "exists", look_as_it_leaves)
    with just_before(SqliteConnection, "identify", come_and_go):
        assert ids(backend) == ["first", "second"]


def foreign_database(path, journal_mode="DELETE"):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA journal_mode = {journal_mode}; CREATE TABLE sessions (id)")


def crashed_foreign_database(path):
    with closing(sqlite3.connect(path.with_name("running"))) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE sessions (id)")
        for suffix in ("", "-wal"):
            shutil.copy(path.with_name(f"running{suffix}"), f"{path}{suffix}")


NOT_OURS = {
    "text": lambda path: path.write_text("some notes\n" * 100),
    "short text": lambda path: path.write_text("hello"),
    "one byte": lambda path: path.write_text("x"),
    "folder": lambda path: path.mkdir(),
    "pipe": os.mkfifo,
    "database": foreign_database,
    "WAL database": lambda path: foreign_database(path, "WAL"),
    "crashed WAL database": crashed_foreign_database,
}


@pytest.mark.parametrize("kind", NOT_OURS)
def test_a_file_that_is_not_ours_is_refused_and_left_untouched(path, kind):
    NOT_OURS[kind](path)
    before = files_in(path.parent)
    with closing(open_backend(str(path))) as backend:
        for use in (backend.exists, backend.list, lambda: create(backend, "s")):
            with pytest.raises(ConfigError, match=r"store\.db: it is (not an|the) SQLite database"):
                use()
    after = files_in(path.parent)
    if kind == "crashed WAL database":
        del after["store.db-shm"]  # SQLite's index, without which the -wal file cannot be read.
    assert after == before
    assert not path.with_name("store.db-locks").exists()


def test_reading_writes_nothing(path):
    make_store(path)
    before = files_in(path.parent), path.stat().st_mtime_ns
    with closing(open_backend(str(path))) as backend:
        assert (ids(backend), body(backend, "s")) == (["s"], rows(0, 3))
    assert (files_in(path.parent), path.stat().st_mtime_ns) == before


def read_and_fail_to_write(folder):
    with closing(open_backend(str(folder / "store.db"))) as backend:
        with pytest.raises(ConfigError, match="read-only"):
            backend.claim("s")
        return body(backend, "s")


@pytest.mark.parametrize("folder_mode", [0o555, 0o777])
def test_a_read_only_store_can_be_read(path, folder_mode):
    make_store(path)
    assert without_write_access(path.parent, read_and_fail_to_write, folder_mode) == rows(0, 3)


@pytest.mark.parametrize("with_shm", [True, False])
def test_a_read_only_store_is_read_with_what_a_crash_left_in_its_wal(path, with_shm):
    never_closed = open_backend(str(path))
    in_child(lambda: create(never_closed, "s", rows(0, 3)))
    assert path.with_name("store.db-wal").stat().st_size > 0
    if not with_shm:
        path.with_name("store.db-shm").unlink()
    assert without_write_access(path.parent, read_and_fail_to_write) == rows(0, 3)


def test_a_reader_without_locks_notices_a_writer(path):
    make_store(path)
    with closing(connect_read_only(str(path))) as connection:
        connection.identify()
        with closing(open_backend(str(path))) as backend:
            append(backend, "s", bulky_blocks(1)[0])
        with pytest.raises(BackendError, match="changed while it was being read"):
            connection.identify()


def test_a_reader_does_not_wait_for_a_write_transaction(backend, path):
    make_store(path)
    with closing(sqlite3.connect(path)) as writer:
        writer.executescript("BEGIN IMMEDIATE; DELETE FROM turnlog_blocks")
        assert body(backend, "s") == rows(0, 3)


def test_every_name_of_the_file_shares_its_locks(backend, path):
    create(backend, "s")
    (link := path.with_name("link.db")).symlink_to(path)
    with claimed(backend, "s"), closing(open_backend(str(link))) as other, pytest.raises(SessionLockedError):
        other.claim("s")


def test_nothing_is_acknowledged_into_a_deleted_file(backend, path):
    at = create(backend, "s")
    with claimed(backend, "s") as claim:
        path.unlink()
        with pytest.raises(ConfigError, match="no store"):
            claim.append(rows(0, 1), at)


def test_space_comes_back_after_a_delete(backend, path):
    create(backend, "s", *bulky_blocks(10))
    assert path.stat().st_size > 4 << 20
    delete(backend, "s")
    assert path.stat().st_size < 140_000  # An empty store has a page of 4 KiB for each table and index.
    backend.close()
    assert sorted(files_in(path.parent)) == ["store.db", "store.db-locks/reserve"]
    assert len(files_in(path.parent)["store.db-locks/reserve"]) < 300_000


def test_a_database_restored_from_vacuum_into_returns_to_wal_mode_at_its_first_write(backend, url, path):
    create(backend, "s", *bulky_blocks(2))
    restored = path.with_name("restored.db")
    run_sql(url, "VACUUM INTO ?", str(restored))
    with closing(open_backend(str(restored))) as copy, copy.read("s") as reader:
        assert run_sql(f"sqlite:///{restored}", "PRAGMA journal_mode") == [("delete",)]
        replace(copy, "s", *reader.blocks())
        assert body(copy, "s") == b"".join(bulky_blocks(2))
    assert run_sql(f"sqlite:///{restored}", "PRAGMA journal_mode") == [("wal",)]


def test_saving_a_checkpoint_syncs_nothing_and_the_next_append_syncs_again(backend, monkeypatch):
    commit, levels = SqliteConnection.commit, []

    def spying(connection):
        levels.append(connection.rows("PRAGMA synchronous")[0][0])
        commit(connection)

    at = create(backend, "s")
    with claimed(backend, "s") as claim:
        monkeypatch.setattr(SqliteConnection, "commit", spying)
        claim.save_checkpoint(at, 1, None)
        claim.save_checkpoint(at, 1, b"checkpoint")
        claim.append(rows(0, 1), at)
    assert levels == [1, 1, 2]  # NORMAL, which in WAL mode keeps the database sound, and FULL.


def fill_disk(folder):
    with open(folder / "filler", "ab", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(1 << 20))


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("making a small disk needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parametrize("crashed", [False, True])
def test_on_a_full_disk_reading_works_and_writing_names_the_cause(small_disk, path, crashed):
    if crashed:
        never_closed = open_backend(str(path))
        in_child(lambda: create(never_closed, "s", rows(0, 3)))
        path.with_name("store.db-shm").unlink()
    else:
        make_store(path)
    fill_disk(small_disk)
    with closing(open_backend(str(path))) as backend:
        assert (ids(backend), body(backend, "s")) == (["s"], rows(0, 3))
        with pytest.raises(BackendError, match="the disk is full"):
            append(backend, "s", bulky_blocks(1)[0])
        (small_disk / "filler").unlink()
        append(backend, "s", rows(3, 4))
        assert body(backend, "s") == rows(0, 4)


@pytest.mark.parametrize("kept_open", [False, True])
def test_on_a_full_disk_one_delete_after_another_works_even_of_more_than_the_reserve(small_disk, path, kept_open):
    reserve = small_disk / "store.db-locks/reserve"
    with closing(open_backend(str(path))) as first:
        create(first, "large", *bulky_blocks(1) * 12)
        replace(first, "large", rows(0, 1))
        for session_id in ("a", "b", "kept"):
            create(first, session_id, rows(0, 3))
        if not kept_open:
            first.close()
        for free in (
            lambda backend: delete(backend, "a"),
            lambda backend: delete(backend, "b"),
            lambda backend: commit(backend, "large", drop=backend.stat("large").backups),
        ):
            assert path.stat().st_size > reserve.stat().st_size > 4_000_000
            fill_disk(small_disk)
            with closing(open_backend(str(path))) as backend:
                free(backend)
    assert shutil.disk_usage(small_disk).free > 6_000_000
    with closing(open_backend(str(path))) as backend:
        assert {name: body(backend, name) for name in ids(backend)} == {"kept": rows(0, 3), "large": rows(0, 1)}
    assert run_sql(f"sqlite:///{path}", "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.slow
@pytest.mark.parametrize("free_kib", [900, 1100, 2540, 4050, 4560, 6060, 7800, 13200, 30000])
def test_an_attachment_that_does_not_fit_leaves_the_disk_as_it_was(small_disk, path, free_kib):
    (small_disk / "filler").write_bytes(bytes((32 << 20) - (free_kib << 10)))
    with turnlog.open(path) as store:
        store.create("s").close()
        with pytest.raises(BackendError, match="the disk is full"):
            store.attach("s", bytes(40 << 20))
        assert shutil.disk_usage(small_disk).free > (free_kib - 600) << 10
        assert store.read_attachment(store.attach("s", b"small")) == b"small"


@pytest.mark.slow
def test_on_a_full_disk_an_attachment_larger_than_the_reserve_is_deleted_unless_it_is_shared(small_disk, path):
    with turnlog.open(path) as store:
        for session_id in ("s", "other"):
            store.create(session_id).close()
            shared = store.attach(session_id, b"shared" * 500_000)
        large = store.attach("s", b"secret" * 2_000_000)
    fill_disk(small_disk)
    with turnlog.open(path) as store:
        store.delete("s")
        assert shutil.disk_usage(small_disk).free > 11_000_000
        assert store.read_attachment(shared) == b"shared" * 500_000
        with pytest.raises(turnlog.AttachmentNotFoundError):
            store.read_attachment(large)
    assert b"secret" not in path.read_bytes()


@pytest.fixture
def mount_as(tmp_path, monkeypatch):
    """Makes the mount table give the test's folder another type of file system."""

    def mount_as(kind):
        device = f"{os.major(tmp_path.stat().st_dev)}:{os.minor(tmp_path.stat().st_dev)}"
        lines = [
            "20 1 0:999999 / /other rw - nfs4 far:/x rw",
            f"21 1 {device} / /a rw shared:1 - {kind} far:/y rw",
        ]
        (table := tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        monkeypatch.setattr(network, "MOUNT_TABLE", table)

    return mount_as


@pytest.mark.parametrize("kind", ["nfs4", "cifs", "fuse.sshfs"])
def test_on_a_network_file_system_a_store_is_read_but_never_made_or_changed(path, mount_as, kind):
    make_store(path)
    mount_as(kind)
    before = files_in(path.parent)
    with closing(open_backend(str(path))) as backend, closing(open_backend(f"{path.parent}/new/store.db")) as new:
        for write in (lambda: append(backend, "s", rows(3, 4)), lambda: delete(backend, "s"), lambda: create(new, "s")):
            with pytest.raises(ConfigError, match=rf"network file system \({kind}\).*local disk"):
                write()
        assert body(backend, "s") == rows(0, 3)
        assert files_in(path.parent) == before
    assert not (path.parent / "new").exists()


def test_a_network_file_system_elsewhere_on_the_machine_does_not_matter(path, mount_as):
    mount_as("ext4")
    with closing(open_backend(str(path))) as backend:
        create(backend, "s", rows(0, 1))
        assert body(backend, "s") == rows(0, 1)


def test_a_link_in_the_place_of_the_reserve_is_not_written_through(backend, path):
    (other := path.with_name("other")).write_text("mine")
    path.with_name("store.db-locks").mkdir()
    (path.with_name("store.db-locks") / "reserve").symlink_to(other)
    create(backend, "s")
    assert other.read_text() == "mine"


def limit_pages(backend, pages):
    with backend._database.borrowed() as connection:
        connection.execute(f"PRAGMA max_page_count = {pages or 1 << 30}")


def limit_file_size(backend, pages):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (pages * 4096 if pages else hard, hard))


@pytest.mark.slow
@pytest.mark.parametrize("limit", [limit_pages, limit_file_size])
@pytest.mark.parametrize("write", [append, replace])
def test_a_full_disk_is_a_clear_error_and_changes_nothing(path, limit, write):
    def fill():
        with closing(open_backend(str(path))) as backend:
            limit(backend, 50)
            with pytest.raises(BackendError) as caught:
                write(backend, "s", bulky_blocks(1)[0])
            limit(backend, None)
            append(backend, "s", rows(3, 4))
            return caught.value.reason

    make_store(path)
    assert in_child(fill) in (disk_full().reason, "SQLite failed: disk I/O error")
    with closing(open_backend(str(path))) as backend:
        assert (body(backend, "s"), backend.stat("s").backups) == (rows(0, 4), ())
    assert run_sql(f"sqlite:///{path}", "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.slow
def test_a_flipped_bit_in_the_file_gives_the_right_rows_or_one_of_our_errors(path):
    make_store(path)
    sound = path.read_bytes()
    chance = random.Random(0)
    refused = 0
    for offset in chance.sample([offset for offset, byte in enumerate(sound) if byte], 400):
        path.write_bytes(sound[:offset] + bytes([sound[offset] ^ 1 << chance.randrange(8)]) + sound[offset + 1 :])
        with closing(open_backend(str(path))) as backend:
            with suppress(TurnlogError):
                backend.list()
            try:
                assert body(backend, "s") == rows(0, 3)
            except TurnlogError:
                refused += 1
    assert refused > 100


def test_a_database_that_another_store_makes_just_now_is_not_taken_for_a_read_only_one(path):
    with turnlog.open(path) as store, turnlog.open(path) as other:
        access = os.access

        def made_just_after(*arguments):
            answer = access(*arguments)
            if not path.exists():
                other.create("other").close()
            return answer

        with patch.object(os, "access", made_just_after):
            store.create("s", exist_ok=True).close()
        assert store.stat("s").id == "s"


def test_a_look_leaves_the_journal_of_a_writer_that_is_just_making_the_database(path):
    path.touch()
    exists, journal = os.path.exists, path.with_name("store.db-journal")

    def begun_just_after(name):
        answer = exists(name)
        if name == str(journal):
            journal.write_bytes(bytes(512))
        return answer

    with patch.object(os.path, "exists", begun_just_after), closing(connect_read_only(str(path))) as connection:
        connection.identify()
    assert journal.exists()
