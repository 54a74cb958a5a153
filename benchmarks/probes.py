"""What is timed. Each probe runs alone in a fresh process: `python -m benchmarks.probes RESULT_FILE NAME JSON_ARGS`.

A probe does its set-up, puts the work inside `with clock:`, and returns facts that show that the work was done.
What only some probes need is imported inside them, to keep it out of the others' peak memory.
"""

import importlib
import json
import os
import pkgutil
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import turnlog

Facts = dict[str, int]
SESSION = "appended"


class Clock:
    seconds = 0.0

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.seconds = time.perf_counter() - self._start


def restore(clock: Clock, url: str, session_id: str, decode_payloads: bool = False) -> Facts:
    finish_start_up(url)
    with clock, turnlog.open(url) as store:
        session = store.read(session_id)
        messages = session.messages()
        if decode_payloads:
            deque((event.data for event in session.events), maxlen=0)
    return {"events": len(session.events), "messages": len(messages)}


def read_unvalidated(clock: Clock, url: str, session_id: str) -> Facts:
    finish_start_up(url)
    with clock, turnlog.open(url) as store:
        session = store.read(session_id, validation="transformed")
    return {"events": len(session.events)}


def read_rows(clock: Clock, url: str, session_id: str) -> Facts:
    from turnlog.backends import open_backend
    from turnlog.format.chain import CHAIN

    finish_start_up(url)
    with clock, open_backend(url).read(session_id) as reader:
        deque(CHAIN.codec(reader.header).rows(reader.blocks()), maxlen=0)
    return {}


def read_blocks(clock: Clock, url: str, session_id: str) -> Facts:
    from turnlog.backends import open_backend

    finish_start_up(url)
    with clock, open_backend(url).read(session_id) as reader:
        deque(reader.blocks(), maxlen=0)
    return {}


def decompress(clock: Clock, path: str) -> Facts:
    import zstandard

    with clock, open(path, "rb") as log:
        plain = zstandard.ZstdDecompressor().stream_reader(log, read_across_frames=True)
        while plain.read(1 << 20):
            pass
    return {}


def list_sessions(clock: Clock, url: str) -> Facts:
    finish_start_up(url)
    with clock, turnlog.open(url) as store:
        infos = store.list()
    # The harness lists only these.
    return {"sessions": sum(info.status in ("current", "migration-required") for info in infos)}


def list_counting_queries(clock: Clock, url: str, session_id: str) -> Facts:
    """Count what SQLite itself is asked, whichever layer asks. The checks made once on connecting are left out."""
    import sqlite3

    statements: list[str] = []
    connect = sqlite3.connect

    def traced(*args: Any, **options: Any) -> sqlite3.Connection:
        connection: sqlite3.Connection = connect(*args, **options)
        connection.set_trace_callback(statements.append)
        return connection

    sqlite3.connect = sqlite3.dbapi2.connect = traced  # type: ignore[assignment]
    with turnlog.open(url) as store:
        store.stat(session_id)
        statements.clear()
        with clock:
            infos = store.list()
    queries = [text for text in statements if text.lstrip().upper().startswith(("SELECT", "WITH"))]
    return {"sessions": len(infos), "queries": len(queries)}


def append(clock: Clock, url: str, count: int, text: str, continued: str | None = None) -> Facts:
    with turnlog.open(url) as store, store.resume(continued) if continued else store.create(SESSION) as writer:
        writer.append("plugin:bench", {"text": text}, ignorable=True)  # The first may have to make the log.
        with clock:
            for _ in range(count):
                writer.append("plugin:bench", {"text": text}, ignorable=True)
    clock.seconds /= count
    return {}


