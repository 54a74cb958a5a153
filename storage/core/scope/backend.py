"""A backend that has only one owner's sessions."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial

from turnlog.backends import Attachments, Backend, Claim, Entry, Header, LogReader, WritableAttachments
from turnlog.backends.contract import LabelledClaim
from turnlog.core.scope.abilities import ScopedBatches, ScopedCheckpoints, ScopedFolder, ScopedIndex, ScopedLabels
from turnlog.core.scope.attachments import KnownDigests, OwnedDigests, ScopedAttachments, ScopedWritableAttachments
from turnlog.core.scope.claim import ScopedClaim, ScopedDirectWrites, unwrapped
from turnlog.core.scope.owner import Owner
from turnlog.core.view import View


class ScopedBackend(View):
    """Making one touches nothing. It lacks any ability that is not wrapped here, so a new one cannot leak."""

    def __init__(self, inner: Backend, scope: Mapping[str, str], known: KnownDigests) -> None:
        self.inner, self.scope, self.location = inner, scope, inner.location
        self._owner = owner = Owner(inner, scope)
        self._digests = OwnedDigests(owner, known)
        self.access = inner.access
        if check_lock := inner.access.check_lock:
            self.access = dataclasses.replace(inner.access, check_lock=lambda claim: check_lock(unwrapped(claim)))
        if direct := inner.access.direct:
            self.access = dataclasses.replace(self.access, direct=ScopedDirectWrites(direct, self._digests))
        self.labels = inner.labels and ScopedLabels(inner.labels, owner)
        self.checkpoints = inner.checkpoints and ScopedCheckpoints(inner.checkpoints, owner)
        self.index = inner.index and ScopedIndex(inner.index, owner)
        scoped = partial(ScopedBackend, scope=scope, known=known)
        self.batches = inner.batches and ScopedBatches(inner.batches, owner, scoped)
        self.folder = inner.folder and ScopedFolder(inner.folder, owner, scoped)

    @cached_property
    def attachments(self) -> Attachments | None:  # type: ignore[override]
        """Made at the first use, since an object store is asked whether it exists."""
        inner = self.inner.attachments
        if isinstance(inner, WritableAttachments):
            return ScopedWritableAttachments(inner, self._digests)
        return inner and ScopedAttachments(inner, self._digests)

    def exists(self) -> bool:
        return self.inner.exists()

    def list(self) -> Sequence[Entry]:
        # Only the whole of a folder shows which logs are in another encoding than most.
        return self._owner.among(self.inner.list()) if self.folder else self._owner.sessions()

    def stat(self, session_id: str) -> Entry:
        return self._owner.stat(session_id)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        with self._owner.hiding_errors(session_id):
            reader = self.inner.read(session_id, backup=backup, after=after)
        return self._owner.checked(session_id, reader)

    def read_tail(self, session_id: str, name: str) -> bytes:
        self._owner.require(session_id)
        return self.inner.read_tail(session_id, name)  # The name is a hash of the bytes.

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        if self.folder and not creating:
            self._owner.require(session_id)  # Looking is cheap here, and a claim would keep the real owner out.
        with ExitStack() as on_error:
            with self._owner.hiding_errors(session_id, creating=creating is not None):
                claim = on_error.enter_context(self.inner.claim(session_id, creating=creating))
            if creating:
                self._owner.note_usable(session_id)
            else:
                self._owner.require(session_id, claim.labels if isinstance(claim, LabelledClaim) else None)
            on_error.pop_all()
        return ScopedClaim(claim, self._digests, session_id, creating)

    def close(self) -> None:
        """The connections stay, since they are the whole store's."""
