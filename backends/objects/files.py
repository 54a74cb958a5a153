"""An fsspec filesystem as turnlog uses it: one exact path at a time, nothing cached, and only `TurnlogError`s."""

import os
import re
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from zipfile import BadZipFile

import fsspec
import msgspec
from fsspec.archive import AbstractArchiveFileSystem

from turnlog.backends.objects.ranges import CHANGED, RangeFile
from turnlog.backends.registry import without_password
from turnlog.format.errors import BackendError, ConfigError, CorruptLogError, TurnlogError, WriteConflictError

if TYPE_CHECKING:
    from turnlog.backends.objects.s3 import Bucket

CONCURRENT_REQUESTS = 16

_SECRET_NAME = re.compile("pass|secret|token|key|credential|auth|connection_string", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:]*:([^:].*)@")
_FRESH = {"skip_instance_cache": True, "use_listings_cache": False}

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Listed(msgspec.Struct, frozen=True, gc=False):
    path: str  # From the store's root.
    size: int
    modified: float
    tag: str  # Differs if the path has since been given other contents.
    is_folder: bool = False

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Files:
    """Any filesystem, for reading. Paths are relative to the URL's."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.location = without_password(url).rstrip("/") if not url.endswith("://") else url
        self._url, self._options = url, options
        self._secrets = [*_URL_PASSWORD.findall(url), *_secrets_in(options)]
        self._connecting, self._one_at_a_time = threading.Lock(), threading.Lock()
        self._connection: tuple[int, Any, str] | None = None

    def children(self, folder: str = "") -> list[Listed]:
        """What is directly in a folder; nothing if there is no such folder."""
        if isinstance(self.fs, AbstractArchiveFileSystem):
            return self._archive_folders.get(folder, [])
        try:
            with self._turn():
                found = self.fs.ls(self.full(folder), detail=True) if self.fs.isdir(self.full(folder)) else []
        except FileNotFoundError:
            return []
        return [self._listed(info) for info in found if info["name"].strip("/") != self.full(folder).strip("/")]

    def below(self, folder: str) -> list[Listed]:
        """Every file in and under a folder, in order of path."""
        try:
            with self._turn():
                found = self.fs.find(self.full(folder), detail=True)
        except FileNotFoundError:
            return []
        return [self._listed(found[name] | {"name": name}) for name in sorted(found)]

    def get(self, path: str, tag: str | None = None) -> bytes | None:
        """None if it is missing. A filesystem that is written to also gives None if it no longer has that tag."""
        try:
            with self._turn():
                return bytes(self.fs.cat_file(self.full(path)))
        except FileNotFoundError:
            return None

    def open(self, found: Listed) -> RangeFile:
        try:
            with self._turn():
                file = self.fs.open(self.full(found.path), "rb", cache_type="none")
        except FileNotFoundError:
            raise WriteConflictError(CHANGED) from None

        def fetch(start: int, end: int) -> bytes:
            with suppress(FileNotFoundError), self._turn():
                file.seek(start)
                return bytes(file.read(end - start))
            return b""

        return RangeFile(found.size, fetch, file.close)

    def concurrently(self, work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
        """After a failure, work that has not begun is dropped, so a server that is down is not asked once an item."""
        if len(items) < 2 or not self.fs.async_impl:  # The others are local, or have a single connection.
            return list(map(work, items))
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            return list(pool.map(work, items))

    def for_writing(self) -> "Bucket":
        raise ConfigError(
            "it is read-only: of fsspec's filesystems, turnlog writes only to s3://, whose exclusive create is known "
            "to be atomic. Copy the sessions to another store to change them",
            location=self.location,
        )

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection and connection[0] == os.getpid():
            self._disconnect(connection[1])

    @property
    def fs(self) -> Any:
        return self._connected()[1]

    def full(self, path: str) -> str:
        root = self._connected()[2]
        return f"{root.rstrip('/')}/{path}" if root and path else root or path

    def locate(self, path: str) -> str:
        """For people. In a chain of URLs, the path belongs to the first that has one."""
        first, link, rest = self.location.partition("::")
        if "://" not in first:  # As in simplecache::s3://bucket, the first has no path of its own.
            return f"{self.location}/{path}"
        return f"{first}{'' if first.endswith('/') else '/'}{path}{link}{rest}"

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Every filesystem has errors of its own, and any may quote a secret, so none is kept as a cause."""
        try:
            yield
        except (TurnlogError, FileNotFoundError):
            raise
        except Exception as error:
            raise self._explain(error) from None

    @cached_property
    def _archive_folders(self) -> dict[str, list[Listed]]:
        """An open archive does not change, and fsspec would go through all of its members for each folder."""
        with self._turn():
            found = self.fs.find(self.full(""), withdirs=True, detail=True)
        folders: dict[str, list[Listed]] = {}
        for member in map(self._listed, found.values()):
            if member.path:
                folders.setdefault(member.path.rpartition("/")[0], []).append(member)
        return folders

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Threads share a backend, but not every filesystem allows it: memory:// gives all readers one file object."""
        with nullcontext() if self.fs.async_impl else self._one_at_a_time, self.failures():
            yield

    def _explain(self, error: Exception) -> TurnlogError:
        if isinstance(error, PermissionError):
            reason = f"access was refused ({self._quote(error)}). Check the credentials and what they allow"
            return ConfigError(reason, location=self.location)
        if isinstance(error, BadZipFile | zlib.error):
            return CorruptLogError(f"the archive is damaged ({self._quote(error)}). Make or fetch it again")
        return BackendError(f"the request failed ({self._quote(error)})", location=self.location)

    def _quote(self, error: Exception) -> str:
        text = str(error) or type(error).__name__
        for secret in sorted(self._secrets, key=len, reverse=True):
            # A stray newline in a secret is the likeliest reason for an error to quote it, and there it is escaped.
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret.strip())}(?![A-Za-z0-9])", "***", text)
        return without_password(text)

    def _connected(self) -> tuple[int, Any, str]:
        with self._connecting:
            # A forked child has its parent's sockets but not the thread that serves them, so it connects afresh.
            if self._connection is None or self._connection[0] != os.getpid():
                try:
                    self._connection = (os.getpid(), *self._connect())
                except (ImportError, TypeError, ValueError, KeyError, FileNotFoundError, BadZipFile) as error:
                    reason = f"cannot open the store ({self._quote(error)}). Check its URL and options"
                    raise ConfigError(reason, location=self.location) from None
                except Exception as error:
                    raise self._explain(error) from None
            return self._connection

    def _connect(self) -> tuple[Any, str]:
        # In a chain such as zip://sessions::s3://bucket/a.zip, each inner filesystem has its options under its name.
        inner = {link.partition("://")[0] for link in self._url.split("::")[1:] if "://" in link}
        options = {**self._options, **{name: {**self._options.get(name, {}), **_FRESH} for name in inner}, **_FRESH}
        fs, root = fsspec.url_to_fs(self._url, **options)
        return fs, root

    def _disconnect(self, fs: Any) -> None:
        """fsspec has no common way to close a filesystem: most let go of what they hold when they are dropped."""

    def _listed(self, info: dict[str, Any]) -> Listed:
        path = info["name"].strip("/").removeprefix(self.full("").strip("/")).lstrip("/")
        modified = _modified(info)
        marks = [info[key] for key in ("ETag", "etag", "generation", "CRC") if key in info]
        return Listed(path, info["size"] or 0, modified, repr([modified, *marks]), info["type"] == "directory")


def _modified(info: dict[str, Any]) -> float:
    """Filesystems agree on neither the name nor the type."""
    for key in ("mtime", "LastModified", "last_modified", "date_time", "created"):
        match info.get(key):
            case int() | float() as seconds:
                return float(seconds)
            case datetime() as moment:
                return moment.timestamp()
            case (year, month, day, hour, minute, second) if month and day:
                return datetime(year, month, day, hour, minute, min(second, 59)).timestamp()
    return 0.0


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and value.strip() and _SECRET_NAME.search(name):
            yield value
