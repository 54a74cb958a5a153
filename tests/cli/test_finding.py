"""Finding and reading a conversation as a person does: ls, grep, show, and naming a session with less typing."""

import json
import re
import shutil
import time

import pytest
from rich.cells import cell_len

import turnlog
from tests.cli.running import EXAMPLES, PATIENCE, objects, on_terminal, run, started, write_log
from tests.support.logs import plant, turns

pytestmark = pytest.mark.slow

FIRST, SECOND = "session-3f2a0000-0000-4000-8000-000000000001", "session-3f2b0000-0000-4000-8000-000000000002"
CHINESE = "请帮我把扁豆汤的食谱改成十人份，并且列出需要购买的全部食材和大概的价格"
COLOUR = re.compile(r"\x1b\[\d+m")


@pytest.fixture
def home(tmp_path):
    """A harness home with a parent and its subagent, a fork, and a session from the future."""
    with turnlog.open(f"jsonl://{tmp_path}/home/sessions") as store:
        for session_id, words, more in (
            (FIRST, CHINESE, {"cwd": "/home/user/some/deep/folder/of/recipes"}),
            (SECOND, "Fix the \x1b[31m build", {"cwd": "/work"}),
            ("helper", "Count the lentils", {"parent_session": FIRST, "origin": "subagent", "delegation_depth": 1}),
        ):
            with store.create(session_id, **more) as writer, writer.turn() as turn:
                turn.user(words)
            time.sleep(0.002)
        store.fork(SECOND, child_id="retry")
        store.move(SECOND, "/work/new")
    write_log(tmp_path / "home/sessions", "future", version=5)
    return tmp_path / "home"


def test_ls_shows_families_newest_first_and_ends_with_totals(home):
    heading, *rows, totals = run("ls", DSH_HOME=str(home)).stdout.splitlines()
    assert heading.split() == ["ID", "TITLE", "ACTIVE", "SIZE", "PROJECT"]
    future, reason, *others = rows
    assert future.split()[:2] == ["future", "[unsupported]"] and "newer harness" in reason
    assert [row.split()[:2] for row in others] == [
        ["retry", "(fork)"],
        [FIRST, CHINESE],
        ["helper", "└"],
        [SECOND, "Fix"],
    ]
    assert re.fullmatch(r"5 sessions, [\d.]+ KiB, 1 unreadable", totals)
    assert run("ls", "-n", "2", DSH_HOME=str(home)).stdout.splitlines()[-1].startswith("2 of 5 sessions")
    listed = objects("ls", home / "sessions")[SECOND]
    assert listed.keys() >= {"status", "reason", "stored_version", "header", "location", "size", "modified", "title"}
    assert listed["backups_size"] > 0


@pytest.mark.parametrize("columns", [40, 80, 140])
def test_nothing_is_wider_than_the_terminal(home, columns):
    variables = {"DSH_HOME": str(home), "COLUMNS": str(columns), "streams": ["stdout"]}
    listing = on_terminal("ls", **variables)
    found = on_terminal("grep", "价格|build", FIRST, SECOND, **variables)
    shown = on_terminal("show", "3f2a", **variables)
    assert max(map(cell_len, COLOUR.sub("", listing + found + shown).splitlines())) <= columns
    assert "\n3f2a0000 " in listing and "价格" in found and "\x1b[32m" in shown
    assert CHINESE in "".join(COLOUR.sub("", shown).split())
    assert on_terminal("show", "3f2a", NO_COLOR="1", **variables) == run("show", home / "sessions", FIRST).stdout


def test_show_uses_the_pager_when_someone_is_at_the_keyboard(home, tmp_path):
    pager = f"tee {tmp_path}/paged"
    on_terminal("show", "helper", streams=["stdin", "stdout"], DSH_HOME=str(home), PAGER=pager)
    assert "Count the lentils" in (tmp_path / "paged").read_text()


def test_reading_verbs_take_the_beginning_of_an_id_and_changing_verbs_only_suggest(home):
    for typed in ("3f2a", "session-3f2a", FIRST):
        assert list(objects("show", typed, DSH_HOME=str(home))) == [FIRST]
    assert "beginning of 2 ids" in run("verify", "3f2", status=2, DSH_HOME=str(home)).stderr
    assert "no store is configured" in run("rm", "--older-than", "1s", "--yes", status=2, DSH_HOME=str(home)).stderr
    for typed, meant in (("3f2a", FIRST), ("helpr", "helper")):
        assert f"Did you mean {meant!r}?" in run("rm", home / "sessions", typed, "--yes", status=1).stderr
    assert len(objects("ls", home / "sessions")) == 5


def test_show_last_and_brief(tmp_path):
    with turnlog.open(tmp_path / "s.db") as store:
        plant(store, "s", 4, turns(40))
    text = run("show", tmp_path / "s.db", "s", "--last", "2", "--brief").stdout
    assert re.findall(r"== turn (\d+)", text) == ["39", "40"]
    assert "events      361\nshown       from #343" in text and "result of ls (c)\n    (1 line folded)" in text
    messages = objects("show", tmp_path / "s.db", "s", "--last", "1")["s"]["messages"]
    assert [message["id"] for message in messages] == ["u40", "a40", "r40"]
    assert "[reasoning] (1 line folded)" in run("show", EXAMPLES, "dinner-v4", "--brief", "--last", "9").stdout


def test_show_names_the_option_for_an_event_type_of_ones_own(tmp_path):
    write_log(tmp_path, "s", [("acme/note", {})])
    assert "--event-type" in run("show", tmp_path, "s", status=1).stderr


def test_grep_prints_matches_and_has_greps_exit_statuses(home, tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "examples")
    first = run("grep", "-i", "LENTIL SOUP for", folder).stdout.splitlines()[0]
    assert first.split("\t")[::2] == ["dinner-fork", "#3"] and first.endswith("for ten people?")
    assert run("grep", "-l", "lentil", folder, "--jobs", "2").stdout == run("grep", "-l", "lentil", folder).stdout
    assert run("grep", "no such words", folder, status=1).stdout == ""
    assert "not a regular expression" in run("grep", "(", folder, status=2).stderr
    done = run("grep", "lentils", "--json", status=2, DSH_HOME=str(home))
    assert "'future'" in done.stderr
    expected = {"id": "helper", "title": "Count the lentils", "line": "Count the lentils", "seq": 3, "backup": None}
    assert json.loads(done.stdout) == expected


def test_an_error_of_grep_never_passes_for_no_match(folder):
    with open("/dev/full", "wb") as full, started("grep", "lentil", folder, stdout=full) as process:
        assert process.wait(PATIENCE) == 2


@pytest.mark.parametrize("verb", ["show", "cat"])
def test_a_mistyped_path_is_not_taken_for_a_missing_id(tmp_path, verb):
    assert "Missing argument" not in run(verb, tmp_path / "log.txt", status=2).stderr


@pytest.mark.parametrize("name", ["sessions", "store.db"])
def test_a_short_id_and_the_totals_take_account_of_the_sessions_that_are_not_shown(tmp_path, name):
    ids = [f"{start}01234567-89{end}-4000-8000-000000000000" for start, end in (("session-", "ab"), ("", "cd"))]
    with turnlog.open(tmp_path / name) as store:
        for session_id in ids:
            with store.create(session_id) as writer, writer.turn() as turn:
                turn.user("about lentils")
    listed = on_terminal("ls", "-n", "1", tmp_path / name)
    assert "01234567-89c " in listed and "1 of 2 sessions" in listed
    assert "01234567-89a " in on_terminal("grep", "about", tmp_path / name, "01234567-89a")
