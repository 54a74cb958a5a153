"""The harness's retired SQLite store, read as v0 logs."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
import zstandard

from tests.support.sql import files_in, without_write_access
from turnlog.backends.contract import children_of
from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import body, ids, revision
from turnlog.format.errors import (
    ConfigError,
    CorruptLogError,
    SessionNotFoundError,
    UnsupportedFormatError,
    WriteConflictError,
)

TABLES = """
    PRAGMA journal_mode = WAL;
    PRAGMA application_id = 0x44534850;
    CREATE TABLE sessions (id PRIMARY KEY, version, created_at, cwd, parent_session, seed_length, origin,
                           delegation_depth, agent_preset, incarnation, revision);
    CREATE TABLE events (session_id, seq, type, time, data, source_event_seqs, surface_op, ignorable,
                         PRIMARY KEY (session_id, seq));
    INSERT INTO sessions VALUES ('s', 0, 5, NULL, NULL, NULL, NULL, NULL, NULL, 'first', 1);
"""


class OldStore:
    """Writes as the retired backend did."""

    def __init__(self, path):
        self.path = path
        self.connection = sqlite3.connect(path, isolation_level=None)
        self.connection.executescript(f"{TABLES} PRAGMA user_version = 17")
        self.run = self.connection.execute

    def add(self, seq, data="{}", sources=None, surface_op=None, ignorable=None, type="x"):
        self.run(
            "INSERT INTO events VALUES ('s', ?, ?, 9, ?, ?, ?, ?)", (seq, type, data, sources, surface_op, ignorable)
        )
        self.run("UPDATE sessions SET revision = revision + 1")

    def open(self):
        return open_backend(str(self.path))


@pytest.fixture
def old(tmp_path):
    store = OldStore(tmp_path / "sessions.db")
    with closing(store.connection):
        yield store


def line(seq, rest='"data":{}'):
    return f'{{"type":"x","seq":{seq},"time":9,{rest}}}\n'.encode()


def test_columns_become_the_header_line(old):
    old.run("INSERT INTO sessions VALUES ('c', 0, 6, '/w', 's', 0, 'subagent', 1, 'preset', 'second', 1)")
    old.run("INSERT INTO sessions VALUES ('fork', 0, 6, '/w', 's', 0, NULL, 0, NULL, 'third', 1)")
    backend = old.open()
    assert ids(backend) == ["c", "fork", "s"]
    assert children_of(backend, "s") == [backend.stat("c")]
    with backend.read("s") as bare, backend.read("c") as full:
        assert bare.header_line == b'{"type":"session","version":0,"id":"s","createdAt":5,"delegationDepth":0}\n'
        assert full.header_line == (
            b'{"type":"session","version":0,"id":"c","createdAt":6,"cwd":"/w","parentSession":"s","seedLength":0,'
            b'"origin":"subagent","delegationDepth":1,"agentPreset":"preset"}\n'
        )
        assert list(bare.blocks()) == []


def test_rows_of_schema_15(old):
    old.run("PRAGMA user_version = 15")
    old.add(0, '{"b":1.50,\n"a":"\\ud83d"}', "[2,1]", '"append"')
    old.add(1, ignorable=1)
    old.add(2, ignorable=0)
    assert body(old.open(), "s") == b"".join(
        [
            line(0, '"data":{"b":1.50, "a":"\\ud83d"},"sourceEventSeqs":[2,1],"surfaceOp":"append"'),
            line(1, '"data":{},"ignorable":true'),
            line(2),
        ]
    )


def test_rows_of_schema_17(old):
    run = '{"turn":1,"step":1,"index":0,"dt":[1,1],"texts":["a","b","c"]}'
    old.add(0, run, ignorable=0, type="text-chunks")
    old.add(3, zstandard.compress(b'"packed"'), b"")
    old.add(4, "{}", bytes([0xAC, 0x02, 0x02, 0x05, 0x00]), '{"op":"replace","start":1,"end":2}', 1)
    replacement = '"sourceEventSeqs":[300,301,298,298],"surfaceOp":{"op":"replace","start":1,"end":2},"ignorable":true'
    assert body(old.open(), "s") == b"".join(
        [
            f'{{"type":"text-chunks","seq0":0,"time0":9,"data":{run}}}\n'.encode(),
            line(3, '"data":"packed","sourceEventSeqs":[]'),
            line(4, f'"data":{{}},{replacement}'),
        ]
    )


def test_a_long_session_streams_in_blocks_from_a_snapshot(old):
    text = json.dumps("x" * 4000)
    old.run("BEGIN")
    for seq in range(600):
        old.add(seq, text)
    old.run("COMMIT")
    with old.open().read("s") as reader:
        old.run("DELETE FROM events")
        blocks = list(reader.blocks())
    assert (len(blocks), b"".join(blocks)) == (3, b"".join(line(seq, f'"data":{text}') for seq in range(600)))


UNDECODABLE = {
    "not JSON": {"data": '{"cut'},
    "further members": {"data": '{},"ignorable":true'},
    "not zstd": {"data": b"garbage"},
    "cut frame": {"data": zstandard.compress(b"12345")[:-2]},
    "cut sources": {"data": "[1]", "sources": b"\x01\x80"},
    "endless sources": {"data": "[1]", "sources": b"\xff" * 100 + b"\x01"},
    "bad surface operation": {"data": "[1]", "surface_op": "append"},
}


@pytest.mark.parametrize("kind", UNDECODABLE)
def test_an_undecodable_row_is_a_torn_tail_at_the_end_and_corrupt_before_it(old, kind):
    data = UNDECODABLE[kind]["data"]
    old.add(0)
    old.add(1, **UNDECODABLE[kind])
    with old.open().read("s") as reader:
        assert list(reader.blocks()) == [line(0)]
        assert reader.torn_tail.endswith(data if type(data) is bytes else data.encode())
    old.add(2)
    found = []
    with old.open().read("s") as reader, pytest.raises(CorruptLogError, match=r"'s'.*row at seq 1 is damaged"):
        found.extend(reader.blocks())
    assert found == [line(0)]


def test_a_bomb_is_refused_at_the_row_limit(old):
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    old.add(0, b"".join(compressor.compress(bytes(1 << 20)) for _ in range(512)) + compressor.flush())
    with pytest.raises(UnsupportedFormatError, match="128 MiB"):
        body(old.open(), "s")


def test_a_newer_log_is_refused_before_its_rows_are_decoded(old):
    old.run("UPDATE sessions SET version = 5")
    old.add(0, b"garbage")
    assert old.open().stat("s").inspection.status == "unsupported"
    with pytest.raises(UnsupportedFormatError, match=r"v5.*newer"):
        old.open().read("s")


@pytest.mark.parametrize(("schema", "gap"), [(14, "older harness"), (16, "no released"), (18, "newer harness")])
def test_other_schemas_are_refused_with_the_direction_of_the_gap(old, schema, gap):
    old.run(f"PRAGMA user_version = {schema}")
    for use in (old.open().list, lambda: old.open().read("s")):
        with pytest.raises(UnsupportedFormatError, match=f"schema {schema}.*15 and 17.*{gap}"):
            use()


def test_the_revision_follows_the_session(old):
    backend = old.open()
    revisions = [revision(backend, "s")]
    for seq in range(2):
        old.add(seq)
        revisions.append(revision(backend, "s"))
    assert [body(backend, "s", after=at) for at in revisions] == [line(0) + line(1), line(1), b""]
    old.run("UPDATE events SET data = '[]' WHERE seq = 1")
    assert revision(backend, "s") not in revisions
    assert body(backend, "s", after=revisions[1]) == line(1, '"data":[]')
    with pytest.raises(WriteConflictError):
        backend.read("s", after=revisions[2])
    old.run("UPDATE sessions SET incarnation = 'made again'")
    for stale in (*revisions, "nonsense"):
        with pytest.raises(WriteConflictError):
            backend.read("s", after=stale)


def test_what_is_not_there_is_not_found(old):
    backend = old.open()
    for session_id in ("absent", "s\0", "\ud83d"):
        assert children_of(backend, session_id) == []
        for look in (backend.stat, backend.read):
            with pytest.raises(SessionNotFoundError):
                look(session_id)
    with pytest.raises(SessionNotFoundError):
        backend.read("s", backup="any")


def test_the_file_is_never_written_to(old):
    old.add(0)
    old.connection.close()
    before = files_in(old.path.parent)
    backend = old.open()
    assert body(backend, "s") == line(0)
    with pytest.raises(ConfigError, match="Copy it elsewhere"):
        backend.claim("s")
    assert files_in(old.path.parent) == before


def test_rows_that_a_crash_left_in_the_wal_are_read_and_left_there(old, tmp_path_factory):
    def read(folder):
        return body(open_backend(str(folder / "sessions.db")), "s")

    old.add(0)
    crashed = tmp_path_factory.mktemp("crashed")
    for suffix in ("", "-wal"):
        shutil.copy(f"{old.path}{suffix}", crashed)
    before = files_in(crashed)
    assert without_write_access(crashed, read) == read(crashed) == line(0)
    assert before.items() <= files_in(crashed).items()


def events(content):
    """Each row, with a packed one taken apart: the two stores cut runs at different places."""
    for row in map(json.loads, content.splitlines()):
        if "seq0" not in row:
            yield row
            continue
        data, time = row["data"], row["time0"]
        for k, (gap, text) in enumerate(zip([0, *data["dt"]], data.get("texts", data.get("args")), strict=True)):
            time += gap
            chunk = {"type": row["type"].replace("chunks", "delta"), "index": data["index"]}
            chunk |= {key: data[key] for key in ("id", "name") if key in data}
            chunk["text" if "texts" in data else "argumentsDelta"] = text
            payload = {"turn": data["turn"], "step": data["step"], "chunk": chunk}
            yield {"type": "assistant/chunk", "seq": row["seq0"] + k, "time": time, "data": payload}


@pytest.mark.parametrize("name", ["sessions.db", "sessions-schema15.db"])
def test_the_harness_databases_equal_their_jsonl_twins(corpus, name):
    backend = open_backend(str(corpus / "retired-sqlite" / name))
    twins = {path.parent.name: path.read_bytes() for path in corpus.glob("retired-sqlite/jsonl/*/*/session.jsonl")}
    assert ids(backend) == sorted(twins)
    for session_id, twin in twins.items():
        header, _, content = twin.partition(b"\n")
        with backend.read(session_id) as reader:
            assert reader.header_line == header + b"\n"
            assert list(events(b"".join(reader.blocks()))) == list(events(content))
