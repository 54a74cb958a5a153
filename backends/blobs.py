"""The short way to write a backend: five methods on keys and bytes. docs/writing-a-backend.md is the guide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Blob(NamedTuple):
    """A stored value, as a listing showed it."""

    key: str
    size: int  # In bytes.
    modified: float  # When it was stored, in seconds since the epoch.
    tag: str = ""  # Optional: a text that differs whenever the key has other bytes, such as an ETag.


class BlobStore(ABC):
    """Bytes by key. turnlog builds a whole backend on it, with labels, checkpoints, seeking and attachments.

    Threads share it, and a forked child goes on using it. A write that has returned is durable, and every reader sees
    it. No reader sees part of a value. Any exception that is no `TurnlogError` reaches the user as a `BackendError`.
    """

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """The value, or None if there is none."""

    @abstractmethod
    def list(self, prefix: str) -> Iterable[Blob]:
        """Every blob whose key starts with `prefix`, which is empty or ends in `/`, once each and in any order.

        Of the keys that differ only after their last `/`, it shows those that existed at one moment. So if a writer
        creates `a/2` and then removes `a/1`, no listing lacks both.
        """

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Store the value only if the key has none, and return whether it did. Of racing calls, exactly one does."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Store the value, in place of any that the key has."""

    @abstractmethod
    def remove(self, keys: Sequence[str]) -> None:
        """Remove these values, and pass over those that are missing. It need not be one atomic step."""

    def close(self) -> None:  # noqa: B027
        """Let go of connections. May be called twice."""

    def get_tagged(self, blob: Blob) -> bytes | None:
        """The value of a listed blob that has a tag, or None if it has changed. Override it to save the listing."""
        data = self.get(blob.key)
        return data if blob in self.list(blob.key.rpartition("/")[0] + "/") else None

    def remove_old_versions(self, prefix: str, keep: Callable[[str], bool]) -> None:  # noqa: B027
        """Destroy the removed and replaced values that versioned storage has kept, except of keys that `keep` names."""

    def check_can_remove_versions(self) -> None:  # noqa: B027
        """Raise `ConfigError` if `remove_old_versions` would be refused. It is called before a log is destroyed."""

    def server_identity(self) -> str:
        """Text that changes with the server's software. turnlog tests `create` again whenever it does."""
        return ""
