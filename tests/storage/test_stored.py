"""What an earlier version stored still opens, whole. The files in `stored/` never change."""

import asyncio
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import turnlog
from tests.support.logs import header_line, rows, saved_tails, stored, turn, types
from turnlog.adapters.openai_agents import TurnlogSession
from turnlog.backends import ForkPoint

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(params=["folder", "sqlite"])
def old(request, release, tmp_path):
    if request.param == "folder":
        location = shutil.copytree(release / "sessions", tmp_path / "sessions")
    else:
        with closing(sqlite3.connect(location := tmp_path / "sessions.db")) as database:
            database.executescript((release / "sessions.sql").read_text())
    with turnlog.open(location) as store:
        yield store


def test_sessions_backups_tails_and_metadata_are_all_there(old):
    assert [(outcome.status, outcome.id) for outcome in turnlog.verify(old)] == [
        ("ok", session_id) for session_id in ("chat", "claude.p.c", "fork", "s")
    ]
    assert (old.read("s").header.cwd, len(old.read("s").events)) == ("/new", 11)
    assert [(backup.version, backup.changed) for backup in old.backups("s")] == [(0, False), (4, False)]
    assert stored(old, "s", old.backups("s")[0].name) == header_line("s", 0) + rows(turn(1, version=0))
    assert saved_tails(old, "s") == [b'{"type":"tu']
    assert old.backend.stat("fork").fork == ForkPoint("s", 5)


def test_the_records_still_tell_which_rollback_is_safe(old):
    with pytest.raises(turnlog.WriteConflictError):
        old.rollback("s", old.backups("s")[0].name)
    old.rollback("s")
    with old.resume("s") as writer:
        writer.extend(turn(2))
    assert (old.read("s").header.cwd, types(old.read("s").events).count("turn/end")) == ("/work", 2)


def test_the_adapters_find_their_sessions(old):
    assert asyncio.run(TurnlogSession(old, "chat").get_items()) == [{"role": "user", "content": "hi"}]
    pytest.importorskip("claude_agent_sdk", reason="the Claude Agent SDK is not installed")
    from turnlog.adapters.claude import TurnlogSessionStore

    entries = asyncio.run(TurnlogSessionStore(old).load({"project_key": "p", "session_id": "c"}))
    assert entries == [{"type": "user", "uuid": "u"}]
