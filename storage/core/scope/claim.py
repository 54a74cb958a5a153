"""The right to write one of an owner's sessions."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from turnlog.backends import Change, Claim, DirectWrites, Header, LogReader, StoredLog, inspect_header
from turnlog.core.labels import require_labels
from turnlog.core.scope.attachments import OwnedDigests


class ScopedClaim(Claim):
    """Whatever it commits has the owner's labels, and refers to the owner's attachments only."""

    def __init__(self, inner: Claim, digests: OwnedDigests, session_id: str, creating: Header | None) -> None:
        self.inner, self._digests, self._owner = inner, digests, digests.owner
        self._id, self._creating = session_id, creating

    def append(self, rows: bytes, at: str) -> str:
        return self.inner.append(self._digests.require(rows), at)

    def stage(self, header_line: bytes, blocks: Iterable[bytes]) -> StoredLog:
        return self.inner.stage(header_line, map(self._digests.require, blocks))

    def read_staged(self, log: StoredLog) -> LogReader:
        return self.inner.read_staged(log)

    def commit(self, change: Change) -> None:
        labels = {key: value for key, value in change.labels.items() if key not in self._owner.labels}
        if is_new := change.expected is None:
            require_labels(self._owner.backend)
            self._owner.require_parent(self._creating)
            labels |= self._owner.labels
        with self._owner.hiding_errors(self._id, creating=is_new):
            self.inner.commit(replace(change, labels=labels))

    def delete(self) -> str | None:
        return self.inner.delete()

    def release(self) -> None:
        self.inner.release()


class ScopedDirectWrites(DirectWrites):
    """Keeps to the same rules as a `ScopedClaim`. For a claim without a lock, the append itself compares the labels."""

    def __init__(self, inner: DirectWrites, digests: OwnedDigests) -> None:
        self._inner, self._digests, self._owner = inner, digests, digests.owner

    def unlocked(self, session_id: str, labels: Mapping[str, str]) -> Claim:
        claim = self._inner.unlocked(session_id, {**labels, **self._owner.labels})
        return ScopedClaim(claim, self._digests, session_id, None)

    def append(self, claim: Claim, rows: bytes, at: str, last_active: int) -> str:
        return self._inner.append(unwrapped(claim), self._digests.require(rows), at, last_active)

    def create(self, claim: Claim, header_line: bytes, labels: Mapping[str, str], last_active: int) -> str:
        header = inspect_header(header_line).require()
        self._owner.require_parent(header)
        with self._owner.hiding_errors(header.id, creating=True):
            return self._inner.create(unwrapped(claim), header_line, {**labels, **self._owner.labels}, last_active)


def unwrapped(claim: Claim) -> Claim:
    """The real backend's claim, for an ability that takes one."""
    assert isinstance(claim, ScopedClaim)
    return claim.inner
