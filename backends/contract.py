"""What a backend does. It knows headers and bytes, never events, and raises nothing but `TurnlogError`.

A log is a header line and rows, each ended by LF. A *block* is one or more whole rows, about 1 MiB at most unless one
row is longer. Bytes come back exactly as they went in. Threads share a `Backend`; a `Claim` has one at a time.

Only the abstract methods are needed. The others have a default that is right but slow, or that refuses clearly.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from turnlog.backends.abilities import Access, Checkpoints, Index, Labels, SessionsFolder
from turnlog.backends.attachments import Attachments
from turnlog.backends.reader import LogReader
from turnlog.backends.records import ActivityQuery, Change, Entry, StoredLog
from turnlog.format.errors import BackendError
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
        """Apply it in one atomic step. `SessionExistsError` or `WriteConflictError` if `expected` does not hold."""

    def cut_tail(self, at: str) -> str:
        """Save the live log's torn tail, cut it off, and return the revision. Only for backends that can tear."""
        raise NotImplementedError

    def use_encoding(self, encoding: str) -> None:
        """Stage the next live log in `Entry.proper_encoding`. Only for backends that set that."""
        raise NotImplementedError

    def check_lock(self) -> None:  # noqa: B027
        """Raise `BackendError` if the lock has been lost. Only for backends whose server can take a lock away."""

    def save_checkpoint(self, at: str, last_active: int, checkpoint: bytes | None) -> None:  # noqa: B027
        """Keep what the coordinator has derived from the live log, unless the log is no longer at revision `at`.

        `checkpoint` replaces the stored one; None leaves that as it is. `last_active` is for `Entry.last_active`.
        Both can be derived again, so they are not synced, and a crash may lose or garble the checkpoint.
        """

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
    labels: Labels | None = None
    checkpoints: Checkpoints | None = None
    index: Index | None = None
    folder: SessionsFolder | None = None

    @property
    def is_process_local(self) -> bool:
        return self.access.is_process_local

    @property
    def is_sessions_folder(self) -> bool:
        return self.folder is not None

    @property
    def is_read_only(self) -> bool:
        return self.access.is_read_only

    @property
    def has_activity_index(self) -> bool:
        """Whether it keeps `Entry.last_active`, which it does if it has a `candidates` of its own."""
        return bool(self.index and self.index.keeps_last_active)

    @abstractmethod
    def exists(self) -> bool:
        """Whether the store has come into being."""

    def create(self) -> None:
        """Bring the store into being, if it has not yet."""
        if self.folder:
            self.folder.create()
        elif not self.exists():
            header = Header(id=os.urandom(8).hex(), created_at=0)
            self.claim(header.id, creating=header).release()

    @abstractmethod
    def list(self) -> Sequence[Entry]:
        """Every session, the unreadable ones too, in any order."""

    @abstractmethod
    def stat(self, session_id: str) -> Entry:
        """One session, or `SessionNotFoundError`."""

    def main_session(self) -> str | None:
        """The id of the session that the store is about, if it is a single log or an export of one session."""
        return self.index.main_session() if self.index and not isinstance(self, Index) else None

    def with_known_locations(self, locations: Mapping[str, str]) -> "Backend":
        """The same store, for a job that has just listed these ids, each once, with their live logs' locations.
        Override it if finding a session by its id is a search. What it returns is never closed."""
        return self.folder.with_known_locations(locations) if self.folder else self

    def children(self, session_id: str) -> Sequence[Entry]:
        """The sessions whose header makes them subagents of this one. Override it if there is an index."""
        if self.index:
            return self.index.children(session_id)
        return [e for e in self.list() if e.inspection.header and e.inspection.header.subagent_of == session_id]

    @abstractmethod
    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        """The live log, or a backup by name, as it is now. `after` skips the rows that an earlier revision without
        a torn tail held, at no cost for them; `WriteConflictError` if the live log does not continue that one."""

    def read_range(self, session_id: str, after: str | None, until: str) -> LogReader:
        """Read a part of the live log: as `read`, but free to stop at `until`, a later position or revision."""
        if self.checkpoints:
            return self.checkpoints.read_range(session_id, after, until)
        return self.read(session_id, after=after)

    def last_row(self, entry: Entry) -> bytes | None:
        """The last line of the live log, if it can be had without reading the log through.

        It is empty if the log has only its header. None means that the coordinator must read the log to find out.
        """
        return self.checkpoints.last_row(entry) if self.checkpoints else None

    def read_checkpoint(self, session_id: str) -> bytes | None:
        """The latest bytes given to `Claim.save_checkpoint`, or None. The coordinator checks that they still apply."""
        return self.checkpoints.load(session_id) if self.checkpoints else None

    def label(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        """Set labels, and remove those whose value is None, durably and atomically. It needs no claim.

        Concurrent calls lose none of each other's changes. Raises `SessionNotFoundError` if there is no such session.
        """
        if self.labels is None:
            raise BackendError("this backend cannot keep labels", session_id=session_id, location=self.location)
        self.labels.change(session_id, changes)

    def candidates(self, query: ActivityQuery) -> Sequence[Entry]:
        """The sessions that may be on a page of `find`, in any order. Override it if there is an index.

        It must include the page's sessions among those whose `last_active` is known, and every session with the
        query's labels whose `last_active` is not. The coordinator filters and sorts, so more does no harm.
        """
        found = self.index.candidates(query) if self.index and self.has_activity_index else None
        return self.list() if found is None else found

    def attachments(self) -> Attachments | None:
        """The store's images and files, or None if this backend keeps none. See `turnlog.backends.attachments`."""
        return None

    def stray_logs(self) -> Sequence[str]:
        """In a sessions folder, the paths of logs outside any session's folder. The harness refuses those."""
        return self.folder.stray_logs() if self.folder else ()

    def is_claimed(self, session_id: str) -> bool:
        """Whether a writer has it now, so that a torn tail may yet be finished. Only for backends that can tear."""
        return bool(self.folder and self.folder.is_claimed(session_id))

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
