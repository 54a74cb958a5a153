"""What a backend does. It knows headers and bytes, never events, and raises nothing but `TurnlogError`.

A log is a header line and rows, each ended by LF. A *block* is one or more whole rows, about 1 MiB at most unless one
row is longer. Bytes come back exactly as they went in. Threads share a `Backend`; a `Claim` has one at a time.

Every abstract method is required. Each optional ability is an attribute of the backend: an object that
threads share, or None. An ability's method that takes a `claim` is given one that the same backend made.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from turnlog.backends.attachments import Attachments
from turnlog.backends.reader import LogReader
from turnlog.backends.records import ActivityQuery, Change, Entry, StoredLog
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


class LabelledClaim(Claim):
    """A claim that learnt the session's labels while it was taken. That saves a scoped store a `stat`."""

    labels: Mapping[str, str]


class DirectWrites(ABC):
    """Small writes in one step each, for a database, where locking, staging and saving cost more than the write.

    `last_active` is as for `Checkpoints.save`.
    """

    @abstractmethod
    def unlocked(self, session_id: str, labels: Mapping[str, str]) -> Claim:
        """A claim that takes no lock and looks nothing up. It is only for appending and for `Checkpoints.save`.

        Its append is a `WriteConflictError` also while another claim has the session, and if the session is missing or
        lacks one of the labels. A claim that is taken later sees every append that succeeds.
        """

    @abstractmethod
    def append(self, claim: Claim, rows: bytes, at: str, last_active: int) -> str:
        """As `Claim.append`, and keep `last_active` in the same step."""

    @abstractmethod
    def create(self, claim: Claim, header_line: bytes, labels: Mapping[str, str], last_active: int) -> str:
        """Store a log without rows, read it back, and commit it as a new session's live one. Returns its revision."""


@dataclass(frozen=True, kw_only=True)
class Access:
    """Who can write to a store. By default any process can, and a claim keeps its lock until it is released."""

    # Nobody can: it is a kind of store that turnlog never writes to, and `Backend.claim` raises a `ConfigError`.
    is_read_only: bool = False
    # Only this process can: opening the store's URL in another may not reach it. Jobs then use no workers.
    is_process_local: bool = False
    # For a server that can take a lock away. Raises `BackendError` if this claim has lost its lock.
    check_lock: Callable[[Claim], None] | None = None
    # For a database, in which a small write needs neither a lock nor staging.
    direct: DirectWrites | None = None
    # For a server with accounts. Gives the one that the store belongs to, unless that is ours.
    other_owner: Callable[[], str | None] | None = None


