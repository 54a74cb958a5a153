"""The optional parts of the contract. A `Backend` has one attribute for each: an object of its class, or None.

Threads share these objects. A method that takes a `claim` is given one that the same backend made.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from turnlog.backends.reader import LogReader
from turnlog.backends.records import ActivityQuery, Entry

if TYPE_CHECKING:
    from turnlog.backends.contract import Backend, Claim


@dataclass(frozen=True, kw_only=True)
class Access:
    """Who can write to a store. By default any process can, and a claim keeps its lock until it is released."""

    # Nobody can: it is a kind of store that turnlog never writes to, and `Backend.claim` raises a `ConfigError`.
    is_read_only: bool = False
    # Only this process can: opening the store's URL in another may not reach it. Jobs then use no workers.
    is_process_local: bool = False
    # For a server that can take a lock away. Raises `BackendError` if this claim has lost its lock.
    check_lock: "Callable[[Claim], None] | None" = None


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
    def save(self, claim: "Claim", at: str, last_active: int, checkpoint: bytes | None) -> None:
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

    def main_session(self) -> str | None:
        """The id of the session that the store is about, if it is a single log or an export of one session."""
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
    def cut_tail(self, claim: "Claim", at: str) -> str:
        """Save the live log's torn tail, cut it off, and return the revision."""

    @abstractmethod
    def use_encoding(self, claim: "Claim", encoding: str) -> None:
        """Have the claim stage its next live log in this encoding, `jsonl` or `zstd`."""
