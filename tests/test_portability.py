"""What must work alike on every system. `.ci/windows` runs this file on Windows builds of Python too."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import turnlog
from turnlog.backends import osfiles
from turnlog.cli import main

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "sessions"
ON_WINDOWS = sys.platform == "win32"


def say(writer, text):
    with writer, writer.turn() as turn:
        turn.user(text)


def said(store, session_id):
    messages = store.read(session_id).messages()
    return [message["content"][0]["text"] for message in messages if message["role"] == "user"]


def ids(store):
    return sorted(info.id for info in store.list())


@pytest.fixture
def folder_store(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}/sessions") as store:
        yield store


@pytest.mark.slow
@pytest.mark.parametrize("name", ["my sessions é", "sessions.db"])
def test_every_verb(tmp_path, name, capfdbinary, monkeypatch):
    store = tmp_path / name
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)  # The command would take over SIGTERM.

    def run(verb, *arguments):
        """In this process, since starting one takes seconds under Wine."""
        with pytest.raises(SystemExit) as end:
            main([verb, *map(str, arguments)])
        printed = capfdbinary.readouterr()
        assert end.value.code == 0, printed
        return printed.out

    def run_in_new_process(*arguments):
        return subprocess.check_output([sys.executable, "-m", "turnlog", *arguments], input=b"")

    def listed():
        return {each["id"]: each for each in map(json.loads, run("ls", store, "--json").splitlines())}

    assert b"7 copied" in run_in_new_process("copy", EXAMPLES, store, "--jobs", "2")
    assert run_in_new_process("cat", store, "dinner-v4") == next(EXAMPLES.glob("*/dinner-v4/*")).read_bytes()
    assert b"user" in run("show", store, "hello-v0")
    assert b"dinner-v4" in run("grep", ".", store, "dinner-v4")
    assert b"5 upgraded" in run("upgrade", store)
    assert len(json.loads(run("backups", store, "hello-v0", "--json"))["backups"]) == 1
    run("rollback", store, "hello-v0")
    run("fork", store, "dinner-v4", "--id", "second-try")
    run("mv", store, "dinner-v4", "--cwd", tmp_path / "cookbook")
    run("repair", store, "--apply")
    run("rm", store, "review-v3", "--yes")
    run("rm", store, "units-v1", "--backups", "--yes")
    run("verify", store)
    run("copy", store, tmp_path / "out.zip", "dinner-v4")
    assert run("show", tmp_path / "out.zip") and b"1 unchanged" in run("copy", store, tmp_path / "out.zip", "dinner-v4")
    sessions = listed()
    assert sorted(sessions) == ["dinner-fork", "dinner-v4", "hello-v0", "second-try", "translate-v2", "units-v1"]
    assert sessions["hello-v0"]["stored_version"] == 0
    assert sessions["dinner-v4"]["header"]["cwd"] == str(tmp_path / "cookbook")


def test_repair_moves_a_misplaced_session_home(folder_store, tmp_path):
    say(folder_store.create("s", cwd="/work"), "hello")
    os.rename(tmp_path / "sessions/--work--", tmp_path / "sessions/--elsewhere--")
    assert turnlog.repair(folder_store, apply=True).ok
    assert (tmp_path / "sessions/--work--/s").is_dir() and said(folder_store, "s") == ["hello"]


def test_a_log_is_rewritten_beside_a_reader(folder_store):
    say(folder_store.create("s"), "hello")
    log = Path(folder_store.stat("s").location)
    original = log.read_bytes()
    log.write_bytes(b"\xef\xbb\xbf" + original)  # The harness refuses a byte-order mark, so `upgrade` rewrites it.
    with folder_store._backend.read("s") as reader:
        assert turnlog.upgrade(folder_store)["s"].status == "upgraded"
        assert b"".join(reader.blocks()) == original.partition(b"\n")[2]
    assert log.read_bytes() == original and len(folder_store.backups("s")) == 1


def test_a_session_is_deleted_beside_a_reader_and_its_id_used_again(store, tmp_path):
    say(store.create("s"), "first")
    with store._backend.read("s"):
        store.delete("s")
        assert ids(store) == []
        say(store.create("s"), "second")
    assert said(store, "s") == ["second"]
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.skipif(not ON_WINDOWS, reason="only Windows cannot rename a folder with an open file in it")
def test_a_move_beside_a_reader_is_refused_before_anything_changes(folder_store):
    say(folder_store.create("s", cwd="/old"), "hello")
    before = folder_store.stat("s")
    with folder_store._backend.read("s"), pytest.raises(turnlog.BackendError, match=r"session\.v4\.jsonl"):
        folder_store.move("s", "/new")
    assert folder_store.stat("s") == before
    folder_store.move("s", "/new")
    assert folder_store.stat("s").header.cwd == "/new"


@pytest.mark.parametrize("session_id", ["what?", "a|b", "a:b", "*", "con", "NUL", "aux.1", "end.", "a b "])
def test_an_id_that_windows_would_not_take_for_a_name(store, session_id):
    say(store.create("other"), "not this one")
    with pytest.raises(turnlog.SessionNotFoundError):
        store.read(session_id)
    say(store.create(session_id), "hello")
    assert (ids(store), said(store, session_id)) == (sorted(["other", session_id]), ["hello"])
    store.delete(session_id)
    assert ids(store) == ["other"]


@pytest.mark.parametrize("cwd", ["/same", "/other"])
def test_ids_that_differ_only_in_case_are_never_taken_for_each_other(folder_store, tmp_path, cwd):
    say(folder_store.create("chat", cwd="/same"), "lower")
    for call in (folder_store.read, folder_store.resume, folder_store.delete):
        with pytest.raises(turnlog.SessionNotFoundError):
            call("Chat")
    if osfiles.ignores_case(str(tmp_path)):
        with pytest.raises(turnlog.InvalidEventError, match="differs only in case from that of the session 'chat'"):
            say(folder_store.create("Chat", cwd=cwd), "upper")
        folder_store.delete("chat")
    say(folder_store.create("Chat", cwd=cwd), "upper")
    assert said(folder_store, "Chat") == ["upper"] and turnlog.verify(folder_store).ok


def test_paths_past_260_characters(store):
    session_id = "i" * 255
    say(store.create(session_id, cwd="/" + "p" * 300), "hello")
    store.move(session_id, "/" + "q" * 300)
    say(store.resume(session_id), "again")
    assert said(store, session_id) == ["hello", "again"]
    store.delete(session_id)
    assert ids(store) == []
    with pytest.raises(turnlog.SessionNotFoundError):
        store.read("i" * 300)


@pytest.mark.parametrize("scheme", ["file", "jsonl"])
def test_a_file_url_as_a_browser_writes_it(folder_store, tmp_path, scheme):
    say(folder_store.create("s"), "hello")
    with turnlog.open((tmp_path / "sessions").as_uri().replace("file", scheme, 1)) as store:
        assert ids(store) == ["s"]


def test_the_users_own_config_file_is_used(tmp_path, monkeypatch):
    (tmp_path / "turnlog.toml").write_text(f"stores.examples = '{EXAMPLES}'")
    monkeypatch.chdir(tmp_path)
    with turnlog.open("@examples") as store:
        assert len(store.list()) == 7
