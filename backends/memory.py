"""A store that lives in this process's memory, for tests. It is also the example to copy when writing a backend.

`memory://` is a new, empty store each time it is opened. `memory://NAME` is shared by all who open that name in this
process, and lasts until the process ends.
"""

import secrets
import threading
import time
import weakref
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from turnlog.backends import (
    Access,
    AttachmentRef,
    Backend,
    Change,
    Checkpoints,
    Claim,
    ConfigError,
    Entry,
    ForkPoint,
    Header,
    Hold,
    Labels,
    LogReader,
    SessionExistsError,
    SessionLockedError,
    SessionNotFoundError,
    StoredLog,
    WritableAttachments,
    WriteConflictError,
    error_context,
    inspect_header,
    merge_labels,
    not_stored,
    resolve,
    slices,
    tail_name,
    whole_rows,
)


@dataclass
class _Log:
    """A header line and blocks of rows. Blocks are only ever added, so a number of blocks is a position in the log."""

    header_line: bytes
    name: str = field(default_factory=lambda: secrets.token_hex(8))  # Random, so that no revision ever comes back.
    blocks: list[bytes] = field(default_factory=list)
    size: int = 0
    modified: float = field(default_factory=time.time)

    @property
    def revision(self) -> str:
        return self.position(len(self.blocks))

    def position(self, count: int) -> str:
        return f"{self.name}:{count}"

    def blocks_before(self, position: str) -> int:
        name, _, count = position.partition(":")
        if name != self.name or not count.isdecimal() or int(count) > len(self.blocks):
            raise WriteConflictError("its log has been replaced since it was last read")
        return int(count)

    def extend(self, rows: bytes) -> None:
        self.blocks += list(whole_rows(slices(rows)))
        self.size += len(rows)
        self.modified = time.time()

    def describe(self, location: str) -> StoredLog:
        version = inspect_header(self.header_line).version
        return StoredLog(self.name, version, location, len(self.header_line) + self.size, self.modified, self.revision)


@dataclass
class _Session:
    live: _Log
    backups: dict[str, _Log] = field(default_factory=dict)  # By name, oldest first.
    tails: dict[str, bytes] = field(default_factory=dict)
    fork: ForkPoint | None = None
    notes: bytes = b""
    labels: dict[str, str] = field(default_factory=dict)
    checkpoint: bytes | None = None


class _Store:
    """What the backends of one name share. `mutex` guards all of it, which makes every call atomic."""

    def __init__(self, location: str, *, exists: bool) -> None:
        self.location = location
        self.exists = exists
        self.mutex = threading.RLock()
        self.sessions: dict[str, _Session] = {}
        self.contents: dict[str, bytes] = {}  # The attachments, by digest.
        self.holds: dict[Hold, tuple[str, float]] = {}  # With the session that took each, and when.
        # The write locks. They are weak references, so that a lock goes with a writer that was never closed.
        self.claims: weakref.WeakValueDictionary[str, Claim] = weakref.WeakValueDictionary()

    def require(self) -> None:
        if not self.exists:
            raise ConfigError("nothing has been written to it yet", hint="Check the name", location=self.location)

    def session(self, session_id: str) -> _Session:
        self.require()
        if session_id not in self.sessions:
            raise SessionNotFoundError("there is no such session", session_id=session_id, location=self.location)
        return self.sessions[session_id]

    def read(self, session_id: str, backup: str | None, after: str | None) -> LogReader:
        with self.mutex, error_context(session_id, self.location):
            session = self.session(session_id)
            log = session.live if backup is None else session.backups.get(backup)
            if log is None:
                raise SessionNotFoundError(f"it has no backup named {backup!r}")
            return _Reader(session_id, log, self.location, 0 if after is None else log.blocks_before(after))


_named_stores: dict[str, _Store] = {}


