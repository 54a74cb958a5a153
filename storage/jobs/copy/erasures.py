"""Finding the side of a copy that still has what was erased from the other. Such a side is *stale*."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from turnlog.backends import Entry, StoredLog
from turnlog.core.erase.compare import Side, is_redaction_of, overlap
from turnlog.core.manifest import Manifest, label_hash
from turnlog.core.read import SessionReader
from turnlog.core.subagents import Relations
from turnlog.format.errors import SessionNotFoundError
from turnlog.jobs.copy.inventory import Inventory, Staleness
from turnlog.report import Outcome


def staleness(
    store: SessionReader, side: Inventory, erased_store: SessionReader, erased: Inventory
) -> Staleness | None:
    """What a side has that was erased from the other. Nothing is read unless the manifests differ in their erasures."""
    own, record = side.manifest.erased, erased.manifest.erased
    is_rewritten = own.lacks_rewrite_of(record)
    if not (is_rewritten or own.lacks_redaction_of(record)):
        return None
    here, there = Side(store, side.entry), Side(erased_store, erased.entry)
    overlaps = {log: overlap(here, log, there, is_rewritten=is_rewritten) for log in here.logs}
    is_stale = any(each.is_stale for each in overlaps.values())
    labels = _redacted_labels(side.entry.labels, erased.entry.labels)
    # The cleaned log, tail or label may have gone since, and then only its old size tells. That is weak evidence, so it
    # does not count against a side that has been redacted by itself.
    if not record.lacks_redaction_of(own):
        sizes = [side[log].size for log in here.logs if not overlaps[log].is_covered]
        sizes += (
            len(store.backend.read_tail(side.entry.id, name)) for name in {*side.entry.tails} - {*erased.entry.tails}
        )
        sizes += (len(tail) for tail in side.tails.values() if tail)
        is_stale |= not set(record.sizes).isdisjoint(sizes)
        labels |= {
            key
            for key, value in side.entry.labels.items()
            if (label_hash(key), len(value)) in record.label_sizes and erased.entry.labels.get(key) != value
        }
    if not (is_stale or labels):
        return None
    covered = {side[log] for log, each in overlaps.items() if each.is_covered}
    is_live_covered = side.live in covered or side.untouched_original in covered
    is_covered = is_live_covered and all(side[log] in covered for log in side.irreplaceable_backups())
    is_same_session = side.entry.inspection.require().created_at == erased.entry.inspection.require().created_at
    return Staleness(is_covered and is_same_session, frozenset(labels), is_rewritten)


def _redacted_labels(labels: Mapping[str, str], cleaned: Mapping[str, str]) -> set[str]:
    return {
        key
        for key, value in labels.items()
        if is_redaction_of(cleaned.get(key, ""), value)
        or (key not in cleaned and any(is_redaction_of(other, key) for other in cleaned))
    }


def has_redacted_text(side: Side, erased: Side) -> bool:
    """Whether a session has events that were redacted in another, as a fork has those that it inherited."""
    lacks_redaction = Manifest.of(side.entry).erased.lacks_redaction_of(Manifest.of(erased.entry).erased)
    return lacks_redaction and any(overlap(side, log, erased).is_stale for log in side.logs)


def not_copied(session_id: str, redacted_id: str) -> Outcome:
    """The outcome for a session that would bring a text back under another id."""
    finding = f"it has what was redacted in the target's session {redacted_id!r}, so it was not copied"
    return Outcome(session_id, "diverged", f"{finding}. Run `turnlog redact` on the source too, and copy again")


class Listed(NamedTuple):
    """A store, and its sessions by id."""

    sessions: SessionReader
    entries: Mapping[str, Entry]


class StaleForks:
    """Finds the forks that only one store has, and that have inherited what the other store has redacted since."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[StoredLog, StoredLog], bool] = {}  # So that a later round reads nothing again.

    def find(self, store: Listed, erased_store: Listed) -> dict[str, str]:
        """By the id of each such fork, the id of the redacted session that it came from."""
        redacted = [entry for entry in erased_store.entries.values() if Manifest.of(entry).erased.redactions]
        relations, found = Relations(store.entries.values() if redacted else ()), {}
        for original in redacted:
            for fork_id in {*relations.with_derived([original.id])} - erased_store.entries.keys():
                fork = store.entries[fork_id]
                if (key := (fork.live, original.live)) not in self._verdicts:
                    sides = Side(store.sessions, fork), Side(erased_store.sessions, original)
                    with suppress(SessionNotFoundError):
                        self._verdicts[key] = has_redacted_text(*sides)
                if self._verdicts.get(key):
                    found[fork_id] = original.id
        return found
