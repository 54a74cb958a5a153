"""Drivers of other packages: the Redis example against a real server, and what turnlog adds to any driver."""

import os
import shutil
import subprocess
import sys
import tomllib
import traceback
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest

import turnlog
from benchmarks.servers import free_port, wait_until_listening
from tests.support.blobs import DictBlobs
from turnlog.backends import BackendError, ConfigError, CorruptLogError
from turnlog.backends.testing import BlobStoreConformance, logs
from turnlog.backends.testing.logs import rows

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "turnlog-redis"


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    """The URL of a server of this run's own. Its password keeps the tests from using any other."""
    if not (shutil.which("redis-server") and find_spec("redis")):
        give_up = pytest.fail if os.environ.get("TURNLOG_REQUIRE_SERVERS") == "1" else pytest.skip
        give_up("the Redis tests need redis-server on PATH, and: pip install redis")
    port, password = free_port(), uuid.uuid4().hex
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--requirepass", password, "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("redis"), stdout=subprocess.DEVNULL) as server:
        try:
            wait_until_listening(server, port)
            yield f"redis://:{password}@127.0.0.1:{port}/0"
        finally:
            server.kill()


@pytest.fixture
def redis_url(redis_server, tmp_path, monkeypatch):
    """A new store. This process and its children find the example's entry points, as if it were installed."""
    points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]["turnlog.backends"]
    (metadata := tmp_path / "site" / "turnlog_redis-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: turnlog-redis\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[turnlog.backends]\nredis = {points['redis']}\n")
    for folder in (EXAMPLE, metadata.parent):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return f"{redis_server}#{uuid.uuid4().hex}"


@pytest.mark.server
class TestRedis(BlobStoreConformance):
    @pytest.fixture
    def location(self, redis_url):
        return redis_url


@pytest.mark.server
@pytest.mark.slow
def test_the_installed_example_serves_the_command(redis_server, tmp_path):
    def run(*arguments):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run([sys.executable, "-m", *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    package = shutil.copytree(EXAMPLE, tmp_path / "package")  # Building leaves files behind.
    run("pip", "install", "--no-deps", "--target", tmp_path / "site", package)
    run("turnlog", "copy", EXAMPLE.parent / "sessions", url := f"{redis_server}#installed")
    run("turnlog", "verify", url)
    with turnlog.open(EXAMPLE.parent / "sessions") as source:
        assert len(run("turnlog", "ls", url, "--json").splitlines()) == len(source.list()) > 0


@pytest.mark.server
def test_stores_in_one_database_are_apart_and_errors_show_no_password(redis_url):
    with turnlog.open(redis_url) as store, turnlog.open(f"{redis_url}:keys") as neighbour:
        store.create("a", labels={"user": "7"}).close()
        neighbour.create("b").close()
        assert [[session.id for session in each.list()] for each in (store, neighbour)] == [["a"], ["b"]]
    wrong = redis_url.replace("://:", "://:hunter2")
    with pytest.raises(BackendError, match="AuthenticationError") as caught, turnlog.open(wrong) as store:
        store.list()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_the_example_has_at_most_120_lines():
    assert sum(len((EXAMPLE / name).read_text().splitlines()) for name in ("turnlog_redis.py", "pyproject.toml")) <= 120


def test_a_driver_whose_create_overwrites_is_never_written_to():
    driver = DictBlobs()
    driver.create = lambda key, data: driver.put(key, data) or True
    with pytest.raises(ConfigError, match="not atomic"):
        logs.create(driver.open(), "s")
    assert driver.values == {}


@pytest.mark.parametrize(("key", "error"), [("photos/1", ConfigError), ("journal/s/000000000001", CorruptLogError)])
def test_blobs_without_a_marker_are_refused_and_left_alone(key, error):
    (driver := DictBlobs()).put(key, b"x")
    with pytest.raises(error):
        logs.create(driver.open(), "s")
    assert [*driver.values] == [key]


@pytest.mark.usefixtures("eager_pruning")
def test_without_tags_a_reader_never_takes_a_stray_for_the_record_that_it_saw_listed():
    driver, rival = DictBlobs(), DictBlobs()
    at = logs.create(writer := driver.open(), "s")
    rival.values = dict(driver.values)
    logs.append(rival.open(), "s", rows(0, 1, "never acknowledged"))
    stray = "journal/s/000000000002"
    logs.append(writer, "s", rows(0, 1))

    def get(key):
        if key == stray:
            del driver.get
            logs.append(writer, "s", rows(1, 2))
            assert driver.create(stray, rival.get(stray))
        return DictBlobs.get(driver, key)

    driver.get = get
    assert logs.body(driver.open(), "s", after=at) == rows(0, 2)
    assert stray in driver.values


def test_without_tags_a_reader_is_not_starved_by_a_writer_that_is_as_fast():
    driver, writers = DictBlobs(), DictBlobs()
    writers.values = driver.values
    at = [logs.create(writers.open(), "s")]
    with logs.claimed(writers.open(), "s") as claim:

        def append_and_list(prefix):
            at.append(claim.append(rows(len(at) - 1, len(at)), at[-1]))
            return writers.list(prefix)

        driver.list = append_and_list
        assert driver.open().stat("s").live.revision in at[1:]
