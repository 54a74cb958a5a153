"""Seeking in a log, whichever way its rows were cut into blocks."""

import random
import zlib
from itertools import pairwise

import pytest

import turnlog
from tests.support import logs
from tests.support.sql import run_sql
from turnlog.backends.testing.logs import append, body, create, header_line, rows


def store_in_even_blocks(backend, url, content):
    """As schema 1 stored a long log: in blocks of exactly 1 MiB, which end in the middle of rows."""
    create(backend, "s")
    ((log_id, checksum),) = run_sql(url, "SELECT log_id, checksum FROM turnlog_logs")
    for start in range(0, len(content), 1 << 20):
        data = content[start : start + (1 << 20)]
        checksum = zlib.crc32(data, checksum)
        run_sql(url, "INSERT INTO turnlog_blocks VALUES (?, ?, ?, ?)", log_id, start + len(data), checksum, data)
    run_sql(url, "UPDATE turnlog_logs SET plain_size = ?, checksum = ?", len(content), checksum)


@pytest.mark.parametrize("way", ["staged", "even blocks"])
def test_every_block_has_a_position_to_read_on_from_and_to_stop_at(backend, url, way):
    chance = random.Random(0)
    content = b"".join(rows(n, n + 1, "x" * chance.choice([10, 30_000, 30_000, 400_000])) for n in range(30))
    create(backend, "s", content) if way == "staged" else store_in_even_blocks(backend, url, content)
    with backend.read("s") as reader:
        positions = [(None, 0)]
        for block in reader.blocks():
            positions.append((reader.position, positions[-1][1] + len(block)))
    assert len(positions) > 3
    for (after, start), (until, stop) in pairwise(positions):
        assert body(backend, "s", after=until) == content[stop:]
        with backend.checkpoints.read_range("s", after, until) as reader:
            assert b"".join(reader.blocks()) == content[start:stop]


REWRITES = {
    "upgrade": lambda store: store.upgrade("s"),
    "move": lambda store: store.move("s", "/elsewhere"),
    "repair": lambda store: store.repair("s", apply=True),
    "rollback": lambda store: store.rollback("s"),
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_rewrite_does_not_disturb_a_reader_in_the_middle_of_a_long_log(url, rewrite):
    events = logs.turns(4, version=0, says="x" * 600_000)
    if rewrite == "repair":
        events.append({"type": "subagent/descriptor", "data": {"version": 2, "mode": "one-shot", "provider": "spawn"}})
    with turnlog.open(url) as store:
        logs.plant(store, "s", 0, events)
        if rewrite == "rollback":
            store.upgrade("s")
        whole = body(store._backend, "s")
        with store._backend.read("s") as reader:
            blocks = reader.blocks()
            first = next(blocks)
            REWRITES[rewrite](store)
            assert store._backend.stat("s").live.name != reader.log.name
            assert first + b"".join(blocks) == whole


def test_a_range_touches_no_block_outside_it(backend, url):
    create(backend, "s")
    revisions = [append(backend, "s", rows(seq, seq + 1)) for seq in range(4)]
    size = len(rows(0, 1))
    run_sql(url, f"UPDATE turnlog_blocks SET data = 'gone' WHERE plain_end IN ({size}, {4 * size})")
    with backend.checkpoints.read_range("s", revisions[0], revisions[2]) as reader:
        assert b"".join(reader.blocks()) == rows(1, 3)


def test_the_last_row_is_given_only_where_it_is_certain(backend, url):
    def last_row():
        return backend.checkpoints.last_row(backend.stat("s"))

    create(backend, "s", header=header_line("s"))
    assert last_row() == b""
    for seq in range(4):
        append(backend, "s", rows(seq, seq + 1))
        assert last_row() == rows(seq, seq + 1)
    append(backend, "s", rows(4, 5, "x" * 1_000_000))
    assert last_row() is None
    append(backend, "s", rows(5, 7))
    assert last_row() == rows(6, 7)
    run_sql(url, "UPDATE turnlog_blocks SET data = ? WHERE plain_end = ?", rows(6, 8), len(body(backend, "s")))
    assert last_row() is None
