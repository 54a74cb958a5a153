"""What SQLite and PostgreSQL share: failed statements, damaged tables, odd strings, forks and the cost of queries."""

import gc
import itertools
import multiprocessing
import os
import random
import tracemalloc
import zlib
from contextlib import ExitStack, closing

import pytest
import zstandard

from tests.support.sql import connection_class, row_counts, run_sql, save_checkpoint
from turnlog.backends.contract import children_of
from turnlog.backends.records import ForkPoint, tail_name
from turnlog.backends.registry import open_backend
from turnlog.backends.sql.sqlite_erase import TextRemainsError
from turnlog.backends.testing.logs import (
    append,
    backup_bodies,
    body,
    bulky_blocks,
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
    CorruptLogError,
    SessionLockedError,
    UnsupportedFormatError,
    WriteConflictError,
)

FORK = multiprocessing.get_context("fork")


class Statements:
    """Records every statement, and fails the one whose number is `failing`."""

    def __init__(self):
        self.seen = []
        self.failing = None

    def restart(self, failing=None):
        self.seen, self.failing = [], failing


@pytest.fixture
def statements(monkeypatch, url):
    spy = Statements()

    def spying(method):
        def call(connection, statement="COMMIT", *parameters):
            spy.seen.append(statement)
            if len(spy.seen) - 1 == spy.failing:
                raise BackendError("injected")
            return method(connection, statement, *parameters) if parameters else method(connection)

        return call

    kind = connection_class(url)
    for name in ("run", "commit") if url.startswith("postgres") else ("run",):
        monkeypatch.setattr(kind, name, spying(getattr(kind, name)))
    return spy


def contents(backend):
    def describe(entry):
        stored = body(backend, entry.id), backup_bodies(backend, entry.id), backend.checkpoints.load(entry.id)
        return *stored, entry.tails, entry.fork, entry.notes, entry.labels, entry.last_active

    return {entry.id: describe(entry) for entry in backend.list()}


WRITES = {
    "create": lambda backend: create(backend, "t", rows(0, 2), fork=ForkPoint("s", 1), tails=(b"torn",)),
    "append": lambda backend: append(backend, "s", rows(2, 4)),
    "replace": lambda backend: replace(backend, "s", rows(0, 3), notes=b"new", tails=(b"torn again",)),
    "discard": lambda backend: replace(backend, "s", rows(0, 3), discard_displaced=True),
    "roll back": lambda backend: commit(backend, "s", live=backend.stat("s").backups[0]),
    "drop": lambda backend: commit(backend, "s", drop=backend.stat("s").backups),
    "delete": lambda backend: delete(backend, "s"),
    "label": lambda backend: backend.labels.change("s", {"user": None, "title": "new"}),
    "checkpoint": lambda backend: save_checkpoint(backend, "s", 2, b"new"),
}


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITES)
def test_a_failure_at_any_statement_leaves_the_old_state_and_success_the_new(backend, url, statements, write):
    def start_over():
        for session_id in ids(backend) if backend.exists() else []:
            delete(backend, session_id)
        create(backend, "s", rows(0, 1, "old"))
        replace(backend, "s", rows(0, 2), tails=(b"torn",))
        backend.labels.change("s", {"user": "7"})
        save_checkpoint(backend, "s", 1, b"old")

    start_over()
    old = contents(backend)
    WRITES[write](backend)
    new = contents(backend)
    assert new != old
    start_over()
    failed_at = []
    for failing in itertools.count():
        statements.restart(failing)
        try:
            WRITES[write](backend)
            expected = new
        except TextRemainsError:
            expected = new
        except BackendError:
            expected = old
        reached = statements.seen[failing : failing + 1]
        statements.restart()
        assert contents(backend) == expected
        if not reached:
            break
        if expected is old:
            failed_at += reached
        else:
            start_over()
    # On PostgreSQL an append or a checkpoint is one statement, which commits by itself.
    assert "COMMIT" in failed_at or (write in ("append", "checkpoint") and str(failed_at[-1]).startswith("WITH "))
    assert run_sql(url, "SELECT count(*) FROM turnlog_logs WHERE state = 'staged'") == [(0,)]


