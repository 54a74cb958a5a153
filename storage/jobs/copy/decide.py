"""Deciding what a copy does to one session of the target. It reads and writes nothing.

No row that only the target has is ever lost.
"""

from collections.abc import Mapping
from typing import Literal

import msgspec

from turnlog.backends import StoredLog
from turnlog.format.header import CURRENT_VERSION
from turnlog.jobs.copy.inventory import Comparison, Inventory


class Options(msgspec.Struct, frozen=True):
    """What the caller of `copy` asked for."""

    upgrade: bool
    backups: bool
    keep_both: bool = False
    recheck: bool = False
    dry_run: bool = False


class Plan(msgspec.Struct, frozen=True):
    """The changes that bring one session of the target up to date."""

    status: Literal["copied", "updated", "unchanged", "ahead", "diverged"]
    live: Literal["keep", "extend", "replace"] = "keep"  # What happens to the target's live log.
    upgrade: bool = False  # The replacement is the source's log in the current format.
    keep_displaced: bool = False  # The log that is replaced stays as a backup.
    add: tuple[StoredLog, ...] = ()  # The source's backups to copy.
    drop: tuple[StoredLog, ...] = ()  # The target's backups that a copied log makes needless.
    labels: Mapping[str, str | None] = {}  # The changes to the target's labels.


def decide(comparison: Comparison, options: Options) -> Plan:
    """Choose the plan for the logs and the labels."""
    plan = _plan_for_logs(comparison, options)
    return msgspec.structs.replace(plan, labels=_label_changes(comparison.source, comparison.target))


def _label_changes(ours: Inventory, theirs: Inventory | None) -> dict[str, str | None]:
    """The target gets the labels that it lacks, and the source's changes since the last copy. It keeps its own."""
    there = theirs.entry.labels if theirs else {}
    copied = theirs.manifest.copy.labels if theirs and theirs.manifest.copy else {}
    changes: dict[str, str | None] = {
        key: value
        for key, value in ours.entry.labels.items()
        if key not in there or value not in (there[key], copied.get(key))
    }
    removed = [key for key, value in copied.items() if key not in ours.entry.labels and there.get(key) == value]
    return changes | dict.fromkeys(removed)


def _plan_for_logs(comparison: Comparison, options: Options) -> Plan:
    """From the usual case to the rarest."""
    ours, theirs, wanted = comparison.source, comparison.target, comparison.wanted
    is_old = ours.entry.inspection.version != CURRENT_VERSION
    upgrade = options.upgrade and is_old
    if theirs is None:
        return Plan("copied", "replace", upgrade, add=wanted)

    def replacing(upgrade: bool, keep_displaced: bool) -> Plan:
        copied = [*wanted, ours.entry.live] if options.backups or not upgrade else wanted
        drop = tuple(log for log in theirs.backups if any(ours.begins_with(each, theirs[log]) for each in copied))
        return Plan("updated", "replace", upgrade, keep_displaced, add=wanted, drop=drop)

    has_backups = {theirs[log] for log in theirs.backups}.issuperset(ours[log] for log in wanted)
    if ours.begins_with(ours.entry.live, theirs.live) and has_backups and not upgrade:
        if ours.live == theirs.live and not theirs.tails[theirs.entry.live]:
            return Plan("unchanged")
        if theirs.can_be_appended_to:
            return Plan("updated", "extend")

    # An old log's events are not stable as it grows, so an upgraded copy is compared by its original.
    original = theirs.untouched_original
    if ours.contains(theirs.live) or ours.contains(original):
        stays_upgraded = is_old and original is not None and ours.begins_with(ours.entry.live, original)
        return replacing(upgrade or stays_upgraded, keep_displaced=False)
    # From here on the source has freed the log that the target has, so the target keeps it.
    if ours.has_replaced(theirs.live):
        return replacing(upgrade, keep_displaced=True)
    if _is_ahead(theirs, ours):
        # After a rollback by force, a backup is all that holds the rows that were taken back.
        return Plan("ahead", add=tuple(log for log in wanted if not theirs.contains(ours[log])))
    if comparison.source_has_targets_events or (theirs.is_as_copied and ours.shares_lineage_with(theirs)):
        return replacing(upgrade, keep_displaced=True)
    return Plan("diverged")


def _is_ahead(theirs: Inventory, ours: Inventory) -> bool:
    has_live = theirs.contains(ours.live) or theirs.has_replaced(ours.live)
    return has_live and has_changed_backups(theirs, ours)


def has_changed_backups(theirs: Inventory, ours: Inventory) -> bool:
    """Whether the target has each backup that was written to in the source."""
    return all(theirs.contains(record.fingerprint) for record in ours.backups.values() if record.changed)
