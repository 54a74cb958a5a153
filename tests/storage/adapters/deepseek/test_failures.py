"""The harness never runs without storing, and no ending loses or doubles an event that was flushed."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import turnlog
from benchmarks import harness
from tests.support.connected import is_locked, running, wait_until
from tests.support.harness import needs_harness
from tests.support.logs import note, types
from tests.support.scripted_model import Reply, ScriptedModel
from turnlog.adapters import deepseek
from turnlog.adapters.deepseek import patch

pytestmark = [needs_harness, pytest.mark.slow]
IMPATIENT = {"TURNLOG_RETRY_SECONDS": "0.3"}
DYING = """
import os, turnlog

def append_and_die(writer, rows, append=turnlog.RawWriter.append):
    append(writer, rows)
    with open({deaths!r}, "a") as deaths:
        deaths.write("x")
    os._exit(9)

turnlog.RawWriter.append = append_and_die
"""


def waiting_call(folder):
    """A tool call that makes the file `began`, and then waits for `go` or for the folder to be removed."""
    command = f"touch {folder}/began; for i in $(seq 1200); do [ -e {folder}/go ] && break; sleep 0.05; done; echo over"
    return Reply(calls=[("bash", {"command": command})])


@pytest.fixture
def in_tool_call(tmp_path):
    """Starts a turn in the background, and returns its future once the tool of `waiting_call` is running."""

    def start(session):
        turn = pool.submit(session.run, "Wait.")
        wait_until(lambda: (tmp_path / "began").exists() or turn.done())
        assert not turn.done(), turn.result()
        return turn

    with ThreadPoolExecutor() as pool:
        yield start
        (tmp_path / "go").touch()


def assert_stored_once(store, *results):
    """Each event that the harness told its client of is in the log, at its seq."""
    events = store.read("s", recovery="strict").events
    told = [event for result in results for event in result.events]
    assert told and [events[event["seq"]].to_dict() for event in told] == told


def error_of(result):
    assert result.finish_reason == "error"
    return result.events[-1]["data"]["reason"]["error"]["message"]


def failed_start(home, profile="sdk-minimal", rows=()):
    """What the SDK's user is told. The runtime must not even answer the greeting."""
    from deepseek_harness.errors import TransportClosedError

    with (
        ScriptedModel() as model,
        pytest.raises(TransportClosedError, match="startup failed") as failure,
        harness.sdk(home, model.url, profile=profile, rows=rows),
    ):
        pytest.fail("the harness has started")
    return str(failure.value)


@pytest.mark.parametrize("profile", ["sdk-minimal", "sdk"])
def test_the_harness_does_not_start_without_its_store(home, connected, tmp_path, profile):
    (tmp_path / "sessions.db").rename(tmp_path / "elsewhere.db")
    assert "sessions.db: the store has gone. Mend that, or run `turnlog disconnect`" in failed_start(home, profile)
    assert not (tmp_path / "sessions.db").exists()


def test_the_harness_does_not_start_without_python(home, connected, tmp_path):
    rows = [{"id": "turnlog", "config": {"plugin": str(patch.PLUGIN), "python": str(tmp_path / "missing")}}]
    said = failed_start(home, rows=rows)
    assert "turnlog: its Python process cannot be started" in said and "Run `turnlog connect`" in said


def test_the_harness_says_to_connect_again_if_turnlog_has_moved(home, connected, tmp_path):
    file = home / "cordis.patch.yml"
    file.write_text(file.read_text().replace(str(patch.PLUGIN), str(tmp_path / "old/plugin.mjs")))
    file.symlink_to(file.rename(tmp_path / "dotfile"))  # Our file is found from the home all the same.
    assert "old/plugin.mjs. Run `turnlog connect`" in failed_start(home)


@pytest.mark.parametrize(("profile", "provider"), [("sdk-minimal", "sessions"), ("sdk", "session-persistence-jsonl")])
def test_the_harness_does_not_start_if_its_own_provider_is_switched_on_again(home, connected, profile, provider):
    rows = [{"id": provider, "disabled": False}]
    assert '"sessionPersistence" has been registered' in failed_start(home, profile, rows)


def test_a_second_harness_is_refused_until_the_first_is_killed(home, connected, tmp_path, in_tool_call):
    deepseek.connect(connected.location, tmp_path / "second")
    with running(home, ["First.", waiting_call(tmp_path)]) as first, running(tmp_path / "second") as second:
        session = first.client.start_session("s")
        finished = first.say(session, "One.")
        in_tool_call(session)
        with pytest.raises(Exception, match="already owned"):
            second.client.resume_session("s")

        os.kill(first.pid, signal.SIGKILL)
        wait_until(lambda: not is_locked(connected, "s"))
        assert types(connected.events("s"))[-1] == "tool/call"  # It was flushed before the tool ran.
        continued = second.say(second.client.resume_session("s"), "Again.")
        assert all(text in second.last_request for text in ("One.", "First.", "Wait."))
    assert_stored_once(connected, finished, continued)


