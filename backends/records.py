"""The values that pass between the coordinator and a backend."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Protocol, TypeVar

import msgspec

from turnlog.format.errors import SessionExistsError, WriteConflictError
from turnlog.format.header import Inspection

UNOPENED = "unreadable"  # The revision of a log that the system would not let us open.


class StoredLog(msgspec.Struct, frozen=True, gc=False):
    """One log of a session: the live one, a backup, or one that is staged."""

    name: str  # Unique in the session, chosen by the backend, fit to type. A commit may change it.
    version: int | None  # As far as the backend can tell without opening the log.
    location: str  # For people, and never with a password.
    size: int  # Bytes in storage, so after any compression.
    modified: float  # Seconds since the epoch, or 0 if that cannot be learnt.
    # Opaque. Changes whenever the bytes do, never comes back for other bytes (not even after a delete), and is kept
    # by a commit. It is the position that appends compare and that a reader can go on from.
    revision: str
    # A backup that never was the live log here: a sync tool left it, with what another computer wrote.
    is_conflicted_copy: bool = False


class ForkPoint(msgspec.Struct, frozen=True, gc=False):
    """Where a seeded session left its parent. A convenience for other tools: the log always decides."""

    parent_session: str | None
    seed_length: int  # Inherited events, in v4 numbering.


ProblemKind = Literal[
    "misplaced",  # The log is not where its header says it belongs. Replacing it would put it there.
    "doubled",  # The id is stored more than once, and the entry describes only one of the copies.
    "both-encodings",  # It has a plain log and a compressed one.
    "other-encoding",  # It is not in the encoding with which the folder was opened.
    "minority-encoding",  # Most of the folder is in the other encoding. Only `list` can tell.
    "unfinished",  # A crash interrupted a change that the next claim will finish. It can be read meanwhile.
    "needs-a-person",  # Anything that turnlog cannot put right.
]


class Problem(msgspec.Struct, frozen=True, gc=False):
    """Something that is wrong with where or how a session is stored."""

    kind: ProblemKind
    finding: str
    hint: str | None = None  # What the user can do.

    def __str__(self) -> str:
        return f"{self.finding}. {self.hint}" if self.hint else self.finding


class MinorityEncoding(Problem, frozen=True, gc=False, kw_only=True):
    """The problem of that kind. Replacing the live log after `SessionsFolder.use_encoding` mends it."""

    folders_encoding: str
    rival_log: str | None  # The backup in the other encoding that might as well be the live log.


class Entry(msgspec.Struct, frozen=True, gc=False):
    """All that a backend knows of a session without reading past the live log's header line."""

    id: str
    inspection: Inspection  # `inspect_header` of the live log's header line.
    live: StoredLog
    backups: tuple[StoredLog, ...] = ()  # Oldest first.
    tails: tuple[str, ...] = ()  # The `tail_name` of each saved torn tail.
    fork: ForkPoint | None = None
    notes: bytes = b""  # The coordinator's records, opaque to the backend.
    problems: tuple[Problem, ...] = ()  # The gravest comes first.
    labels: Mapping[str, str] = {}
    # As given to `Checkpoints.save`, if the live log has not changed since. Only a backend with an index keeps it.
    last_active: int | None = None

    def problem(self, *kinds: ProblemKind) -> Problem | None:
        """The gravest problem of these kinds."""
        return next((problem for problem in self.problems if problem.kind in kinds), None)

    @property
    def obstacle(self) -> str | None:
        """Why the session is read only to repair it, and what to do."""
        return str(self.problems[0]) if self.problems and self.problems[0].kind != "unfinished" else None

    @property
    def is_movable(self) -> bool:
        """Whether its gravest problem is one that replacing the live log would mend."""
        return bool(self.problems) and self.problems[0].kind == "misplaced"

    @property
    def unfinished(self) -> str | None:
        """What is wrong until the next claim has finished an interrupted change."""
        return str(problem) if self.problems and (problem := self.problem("unfinished")) else None

    @property
    def is_doubled(self) -> bool:
        """Whether another log has the same claim to be the live one."""
        return bool(self.problems and self.problem("doubled", "both-encodings"))


