"""The plugin as a session provider, driven by plugins of the tests inside the real runtime."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

import turnlog
from benchmarks import harness
from tests.support.connected import run_script, running
from tests.support.harness import needs_harness
from tests.support.logs import note, plant, stored
from turnlog.adapters import deepseek
from turnlog.adapters.deepseek.patch import PLUGIN

pytestmark = [needs_harness, pytest.mark.slow]
HERE = Path(__file__).parent


@pytest.mark.parametrize("provider", ["stock", "turnlog"])
def test_both_providers_keep_the_same_contract(home, tmp_path, provider):
    if provider == "turnlog":
        deepseek.connect(tmp_path / "sessions.db", home)
    results, said = run_script(home, HERE / "contract.mjs")
    assert {check: result for check, result in results.items() if result != "ok"} == {}
    assert len(results) == 20
    assert (home / "sessions").exists() == (provider == "stock")
    if provider == "turnlog":
        # The unknown type is reported, and the closers are not.
        [warning] = [line for line in said.splitlines() if line.startswith("turnlog: ")]
        assert "seq 0 ('acme/unknown') has something that" in warning and "turnlog repair" in warning


def test_a_long_read_does_not_hold_up_other_sessions_writes(home, connected):
    plant(connected, "long", 4, [note("x" * 100)] * 100_000)
    answer, _ = run_script(home, HERE / "long_read.mjs", id="long")
    assert answer["read"] == 100_000
    assert answer["appends"] > 3  # Waiting in line, the first would end after the read.


def test_a_release_with_another_contract_is_refused_by_name(home):
    (newer_format, fewer_exports), _ = run_script(home, HERE / "other_release.mjs", plugin=PLUGIN.as_uri())
    assert "DeepSeek Harness 0.2.1-rc.2, which writes format v5" in newer_format
    assert "DeepSeek Harness 0.2.1-rc.2, which lacks SessionHandleClosedError" in fewer_exports


def readable_sessions(corpus):
    for case in sorted(path for path in (corpus / "recorded").iterdir() if path.is_dir()):
        with turnlog.open(case) as source:
            yield source, {each.id: source.read(each.id) for each in turnlog.verify(source) if each.ok}


def test_every_recorded_session_opens_with_the_same_events(corpus, tmp_path):
    stores = defaultdict(dict)  # Cases share a store unless their ids clash, as each store costs a harness start.
    for source, sessions in readable_sessions(corpus):
        number = next(number for number in range(99) if sessions.keys().isdisjoint(stores[number]))
        stores[number] |= sessions
        with turnlog.open(tmp_path / f"{number}.db") as store:
            assert turnlog.copy(source, store, sessions).ok
    assert {session.stored_version for each in stores.values() for session in each.values()} == {0, 3, 4}

    for number, sessions in stores.items():
        home = tmp_path / f"home-{number}"
        deepseek.connect(tmp_path / f"{number}.db", home)
        answers = {each["id"]: each for each in harness.ask("read", home / "sessions", home=home)}
        for session_id, session in sessions.items():
            answer = answers[session_id]
            assert answer.get("events") == [event.to_dict() for event in session.events], answer.get("error")
            assert (answer["header"], answer["inheritedEventCount"]) == (session.header.to_dict(), session.seed_length)
            assert answer["messages"] == session.messages()


def test_a_recorded_session_of_each_version_runs_a_turn(corpus, home, connected, tmp_path):
    for case in ("v0-tools-plain", "v3-tools-zstd", "v4-tools-plain"):
        with turnlog.open(corpus / "recorded" / case) as source:
            info = source.list()[0]
            rows = stored(source, info.id).partition(b"\n")[2]
        plant(connected, info.id, info.stored_version, rows, cwd=str(tmp_path))  # The project must exist.
    assert {info.stored_version for info in connected.list()} == {0, 3, 4}
    before = {info.id: connected.read(info.id) for info in connected.list()}

    with running(home) as dsh:
        for session_id, session in before.items():
            dsh.say(dsh.client.resume_session(session_id), "And now?")
            asked = next(each for each in session.messages() if each.get("source", {}).get("kind") == "user")
            assert json.dumps(asked["content"][0]["text"], ensure_ascii=False) in dsh.last_request

    for session_id, session in before.items():
        after = connected.read(session_id)
        assert after.events[: len(session.events)] == session.events
        assert after.messages()[-1]["content"][0]["text"] == "Noted."
        assert len(connected.backups(session_id)) == (session.stored_version < 4)
