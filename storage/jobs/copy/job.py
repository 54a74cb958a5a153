"""The copy job: which sessions need looking at, once or again and again."""

import os
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from turnlog.backends import Entry
from turnlog.core.history.manifest import LastCopy, Manifest
from turnlog.filter import Filter
from turnlog.format.errors import ConfigError
from turnlog.jobs.copy.decide import Options
from turnlog.jobs.copy.session import copy_session, source_state
from turnlog.jobs.runner import Job, require_stores
from turnlog.report import Outcome, Progress, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor

_States = tuple[str, Entry | None]  # Of a session in the source and in the target.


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
    """Runs a copy once or many times, and passes over the sessions in which nothing has changed."""

    def __init__(self, source: Store, target: Store, options: Options) -> None:
        require_stores(source, target)
        if _identity(source) == _identity(target):
            raise ConfigError("the source and the target are the same store", location=source.location)
        self._source, self._target, self._options = source, target, options
        # A session that diverged or was refused leaves no record in the target, yet needs no second look either.
        self._hopeless: dict[str, tuple[_States, Outcome]] = {}

    def run(
        self, ids: Iterable[str] | None, where: Filter | None, executor: "Executor | None", progress: Progress | None
    ) -> Report:
        job = Job(self._source, ids, where, progress, with_subagents=True)
        self._target.require_open()
        if not self._options.dry_run and (job.ids or ids is None):
            self._target.backend.create()
        present = {entry.id: entry for entry in self._target.backend.list()} if self._target.exists() else {}
        job.add_store(self._target, present.values())
        pending: dict[str, _States] = {}
        for session_id in job.ids:
            children = [job.entries[child] for child in job.relations.children(session_id)]
            ours = source_state(job.entries[session_id], children, self._options, self._source.sessions.event_types)
            there = present.get(session_id)
            last = there and _last_copy(there)
            if there and last and last.source_state == ours and there.labels.keys() >= last.labels.keys():
                job.record(Outcome(session_id, last.status, last.reason))
            elif (earlier := self._hopeless.get(session_id)) and earlier[0] == (ours, there):
                job.record(earlier[1])
            else:
                pending[session_id] = ours, there
        report = job.run(partial(copy_session, options=self._options), executor, job.relations.children_first(pending))
        for session_id, states in pending.items():
            if report[session_id].status in ("diverged", "refused"):
                self._hopeless[session_id] = states, report[session_id]
        return report


def _identity(store: Store) -> str:
    """The same for every path that leads to a local store."""
    path = store.location.removeprefix("sqlite:///")
    return os.path.realpath(path) if os.path.isabs(path) else path


def _last_copy(there: Entry) -> LastCopy | None:
    """The target's record of it, unless the target has been written to or has lost a backup since."""
    manifest = Manifest.of(there)
    is_whole = len(there.backups) == len(manifest.backups) and not there.misplaced
    last = manifest.copy
    return last if last and is_whole and last.target_revision == there.live.revision else None
