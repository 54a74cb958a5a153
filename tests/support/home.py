"""The official harness at work in a whole home, with images, subagents and its own export. All of it is on loopback."""

import base64
import json
import tempfile
import urllib.parse
from contextlib import contextmanager
from pathlib import Path

from benchmarks import harness
from tests.support.attachments import png
from tests.support.connected import web_server
from tests.support.logs import files
from tests.support.scripted_model import ScriptedModel

SUBAGENT_PLUGINS = [
    {"id": "subagent", "name": "@deepseek-ai/dsh-subagent"},
    {"id": "spawn", "name": "@deepseek-ai/dsh-subagent-spawn-in-process", "config": {"providerName": "spawn"}},
    {"id": "tool", "name": "@deepseek-ai/dsh-tool-subagent", "config": {"provider": "spawn", "toolName": "subagent"}},
]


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
            model=harness.MODEL_WITH_IMAGES,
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


def picture(shade):
    """A block of a prompt for the web server, with `png(shade)` in it."""
    return {"type": "image", "mediaType": "image/png", "data": base64.b64encode(png(shade)).decode()}


def holders(home, content):
    """The home's files that have these bytes."""
    return [path for path, stored in files(home).items() if content in stored]


def images_in(request):
    """The bytes of the images that a request to the model has."""
    blocks = [block for message in request["messages"] for block in message["content"]]
    return [base64.b64decode(block["source"]["data"]) for block in blocks if block["type"] == "image"]


def export(home, session_id):
    """The zip that the harness's web server gives a browser for a session and its descendants."""
    query = urllib.parse.urlencode({"sessionId": session_id, "includeDescendants": "true"})
    with web_server(home) as browser:
        return browser.fetch(f"/api/session.export?{query}")
