"""Another program's JSON Lines file is called that, and never a damaged log."""

import json

import pytest

from tests.cli.running import run
from turnlog.format.header import inspect_header

WHEN = "2026-01-01T00:00:00Z"
FOREIGN = {
    "Claude Code": {"type": "user", "uuid": "1", "sessionId": "s", "cwd": "/work", "version": "2.1.0"},
    "Claude Code, summary": {"type": "summary", "summary": "Tea", "leafUuid": "1"},
    "Codex": {"timestamp": WHEN, "type": "session_meta", "payload": {"id": "s"}},
    "Codex, early": {"id": "s", "timestamp": WHEN, "instructions": None},
    "pi": {"type": "session", "version": 3, "id": "s", "timestamp": WHEN, "cwd": "/work"},
    "pi, early": {"type": "session", "id": "s", "timestamp": WHEN, "cwd": "/work"},
    "pi, with a higher version than ours": {"type": "session", "version": 9, "id": "s", "timestamp": WHEN},
    "records with a version": {"kind": "header", "version": 7, "id": "s", "createdAt": 1},
    "records with only an id": {"id": 1},
    "arrays": [1, 2],
}
HEADER = {"type": "session", "version": 4, "id": "s", "createdAt": 1, "isSeeded": False, "delegationDepth": 0}
DAMAGED = {
    **{f"no {gone}": {key: value for key, value in HEADER.items() if key != gone} for gone in HEADER},
    "another type": HEADER | {"type": "sessiom"},
    "little left": {"type": "session", "id": "s"},
    "an event first": {"type": "turn/start", "seq": 0, "time": 1, "data": {"turn": 1}},
}


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b""])
@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_first_line_is_not_called_damage(name, end):
    reason = inspect_header(json.dumps(FOREIGN[name]).encode() + end).reason
    assert "not a session header" in reason
    assert "backup" not in reason


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_header_still_is(name):
    found = inspect_header(json.dumps(DAMAGED[name]).encode() + b"\n")
    assert (found.status, found.hint) == ("malformed", "Restore the log from a backup")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        *("ls {}", "show {}", "cat {}", "grep tea {}", "verify {}", "backups {} s", "copy {} out.db", "repair {}"),
        *("repair {} --apply", "upgrade {}", "fork {} s", "rollback {} s", "rm {} s --yes", "mv {} s --cwd /work"),
    ],
)
def test_every_verb_says_what_the_file_is(tmp_path, command):
    (tmp_path / "pi.jsonl").write_text(json.dumps(FOREIGN["pi"]) + "\n")
    said = run(*command.format("pi.jsonl").split(), status=2, cwd=tmp_path).stderr
    assert "not a session header" in said
    assert "from a backup" not in said


@pytest.mark.parametrize("command", ["ls pi", "ls pi -n 3", "verify pi", "copy pi out.db", "grep tea pi", "usage pi"])
def test_a_folder_of_foreign_files_is_not_an_empty_store(tmp_path, command):
    (project := tmp_path / "pi/--work--").mkdir(parents=True)
    (project / "1_s.jsonl").write_text(json.dumps(FOREIGN["pi"]) + "\n")
    said = run(*command.split(), status=2, cwd=tmp_path).stderr
    assert "1_s.jsonl" in said
    assert "other programs' transcripts" in said


def test_other_files_beside_the_projects_leave_a_store_empty(tmp_path):
    (tmp_path / "--work--").mkdir()
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("{}\n")
    assert run("verify", str(tmp_path)).stdout == "no sessions\n"
