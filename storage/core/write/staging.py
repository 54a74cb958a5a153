"""Storing a whole log out of sight and reading it back, before a commit makes it count."""

from collections.abc import Iterable, Iterator

import msgspec

from turnlog.backends import Change, Claim, ForkPoint, Header, StoredLog
from turnlog.backends.reader import BLOCK_BYTES
from turnlog.core.fingerprints import Digest, Fingerprint, WholeRows
from turnlog.core.follow.state import LogState
from turnlog.core.read import SessionReader
from turnlog.format.errors import BackendError
from turnlog.format.restore import Restoration


class Staged(msgspec.Struct, frozen=True):
    """A log in the current format that has been read back with every rule on."""

    log: StoredLog
    fingerprint: Fingerprint
    state: LogState  # Holds once the log has been committed.
    fork: ForkPoint | None


def stage_current(sessions: SessionReader, claim: Claim, header: Header, lines: Iterable[bytes]) -> Staged:
    """Stage a log in the current format. Raises if it breaks a rule."""
    header_line = header.to_line()
    written = Digest(header_line)
    log = claim.stage(header_line, written.over(_blocks(lines)))
    with claim.read_staged(log) as reader:
        state, rows = LogState(sessions, reader.header), WholeRows(reader)
        read_back = state.restoration_for(reader)
        state.check(read_back, rows)
    require_intact(not rows.tail and rows.digest.fingerprint == written.fingerprint)
    return Staged(log, written.fingerprint, state, fork_point(read_back.restoration))


def stage_unchecked(claim: Claim, header: Header, lines: Iterable[bytes]) -> StoredLog:
    """Stage a log in the current format, whatever rules it breaks."""
    header_line = header.to_line()
    written = Digest(header_line)
    return _read_back(claim, claim.stage(header_line, written.over(_blocks(lines))), written)


def stage_verbatim(claim: Claim, source: WholeRows) -> StoredLog:
    """Stage a log of any version byte for byte, without decoding it."""
    return _read_back(claim, claim.stage(source.reader.header_line, source), source.digest)


def _read_back(claim: Claim, log: StoredLog, written: Digest) -> StoredLog:
    with claim.read_staged(log) as reader:
        rows = WholeRows(reader)
        require_intact(rows.fingerprint() == written.fingerprint and not rows.tail)
    return log


def create_session(sessions: SessionReader, claim: Claim, header: Header, lines: Iterable[bytes]) -> LogState:
    """Bring a new session into being, whole or not at all."""
    staged = stage_current(sessions, claim, header, lines)
    claim.commit(Change(expected=None, live=staged.log, fork=staged.fork, notes=b""))
    staged.state.save(claim)
    return staged.state


def fork_point(restoration: Restoration) -> ForkPoint | None:
    """What the backend keeps about a log that has been read through, if it is a fork."""
    header = restoration.header
    return ForkPoint(header.parent_session, restoration.seed_length) if header.is_seeded else None


def require_intact(reads_back_the_same: bool) -> None:
    if not reads_back_the_same:
        raise BackendError("what was just written does not read back the same", hint="Check the storage")


def _blocks(lines: Iterable[bytes]) -> Iterator[bytes]:
    block: list[bytes] = []
    size = 0
    for line in lines:
        if block and size + len(line) > BLOCK_BYTES:
            yield b"".join(block)
            block, size = [], 0
        block.append(line)
        size += len(line)
    if block:
        yield b"".join(block)
