"""The official harness in a home that may be connected to a store, with a scripted model. All of it is on loopback."""

import http.cookiejar
import json
import os
import re
import subprocess
import tempfile
import time
import urllib.parse
import urllib.request
import uuid
from contextlib import contextmanager
from pathlib import Path

import turnlog
from benchmarks import harness
from tests.support.scripted_model import ScriptedModel

PATIENCE = 60


class Running:
    """A harness that the SDK has started, and the model that is all it talks to."""

    def __init__(self, client, model, home):
        self.client, self.model = client, model
        mine = {f"DSH_HOME={home}", f"DEEPSEEK_BASE_URL={model.url}"}
        [self.pid] = [pid for pid in _children(os.getpid()) if mine <= set(_strings(pid, "environ"))]

    def say(self, session, prompt):
        """Run a turn that must complete."""
        result = session.run(prompt)
        assert result.finish_reason == "completed", result.events[-1:]
        return result

    def child_pid(self):
        """The plugin's Python process, or None."""
        return next(
            (pid for pid in _children(self.pid) if "turnlog.adapters.deepseek" in _strings(pid, "cmdline")), None
        )

    @property
    def last_request(self):
        """What the model was last sent, as text."""
        return json.dumps(self.model.requests[-1]["messages"], ensure_ascii=False)


@contextmanager
def running(home, replies=(), *, profile=harness.PROFILE, rows=(), env=None):
    """Start the harness in that home, with its parent folder as the project. `rows` are a further patch."""
    with ScriptedModel(replies) as model, harness.sdk(home, model.url, profile=profile, rows=rows, env=env) as client:
        yield Running(client, model, home)


def run_script(home, script, *, rows=(), **job):
    """Start the harness with a plugin of the tests that writes one JSON value to `job.out` and ends the process."""
    from deepseek_harness_runtime import bundled_runtime_path

    with tempfile.TemporaryDirectory() as scratch:
        out, patch = Path(scratch, "out.json"), Path(scratch, "patch.yml")
        plugin = {"id": "test-script", "name": str(script), "config": {"out": str(out), **job}}
        patch.write_text(json.dumps([*harness.disabled(*harness.OUTWARD_PLUGINS), *rows, {"insert": [plugin]}]))
        command = [bundled_runtime_path(), "--profile", harness.PROFILE, "--patch", patch]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=environment(home, scratch), cwd=scratch, text=True, **streams) as process:
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()
            said = process.stderr.read()
        assert out.exists(), said
        return json.loads(out.read_text()), said


class Refusal(Exception):
    """The web server has answered with an error."""


class FailedStart(Exception):
    """The web server has ended without serving. The message is all that it printed."""


class Browser:
    """Talks to the harness's web server, which has printed this address. Opening it signs the browser in."""

    def __init__(self, address, process):
        self.process = process
        cookies = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
        self._opener, self._address = urllib.request.build_opener(urllib.request.ProxyHandler({}), cookies), address
        self.fetch(address)

    def fetch(self, path, body=None):
        url = urllib.parse.urljoin(self._address, path)
        with self._opener.open(
            urllib.request.Request(url, body, {"content-type": "application/json"}), timeout=PATIENCE
        ) as reply:
            return reply.read()

    def call(self, method, **arguments):
        request = {"type": "client-request", "rpcId": "1", "method": method, "payload": {"args": arguments}}
        result = json.loads(self.fetch(f"/api/{method}", json.dumps(request).encode()))["result"]
        if not result["ok"]:
            raise Refusal(result["error"]["message"])
        return result["value"]

    def sessions(self):
        """The sidebar's items by id, in its order."""
        return {item["sessionId"]: item for item in self.call("session/list", _request={})["items"]}

    def titles(self):
        return {
            each: item.get("projections", {}).get("values", {}).get("title") for each, item in self.sessions().items()
        }

    def begin(self, cwd, text, *blocks):
        """Start a session with one turn, and return its id."""
        session_id = self.call("session/create", request={"cwd": str(cwd)})["sessionId"]
        self.say(session_id, text, *blocks)
        return session_id

    def prompt(self, session_id, text, *blocks):
        """Return once the prompt is accepted."""
        content = [{"type": "text", "text": text}, *blocks]
        request = {"requestId": str(uuid.uuid4()), "sessionId": session_id, "mode": "queue", "content": content}
        self.call("session/prompt", request=request)

    def say(self, session_id, text, *blocks):
        """Run a turn to its end. If another harness has the session, wait for that one to let go."""

        def is_accepted():
            try:
                self.prompt(session_id, text, *blocks)
            except Refusal as refusal:
                if "already owned" not in str(refusal):
                    raise
                return False
            return True

        wait_until(is_accepted)
        wait_until(lambda: not self.sessions()[session_id]["running"])


@contextmanager
def web_server(home, model=None, rows=()):
    """Start the `web` profile in that home, with a `ScriptedModel` or none, and give a `Browser`."""
    from deepseek_harness_runtime import bundled_runtime_path

    with tempfile.TemporaryDirectory() as scratch:
        patch = Path(scratch, "patch.yml")
        inward = harness.only_a_model() if model else harness.disabled(*harness.OUTWARD_PLUGINS)
        patch.write_text(json.dumps([*inward, *rows]))
        env = environment(home, scratch) | {"DSH_TELEMETRY_DISABLED": "1", "DSH_PERMISSION_MODE": "danger-full-access"}
        env |= {"DEEPSEEK_BASE_URL": model.url, "DEEPSEEK_API_KEY": "sk-dummy"} if model else {}
        command = [bundled_runtime_path(), "--profile", "web", "--patch", patch, "--no-open", "--port", "0"]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=env, cwd=scratch, text=True, **streams) as server:
            try:
                yield Browser(_address(server), server)
                server.terminate()
                server.wait(PATIENCE)
            finally:
                server.kill()


def environment(home, scratch):
    """None of our keys, proxies or harness settings reach it."""
    return {"PATH": os.defpath, "HOME": str(scratch), "TMPDIR": str(scratch), "DSH_HOME": str(home)}


def is_locked(store, session_id):
    try:
        store._backend.claim(session_id).release()
    except turnlog.SessionLockedError:
        return True
    return False


def wait_until(condition):
    """Return its first true result."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def _address(server):
    said = ""
    for line in server.stdout:
        if found := re.search(r"http://127\.0\.0\.1:\S+", line):
            return found[0]
        said += line
    raise FailedStart(said)


def _children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        fields = _read(path).rpartition(")")[2].split()
        if fields[1:2] == [str(pid)]:
            found.append(int(path.parent.name))
    return found


def _strings(pid, name):
    return _read(Path("/proc", str(pid), name)).split("\0")


def _read(path):
    try:
        return path.read_text(errors="replace")
    except OSError:  # The process has just ended.
        return ""