def test_a_failure_while_making_the_store_leaves_none_and_the_next_write_makes_it(backend, statements):
    for failing in itertools.count():
        statements.restart(failing)
        try:
            create(backend, "s", rows(0, 1))
            break
        except BackendError:
            statements.restart()
            assert not backend.exists() or ids(backend) == []
    statements.restart()
    assert failing > 10
    assert body(backend, "s") == rows(0, 1)


def test_a_newer_schema_is_refused_with_both_versions(backend, url):
    create(backend, "s")
    run_sql(url, "PRAGMA user_version = 7" if url.startswith("sqlite") else "UPDATE turnlog_schema SET version = 7")
    with closing(open_backend(url)) as newer:
        for use in (newer.list, newer.exists, lambda: create(newer, "t")):
            with pytest.raises(UnsupportedFormatError, match=r"version 7.*up to 3.*Upgrade turnlog"):
                use()


def test_an_unknown_option_is_refused_by_name(url):
    with pytest.raises(ConfigError, match="'pool_size'"):
        open_backend(url, {"pool_size": 3})


ROW_BYTES = len(rows(0, 1))
DAMAGE = {
    "first block missing": (f"DELETE FROM turnlog_blocks WHERE plain_end = {ROW_BYTES}", 0),
    "middle block missing": (f"DELETE FROM turnlog_blocks WHERE plain_end = {3 * ROW_BYTES}", 2),
    "last block missing": (f"DELETE FROM turnlog_blocks WHERE plain_end = {5 * ROW_BYTES}", 4),
    "all blocks missing": ("DELETE FROM turnlog_blocks", 0),
    "small block changed": (f"UPDATE turnlog_blocks SET data = 'text' WHERE plain_end = {4 * ROW_BYTES}", 3),
    "block out of place": (f"UPDATE turnlog_blocks SET plain_end = 1 WHERE plain_end = {2 * ROW_BYTES}", 0),
    "recorded length cut": (f"UPDATE turnlog_logs SET plain_size = {2 * ROW_BYTES}", 2),
    "recorded length zero": ("UPDATE turnlog_logs SET plain_size = 0", 0),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_corrupt_after_exactly_the_sound_beginning(backend, url, kind):
    statement, sound_rows = DAMAGE[kind]
    create(backend, "s")
    for seq in range(5):
        append(backend, "s", rows(seq, seq + 1))
    run_sql(url, statement)
    found = []
    with pytest.raises(CorruptLogError, match=f"'s'.*after byte {sound_rows * ROW_BYTES} "), backend.read("s") as log:
        found.extend(log.blocks())
    assert b"".join(found) == rows(0, sound_rows)


def test_a_changed_header_line_fails_the_checksum(backend, url):
    create(backend, "s", rows(0, 1), header=header_line("s", cwd="/a"))
    run_sql(url, "UPDATE turnlog_headers SET line = ?", header_line("s", cwd="/b"))
    with pytest.raises(CorruptLogError):
        body(backend, "s")


def test_a_damaged_tail_is_corrupt(backend, url):
    create(backend, "s", tails=(b"torn",))
    run_sql(url, "UPDATE turnlog_tails SET data = ?", b"worn")
    with pytest.raises(CorruptLogError):
        backend.read_tail("s", tail_name(b"torn"))


@pytest.mark.parametrize("table", ["logs", "headers"])
def test_a_session_that_lost_its_log_is_listed_as_malformed_and_can_be_deleted(backend, url, table):
    create(backend, "s", rows(0, 1))
    run_sql(url, f"DELETE FROM turnlog_{table}")
    assert [entry.inspection.status for entry in backend.list()] == ["malformed"]
    with pytest.raises(CorruptLogError):
        backend.read("s")
    delete(backend, "s")
    assert ids(backend) == []


@pytest.mark.parametrize("declares_size", [True, False])
def test_a_bomb_with_a_good_checksum_is_refused_without_being_inflated(backend, url, declares_size):
    create(backend, "s", rows(0, 1))
    bomb = zstandard.ZstdCompressor(level=1, write_content_size=declares_size).compress(bytes(64 << 20))
    for table, more in (("blocks", ", data = ?"), ("logs", "")):
        checksum = zlib.crc32(header_line("s") + bomb)
        run_sql(url, f"UPDATE turnlog_{table} SET checksum = {checksum}{more}", *([bomb] if more else []))
    tracemalloc.start()
    try:
        with pytest.raises(CorruptLogError, match="larger than its place"):
            body(backend, "s")
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_rows_that_begin_like_a_zstd_frame_come_back(backend):
    content = zstandard.FRAME_HEADER + b"\n"
    create(backend, "s", content)
    assert body(backend, "s") == content


def test_odd_strings_are_kept_apart_and_ordinary_ones_stay_readable(backend, url):
    long = random.Random(0).randbytes(50_000).hex()
    odd = ["a\0", '"a\\u0000"', '"', "\ud83d", long + "1", long + "2", "😀" * 256]
    for parent in odd:
        create(backend, parent, fork=ForkPoint(parent, 1))
        child = header_line(f"child {parent}", parentSession=parent, origin="subagent", cwd=f"/{parent}")
        create(backend, f"child {parent}", header=child)
    for parent in odd:
        assert backend.stat(parent).fork == ForkPoint(parent, 1)
        assert [entry.id for entry in children_of(backend, parent)] == [f"child {parent}"]
    create(backend, "é's", header=header_line("é's", cwd="C:\\work", parentSession="p"), fork=ForkPoint("p", 4))
    query = """SELECT id, s.parent_session, seed_length, version, cwd FROM turnlog_sessions s
               JOIN turnlog_logs USING (session_key) JOIN turnlog_headers USING (log_id) WHERE id = ?"""
    assert run_sql(url, query, "é's") == [("é's", "p", 4, 4, "C:\\work")]


def test_listing_is_one_query(backend, statements):
    for session_id in "abc":
        create(backend, session_id, tails=(b"1", b"2"))
        replace(backend, session_id, notes=b"n")
        replace(backend, session_id, notes=b"n")
    statements.restart()
    assert [(len(entry.backups), len(entry.tails), entry.notes) for entry in backend.list()] == [(2, 2, b"n")] * 3
    assert len(statements.seen) == 1


def test_reading_after_a_revision_does_not_touch_earlier_blocks(backend, url):
    create(backend, "s", rows(0, 1))
    at = append(backend, "s", rows(1, 2))
    append(backend, "s", rows(2, 3))
    run_sql(url, f"UPDATE turnlog_blocks SET data = 'gone' WHERE plain_end <= {2 * ROW_BYTES}")
    assert body(backend, "s", after=at) == rows(2, 3)


@pytest.mark.slow
def test_a_large_log_is_staged_in_parts_and_read_in_parts(backend, url):
    blocks = bulky_blocks(10)

    def source():
        yield from blocks
        # Part of it is stored by now, and nothing is locked.
        assert row_counts(url)["blocks"] > 0
        create(backend, "meanwhile")

    with claimed(backend, "s", header_line("s")) as claim:
        claim.commit(change(None, live=claim.stage(header_line("s"), source())))
    with backend.read("s") as reader:
        replace(backend, "s", rows(0, 1))
        assert b"".join(reader.blocks()) == b"".join(blocks)


def test_a_log_that_is_deleted_while_it_is_read_is_a_conflict_and_not_damage(backend):
    create(backend, "s", *bulky_blocks(3))
    with backend.read("s") as reader:
        delete(backend, "s")
        with pytest.raises(WriteConflictError, match="deleted while it was being read"):
            list(reader.blocks())


def test_a_log_cannot_be_both_made_live_and_dropped(backend):
    create(backend, "s", rows(0, 1))
    replace(backend, "s", rows(0, 2))
    backups = backend.stat("s").backups
    with pytest.raises(WriteConflictError):
        commit(backend, "s", live=backups[0], drop=backups)
    assert (body(backend, "s"), backup_bodies(backend, "s")) == (rows(0, 2), [rows(0, 1)])


def test_many_claims_and_readers_are_open_at_once(backend):
    large = rows(0, 1, "x" * (1 << 21))
    with ExitStack() as stack:
        for session_id in map(str, range(20)):
            claim = stack.enter_context(claimed(backend, session_id, header_line(session_id)))
            claim.commit(change(None, live=claim.stage(header_line(session_id), [large])))
        readers = [stack.enter_context(backend.read(session_id)) for session_id in ids(backend)]
        assert [b"".join(reader.blocks()) == large for reader in readers] == [True] * 20


@pytest.mark.slow
def test_a_dropped_claim_frees_its_lock_and_leaks_nothing(backend, tmp_path):
    create(backend, "s")
    gc.collect()
    descriptors = len(os.listdir("/dev/fd"))
    for seq in range(20):
        backend.claim("s").append(rows(seq, seq + 1), revision(backend, "s"))
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert {path.name for path in tmp_path.glob("*-locks/*")} <= {"reserve"}


def stage_and_wait(url, pipe):
    with claimed(open_backend(url), "dead", header_line("dead")) as claim:
        claim.stage(header_line("dead"), [rows(0, 1)])
        pipe.send("staged")
        pipe.recv()


def test_staged_logs_are_swept_once_their_process_is_dead_and_not_before(backend, url):
    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=stage_and_wait, args=(url, theirs), daemon=True)
    process.start()
    assert ours.poll(30)
    create(backend, "s", rows(0, 1))
    assert row_counts(url)["logs"] == 2
    process.kill()
    process.join()
    for _ in range(100):  # A server takes a moment to notice.
        replace(backend, "s", rows(0, 1), discard_displaced=True)
        if row_counts(url)["logs"] == 1:
            break
    assert row_counts(url) == {"sessions": 1, "logs": 1, "headers": 1, "blocks": 1} | dict.fromkeys(
        ("tails", "checkpoints", "labels"), 0
    )


