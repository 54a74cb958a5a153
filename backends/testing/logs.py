"""Made-up logs, and the few steps that tests of a backend keep taking."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from turnlog.backends.contract import Backend, Claim
from turnlog.backends.records import Change, ForkPoint, StoredLog
from turnlog.format.header import CURRENT_VERSION, inspect_header

FUTURE_VERSION = CURRENT_VERSION + 1  # A format version that this build must refuse.

_T = TypeVar("_T")


def present(ability: _T | None) -> _T:
    """An optional ability that the test needs."""
    assert ability is not None, "the backend lacks the ability that this class tests"
    return ability


def header_line(session_id: str, version: int = CURRENT_VERSION, **members: Any) -> bytes:
    """A valid header line, with any further members."""
    header = {"type": "session", "version": version, "id": session_id, "createdAt": 1, "delegationDepth": 0}
    if version >= 2:
        header["isSeeded"] = False
    return json.dumps(header | members, separators=(",", ":")).encode() + b"\n"


def rows(start: int, stop: int, text: str = "") -> bytes:
    """Rows numbered from `start` up to `stop`, each holding `text`."""
    return b"".join(
        b'{"type":"kit/row","seq":%d,"time":1,"data":{"text":"%s"}}\n' % (seq, text.encode())
        for seq in range(start, stop)
    )


def bulky_blocks(count: int) -> list[bytes]:
    """Blocks of about 1 MiB that compress only by half."""
    noise = random.Random(count)
    return [b"".join(rows(n, n + 1, noise.randbytes(5000).hex()) for n in range(100)) for _ in range(count)]


def change(expected: str | None, fork: ForkPoint | None = None, notes: bytes = b"", **members: Any) -> Change:
    """A `Change` with no metadata, unless some is given."""
    return Change(expected=expected, fork=fork, notes=notes, **members)


@contextmanager
def claimed(backend: Backend, session_id: str, creating: bytes | None = None) -> Iterator[Claim]:
    """Hold a claim for a `with` block. `creating` is the header line of a session that is to be made."""
    claim = backend.claim(session_id, creating=inspect_header(creating).require() if creating else None)
    try:
        yield claim
    finally:
        claim.release()


def create(backend: Backend, session_id: str, *blocks: bytes, header: bytes | None = None, **members: Any) -> str:
    """Make a session, with any further members of the `Change`, and return its revision."""
    header = header or header_line(session_id)
    with claimed(backend, session_id, header) as claim:
        staged = claim.stage(header, blocks)
        claim.commit(change(None, live=staged, **members))
    return staged.revision


def append(backend: Backend, session_id: str, batch: bytes) -> str:
    """Claim a session, append a batch, and return the new revision."""
    with claimed(backend, session_id) as claim:
        return claim.append(batch, revision(backend, session_id))


def replace(backend: Backend, session_id: str, *blocks: bytes, header: bytes | None = None, **members: Any) -> str:
    """Give a session a new live log, with any further members of the `Change`, and return its revision."""
    with claimed(backend, session_id) as claim:
        staged = claim.stage(header or header_line(session_id), blocks)
        claim.commit(change(revision(backend, session_id), live=staged, **members))
    return staged.revision


def commit(backend: Backend, session_id: str, **members: Any) -> None:
    """Commit a `Change` with these members at the present revision."""
    with claimed(backend, session_id) as claim:
        claim.commit(change(revision(backend, session_id), **members))


def save_checkpoint(backend: Backend, session_id: str, checkpoint: bytes | None, last_active: int = 1) -> None:
    """Claim a session and save a checkpoint at its present revision."""
    with claimed(backend, session_id) as claim:
        present(backend.checkpoints).save(claim, revision(backend, session_id), last_active, checkpoint)


def delete(backend: Backend, session_id: str) -> None:
    """Claim a session and delete it."""
    with claimed(backend, session_id) as claim:
        claim.delete()


def revision(backend: Backend, session_id: str) -> str:
    """The live log's revision."""
    return backend.stat(session_id).live.revision


def body(backend: Backend, session_id: str, *, backup: StoredLog | None = None, after: str | None = None) -> bytes:
    """The rows of the live log or of a backup."""
    with backend.read(session_id, backup=backup.name if backup else None, after=after) as reader:
        return b"".join(reader.blocks())


def backup_bodies(backend: Backend, session_id: str) -> list[bytes]:
    """The rows of each backup, oldest first."""
    return [body(backend, session_id, backup=backup) for backup in backend.stat(session_id).backups]


def ids(backend: Backend) -> list[str]:
    """The ids of the store's sessions, sorted."""
    return sorted(entry.id for entry in backend.list())
