"""Moving a session to another project."""

from turnlog.core.read import ChildIds, SessionReader
from turnlog.core.rewrite import rewrite
from turnlog.format.errors import ConfigError
from turnlog.format.header import Header, inspect_header


def require_cwd(cwd: str) -> None:
    if not isinstance(cwd, str) or inspect_header(Header(id="s", created_at=0, cwd=cwd).to_line()).header is None:
        raise ConfigError(f"the project {cwd!r} is not an absolute path")


def move(logs: SessionReader, session_id: str, child_ids: ChildIds, cwd: str, *, dry_run: bool = False) -> bool:
    """Whether the session belonged to another project."""
    if logs.entry(session_id).inspection.require().cwd == cwd:
        return False
    if dry_run:
        logs.check(session_id, child_ids)
    else:
        with logs.backend.claim(session_id) as claim:
            rewrite(logs, claim, session_id, child_ids, cwd)
    return True
