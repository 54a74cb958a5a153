"""The jobs that change sessions where they are: upgrade, move, delete, and freeing backups."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from turnlog.core import delete as deleting
from turnlog.core import move as moving
from turnlog.core import rewrite
from turnlog.core.history import backups
from turnlog.core.read import ChildIds, SessionReader
from turnlog.format.errors import ConfigError, TurnlogError
from turnlog.jobs.runner import Filter, Job, Progress
from turnlog.report import Outcome, Report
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
    return job.run(partial(_upgrade, dry_run=dry_run), executor, job.family.children_first(job.ids))


def _upgrade(logs: SessionReader, session_id: str, child_ids: ChildIds, *, dry_run: bool) -> Outcome:
    was_needed = rewrite.upgrade(logs, session_id, child_ids, dry_run=dry_run)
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
    moving.require_cwd(cwd)
    job = Job(store, ids, where, progress, with_subagents=True)
    return job.run(partial(_move, cwd=cwd, dry_run=dry_run), None, job.family.children_first(job.ids))


def _move(logs: SessionReader, session_id: str, child_ids: ChildIds, *, cwd: str, dry_run: bool) -> Outcome:
    was_elsewhere = moving.move(logs, session_id, child_ids, cwd, dry_run=dry_run)
    return Outcome(session_id, "moved" if was_elsewhere else "unchanged")


def delete(
    store: Store,
    ids: Iterable[str] | None,
    *,
    where: Filter | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Destroy the sessions with their backups and subagents, but not their forks. Status: `deleted`."""
    if ids is None and where is None:
        raise ConfigError("name the sessions to delete, or give a filter. An empty Filter() takes them all")
    job = Job(store, ids, where, progress, with_subagents=True)
    done: set[str] = set()
    # Parents go first, so that a subagent is spared if its parent is in use.
    for session_id in (each for wave in reversed(job.family.children_first(job.ids)) for each in wave):
        if session_id in done:
            continue
        doomed = dict.fromkeys(each for each in job.family.with_descendants([session_id]) if each not in done)
        done.update(doomed)
        gone = deleting.delete(job.logs[0].backend, session_id, [*doomed][1:], where.admits if where else None)
        reason = None
        try:
            for each in [*doomed] if dry_run else gone:
                job.record(Outcome(each, "deleted"))
                del doomed[each]
        except ConfigError:
            raise
        except TurnlogError as error:
            reason = str(error)
        for each in doomed:
            job.record(Outcome(each, "failed", reason))
    return job.report()


def free_backups(
    store: Store,
    ids: Iterable[str] | None = None,
    *,
    where: Filter | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Destroy the backups of the sessions that verify, but none that was written to. Statuses: `freed`, `unchanged`."""
    return Job(store, ids, where, progress, with_subagents=False).run(partial(_free, dry_run=dry_run), None)


def _free(logs: SessionReader, session_id: str, child_ids: ChildIds, *, dry_run: bool) -> Outcome:
    if not (count := len(logs.backend.stat(session_id).backups)):
        return Outcome(session_id, "unchanged")
    kept = backups.free_backups(logs, session_id, child_ids, dry_run=dry_run)
    notes = tuple(f"{backup.concern}, so it is kept" for backup in kept)
    return Outcome(session_id, "freed" if len(kept) < count else "unchanged", None, notes)
