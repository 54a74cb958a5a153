"""The copy job: which sessions need looking at, once or again and again."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from turnlog.backends import Entry
from turnlog.backends.contract import create_store
from turnlog.core.manifest import LastCopy, Manifest, label_hash
from turnlog.filter import Filter
from turnlog.format.errors import BackendError, ConfigError
from turnlog.jobs import lookup
from turnlog.jobs.copy.attachments import are_as_recorded
from turnlog.jobs.copy.decide import Options
from turnlog.jobs.copy.erasures import Listed, StaleForks, not_copied
from turnlog.jobs.copy.session import copy_session, source_state
from turnlog.jobs.runner import Job, as_ids, require_stores, require_writable
from turnlog.report import Outcome, Progress, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor

logger = logging.getLogger(__name__)

_DOCUMENTS = (".md", ".markdown", ".html", ".htm", ".txt", ".pdf", ".docx")

_States = tuple[str, Entry | None]  # Of a session in the source and in the target.


def copy(
    source: Store,
    target: Store,
    ids: Iterable[str] | None = None,
    *,
    upgrade: bool = False,
    backups: bool = True,
    keep_both: bool = False,
    recheck: bool = False,
    exclude: Iterable[str] = (),
    where: Filter | None = None,
    dry_run: bool = False,
    executor: "Executor | None" = None,
    progress: Progress | None = None,
) -> Report:
    """Bring the target up to date with the source's sessions, subagents and attachments. It is safe to run again.

    `keep_both` stores the source's side of a diverged session as a fork. `recheck` reads everything in the target
    again, and replaces damaged attachments. The sessions in `exclude` are passed over.
    A target that ends in `.zip` takes one session and its subagents, in the harness's export layout.

    Statuses: `copied`, `updated`, `unchanged`, `ahead` (the target has all of it, and more), `forked`, `excluded`, and
    the failures `diverged`, `incomplete` (an attachment is missing), `not-upgraded`, `refused` and `failed`.
    """
    options = Options(upgrade, backups, keep_both, recheck, dry_run)
    return _Copier(source, target, options, exclude).run(ids, where, executor, progress)


def follow(
    source: Store,
    target: Store,
    ids: Iterable[str] | None = None,
    *,
    upgrade: bool = False,
    backups: bool = True,
    keep_both: bool = False,
    exclude: Iterable[str] = (),
    where: Filter | None = None,
    executor: "Executor | None" = None,
    interval: float = 2.0,
    stop: threading.Event | None = None,
) -> Iterator[Report]:
    """Copy again every `interval` seconds, giving each round's report. Once `stop` is set, one last round is made."""
    copier, stop = _Copier(source, target, Options(upgrade, backups, keep_both), exclude), stop or threading.Event()
    named = ids if ids is None or isinstance(ids, str) else list(ids)
    while True:
        is_last = stop.is_set()
        yield copier.run(named, where, executor, None)
        if is_last:
            return
        stop.wait(interval)


