"""Two web servers that run side by side, each in its own home, on one store. The tests share them."""

import json
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import turnlog
from tests.cli.running import run
from tests.support.attachments import png
from tests.support.connected import Refusal, is_locked, running, wait_until, web_server
from tests.support.harness import needs_harness
from tests.support.home import holders, images_in, picture
from tests.support.logs import plant_old, types
from tests.support.scripted_model import Reply, ScriptedModel
from turnlog.adapters import deepseek
from turnlog.conversation.mappings import registered_mappings

pytestmark = [needs_harness, pytest.mark.slow]
SEARCH = {"id": "session-query-sqlite", "config": {"path": ":memory:", "openAt": "first-search"}}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    root = tmp_path_factory.mktemp("machines")
    homes = [root / "desktop", root / "laptop"]
    assert all(deepseek.connect(root / "sessions.db", home).ok for home in homes)
    with ExitStack() as stack:
        model = stack.enter_context(ScriptedModel())
        desktop, laptop = (stack.enter_context(web_server(home, model, [SEARCH])) for home in homes)
        store = stack.enter_context(turnlog.open(homes[0]))
        yield SimpleNamespace(desktop=desktop, laptop=laptop, model=model, store=store, home=homes[0], other=homes[1])


def sent(both):
    return json.dumps(both.model.requests[-1]["messages"])


def wait_for_idle(both, *ids):
    wait_until(lambda: not any(is_locked(both.store, each) for each in ids))


def test_an_idle_session_goes_to_the_other_machine_and_back(both, tmp_path):
    session = both.desktop.begin(tmp_path, "On the desktop.")
    wait_for_idle(both, session)
    both.desktop.say(session, "Still here.")
    assert "session/end-seed" not in types(both.store.events(session))  # It had stayed loaded.
    both.laptop.say(session, "On the laptop.")
    assert "Still here." in sent(both)
    both.desktop.say(session, "Back again.")
    assert "On the laptop." in sent(both) and "Back again." in sent(both)

    wait_for_idle(both, session)
    assert types(both.store.read(session, recovery="strict").events).count("turn/end") == 4
    assert both.store.summary(session).labels == {}


@pytest.mark.parametrize("in_background", [False, True], ids=["a turn", "a background job"])
def test_a_refusal_names_the_machine_that_is_busy_with_the_session(both, tmp_path, in_background):
    session = both.laptop.begin(tmp_path, "One.")  # So the laptop has it in memory, as of this turn.
    wait_for_idle(both, session)
    command = f"touch {tmp_path}/began; for i in $(seq 1200); do [ -e {tmp_path}/go ] && break; sleep 0.05; done"
    call = {"command": command, "description": "Wait", "run_in_background": in_background}
    both.model.replies = iter([Reply(calls=[("bash", call)])])
    both.desktop.prompt(session, "Two.")
    try:
        wait_until((tmp_path / "began").exists)
        if in_background:  # A session that went idle later has been let go.
            wait_until(lambda: not both.desktop.sessions()[session]["running"])
            wait_for_idle(both, both.desktop.begin(tmp_path, "Meanwhile."))
        with pytest.raises(Refusal, match=f"a harness on {socket.gethostname()} has it"):
            both.laptop.prompt(session, "Too early.")
    finally:
        (tmp_path / "go").touch()
    both.laptop.say(session, "Three.")
    assert "Two." in sent(both) and "Too early." not in sent(both)
    wait_for_idle(both, session)


def test_an_accepted_prompt_is_in_the_store(both, tmp_path):
    session = both.desktop.begin(tmp_path, "One.")
    wait_for_idle(both, session)
    both.desktop.prompt(session, "Two.")
    assert any(b"Two." in event.line for event in both.store.events(session))
    wait_for_idle(both, session)


def test_both_machines_list_the_same_titles_in_the_same_order(both, tmp_path):
    plant_old(both.store, "old", cwd=str(tmp_path))
    first, second = (both.desktop.begin(tmp_path, text) for text in ("First.", "Second."))
    both.desktop.call("session/rename", request={"sessionId": first, "title": "Billing bug"})
    both.desktop.say(first, "The latest.")
    assert list(both.laptop.titles().items())[:2] == [(first, "Billing bug"), (second, "Second.")]

    wait_for_idle(both, second)
    both.laptop.call("session/rename", request={"sessionId": second, "title": "Renamed there"})
    both.laptop.say(second, "Later still.")
    wait_for_idle(both, second)
    assert list(both.desktop.titles().items())[:2] == [(second, "Renamed there"), (first, "Billing bug")]
    assert list(both.desktop.titles().items()) == list(both.laptop.titles().items())
    assert both.store.stat("old").stored_version == 0


