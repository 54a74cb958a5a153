"""Deleting sessions, and moving them to another project."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from turnlog.backends import Backend, Entry
from turnlog.format.errors import ConfigError, SessionNotFoundError, WriteConflictError
from turnlog.format.header import Header, inspect_header
from turnlog.reading import ChildIds, Logs
from turnlog.replacing import rewrite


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


def require_cwd(cwd: str) -> None:
    if not isinstance(cwd, str) or inspect_header(Header(id="s", created_at=0, cwd=cwd).to_line()).header is None:
        raise ConfigError(f"the project {cwd!r} is not an absolute path")


def move(logs: Logs, session_id: str, child_ids: ChildIds, cwd: str, *, dry_run: bool = False) -> bool:
    """Whether the session belonged to another project."""
    if logs.entry(session_id).inspection.require().cwd == cwd:
        return False
    if dry_run:
        logs.check(session_id, child_ids)
    else:
        with logs.backend.claim(session_id) as claim:
            rewrite(logs, claim, session_id, child_ids, cwd)
    return True
