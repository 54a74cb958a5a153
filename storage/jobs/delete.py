"""The two jobs that destroy: deleting sessions, and freeing their backups."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from msgspec.structs import replace

from turnlog.backends import Entry
from turnlog.backends.records import UNOPENED
from turnlog.core.age import latest_in_any_log
from turnlog.core.attachments import Cleanup
from turnlog.core.fingerprints import Fingerprint
from turnlog.core.history import freeing
from turnlog.core.history.backups import Backups
from turnlog.core.homes import is_set_aside
from turnlog.core.read import SessionReader
from turnlog.core.write import delete as deleting
from turnlog.filter import Filter
from turnlog.format.errors import ConfigError, SessionNotFoundError, TurnlogError, WriteConflictError
from turnlog.jobs.homes import reach_homes
from turnlog.jobs.runner import Job, as_ids, require_condition, require_writable
from turnlog.report import Deletion, Outcome, Progress, Report
from turnlog.store import Store


def delete(
    store: Store,
    ids: Iterable[str] | None,
    *,
    where: Filter | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Destroy the sessions with their backups, subagents and unshared attachments, but not their forks.

    Statuses: `deleted`, and the failure `incomplete` for one that is deleted but whose attachments had to be kept.
    With `older_than`, a session goes only if no log of its family, backups included, has a younger event.
    It also reaches what a connected home on this machine has set aside or cached.
    """
    if ids is None and where is None:
        raise ConfigError("name the sessions to delete, or give a filter")
    require_condition(ids, where)
    require_writable(store)
    ids = None if ids is None else as_ids(ids)
    job = Job(store, ids, where, progress, with_subagents=False)
    for outcome in () if dry_run else job.report():
        if outcome.id not in job.entries:
            # A deletion that was killed may have left files of an id that is no longer listed. A claim removes them.
            with suppress(TurnlogError):
                job.sessions.backend.claim(outcome.id).release()
    ages = _FamilyAges(job)
    job.ids = job.relations.with_descendants(filter(ages.is_old_enough, job.ids))
    cleanup = Cleanup(job.sessions.backend)
    if not dry_run and not is_set_aside(store.settings):
        cleanup.include_abandoned(job.entries if job.has_listed_all else None)
    doomed = set(job.ids)
    for family in job.relations.families(job.ids):
        job.record_family(family, _delete_family(job, ages, family, doomed, cleanup, dry_run))
    report = _after_cleanup(store, job.report(), cleanup)

    def repeat(copy: Store, ids: list[str], where: Filter | None) -> Report:
        return delete(copy, ids, where=where, dry_run=dry_run)

    done = [outcome.id for outcome in report if isinstance(outcome, Deletion)]
    return reach_homes(store, report, repeat, ids=ids, where=where, done=done, dry_run=dry_run)


def _after_cleanup(store: Store, report: Report, cleanup: Cleanup) -> Report:
    """Delete the attachments that the job has left unused. If they must stay, their sessions' outcomes say so."""
    try:
        obstacle = cleanup.finish()
    except TurnlogError as error:
        obstacle = error.reason
    store._cache.images.clear()
    return Report(
        replace(outcome, status="incomplete", reason=f"{outcome.status}, but the attachments are kept: {obstacle}")
        if obstacle and outcome.id in cleanup.sessions
        else outcome
        for outcome in report
    )


