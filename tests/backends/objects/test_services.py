"""The rules that particular S3 services and bucket policies add."""

import base64
import hashlib
import time
from contextlib import closing

import pytest

from tests.support.s3 import MemoryS3, intercept, refusal
from turnlog.backends import BackendError, open_backend
from turnlog.backends.testing import logs
from turnlog.backends.testing.logs import rows


def test_a_limit_of_one_write_a_second_to_a_key_fails_no_write():
    backend, written = MemoryS3().open(), {}

    def limited(send, method, request):
        if method == "put_object":
            now = time.monotonic()
            if (first := written.setdefault(request["Key"], now)) is not now and now - first < 1:
                raise refusal(429, "TooManyRequests")
        return send()

    intercept(backend, limited)
    logs.create(backend, "s", rows(0, 1))
    for checkpoint in (b"first", b"second"):
        logs.save_checkpoint(backend, "s", checkpoint)
    assert (logs.body(backend, "s"), backend.checkpoints.load("s")) == (rows(0, 1), b"second")


def test_a_read_that_is_refused_as_too_frequent_is_not_taken_for_damage():
    bucket = MemoryS3()
    logs.create(bucket.open(), "s", rows(0, 1))
    backend = bucket.open()  # The one that wrote the session remembers it, and would fetch nothing.

    def limited(send, method, request):
        if method == "get_object":
            raise refusal(429, "TooManyRequests")
        return send()

    intercept(backend, limited)
    with pytest.raises(BackendError, match="429"):
        backend.stat("s")


def test_a_delete_carries_the_checksum_that_older_servers_demand(s3_url):
    with closing(open_backend(s3_url)) as backend:
        sent = []
        backend._files.fs.s3.meta.events.register(
            "before-send.s3.DeleteObjects", lambda request, **_: sent.append(request)
        )
        logs.create(backend, "s", rows(0, 1))
        logs.delete(backend, "s")
    assert sent
    for request in sent:
        assert request.headers["Content-MD5"] == base64.b64encode(hashlib.md5(request.body).digest())
        assert not [name for name in request.headers if "checksum" in name.lower()]


def test_a_policy_that_demands_a_condition_on_every_write_is_met(s3_url):
    def policy(send, method, request):
        if method == "put_object" and not {"IfMatch", "IfNoneMatch"} & request.keys():
            raise refusal(403, "AccessDenied")
        return send()

    with closing(open_backend(s3_url)) as backend:
        intercept(backend, policy)
        logs.create(backend, "s", rows(0, 1))
        logs.commit(backend, "s", labels={"user": "7"})
        for checkpoint in (b"first", b"second"):
            logs.save_checkpoint(backend, "s", checkpoint)
            assert backend.checkpoints.load("s") == checkpoint
        assert backend.stat("s").labels == {"user": "7"}
