"""A `BlobStore` as the object layout uses it: by folder, many requests at a time, and with only `TurnlogError`s."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from turnlog.backends.blobs import Blob, BlobStore
from turnlog.backends.registry import without_password
from turnlog.format.errors import BackendError, ConfigError, TurnlogError

CONCURRENT_REQUESTS = 16

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Blobs:
    """The blobs of one store."""

    def __init__(self, driver: BlobStore, location: str) -> None:
        self.driver, self.location = driver, location
        # Whether removing old versions has been refused, so that routine clean-ups need not keep trying.
        self.refuses_to_remove_versions = False

    def get(self, key: str) -> bytes | None:
        with self._failures():
            return self.driver.get(key)

    def get_listed(self, blob: Blob) -> bytes | None:
        """A listed blob's value. If the blob has no tag, the value may be a later one."""
        with self._failures():
            return self.driver.get_tagged(blob) if blob.tag else self.driver.get(blob.key)

    def below(self, folder: str) -> Iterator[Blob]:
        with self._failures():
            yield from self.driver.list(f"{folder}/" if folder else "")

    def create(self, key: str, data: bytes) -> bool:
        """False if the key is taken, which may be by this very request if the client sent it twice."""
        with self._failures():
            return self.driver.create(key, data)

    def put(self, key: str, data: bytes) -> None:
        with self._failures():
            self.driver.put(key, data)

    def remove(self, keys: Iterable[str]) -> None:
        if doomed := list(keys):
            with self._failures():
                self.driver.remove(doomed)

    def remove_old_versions(self, folder: str, keep: Callable[[str], bool] = lambda name: False) -> None:
        """`keep` is asked about the last part of each key."""
        with self._removing_versions():
            self.driver.remove_old_versions(f"{folder}/", lambda key: keep(name_of(key)))

    def check_can_remove_versions(self) -> None:
        with self._removing_versions():
            self.driver.check_can_remove_versions()

    @contextmanager
    def _removing_versions(self) -> Iterator[None]:
        try:
            with self._failures():
                yield
        except ConfigError:
            self.refuses_to_remove_versions = True
            raise
        self.refuses_to_remove_versions = False

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except TurnlogError:
            raise
        except Exception as error:  # It may quote a password, so it is not kept as the cause.
            finding = f"the request failed ({type(error).__name__}: {without_password(str(error))})"
            raise BackendError(finding, location=self.location) from None


def name_of(key: str) -> str:
    """The last part of a key."""
    return key.rpartition("/")[2]


def locate(location: str, path: str) -> str:
    """A path as a URL, for messages. In a chain of URLs, the path belongs to the first that has one."""
    first, link, rest = location.partition("::")
    if "://" not in first:  # As in simplecache::s3://bucket, the first has no path of its own.
        return f"{location}/{path}"
    return f"{first}{'' if first.endswith('/') else '/'}{path}{link}{rest}"


def concurrently(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Call `work` on each item, in threads. A failure cancels the calls that have not begun."""
    if len(items) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return list(pool.map(work, items))
