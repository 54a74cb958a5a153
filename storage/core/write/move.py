"""Moving a session and its subagents to another project."""

import logging
import ntpath
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import PurePath, PurePosixPath, PureWindowsPath

from turnlog.core.fingerprints import WholeRows
from turnlog.core.read import SessionReader
from turnlog.core.subagents import descendants
from turnlog.core.write.rewrite import rewrite
from turnlog.format import jsontext, shapes
from turnlog.format.errors import ConfigError
from turnlog.format.header import Header, inspect_header

logger = logging.getLogger(__name__)

# Gives a session's new project for its present one.
Destination = Callable[[str | None], str | None]

_ROOT_CHANGE = "workspace-root/change"


def project_path(cwd: str | os.PathLike[str]) -> str:
    """The path as a header should hold it: absolute, and with no separator at its end unless it is a root."""
    cwd = os.fspath(cwd) if isinstance(cwd, os.PathLike) else cwd
    if not isinstance(cwd, str) or inspect_header(Header(id="s", created_at=0, cwd=cwd).to_line()).finding:
        raise ConfigError(f"the project {cwd!r} is not an absolute path")
    if cwd.startswith("/"):
        return cwd.rstrip("/") or "/"
    drive, path = ntpath.splitdrive(cwd)
    return drive + (path.rstrip("/\\") or path[:1])


def move_with_subagents(sessions: SessionReader, session_id: str, project: str) -> bool:
    """Move one session's family for a caller that gets no report, so notes are logged. False if none had to move."""
    sessions.entry(session_id)
    family = [session_id, *descendants(sessions.backend, session_id)]
    moved = [each for each, has_moved in move(sessions, family, lambda _: project) if has_moved]
    for each in moved:
        for note in directory_notes(sessions, each, lambda _: project):
            logger.warning("session %r: %s", each, note)
    return bool(moved)


def move(
    sessions: SessionReader, family: Sequence[str], destination: Destination, *, dry_run: bool = False
) -> Iterator[tuple[str, bool]]:
    """Move a session and its descendants, given parents first. Yields each id when done, and whether it had to move.

    Nothing is moved if one that has to move is in use or cannot be read. The deepest go first, so an interrupted run
    can be repeated.
    """
    projects: dict[str, str] = {}  # Of those that have to move.
    unfinished = set()
    for member in family:
        if not dry_run and sessions.finish_interrupted_change(member):
            unfinished.add(member)
        entry = sessions.entry(member)
        if entry.unfinished:
            unfinished.add(member)
        cwd = entry.inspection.require().cwd
        if (project := destination(cwd)) is not None and project != cwd:
            projects[member] = project
    top = next(iter(projects), None)
    # The top stays locked throughout. Locking them all at once would take an open file for each.
    with nullcontext() if dry_run or top is None else sessions.backend.claim(top) as top_claim:
        for member in projects if dry_run or len(projects) > 1 else ():
            if top_claim and member != top:
                sessions.backend.claim(member).release()
            sessions.check(member)
        for member in reversed(family):
            if top_claim and member in projects:
                with nullcontext(top_claim) if member == top else sessions.backend.claim(member) as claim:
                    rewrite(sessions, claim, member, projects[member])
            yield member, member in projects or member in unfinished


def directory_notes(sessions: SessionReader, session_id: str, destination: Destination) -> tuple[str, ...]:
    """A note if the log itself has changed the session's directory. No move alters that event."""
    directory = None
    with sessions.backend.read(session_id) as reader:
        for block in WholeRows(reader):
            for line in block.split(b"\n") if _ROOT_CHANGE.encode() in block else ():
                if _ROOT_CHANGE.encode() in line and (row := jsontext.loads(line))["type"] == _ROOT_CHANGE:
                    directory = shapes.member(row["data"], "cwd")
    if directory in (None, destination(reader.header.cwd)):
        return ()
    return (f"it changed its directory to {directory!r}, and the harness goes on working there while that exists",)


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
