"""An S3 server on loopback (moto), a fresh bucket for each test, and ways to come between a backend and S3."""

import importlib.util
import os
import threading
import zlib
from datetime import datetime
from types import SimpleNamespace

import pytest

from benchmarks import servers


def require(*modules):
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        give_up = pytest.fail if os.environ.get("TURNLOG_REQUIRE_SERVERS") == "1" else pytest.skip
        give_up(f"the S3 tests need {', '.join(missing)}: pip install -e '.[dev]'")


@pytest.fixture(scope="session")
def s3_server():
    """The endpoint's URL."""
    require("moto", "flask", "flask_cors", "s3fs")
    with servers.s3() as endpoint:
        yield endpoint


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """`s3://BUCKET/store`: the bucket is new and empty. The environment leads this process and its children there."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in servers.s3_environment(s3_server).items():
        monkeypatch.setenv(name, value)
    return servers.new_bucket(s3_server)


def raw_s3():
    """A client that goes around the backend."""
    import s3fs

    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


def intercept(backend, handler):
    """Send each of the backend's requests through `handler(send, method, request)`; `send()` makes it."""
    fs = backend._files.fs
    call = fs.__dict__.setdefault("unintercepted", fs.call_s3)
    fs.call_s3 = lambda method, **request: handler(lambda: call(method, **request), method, request)


def stop_intercepting(backend):
    intercept(backend, lambda send, method, request: send())


def record_requests(backend):
    """A list that grows by (method, request) with each request."""
    requests = []

    def record(send, method, request):
        requests.append((method, request))
        return send()

    intercept(backend, record)
    return requests


class MemoryS3:
    """A stand-in for a bucket without versions, for tests that need more runs than a server has time for."""

    def __init__(self):
        require("s3fs")
        self.objects = {}
        self.endpoint = f"http://{type(self).__name__}.invalid"
        self._one_at_a_time = threading.Lock()

    def open(self):
        from fsspec.asyn import get_loop

        from turnlog.backends import open_backend

        backend = open_backend("s3://bucket/store")
        client = SimpleNamespace(
            loop=get_loop(),
            async_impl=True,
            s3=SimpleNamespace(meta=SimpleNamespace(endpoint_url=self.endpoint)),
            call_s3=lambda method, Bucket, **request: getattr(self, method)(**request),
        )
        backend._files._connect = lambda: (client, "bucket/store")
        backend._files._disconnect = lambda fs: None
        return backend

    def session_objects(self):
        """The objects, without the probe's record."""
        return {key: content for key, content in self.objects.items() if "/turnlog-probe/" not in key}

    def put_object(self, Key, Body, IfNoneMatch=None):
        with self._one_at_a_time:
            if IfNoneMatch and Key in self.objects:
                raise refusal(412, "PreconditionFailed")
            self.objects[Key] = Body
        return {}

    def get_object(self, Key, IfMatch=None):
        if Key not in self.objects:
            raise refusal(404, "NoSuchKey")
        if IfMatch not in (None, self._tag(Key)):
            raise refusal(412, "PreconditionFailed")
        content = self.objects[Key]

        async def read():
            return content

        return {"Body": SimpleNamespace(read=read, close=lambda: None)}

    def delete_objects(self, Delete):
        for doomed in Delete["Objects"]:
            self.objects.pop(doomed["Key"], None)
        return {}

    def list_objects_v2(self, Prefix, Delimiter=None):
        # In no order, as in a directory bucket.
        rests = [key.removeprefix(Prefix) for key in list(self.objects) if key.startswith(Prefix)]
        rests.sort(key=lambda rest: zlib.crc32(rest.encode()))
        folders = {Prefix + rest.partition("/")[0] + "/" for rest in rests if Delimiter and "/" in rest}
        keys = [Prefix + rest for rest in rests if not (Delimiter and "/" in rest)]
        moment = datetime(2026, 1, 1)
        return {
            "CommonPrefixes": [{"Prefix": folder} for folder in folders],
            "Contents": [
                {"Key": key, "Size": len(self.objects[key]), "LastModified": moment, "ETag": self._tag(key)}
                for key in keys
            ],
        }

    def _tag(self, key):
        return str(hash(self.objects[key]))


def refusal(status, code):
    """The error that s3fs raises for such a reply."""
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    reply = {"Error": {"Code": code, "Message": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(ClientError(reply, "request"))
