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
from turnlog.conversation import register_mapping

STORED = Path(__file__).with_name("stored")


def open_sample(name, kind, tmp_path):
    if kind == "folder":
        location = shutil.copytree(STORED / name / "sessions", tmp_path / "sessions")
    else:
        with closing(sqlite3.connect(location := tmp_path / "sessions.db")) as database:
            database.executescript((STORED / name / "sessions.sql").read_text(encoding="utf-8"))
    return turnlog.open(location)


@pytest.fixture(params=["folder", "sqlite"])
def old(request, tmp_path):
    with open_sample("0.1.0", request.param, tmp_path) as store:
        yield store


@pytest.fixture(params=["folder", "sqlite"])
def labelled(request, tmp_path):
    with open_sample("checkpoints-and-labels", request.param, tmp_path) as store:
        yield store


def test_sessions_backups_tails_and_metadata_are_all_there(old):
    assert [(outcome.status, outcome.id) for outcome in turnlog.verify(old)] == [
        ("ok", session_id) for session_id in ("chat", "claude.p.c", "fork", "s")
    ]
    assert (old.read("s").header.cwd, len(old.read("s").events)) == ("/new", 11)
    assert [(backup.version, backup.changed) for backup in old.backups("s")] == [(0, False), (4, False)]
    assert stored(old, "s", old.backups("s")[0].name) == header_line("s", 0) + rows(turn(1, version=0))
    assert saved_tails(old, "s") == [b'{"type":"tu']
    assert old._backend.stat("fork").fork == ForkPoint("s", 5)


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


def test_a_session_with_a_checkpoint_and_labels_is_found_read_and_continued(labelled):
    [found] = labelled.find(turnlog.Filter(labels={"user": "7"}))
    assert (found.id, found.title, found.last_active) == ("long", "Café", 3000)
    messages = labelled.messages("long")
    assert (len(messages), messages) == (27, labelled.read("long").messages())
    with labelled.resume("long") as writer:
        writer.extend(turn(17))
    assert labelled.messages("long") == labelled.read("long").messages()
    assert turnlog.verify(labelled).totals == {"ok": 3}


@pytest.mark.parametrize("later_mappings", [0, 1, 2])
@pytest.mark.parametrize("sample", ["checkpoints-and-labels", "checkpoint-2"])
def test_a_stored_checkpoint_outlasts_new_mappings(sample, later_mappings, tmp_path, whole_reads, mapping):
    for number in range(later_mappings):
        register_mapping(mapping(f"acme/{number}"))
    # Only in a database: a folder's checkpoint is tied to the very file, and so does not apply to a copy.
    with open_sample(sample, "sqlite", tmp_path) as store:
        read_whole = whole_reads(store)
        assert store.cursor("long").next_seq == 150
        assert read_whole == []
        assert store.messages("long") == store.read("long").messages()


def test_the_manifest_still_tells_that_a_backup_was_rescued(labelled):
    assert labelled.repair("rescued").status == "sound"
    assert turnlog.free_backups(labelled, ["rescued"]).totals == {"freed": 1}


def test_the_manifest_still_tells_which_labels_came_from_the_source(labelled, folder):
    turnlog.copy(labelled, folder, ["long"])
    folder.label("long", {"user": None})
    labelled.label("long", {"own": "1"})
    turnlog.copy(folder, labelled)
    assert labelled._backend.stat("long").labels == {"title": "Café", "own": "1"}


def test_the_manifest_still_tells_of_erasures_and_of_copied_labels(tmp_path):
    root = shutil.copytree(STORED / "erasures", tmp_path / "erasures")
    with turnlog.open(root / "sessions") as store, turnlog.open(root / "mirror") as mirror:
        store.label("redacted", {"title": None, "user": None})
        assert turnlog.copy(mirror, store).totals == {"ahead": 2}
        assert turnlog.copy(store, mirror).totals == {"updated": 2}
        assert turnlog.search(mirror, "hunter2", backups=True).totals == {"no-match": 2}
        assert mirror.summary("redacted").labels == {}
