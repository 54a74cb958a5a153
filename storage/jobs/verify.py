"""The job that reads every session through, and says whether it can be continued."""

import os
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from turnlog.backends import Backend, Entry
from turnlog.core.attachments import find_fault, references_of, summarize
from turnlog.core.history.backups import Backups
from turnlog.core.read import SessionReader
from turnlog.core.repair import Request, private_blocks_note
from turnlog.core.repair.survey import Survey
from turnlog.core.write.staging import fork_point
from turnlog.filter import Filter
from turnlog.format.current import KNOWN_TYPES
from turnlog.format.errors import REFUSALS
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.restore import Restoration
from turnlog.jobs.runner import Job, require_stores, retry_if_replaced
from turnlog.report import Outcome, Progress, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Verdict(Outcome, frozen=True):
    """What `verify` found in one session, and how `repair` could help."""

    repairable: bool = False  # `repair` would mend it, or settle its notes, without any option.
    unknown_types: tuple[str, ...] = ()  # The event and block types that it would help to name in `ignore_types`.
    salvageable: bool = False  # It cannot be mended, but `salvage` would save its beginning.
    blocked_by_folder: bool = False  # Nothing is wrong with it, but something else in its folder stops the harness.


class _FolderFault(NamedTuple):
    """Why the harness would refuse sessions that are sound themselves."""

    reason: str
    repairable: bool
    only_old_logs: bool = False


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

    Statuses: `ok` (it can be continued), `excluded`, and the failures `needs-repair` (it can only be read), `refused`
    and `incomplete` (an attachment is missing or damaged).
    """
    require_stores(store)
    is_folder = store.is_sessions_folder  # Any session in a folder can keep the harness from opening the others.
    job = Job(store, ids, where, progress, with_subagents=False, only_reads=True, must_list=is_folder, exclude=exclude)
    request = Request().with_listing(job.entries.values())
    folder_fault = _folder_fault(store._backend, job.entries.values())
    return job.run(partial(_verify, request=request, folder_fault=folder_fault), executor)


def _folder_fault(backend: Backend, entries: Collection[Entry]) -> _FolderFault | None:
    if backend.folder is None:
        return None
    if strays := backend.folder.stray_logs():
        reason = f"the harness refuses the whole folder, because {strays[0]!r} is in no session's folder. Move it out"
        return _FolderFault(reason, repairable=False)
    if culprit := next((entry for entry in entries if entry.problem("minority-encoding")), None):
        return _FolderFault(
            f"the harness refuses the whole folder, because {culprit.id!r} is in another encoding", True
        )
    if culprit := next((entry for entry in entries if entry.is_movable or entry.is_doubled), None):
        reason = f"the harness opens no old session in this folder, because {culprit.id!r} is misplaced"
        return _FolderFault(reason, culprit.is_movable, only_old_logs=True)
    return None


def _verify(sessions: SessionReader, session_id: str, request: Request, folder_fault: _FolderFault | None) -> Verdict:
    def attempt(entry: Entry) -> Verdict:
        verdict = _verdict(sessions, entry, request)
        if not (verdict.ok and folder_fault):
            return verdict
        if folder_fault.only_old_logs and entry.inspection.version == CURRENT_VERSION:
            return verdict
        reason, repairable, _ = folder_fault
        return replace(verdict, status="needs-repair", reason=reason, repairable=repairable, blocked_by_folder=True)

    return retry_if_replaced(sessions, session_id, attempt)


def _verdict(sessions: SessionReader, entry: Entry, request: Request) -> Verdict:
    session_id = entry.id

    def failure(status: str, reason: str, notes: Iterable[str] = ()) -> Verdict:
        from turnlog.core.repair.advice import advice

        note, repairable, unknown_types, salvageable = advice(sessions, session_id, request)
        return Verdict(session_id, status, reason, (*notes, note), repairable, unknown_types, salvageable)

    try:
        with sessions.open_log(sessions.require_readable(entry), None) as log:
            survey = Survey(log)
    except REFUSALS as error:
        return failure("refused", error.reason)
    folder = sessions.backend.folder
    if entry.unfinished and not (folder and folder.is_claimed(session_id)):
        return Verdict(session_id, "refused", entry.unfinished, ("`turnlog repair` finishes it",), True)

    notes = []
    if torn_tail := sessions.torn_tail(session_id, log):
        notes.append(f"it has a torn tail of {torn_tail.size} bytes, which resuming saves and cuts off")
    notes += _limits_that_are_no_faults(survey)
    notes += _metadata_mismatch(entry, log.restoration)
    backups = Backups(sessions, entry).described()
    for backup in backups:
        if backup.concern:
            notes.append(
                backup.concern + ("; `turnlog repair` makes it a session of its own" if backup.changed else "")
            )

    problems = [f"its conversation cannot be sent to a model: {problem}" for problem in survey.unsendable[:1]]
    objections = survey.harness_objections()
    if session_id in request.wrong_encoding:
        objections.append("it is in another encoding than its folder, so the harness refuses the whole folder")
    if folder:
        problems += objections
    else:
        notes += [f"{objection}; `turnlog repair` mends that" for objection in objections]
    missing = _missing_attachments(sessions.backend, entry, survey, {each.name for each in backups if not each.reason})
    if problems:
        return failure("needs-repair", "; ".join(problems), filter(None, [*notes, missing]))
    is_repairable = bool(objections) or any(each.changed for each in backups)
    status = "incomplete" if missing else "ok"
    return Verdict(session_id, status, missing, tuple(notes), is_repairable, survey.private_types)


def _missing_attachments(backend: Backend, entry: Entry, survey: Survey, readable_backups: set[str]) -> str | None:
    in_backups = references_of(backend, entry, [log for log in entry.backups if log.name in readable_backups])
    refs = survey.references | dict.fromkeys(in_backups)
    faults = summarize([fault for ref in refs if (fault := find_fault(backend, ref))])
    return f"{faults}. Bring it back with `turnlog copy --recheck` from a store that has it" if faults else None


def _limits_that_are_no_faults(survey: Survey) -> Iterator[str]:
    cwd = survey.log.restoration.header.cwd
    if own_types := survey.required_types - KNOWN_TYPES:
        yield f"the harness would refuse it for event types that it does not know: {', '.join(sorted(own_types))}"
    if cwd is not None and os.name != "nt" and not cwd.startswith("/"):
        yield "the harness on this system would refuse it for its Windows cwd; `turnlog mv --cwd` gives it another"
    if survey.private_types:
        yield private_blocks_note(survey.private_types)


def _metadata_mismatch(entry: Entry, restoration: Restoration) -> Iterator[str]:
    if entry.fork is not None and entry.fork != fork_point(restoration):
        yield (
            f"its fork metadata (parent {entry.fork.parent_session!r}, seed length {entry.fork.seed_length}) does not "
            f"match the log (parent {restoration.header.parent_session!r}, seed length {restoration.seed_length})"
        )
