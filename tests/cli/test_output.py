"""What reaches a terminal, a pipe and an error message."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest

import turnlog
from tests.cli.running import (
    EXAMPLES,
    environment,
    objects,
    on_terminal,
    run,
    started,
    user_message,
    write_log,
)
from turnlog.cli import VERBS

NASTY = "a\x1b[2J\x07\r\x7f\x9b\u202e\u2066\u2028汤\nforged\tcell"
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e\u2066\u2028]")
COLOUR = re.compile(r"\x1b\[\d+m")


@pytest.fixture
def nasty(tmp_path):
    write_log(tmp_path / "s", NASTY, [("user/message", user_message(NASTY + "\0\ud83d"))], cwd="/" + NASTY)
    return tmp_path / "s"


@pytest.mark.slow
def test_no_verb_lets_a_log_steer_the_terminal(nasty, tmp_path):
    for arguments in (
        ["ls", nasty],
        ["show", nasty, NASTY],
        ["grep", "forged", nasty],
        ["verify", nasty],
        ["copy", nasty, tmp_path / "t.db"],
        ["mv", nasty, NASTY, "--cwd", "/new"],
        ["backups", nasty],
        ["rollback", nasty, NASTY],
        ["fork", nasty, NASTY, "--id", NASTY + "2"],
        ["rm", nasty, NASTY, "--yes"],
    ):
        status = int(arguments[0] == "verify")  # The log lacks a system message, which `verify` minds.
        sent = COLOUR.sub("", on_terminal(*arguments, streams=["stdout"], status=status, COLUMNS="400"))
        assert r"a\x1b[2J\x07\r\x7f\x9b\u202e\u2066\u2028汤\nforged" in sent
        assert not CONTROL.search(sent) and "\nforged" not in sent


def test_an_id_or_a_path_cannot_forge_a_row(nasty):
    text = run("ls", nasty).stdout
    assert text.count("\n") == 3 and "\t" not in text


@pytest.mark.slow
def test_json_on_a_terminal_is_harmless_and_has_the_same_value(nasty):
    with turnlog.open(nasty) as store:
        session = store.read(NASTY)
    with open(session.location, "ab") as log:
        log.write(b'{"type":"plan/mode",\t"seq":1,\r"time":1,"data":{}}\r\n')
    printed = on_terminal("cat", nasty, NASTY)
    shown = on_terminal("show", nasty, NASTY, "--json")
    assert not CONTROL.search(printed + shown)
    rows = [json.loads(line) for line in printed.splitlines()]
    assert (rows[0]["id"], rows[1], rows[2]["seq"]) == (NASTY, session.events[0].to_dict(), 1)
    assert json.loads(shown)["messages"] == session.messages()


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["ls", NASTY], ["ls", "--" + NASTY], ["cat", EXAMPLES, "a", NASTY]])
def test_error_messages_are_escaped_too(arguments):
    sent = on_terminal(*arguments, status=2)
    assert r"\x1b[2J" in sent and not CONTROL.search(sent)


@pytest.mark.slow
def test_output_that_is_not_utf8_gets_escapes(tmp_path):
    write_log(tmp_path, "汤🙂\udc80", [("user/message", user_message("汤🙂"))])
    assert r"\u6c64\U0001f642\udc80" in run("ls", tmp_path, PYTHONIOENCODING="ascii").stdout
    assert list(objects("verify", tmp_path, status=1, PYTHONIOENCODING="latin-1")) == ["汤🙂\udc80"]
    assert list(objects("ls", tmp_path)) == ["汤🙂\udc80"]


@pytest.mark.slow
def test_the_progress_bar_is_drawn_on_a_terminal(tmp_path):
    sent = on_terminal("copy", EXAMPLES, tmp_path / "s", streams=["stderr"])
    assert "Copying" in sent and "7/7" in sent and "copied" not in sent


@pytest.mark.slow
def test_heavy_libraries_are_not_loaded_for_a_folder_and_a_pipe():
    loaded = set(re.findall(r"\| +(\w+)", run("verify", EXAMPLES, PYTHONPROFILEIMPORTTIME="1").stderr))
    assert "click" in loaded and not loaded & {"rich", "sqlalchemy", "fsspec", "multiprocessing"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["cat", EXAMPLES, "hello-v0"], 0),
        (["show", EXAMPLES, "hello-v0"], 0),
        (["ls", EXAMPLES, "--json"], 0),
        (["ls", EXAMPLES, "nope"], 1),
        (["verify", EXAMPLES, "nope"], 1),
        (["copy", EXAMPLES, "mirror", "--follow"], 0),
        (["--help"], 1),
    ],
)
def test_a_closed_pipe_is_quiet_and_hides_no_failure(arguments, status, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with started(*arguments, stdout=writer, cwd=tmp_path) as process:
        os.close(writer)
        complaints = [line for line in process.stderr if b"nope" not in line]
        assert (complaints, process.wait()) == ([], status)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("verb", ["cat", "ls"])
def test_output_that_cannot_be_written_is_an_error(verb):
    with open("/dev/full", "wb") as full, started(verb, EXAMPLES, "hello-v0", stdout=full) as process:
        assert (process.stderr.read(), process.wait()) == (b"turnlog: [Errno 28] No space left on device\n", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Usage:"),
        (["ls"], "no store is configured"),
        (["ls", "missing"], "missing"),
        (["ls", "nope://x"], "unknown scheme"),
        (["copy", "missing", "new"], "missing"),
        (["copy", EXAMPLES, EXAMPLES], "the same store"),
        (["copy", EXAMPLES, "new", "--follow", "--dry-run"], "--dry-run"),
        (["copy", EXAMPLES, "new", "--follow", "--interval", "0"], "more than 0"),
        (["copy", EXAMPLES, "new", "--interval", "5"], "needs --follow"),
        (["copy", "missing", "new", "--follow"], "missing"),
        (["ls", EXAMPLES, "--older-than", "30"], "such as"),
        (["ls", EXAMPLES, "--older-than", "9" * 400 + "d"], "100 years"),
        (["verify", EXAMPLES, "--jobs", "0"], "--jobs"),
        (["mv", "missing", "--cwd", "/new"], "--project"),
        (["mv", "missing", "s", "--cwd", "relative"], "absolute"),
    ],
)
def test_wrong_usage_exits_2_and_makes_nothing(arguments, message, tmp_path):
    done = run(*arguments, status=2, cwd=tmp_path)
    assert message in done.stderr and done.stdout == "" and not list(tmp_path.iterdir())


SECRET = "nope://user:hunter2'\\\"x@127.0.0.1/db"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([SECRET], 2),
        (["ls", SECRET], 2),
        (["cat", EXAMPLES, "s", SECRET], 2),
        (["verify", f"--jobs={SECRET}"], 2),
        (["verify", EXAMPLES, SECRET], 1),
        (["verify", EXAMPLES, SECRET, "--json"], 1),
        (["show", EXAMPLES, SECRET], 1),
    ],
)
def test_a_password_is_not_repeated_wherever_it_was_put(arguments, status):
    done = run(*arguments, status=status)
    assert "hunter2" not in done.stdout + done.stderr
    assert "nope://" in done.stdout + done.stderr


@pytest.mark.slow
def test_the_package_runs_as_a_module_and_tells_its_version():
    def printed(pure_python):
        env = environment() | {"TURNLOG_PURE_PYTHON": pure_python}
        return subprocess.check_output([sys.executable, "-m", "turnlog", "--version"], env=env, text=True)

    by_default = "with the compiled module" if find_spec("turnlog.format._scanner") else "pure Python"
    assert printed("") == f"turnlog {version('turnlog')} ({by_default})\n"
    assert printed("1") == f"turnlog {version('turnlog')} (pure Python)\n"


@pytest.mark.parametrize("verb", VERBS, ids=lambda verb: verb.name)
def test_each_help_has_an_example_that_parses(verb):
    examples = re.findall(rf"^ +turnlog {verb.name} ([^|\n]*)", verb.help, re.MULTILINE)
    assert examples
    for example in examples:
        verb.make_context(verb.name, example.split())
