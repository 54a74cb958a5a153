"""Throw-away PostgreSQL and S3 servers on loopback, for the benchmarks and the tests."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.results import MeasurementError

PASSWORD = "test-password"

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# moto tests a PUT's condition and then stores the object, with nothing to keep a second PUT out. S3 does both at once.
_S3_SERVER = """
import threading
from moto import server
from moto.s3.responses import S3Response

def put_object(response, put=S3Response.put_object, one_at_a_time=threading.Lock()):
    with one_at_a_time:
        return put(response)

S3Response.put_object = put_object
server.main()
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def postgres_binaries() -> Path | None:
    """The folder with the server's programs, if they are installed."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(initdb).resolve().parent if initdb else None


class PostgresServer:
    """A server with default settings. Without `fsync` it is quicker, and loses nothing unless the machine stops."""

    def __init__(self, binaries: Path, folder: Path, fsync: bool) -> None:
        self._binaries, self._folder, self._fsync = binaries, folder, fsync
        self._data = folder / "data"
        # PostgreSQL refuses to run as root.
        self._as_owner = ["runuser", "-u", "postgres", "--"] if os.geteuid() == 0 else []
        self.port = free_port()
        self.socket_folder = folder
        (folder / "password").write_text(PASSWORD)
        if self._as_owner:
            for path in (folder, folder / "password"):
                shutil.chown(path, "postgres")
        access = ("-U", "postgres", "-A", "scram-sha-256", "--pwfile", folder / "password")
        self._run("initdb", *access, "-E", "UTF8", "--no-locale", "--no-sync")

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://postgres:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def start(self) -> None:
        settings = f"-h 127.0.0.1 -p {self.port} -k {self.socket_folder} -c fsync={'on' if self._fsync else 'off'}"
        self._run("pg_ctl", "-l", self._folder / "log", "-w", "-o", settings, "start")

    def stop(self) -> None:
        """As in a crash: clients are cut off, and the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "-m", "immediate", "-w", "stop")

    def restart(self) -> None:
        self.stop()
        self.start()

    def _run(self, program: str, *arguments: str | Path) -> None:
        command = [*self._as_owner, self._binaries / program, "-D", self._data, *arguments]
        result = subprocess.run(command, cwd=self._folder, capture_output=True, text=True)
        if result.returncode:
            raise MeasurementError(result.stdout + result.stderr)


@contextmanager
def postgres(*, fsync: bool) -> Iterator[PostgresServer]:
    binaries = postgres_binaries()
    if binaries is None:
        raise MeasurementError("PostgreSQL's initdb and pg_ctl are not on PATH")
    # In the system's temporary folder, since the server's user must be able to enter it.
    with tempfile.TemporaryDirectory(prefix="turnlog-postgres-") as folder:
        server = PostgresServer(binaries, Path(folder), fsync)
        server.start()
        try:
            yield server
        finally:
            server.stop()


def pgbouncer_program() -> str | None:
    return shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


@contextmanager
def pgbouncer(server: PostgresServer) -> Iterator[int]:
    """Run a pooler that gives each transaction the next of its server connections in turn, and give its port."""
    if (program := pgbouncer_program()) is None:
        raise MeasurementError("pgbouncer is not on PATH")
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="turnlog-pgbouncer-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "users").write_text(f'"postgres" "{PASSWORD}"\n')
        settings = [
            "[databases]",
            f"* = host=127.0.0.1 port={server.port}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {port}",
            "unix_socket_dir =",
            "auth_type = scram-sha-256",
            f"auth_file = {folder / 'users'}",
            "pool_mode = transaction",
            "default_pool_size = 4",
            "server_round_robin = 1",
            "ignore_startup_parameters = options",  # As many published configurations have it.
        ]
        (folder / "pgbouncer.ini").write_text("\n".join(settings) + "\n")
        as_owner = ["-u", "postgres"] if os.geteuid() == 0 else []
        log = folder / "log"
        with log.open("w") as output:
            process = subprocess.Popen([program, *as_owner, folder / "pgbouncer.ini"], stderr=output)
        try:
            deadline = time.monotonic() + 30
            while f"listening on 127.0.0.1:{port}" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)
            yield port
        finally:
            process.kill()
            process.wait()


@contextmanager
def s3() -> Iterator[str]:
    """Run moto, and give its endpoint's URL."""
    port = free_port()
    command = [sys.executable, "-c", _S3_SERVER, "-H", "127.0.0.1", "-p", str(port)]
    environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until_listening(server, port)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def s3_environment(endpoint: str) -> dict[str, str]:
    """The variables that lead a client to that endpoint with dummy keys. Remove all others of AWS and fsspec first."""
    return {
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
    }


def new_bucket(endpoint: str) -> str:
    """The URL of a store in a new, empty bucket."""
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    _DIRECT.open(urllib.request.Request(f"{endpoint}/{bucket}", method="PUT")).close()
    return f"s3://{bucket}/store"


def wait_until_listening(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            return
        except OSError:
            time.sleep(0.05)
    raise MeasurementError("the server did not start")
