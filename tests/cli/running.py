"""Running the installed command: through pipes, on a terminal, or in the background."""

import json
import os
import pty
import signal
import subprocess
import sysconfig
import time
import tty
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import turnlog

COMMAND = Path(sysconfig.get_path("scripts"), "turnlog")
EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "sessions"
OLD = ["hello-v0", "helper-v3", "review-v3", "translate-v2", "units-v1"]
ALL = ["dinner-fork", "dinner-v4", *OLD]
PATIENCE = 60
_PERSONAL = ("TURNLOG_STORE", "PYTHONUNBUFFERED", "COLUMNS", "NO_COLOR", "PAGER", "LESS")


def environment(**variables):
    inherited = {key: value for key, value in os.environ.items() if key not in _PERSONAL}
    # The harness's home leads nowhere, so that no test reads the sessions of whoever runs it.
    return inherited | {"PYTHONIOENCODING": "utf-8", "TERM": "xterm", "DSH_HOME": os.devnull} | variables


def run(*arguments, status=0, answer=b"", cwd=None, **variables):
    """Fails on any other exit status, and on a traceback."""
    done = subprocess.run(
        [COMMAND, *arguments],
        input=answer,
        capture_output=True,
        cwd=cwd,
        env=environment(**variables),
        timeout=PATIENCE,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def objects(*arguments, **keywords):
    """What `--json` prints, by id."""
    return {each["id"]: each for each in map(json.loads, run(*arguments, "--json", **keywords).stdout.splitlines())}


def statuses(*arguments, **keywords):
    return {session_id: each["status"] for session_id, each in objects(*arguments, **keywords).items()}


@contextmanager
def started(*arguments, cwd=None, variables=None, **streams):
    """In a process group of its own, as a shell would start it."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    # Tests that a script runs in the background ignore Ctrl-C, and would pass that on.
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [COMMAND, *arguments],
        cwd=cwd,
        env=environment(**variables or {}),
        start_new_session=True,
        preexec_fn=hear_ctrl_c,
        **streams,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def on_terminal(*arguments, streams=("stdout", "stderr"), status=0, **variables):
    """Exactly what a terminal is sent."""
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    with (
        started(*arguments, variables=variables, **dict.fromkeys(streams, terminal)) as process,
        open(screen, "rb", buffering=0) as reader,
    ):
        os.close(terminal)
        sent = b""
        with suppress(OSError):  # How Linux tells that the other end is closed.
            while chunk := reader.read(65536):
                sent += chunk
        assert process.wait(PATIENCE) == status, sent
    return sent.decode()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def user_message(text):
    return {"id": "u", "role": "user", "source": {"kind": "user"}, "content": [{"type": "text", "text": text}]}


def write_log(root, session_id, events=(), *, tail=b"", **header):
    """Put a v4 log into a plain folder without checking it. Events are (type, data) or (type, data, more keys)."""
    with turnlog.open(f"jsonl://{root}") as store:
        store.create(session_id, cwd=header.get("cwd")).close()
        path = Path(store.stat(session_id).location)
    rows = [json.loads(path.read_bytes()) | header]
    for seq, (kind, data, *more) in enumerate(events):
        surface = {"surfaceOp": "append"} if kind == "user/message" else {}
        rows.append({"type": kind, "seq": seq, "time": 1000, "data": data, **surface, **(more[0] if more else {})})
    text = "".join(json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows)
    path.write_bytes(text.encode("utf-8", "backslashreplace") + tail)
    return path
