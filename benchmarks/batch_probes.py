"""What is timed of jobs in large stores. As in `probes`, each runs alone in a fresh process."""

import json
import os
import random
import shutil
import sqlite3
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import turnlog
from benchmarks import probes
from benchmarks.probes import Clock, Facts
from benchmarks.proxy import Proxy
from benchmarks.service_probes import _text

ABSENT = "sk-live-4f9a7c"  # In no log.
REAL_SESSIONS = 40  # Of a database from `fill_database`. Each of ten users has four.
_PROJECTS = 20
_REPEATS = 9


def fill_chats(clock: Clock, url: str, count: int, users: int) -> Facts:
    """Chats of three turns, in 20 projects."""
    with turnlog.open(url) as store:
        for number in range(count):
            labels = {"user": str(number % users)}
            with store.create(f"chat-{number:06}", cwd=f"/work/{number % _PROJECTS}", labels=labels) as writer:
                for _ in range(3):
                    with writer.turn() as turn:
                        turn.user(_text(30))
                        turn.assistant(_text(120))
    return {}


def fill_folder(clock: Clock, folder: str, count: int) -> Facts:
    """A chat in each project, and copies of their files, since making each would take minutes. A user has 40."""
    import zstandard

    fill_chats(clock, folder, _PROJECTS, 1)
    originals = sorted(Path(folder).glob("*/chat-*"), key=lambda path: path.name)
    for number in range(_PROJECTS, count):
        original = originals[number % _PROJECTS]
        copy = shutil.copytree(original, original.with_name(f"chat-{number:06}"))
        log, header_frame = copy / "session.v4.jsonl.zstd", zstandard.ZstdDecompressor().decompressobj()
        header = header_frame.decompress(log.read_bytes()).replace(original.name.encode(), copy.name.encode())
        log.write_bytes(zstandard.ZstdCompressor(write_checksum=True).compress(header) + header_frame.unused_data)
        (copy / "turnlog.labels").write_text(json.dumps({"labels": {"user": str(number % max(count // 40, 8))}}))
    with turnlog.open(folder) as store:
        _job("verify", store, store, ids=[f"chat-{count - 1:06}"])
    return {}


def _job(name: str, store: turnlog.Store, other: turnlog.Store, **which: Any) -> int:
    jobs: dict[str, Callable[[], turnlog.Report]] = {
        "copy in": lambda: turnlog.copy(other, store, **which),
        "copy out": lambda: turnlog.copy(store, other, **which),
        "verify": lambda: turnlog.verify(store, **which),
        "grep": lambda: turnlog.search(store, ABSENT, fixed=True, **which),
        "rm --dry-run": lambda: turnlog.delete(store, dry_run=True, **{"ids": None, **which}),
    }
    report = jobs[name]()
    assert report.ok, report.failures[0]
    return len(report)


def job_over_network(clock: Clock, name: str, url: str, folder: str, delay_ms: float) -> Facts:
    """The round trips include connecting, and making the tables."""
    with Proxy(url, delay_ms) as proxy, turnlog.open(proxy.url) as store, turnlog.open(folder) as other:
        with proxy.counting() as counted, clock:
            sessions = _job(name, store, other)
        return {"sessions": sessions, f"round trips of {name}": counted["round_trips"]}


def stream_blocks(clock: Clock, url: str, delay_ms: float) -> Facts:
    """The floor: all stored bytes in one query, unchecked."""
    import psycopg

    with Proxy(url, delay_ms) as proxy, clock, psycopg.connect(proxy.url) as connection:
        blocks = connection.execute("SELECT log_id, data FROM turnlog_blocks", binary=True).fetchall()
    return {"sessions": len({log_id for log_id, _ in blocks})}


def fill_database(clock: Clock, url: str, count: int) -> Facts:
    """Real chats, and older copies of one more. Those are inserted as rows, since making each would take minutes."""
    labels = {"user": "other"}
    with turnlog.open(url) as store, store.create("other-000000", labels=labels) as writer, writer.turn() as turn:
        turn.user(_text(30))
    is_sqlite = url.startswith("sqlite:")
    if not is_sqlite:
        import psycopg
    connection: Any = sqlite3.connect(url.removeprefix("sqlite:///")) if is_sqlite else psycopg.connect(url)
    with closing(connection):
        template = {}
        for table in ("sessions", "logs", "headers", "blocks", "labels"):
            cursor = connection.execute(f"SELECT * FROM turnlog_{table}")
            template[table] = [dict(zip([each[0] for each in cursor.description], row, strict=True)) for row in cursor]
        template["blocks"].sort(key=lambda block: block["plain_end"])
        copies = [_copy_of(template, number) for number in range(1, count - REAL_SESSIONS)]
        for table, (first, *_) in template.items():
            rows, columns = (tuple(row.values()) for each in copies for row in each[table]), ", ".join(first)
            if is_sqlite:
                connection.executemany(f"INSERT INTO turnlog_{table} VALUES ({', '.join('?' * len(first))})", rows)
                continue
            with connection.cursor().copy(f"COPY turnlog_{table} ({columns}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
        connection.commit()
    fill_chats(clock, url, REAL_SESSIONS, 10)
    with turnlog.open(url) as store:
        _job("verify", store, store, ids=["other-000001"])
    return {}


def _copy_of(template: dict[str, list[dict[str, Any]]], number: int) -> dict[str, list[dict[str, Any]]]:
    session_id = f"other-{number:06}"
    line = template["headers"][0]["line"].replace(b"other-000000", session_id.encode())
    own = {"id": session_id, "session_key": session_id, "sort_id": session_id.encode(), "line": line}
    own |= {"log_id": random.getrandbits(63), "last_active": number}
    rows = {
        table: [{name: own.get(name, value) for name, value in row.items()} for row in rows]
        for table, rows in template.items()
    }
    checksum = zlib.crc32(line)
    for block in rows["blocks"]:
        block["checksum"] = rows["logs"][0]["checksum"] = checksum = zlib.crc32(block["data"], checksum)
    return rows


def _median(clock: Clock, calls: Iterator[Callable[[], int]]) -> Facts:
    """The first call only warms up."""
    next(calls)()
    times = []
    for call in calls:
        with clock:
            sessions = call()
        times.append(clock.seconds)
    clock.seconds = statistics.median(times)
    return {"sessions": sessions}


def named_job(clock: Clock, name: str, url: str, by_label: bool) -> Facts:
    which = {"where": turnlog.Filter(labels={"user": "7"})} if by_label else {"ids": ["chat-000007"]}

    def call() -> int:
        with turnlog.open(f"memory://{os.urandom(8).hex()}") as other:
            return _job(name, store, other, **which)

    with turnlog.open(url) as store:
        _median(clock, iter([call] * (_REPEATS + 1)))
    return {}


def delete_with_attachment(clock: Clock, folder: str) -> Facts:
    """The first delete reads every log, and is not timed."""

    with turnlog.open(folder) as store:
        ids = []
        for _ in range(_REPEATS + 1):
            with store.create(cwd="/work/0") as writer, writer.turn() as turn:
                turn.user([writer.attach(os.urandom(1000), name="notes.bin")])
            ids.append(writer.id)
        time.sleep(0.1)  # A folder's times count only once they are older than a tick of the clock.
        _median(clock, (lambda each=each: len(store.delete(each)) for each in ids))
    return {}


def find_by_label(clock: Clock, folder: str) -> Facts:
    with turnlog.open(folder) as store:
        where = turnlog.Filter(labels={"user": "7"})
        assert _median(clock, iter([lambda: len(store.find(where, limit=20))] * 4))["sessions"]
    return {}


def touch_each(clock: Clock, folder: str, name: str) -> Facts:
    """The floors: `stat` every log, or read every file of labels."""

    def read(path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def touch_all() -> int:
        projects = (project for project in os.scandir(folder) if project.name.startswith("--"))
        return len([touch(f"{session.path}/{name}") for project in projects for session in os.scandir(project)])

    touch = read if name == "turnlog.labels" else os.stat
    return _median(clock, iter([touch_all] * (_REPEATS + 1)))


if __name__ == "__main__":
    probes.main(globals())
