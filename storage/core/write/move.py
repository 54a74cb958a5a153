"""Moving a session to another project."""

import ntpath
import os
from pathlib import PurePath, PurePosixPath, PureWindowsPath

from turnlog.core.read import ChildIds, SessionReader
from turnlog.core.write.rewrite import rewrite
from turnlog.format.errors import ConfigError
from turnlog.format.header import Header, inspect_header


def project_path(cwd: str | os.PathLike[str]) -> str:
    """The path as a header should hold it: absolute, and with no separator at its end unless it is a root."""
    cwd = os.fspath(cwd) if isinstance(cwd, os.PathLike) else cwd
    if not isinstance(cwd, str) or inspect_header(Header(id="s", created_at=0, cwd=cwd).to_line()).header is None:
        raise ConfigError(f"the project {cwd!r} is not an absolute path")
    if cwd.startswith("/"):
        return cwd.rstrip("/") or "/"
    drive, path = ntpath.splitdrive(cwd)
    return drive + (path.rstrip("/\\") or path[:1])


def move(sessions: SessionReader, session_id: str, child_ids: ChildIds, cwd: str, *, dry_run: bool = False) -> bool:
    """Give one session another project. Returns False if it was there already, with nothing left to do."""
    was_unfinished = not dry_run and sessions.finish_interrupted_change(session_id)
    entry = sessions.entry(session_id)
    if entry.inspection.require().cwd == cwd:
        return was_unfinished or entry.unfinished is not None
    if dry_run:
        sessions.check(session_id, child_ids)
    else:
        with sessions.backend.claim(session_id) as claim:
            rewrite(sessions, claim, session_id, child_ids, cwd)
    return True


def is_within(cwd: str | None, folder: str) -> bool:
    """Whether a project is at or below a folder. Windows paths are compared without regard to case."""
    if cwd is None:
        return False
    project, root = _parsed(cwd), _parsed(folder)
    return type(project) is type(root) and project.is_relative_to(root)


def rebased(cwd: str, old: str, new: str) -> str:
    """The path of a project within `old`, once that folder is at `new`. Each path may be of either system."""
    root = _parsed(new)
    separator = "\\" if isinstance(root, PureWindowsPath) else "/"
    below = _parsed(cwd).relative_to(_parsed(old)).parts
    # They are joined as text, since a POSIX folder called "D:" would start a Windows path afresh.
    return separator.join([str(root).rstrip(separator), *below]) if below else str(root)


def _parsed(path: str) -> PurePath:
    return PurePosixPath(path) if path.startswith("/") else PureWindowsPath(path)
