"""Attachments that an earlier version stored are still there, and still held. The files in `stored/` never change."""

import base64
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import turnlog
from turnlog.backends.folder import searched

STORED = Path(__file__).with_name("stored")


def files_of(name):
    return {path: base64.b64decode(data) for path, data in json.loads((STORED / name).read_text()).items()}


def unpacked(name, root):
    for path, data in files_of(name).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    return root


@pytest.fixture
def folder(tmp_path):
    return unpacked("folder.json", tmp_path)


@pytest.fixture
def sqlite(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        database.executescript((STORED / "sqlite.sql").read_text())
    return tmp_path / "a.db"


@pytest.fixture
def s3(s3_url):
    from turnlog.backends.objects.s3 import Bucket  # It needs the s3 extra.

    with closing(Bucket(s3_url, {})) as bucket:
        for path, data in files_of("objects.json").items():
            bucket.create(path, data)
    return s3_url


@pytest.mark.parametrize("kind", ["folder", "sqlite", pytest.param("s3", marks=pytest.mark.server)])
def test_they_are_read_and_go_with_their_last_session(request, kind):
    with turnlog.open(request.getfixturevalue(kind)) as store:
        assert turnlog.verify(store).totals == {"ok": 2}
        [(_, image, file)] = [
            message["content"] for message in store.read("both").messages() if message["role"] == "user"
        ]
        assert store.read_attachment(file) == b"tea,3\n"
        assert len(store._backend.attachments.holds("both")) == 2
        store.delete("both")
        assert store.read_attachment(image).startswith(b"\x89PNG")
        store.delete("image")
        for block in (image, file):
            with pytest.raises(turnlog.AttachmentNotFoundError):
                store.read_attachment(block)


def test_holds_on_a_name_and_on_what_is_unsent_still_count(tmp_path):
    with turnlog.open(unpacked("folder-named-holds.json", tmp_path)) as store:
        for session_id, left in [("ann", ["bob.txt", "unsent.txt"]), ("bob", ["unsent.txt"]), ("unsent", [])]:
            store.delete(session_id)
            assert sorted(path.name for path in tmp_path.rglob("*.txt")) == left


def test_a_folder_with_a_record_of_its_searched_logs(tmp_path):
    root = unpacked("folder-searched.json", tmp_path)
    [record] = searched.decode((root / ".turnlog-attachments/turnlog/searched.json").read_bytes())
    assert (record.logs, len(record.keys)) == (("session.v4.jsonl",), 1)
    with turnlog.open(root) as store:
        [block] = store.messages("kept")[-1]["content"]
        store.fork("kept", child_id="fork")
        store.delete("fork")
        assert store.read_attachment(block) == b"kept"
        store.delete("kept")
    assert not list(root.rglob("*.txt"))
