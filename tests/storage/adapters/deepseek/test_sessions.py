"""What people do with the harness, in homes that are connected to a store."""

import io
import json
import subprocess
import zipfile
from urllib.error import HTTPError

import pytest

import turnlog
from benchmarks import harness
from tests.support.attachments import png
from tests.support.connected import PATIENCE, environment, running, wait_until, web_server
from tests.support.harness import needs_harness
from tests.support.home import images_in, prompt_with
from tests.support.logs import plant_old, types
from tests.support.scripted_model import Reply, ScriptedModel
from turnlog.adapters import deepseek

pytestmark = [needs_harness, pytest.mark.slow]
ECHO = Reply(calls=[("bash", {"command": "echo $((6 * 7))0"})])


@pytest.mark.parametrize(
    "backend", ["sqlite", *(pytest.param(each, marks=pytest.mark.server) for each in ("postgres", "s3"))]
)
def test_a_session_with_a_tool_call_and_an_image_is_continued_from_a_second_home(backend, home, tmp_path, request):
    location = tmp_path / "sessions.db" if backend == "sqlite" else request.getfixturevalue(f"{backend}_url")
    homes, image = [home, tmp_path / "second"], png(7)
    assert all(deepseek.connect(location, each).ok for each in homes)

    with running(homes[0], [ECHO, "A blue square."]) as dsh:
        dsh.say(dsh.client.start_session("s"), prompt_with(image))
        first = dsh.last_request.replace(str(homes[0]), str(homes[1]))  # The model is told where the image lies.
    with running(homes[1]) as dsh:
        dsh.say(dsh.client.resume_session("s"), "And now?")
        assert dsh.last_request.startswith(first.removesuffix("]"))
        assert "420" in dsh.last_request and "A blue square." in dsh.last_request
        assert images_in(dsh.model.requests[-1]) == [image]

    assert not any((each / "sessions").exists() for each in homes)
    with turnlog.open(location) as store:
        assert turnlog.verify(store).totals == {"ok": 1}
        assert types(store.events("s")).count("turn/end") == 2


def test_subagents_and_forks_are_stored(home, connected):
    calls = [(tool, {"description": "Help", "prompt": "Count."}) for tool in ("subagent", "subagent_fork")]
    with running(home, ["Hello.", Reply(calls=calls)], profile="sdk") as dsh:
        session = dsh.client.start_session("s")
        dsh.say(session, "Hi.")
        dsh.say(session, "Delegate.")
        # They run in the background.
        wait_until(lambda: sum("turn/end" in types(connected.read(i.id).own_events) for i in connected.list()) == 3)

    assert turnlog.verify(connected).totals == {"ok": 3}
    spawned, forked = sorted(
        (connected.read(i.id) for i in connected.list() if i.id != "s"), key=lambda s: s.seed_length
    )
    assert spawned.header.subagent_of == forked.header.subagent_of == "s"
    assert (spawned.seed_length, spawned.messages()[-1]["content"][0]["text"]) == (0, "Noted.")
    assert forked.inherited_events == connected.read("s").events[: forked.seed_length] != ()
    assert connected._backend.stat(forked.id).fork.seed_length == forked.seed_length


def test_a_compacted_session_is_continued_from_its_summary(home, connected):
    early = {"id": "compaction-basic", "config": {"thresholdRatio": 0.005, "retainTokens": 500}}
    with running(home, rows=[early]) as dsh:
        session = dsh.client.start_session("s")
        for number in range(5):
            dsh.say(session, f"Part {number}. " + "word " * 1500)
    assert "compaction/summary" in types(connected.events("s"))
    with running(home) as dsh:
        dsh.say(dsh.client.resume_session("s"), "And now?")
        assert "Part 4." in dsh.last_request and "Part 0." not in dsh.last_request
    assert connected.messages("s") == connected.read("s").messages()


def test_a_headless_run_is_stored(home, connected, tmp_path):
    from deepseek_harness_runtime import bundled_runtime_path

    patch = tmp_path / "patch.yml"
    patch.write_text(json.dumps(harness.only_a_model()))
    with ScriptedModel(["Forty-two."]) as model:
        env = environment(home, tmp_path) | {"DEEPSEEK_BASE_URL": model.url, "DEEPSEEK_API_KEY": "sk-dummy"}
        command = [bundled_runtime_path(), "--profile", "headless", "--patch", patch, "What is the answer?"]
        done = subprocess.run(
            command, env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE
        )
    assert (done.returncode, done.stdout.strip()) == (0, b"Forty-two."), done.stderr
    [info] = connected.list()
    assert "turn/end" in types(connected.events(info.id))


def test_the_web_server_lists_forks_and_exports_sessions(home, connected, tmp_path):
    image = png(8)
    plant_old(connected, "old", cwd=str(tmp_path))
    with connected.create("s", cwd=tmp_path) as writer, writer.turn() as turn:
        turn.user([writer.attach(image)])
        turn.assistant("A blue square.")
    before = connected.read("s")

    with web_server(home) as browser:
        listed = {
            each["sessionId"]: each["formatStatus"] for each in browser.call("session/list", _request={})["items"]
        }
        assert listed == {"s": "current", "old": "migration-required"}
        fork = browser.call("session/fork", request={"sessionId": "s"})["sessionId"]
        archive = zipfile.ZipFile(io.BytesIO(browser.fetch("/api/session.export?sessionId=s&includeDescendants=true")))
        with pytest.raises(HTTPError, match="404"):
            browser.fetch("/api/session.export?sessionId=missing")

    exported = [json.loads(line) for line in archive.read("session.v4.jsonl").splitlines()]
    assert exported[1:] == [event.to_dict() for event in before.events]
    assert [archive.read(name) for name in archive.namelist() if name.startswith("media/")] == [image]
    assert f"subagents/{fork}/session.v4.jsonl" in archive.namelist()
    assert connected.read(fork).inherited_events == before.events


def test_the_stock_harness_continues_after_disconnect(home, tmp_path):
    image = png(9)
    with running(home, ["Before."]) as dsh:
        dsh.say(dsh.client.start_session("old"), "Begun in the folder.")
    assert deepseek.connect(tmp_path / "sessions.db", home).report.totals == {"copied": 1}
    with running(home) as dsh:
        dsh.say(dsh.client.resume_session("old"), "Continued while connected.")
        dsh.say(dsh.client.start_session("new"), prompt_with(image))

    assert deepseek.disconnect(home).report.totals == {"copied": 1, "updated": 1}
    (tmp_path / "sessions.db").unlink()
    with running(home) as dsh:
        assert dsh.child_pid() is None
        dsh.say(dsh.client.resume_session("new"), "And now?")
        assert images_in(dsh.model.requests[-1]) == [image]
        dsh.say(dsh.client.resume_session("old"), "And now?")
        assert "Before." in dsh.last_request and "Continued while connected." in dsh.last_request
