"""Two machines that have each continued one session, and the other options of a nightly copy."""

from unittest.mock import patch

import pytest

import turnlog
from tests.cli.running import run
from tests.support import harness
from tests.support.attachments import add_turn, has, png
from tests.support.logs import plant, turn


@pytest.fixture
def laptop(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}/laptop") as laptop:
        yield laptop


@pytest.fixture
def diverged(laptop, store):
    """Both have the first turn of `s`, and a second of their own."""
    plant(laptop, "s", 4, turn(1))
    turnlog.copy(laptop, store)
    say(laptop, "s", 2, "laptop")
    say(store, "s", 2, "desktop")


def say(store, session_id, number, words):
    with store.resume(session_id) as writer:
        writer.extend(turn(number, says=words))


def said(store):
    """What the user said in each session, in order of id."""
    return [
        [message["content"][0]["text"] for message in store.read(info.id).messages() if message["role"] == "user"]
        for info in store.list()
    ]


def keep_both(source, target, **options):
    return turnlog.copy(source, target, keep_both=True, **options)["s"].status


def test_the_sources_side_becomes_a_fork_and_a_second_run_changes_nothing(laptop, store, diverged):
    assert "--keep-both" in turnlog.copy(laptop, store)["s"].reason
    assert (keep_both(laptop, store, dry_run=True), len(store.list())) == ("forked", 1)
    outcome = turnlog.copy(laptop, store, keep_both=True)["s"]
    fork = store.list()[1]
    assert (outcome.status, outcome.ok, fork.header.parent_session) == ("forked", True, "s")
    assert repr(fork.id) in outcome.reason
    assert said(store) == [["hi 1", "desktop 2"], ["hi 1", "laptop 2"]]
    before = store._backend.list()
    assert keep_both(laptop, store) == "unchanged"
    assert sorted(store._backend.list(), key=str) == sorted(before, key=str)
    assert said(laptop) == [["hi 1", "laptop 2"]]


def test_the_fork_follows_the_source_until_someone_continues_it(laptop, store, diverged):
    keep_both(laptop, store)
    fork_id = store.list()[1].id
    add_turn(laptop, "s", 3, png(1))
    say(store, "s", 3, "desktop")
    assert keep_both(laptop, store) == "forked"
    assert said(store)[1:] == [["hi 1", "laptop 2", "See."]]
    assert (has(store, png(1)), store.backups(fork_id)) == ([True], [])

    say(store, fork_id, 4, "fork")
    assert keep_both(laptop, store) == "unchanged"
    say(laptop, "s", 4, "laptop")
    assert [keep_both(laptop, store), keep_both(laptop, store)] == ["forked", "unchanged"]
    assert [words[-1] for words in said(store)] == ["desktop 3", "fork 4", "laptop 4"]
    assert turnlog.verify(store).ok


@pytest.mark.slow
def test_copying_both_ways_settles_while_both_go_on(laptop, store, diverged):
    for number in (3, 4, 5):
        say(laptop, "s", number, "laptop")
        say(store, "s", number, "desktop")
        for source, target in [(laptop, store), (store, laptop)] * 2:
            assert turnlog.copy(source, target, keep_both=True).ok
        assert len(laptop.list()) == len(store.list()) == 3
    assert {words[-1] for words in said(laptop)} == {words[-1] for words in said(store)} == {"laptop 5", "desktop 5"}


def test_an_old_log_is_kept_too(laptop, store):
    plant(laptop, "s", 0, turn(1, version=0, says="laptop"))
    plant(store, "s", 0, turn(1, version=0, says="desktop"))
    assert [keep_both(laptop, store), keep_both(laptop, store)] == ["forked", "unchanged"]
    assert said(store) == [["desktop 1"], ["laptop 1"]]


@harness.needs_harness
@pytest.mark.slow
def test_the_harness_opens_the_fork(laptop, tmp_path):
    with turnlog.open(tmp_path / "sessions") as target:
        plant(laptop, "s", 4, turn(1, says="laptop")[:7])
        plant(target, "s", 4, turn(1))
    assert "1 forked" in run("copy", laptop.location, tmp_path / "sessions", "--keep-both").stdout
    assert [answer["ok"] for answer in harness.read(tmp_path / "sessions").values()] == [True, True]


@pytest.mark.slow
def test_an_excluded_session_is_passed_over_but_not_its_subagents(laptop, tmp_path):
    plant(laptop, "bad", 4, b"garbage\n" + b'{"type":"turn/start","seq":7,"time":1,"data":{"turn":1}}\n')
    plant(laptop, "child", 4, turn(1), parentSession="bad", origin="subagent", delegationDepth=1)
    run("verify", laptop.location, status=1)
    assert "1 excluded" in run("verify", laptop.location, "--exclude", "bad").stdout
    assert (
        "1 excluded" in run("copy", laptop.location, tmp_path / "a.db", "--exclude", "bad", "--exclude", "gone").stdout
    )
    with turnlog.open(tmp_path / "a.db") as target:
        assert [info.id for info in target.list()] == ["child"]


def test_copy_says_when_it_gives_a_session_another_project(laptop, store):
    plant(laptop, "s", 4, turn(1))
    assert turnlog.copy(laptop, store)["s"].notes == ()
    laptop.move("s", "/Users/ann")
    note = "its project changes from /work to /Users/ann, as in the source"
    assert [turnlog.copy(laptop, store, dry_run=dry)["s"].notes for dry in (True, False, False)] == [
        (note,),
        (note,),
        (),
    ]


def test_following_does_not_read_a_forked_session_again_until_it_changes(laptop, store, diverged):
    rounds = turnlog.follow(laptop, store, keep_both=True, interval=0)
    assert [next(rounds)["s"].status for _ in range(2)] == ["forked", "unchanged"]
    with patch.object(type(laptop._backend), "read", side_effect=AssertionError("it was read")):
        assert next(rounds)["s"].status == "unchanged"
    say(laptop, "s", 3, "laptop")
    assert next(rounds)["s"].status == "forked"
