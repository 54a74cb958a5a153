"""Attachments in SQLite and PostgreSQL."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import turnlog
from tests.support.attachments import add_turn, has, image_block, png, turn_with
from tests.support.logs import rows
from turnlog.backends.testing import AttachmentConformance

SCHEMA_1 = min((Path(__file__).parents[2] / "storage/stored").glob("*/sessions.sql"))
RED = png(255)


class TestSqlite(AttachmentConformance):
    @pytest.fixture
    def location(self, tmp_path):
        return f"sqlite:///{tmp_path}/store.db"


class TestPostgres(AttachmentConformance):
    @pytest.fixture
    def location(self, postgres_url):
        return postgres_url


@pytest.mark.slow
def test_a_deleted_attachment_is_gone_from_the_files(tmp_path):
    order = random.Random(0)
    contents = {f"s{number}": b"secret-%03d;" % number * order.choice([1, 30, 300, 3000]) for number in range(40)}
    with turnlog.open(tmp_path / "store.db") as store:
        for session_id, content in contents.items():
            add_turn(store, session_id, 1, content)
        for session_id in order.sample(sorted(contents), len(contents)):
            store.delete(session_id)
            on_disk = b"".join(path.read_bytes() for path in tmp_path.glob("store.db*") if path.is_file())
            assert contents.pop(session_id)[:11] not in on_disk
            assert all(content[:11] in on_disk for content in contents.values())


def test_a_log_from_schema_1_keeps_an_image_that_another_session_brings(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "old.db")) as database:
        database.executescript(SCHEMA_1.read_text())
    with turnlog.open(path) as store:
        assert store._backend.attachments.is_empty()
        with pytest.raises(turnlog.AttachmentNotFoundError):
            store.read_attachment(image_block(RED))
        # The sample has no image, so one of its logs is given one in the way of that turnlog, without a hold.
        with store._backend.claim("s") as claim:
            claim.append(rows(turn_with(2, image_block(RED)), 11), store._backend.stat("s").live.revision)
        for session_id in ("a", "b"):
            add_turn(store, session_id, 1, RED)
            store.delete(session_id)
            assert has(store, RED) == [True]
            store._backend.attachments.unheld([], lambda entry: pytest.fail(f"{entry.id} is searched again"))
        store.delete("s")
        assert has(store, RED) == [False]
