"""The jobs that rewrite sessions where they are: upgrade and move."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from turnlog.core import move as moving
from turnlog.core import rewrite
from turnlog.core.read import ChildIds, SessionReader
from turnlog.filter import Filter
from turnlog.jobs.runner import Job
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
    job = Job(store, ids, where, progress, with_subagents=False)
    return job.run(partial(_upgrade, dry_run=dry_run), executor, job.relations.children_first(job.ids))


def _upgrade(sessions: SessionReader, session_id: str, child_ids: ChildIds, *, dry_run: bool) -> Outcome:
    was_needed = rewrite.upgrade(sessions, session_id, child_ids, dry_run=dry_run)
    return Outcome(session_id, "upgraded" if was_needed else "current")


def move(
    store: Store,
    ids: Iterable[str] | None = None,
    *,
    cwd: str,
    where: Filter | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Give the sessions and their subagents another project. Statuses: `moved`, `unchanged`."""
    task = partial(_move, cwd=moving.project_path(cwd), dry_run=dry_run)
    job = Job(store, ids, where, progress, with_subagents=True)
    return job.run(task, None, job.relations.children_first(job.ids))


def _move(sessions: SessionReader, session_id: str, child_ids: ChildIds, *, cwd: str, dry_run: bool) -> Outcome:
    was_elsewhere = moving.move(sessions, session_id, child_ids, cwd, dry_run=dry_run)
    return Outcome(session_id, "moved" if was_elsewhere else "unchanged")
