"""Deleted text is gone from SQLite's files when the call returns, even while the store is open elsewhere."""

import multiprocessing
import os
import random
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import turnlog
from tests.support.sql import files_in, in_child, run_sql, save_checkpoint
from turnlog.backends.registry import open_backend
from turnlog.backends.sql import blocks, sqlite_erase
from turnlog.backends.testing.logs import append, body, claimed, commit, create, delete, ids, replace, rows
from turnlog.backends.zstd.codec import Pool
from turnlog.format.errors import BackendError


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture(autouse=True)
def small_blocks_are_plain(monkeypatch):
    """So that even a part of a stray copy can be seen."""
    monkeypatch.setattr(blocks, "_small_compressors", Pool(lambda: SimpleNamespace(compress=lambda plain: plain)))


def is_in_files(folder, text):
    """Looks from another process, since closing the database's file here would drop SQLite's locks."""
    return in_child(lambda: any(text.encode() in content for content in files_in(folder).values()))


def drop_backup(backend):
    replace(backend, "s")
    commit(backend, "s", drop=backend.stat("s").backups)


DISCARDS = {
    "delete": lambda backend: delete(backend, "s"),
    "discard": lambda backend: replace(backend, "s", discard_displaced=True),
    "drop": drop_backup,
}


@pytest.mark.slow
@pytest.mark.parametrize("discard", DISCARDS)
def test_discarded_rows_are_gone_while_the_store_is_open_elsewhere(backend, url, tmp_path, discard):
    create(backend, "keep", rows(0, 1))
    create(backend, "s", rows(0, 1, "SECRET"))
    assert is_in_files(tmp_path, "SECRET")
    with claimed(backend, "keep"), backend.read("keep"), closing(open_backend(url)) as other:
        DISCARDS[discard](other)
        assert not is_in_files(tmp_path, "SECRET")


def test_a_deleted_session_takes_its_tails_and_labels_along(backend, tmp_path):
    create(backend, "keep", tails=(b"kept",))
    create(backend, "s", tails=(b"SECRET",))
    backend.labels.change("s", {"title": "SECRET"})
    delete(backend, "s")
    assert not is_in_files(tmp_path, "SECRET")
    assert backend.read_tail("keep", backend.stat("keep").tails[0]) == b"kept"


@pytest.mark.slow
def test_no_stray_copy_is_left_of_sessions_whose_appends_were_interleaved(backend, url, tmp_path):
    """With a plain DELETE, about half of these leave text behind, in spite of `secure_delete`."""
    chance = random.Random(0)
    stored = {f"<{number:02}>": b"" for number in range(30)}
    for session_id in stored:
        create(backend, session_id)
    [(pages_before,)] = run_sql(url, "PRAGMA page_count")
    for session_id in chance.choices(list(stored), k=1500):
        batch = rows(0, 1, f"S{session_id}" * chance.randrange(10, 200))
        append(backend, session_id, batch)
        stored[session_id] += batch
    for session_id in chance.sample(list(stored), len(stored)):
        assert body(backend, session_id) == stored[session_id]
        delete(backend, session_id)
        assert not is_in_files(tmp_path, f"S{session_id}")
    # The space comes back, of which the appends took some 300 pages.
    assert (tmp_path / "store.db").stat().st_size < (pages_before + 20) * 4096
    assert run_sql(url, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.slow
def test_no_stray_copy_is_left_of_labels_whose_rows_have_moved(backend, url, tmp_path):
    chance = random.Random(1)  # With labels in an ordinary table, this seed leaves a copy behind.
    names = [f"<{number:02}>" for number in range(40)]
    for name in names:
        create(backend, name)
    for name in chance.choices(names, k=200):
        backend.labels.change(name, {f"L{name}{chance.randrange(4)}": f"L{name}" * chance.randrange(5, 150)})
        save_checkpoint(backend, name, 1 << chance.randrange(60))
    kept = {entry.id: entry.labels for entry in backend.list()}
    for name in chance.sample(names, len(names)):
        assert backend.stat(name).labels == kept[name]
        delete(backend, name)
        assert not is_in_files(tmp_path, f"L{name}")
    assert run_sql(url, "SELECT count(*) FROM turnlog_label_index") == [(0,)]


def test_labels_that_an_earlier_turnlog_kept_in_a_table_are_kept_and_then_erased(backend, url, tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as database:
        database.executescript((Path(__file__).parent / "stored/sqlite-schema-2.sql").read_text("utf-8"))
    run_sql(url, "INSERT INTO turnlog_labels VALUES ('b', 'note', 'SECRET', 0, NULL, x'62')")
    before = run_sql(url, "SELECT * FROM turnlog_labels ORDER BY 1, 2")
    backend.claim("a").release()
    assert run_sql(url, "SELECT * FROM turnlog_labels ORDER BY 1, 2") == before
    delete(backend, "b")
    assert not is_in_files(tmp_path, "SECRET")


def test_a_checkpoint_has_no_text_that_a_stray_copy_could_keep(url):
    with turnlog.open(url) as store:
        with store.create("s", labels={"title": "SECRET"}) as writer:
            for _ in range(14):
                with writer.turn(system="SECRET") as turn:
                    turn.user("SECRET")
                    turn.assistant("SECRET")
        body_of_checkpoint = store._backend.checkpoints.load("s").partition(b"\n")[2][16:]
        assert b"SECRET" not in zlib.decompress(body_of_checkpoint)


def test_a_delete_that_is_killed_between_its_steps_is_finished_by_the_next_writer(backend, url, tmp_path):
    def delete_one_step():
        step = sqlite_erase._empty_some_blocks
        sqlite_erase._empty_some_blocks = lambda connection: (step(connection), os._exit(9))
        delete(backend, "s")

    create(backend, "keep", rows(0, 1))
    create(backend, "s")
    for seq in range(70):
        append(backend, "s", rows(seq, seq + 1, "SECRET"))
    backend.close()
    with pytest.raises(EOFError):
        in_child(delete_one_step)
    assert (ids(backend), is_in_files(tmp_path, "SECRET")) == (["keep"], True)
    append(backend, "keep", rows(1, 2))
    assert (body(backend, "keep"), is_in_files(tmp_path, "SECRET")) == (rows(0, 2), False)


def test_a_read_by_another_program_that_keeps_the_text_is_reported(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_erase, "_WAIT_FOR_READERS_SECONDS", 0.05)
    monkeypatch.setattr(sqlite_erase, "_CHECKPOINT_TIMEOUT_MILLISECONDS", 10)
    create(backend, "s", rows(0, 1, "SECRET"))
    create(backend, "next")
    with closing(sqlite3.connect(tmp_path / "store.db")) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM turnlog_blocks")
        with pytest.raises(BackendError, match=r"deleted text is still in .*another program"):
            delete(backend, "s")
    assert ids(backend) == ["next"]
    delete(backend, "next")
    assert not is_in_files(tmp_path, "SECRET")


@pytest.mark.slow
def test_deletes_beside_appends_of_other_processes_lose_nothing(backend, url):
    def keep_appending(session_id):
        for seq in range(300):
            append(backend, session_id, rows(seq, seq + 1))

    writers = [multiprocessing.get_context("fork").Process(target=keep_appending, args=(name,)) for name in "ab"]
    for name, writer in zip("ab", writers, strict=True):
        create(backend, name)
        writer.start()
    while any(writer.is_alive() for writer in writers):
        create(backend, "s", rows(0, 20))
        delete(backend, "s")
    assert [body(backend, name) for name in "ab"] == [rows(0, 300)] * 2
    assert run_sql(url, "PRAGMA integrity_check") == [("ok",)]
