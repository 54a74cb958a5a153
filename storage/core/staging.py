"""Storing a whole log out of sight and reading it back, before a commit makes it count."""

from collections.abc import Collection, Iterable, Iterator

import msgspec

from turnlog.backends import Change, Claim, ForkPoint, Header, StoredLog
from turnlog.backends.reader import BLOCK_BYTES
from turnlog.core.history.fingerprints import Digest, Fingerprint, WholeRows
from turnlog.format.current import Validator
from turnlog.format.errors import BackendError
from turnlog.format.restore import Restoration


class Staged(msgspec.Struct, frozen=True):
    """A v4 log that has been read back strictly."""

    log: StoredLog
    fingerprint: Fingerprint
    validator: Validator
    fork: ForkPoint | None


def stage_v4(claim: Claim, header: Header, lines: Iterable[bytes], event_types: Collection[str]) -> Staged:
    header_line = header.to_line()
    written = Digest(header_line)
    log = claim.stage(header_line, written.over(_blocks(lines)))
    with claim.read_staged(log) as reader:
        restoration, rows = Restoration(reader.header, event_types=event_types), WholeRows(reader)
        restoration.check(rows)
    require_intact(not rows.tail and rows.digest.fingerprint == written.fingerprint)
    return Staged(log, written.fingerprint, restoration.validator, fork_point(restoration))


def stage_verbatim(claim: Claim, source: WholeRows) -> StoredLog:
    log = claim.stage(source.reader.header_line, source)
    with claim.read_staged(log) as reader:
        rows = WholeRows(reader)
        require_intact(rows.fingerprint() == source.digest.fingerprint and not rows.tail)
    return log


def create_session(claim: Claim, header: Header, lines: Iterable[bytes], event_types: Collection[str]) -> Staged:
    staged = stage_v4(claim, header, lines, event_types)
    claim.commit(Change(expected=None, live=staged.log, fork=staged.fork, notes=b""))
    return staged


def fork_point(restoration: Restoration) -> ForkPoint | None:
    header = restoration.header
    return ForkPoint(header.parent_session, restoration.seed_length) if header.is_seeded else None


def require_intact(reads_back_the_same: bool) -> None:
    if not reads_back_the_same:
        raise BackendError("what was just written does not read back the same. Check the storage")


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
