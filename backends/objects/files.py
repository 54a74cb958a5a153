"""An fsspec filesystem as turnlog uses it: one exact path at a time, nothing cached, and only `TurnlogError`s."""

import os
import re
import stat
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeVar
from zipfile import BadZipFile

import fsspec
import msgspec
from fsspec.archive import AbstractArchiveFileSystem

from turnlog.backends.blobs import Blob, BlobStore
from turnlog.backends.objects.blobs import concurrently, locate, name_of
from turnlog.backends.objects.ranges import CHANGED, RangeFile
from turnlog.backends.registry import without_password
from turnlog.format.errors import BackendError, ConfigError, CorruptLogError, TurnlogError, WriteConflictError

_SECRET_NAME = re.compile("pass|secret|token|key|credential|auth|connection_string", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:]*:([^:].*)@")
_FRESH = {"skip_instance_cache": True, "use_listings_cache": False}

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

OnError = Callable[[str, TurnlogError], None]


class _Connection(NamedTuple):
    process: int
    fs: Any
    root: str


class FileInfo(msgspec.Struct, frozen=True, gc=False):
    """A file or a folder, as a listing showed it."""

    path: str  # From the store's root.
    size: int
    modified: float
    tag: str  # Differs if the path has since been given other contents.
    is_folder: bool = False
    is_link: bool = False

    @property
    def name(self) -> str:
        """The last part of the path."""
        return name_of(self.path)