def open_memory(url: str, options: Mapping[str, Any]) -> Backend:
    """Open `memory://` or `memory://NAME`."""
    name = url.partition("://")[2]
    location = f"memory://{name}"
    if options:
        raise ConfigError(f"memory:// takes no options, but was given {', '.join(options)}", location=location)
    if not name:
        return MemoryBackend(_Store(location, exists=True))
    return MemoryBackend(_named_stores.setdefault(name, _Store(location, exists=False)))


class MemoryBackend(Backend):
    """The backend of a `memory://` store."""

    access = Access(is_process_local=True)

    def __init__(self, store: _Store) -> None:
        self.location = store.location
        self._store = store
        # These are optional.
        self.labels = _Labels(store)
        self.checkpoints = _Checkpoints(store)
        self.attachments = _Attachments(store)

    def exists(self) -> bool:
        return self._store.exists

    def list(self) -> Sequence[Entry]:
        with self._store.mutex:
            self._store.require()
            return [self.stat(session_id) for session_id in self._store.sessions]

    def stat(self, session_id: str) -> Entry:
        with self._store.mutex:
            session = self._store.session(session_id)
            return Entry(
                id=session_id,
                inspection=inspect_header(session.live.header_line),
                live=session.live.describe(self.location),
                backups=tuple(log.describe(self.location) for log in session.backups.values()),
                tails=tuple(session.tails),
                fork=session.fork,
                notes=session.notes,
                labels=dict(session.labels),
            )

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        return self._store.read(session_id, backup, after)

    def read_tail(self, session_id: str, name: str) -> bytes:
        with self._store.mutex, error_context(session_id, self.location):
            tails = self._store.session(session_id).tails
            if name not in tails:
                raise SessionNotFoundError(f"it has no saved tail named {name!r}")
            return tails[name]

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        with self._store.mutex, error_context(session_id, self.location):
            if creating is None:
                self._store.session(session_id)
            elif session_id in self._store.sessions:
                raise SessionExistsError("it exists already")
            if session_id in self._store.claims:
                raise SessionLockedError("another writer has it open", hint="Try again when that one has finished")
            self._store.exists = True
            claim = self._store.claims[session_id] = _Claim(self._store, session_id)
            return claim

    def close(self) -> None:
        """There is no connection to let go of."""


class _Reader(LogReader):
    def __init__(self, session_id: str, log: _Log, location: str, start: int) -> None:
        super().__init__(session_id, log.describe(location), log.header_line)
        self._log = log
        self._numbers = range(start, len(log.blocks))  # Blocks that are appended later are left out.

    def blocks(self) -> Iterator[bytes]:
        for number in self._numbers:
            self.position = self._log.position(number + 1)
            yield self._log.blocks[number]

    def close(self) -> None:
        """Nothing is held open."""


class _Claim(Claim):
    def __init__(self, store: _Store, session_id: str) -> None:
        self._store = store
        self._id = session_id
        self._staged: dict[str, _Log] = {}

    def append(self, rows: bytes, at: str) -> str:
        with self._store.mutex, error_context(self._id, self._store.location):
            session = self._store.sessions.get(self._id)
            if session is None or session.live.revision != at:
                raise WriteConflictError("its log has changed", hint="Read it again before writing")
            session.live.extend(rows)
            return session.live.revision

    def stage(self, header_line: bytes, blocks: Iterable[bytes]) -> StoredLog:
        log = _Log(header_line)
        for block in blocks:
            log.extend(block)
        self._staged[log.name] = log
        return log.describe(self._store.location)

    def read_staged(self, log: StoredLog) -> LogReader:
        return _Reader(self._id, self._staged[log.name], self._store.location, 0)

    def commit(self, change: Change) -> None:
        with self._store.mutex, error_context(self._id, self._store.location):
            session = self._store.sessions.get(self._id)
            old_live, old_backups = (session.live, session.backups) if session else (None, {})
            live, backups = resolve(change, old_live, old_backups.values(), self._staged.values())
            # Nothing can fail from here on.
            session = self._store.sessions.setdefault(self._id, _Session(live))
            if live is not old_live:
                session.live, session.checkpoint = live, None
            session.backups = {log.name: log for log in backups}
            session.fork, session.notes = change.fork, change.notes
            session.labels = merge_labels(session.labels, change.labels)
            session.tails = {name: tail for name, tail in session.tails.items() if name not in change.drop_tails}
            session.tails.update((tail_name(tail), tail) for tail in change.tails)
            for log in (live, *backups):
                self._staged.pop(log.name, None)

    def save_checkpoint(self, at: str, last_active: int, checkpoint: bytes | None) -> None:
        with self._store.mutex:
            session = self._store.sessions.get(self._id)
            if checkpoint is not None and session and session.live.revision == at:
                session.checkpoint = checkpoint

    def delete(self) -> None:
        with self._store.mutex:
            self._store.sessions.pop(self._id, None)

    def release(self) -> None:
        self._staged.clear()
        with self._store.mutex:
            if self._store.claims.get(self._id) is self:
                del self._store.claims[self._id]


