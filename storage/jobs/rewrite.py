"""The jobs that rewrite sessions where they are: upgrade and move."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from turnlog.backends import Entry
from turnlog.core.read import ChildIds, SessionReader
from turnlog.core.write import move as moving
from turnlog.core.write import rewrite
from turnlog.filter import Filter
from turnlog.format.errors import ConfigError
from turnlog.jobs.runner import Job, Task, require_writable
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


def _upgrade(sessions: SessionReader, session_id: str, child_ids: ChildIds, *, dry_run: bool) -> Outcome:
    was_needed = rewrite.upgrade(sessions, session_id, child_ids, dry_run=dry_run)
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
    to the same place below the second. Either may be a POSIX or a Windows path.
    """
    require_writable(store)
    task: Task
    if cwd is not None and from_path is None and to_path is None:
        task = partial(_move, cwd=moving.project_path(cwd), dry_run=dry_run)
    elif cwd is None and from_path is not None and to_path is not None:
        old, new = moving.project_path(from_path), moving.project_path(to_path)
        task = partial(_move_below, old=old, new=new, dry_run=dry_run)
        if ids is None:
            ids = [entry.id for entry in store._backend.list() if _may_need_moving(entry, old)]
    else:
        raise ConfigError("give either cwd, or both from_path and to_path")
    job = Job(store, ids, where, progress, with_subagents=True)
    return job.run(task, None, job.relations.children_first(job.ids))


def _move(sessions: SessionReader, session_id: str, child_ids: ChildIds, *, cwd: str, dry_run: bool) -> Outcome:
    was_elsewhere = moving.move(sessions, session_id, child_ids, cwd, dry_run=dry_run)
    return Outcome(session_id, "moved" if was_elsewhere else "unchanged")


def _may_need_moving(entry: Entry, old: str) -> bool:
    """A session whose header cannot be read may be within `old` too, and a killed move has yet to be finished."""
    header = entry.inspection.header
    return header is None or entry.unfinished is not None or moving.is_within(header.cwd, old)


def _move_below(
    sessions: SessionReader, session_id: str, child_ids: ChildIds, *, old: str, new: str, dry_run: bool
) -> Outcome:
    cwd = sessions.entry(session_id).inspection.require().cwd
    if cwd is None:
        return Outcome(session_id, "unchanged")
    # If the new folder is inside the old one, a second run must not move the same sessions further down.
    has_arrived = moving.is_within(cwd, new) and not moving.is_within(old, new)
    destination = moving.rebased(cwd, old, new) if moving.is_within(cwd, old) and not has_arrived else cwd
    return _move(sessions, session_id, child_ids, cwd=destination, dry_run=dry_run)
