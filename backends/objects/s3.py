"""S3, the one fsspec filesystem that turnlog writes to. This module needs the `s3` extra."""

import base64
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

from botocore.exceptions import ConnectionError as EndpointError
from botocore.exceptions import NoCredentialsError, ParamValidationError, PartialCredentialsError, ProfileNotFound
from fsspec.asyn import sync
from s3fs import S3FileSystem

from turnlog.backends.blobs import Blob, BlobStore
from turnlog.backends.objects import layout
from turnlog.backends.objects.blobs import CONCURRENT_REQUESTS
from turnlog.backends.objects.files import FileInfo, Files, OnError
from turnlog.backends.objects.ranges import RangeFile
from turnlog.format.errors import BackendError, ConfigError, TurnlogError

logger = logging.getLogger(__name__)

# A condition does not hold, another conditional request is under way, or a key is written too often.
_REFUSALS = (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
# Seconds between the attempts at one write. Cloudflare R2 allows one write a second to a key.
_PAUSES = (0.05, 0.2, 1.1, 1.1, 0)
_ALREADY_GONE = ("NoSuchKey", "NoSuchVersion")
_KEYS_A_DELETE = 1000
# With the defaults, botocore's retries inside those of s3fs take minutes to give up on a server that is down.
_CLIENT = {"retries": {"mode": "standard", "total_max_attempts": 3}, "max_pool_connections": CONCURRENT_REQUESTS}


class Bucket(Files, BlobStore):
    """A prefix in an S3 bucket. It makes S3's own calls, since s3fs would add requests or expand patterns."""

    is_read_only = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._secrets += filter(None, map(os.environ.get, ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")))
        self._bucket, _, prefix = url.partition("://")[2].partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        if not self._bucket or ":" in self._bucket or "@" in self._bucket or "?" in url:
            hint = "Credentials go in the environment or the store's options"
            raise ConfigError("an S3 location is s3://BUCKET/PREFIX", hint=hint, location=self.location)
        # What the replies so far have shown. Asking would take more requests and more permissions.
        self._is_versioned = False
        self._made_delete_marker = False
        self._demands_conditions = False
        self._server_software = ""

    def children(self, folder: str = "") -> list[FileInfo]:
        return [*self._list(folder, Delimiter="/")]

    def below(self, folder: str, depth: int = 2, on_error: OnError | None = None) -> list[FileInfo]:
        return [*self._list(folder)]

    def open(self, found: FileInfo) -> RangeFile:
        def fetch(start: int, end: int) -> bytes:
            return self._get(found.path, IfMatch=found.tag, Range=f"bytes={start}-{end - 1}") or b""

        return RangeFile(found.size, fetch)

    def blob_store(self) -> BlobStore:
        return self

    def get(self, key: str) -> bytes | None:
        return self._get(key)

    def get_tagged(self, blob: Blob) -> bytes | None:
        return self._get(blob.key, IfMatch=blob.tag)

    def list(self, prefix: str) -> Iterator[Blob]:
        return (Blob(found.path, found.size, found.modified, found.tag) for found in self._list(prefix.rstrip("/")))

    def create(self, key: str, data: bytes) -> bool:
        return self._put(key, data, IfNoneMatch="*")

    def put(self, key: str, data: bytes) -> None:
        if not self._demands_conditions:
            with suppress(ConfigError):
                self._put(key, data)
                return
        # A bucket's policy may refuse every write without a condition. If the object changes between these requests,
        # that write counts as the later one.
        if not self.create(key, data):
            with suppress(FileNotFoundError), self.failures():
                self._put(key, data, IfMatch=self._call("head_object", Key=self._prefix + key)["ETag"])
        self._demands_conditions = True

    def remove(self, keys: Sequence[str]) -> None:
        self._delete([{"Key": self._prefix + key} for key in keys])

    def remove_old_versions(self, prefix: str, keep: Callable[[str], bool]) -> None:
        if not self._is_versioned:
            return
        versions: list[dict[str, Any]] = []
        markers: list[dict[str, Any]] = []
        with self._removing_versions():
            for page in self._version_pages(self._prefix + prefix):
                versions += [found for found in page.get("Versions", ()) if not found["IsLatest"]]
                markers += page.get("DeleteMarkers", ())
            # The markers go last. Removing one that still hides a version would bring that version back.
            for group in (versions, markers):
                doomed = [found for found in group if not keep(found["Key"].removeprefix(self._prefix))]
                self._delete([{"Key": found["Key"], "VersionId": found["VersionId"]} for found in doomed])

    def check_can_remove_versions(self) -> None:
        if not self._is_versioned:
            return
        # Both requests need the permissions of the real ones, but name an object that does not exist.
        absent = f"{self._prefix}{layout.PROBES}/{layout.fresh_name()}"
        with self._removing_versions():
            if list(self._version_pages(absent)):
                self._delete([{"Key": absent, "VersionId": "null"}])

    def server_identity(self) -> str:
        return f"{self.fs.s3.meta.endpoint_url} {self._server_software}"

    @contextmanager
    def _removing_versions(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(
                f"the bucket keeps old versions of what is deleted, and they cannot be removed: {error.finding}",
                hint="Allow s3:ListBucketVersions and s3:DeleteObjectVersion, and lift any Object Lock",
                location=self.location,
            ) from None

    def _version_pages(self, prefix: str) -> Iterator[dict[str, Any]]:
        """The pages of a listing of versions. There are none on a server that gives out version ids but keeps none."""
        request: dict[str, str] = {}
        while True:
            try:
                with self.failures():
                    page = self._call("list_object_versions", Prefix=prefix, **request)
            except FileNotFoundError:
                return
            except _StatusError as error:
                if error.status == HTTPStatus.NOT_IMPLEMENTED and not self._made_delete_marker:
                    return
                raise
            yield page
            if not page.get("IsTruncated"):
                return
            request = {
                name: page[f"Next{name}"] for name in ("KeyMarker", "VersionIdMarker") if page.get(f"Next{name}")
            }

    def _delete(self, objects: Sequence[dict[str, str]]) -> None:
        for start in range(0, len(objects), _KEYS_A_DELETE):
            try:
                with self.failures():
                    reply = self._call("delete_objects", Delete={"Objects": objects[start : start + _KEYS_A_DELETE]})
            except FileNotFoundError:
                return
            if any(deleted.get("DeleteMarker") for deleted in reply.get("Deleted", ())):
                self._is_versioned = self._made_delete_marker = True
            # Another writer may have removed the same object first.
            errors = [error for error in reply.get("Errors", ()) if error.get("Code") not in _ALREADY_GONE]
            if errors:
                code = errors[0].get("Code")
                kind = ConfigError if code == "AccessDenied" else BackendError
                raise kind(f"{len(errors)} objects could not be deleted ({code})", location=self.location)

    def _put(self, key: str, data: bytes, **condition: str) -> bool:
        """Store an object. False if the condition does not hold."""
        for pause in _PAUSES:
            try:
                with self.failures():
                    self._call("put_object", Key=self._prefix + key, Body=data, **condition)
                return True
            except FileNotFoundError:
                if "IfMatch" in condition:
                    return False
                raise ConfigError("the bucket does not exist", hint="Create it first", location=self.location) from None
            except _StatusError as refusal:
                # A create that has already lost need not wait for its turn.
                if refusal.status == HTTPStatus.PRECONDITION_FAILED or (
                    "IfNoneMatch" in condition and self._get(key) is not None
                ):
                    return False
                logger.debug("the server is busy with %s; trying again", key)
                time.sleep(pause)
        raise BackendError("the server stays too busy to store an object", hint="Try again", location=self.location)

    def _get(self, path: str, **request: str) -> bytes | None:
        try:
            with self.failures():
                body = self._call("get_object", Key=self._prefix + path, **request)["Body"]
                return sync(self.fs.loop, _download, body)  # type: ignore[no-any-return]
        except FileNotFoundError:
            return None
        except _StatusError as refusal:
            if refusal.status == HTTPStatus.TOO_MANY_REQUESTS:  # That says nothing of whether the object exists.
                raise
            return None

    def _list(self, folder: str, **request: str) -> Iterator[FileInfo]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        while True:
            try:
                with self.failures():
                    page = self._call("list_objects_v2", Prefix=prefix, **request)
            except FileNotFoundError:
                if "ContinuationToken" in request:
                    raise BackendError("the bucket vanished while it was listed", location=self.location) from None
                return
            for found in page.get("CommonPrefixes", ()):
                yield FileInfo(found["Prefix"][len(self._prefix) : -1], 0, 0.0, "", is_folder=True)
            for found in page.get("Contents", ()):
                if not found["Key"].endswith("/"):  # Consoles make a folder by storing such an empty object.
                    path = found["Key"][len(self._prefix) :]
                    yield FileInfo(path, found["Size"], found["LastModified"].timestamp(), found["ETag"])
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _call(self, method: str, **request: Any) -> Any:
        try:
            reply = self.fs.call_s3(method, Bucket=self._bucket, **request)
        except OSError as error:
            # The error that s3fs picks depends on details that servers do not agree on. The status does not.
            status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
            if status in _REFUSALS or (status, method) == (
                HTTPStatus.NOT_IMPLEMENTED,
                "list_object_versions",
            ):
                raise _StatusError(status, self.location) from None
            raise
        if "VersionId" in reply:
            self._is_versioned = True
        if software := reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("server"):
            self._server_software = software
        return reply

    def _connect(self) -> tuple[Any, str]:
        options = {**self._options, "config_kwargs": {**_CLIENT, **self._options.get("config_kwargs", {})}}
        fs = S3FileSystem(**options | {"skip_instance_cache": True, "use_listings_cache": False})
        fs.retries = 1
        fs.connect().meta.events.register("before-sign.s3.DeleteObjects", _checksum_with_md5)
        return fs, f"{self._bucket}/{self._prefix}".rstrip("/")

    def _disconnect(self, fs: Any) -> None:
        sync(fs.loop, fs.s3.close)

    def _explain(self, error: Exception) -> TurnlogError:
        if isinstance(error, NoCredentialsError | PartialCredentialsError | ProfileNotFound):
            hint = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            return ConfigError(f"no usable credentials ({self._quote(error)})", hint=hint, location=self.location)
        if isinstance(error, ParamValidationError):
            return ConfigError(self._quote(error).replace("\n", " "), location=self.location)
        if isinstance(error, EndpointError):
            hint = "Check the endpoint and the network"
            return BackendError(
                f"the server cannot be reached ({self._quote(error)})", hint=hint, location=self.location
            )
        return super()._explain(error)


def _checksum_with_md5(request: Any, **details: object) -> None:
    """Every server accepts `Content-MD5` on a delete. Older ones refuse the CRC32 that botocore sends in its place."""
    for name in ("Content-MD5", "x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm"):
        del request.headers[name]
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


async def _download(body: Any) -> bytes:
    try:
        return bytes(await body.read())
    finally:
        body.close()


class _StatusError(BackendError):
    """A refusal whose HTTP status the caller acts on."""

    def __init__(self, status: int, location: str) -> None:
        super().__init__(f"the server refused a request with status {status}", location=location)
        self.status = status
