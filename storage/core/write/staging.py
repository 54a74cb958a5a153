"""Storing a whole log out of sight and reading it back, before `publish` makes it count."""

from collections.abc import Iterable

import msgspec

from turnlog.backends import Claim, ForkPoint, Header, StoredLog
from turnlog.backends.reader import blocks_of
from turnlog.core.fingerprints import Digest, Fingerprint, WholeRows
from turnlog.core.follow.state import LogState
from turnlog.core.read import SessionReader
from turnlog.format.errors import BackendError
from turnlog.format.restore import Restoration


class Staged(msgspec.Struct, frozen=True):
    """A log that is stored whole, and is ready to become a session's live one."""

    session_id: str
    log: StoredLog
    fingerprint: Fingerprint
    fork: ForkPoint | None = None
    state: LogState | None = None  # Holds once the log is live. None if its rows were not checked.


class Checked(Staged, frozen=True, kw_only=True):
    """A staged log in the current format that has been read back with every rule on."""

    state: LogState


def stage_current(sessions: SessionReader, claim: Claim, header: Header, lines: Iterable[bytes]) -> Checked:
    """Stage a log in the current format. Raises if it breaks a rule."""
    header_line = header.to_line()
    written = Digest(header_line)
    log = claim.stage(header_line, written.over(blocks_of(lines)))
    with claim.read_staged(log) as reader:
        state, rows = LogState(sessions, reader.header), WholeRows(reader)
        read_back = state.restoration_for(reader)
        state.check(read_back, rows)
    require_intact(not rows.tail and rows.digest.fingerprint == written.fingerprint)
    return Checked(header.id, log, written.fingerprint, fork_point(read_back.restoration), state=state)


def stage_unchecked(claim: Claim, header: Header, lines: Iterable[bytes]) -> Staged:
    """Stage a log in the current format, whatever rules it breaks."""
    header_line = header.to_line()
    written = Digest(header_line)
    log = _read_back(claim, claim.stage(header_line, written.over(blocks_of(lines))), written)
    return Staged(header.id, log, written.fingerprint)


def stage_verbatim(claim: Claim, source: WholeRows) -> StoredLog:
    """Stage a log of any version byte for byte, without decoding it."""
    return _read_back(claim, claim.stage(source.reader.header_line, source), source.digest)


def _read_back(claim: Claim, log: StoredLog, written: Digest) -> StoredLog:
    with claim.read_staged(log) as reader:
        rows = WholeRows(reader)
        require_intact(rows.fingerprint() == written.fingerprint and not rows.tail)
    return log


def fork_point(restoration: Restoration) -> ForkPoint | None:
    """What the backend keeps about a log that has been read through, if it is a fork."""
    header = restoration.header
    return ForkPoint(header.parent_session, restoration.seed_length) if header.is_seeded else None


def require_intact(reads_back_the_same: bool) -> None:
    if not reads_back_the_same:
        raise BackendError("what was just written does not read back the same", hint="Check the storage")
