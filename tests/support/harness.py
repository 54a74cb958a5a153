"""The official DeepSeek Harness as a second opinion. `benchmarks.harness` describes the answers.

Each call starts a runtime, which takes about a second, so ask about many sessions at once.
"""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks import harness
from tests.support.scripted_model import ScriptedModel

needs_harness = pytest.mark.skipif(bool(harness.why_unavailable()), reason=harness.why_unavailable() or "")


class Refused(Exception):
    """The harness would not do it. The message is the harness's own."""


def listing(root):
    """Each listed session's answer, by id."""
    return _by_id(harness.ask("list", Path(root)))


def read(root, *ids):
    """Each session's answer by id, a refusal being one with `ok` false. Without ids, all that the harness lists."""
    return _by_id(harness.ask("read", Path(root), *ids))


def fork(root, *ids, at):
    """The children that the harness makes of each session at those seqs, by the parent's id. Nothing is written."""
    return _by_id(harness.ask("fork", Path(root), *ids, at=at))


@contextmanager
def hold(root, session_id):
    """Have a running harness keep a v4 session open for writing. `Refused` if it cannot, as when the lock is taken."""
    with harness.running("hold", Path(root), session_id) as answers:
        [answer] = harness.load_answers(answers)
        if not answer["ok"]:
            raise _refusal(answer)
        yield


def resume(root, session_id, prompt="Continue.", *, replies=()):
    """Have the SDK continue a session in place for one turn, and return the last request that its model was sent.

    The request has `system`, `messages` and `tools`. The session's `cwd` must exist. `Refused` if no turn completes.
    """
    from deepseek_harness.errors import JsonRpcError

    with sdk(root, replies=replies) as (client, model):
        try:
            result = client.resume_session(session_id).run(prompt)
        except JsonRpcError as error:
            raise Refused(str(error)) from error
    if result.finish_reason != "completed":
        raise Refused(json.dumps([event["data"] for event in result.events if event["type"] == "turn/end"]))
    return model.requests[-1]


@contextmanager
def sdk(root, *, cwd=None, replies=(), compression=None, **options):
    """The SDK's `DeepSeekHarness` on the sessions folder `root`, and the `ScriptedModel` that is all it talks to."""
    from deepseek_harness import DeepSeekHarness

    with tempfile.TemporaryDirectory() as home, ScriptedModel(replies) as model:
        patch = Path(home, "patch.yml")
        patch.write_text(json.dumps(harness.profile_patch(Path(root), compression)))
        with DeepSeekHarness(
            profile=harness.PROFILE,
            patches=(str(patch),),
            dsh_home=home,
            cwd=str(cwd or home),
            base_url=model.url,
            api_key="sk-dummy",
            # The SDK passes on our environment, where a proxy would take the requests off this machine.
            env={"HOME": home, "TMPDIR": home, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
            request_timeout_seconds=60,
            # The log is flushed at shutdown, and by default the SDK kills the runtime after one second of that.
            shutdown_timeout_seconds=60,
            **options,
        ) as client:
            yield client, model


def _by_id(answers):
    for answer in answers:
        if "id" not in answer:
            raise _refusal(answer)
    return {answer["id"]: answer for answer in answers}


def _refusal(answer):
    return Refused("{name}: {message}".format(**answer["error"]))
