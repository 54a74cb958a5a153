"""In a versioned bucket, what is deleted is gone from the old versions too, or the delete fails."""

from contextlib import closing

import pytest
import zstandard
from fsspec.asyn import sync

import turnlog
from tests.support.s3 import MemoryS3, intercept, raw_s3, record_requests, refusal
from turnlog.backends import open_backend
from turnlog.backends.testing import logs
from turnlog.backends.testing.logs import rows
from turnlog.format.errors import BackendError, ConfigError, SessionNotFoundError

DESTROY = {
    "delete": lambda backend: logs.delete(backend, "s"),
    "free the backup": lambda backend: logs.commit(backend, "s", drop=backend.stat("s").backups),
    "discard": lambda backend: logs.replace(backend, "s", rows(0, 1), discard_displaced=True),
}


class VersionedBucket:
    def __init__(self, url):
        self.name, self.s3 = url.split("/")[2], raw_s3()
        self.call("put_bucket_versioning", VersioningConfiguration={"Status": "Enabled"})

    def call(self, method, **request):
        return self.s3.call_s3(method, Bucket=self.name, **request)

    def hidden(self):
        """The keys that have an old version or a delete marker."""
        listing = self.call("list_object_versions")
        old = [found for found in listing.get("Versions", ()) if not found["IsLatest"]]
        return {found["Key"] for found in old + listing.get("DeleteMarkers", [])}

    def holds(self, text):
        """Whether any version of any object has this text."""
        for found in self.call("list_object_versions")["Versions"]:
            body = self.call("get_object", Key=found["Key"], VersionId=found["VersionId"])["Body"]
            content = sync(self.s3.loop, body.read)
            if content.startswith(zstandard.FRAME_HEADER) and text in zstandard.decompress(content):
                return True
        return False


@pytest.fixture
def bucket(s3_url):
    return VersionedBucket(s3_url)


@pytest.fixture
def backend(bucket, s3_url):
    with closing(open_backend(s3_url)) as backend:
        yield backend


def refuse(backend, what):
    """Take away the permission to list versions, or to delete them."""

    def handler(send, method, request):
        if what == "list" and method == "list_object_versions":
            raise refusal(403, "AccessDenied")
        if what == "delete" and method == "delete_objects" and "VersionId" in request["Delete"]["Objects"][0]:
            return {"Errors": [{"Code": "AccessDenied"}]}
        return send()

    intercept(backend, handler)


def fill(backend, how):
    """A session with a secret, in a segment and in old records, in the log that `how` destroys."""
    logs.create(backend, "s", rows(0, 1, "secret"))
    for seq in range(1, 3):
        logs.append(backend, "s", rows(seq, seq + 1, "secret"))
    if how == "free the backup":
        logs.replace(backend, "s", rows(0, 1))


@pytest.mark.parametrize("how", DESTROY)
@pytest.mark.usefixtures("eager_pruning")
def test_no_version_keeps_what_was_destroyed_even_those_left_by_earlier_writers(bucket, backend, s3_url, how):
    logs.create(backend, "s2", rows(0, 1, "neighbour"))
    refuse(backend, "list")
    fill(backend, how)
    assert bucket.holds(b"secret") and bucket.hidden()
    with closing(open_backend(s3_url)) as other:
        call = other._files.fs.call_s3
        intercept(
            other, lambda send, method, request: call(method, **request, MaxKeys=2) if "vers" in method else send()
        )
        DESTROY[how](other)
    assert not bucket.holds(b"secret")
    assert bucket.hidden() == set()
    assert logs.body(backend, "s2") == rows(0, 1, "neighbour")
    assert how == "delete" or logs.body(backend, "s") == rows(0, 1)


def test_a_session_from_before_versioning_was_turned_on_is_erased_too(s3_url):
    with closing(open_backend(s3_url)) as backend:
        fill(backend, "delete")
        bucket = VersionedBucket(s3_url)
        logs.delete(backend, "s")
    assert not bucket.holds(b"secret")


@pytest.mark.parametrize("permission", ["list", "delete"])
def test_without_permission_nothing_is_destroyed_and_the_error_says_why(backend, permission):
    refuse(backend, permission)
    fill(backend, "free the backup")
    before = backend.stat("s")
    for destroy in DESTROY.values():
        with pytest.raises(ConfigError, match=r"keeps old versions.*s3:DeleteObjectVersion"):
            destroy(backend)
    assert backend.stat("s") == before

    requests = record_requests(backend)
    logs.append(backend, "s", rows(1, 2))
    assert "list_object_versions" not in dict(requests)


def test_a_locked_version_fails_the_delete_and_a_later_one_finishes_it(bucket, backend, s3_url):
    def locked(send, method, request):
        first = request["Delete"]["Objects"][0] if method == "delete_objects" else {}
        return {"Errors": [{"Code": "AccessDenied"}]} if first.get("VersionId", "null") != "null" else send()

    fill(backend, "delete")
    intercept(backend, locked)
    for _ in range(2):
        with pytest.raises(BackendError, match=r"still in the bucket.*keeps old versions"):
            logs.delete(backend, "s")
    with turnlog.open(s3_url) as store, pytest.raises(SessionNotFoundError):
        store.delete("s")
    assert not bucket.holds(b"secret")


def test_appends_leave_no_versions_behind_but_spare_the_last_copy_of_a_needed_object(bucket, backend):
    logs.create(backend, "s", rows(0, 1, "old"))
    (segment,) = (found["Key"] for found in bucket.call("list_objects_v2", Prefix="store/data/")["Contents"])
    logs.replace(backend, "s", rows(0, 1))
    bucket.call("delete_object", Key=segment)
    for seq in range(1, 3):
        logs.append(backend, "s", rows(seq, seq + 1, "x" * 70_000))
    assert bucket.hidden() == {segment}
    assert bucket.holds(b"old")


def test_a_server_that_gives_version_ids_but_keeps_no_versions_can_delete():
    def handler(send, method, request):
        if method == "list_object_versions":
            raise refusal(501, "NotImplemented")
        return send() | {"VersionId": "1"}

    intercept(backend := MemoryS3().open(), handler)
    fill(backend, "delete")
    logs.delete(backend, "s")
    assert logs.ids(backend) == []
