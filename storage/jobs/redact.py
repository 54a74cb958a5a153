"""Taking texts out of sessions for good, and changing the events of one session for good."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from turnlog.backends import Hold
from turnlog.core.attachments.carry import is_stored
from turnlog.core.erase.files import OldFiles
from turnlog.core.erase.redact import redact_session
from turnlog.core.erase.rewrite import NewData, rewrite_session
from turnlog.core.erase.texts import Texts
from turnlog.core.homes import Homes
from turnlog.core.read import SessionReader
from turnlog.core.view import unscoped
from turnlog.filter import Filter
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import REFUSALS, ConfigError, SessionNotFoundError, TurnlogError
from turnlog.jobs.copy.job import copy
from turnlog.jobs.homes import reach_homes
from turnlog.jobs.runner import Job, as_ids, failure, require_writable
from turnlog.report import Outcome, Progress, Redaction, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor

logger = logging.getLogger(__name__)


class _Cleaned(Redaction, frozen=True):
    """A session whose logs are clean. Sessions share attachments, so the old ones are destroyed after the last."""

    old_files: tuple[AttachmentRef, ...] = ()  # Those with a text in their content.
    has_renamed_files: bool = False
    holds: tuple[Hold, ...] = ()


def redact(
    store: Store,
    texts: Iterable[str],
    ids: Iterable[str] | None = None,
    *,
    where: Filter | None = None,
    dry_run: bool = False,
    executor: "Executor | None" = None,
    progress: Progress | None = None,
) -> Report:
    """Replace the texts by `[redacted]` in logs, backups, saved tails, labels and attached files, keeping no original.

    Named sessions bring their subagents and forks. Statuses: `redacted`, `unchanged`, and the failures `refused` and
    `failed`, and `incomplete` for one that is clean but for an attached file which could not be destroyed.
    It also reaches what a connected home on this machine has set aside or cached.
    """
    wanted, ids = Texts(texts), None if ids is None else as_ids(ids)
    require_writable(store)
    public_progress = progress and (lambda each, total: progress(_public(each), total))
    job = Job(store, ids, where, public_progress, with_subagents=False, with_derived=True)
    task = partial(_redact, texts=wanted, dry_run=dry_run)
    report = job.run(task, executor)
    if not dry_run:
        while late := _late_forks(store, report):
            job.ids += late
            report = job.run(task, None, [late])
        cleaned = [outcome for outcome in report if isinstance(outcome, _Cleaned)]
        old_files = OldFiles(job.sessions.backend, [hold for outcome in cleaned for hold in outcome.holds])
        obstacle = old_files.finish()
        store._cache.images.clear()
        for outcome in cleaned:
            keeps_names = outcome.has_renamed_files and obstacle
            if keeps_names or any(is_stored(job.sessions.backend, ref) for ref in outcome.old_files):
                why = wanted.cleaned(obstacle or "another session has it too. Redact that one as well")
                reason = f"it is redacted, but an attached file with the text is kept: {why}"
                job.record(replace(outcome, status="incomplete", reason=reason))
        unscoped(store._backend).purge(job.ids, wanted.texts)  # It removes nothing that any owner can read.

    def repeat(backup: Store, ids: list[str], where: Filter | None) -> Report:
        return redact(backup, wanted.texts, ids, where=where, dry_run=dry_run, executor=executor)

    report = Report(map(_public, job.report()))
    return reach_homes(store, report, repeat, ids=ids, where=where, done=job.ids, dry_run=dry_run)


def _late_forks(store: Store, report: Report) -> list[str]:
    """What was made of the redacted sessions while the job ran. A fork that comes later still is refused by `fork`."""
    redacted = [outcome.id for outcome in report if outcome.status == "redacted"]
    derived = Job(store, redacted, None, None, with_subagents=False, with_derived=True).ids if redacted else []
    seen = {outcome.id for outcome in report}
    return [each for each in derived if each not in seen]


def _public(outcome: Outcome) -> Outcome:
    if isinstance(outcome, _Cleaned):
        return Redaction(outcome.id, outcome.status, outcome.reason, places=outcome.places)
    return outcome


def _redact(sessions: SessionReader, session_id: str, *, texts: Texts, dry_run: bool) -> Outcome:
    cleanup = OldFiles(sessions.backend)
    try:
        found = redact_session(sessions, session_id, texts, cleanup, dry_run=dry_run)
    except ConfigError:
        raise
    except REFUSALS as error:
        # A refusal may quote any part of a row, and so a part of a text.
        what = error.reason if error.finding.startswith("its backup") else "it cannot be read. Run `turnlog verify`"
        return Outcome(session_id, "refused", texts.cleaned(what))
    except TurnlogError as error:
        return replace(failure(session_id, error), reason=texts.cleaned(error.reason))
    files = found.files
    return _Cleaned(
        session_id,
        "redacted" if found.places else "unchanged",
        places=found.places,
        old_files=(*(ref for ref in files.replaced if ref.digest in files.clean), *found.unused.with_text),
        has_renamed_files=any(ref.digest not in files.clean for ref in files.replaced),
        holds=cleanup.holds,
    )


def rewrite_events(store: Store, session_id: str, new_data: NewData, *, at: int | None = None) -> int:
    """Change the payloads of a session's events in one commit, keeping no original. Returns how many have changed.

    `new_data` is given each event in order, and returns its new `data`, or None to leave it. Every seq, type and time
    stays. The session's backups, saved tails and the attachments that it no longer refers to are destroyed. With `at`,
    it raises `WriteConflictError` unless the log has exactly that many events.
    """
    require_writable(store)
    changed = rewrite_session(store._sessions, store._id(session_id), new_data, at)
    store._cache.images.clear()
    if changed:
        _rewrite_in_homes(store, session_id)
    return changed


def _rewrite_in_homes(store: Store, session_id: str) -> None:
    """A copy carries the rewrite along, so `new_data` sees each event only once."""
    homes = Homes(store._backend, store.settings)
    obstacles = [homes.clear_caches([session_id])]
    for settings in homes.copies:
        with Store(settings) as backup, suppress(SessionNotFoundError):
            backup.stat(session_id)
            obstacles += (outcome.reason for outcome in copy(store, backup, [session_id]).failures)
    for obstacle in filter(None, obstacles):
        logger.warning("the harness's home keeps old data of %r: %s", session_id, obstacle)