class _Copier:
    """Runs a copy once or many times, and passes over the sessions in which nothing has changed."""

    def __init__(self, source: Store, target: Store, options: Options, exclude: Iterable[str]) -> None:
        require_stores(source, target)
        if _identity(source) == _identity(target):
            raise ConfigError("the source and the target are the same store", location=source.location)
        if target.location.lower().endswith(_DOCUMENTS) and _is_new_folder_or_a_file(target):
            raise ConfigError(
                "copy writes stores, and this is the name of a document",
                hint="For a transcript to share, run `turnlog show ID --format md > chat.md`",
                location=target.location,
            )
        self._source, self._target, self._options = source, target, options
        self._exclude = as_ids(exclude)
        # Outcomes of earlier rounds that hold while neither side changes, though the target's record does not say so.
        self._settled: dict[str, tuple[_States, Outcome]] = {}
        self._stale_forks = StaleForks()

    def run(
        self, ids: Iterable[str] | None, where: Filter | None, executor: "Executor | None", progress: Progress | None
    ) -> Report:
        job = Job(self._source, ids, where, progress, with_subagents=True, only_reads=True, exclude=self._exclude)
        self._target.require_open()
        if self._target.is_read_only:
            from turnlog.jobs.copy import export  # Importing zipfile takes a while.

            if target_zip := export.zip_of(self._target):
                return export.export(job, target_zip, dry_run=self._options.dry_run)
        require_writable(self._target)
        if not self._options.dry_run and (job.ids or ids is None):
            create_store(self._target._backend)
        entries, present = self._entries(job, is_whole=ids is None and where is None)
        source, target = Listed(job.sessions, entries), Listed(job.add_target(self._target, present), present)
        stale_forks = self._stale_forks.find(source, target)
        pending: dict[str, _States] = {}
        for session_id in job.ids:
            children = [job.entries[child] for child in job.relations.children(session_id)]
            state = source_state(job.entries[session_id], children, self._options, self._source._sessions.event_types)
            there = present.get(session_id)
            if session_id in stale_forks:
                job.record(not_copied(session_id, stale_forks[session_id]))
            elif outcome := self._known_outcome(session_id, (state, there)):
                job.record(outcome)
            else:
                pending[session_id] = state, there
        report = job.run(partial(copy_session, options=self._options), executor, job.relations.children_first(pending))
        for session_id, states in pending.items():
            status, there = report[session_id].status, states[1]
            # A session that is kept as a fork leaves no record in the target either.
            is_forked = status == "unchanged" and self._options.keep_both and there and not _last_copy(there)
            if is_forked or status in ("diverged", "refused") or (status == "ahead" and report[session_id].notes):
                self._settled[session_id] = states, report[session_id]
        for fork_id, session_id in self._stale_forks.find(target, source).items():
            if session_id in job.ids and report[session_id].ok:
                reason = f"the target's session {fork_id!r} came from it, and still has what was redacted"
                job.record(Outcome(session_id, "incomplete", f"{reason}. Run `turnlog redact` on the target too"))
        return job.report()

    def _entries(self, job: Job, is_whole: bool) -> tuple[dict[str, Entry], dict[str, Entry]]:
        """What the copy needs to know of both stores. After a redaction, any session of either may have the text."""
        source, target = self._source._backend, self._target._backend
        if not self._target.exists():
            return job.entries, {}
        lineage = None if is_whole else lookup.lineage(source, job.entries, job.ids)
        found = None if lineage is None else lookup.named_entries(target, lineage)
        present = _by_id(target.list() if found is None else found)
        kin = (side[each] for side in (job.entries, present) for each in lineage or () if each in side)
        if lineage is not None and not any(Manifest.of(entry).erased.redactions for entry in kin):
            return job.entries, present
        entries = job.entries if job.has_listed_all else _by_id(source.list())
        return entries, present if found is None else _by_id(target.list())

    def _known_outcome(self, session_id: str, states: _States) -> Outcome | None:
        """What copying the session would come to, if that can be told without reading it."""
        if (earlier := self._settled.get(session_id)) and earlier[0] == states:
            return earlier[1]
        state, there = states
        last = _last_copy(there) if there and not self._options.recheck else None
        if there is None or last is None or last.source_state != state:
            return None
        if not last.copied_labels.keys() <= set(map(label_hash, there.labels)):
            return None
        try:
            if not are_as_recorded(self._source._backend, self._target._backend, session_id, last):
                return None
        except BackendError as error:  # Copying it meets the same error, and reports it for this session alone.
            logger.debug("cannot look for the attachments of %r: %s", session_id, error)
            return None
        outcome = Outcome(session_id, last.status, last.reason, last.notes)
        if last.attachments and not last.missing_attachments:
            self._settled[session_id] = states, outcome
        return outcome


def _by_id(entries: Iterable[Entry]) -> dict[str, Entry]:
    return {entry.id: entry for entry in entries}


def _identity(store: Store) -> str:
    """The same for every path that leads to a local store."""
    path = store.location.removeprefix("sqlite:///")
    return os.path.realpath(path) if os.path.isabs(path) else path


def _is_new_folder_or_a_file(store: Store) -> bool:
    return store.settings.url.startswith("file://") and not os.path.isdir(store.location)


def _last_copy(there: Entry) -> LastCopy | None:
    """The target's record of it, unless the target has been written to or has lost a backup since."""
    manifest = Manifest.of(there)
    is_whole = len(there.backups) == len(manifest.backups) and not there.obstacle and not there.unfinished
    last = manifest.copy
    return last if last and is_whole and last.target_revision == there.live.revision else None