def test_a_forked_child_keeps_writing_after_its_parent_has_closed_the_store(backend, url):
    def child(pipe):
        held.release()
        with pytest.raises(SessionLockedError):
            backend.claim("held")
        append(backend, "s", rows(0, 1))
        pipe.send("wrote")
        pipe.recv()
        append(backend, "s", rows(1, 2))

    create(backend, "s")
    at = create(backend, "held", *bulky_blocks(2))
    ours, theirs = FORK.Pipe()
    with claimed(backend, "held") as held, backend.read("held") as reader:
        process = FORK.Process(target=child, args=(theirs,), daemon=True)
        process.start()
        assert ours.poll(30)
        held.append(rows(0, 1), at)
        assert b"".join(reader.blocks()) == b"".join(bulky_blocks(2))
    backend.close()
    ours.send("closed")
    process.join()
    assert process.exitcode == 0
    with closing(open_backend(url)) as again:
        assert body(again, "s") == rows(0, 2)


def test_eight_processes_racing_to_make_the_store_all_succeed(backend, url):
    def race(session_id):
        barrier.wait()
        with closing(open_backend(url)) as own:
            create(own, session_id, rows(0, 1, session_id))

    barrier = FORK.Barrier(8)
    processes = [FORK.Process(target=race, args=(session_id,), daemon=True) for session_id in "abcdefgh"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert [body(backend, session_id) for session_id in ids(backend)] == [rows(0, 1, text) for text in "abcdefgh"]