def append_bare(clock: Clock, path: str, count: int, text: str) -> Facts:
    row = {"type": "plugin:bench", "seq": count, "time": time.time_ns() // 10**6, "data": {"text": text}}
    line = json.dumps(row | {"ignorable": True}).encode() + b"\n"
    with open(path, "ab", buffering=0) as log, clock:
        for _ in range(count):
            log.write(line)
            os.fdatasync(log.fileno())
    clock.seconds /= count
    return {}


def add_items(clock: Clock, url: str, count: int, text: str) -> Facts:
    from turnlog.adapters.openai_agents import TurnlogSession

    with turnlog.open(url) as store:
        return _add_items(clock, TurnlogSession(store, SESSION), count, text)


def add_items_to_sqlite_session(clock: Clock, path: str, count: int, text: str) -> Facts:
    import sqlite3

    from agents import SQLiteSession

    _add_items(clock, SQLiteSession(SESSION, path), count, text)
    # It leaves the sync level at SQLite's default, which depends on how SQLite was built.
    settings = sqlite3.connect(path).execute("SELECT * FROM pragma_journal_mode, pragma_synchronous").fetchone()
    if settings != ("wal", 2):
        raise SystemExit(f"SQLiteSession does not use WAL with full sync here, as turnlog does, but {settings}")
    return {}


def _add_items(clock: Clock, session: Any, count: int, text: str) -> Facts:
    import asyncio

    async def add() -> Facts:
        item = {"role": "user", "content": text}
        await session.add_items([item])  # A process's first call may read the log.
        with clock:
            for _ in range(count):
                await session.add_items([item])
        clock.seconds /= count
        return {"items": len(await session.get_items())}

    return asyncio.run(add())


def add_turns_of_items(clock: Clock, location: str, turns: int) -> Facts:
    """Two calls a turn, as the SDK's runner makes them."""
    import asyncio

    async def add() -> None:
        with _agents_session(location) as session, clock:
            for _ in range(turns):
                await session.add_items([{"role": "user", "content": "x" * 200}])
                await session.add_items(
                    [{"role": "assistant", "content": [{"type": "output_text", "text": "y" * 600}]}]
                )

    asyncio.run(add())
    return {}


def get_items(clock: Clock, location: str, limit: int, count: int, reopens: bool) -> Facts:
    import asyncio

    async def get() -> Facts:
        with _agents_session(location) as session:
            items = await session.get_items(limit)  # The first call connects, and imports what it needs.
            with clock:
                for _ in range(count):
                    with _agents_session(location) if reopens else nullcontext(session) as current:
                        items = await current.get_items(limit)
        clock.seconds /= count
        return {"items": len(items)}

    return asyncio.run(get())


@contextmanager
def _agents_session(location: str) -> Iterator[Any]:
    """Ours for a store's URL, and the SDK's own for the path of a file."""
    from agents import SQLiteSession

    from turnlog.adapters.openai_agents import TurnlogSession

    if "://" in location:
        with turnlog.open(location) as store:
            yield TurnlogSession(store, SESSION)
    else:
        with closing(SQLiteSession(SESSION, location)) as session:
            yield session


def command(clock: Clock, *arguments: str) -> Facts:
    from turnlog.cli import main

    try:
        with clock:
            main(arguments)
    except SystemExit as end:
        if end.code:
            raise
    return {}


def whole_command(clock: Clock, *arguments: str) -> Facts:
    """The command in a process of its own, start-up included."""
    import subprocess

    with clock:
        subprocess.run([sys.executable, "-m", "turnlog", *arguments], check=True)
    return {}


def finish_start_up(url: str) -> None:
    """Import what a read would import on first use. No store is touched, and nothing is decoded."""
    import turnlog.format

    for module in pkgutil.walk_packages(turnlog.format.__path__, "turnlog.format."):
        importlib.import_module(module.name)
    importlib.import_module("concurrent.futures.thread")
    turnlog.open(url).close()
    if url.startswith("sqlite:"):
        importlib.import_module("sqlalchemy.dialects.sqlite")
        importlib.import_module("sqlite3")


def _peak_mib() -> float:
    """`ru_maxrss` is carried over from the process that started this one; VmHWM begins afresh."""
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def main(probes: dict[str, Any]) -> None:
    """Run the probe that the command line names, and write its sample."""
    result_file, name, json_arguments = sys.argv[1:]
    timer = Clock()
    found = probes[name](timer, *json.loads(json_arguments))
    Path(result_file).write_text(json.dumps({"seconds": timer.seconds, "peak_mib": _peak_mib(), "facts": found}))


if __name__ == "__main__":
    main(globals())
