"""Deleting sessions, and moving them to another project."""

from collections.abc import Sequence

from turnlog.backends import Backend
from turnlog.format.errors import ConfigError
from turnlog.format.header import Header, inspect_header
from turnlog.reading import ChildIds, Logs
from turnlog.replacing import rewrite


def delete(backend: Backend, session_id: str, descendants: Sequence[str]) -> None:
    """Nothing is deleted if any of them is in use. The deepest go first, so an interrupted run can be repeated."""
    with backend.claim(session_id) as claim:
        for descendant in descendants:
            backend.claim(descendant).release()
        for descendant in reversed(descendants):
            with backend.claim(descendant) as child_claim:
                child_claim.delete()
        claim.delete()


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