def test_sigterm_during_a_tool_call_stores_how_the_turn_ended(home, connected, tmp_path, in_tool_call):
    with running(home, [waiting_call(tmp_path)]) as dsh:
        turn = in_tool_call(dsh.client.start_session("s"))
        for pid in (dsh.child_pid(), dsh.pid):  # As a service manager does.
            os.kill(pid, signal.SIGTERM)
        turn.exception()
    assert types(connected.events("s"))[-4:] == ["tool/call", "tool/result", "step/end", "turn/end"]


def test_a_killed_child_is_replaced_and_takes_its_locks_again(home, connected, tmp_path, in_tool_call):
    with running(home, [waiting_call(tmp_path)]) as dsh:
        session = dsh.client.start_session("s")
        turn = in_tool_call(session)
        os.kill(killed := dsh.child_pid(), signal.SIGKILL)
        wait_until(
            lambda: dsh.child_pid() not in (None, killed) and is_locked(connected, "s")
        )  # With nothing to write.

        os.kill(dsh.child_pid(), signal.SIGKILL)
        (tmp_path / "go").touch()
        results = [turn.result(), dsh.say(session, "Again.")]
        assert results[0].finish_reason == "completed"
    assert_stored_once(connected, *results)


def test_a_batch_whose_answer_was_lost_is_not_stored_twice(home, connected, tmp_path):
    # The child dies after each write and before its answer, the one that creates the session included.
    (tmp_path / "sitecustomize.py").write_text(DYING.format(deaths=str(tmp_path / "deaths")))
    with running(home, env={"PYTHONPATH": str(tmp_path)}) as dsh:
        result = dsh.say(dsh.client.start_session("s"), "One.")
    assert len((tmp_path / "deaths").read_bytes()) >= 2
    assert_stored_once(connected, result)


def test_a_turn_fails_while_the_store_is_away_and_nothing_is_lost(home, connected, tmp_path):
    with running(home, env=IMPATIENT) as dsh:
        session = dsh.client.start_session("s")
        results = [dsh.say(session, "One.")]
        (home / "turnlog.json").rename(tmp_path / "away")
        os.kill(dsh.child_pid(), signal.SIGKILL)
        results.append(session.run("Two."))
        assert "turnlog.json cannot be read" in error_of(results[-1])
        assert len(dsh.model.requests) == 1

        (tmp_path / "away").rename(home / "turnlog.json")
        wait_until(lambda: types(connected.events("s")).count("turn/end") == 2)
        results.append(dsh.say(session, "Three."))
    assert_stored_once(connected, *results)


def test_a_session_that_another_writer_took_meanwhile_is_not_written_to(home, connected):
    with running(home) as dsh:
        session = dsh.client.start_session("s")
        dsh.say(session, "One.")
        wait_until(lambda: "turn/end" in types(connected.events("s")))
        child = dsh.child_pid()
        os.kill(dsh.pid, signal.SIGSTOP)
        try:
            os.kill(child, signal.SIGKILL)
            wait_until(lambda: not is_locked(connected, "s"))
            connected.append("s", [note("mine")], at=len(connected.read("s").events))
        finally:
            os.kill(dsh.pid, signal.SIGCONT)
        assert "ownership" in error_of(session.run("Two."))
    assert connected.read("s").events[-1].data == "mine"


@pytest.mark.server
def test_a_postgresql_restart_loses_nothing(home, postgres_server, postgres_url, tmp_path, in_tool_call):
    deepseek.connect(postgres_url, home)
    with running(home, [waiting_call(tmp_path)]) as dsh, turnlog.open(postgres_url) as store:
        session = dsh.client.start_session("s")
        turn = in_tool_call(session)
        postgres_server.stop()
        try:
            (tmp_path / "go").touch()
            with suppress(TimeoutError):
                turn.result(timeout=0.5)
            assert not turn.done() and len(dsh.model.requests) == 1  # The tool's result waits to be stored.
        finally:
            postgres_server.start()
        results = [turn.result()]
        assert results[0].finish_reason == "completed"

        wait_until(lambda: "turn/end" in types(store.events("s")))
        postgres_server.restart()
        results.append(dsh.say(session, "Again."))
    with turnlog.open(postgres_url) as store:
        assert_stored_once(store, *results)
