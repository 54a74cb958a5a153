"""`turnlog usage`."""

import json
from importlib.util import find_spec

import pytest

import turnlog
from tests.cli.running import on_terminal, run, write_log

pytestmark = pytest.mark.slow


@pytest.fixture
def root(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}/sessions") as store, store.create("s", cwd="/" + "long/" * 30) as writer:
        for model, count in (("gpt-4o", 1_000_000), ("own\x1b[2J", 5), ("gpt-4o", None)):
            with writer.turn(model=model) as turn:
                turn.user("Hello")
                turn.assistant("Good day.", usage=count and {"inputTokens": count, "outputTokens": 0})
    return tmp_path / "sessions"


def test_the_table_has_a_total_and_says_what_had_no_counts(root):
    assert run("usage", root).stdout.splitlines() == [
        "MODEL       ANSWERS      INPUT  OUTPUT",
        "gpt-4o            2  1,000,000       0",
        r"own\x1b[2J        1          5       0",
        "total             3  1,000,005       0",
        "1 answer had no token counts.",
    ]
    assert (
        max(map(len, on_terminal("usage", root, "--by", "project,day", streams=["stdout"], COLUMNS="80").splitlines()))
        <= 80
    )


def test_json_has_only_rows_and_a_session_that_is_left_out_fails(root):
    write_log(root, "damaged", [("turn/end", {})])
    done = run("usage", root, "--by", "session, label:user", "--json", "--jobs", "2", status=1)
    [row] = map(json.loads, done.stdout.splitlines())
    assert (row["session"], row["label:user"], row["inputTokens"]) == ("s", None, 1_000_005)
    assert "'damaged' is not counted" in done.stderr
    assert "not by 'week'" in run("usage", root, "--by", "week", status=2).stderr


def test_cost_needs_its_extra_and_shows_an_unknown_model_as_unpriced(root):
    if not find_spec("genai_prices"):
        assert "turnlog[prices]" in run("usage", root, "--cost", status=2).stderr
        return
    lines = run("usage", root, "--cost").stdout.splitlines()
    assert [line.split()[-1] for line in lines[:4]] == ["COST", "$2.50", "unpriced", "$2.50"]
    assert lines[-1] == "The cost leaves out 1 answer from models without a known price."