class _FamilyAges:
    """Judges the age of whole families, each once, and notices if one has been used since."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._backend = job.sessions.backend
        self._limit = job.selection.query.latest if job.selection else None
        self._latest: dict[str, int | str] = {}  # By session: its family's latest time, or the id that hides that.

    def is_old_enough(self, session_id: str) -> bool:
        if self._limit is None:
            return True
        if session_id not in self._latest:
            family = self._job.relations.family(session_id)
            self._latest.update(dict.fromkeys(family, self._judge(family, self._limit)))
        latest = self._latest[session_id]
        if isinstance(latest, str):
            reason = f"its age is not known, since a log of {latest!r} cannot be read. Name it to delete it anyway"
            self._job.record(Outcome(session_id, "failed", reason))
            return False
        return latest <= self._limit

    def confirm(self, top: str, session_id: str) -> None:
        """Raise if a session that the filter chose is not as it was listed. For `top`, look at its whole family."""
        if self._job.selection is None:
            return
        looks_at_family = session_id == top and self._limit is not None
        for member in self._job.relations.family(top) if looks_at_family else [session_id]:
            try:
                now = self._backend.stat(member)
            except SessionNotFoundError:
                continue
            if _logs_of(now) != _logs_of(self._job.entries[member]):
                raise WriteConflictError(f"{member!r} has changed since the filter chose it", hint="Try again")

    def _judge(self, family: list[str], limit: int) -> int | str:
        times, unknown = [], None
        for member in family:
            try:
                time = latest_in_any_log(self._backend, self._job.entries[member])
            except SessionNotFoundError:
                continue
            except TurnlogError:
                time = None
            if time is None:
                unknown = member
            elif time > limit:
                return time
            else:
                times.append(time)
        return unknown or max(times, default=limit)


def _logs_of(entry: Entry) -> object:
    return entry.live.revision, [log.revision for log in entry.backups], entry.labels


def _deletion(job: Job, session_id: str, doomed: Collection[str]) -> Deletion:
    entry = job.entries[session_id]
    forks = tuple(fork for fork in job.relations.forks(session_id) if fork not in doomed)
    return Deletion(
        session_id,
        "deleted",
        notes=tuple(f"the fork {fork!r} keeps its copy of the events that it inherited" for fork in forks),
        size=sum(log.size for log in (entry.live, *entry.backups)),
        backups=tuple(log.name for log in entry.backups),
        forks=forks,
    )


def _delete_family(
    job: Job, ages: _FamilyAges, family: Sequence[str], doomed: Collection[str], cleanup: Cleanup, dry_run: bool
) -> Iterator[Deletion]:
    top, *descendants = family
    gone = deleting.delete(job.sessions.backend, top, descendants, cleanup, partial(ages.confirm, top))
    for session_id, note in [(each, None) for each in family] if dry_run else gone:
        outcome = _deletion(job, session_id, doomed)
        yield replace(outcome, notes=(*outcome.notes, note)) if note else outcome


def free_backups(
    store: Store,
    ids: Iterable[str] | None = None,
    *,
    names: Iterable[str] = (),
    where: Filter | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Destroy the backups of the sessions that verify. Statuses: `freed`, `unchanged`.

    A backup with events that the live log lacks is kept. To destroy one, give its name in `names`; then only the named
    ones go. It also reaches what a connected home on this machine has set aside.
    """
    named, ids = frozenset([names] if isinstance(names, str) else names), None if ids is None else as_ids(ids)
    if named and ids is None:
        raise ConfigError("a backup's name needs the id of its session")
    require_condition(ids, where)
    require_writable(store)
    job = Job(store, ids, where, progress, with_subagents=False)
    cleanup = Cleanup(job.sessions.backend)
    # The same backup has another name in each store.
    doomed = {content for each in job.ids if named for name, content in _contents(store, each) if name in named}
    report = job.run(partial(_free, names=named, cleanup=cleanup, dry_run=dry_run), None)
    report = _after_cleanup(store, report, cleanup)

    def repeat(copy: Store, ids: list[str], where: Filter | None) -> Report:
        if not named:
            return free_backups(copy, ids, where=where, dry_run=dry_run)
        alike = {each: [name for name, content in _contents(copy, each) if content in doomed] for each in ids}
        reports = (free_backups(copy, [each], names=alike[each], dry_run=dry_run) for each in ids if alike[each])
        return Report(chain.from_iterable(reports))

    done = [outcome.id for outcome in report if isinstance(outcome, Deletion) and outcome.backups]
    return reach_homes(store, report, repeat, ids=ids, where=where, done=done, dry_run=dry_run)


def _contents(store: Store, session_id: str) -> list[tuple[str, Fingerprint]]:
    """The name and fingerprint of each backup that can be read."""
    with suppress(TurnlogError):
        records = Backups(store._sessions, store._backend.stat(session_id)).records
        return [(log.name, record.fingerprint) for log, record in records.items()]
    return []


def _free(
    sessions: SessionReader,
    session_id: str,
    *,
    names: Collection[str],
    cleanup: Cleanup,
    dry_run: bool,
) -> Outcome:
    entry = sessions.backend.stat(session_id)
    if not entry.backups and not names:
        # Only a session that cannot be seen into may have backups all the same.
        if entry.live.revision == UNOPENED:
            return Outcome(session_id, "failed", entry.inspection.reason)
        return Deletion(session_id, "unchanged")
    result = freeing.free_backups(sessions, session_id, names, cleanup, dry_run=dry_run)
    return Deletion(
        session_id,
        "freed" if result.freed else "unchanged",
        notes=tuple(f"{why}, so it is kept unless you name it" for why in result.kept),
        size=sum(log.size for log in result.freed),
        backups=tuple(log.name for log in result.freed),
    )
