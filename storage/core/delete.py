"""Deleting sessions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from turnlog.backends import Backend, Entry
from turnlog.format.errors import SessionNotFoundError, WriteConflictError


def delete(
    backend: Backend, session_id: str, descendants: Sequence[str], only_if: Callable[[Entry], bool] | None = None
) -> Iterator[str]:
    """Gives each id once it is gone. The deepest go first, so an interrupted run can be repeated.

    Nothing is deleted if any of them is in use at the start, or if the session, once locked, fails `only_if`.
    """
    with backend.claim(session_id) as claim:
        if only_if and not only_if(backend.stat(session_id)):
            raise WriteConflictError("it has changed since it was listed, and the filter no longer takes it")
        for descendant in descendants:
            with suppress(SessionNotFoundError):
                backend.claim(descendant).release()
        for descendant in reversed(descendants):
            with suppress(SessionNotFoundError), backend.claim(descendant) as child_claim:
                child_claim.delete()
            yield descendant
        try:
            claim.delete()
        except WriteConflictError as error:  # Where there is no lock, this is the first that shows of a writer.
            gone = f". Its subagents are gone already: {', '.join(map(repr, descendants))}" if descendants else ""
            raise WriteConflictError(error.reason + gone, session_id=session_id, location=backend.location) from None
    yield session_id
