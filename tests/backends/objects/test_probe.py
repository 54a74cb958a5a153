"""A server whose conditional create is not atomic is never written to."""

import json
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.s3 import MemoryS3, intercept, raw_s3, record_requests, refusal
from turnlog.backends import open_backend
from turnlog.backends.contract import create_store
from turnlog.backends.testing import logs
from turnlog.backends.testing.logs import rows
from turnlog.format.errors import ConfigError


class CheckThenStore(MemoryS3):
    """It refuses a second create that comes later, but not one that comes at the same time, as SeaweedFS 4.09 does."""

    def put_object(self, Key, Body, IfNoneMatch=None):
        if IfNoneMatch and Key in self.objects:
            raise refusal(412, "PreconditionFailed")
        time.sleep(0.05)
        self.objects[Key] = Body
        return {}


def test_a_server_that_checks_and_then_stores_is_refused_and_left_empty():
    server = CheckThenStore()
    backend = server.open()
    for _ in range(2):
        with pytest.raises(ConfigError, match="not atomic"):
            logs.create(backend, "s")
    assert server.objects == {}


def test_a_store_that_an_earlier_turnlog_made_on_such_a_server_can_only_be_read():
    server = CheckThenStore()
    stored = json.loads((Path(__file__).parents[1] / "test_objects_layout_1.json").read_text())
    before = {key: bytes.fromhex(content) for key, content in stored.items()}
    server.objects = dict(before)
    with pytest.raises(ConfigError, match="not atomic"):
        logs.append(server.open(), "s", rows(3, 4))
    assert (logs.body(server.open(), "s"), server.objects) == (rows(0, 3), before)


@pytest.mark.parametrize("difference", ["address", "software"])
def test_a_pass_does_not_count_for_another_server(difference):
    sound, faulty = MemoryS3(), CheckThenStore()
    logs.create(sound.open(), "s")
    faulty.objects = sound.objects
    if difference == "software":
        faulty.endpoint = sound.endpoint
    backend = faulty.open()
    if difference == "software":
        headers = {"ResponseMetadata": {"HTTPHeaders": {"server": "Other 1.0"}}}
        intercept(backend, lambda send, method, request: send() | headers)
    with pytest.raises(ConfigError, match="not atomic"):
        logs.append(backend, "s", rows(0, 1))


def test_a_server_that_has_passed_is_not_raced_again():
    server = MemoryS3()
    logs.create(server.open(), "s")
    requests = record_requests(backend := server.open())
    backend.claim("s").release()
    assert [method for method, request in requests if "probe" in str(request)] == ["get_object", "put_object"]


def test_what_a_killed_probe_left_does_not_keep_a_store_from_being_made():
    server = MemoryS3()
    server.objects["store/turnlog-probe/0123456789abcdef/0"] = b"x"
    assert not server.open().exists()
    logs.create(server.open(), "s")
    assert logs.ids(server.open()) == ["s"]


@pytest.mark.parametrize("passed_earlier", [False, True])
def test_a_server_that_ignores_the_condition_is_not_written_to(s3_url, passed_earlier):
    if passed_earlier:
        with closing(open_backend(s3_url)) as backend:
            create_store(backend)
    before = raw_s3().find(s3_url)
    with closing(open_backend(s3_url)) as backend:
        call = backend._files.fs.call_s3

        def without_the_condition(send, method, request):
            return call(method, **{name: value for name, value in request.items() if name != "IfNoneMatch"})

        intercept(backend, without_the_condition)
        with pytest.raises(ConfigError, match="not atomic"):
            logs.create(backend, "s")
    assert raw_s3().find(s3_url) == before
