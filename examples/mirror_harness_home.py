"""Keep a DeepSeek Harness home mirrored in SQLite, and continue a session from any other home.

python mirror_harness_home.py laptop mirror.db trip "Plan a week in Peru."
python mirror_harness_home.py server mirror.db trip "Make it two weeks."

Needs `pip install deepseek-harness-sdk`, and DEEPSEEK_API_KEY (with DEEPSEEK_BASE_URL for another server).
"""

import argparse
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from deepseek_harness import DeepSeekHarness

import turnlog


def require_ok(report):
    for outcome in report.failures:
        raise SystemExit(f"{outcome.id}: {outcome.status}: {outcome.reason}")


@contextmanager
def mirrored(folder, mirror):
    """Copy what is new twice a second while the block runs, and once more at its end."""
    stop = threading.Event()

    def follow():
        for report in turnlog.follow(folder, mirror, interval=0.5, stop=stop):
            last = report
        return last

    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(follow)
        try:
            yield
        finally:
            stop.set()
    require_ok(following.result())


def harness(home):
    """One that keeps plain logs in HOME/sessions, and uploads nothing but its requests to the model."""
    patch = [
        {"id": "sessions", "config": {"root": str(home / "sessions"), "compression": "none"}},
        {"id": "session-log-deepseek", "disabled": True},
        {"id": "plugin-package-inventory-deepseek", "disabled": True},
    ]
    (home / "patch.yml").write_text(json.dumps(patch))
    # It writes the last of a log as it shuts down, which by default it is given only a second for.
    return DeepSeekHarness(
        dsh_home=str(home), profile="sdk-minimal", patches=(str(home / "patch.yml"),), shutdown_timeout_seconds=60
    )


def run(home, database, session_id, prompt):
    (home / "sessions").mkdir(mode=0o700, parents=True, exist_ok=True)
    with turnlog.open(f"jsonl://{home}/sessions") as folder, turnlog.open(database) as mirror:
        if mirror.exists():  # Fetch what other homes have added.
            require_ok(turnlog.copy(mirror, folder))
        is_known = any(info.id == session_id for info in folder.list())
        with mirrored(folder, mirror), harness(home) as agent:
            session = agent.resume_session(session_id) if is_known else agent.start_session(session_id)
            return session.run(prompt).final_response


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("home", "database", "session", "prompt"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    try:
        print(run(Path(arguments.home).resolve(), arguments.database, arguments.session, arguments.prompt))
    except turnlog.TurnlogError as error:
        raise SystemExit(str(error)) from None
