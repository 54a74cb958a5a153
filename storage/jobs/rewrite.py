"""The jobs that rewrite sessions where they are: upgrade and move."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from turnlog.backends import Entry
from turnlog.core.read import SessionReader
from turnlog.core.write import move as moving
from turnlog.core.write import rewrite
from turnlog.filter import Filter
from turnlog.format.errors import ConfigError
from turnlog.jobs.runner import Job, require_condition, require_writable
from turnlog.report import Outcome, Progress, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor


def upgrade(
    store: Store,
    ids: Iterable[str] | None = None,
    *,
    where: Filter | None = None,
    dry_run: bool = False,
    executor: "Executor | None" = None,
    progress: Progress | None = None,
) -> Report:
    """Store each old session as v4, keeping the original as a backup. Statuses: `upgraded`, `current`."""
    require_writable(store)
    job = Job(store, ids, where, progress, with_subagents=False)
    return job.run(partial(_upgrade, dry_run=dry_run), executor, job.relations.children_first(job.ids))


def _upgrade(sessions: SessionReader, session_id: str, *, dry_run: bool) -> Outcome:
    was_needed = rewrite.upgrade(sessions, session_id, dry_run=dry_run)
    return Outcome(session_id, "upgraded" if was_needed else "current")


def move(
    store: Store,
    ids: Iterable[str] | None = None,
    *,
    cwd: str | None = None,
    from_path: str | None = None,
    to_path: str | None = None,
    where: Filter | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Give the sessions and their subagents another project. Statuses: `moved`, `unchanged`.

    With `cwd`, they all get that project. With `from_path` and `to_path`, each project at or below the first is moved
    to the same place below the second. Either may be a POSIX or a Windows path. If a session or one of its subagents
    is in use or cannot be read, none of them is moved.
    """
    require_writable(store)
    require_condition(ids, where)
    destination: moving.Destination
    if cwd is not None and from_path is None and to_path is None:
        destination = partial(_always, moving.project_path(cwd))
    elif cwd is None and from_path is not None and to_path is not None:
        old, new = moving.project_path(from_path), moving.project_path(to_path)
        destination = partial(_below, old, new)
        if ids is None:
            ids = [entry.id for entry in store._backend.list() if _may_need_moving(entry, old)]
    else:
        raise ConfigError("give either cwd, or both from_path and to_path")
    job = Job(store, ids, where, progress, with_subagents=True)
    for family in job.relations.families(job.ids):
        moves = moving.move(job.sessions, family, destination, dry_run=dry_run)
        job.record_family(family, (_outcome(job.sessions, *each, destination) for each in moves))
    return job.report()


def _outcome(sessions: SessionReader, session_id: str, has_moved: bool, destination: moving.Destination) -> Outcome:
    if not has_moved:
        return Outcome(session_id, "unchanged")
    return Outcome(session_id, "moved", notes=moving.directory_notes(sessions, session_id, destination))


def _may_need_moving(entry: Entry, old: str) -> bool:
    """A session whose header cannot be read may be within `old` too, and a killed move has yet to be finished."""
    header = entry.inspection.header
    return header is None or entry.unfinished is not None or moving.is_within(header.cwd, old)


def _always(project: str, cwd: str | None) -> str:
    return project


def _below(old: str, new: str, cwd: str | None) -> str | None:
    # If the new folder is inside the old one, a second run must not move the same sessions further down.
    has_arrived = moving.is_within(cwd, new) and not moving.is_within(old, new)
    return moving.rebased(cwd, old, new) if cwd and moving.is_within(cwd, old) and not has_arrived else cwd