def test_a_try_without_the_projects_folder_locks_nobody_out(both, tmp_path):
    (project := tmp_path / "app").mkdir()
    session = both.desktop.begin(project, "One.")
    project.rename(tmp_path / "elsewhere")
    both.laptop.say(session, "Two.")
    wait_for_idle(both, session)
    assert "does not exist" in both.store.read(session).events[-1].data["reason"]["error"]["message"]
    (tmp_path / "elsewhere").rename(project)
    both.desktop.say(session, "Three.")
    assert "Three." in sent(both)


def test_adapters_sessions_are_invisible_and_break_no_search(both, tmp_path):
    session = both.desktop.begin(tmp_path, "About a zebra.")
    wait_until(lambda: all(not is_locked(both.store, info.id) for info in both.store.list()))
    hidden = {f"adapter {number}": min(mapping.event_types) for number, mapping in enumerate(registered_mappings())}
    for session_id in hidden:
        both.store.create(session_id, cwd=tmp_path).close()
    both.desktop.sessions()  # While they are empty, nothing tells whose they are.
    for session_id, event_type in hidden.items():
        both.store.append(session_id, [{"type": event_type, "data": {}}], at=0)

    assert len(hidden) >= 2 and not hidden.keys() & both.desktop.sessions().keys()
    found = both.desktop.call("session/search", request={"query": "zebra"})["items"]
    assert [item["sessionId"] for item in found] == [session]
    with pytest.raises(Refusal, match="not found"):
        both.desktop.prompt("adapter 0", "Hello.")


def test_disconnect_is_refused_while_the_harness_runs_even_with_no_session_open(both):
    wait_until(lambda: all(not is_locked(both.store, info.id) for info in both.store.list()))
    for force in ([], ["--force"]):
        assert "Stop the harness first" in run("disconnect", "--home", both.home, *force, status=1).stderr
    assert "a harness is running" in run("status", "--home", both.home).stdout
    assert not deepseek.connect(both.store.location, both.home).changed
    assert both.desktop.sessions() is not None


def test_a_deleted_session_leaves_both_harnesses_and_spares_a_shared_image(both, tmp_path):
    session = both.desktop.begin(tmp_path, "My key is sk-DELETED.", picture(1), picture(2))
    neighbour = both.desktop.begin(tmp_path, "The same picture.", picture(2))
    assert "sk-DELETED" in both.laptop.titles()[session]
    wait_for_idle(both, session)
    assert holders(both.home, b"sk-DELETED") and holders(both.home, png(1))

    run("rm", both.home / "sessions", session, "--yes")
    assert not holders(both.home, b"sk-DELETED") and not holders(both.home, png(1))
    with pytest.raises(Refusal, match="not found"):
        both.desktop.prompt(session, "Are you there?")
    assert session not in both.desktop.sessions() and session not in both.laptop.sessions()
    assert not holders(both.home, b"sk-DELETED") and not holders(both.other, b"sk-DELETED")
    both.desktop.say(neighbour, "And now?")
    assert images_in(both.model.requests[-1]) == [png(2)]


def test_a_redacted_text_leaves_both_harnesses_and_the_session_goes_on(both, tmp_path):
    session = both.desktop.begin(tmp_path, "My key is sk-REDACTED.", picture(3))
    assert "sk-REDACTED" in both.laptop.titles()[session]
    wait_for_idle(both, session)

    assert turnlog.redact(both.store, ["sk-REDACTED"], [session]).totals == {"redacted": 1}
    assert not holders(both.home, b"sk-REDACTED")
    page = both.desktop.call(
        "session/page", request={"address": {"kind": "session", "sessionId": session}, "throughSeq": 12}
    )
    assert "My key is [redacted]." in json.dumps(page)
    assert both.desktop.titles()[session] == both.laptop.titles()[session] == "My key is [redacted]."
    both.desktop.say(session, "And now?")
    assert "sk-REDACTED" not in sent(both) and images_in(both.model.requests[-1]) == [png(3)]
    wait_for_idle(both, session)
    assert not holders(both.home, b"sk-REDACTED") and not holders(both.other, b"sk-REDACTED")


def test_the_sdk_goes_on_after_a_pause_and_fails_visibly_after_a_handover(both):
    with running(both.home) as dsh:
        session = dsh.client.start_session("sdk")
        dsh.say(session, "One.")
        wait_for_idle(both, "sdk")
        dsh.say(session, "Two.")
        both.laptop.say("sdk", "Three.")
        result = session.run("Four.")
        assert result.finish_reason == "error" and "continued or changed elsewhere" in json.dumps(result.events)
    wait_for_idle(both, "sdk")
    assert types(both.store.read("sdk", recovery="strict").events).count("turn/end") == 3
