"""S3: the one filesystem that turnlog writes to, because its conditional create is known to be atomic."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from botocore.exceptions import ConnectionError as EndpointError
from botocore.exceptions import NoCredentialsError, ParamValidationError, PartialCredentialsError, ProfileNotFound
from fsspec.asyn import sync
from s3fs import S3FileSystem

from turnlog.backends.objects.files import CONCURRENT_REQUESTS, Files, Listed
from turnlog.backends.objects.ranges import RangeFile
from turnlog.format.errors import BackendError, ConfigError, TurnlogError

_PRECONDITION_FAILED, _RIVAL_UNDER_WAY = 412, 409
_KEYS_A_DELETE = 1000
# With the defaults, botocore's retries inside those of s3fs take minutes to give up on a server that is down.
_CLIENT = {"retries": {"mode": "standard", "total_max_attempts": 3}, "max_pool_connections": CONCURRENT_REQUESTS}


class Bucket(Files):
    """It makes S3's own calls where s3fs would add requests, hide a status or expand a pattern."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._secrets += filter(None, map(os.environ.get, ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")))
        self._bucket, _, prefix = url.partition("://")[2].partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        if not self._bucket or ":" in self._bucket or "@" in self._bucket or "?" in url:
            reason = "an S3 location is s3://BUCKET/PREFIX. Credentials go in the environment or the store's options"
            raise ConfigError(reason, location=self.location)

    def children(self, folder: str = "") -> list[Listed]:
        return list(self._list(folder, Delimiter="/"))

    def below(self, folder: str) -> list[Listed]:
        return list(self._list(folder))

    def get(self, path: str, tag: str | None = None) -> bytes | None:
        return self._get(path, **({"IfMatch": tag} if tag else {}))

    def open(self, found: Listed) -> RangeFile:
        def fetch(start: int, end: int) -> bytes:
            return self._get(found.path, IfMatch=found.tag, Range=f"bytes={start}-{end - 1}") or b""

        return RangeFile(found.size, fetch)

    def for_writing(self) -> Self:
        return self

    def create(self, path: str, data: bytes) -> bool:
        """False if the path is taken, which may be by this very request: the client repeats one that got no reply."""
        for pause in (0.05, 0.2, 1, 0):
            try:
                with self.failures():
                    self._call("put_object", Key=self._prefix + path, Body=data, IfNoneMatch="*")
                return True
            except FileNotFoundError:
                raise ConfigError("the bucket does not exist. Create it first", location=self.location) from None
            except _Refused as refusal:
                if refusal.status == _PRECONDITION_FAILED:
                    return False
                time.sleep(pause)
        raise BackendError("the server keeps reporting a conflicting request. Try again", location=self.location)

    def remove(self, paths: Iterable[str]) -> None:
        keys = [{"Key": self._prefix + path} for path in paths]
        for start in range(0, len(keys), _KEYS_A_DELETE):
            try:
                with self.failures():
                    batch = {"Objects": keys[start : start + _KEYS_A_DELETE], "Quiet": True}
                    refusals = self._call("delete_objects", Delete=batch).get("Errors")
            except FileNotFoundError:
                return
            if refusals:
                reason = f"{len(refusals)} objects could not be deleted ({refusals[0].get('Code')})"
                raise BackendError(reason, location=self.location)

    def _get(self, path: str, **request: str) -> bytes | None:
        try:
            with self.failures():
                body = self._call("get_object", Key=self._prefix + path, **request)["Body"]
                return sync(self.fs.loop, _download, body)  # type: ignore[no-any-return]
        except (FileNotFoundError, _Refused):
            return None

    def _list(self, folder: str, **request: str) -> Iterator[Listed]:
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
                yield Listed(found["Prefix"][len(self._prefix) : -1], 0, 0.0, "", is_folder=True)
            for found in page.get("Contents", ()):
                if not found["Key"].endswith("/"):  # Consoles make a folder by storing such an empty object.
                    path = found["Key"][len(self._prefix) :]
                    yield Listed(path, found["Size"], found["LastModified"].timestamp(), found["ETag"])
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _call(self, method: str, **request: Any) -> Any:
        try:
            return self.fs.call_s3(method, Bucket=self._bucket, **request)
        except OSError as error:
            # The error that s3fs picks depends on details that servers do not agree on. The status does not.
            status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
            if status in (_PRECONDITION_FAILED, _RIVAL_UNDER_WAY):
                raise _Refused(status, self.location) from None
            raise

    def _connect(self) -> tuple[Any, str]:
        options = {**self._options, "config_kwargs": {**_CLIENT, **self._options.get("config_kwargs", {})}}
        fs = S3FileSystem(**options | {"skip_instance_cache": True, "use_listings_cache": False})
        fs.retries = 1
        fs.connect()
        return fs, f"{self._bucket}/{self._prefix}".rstrip("/")

    def _disconnect(self, fs: Any) -> None:
        sync(fs.loop, fs.s3.close)

    def _explain(self, error: Exception) -> TurnlogError:
        if isinstance(error, NoCredentialsError | PartialCredentialsError | ProfileNotFound):
            reason = f"no usable credentials ({self._quote(error)}). Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            return ConfigError(reason, location=self.location)
        if isinstance(error, ParamValidationError):
            return ConfigError(self._quote(error).replace("\n", " "), location=self.location)
        if isinstance(error, EndpointError):
            reason = f"the server cannot be reached ({self._quote(error)}). Check the endpoint and the network"
            return BackendError(reason, location=self.location)
        return super()._explain(error)


async def _download(body: Any) -> bytes:
    try:
        return bytes(await body.read())
    finally:
        body.close()


class _Refused(BackendError):
    def __init__(self, status: int, location: str) -> None:
        super().__init__(f"the server refused a request with status {status}", location=location)
        self.status = status
