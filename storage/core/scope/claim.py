"""The right to write one of an owner's sessions."""

from collections.abc import Iterable

from msgspec.structs import replace

from turnlog.backends import Change, Claim, Header, LogReader, StoredLog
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
        note = self.inner.delete()
        self._digests.known.forget(self._id)
        return note

    def release(self) -> None:
        self.inner.release()


def unwrapped(claim: Claim) -> Claim:
    """The real backend's claim, for an ability that takes one."""
    assert isinstance(claim, ScopedClaim)
    return claim.inner
