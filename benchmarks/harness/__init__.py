"""Runs the official DeepSeek Harness runtime on a sessions folder, with no model and no network.

Each verb gives one answer a session, `{"id", "ok": True, ...}` or `{"id", "ok": False, "error": {"name", "message"}}`.
Without ids it takes every session that the harness lists, and the harness leaves out those whose header it cannot
read. A failure of the whole folder is one answer without an id.

    list          `header` and `formatStatus`
    read          `header`, `inheritedEventCount`, the v4 `events` and the model-visible `messages`
    fork          `children` made in memory, one for each seq in `at` that the log has; -1 is its last
    write         stores the answers of `read` (the file `answers`) as new v4 sessions
    hold          opens the session for writing and keeps it so; see `running`
    time-restore  `seconds`, `peak_mib` and `facts`, start-up left out (Linux only)
    time-list     the same for listing the folder, in one answer
    time-append   the same for the mean of `count` durable appends of one event that holds `text`; creates the session
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

RELEASE = "0.2.1rc2"
PROFILE = "sdk-minimal"  # The one that has no telemetry.
# These report the session log and the installed plugins to the model's provider.
REPORTING_PLUGINS = ("session-log-deepseek", "plugin-package-inventory-deepseek")
# Every part of any profile that would reach beyond this machine.
OUTWARD_PLUGINS = (
    *REPORTING_PLUGINS,
    *("session-telemetry-otel", "desktop-product-telemetry", "product-analytics"),
    *("llm-deepseek", "llm-deepseek-account", "llm-pi-ai", "deepseek-account", "account-controller"),
    *("web-search-deepseek", "web-deepseek-api", "web-fetch-http"),
)
MODEL_WITH_IMAGES = "deepseek-flash"

Answer = dict[str, Any]


class HarnessError(Exception):
    """The runtime is missing or gave no answer. A session that it refuses is an answer, not an error."""


def why_unavailable() -> str | None:
    try:
        installed = metadata.version("deepseek-harness-sdk")
    except metadata.PackageNotFoundError:
        installed = None
    return None if installed == RELEASE else f"needs the official harness: pip install deepseek-harness-sdk=={RELEASE}"


def profile_patch(root: Path, compression: str | None = None) -> list[dict[str, Any]]:
    """Point the runtime at `root`. It does not detect an encoding, so the default is the one that the folder holds."""
    compression = compression or ("none" if any(root.glob("*/*/session*.jsonl")) else "zstd")
    sessions = {"id": "sessions", "config": {"root": str(root.resolve()), "compression": compression}}
    return [sessions, *disabled(*REPORTING_PLUGINS)]


def disabled(*plugins: str) -> list[dict[str, Any]]:
    """The rows of a patch that switch these plugins off."""
    return [{"id": plugin, "disabled": True} for plugin in plugins]


def only_a_model() -> list[dict[str, Any]]:
    """A patch after which the model's URL is all that a profile talks to, and only for its turns."""
    return disabled("session-title-llm", *(plugin for plugin in OUTWARD_PLUGINS if plugin != "llm-deepseek"))


@contextmanager
def sdk(
    home: Path, model_url: str, *, profile: str, rows: Iterable[Any] = (), env: Mapping[str, str] | None = None
) -> Iterator[Any]:
    """The SDK's `DeepSeekHarness`, started in that home with the home's parent as its project. `rows` are a patch."""
    from deepseek_harness import DeepSeekHarness

    with tempfile.TemporaryDirectory() as scratch:
        patch = Path(scratch, "patch.yml")
        patch.write_text(json.dumps([*only_a_model(), *rows]))
        with DeepSeekHarness(
            profile=profile,
            patches=(str(patch),),
            dsh_home=str(home),
            cwd=str(home.parent),
            model=MODEL_WITH_IMAGES,
            base_url=model_url,
            api_key="sk-dummy",
            # The SDK passes on our environment, where a proxy would take the requests off this machine.
            env={"HOME": scratch, "TMPDIR": scratch, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", **(env or {})},
            initialize_timeout_seconds=60,
            request_timeout_seconds=60,
            shutdown_timeout_seconds=60,
        ) as client:
            yield client


def ask(verb: str, root: Path, *ids: str, **options: Any) -> list[Answer]:
    """Run one verb in a fresh runtime. `options` are `compression` ("zstd" or "none"), `home` and the verb's own."""
    with running(verb, root, *ids, **options) as answers:
        return load_answers(answers)


def load_answers(path: Path) -> list[Answer]:
    with path.open("rb") as lines:
        return [json.loads(line) for line in lines]


@contextmanager
def running(
    verb: str, root: Path, *ids: str, compression: str | None = None, home: Path | None = None, **options: Any
) -> Iterator[Path]:
    """Give the file of answers once the verb is done. With `hold`, the runtime lives until the block ends."""
    if reason := why_unavailable():
        raise HarnessError(reason)
    from deepseek_harness_runtime import bundled_runtime_path

    with tempfile.TemporaryDirectory() as scratch:
        answers, patch, errors = (Path(scratch, name) for name in ("answers.jsonl", "patch.yml", "stderr"))
        answers.touch()
        job = {"verb": verb, "ids": ids, "out": answers, **options}
        Path(scratch, "job.json").write_text(json.dumps(job, default=os.path.abspath))
        plugin = {"id": "turnlog-driver", "name": str(Path(__file__).resolve().with_name("plugin.mjs"))}
        no_model = {"id": "llm-deepseek", "disabled": True}
        patch.write_text(json.dumps([*profile_patch(root, compression), no_model, {"insert": [plugin]}]))
        # None of the caller's keys, proxies or harness settings reach it.
        env = {"PATH": os.defpath, "HOME": scratch, "TMPDIR": scratch, "DSH_HOME": str(home or f"{scratch}/home")}
        command = [bundled_runtime_path(), "--profile", PROFILE, "--patch", patch]
        pipe = subprocess.PIPE  # The runtime exits when its standard input closes.
        with (
            errors.open("wb") as stderr,
            subprocess.Popen(command, env=env, cwd=scratch, stdin=pipe, stdout=pipe, stderr=stderr) as process,
        ):
            try:
                assert process.stdout
                if b"done\n" not in process.stdout:
                    said = errors.read_text(errors="replace")[-2000:]
                    raise HarnessError(f"the harness ended with status {process.wait()} during {verb}: {said}")
                yield answers
            finally:
                process.kill()
