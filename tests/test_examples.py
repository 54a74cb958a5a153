"""The programs in `examples/`, run as a user runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import turnlog
from tests.support import harness
from tests.support.scripted_model import ScriptedModel

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("default", "variable", "url"),
    [
        ("database", "", "sqlite:///{}/data/sessions.db"),
        ("compressed", "", "zstd://{}/data/compressed"),
        ("database", "@plain", "jsonl://{}/data/plain"),
    ],
)
def test_the_small_harness_is_killed_resumed_and_forked_wherever_its_config_says(tmp_path, default, variable, url):
    config = (EXAMPLES / "turnlog.toml").read_text()
    (tmp_path / "turnlog.toml").write_text(config.replace('default = "database"', f'default = "{default}"'))
    program = [sys.executable, EXAMPLES / "small_harness.py"]
    options = {"cwd": tmp_path, "env": os.environ | {"TURNLOG_STORE": variable}, "text": True}

    def run(*arguments):
        return subprocess.check_output([*program, *arguments], **options).splitlines()[-1]

    assert run("say", "demo", "wait 0") == "I have read 4 messages. The last says: The time is up."
    with subprocess.Popen([*program, "say", "demo", "wait 60"], stdout=subprocess.PIPE, **options) as victim:
        assert victim.stdout.readline() == "waiting 60 s\n"
        victim.kill()
    assert run("say", "demo", "hello") == "I have read 9 messages. The last says: hello"
    run("fork", "demo", "other")
    assert run("say", "other", "branch") == "I have read 11 messages. The last says: branch"

    with turnlog.open(url.format(tmp_path)) as store:
        demo, other = store.read("demo"), store.read("other")
    endings = [event.data["reason"]["kind"] for event in demo.events if event.type == "turn/end"]
    assert endings == ["completed", "interrupted", "completed"]
    assert other.inherited_events == demo.events


@pytest.mark.slow
@harness.needs_harness
def test_a_harness_home_is_mirrored_and_a_second_home_continues_the_session(tmp_path):
    with ScriptedModel(["Lima first.", "Then Cusco."]) as model:
        # Nothing of our own environment, where a proxy or a real key might be.
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
        env |= {"DEEPSEEK_BASE_URL": model.url, "DEEPSEEK_API_KEY": "sk-dummy"}

        def run(home, prompt):
            command = [sys.executable, EXAMPLES / "mirror_harness_home.py", home, "mirror.db", "trip", prompt]
            return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

        assert run("laptop", "Plan a trip.") == "Lima first."
        assert run("server", "And then?") == "Then Cusco."
    sent = [message["content"][0]["text"] for message in model.requests[-1]["messages"]]
    assert sent == ["Plan a trip.", "Lima first.", "And then?"]
    with turnlog.open(tmp_path / "mirror.db") as mirror, turnlog.open(tmp_path / "server" / "sessions") as server:
        assert mirror.read("trip") == server.read("trip")
        assert mirror.read("trip").messages()[-1]["content"][0]["text"] == "Then Cusco."
