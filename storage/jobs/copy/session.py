"""Copying one session: take stock of both sides, decide, and apply."""

import hashlib
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from turnlog.backends import Entry
from turnlog.core.manifest import Manifest, vanished_live_log
from turnlog.core.read import SessionReader
from turnlog.format import jsontext
from turnlog.format.errors import REFUSALS, CorruptLogError, SessionNotFoundError
from turnlog.format.header import CURRENT_VERSION
from turnlog.jobs.copy.apply import Transfer
from turnlog.jobs.copy.decide import Options, decide, has_changed_backups
from turnlog.jobs.copy.erasures import staleness
from turnlog.jobs.copy.inventory import Inventory, Staleness, compare
from turnlog.jobs.copy.keep_both import keep_both
from turnlog.jobs.runner import retry_if_replaced
from turnlog.report import Outcome


def source_state(entry: Entry, children: Sequence[Entry], options: Options, event_types: Collection[str]) -> str:
    """A hash that changes whenever a copy of the session could come out differently."""
    others = list(entry.backups)
    if options.upgrade and entry.inspection.version != CURRENT_VERSION:
        others += (child.live for child in children)
    state = {
        "revisions": [entry.live.revision, *sorted(log.revision for log in others)],
        "tails": sorted(entry.tails),
        "changed": [record.changed for record in Manifest.of(entry).backups] if entry.backups else [],
        "fork": entry.fork and [entry.fork.parent_session, entry.fork.seed_length],
        "labels": sorted(entry.labels.items()),
        "doubled": entry.is_doubled,
        "options": [options.upgrade, options.backups, sorted(event_types)],
    }
    return hashlib.sha256(jsontext.dumps(state)).hexdigest()[:24]


def copy_session(source: SessionReader, target: SessionReader, session_id: str, *, options: Options) -> Outcome:
    """The task of the copy job."""
    return retry_if_replaced(source, session_id, lambda entry: _copy(source, target, entry, options))


def _copy(source: SessionReader, target: SessionReader, entry: Entry, options: Options) -> Outcome:
    header = entry.inspection.require()
    if header.id != entry.id or entry.is_doubled:
        raise CorruptLogError(str(entry.obstacle))
    if error := vanished_live_log(source.backend, entry):
        raise error
    children = source.children(entry) if header.version != CURRENT_VERSION else ()
    state = source_state(entry, children, options, source.event_types)

    there = _entry_in(target, entry.id)
    if there and there.obstacle:
        return Outcome(entry.id, "diverged", f"the target's copy was left alone, since {there.obstacle}")
    try:
        inventory = Inventory(target, there) if there else None
    except REFUSALS as error:
        return Outcome(entry.id, "diverged", f"the target's copy cannot be read, and was left alone: {error.reason}")

    comparison = compare(source, target, entry, inventory, all_backups=options.backups)
    if comparison.target:
        stale_source = staleness(source, comparison.source, target, comparison.target)
        stale_target = staleness(target, comparison.target, source, comparison.source)
        if stale_source and stale_source.is_covered and not stale_target:
            note = "the source still has what was erased from the target. Copy the other way to erase it there too"
            return Outcome(entry.id, "ahead", notes=(note,))
        if stale_source:
            return _left_alone(entry.id, stale_source, "source", "target")
        if stale_target and not stale_target.is_covered:
            return _left_alone(entry.id, stale_target, "target", "source")
        comparison = replace(comparison, stale_target=stale_target)
    plan = decide(comparison, options)
    if comparison.target and plan.status == "diverged":
        if not has_changed_backups(comparison.target, comparison.source):
            advice = "A backup of it has been written to. Run `turnlog repair` on the source first"
        elif options.keep_both:
            return keep_both(source, target, entry.id, options)
        else:
            advice = "Copy it with --keep-both, or delete the one that you do not want"
        finding = f"it and {comparison.target.entry.live.location} each have rows that the other lacks"
        return Outcome(entry.id, "diverged", f"{finding}, so both were left alone. {advice}")
    transfer = Transfer(source, target, comparison, children, options, state)
    outcome = transfer.rehearse(plan) if options.dry_run else transfer.apply(plan)
    if there and plan.live == "replace" and not plan.erases and (old := there.inspection.require().cwd) != header.cwd:
        # The harness lists a session under its project, so it would seem to have vanished.
        note = f"its project changes from {old or 'none'} to {header.cwd or 'none'}, as in the source"
        return Outcome(outcome.id, outcome.status, outcome.reason, (*outcome.notes, note))
    return outcome


def _left_alone(session_id: str, stale: Staleness, side: str, other: str) -> Outcome:
    """Only the user has the text, which the stale side's own events may hold too."""
    finding = f"the {side} still has what was erased from the {other}, and has events of its own"
    advice = f"Make the same change in the {side}" if stale.is_rewritten else f"Run `turnlog redact` on the {side} too"
    return Outcome(session_id, "diverged", f"{finding}, so both were left alone. {advice}, and copy again")


def _entry_in(target: SessionReader, session_id: str) -> Entry | None:
    try:
        return target.backend.stat(session_id) if target.backend.exists() else None
    except SessionNotFoundError:
        return None
