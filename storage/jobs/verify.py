"""Reading every session through, and saying what stands between it and the harness."""

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from turnlog.backends import Entry
from turnlog.core.attachments import find_fault, references_of, summarize
from turnlog.core.history.backups import Backups
from turnlog.core.read import ChildIds, SessionReader
from turnlog.core.repair.survey import Survey
from turnlog.core.staging import fork_point
from turnlog.filter import Filter
from turnlog.format.current import KNOWN_TYPES
from turnlog.format.errors import REFUSALS
from turnlog.format.restore import Restoration
from turnlog.jobs.runner import Job, retry_if_replaced
from turnlog.report import Outcome, Progress, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Verdict(Outcome, frozen=True):
    repairable: bool = False  # Whether `repair` would bring a refused session back, or settle the notes of another.


def verify(
    store: Store,
    ids: Iterable[str] | None = None,
    *,
    exclude: Iterable[str] = (),
    where: Filter | None = None,
    executor: "Executor | None" = None,
    progress: Progress | None = None,
) -> Report:
    """Read each session and its attachments with every check on, changing nothing.

    Statuses: `ok`, `excluded`, and the failures `refused` and `incomplete` (an attachment is missing or damaged).
    """
    return Job(store, ids, where, progress, with_subagents=False, exclude=exclude).run(_verify, executor)


def _verify(sessions: SessionReader, session_id: str, child_ids: ChildIds) -> Verdict:
    return retry_if_replaced(sessions, session_id, lambda entry: _verdict(sessions, entry, child_ids))


def _verdict(sessions: SessionReader, entry: Entry, child_ids: ChildIds) -> Verdict:
    session_id = entry.id
    try:
        with sessions.open_log(sessions.require_readable(entry), None, child_ids) as log:
            survey = Survey(log)
    except REFUSALS as error:
        from turnlog.core.repair.advice import advice

        is_repairable, note = advice(sessions, session_id, child_ids)
        return Verdict(session_id, "refused", error.reason, (note,), is_repairable)

    if entry.unfinished and not sessions.backend.is_claimed(session_id):
        return Verdict(session_id, "refused", entry.unfinished, ("`turnlog repair` finishes it",), True)
    notes = []
    if torn_tail := sessions.torn_tail(session_id, log):
        notes.append(f"it has a torn tail of {torn_tail.size} bytes, which resuming saves and cuts off")
    if log.departures:
        notes.append(
            f"the harness would refuse it, or stop short, for {', '.join(log.departures)}; `turnlog repair` rewrites it"
        )
    notes += _beyond_the_harness(survey, survey.required_types - KNOWN_TYPES)
    notes += _metadata_mismatch(entry, log.restoration)
    backups = Backups(sessions, entry).described()
    for backup in backups:
        if backup.concern:
            notes.append(
                backup.concern + ("; `turnlog repair` makes it a session of its own" if backup.changed else "")
            )
    is_repairable = not survey.is_sound or any(each.changed for each in backups)
    readable = {backup.name for backup in backups if not backup.reason}
    in_backups = references_of(sessions.backend, entry, [log for log in entry.backups if log.name in readable])
    refs = survey.references | dict.fromkeys(in_backups)
    if faults := summarize([fault for ref in refs if (fault := find_fault(sessions.backend, ref))]):
        reason = f"{faults}. Bring it back with `turnlog copy --recheck` from a store that has it"
        return Verdict(session_id, "incomplete", reason, tuple(notes), is_repairable)
    return Verdict(session_id, "ok", None, tuple(notes), is_repairable)


def _beyond_the_harness(survey: Survey, own_types: set[str]) -> Iterator[str]:
    cwd = survey.log.restoration.header.cwd
    if own_types:
        yield f"the harness would refuse it for event types that it does not know: {', '.join(sorted(own_types))}"
    if cwd is not None and os.name != "nt" and not cwd.startswith("/"):
        yield "the harness on this system would refuse it for its Windows cwd; `turnlog mv --cwd` gives it another"
    if survey.lacks_system_head:
        yield "its first message is no system message, so the harness would make it unreadable by continuing it"
    if survey.inbox.fault:
        yield f"the harness would not resume it: {survey.inbox.fault}; `turnlog repair` mends that"
    if survey.ends_in_debris:
        yield "its last lines are no rows, which the harness refuses in a zstd folder; `turnlog repair` rewrites it"


def _metadata_mismatch(entry: Entry, restoration: Restoration) -> Iterator[str]:
    if entry.fork is not None and entry.fork != fork_point(restoration):
        yield (
            f"its fork metadata (parent {entry.fork.parent_session!r}, seed length {entry.fork.seed_length}) does not "
            f"match the log (parent {restoration.header.parent_session!r}, seed length {restoration.seed_length})"
        )
