"""The values that pass between the coordinator and a backend."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeVar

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


class Entry(msgspec.Struct, frozen=True, gc=False):
    """All that a backend knows of a session without reading past the live log's header line."""

    id: str
    inspection: Inspection  # `inspect_header` of the live log's header line.
    live: StoredLog
    backups: tuple[StoredLog, ...] = ()  # Oldest first.
    tails: tuple[str, ...] = ()  # The `tail_name` of each saved torn tail.
    fork: ForkPoint | None = None
    notes: bytes = b""  # The coordinator's records, opaque to the backend.
    # Why the log is not where its header says it belongs, and what to do. It is then read only to repair it.
    misplaced: str | None = None
    is_movable: bool = False  # Replacing the live log would put it where it belongs.
    is_doubled: bool = False  # The id is stored more than once, and this is but one of them. `misplaced` says where.
    # Set by `list` in a sessions folder, if a log of this session is not in the folder's encoding, which it names.
    # Replacing the live log after `SessionsFolder.use_encoding` mends that.
    proper_encoding: str | None = None
    rival_log: str | None = None  # With it, the backup in the other encoding that might as well be the live log.
    # Set if a crash interrupted a change that the next claim will finish. It says what is wrong until then.
    unfinished: str | None = None
    labels: Mapping[str, str] = {}
    # As given to `Checkpoints.save`, if the live log has not changed since. Only a backend with an index keeps it.
    last_active: int | None = None


class ActivityQuery(msgspec.Struct, frozen=True, kw_only=True):
    """One page of sessions, in descending order of `last_active` and then of the id's UTF-8 bytes."""

    labels: Mapping[str, str] = {}  # A session must have all of these.
    project: str | None = None  # The header's `cwd`, compared without slashes or backslashes at the end.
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
