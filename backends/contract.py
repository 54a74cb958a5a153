"""What a backend does. It knows headers and bytes, never events, and raises nothing but `TurnlogError`.

A log is a header line and rows, each ended by LF. A *block* is one or more whole rows, about 1 MiB at most unless one
row is longer. Bytes come back exactly as they went in. Threads share a `Backend`; a `Claim` has one at a time.

Every method here is required. What is optional is in `abilities.py` and `attachments.py`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Self

from turnlog.backends.abilities import Access, Checkpoints, Index, Labels, SessionsFolder
from turnlog.backends.attachments import Attachments
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Change, Entry, StoredLog
from turnlog.format.header import Header


class Claim(ABC):
    """The right to write one session. Whatever returns is durable; a crash leaves the old state or the new."""

    @abstractmethod
    def append(self, rows: bytes, at: str) -> str:
        """Add a batch to a live log that ends in LF, and return its revision. `WriteConflictError` unless at `at`."""

    @abstractmethod
    def stage(self, header_line: bytes, blocks: Iterable[bytes]) -> StoredLog:
        """Store a whole log where nobody sees it. An error from `blocks` passes through unchanged."""

    @abstractmethod
    def read_staged(self, log: StoredLog) -> LogReader:
        """Read a staged log back from storage."""

    @abstractmethod
    def commit(self, change: Change) -> None:
        """Apply it in one atomic step. `resolve` works out which logs remain, and raises if there is a conflict."""

    @abstractmethod
    def delete(self) -> str | None:
        """Destroy the session, readable or not, with its backups. No backup becomes live on the way.

        If something that is not the session's stays in its place, return a note that tells the user so.
        """

    @abstractmethod
    def release(self) -> None:
        """Give up the lock and whatever is still staged. Never raises, and may be called twice."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


class Backend(ABC):
    """Opening one touches nothing. Reading never writes or waits for a writer: `ConfigError` if there is no store."""

    location: str  # For messages, and never with a password.
    access: Access = Access()
    # The optional abilities. None means that the backend lacks one.
    labels: Labels | None = None
    checkpoints: Checkpoints | None = None
    index: Index | None = None
    attachments: Attachments | None = None
    folder: SessionsFolder | None = None

    @abstractmethod
    def exists(self) -> bool:
        """Whether the store has come into being."""

    @abstractmethod
    def list(self) -> Sequence[Entry]:
        """Every session, the unreadable ones too, in any order."""

    @abstractmethod
    def stat(self, session_id: str) -> Entry:
        """One session, or `SessionNotFoundError`."""

    @abstractmethod
    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        """The live log, or a backup by name, as it is now. `after` skips the rows that an earlier revision without
        a torn tail held, at no cost for them; `WriteConflictError` if the live log does not continue that one."""

    @abstractmethod
    def read_tail(self, session_id: str, name: str) -> bytes:
        """A saved torn tail."""

    @abstractmethod
    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        """Take the write lock without waiting, or raise `SessionLockedError`. With `creating`, the id must be free
        (`SessionExistsError`) and the store is made if need be; without, it must exist (`SessionNotFoundError`)."""

    @abstractmethod
    def close(self) -> None:
        """Let go of connections. May be called twice."""


def create_store(backend: Backend) -> None:
    """Bring a store into being, if it has not yet."""
    if backend.folder:
        backend.folder.create()
    elif not backend.exists():
        header = Header(id=os.urandom(8).hex(), created_at=0)
        backend.claim(header.id, creating=header).release()


def children_of(backend: Backend, session_id: str) -> Sequence[Entry]:
    """The sessions whose header makes them subagents of this one. Without an index, the store is listed."""
    if backend.index:
        return backend.index.children(session_id)
    return [e for e in backend.list() if e.inspection.header and e.inspection.header.subagent_of == session_id]