class _Labels(Labels):
    def __init__(self, store: _Store) -> None:
        self._store = store

    def change(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        with self._store.mutex:
            session = self._store.session(session_id)
            session.labels = merge_labels(session.labels, changes)


class _Checkpoints(Checkpoints):
    def __init__(self, store: _Store) -> None:
        self._store = store

    def save(self, claim: Claim, at: str, last_active: int, checkpoint: bytes | None) -> None:
        assert isinstance(claim, _Claim)
        claim.save_checkpoint(at, last_active, checkpoint)

    def load(self, session_id: str) -> bytes | None:
        session = self._store.sessions.get(session_id)
        return session.checkpoint if session else None

    def read_range(self, session_id: str, after: str | None, until: str) -> LogReader:
        return self._store.read(session_id, None, after)  # Blocks that nobody asks for cost nothing here.

    def last_row(self, entry: Entry) -> bytes | None:
        with self._store.mutex:
            blocks = self._store.session(entry.id).live.blocks
            block = blocks[-1] if blocks else b""
        return block[block.rfind(b"\n", 0, -1) + 1 :]


class _Attachments(WritableAttachments):
    def __init__(self, store: _Store) -> None:
        self._store = store

    def read(self, ref: AttachmentRef) -> Generator[bytes, None, None]:
        content = self._store.contents.get(ref.digest)
        if content is None:
            raise not_stored(ref)
        yield from slices(content)

    def is_empty(self) -> bool:
        return not (self._store.contents or self._store.holds)

    def hold(self, session_id: str, refs: Collection[AttachmentRef]) -> list[AttachmentRef]:
        with self._store.mutex:
            self._store.holds |= {Hold(ref.digest, secrets.token_hex(8)): (session_id, time.time()) for ref in refs}
            return [ref for ref in refs if ref.digest not in self._store.contents]

    def put(self, ref: AttachmentRef, content: IO[bytes]) -> None:
        self._store.contents[ref.digest] = content.read()

    def holds(self, session_id: str) -> Sequence[Hold]:
        with self._store.mutex:
            return [hold for hold, (holder, _) in self._store.holds.items() if holder == session_id]

    def release(self, holds: Collection[Hold], keep: Collection[str] = ()) -> None:
        with self._store.mutex:
            for hold in holds:
                self._store.holds.pop(hold, None)
            for digest in {hold.digest for hold in holds}.difference(keep, (hold.digest for hold in self._store.holds)):
                self._store.contents.pop(digest, None)

    def abandoned(self, existing: Collection[str], before: float) -> Sequence[Hold]:
        with self._store.mutex:
            holds = self._store.holds.items()
            return [hold for hold, (holder, taken) in holds if taken < before and holder not in existing]

    def unheld(self, digests: Collection[str], search: object) -> Collection[str]:
        """None, since only this turnlog has written here."""
        return []
