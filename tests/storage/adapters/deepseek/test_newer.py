"""A harness that is newer than our rules stores and reopens its own logs."""

import json
from pathlib import Path

import pytest

import turnlog
from tests.format.logs import Log, line
from tests.format.test_newer import NEWER, NEWER_OR_FAULTY, OPENS, forked
from tests.support.connected import run_script, running
from tests.support.harness import needs_harness
from turnlog.adapters import deepseek
from turnlog.adapters.deepseek.pipe import Call
from turnlog.adapters.deepseek.server import Server
from turnlog.adapters.deepseek.visibility import Visibility
from turnlog.home import Home


class Plugin:
    """Makes the requests that the plugin makes."""

    def __init__(self, store, home):
        self._server = Server(store, home, Visibility(store, Home(Path(home.location).parent)))

    def ask(self, op, rows=(), **arguments):
        """The result, and the rows that came ahead of it."""
        frames = []
        call = Call(1, {"op": op, **arguments}, b"".join(map(line, rows)), frames.append)
        result = self._server.answer(call)
        return result, [json.loads(row) for frame in frames for row in frame.splitlines()[1:]]

    def write(self, log, *, in_batches=True):
        self.ask("create", header=header_of(log))
        for batch in [[row] for row in log.rows] if in_batches else [log.rows]:
            self.ask("append", batch, session_id=log.header["id"])
        self.ask("close", session_id=log.header["id"])


@pytest.fixture
def plugin(store, tmp_path):
    with turnlog.open(tmp_path / "home" / "sessions") as home:
        yield Plugin(store, home)


def header_of(log):
    return {key: value for key, value in log.header.items() if key != "type"}


def newer_logs():
    for name, entry in OPENS.items():
        yield entry.log(name)
    for name, (entry, change) in (NEWER | NEWER_OR_FAULTY).items():
        log = entry.log(name)
        change("novel")(log)
        yield log
    lifted = Log.begun(4, "a rule that is lifted")
    lifted.start_turn()
    yield lifted
    fork = Log.begun(4, "a fork of a newer log", workspaceId="w")
    fork.add("memory/pinned", {})
    forked()(fork)
    yield fork
    deep = Log.begun(4, "deep")
    deep.add("plan/mode", json.loads("[" * 210 + "]" * 210))
    yield deep


@pytest.mark.slow
@pytest.mark.parametrize("in_batches", [True, False], ids=["row by row", "at once"])
def test_every_log_is_stored_listed_read_reopened_and_continued(plugin, in_batches):
    logs = list(newer_logs())
    for log in logs:
        plugin.write(log, in_batches=in_batches)
        session = {"session_id": log.header["id"]}
        cut = max([row["seq"] for row in log.rows if row["type"] == "session/end-seed"], default=0)
        for op in ("read", "open"):
            answer, rows = plugin.ask(op, **session)
            assert (answer["header"], answer["inheritedEventCount"], rows) == (header_of(log), cut, log.rows)
        log.add("plan/mode", {})
        plugin.ask("append", log.rows[-1:], **session)
        log.add("plan/mode", {})
        plugin.ask("recover", log.rows[-2:], header=header_of(log), is_stored=True, at=log.seq - 2, create=True)
        plugin.ask("close", **session)
        assert plugin.ask("read", start=1, **session)[1] == log.rows[1:]
        assert plugin.ask("read", start=log.seq - 4, length=3, **session)[1] == log.rows[-4:-1]
        assert plugin.ask("stat", **session)[0]["formatStatus"] == "current"
    listed = {each["header"]["id"]: (each["header"], each["formatStatus"]) for each in plugin.ask("list")[0]}
    assert listed == {log.header["id"]: (header_of(log), "current") for log in logs}


@pytest.mark.parametrize("op", ["read", "open"])
def test_the_release_whose_rules_we_have_is_refused_a_corrupt_log_but_no_newer_one(plugin, op):
    broken, newer = Log.begun(4, "broken"), Log.begun(4, "newer")
    broken.start_turn(), newer.request("rerouted")
    plugin.write(broken), plugin.write(newer)
    with pytest.raises(turnlog.CorruptLogError, match=r"session 'broken'.*still open.*turnlog repair"):
        plugin.ask(op, session_id="broken", has_our_rules=True)
    assert plugin.ask(op, session_id="newer", has_our_rules=True)[1] == newer.rows


def test_the_warning_does_not_call_a_newer_log_broken(plugin, caplog):
    log = Log.begun()
    log.request("rerouted")
    plugin.write(log)
    [warning] = caplog.messages
    assert "Upgrade turnlog" in warning and "repair" not in warning and "rerouted" not in warning


@pytest.mark.slow
def test_disconnecting_and_connecting_carry_newer_logs_whole(home, connected, tmp_path):
    logs = list(newer_logs())
    with turnlog.open(tmp_path / "cache" / "sessions") as folder:
        for log in logs:
            Plugin(connected, folder).write(log, in_batches=False)
    assert deepseek.disconnect(home).ok and deepseek.connect(tmp_path / "other.db", home).ok
    with turnlog.open(tmp_path / "other.db") as other:
        for log in logs:
            assert [event.line for event in other.read_raw(log.header["id"])] == list(map(line, log.rows))


@pytest.mark.slow
@needs_harness
def test_the_harness_is_the_judge_through_the_plugin(home, connected, tmp_path):
    newer, unknown, broken = (Log.begun(4, name, cwd=str(tmp_path)) for name in ("newer", "unknown", "broken"))
    newer.header |= {"origin": "scheduled", "workspaceId": "w"}
    newer.add("plugin:note", {}, ignorable=True, sourceEventSeqs=[{"from": 0}])
    unknown.add("memory/pinned", {})
    broken.start_turn()
    jobs = [{"header": header_of(log), "events": log.rows} for log in (newer, unknown, broken)]
    answers, _ = run_script(home, Path(__file__).with_name("reopen.mjs"), logs=jobs)
    assert answers["newer"] == {"listed": header_of(newer), "read": newer.rows, "write": newer.rows}
    assert answers["unknown"]["read"] == answers["unknown"]["write"] == "SessionFormatUnsupportedError"
    assert answers["broken"]["read"] == answers["broken"]["write"] == "SessionPersistenceCorruptionError"
    with running(home) as dsh:  # Their neighbours are not held up.
        dsh.say(dsh.client.start_session("s"), "Hello")
