"""The official harness at work in a whole home, with images, subagents and its own export. All of it is on loopback."""

import base64
import http.cookiejar
import json
import os
import re
import subprocess
import tempfile
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from benchmarks import harness
from tests.support.scripted_model import ScriptedModel

MODEL_WITH_IMAGES = "deepseek-flash"
SUBAGENT_PLUGINS = [
    {"id": "subagent", "name": "@deepseek-ai/dsh-subagent"},
    {"id": "spawn", "name": "@deepseek-ai/dsh-subagent-spawn-in-process", "config": {"providerName": "spawn"}},
    {"id": "tool", "name": "@deepseek-ai/dsh-tool-subagent", "config": {"provider": "spawn", "toolName": "subagent"}},
]
# The parts of the web profile that would reach beyond this machine.
OUTWARD_PLUGINS = (
    *harness.REPORTING_PLUGINS,
    *("session-telemetry-otel", "desktop-product-telemetry", "product-analytics"),
    *("llm-deepseek", "llm-deepseek-account", "llm-pi-ai", "deepseek-account", "account-controller"),
    *("web-search-deepseek", "web-deepseek-api", "web-fetch-http"),
)


@contextmanager
def running_in(home, cwd, replies=()):
    """The SDK's `DeepSeekHarness` in that home, with a `subagent` tool, and the `ScriptedModel` that it talks to."""
    from deepseek_harness import DeepSeekHarness

    with tempfile.TemporaryDirectory() as scratch, ScriptedModel(replies) as model:
        patch = Path(scratch, "patch.yml")
        patch.write_text(json.dumps([*harness.profile_patch(home / "sessions"), {"insert": SUBAGENT_PLUGINS}]))
        with DeepSeekHarness(
            profile=harness.PROFILE,
            patches=(str(patch),),
            dsh_home=str(home),
            cwd=str(cwd),
            model=MODEL_WITH_IMAGES,
            base_url=model.url,
            api_key="sk-dummy",
            env={"HOME": scratch, "TMPDIR": scratch, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
            request_timeout_seconds=60,
            shutdown_timeout_seconds=60,
        ) as client:
            yield client, model


def prompt_with(image):
    """A prompt for the SDK with a PNG image in it."""
    block = {"type": "image", "data": base64.b64encode(image).decode(), "mimeType": "image/png"}
    return [{"type": "text", "text": "What is in this picture?"}, block]


def images_in(request):
    """The bytes of the images that a request to the model has."""
    blocks = [block for message in request["messages"] for block in message["content"]]
    return [base64.b64decode(block["source"]["data"]) for block in blocks if block["type"] == "image"]


def export(home, session_id):
    """The zip that the harness's web server gives a browser for a session and its descendants."""
    from deepseek_harness_runtime import bundled_runtime_path

    with tempfile.TemporaryDirectory() as scratch:
        patch = Path(scratch, "patch.yml")
        patch.write_text(json.dumps([{"id": plugin, "disabled": True} for plugin in OUTWARD_PLUGINS]))
        env = {"PATH": os.defpath, "HOME": scratch, "TMPDIR": scratch, "DSH_HOME": str(home)}
        command = [bundled_runtime_path(), "--profile", "web", "--patch", patch, "--no-open", "--port", "0"]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=env, cwd=scratch, text=True, **streams) as server:
            try:
                # It prints the address that it has bound. Opening that signs a browser in.
                address = next(
                    found[0] for line in server.stdout if (found := re.search(r"http://127\.0\.0\.1:\S+", line))
                )
                cookies = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
                browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), cookies)
                browser.open(address, timeout=60).close()
                query = urllib.parse.urlencode({"sessionId": session_id, "includeDescendants": "true"})
                with browser.open(urllib.parse.urljoin(address, f"/api/session.export?{query}"), timeout=60) as reply:
                    return reply.read()
            finally:
                server.kill()
