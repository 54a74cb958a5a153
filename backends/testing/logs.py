"""Made-up logs, and the few steps that tests of a backend keep taking."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from turnlog.backends.contract import Backend, Claim
from turnlog.backends.records import Change, ForkPoint, StoredLog
from turnlog.format.header import CURRENT_VERSION, inspect_header


def header_line(session_id: str, version: int = CURRENT_VERSION, **members: Any) -> bytes:
    header = {"type": "session", "version": version, "id": session_id, "createdAt": 1, "delegationDepth": 0}
    if version >= 2:
        header["isSeeded"] = False
    return json.dumps(header | members, separators=(",", ":")).encode() + b"\n"


def rows(start: int, stop: int, text: str = "") -> bytes:
    return b"".join(
        b'{"type":"kit/row","seq":%d,"time":1,"data":{"text":"%s"}}\n' % (seq, text.encode())
        for seq in range(start, stop)
    )


def bulky_blocks(count: int) -> list[bytes]:
    """Blocks of about 1 MiB that compress only by half."""
    noise = random.Random(count)
    return [b"".join(rows(n, n + 1, noise.randbytes(5000).hex()) for n in range(100)) for _ in range(count)]


def change(expected: str | None, fork: ForkPoint | None = None, notes: bytes = b"", **members: Any) -> Change:
    return Change(expected=expected, fork=fork, notes=notes, **members)


@contextmanager
def claimed(backend: Backend, session_id: str, creating: bytes | None = None) -> Iterator[Claim]:
    """`creating` is the header line of a session that is to be made."""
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
    with claimed(backend, session_id) as claim:
        return claim.append(batch, revision(backend, session_id))


def replace(backend: Backend, session_id: str, *blocks: bytes, header: bytes | None = None, **members: Any) -> str:
    with claimed(backend, session_id) as claim:
        staged = claim.stage(header or header_line(session_id), blocks)
        claim.commit(change(revision(backend, session_id), live=staged, **members))
    return staged.revision


def commit(backend: Backend, session_id: str, **members: Any) -> None:
    with claimed(backend, session_id) as claim:
        claim.commit(change(revision(backend, session_id), **members))


def delete(backend: Backend, session_id: str) -> None:
    with claimed(backend, session_id) as claim:
        claim.delete()


def revision(backend: Backend, session_id: str) -> str:
    return backend.stat(session_id).live.revision


def body(backend: Backend, session_id: str, *, backup: StoredLog | None = None, after: str | None = None) -> bytes:
    with backend.read(session_id, backup=backup.name if backup else None, after=after) as reader:
        return b"".join(reader.blocks())


def backup_bodies(backend: Backend, session_id: str) -> list[bytes]:
    return [body(backend, session_id, backup=backup) for backup in backend.stat(session_id).backups]


def ids(backend: Backend) -> list[str]:
    return sorted(entry.id for entry in backend.list())
