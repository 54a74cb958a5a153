"""What all read-only stores have in common."""

from abc import abstractmethod
from collections.abc import Mapping

from turnlog.backends.contract import Access, Backend, Claim, Labels
from turnlog.backends.reader import LogReader
from turnlog.format.errors import ConfigError, SessionNotFoundError, error_context
from turnlog.format.header import Header


class ReadOnlyBackend(Backend):
    """A store that refuses every write in the same way. It has no backups or saved tails, unless a subclass does."""

    access = Access(is_read_only=True)

    @abstractmethod
    def read_live(self, session_id: str, after: str | None) -> LogReader:
        """Read the live log, as `Backend.read` does."""

    @abstractmethod
    def refusal(self) -> ConfigError:
        """The error for any write. It says what kind of store this is, and where to write instead."""

    def read_backup(self, session_id: str, name: str, after: str | None) -> LogReader:
        """Read a backup, as `Backend.read` does."""
        self.stat(session_id)
        raise SessionNotFoundError(f"it has no backup named {name!r}")

    @property
    def labels(self) -> Labels:  # type: ignore[override]
        return _RefusedLabels(self)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        with error_context(session_id, self.location):
            return self.read_live(session_id, after) if backup is None else self.read_backup(session_id, backup, after)

    def read_tail(self, session_id: str, name: str) -> bytes:
        finding = f"it has no saved tail named {name!r}"
        raise SessionNotFoundError(finding, session_id=session_id, location=self.location)

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        raise self.refusal()


class _RefusedLabels(Labels):
    def __init__(self, backend: ReadOnlyBackend) -> None:
        self._backend = backend

    def change(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        raise self._backend.refusal()