class Files:
    """Read access to any fsspec filesystem. Paths are relative to the URL's, and listings are in no order."""

    is_read_only = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.location = without_password(url).rstrip("/") if not url.endswith("://") else url
        self._url, self._options = url, options
        self._secrets = [*_URL_PASSWORD.findall(url), *_secrets_in(options)]
        self._connecting, self._one_at_a_time = threading.Lock(), threading.Lock()
        self._connection: _Connection | None = None

    def children(self, folder: str = "") -> list[FileInfo]:
        """What is directly in a folder; nothing if there is no such folder."""
        if isinstance(self.fs, AbstractArchiveFileSystem):
            return self._archive_folders.get(folder, [])
        try:
            with self._request(), suppress(NotADirectoryError):
                found = self.fs.ls(self.full(folder), detail=True)
                return [
                    self._file_info(info) for info in found if info["name"].strip("/") != self.full(folder).strip("/")
                ]
        except FileNotFoundError:
            pass
        return []

    def below(self, folder: str, depth: int = 2, on_error: OnError | None = None) -> list[FileInfo]:
        """The files in and under a folder, to at least `depth` levels. Links to folders are followed.

        A folder that cannot be listed, or a link that cannot be followed, is an error. It is raised, or else handed
        to `on_error` with its path. (fsspec's own `find` would pass over both in silence.)
        """

        def look_into(found: FileInfo) -> list[FileInfo]:
            try:
                if found.is_folder or (found.is_link and self._leads_to_folder(found)):
                    return self.children(found.path)
                files.append(found)
            except TurnlogError as error:
                if on_error is None:
                    raise
                on_error(found.path, error)
            return []

        files: list[FileInfo] = []
        level = self.children(folder)
        for _ in range(depth - 1):
            level = [found for children in self.concurrently(look_into, level) for found in children]
        return files + [found for found in level if not found.is_folder]

    def get(self, path: str) -> bytes | None:
        """A file's content, or None if it is missing."""
        # Older releases of fsspec raise a KeyError for a member that a zip lacks.
        missing = (FileNotFoundError, KeyError) if "zip" in self.fs.protocol else (FileNotFoundError,)
        with suppress(FileNotFoundError), self._request(), suppress(*missing):
            return bytes(self.fs.cat_file(self.full(path)))
        return None

    def open(self, found: FileInfo) -> RangeFile:
        """Open a listed file, to read parts of it."""
        try:
            with self._request():
                file = self.fs.open(self.full(found.path), "rb", cache_type="none")
        except FileNotFoundError:
            raise WriteConflictError(CHANGED) from None

        def fetch(start: int, end: int) -> bytes:
            with suppress(FileNotFoundError), self._request():
                file.seek(start)
                return bytes(file.read(end - start))
            return b""

        return RangeFile(found.size, fetch, file.close)

    def concurrently(self, work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
        """Call `work` on each item, in threads where that helps. A failure cancels the calls that have not begun."""
        # The other filesystems are local, or have a single connection.
        return concurrently(work, items) if self.fs.async_impl else list(map(work, items))

    def parent_if_named(self, name: str) -> "Files | None":
        """The folder above this one, provided that this one has that name. It is to be closed separately."""
        url, count = re.subn(rf"(?<=/){re.escape(name)}/*(?=::|$)", "", self._url, count=1)
        if not count or self.full("").rstrip("/").rpartition("/")[2] != name or url.lower() in ("s3://", "s3a://"):
            return None
        return type(self)(url, self._options)

    def blob_store(self) -> BlobStore:
        """The same files by key, for a store in turnlog's object layout."""
        return _ReadOnlyBlobStore(self)

    def close(self) -> None:
        """Disconnect. The next request connects again."""
        connection, self._connection = self._connection, None
        if connection and connection.process == os.getpid():
            self._disconnect(connection.fs)

    @property
    def fs(self) -> Any:
        """The fsspec filesystem, connected on first use."""
        return self._connected().fs

    def full(self, path: str) -> str:
        """A path as the filesystem wants it."""
        root = self._connected().root
        return f"{root.rstrip('/')}/{path}" if root and path else root or path

    def locate(self, path: str) -> str:
        """A path as a URL, for messages."""
        return locate(self.location, path)

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Turn the filesystem's errors into ours. Any of them may quote a secret, so none is kept as a cause."""
        try:
            yield
        except (TurnlogError, FileNotFoundError):
            raise
        except Exception as error:
            raise self._explain(error) from None

    @cached_property
    def _archive_folders(self) -> dict[str, list[FileInfo]]:
        """An open archive does not change, and fsspec would go through all of its members for each folder."""
        with self._request():
            found = self.fs.find(self.full(""), withdirs=True, detail=True)
        folders: dict[str, list[FileInfo]] = {}
        for member in map(self._file_info, found.values()):
            if member.path:
                folders.setdefault(member.path.rpartition("/")[0], []).append(member)
        return folders

    @contextmanager
    def _request(self) -> Iterator[None]:
        """The context of each request. Threads take turns, unless the filesystem is made for concurrent use."""
        with nullcontext() if self.fs.async_impl else self._one_at_a_time, self.failures():
            yield

    def _leads_to_folder(self, link: FileInfo) -> bool:
        if isinstance(self.fs, AbstractArchiveFileSystem):
            raise BackendError("it is a link, and the archive does not hold what it leads to", location=self.location)
        try:
            with self._request():
                return bool(self.fs.info(self.full(link.path))["type"] == "directory")
        except FileNotFoundError:
            raise BackendError("it is a link that leads nowhere", location=self.location) from None

    def _explain(self, error: Exception) -> TurnlogError:
        if isinstance(error, PermissionError):
            finding = f"access was refused ({self._quote(error)})"
            return ConfigError(finding, hint="Check the credentials and what they allow", location=self.location)
        if isinstance(error, BadZipFile | zlib.error):
            return CorruptLogError(f"the archive is damaged ({self._quote(error)})", hint="Make or fetch it again")
        return BackendError(f"the request failed ({self._quote(error)})", location=self.location)

    def _quote(self, error: Exception) -> str:
        text = str(error) or type(error).__name__
        for secret in sorted(self._secrets, key=len, reverse=True):
            # A stray newline in a secret is the likeliest reason for an error to quote it, and there it is escaped.
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret.strip())}(?![A-Za-z0-9])", "***", text)
        return without_password(text)

    def _connected(self) -> _Connection:
        with self._connecting:
            # A forked child has its parent's sockets but not the thread that serves them, so it connects afresh.
            if self._connection is None or self._connection.process != os.getpid():
                try:
                    self._connection = _Connection(os.getpid(), *self._connect())
                except (ImportError, TypeError, ValueError, KeyError, FileNotFoundError, BadZipFile) as error:
                    finding = f"cannot open the store ({self._quote(error)})"
                    raise ConfigError(finding, hint="Check its URL and options", location=self.location) from None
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

    def _file_info(self, info: dict[str, Any]) -> FileInfo:
        path = info["name"].strip("/").removeprefix(self.full("").strip("/")).lstrip("/")
        modified = _modified(info)
        marks = [info[key] for key in ("ETag", "etag", "generation", "CRC") if key in info]
        tag = repr([modified, *marks])
        return FileInfo(path, info["size"] or 0, modified, tag, info["type"] == "directory", _is_link(info))


class _ReadOnlyBlobStore(BlobStore):
    """A copy of a store, on a filesystem that cannot create a file on condition that it is new."""

    def __init__(self, files: Files) -> None:
        self._files = files

    def get(self, key: str) -> bytes | None:
        return self._files.get(key)

    def list(self, prefix: str) -> Iterable[Blob]:
        return [Blob(found.path, found.size, found.modified) for found in self._files.below(prefix.rstrip("/"))]

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise ConfigError("it is read-only", location=self._files.location)

    create = put = remove = _refuse

    def close(self) -> None:
        self._files.close()


def _is_link(info: dict[str, Any]) -> bool:
    """A symbolic link, as local folders, SFTP, tar and zip each report it."""
    return bool(
        info.get("islink")
        or info["type"] == "link"
        or info.get("linkname")
        or stat.S_ISLNK(info.get("external_attr", 0) >> 16)
    )


def _modified(info: dict[str, Any]) -> float:
    """A file's time in seconds, or 0. Filesystems agree on neither its name nor its type."""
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
