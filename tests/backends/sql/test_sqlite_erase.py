"""Deleted text is gone from SQLite's files when the call returns, even while the store is open elsewhere."""

import multiprocessing
import random
import sqlite3
from contextlib import closing

import pytest

from tests.support.sql import files_in, in_child, run_sql
from turnlog.backends.registry import open_backend
from turnlog.backends.sql import sqlite_erase
from turnlog.backends.testing.logs import append, body, claimed, commit, create, delete, ids, replace, rows
from turnlog.format.errors import BackendError


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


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
    backend.label("s", {"title": "SECRET"})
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
    for session_id in chance.choices(list(stored), k=1500):
        batch = rows(0, 1, f"S{session_id}" * chance.randrange(10, 200))
        append(backend, session_id, batch)
        stored[session_id] += batch
    for session_id in chance.sample(list(stored), len(stored)):
        assert body(backend, session_id) == stored[session_id]
        delete(backend, session_id)
        assert not is_in_files(tmp_path, f"S{session_id}")
    assert (tmp_path / "store.db").stat().st_size < 200_000
    assert run_sql(url, "PRAGMA integrity_check") == [("ok",)]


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