class ActivityQuery(msgspec.Struct, frozen=True, kw_only=True):
    """One page of sessions, in descending order of `last_active` and then of the id's UTF-8 bytes."""

    labels: Mapping[str, str] = {}  # A session must have all of these.
    project: str | None = None  # The header's `cwd`, compared without slashes or backslashes at the end.
    id_prefix: str = ""  # What a session's id must begin with.
    subagents: bool = True  # Whether sessions whose header makes them subagents count.
    earliest: int | None = None  # Inclusive bounds on `last_active`, in milliseconds.
    latest: int | None = None
    after: tuple[int, str] | None = None  # The `last_active` and id of the last session on the page before.
    limit: int | None = None


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """One commit to a session. It creates, replaces, rolls back, frees backups or just rewrites the metadata."""

    expected: str | None  # The revision that the live log must have; None if the session must not exist.
    fork: ForkPoint | None  # Replaces what is stored, as `notes` does.
    notes: bytes
    live: StoredLog | None = None  # A staged log or a backup to make live. The log it displaces becomes a backup,
    discard_displaced: bool = False  # unless this is set.
    add: tuple[StoredLog, ...] = ()  # Staged logs to keep as backups, oldest first.
    drop: tuple[StoredLog, ...] = ()  # Backups to destroy. One whose revision has changed is a conflict.
    tails: tuple[bytes, ...] = ()  # Torn tails to save. One that is already there is not saved twice.
    drop_tails: tuple[str, ...] = ()  # The names of saved tails to destroy, before `tails` are saved.
    # Labels to set, or to remove if the value is None. The others stay. It is empty for a backend without labels.
    labels: Mapping[str, str | None] = {}

    @staticmethod
    def of(entry: Entry, **members: Any) -> "Change":
        """A change to the session that `entry` describes. Its fork point and notes stay, unless they are given."""
        return Change(**{"expected": entry.live.revision, "fork": entry.fork, "notes": entry.notes, **members})


class _HasRevision(Protocol):
    @property
    def revision(self) -> str: ...


_Log = TypeVar("_Log", bound=_HasRevision)


def resolve(
    change: Change, live: _Log | None, backups: Iterable[_Log], staged: Iterable[_Log]
) -> tuple[_Log, list[_Log]]:
    """Work out a commit: the session's live log afterwards, and its backups, oldest first. Other logs are destroyed.

    The logs are the backend's own objects, each with a `revision`. `live` is None if the session does not exist.
    It raises what `Claim.commit` must, if the session is not as the change expects.
    """

    def take(wanted: StoredLog, logs: dict[str, _Log]) -> _Log:
        if wanted.revision not in logs:
            raise WriteConflictError(f"its log {wanted.name} has changed or is gone", hint="Read the session again")
        return logs.pop(wanted.revision)

    if live is not None and change.expected is None:
        raise SessionExistsError("the id is taken", hint="Choose another, or resume the session")
    if change.expected != (None if live is None else live.revision):
        raise WriteConflictError("its log has changed since it was read", hint="Open the session again")
    kept, waiting = {log.revision: log for log in backups}, {log.revision: log for log in staged}
    for dropped in change.drop:
        take(dropped, kept)
    added = [take(log, waiting) for log in change.add]
    if change.live:
        if live is not None and not change.discard_displaced:
            added.append(live)
        live = take(change.live, waiting if change.live.revision in waiting else kept)
    if live is None:
        raise WriteConflictError("a new session needs a log")
    return live, [*kept.values(), *added]


def merge_labels(labels: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    """The labels after these changes, in which a value of None removes its label."""
    return {key: value for key, value in {**labels, **changes}.items() if value is not None}


def tail_name(tail: bytes) -> str:
    return hashlib.sha256(tail).hexdigest()[:16]
