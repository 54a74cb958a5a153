"""Deleting the attachments that deleted logs referred to, unless another log still does."""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from turnlog.backends import Backend, Entry, Hold, StoredLog, WritableAttachments
from turnlog.core.attachments.carry import references_of
from turnlog.core.attachments.content import pending_holder
from turnlog.core.view import scope_of, unscoped
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import (
    BackendError,
    CorruptLogError,
    SessionNotFoundError,
    TurnlogError,
    UnsupportedFormatError,
)

logger = logging.getLogger(__name__)

# A copy holds a session's attachments before the session exists. After this long, it is taken to have been killed.
ABANDONED_AFTER_SECONDS = 24 * 60 * 60
_SEARCH_ATTEMPTS = 3


class _SearchError(Exception):
    """What another session's logs refer to cannot be learnt."""


class Cleanup:
    """The attachments' part of deleting some sessions or backups.

    Delete each session's logs within `deleting`. Then `finish` deletes the unused attachments of them all, so that the
    other logs are searched only once.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = unscoped(backend)  # Another owner's session may need the same content.
        self._is_scoped = bool(scope_of(backend))
        self._holds: list[Hold] = []
        self.sessions: set[str] = set()  # Those whose deleted logs had attachments.

    @contextmanager
    def deleting(self, session_id: str, backups: Collection[StoredLog] | None = None) -> Iterator[None]:
        """The block deletes a session, or only these backups of it, and the caller has its claim."""
        holds = self._ending_holds(session_id, backups)
        yield
        if holds:
            self._holds += holds
            self.sessions.add(session_id)

    def include_abandoned(self, existing: Collection[str] | None) -> None:
        """Also free what killed copies and deletes have left. `existing` are all the store's ids, if they are known."""
        attachments, before = self._backend.attachments, time.time() - ABANDONED_AFTER_SECONDS
        if self._is_scoped or not isinstance(attachments, WritableAttachments):
            return
        if attachments.may_have_abandoned(before):
            if existing is None:
                existing = [entry.id for entry in self._backend.list()]
            self._holds += attachments.abandoned({*existing, *map(pending_holder, existing)}, before)

    def finish(self) -> str | None:
        """Delete the attachments that are now unused. If that cannot be known, keep them all and return the reason."""
        holds, self._holds = self._holds, []
        if not holds or not isinstance(attachments := self._backend.attachments, WritableAttachments):
            return None
        try:
            keep = attachments.unheld({hold.digest for hold in holds}, self._search)
        except _SearchError as error:
            return "another session may need them, and cannot be read" if self._is_scoped else str(error)
        attachments.release(holds, keep)
        return None

    def _ending_holds(self, session_id: str, backups: Collection[StoredLog] | None) -> Sequence[Hold]:
        """The holds that end with a session, or with only some of its backups."""
        attachments = self._backend.attachments
        if not isinstance(attachments, WritableAttachments) or attachments.is_empty():
            return ()
        entry, holds = self._backend.stat(session_id), attachments.holds(session_id)
        logs = [entry.live, *entry.backups]
        refs = self._readable_references(entry, [log for log in logs if backups is None or log in backups])
        if backups is not None and refs:
            try:
                needed = {
                    ref.digest for ref in references_of(self._backend, entry, (x for x in logs if x not in backups))
                }
            except (CorruptLogError, UnsupportedFormatError) as error:
                logger.warning("the attachments of %r are kept, since a log cannot be read: %s", session_id, error)
                return ()
            refs = {ref for ref in refs if ref.digest not in needed}
        # The harness takes no holds. With one, a later delete can finish this work if it is interrupted.
        held = {hold.digest for hold in holds}
        if unheld := [ref for ref in refs if ref.digest not in held]:
            try:
                attachments.hold(session_id, unheld)
                holds = attachments.holds(session_id)
            except BackendError as error:  # Deleting must work on a full disk.
                logger.info("the attachments of %r cannot be held before they are deleted: %s", session_id, error)
                holds = [*holds, *(Hold(ref.digest, "") for ref in unheld)]
        if backups is None:
            return [*holds, *attachments.holds(pending_holder(session_id))]
        digests = {ref.digest for ref in refs}
        return [hold for hold in holds if hold.digest in digests]

    def _search(self, entry: Entry) -> set[AttachmentRef] | None:
        """What the logs of another session refer to, or None if it has gone. It may be in use meanwhile."""
        for _ in range(_SEARCH_ATTEMPTS):
            try:
                # A folder lists a project that it cannot open as if it were a session, which no lookup finds.
                if entry.is_doubled or entry.inspection.header is None:
                    raise CorruptLogError(entry.inspection.reason or "it is stored more than once")
                refs = set(references_of(self._backend, entry, [entry.live, *entry.backups]))
                finding = None
            except TurnlogError as error:
                finding = error.finding
            try:
                before, entry = entry, self._backend.stat(entry.id)
            except SessionNotFoundError:
                if entry.inspection.header is not None:
                    return None
                break
            if finding is None and entry.backups == before.backups:
                return refs
        finding = finding or "it keeps being replaced"
        raise _SearchError(f"the session {entry.id!r} may need them, and cannot be read ({finding})")

    def _readable_references(self, entry: Entry, logs: Sequence[StoredLog]) -> set[AttachmentRef]:
        """A damaged log can be deleted too, so this gives what it has before the damage."""
        refs: set[AttachmentRef] = set()
        for log in logs:
            try:
                refs.update(references_of(self._backend, entry, [log]))
            except TurnlogError as error:
                logger.info("not all of %s can be searched for attachments: %s", log.location, error.finding)
        return refs
