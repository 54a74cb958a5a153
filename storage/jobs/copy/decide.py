"""Deciding what one session needs so that the target is up to date. No row that only the target has is ever lost."""

from contextlib import suppress

from turnlog.backends import Entry
from turnlog.core.read import REFUSALS, ChildIds, SessionReader
from turnlog.format.errors import SessionNotFoundError
from turnlog.jobs.copy.apply import Options, Transfer
from turnlog.jobs.copy.inventory import Inventory
from turnlog.jobs.runner import unless_replaced
from turnlog.report import Outcome


def mirror(
    source: SessionReader, target: SessionReader, session_id: str, child_ids: ChildIds, *, options: Options
) -> Outcome:
    return unless_replaced(source, session_id, lambda entry: _mirror(source, target, entry, child_ids, options))


def _mirror(
    source: SessionReader, target: SessionReader, entry: Entry, child_ids: ChildIds, options: Options
) -> Outcome:
    transfer = Transfer(source, target, entry, child_ids, options)
    session_id, there = entry.id, None
    with suppress(SessionNotFoundError):
        there = target.backend.stat(session_id) if target.backend.exists() else None
    if there is None:
        return transfer.create()
    if there.misplaced:
        return Outcome(session_id, "diverged", f"the target's copy was left alone, since {there.misplaced}")
    try:
        theirs = Inventory(target.backend, there)
    except REFUSALS as error:
        return Outcome(session_id, "diverged", f"the target's copy cannot be read, and was left alone: {error.reason}")
    ours = Inventory(source.backend, entry, theirs.sizes)

    held = {kept.fingerprint for kept in theirs.backups.values()}
    has_backups = held.issuperset(kept.fingerprint for kept in ours.backups.values() if options.carries(kept))
    can_be_extended = ours.begins_with(ours.entry.live, theirs.live) and not theirs.tails[there.live]
    if can_be_extended and has_backups and not transfer.upgrades:
        return transfer.extend(ours, theirs)

    # An old log's v4 events are not stable as it grows, so an upgraded copy is compared by its original.
    original = theirs.original if theirs.is_plain_upgrade else None
    is_superseded = ours.contains(theirs.live) or ours.contains(original)
    if is_superseded or ours.has_replaced(theirs.live):
        if original and ours.begins_with(ours.entry.live, original):
            transfer.keep_upgraded()
        return transfer.replace(ours, theirs, keep_displaced=not is_superseded)

    theirs = Inventory(target.backend, there, ours.sizes)
    unique = [kept.fingerprint for kept in ours.backups.values() if kept.changed]
    if (theirs.contains(ours.live) or theirs.has_replaced(ours.live)) and all(map(theirs.contains, unique)):
        return transfer.leave_ahead(ours, theirs)
    if ours.descends_from_copy(theirs):
        return transfer.replace(ours, theirs, keep_displaced=True)
    reason = (
        f"it and {there.live.location} each have rows that the other lacks, so both were left alone. "
        "Copy it to another store, or delete the one that you do not want"
    )
    return Outcome(session_id, "diverged", reason)
