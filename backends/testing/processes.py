"""Real writer processes: what they do, and how a test starts and ends them."""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import count
from typing import Any

from turnlog.backends.contract import Backend
from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import change, claimed, create, header_line, revision, rows
from turnlog.format.errors import SessionExistsError, SessionLockedError

BATCH_ROWS = 3
CONTESTED_IDS = [f"contested-{number}" for number in range(5)]


class WriterProcess:
    """The test's end of a child process that writes to the store."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self._process, self._orders, self._reports = process, process.stdin, process.stdout

    def tell(self, order: object) -> None:
        """Send it a value."""
        pickle.dump(order, self._orders)
        self._orders.flush()

    def hear(self) -> str:
        """Wait for its next report."""
        line = self._reports.readline()
        assert line, "the writer process ended early; see the captured stderr"
        return line.decode().strip()

    def kill(self) -> list[str]:
        """End it with no chance to tidy up, and return what it had reported that was not yet heard."""
        self._process.kill()
        self._process.wait()
        return self._reports.read().decode().split()


@contextmanager
def writer_process(location: str, options: Mapping[str, Any]) -> Iterator[WriterProcess]:
    """Its first report says that it is ready. It then waits to be told a function of this module, with arguments."""
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            writer = WriterProcess(process)
            writer.tell((location, dict(options)))
            yield writer
        finally:
            process.kill()


def serve() -> None:
    """The child's main function."""
    with closing(open_backend(*pickle.load(sys.stdin.buffer))) as backend:
        backend.exists()  # Loads drivers and connects, so that racing processes start level.
        _report("ready")
        job: Callable[..., None]
        job, *arguments = pickle.load(sys.stdin.buffer)
        job(backend, *arguments)


def race_to_create(backend: Backend, name: str) -> None:
    """Try to create each contested session, and report which ones this process got."""
    won = []
    for session_id in CONTESTED_IDS:
        with suppress(SessionExistsError, SessionLockedError):
            create(backend, session_id, rows(0, 1, name), header=header_line(session_id, cwd=f"/{name}"))
            won.append(session_id)
    create(backend, name)
    _report(" ".join(won))


def keep_appending(backend: Backend, first_seq: int) -> None:
    """Append batches until killed, and report the number of rows after each."""
    with claimed(backend, "s") as claim:
        at = revision(backend, "s")
        for seq in count(first_seq, BATCH_ROWS):
            at = claim.append(rows(seq, seq + BATCH_ROWS), at)
            _report(seq + BATCH_ROWS)


def keep_replacing(backend: Backend, first_number: int) -> None:
    """Replace the log until killed, and report the number of each log."""
    with claimed(backend, "s") as claim:
        for number in count(first_number):
            entry = backend.stat("s")
            staged = claim.stage(header_line("s"), [numbered_log(number)])
            claim.commit(change(entry.live.revision, live=staged, drop=entry.backups, notes=b"%d" % number))
            _report(number)


def numbered_log(number: int) -> bytes:
    """The rows of the log with this number."""
    return rows(0, 50, f"log {number}")


def _report(value: object) -> None:
    sys.stdout.write(f"{value}\n")
    sys.stdout.flush()
