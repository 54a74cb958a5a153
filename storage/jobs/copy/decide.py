"""Deciding what a copy does to one session of the target. It reads and writes nothing.

No event that only the target has is ever lost.
"""

from collections.abc import Mapping
from typing import Literal

import msgspec

from turnlog.backends import StoredLog
from turnlog.core.manifest import label_hash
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
    erases: bool = False  # The target keeps no saved tail that the source lacks.


def decide(comparison: Comparison, options: Options) -> Plan:
    """Choose the plan for the logs and the labels."""
    source, target = comparison.source, comparison.target
    labels = _label_changes(source, target)
    if target and (stale := comparison.stale_target):  # It is covered, or there would be no copy.
        is_upgraded = options.upgrade or target.entry.inspection.version == CURRENT_VERSION
        upgrade = is_upgraded and source.entry.inspection.version != CURRENT_VERSION
        labels |= {key: source.entry.labels.get(key) for key in stale.labels}
        backups = target.entry.backups
        return Plan("updated", "replace", upgrade, add=comparison.wanted, drop=backups, labels=labels, erases=True)
    return msgspec.structs.replace(_plan_for_logs(comparison, options), labels=labels)


def _label_changes(source: Inventory, target: Inventory | None) -> dict[str, str | None]:
    """The target gets the labels that it lacks, and the source's changes since the last copy. It keeps its own."""
    labels = source.entry.labels
    if target is None:
        return dict(labels)
    there = target.entry.labels
    is_copy_back = source.manifest.copy is not None and source.manifest.copy.source == target.store_hash

    def is_newer(key: str, value: str) -> bool:
        if key not in there:  # If the source has it from the target, then the target has removed it since.
            return not (is_copy_back and _was_copied(source, key, value))
        if value == there[key] or _was_copied(target, key, value):
            return False
        # A value that the source only got by a copy may be the target's own earlier one, such as a former owner.
        return _was_copied(target, key, there[key]) or not _was_copied(source, key, value)

    changes: dict[str, str | None] = {key: value for key, value in labels.items() if is_newer(key, value)}
    removed = [key for key, value in there.items() if key not in labels and _was_copied(target, key, value)]
    return changes | dict.fromkeys(removed)


def _was_copied(side: Inventory, key: str, value: str) -> bool:
    """Whether the last copy into that side came from a session with this label."""
    last = side.manifest.copy
    return last is not None and last.copied_labels.get(label_hash(key)) == label_hash(value)


def _plan_for_logs(comparison: Comparison, options: Options) -> Plan:
    """From the usual case to the rarest."""
    source, target, wanted = comparison.source, comparison.target, comparison.wanted
    is_old = source.entry.inspection.version != CURRENT_VERSION
    upgrade = options.upgrade and is_old
    if target is None:
        return Plan("copied", "replace", upgrade, add=wanted)

    def replacing(upgrade: bool, keep_displaced: bool) -> Plan:
        copied = [*wanted, source.entry.live] if options.backups or not upgrade else wanted
        drop = tuple(log for log in target.backups if any(source.begins_with(each, target[log]) for each in copied))
        return Plan("updated", "replace", upgrade, keep_displaced, add=wanted, drop=drop)

    has_backups = {target[log] for log in target.backups}.issuperset(source[log] for log in wanted)
    if source.begins_with(source.entry.live, target.live) and has_backups and not upgrade:
        if source.live == target.live and not target.tails[target.entry.live]:
            return Plan("unchanged")
        if target.can_be_appended_to:
            return Plan("updated", "extend")

    # An old log's events are not stable as it grows, so an upgraded copy is compared by its original.
    original = target.untouched_original
    if source.contains(target.live) or source.contains(original):
        stays_upgraded = is_old and original is not None and source.begins_with(source.entry.live, original)
        return replacing(upgrade or stays_upgraded, keep_displaced=False)
    # From here on the source has freed the log that the target has, so the target keeps it.
    if source.has_replaced(target.live):
        return replacing(upgrade, keep_displaced=True)
    if _is_ahead(target, source):
        # After a rollback by force, a backup is all that holds the rows that were taken back.
        return Plan("ahead", add=tuple(log for log in wanted if not target.contains(source[log])))
    if comparison.source_has_targets_events or (target.is_as_copied and source.shares_lineage_with(target)):
        return replacing(upgrade, keep_displaced=True)
    return Plan("diverged")


def _is_ahead(target: Inventory, source: Inventory) -> bool:
    has_live = target.contains(source.live) or target.has_replaced(source.live)
    return has_live and has_changed_backups(target, source)


def has_changed_backups(target: Inventory, source: Inventory) -> bool:
    """Whether the target has each backup that was written to in the source."""
    return all(target.contains(record.fingerprint) for record in source.backups.values() if record.changed)
