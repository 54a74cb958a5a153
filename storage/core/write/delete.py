"""Deleting a session with its subagents."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from turnlog.backends import Backend
from turnlog.core import subagents
from turnlog.core.attachments import Cleanup
from turnlog.core.follow.cache import StateCache
from turnlog.format.errors import SessionNotFoundError, WriteConflictError

logger = logging.getLogger(__name__)


def delete_with_subagents(cache: StateCache, session_id: str) -> list[str]:
    """Delete one session's family and its unshared attachments, for a caller that gets no report, so notes are logged.

    Returns the ids, the deepest first.
    """
    backend = cache.sessions.backend
    cleanup = Cleanup(backend)
    descendants = subagents.descendants(backend, session_id)
    try:
        notes = dict(delete(backend, session_id, descendants, cleanup))
    finally:
        if obstacle := cleanup.finish():
            logger.warning("the attachments of %r are kept: %s", session_id, obstacle)
        cache.images.clear()
    for note in filter(None, notes.values()):
        logger.warning("%s", note)
    return list(notes)


def delete(
    backend: Backend,
    session_id: str,
    descendants: Sequence[str],
    cleanup: Cleanup,
    confirm: Callable[[str], None] = lambda _: None,
) -> Iterator[tuple[str, str | None]]:
    """Delete a session and its descendants, and yield each id once it is gone, with the backend's note if any.

    Nothing is deleted if any of them is in use at the start. The deepest go first, so an interrupted run can be
    repeated. `confirm` is called with each id while that session is locked, and may raise to stop the deletion.
    Their attachments are left to `cleanup.finish`.
    """
    with backend.claim(session_id) as claim:
        confirm(session_id)
        for descendant in descendants:
            with suppress(SessionNotFoundError), backend.claim(descendant):
                confirm(descendant)
        for descendant in reversed(descendants):
            note = None
            with suppress(SessionNotFoundError), backend.claim(descendant) as child_claim:
                confirm(descendant)
                with cleanup.deleting(descendant):
                    note = child_claim.delete()
            yield descendant, note
        try:
            with cleanup.deleting(session_id):
                note = claim.delete()
        except WriteConflictError as error:  # Where there is no lock, this is the first that shows of a writer.
            if descendants:
                error.hint = f"Its subagents are gone already: {', '.join(map(repr, descendants))}"
            raise
    yield session_id, note
