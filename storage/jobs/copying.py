"""The copy job: which sessions need looking at, once or again and again."""

import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from turnlog.format.errors import ConfigError
from turnlog.jobs.mirroring import mirror
from turnlog.jobs.report import Outcome, Report
from turnlog.jobs.runner import Filter, Job, Progress
from turnlog.jobs.transfer import Options, source_state
from turnlog.notes import Notes
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor


def copy(
    source: Store,
    target: Store,
    ids: Iterable[str] | None = None,
    *,
    upgrade: bool = False,
    backups: bool = True,
    where: Filter | None = None,
    dry_run: bool = False,
    executor: "Executor | None" = None,
    progress: Progress | None = None,
) -> Report:
    """Bring the target up to date with the source's sessions and their subagents. Safe to run again at any time.

    Statuses: `copied`, `updated`, `unchanged`, `ahead` (the target has all of it, and more), and the failures
    `diverged`, `not-upgraded` (carried as it is), `refused` and `failed`.
    """
    return _Copier(source, target, Options(upgrade, backups, dry_run)).run(ids, where, executor, progress)


def follow(
    source: Store,
    target: Store,
    ids: Iterable[str] | None = None,
    *,
    upgrade: bool = False,
    backups: bool = True,
    where: Filter | None = None,
    executor: "Executor | None" = None,
    interval: float = 2.0,
    stop: threading.Event | None = None,
) -> Iterator[Report]:
    """Copy again every `interval` seconds, giving each round's report. Once `stop` is set, one last round is made."""
    copier, stop = _Copier(source, target, Options(upgrade, backups)), stop or threading.Event()
    named = ids if ids is None or isinstance(ids, str) else list(ids)
    while True:
        is_last = stop.is_set()
        yield copier.run(named, where, executor, None)
        if is_last:
            return
        stop.wait(interval)


class _Copier:
    def __init__(self, source: Store, target: Store, options: Options) -> None:
        if source.location == target.location:
            raise ConfigError("the source and the target are the same store", location=source.location)
        self._source, self._target, self._options = source, target, options
        # A session that diverged or was refused leaves no record in the target, yet needs no second look either.
        self._hopeless: dict[tuple[str, str, str | None], Outcome] = {}

    def run(
        self, ids: Iterable[str] | None, where: Filter | None, executor: "Executor | None", progress: Progress | None
    ) -> Report:
        job = Job([self._source, self._target], ids, where, progress, with_subagents=True)
        if not self._options.dry_run:
            self._target.backend.create()
        present = {entry.id: entry for entry in self._target.backend.list()} if self._target.exists() else {}
        pending: dict[str, tuple[str, str, str | None]] = {}
        for session_id in job.ids:
            children = [job.entries[child] for child in job.family.children(session_id)]
            ours = source_state(job.entries[session_id], children, self._options)
            there = present.get(session_id)
            theirs, last = (there.live.revision, Notes.of(there).copy) if there else (None, None)
            if last and (last.source_state, last.target_revision) == (ours, theirs):
                job.record(Outcome(session_id, last.status, last.reason))
            elif (session_id, ours, theirs) in self._hopeless:
                job.record(self._hopeless[session_id, ours, theirs])
            else:
                pending[session_id] = session_id, ours, theirs
        report = job.run(partial(mirror, options=self._options), executor, [list(pending)])
        for session_id, states in pending.items():
            if report[session_id].status in ("diverged", "refused"):
                self._hopeless[states] = report[session_id]
        return report