class Labels(ABC):
    """Keeping labels. A backend that has this ability also fills `Entry.labels` and applies `Change.labels`."""

    @abstractmethod
    def change(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        """Set labels, and remove those whose value is None, durably and atomically. It needs no claim.

        Concurrent calls lose none of each other's changes. Raises `SessionNotFoundError` if there is no such session.
        """


class Checkpoints(ABC):
    """Using a live log without reading all of it: keeping a checkpoint, and reading the rows that one points to."""

    @abstractmethod
    def save(self, claim: Claim, at: str, last_active: int, checkpoint: bytes | None) -> None:
        """Keep what the coordinator has derived from the live log, unless the log is no longer at revision `at`.

        `checkpoint` replaces the stored one; None leaves that as it is. `last_active` is for `Entry.last_active`.
        Both can be derived again, so they are not synced, and a crash may lose or garble the checkpoint.
        """

    @abstractmethod
    def load(self, session_id: str) -> bytes | None:
        """The latest checkpoint given to `save`, or None. The coordinator checks that it still applies."""

    @abstractmethod
    def read_range(self, session_id: str, after: str | None, until: str) -> LogReader:
        """Read a part of the live log: as `Backend.read`, but free to stop at `until`, a later position or revision."""

    @abstractmethod
    def last_row(self, entry: Entry) -> bytes | None:
        """The last line of the live log: empty if it has only a header, and None if only a full read can tell."""


class Monitor(ABC):
    """Tells the watchers of one store which live logs have changed. One thread uses it."""

    @abstractmethod
    def wait(self, ids: Collection[str]) -> Collection[str]:
        """Wait a moment, and return those of the ids whose live log may have changed or gone since the last call.

        An id that is new counts as changed. A change may be reported by a later call, and more ids do no harm.
        """

    def close(self) -> None:  # noqa: B027
        """Let go of any connection of its own. Never raises."""


class Index(ABC):
    """Finding sessions without listing the store."""

    keeps_last_active = False  # Whether `Checkpoints.save` fills `Entry.last_active`, for the sake of `candidates`.

    @abstractmethod
    def children(self, session_id: str) -> Sequence[Entry]:
        """The sessions whose header makes them subagents of this one."""

    def candidates(self, query: ActivityQuery) -> Sequence[Entry] | None:
        """The sessions that may be on a page of `find`, in any order, or None if any session may be.

        They must include the page's sessions among those whose `last_active` is known, and every session with the
        query's labels whose `last_active` is not. The coordinator filters and sorts, so more does no harm.
        """
        return None

    def totals(self) -> tuple[int, int] | None:
        """How many sessions there are, and the size of their logs and backups. None if that takes a listing."""
        return None

    def monitor(self) -> Monitor | None:
        """A new monitor, which has touched nothing yet. Without one, each watcher polls its own log."""
        return None

    def main_session(self) -> str | None:
        """The id of the session that the store is about, if it is a single log or an export of one session."""
        return None


@dataclass(frozen=True)
class Batch:
    """Some sessions, and a backend that serves them from memory. A job uses it for a moment, and never closes it."""

    ids: Collection[str]
    backend: "Backend"
    # For new sessions: stores those with these ids, reads them back, and commits them durably, all or none.
    # It raises if one of the ids is taken or claimed.
    commit: Callable[[Collection[str]], None] | None = None


class Batches(ABC):
    """Serving many sessions in a few round trips, for jobs. Whatever fails in a batch is done again without one."""

    @abstractmethod
    def stat(self, ids: Collection[str]) -> Sequence[Entry]:
        """The entries of those that exist, in any order."""

    @abstractmethod
    def offspring(self, ids: Collection[str]) -> Sequence[Entry]:
        """The sessions whose header has one of these as its `parent_session`: their subagents and forks."""

    @abstractmethod
    def fetch(self, ids: Collection[str]) -> Batch:
        """Fetch the entries and live logs of a few dozen small sessions. It may leave any of them out."""

    @abstractmethod
    def fetch_ends(self, entries: Sequence[Entry]) -> "Backend":
        """The store, with the checkpoints and both ends of a few dozen live logs in memory. It is never closed."""

    def creating(self, ids: Collection[str]) -> Batch | None:
        """A place to make these sessions in, which nobody sees before `Batch.commit`. None if it would save nothing."""
        return None


class SessionsFolder(ABC):
    """What only a folder that the harness can open has. `verify` judges such a store as the harness would."""

    @abstractmethod
    def create(self) -> None:
        """Make the folder. If it is there already, raise unless it can take a new session."""

    @abstractmethod
    def with_known_locations(self, locations: Mapping[str, str]) -> "Backend":
        """The same store, for a job that has just listed these ids, each once, with their live logs' locations.

        It finds those sessions without a search, and is never closed.
        """

    @abstractmethod
    def stray_logs(self) -> Sequence[str]:
        """The paths of logs outside any session's folder. The harness refuses those."""

    @abstractmethod
    def copies(self, session_id: str) -> Sequence[Entry]:
        """For each project that has a log of this id, the entry that it would have if it were the only one."""

    @abstractmethod
    def merge_copies(self, kept: Entry, others: Sequence[Entry]) -> None:
        """Make the logs of the other copies backups of one, which also gains their labels and saved tails.

        It takes the write locks itself. Raises `WriteConflictError` if the copies are no longer as described.
        """

    @abstractmethod
    def is_claimed(self, session_id: str) -> bool:
        """Whether a writer has the session now, so that a torn tail may yet be finished."""

    @abstractmethod
    def cut_tail(self, claim: Claim, at: str) -> str:
        """Save the live log's torn tail, cut it off, and return the revision."""

    @abstractmethod
    def use_encoding(self, claim: Claim, encoding: str) -> None:
        """Have the claim stage its next live log in this encoding, `jsonl` or `zstd`."""


class Backend(ABC):
    """Opening one touches nothing. Reading never writes or waits for a writer: `ConfigError` if there is no store."""

    location: str  # For messages, and never with a password.
    access: Access = Access()
    # The optional abilities. None means that the backend lacks one.
    labels: Labels | None = None
    checkpoints: Checkpoints | None = None
    index: Index | None = None
    batches: Batches | None = None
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

    def purge(self, session_ids: Sequence[str], texts: Sequence[str]) -> None:  # noqa: B027
        """After a redaction, destroy the traces that no read shows, or raise `BackendError`.

        Those are earlier states of these sessions, what killed writers have left, and names that have one of the texts.
        """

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
