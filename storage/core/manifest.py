"""The manifest: what turnlog records about a session's logs. Without it the session still opens, whole.

It is stored as JSON in `Entry.notes`, so the names of its fields are part of a stored format.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping

import msgspec

from turnlog.backends import Backend, Entry, StoredLog
from turnlog.core.fingerprints import Fingerprint, digested
from turnlog.format.errors import CorruptLogError
from turnlog.format.header import BYTE_ORDER_MARK

_REMEMBERED_REWRITES = 16  # An adapter may prune at every turn, and the manifest is read at every lookup.


class BackupRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A backup as it was when last recorded."""

    version: int | None
    fingerprint: Fingerprint
    # Logs of one lineage came from each other by replacing alone, with nothing appended in between.
    lineage: str | None = None
    changed: bool = False  # Someone went on writing to it, so it holds events that the live log lacks.
    rescued: bool = False  # It was changed, and `repair` has made a session of it.


class LiveRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The live log as it was when it replaced another."""

    fingerprint: Fingerprint
    lineage: str
    upgraded_from: Fingerprint | None = None  # Set if it is nothing but that log's upgrade.


class LastCopy(msgspec.Struct, frozen=True, omit_defaults=True):
    """The last copy into this session. While both sides are still as they were, another would come to the same."""

    source_state: str
    target_revision: str
    status: str
    reason: str | None = None
    labels: dict[str, str] = {}  # Only in manifests from before `label_hashes`.
    attachments: int | None = None  # How many its logs refer to. None if that turnlog did not copy attachments.
    missing_attachments: int = 0  # How many of those neither side had.
    notes: tuple[str, ...] = ()  # Those of its outcome, which hold for as long as the source is unchanged.
    # Of the source's keys and values, so that the next copy can tell which have changed. A removed one leaves no copy.
    label_hashes: dict[str, str] = {}
    source: str = ""  # The `label_hash` of the source's location, by which a copy back is known.

    @property
    def copied_labels(self) -> dict[str, str]:
        """The source's labels at that time, as `hashed_labels` gives them."""
        return self.label_hashes or hashed_labels(self.labels)


def label_hash(text: str) -> str:
    """What the manifest keeps in place of a label's key or value."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def hashed_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {label_hash(key): label_hash(value) for key, value in labels.items()}


class Erasures(msgspec.Struct, frozen=True, omit_defaults=True):
    """What has been erased from a session, in this store or in one that it was copied from. Each id is random."""

    redactions: tuple[str, ...] = ()
    # Of what was redacted only the sizes are kept, since a guess at the text could be tried on a hash.
    sizes: tuple[int, ...] = ()  # Of logs and torn tails, in bytes.
    label_sizes: tuple[tuple[str, int], ...] = ()  # The `label_hash` of a key, and the characters of its value.
    rewrite_count: int = 0
    rewrites: tuple[str, ...] = ()  # The ids of the latest, oldest first.

    def after_redaction(self, sizes: Iterable[int], label_sizes: Iterable[tuple[str, int]]) -> "Erasures":
        """The record once `redact` has changed the session again."""
        return self.joined(Erasures((os.urandom(6).hex(),), tuple(sizes), tuple(label_sizes)))

    def after_rewrite(self) -> "Erasures":
        """The record once `rewrite_events` has changed the session again."""
        rewrites = (*self.rewrites, os.urandom(6).hex())[-_REMEMBERED_REWRITES:]
        return msgspec.structs.replace(self, rewrite_count=self.rewrite_count + 1, rewrites=rewrites)

    def joined(self, other: "Erasures") -> "Erasures":
        """The record of a session that has had the erasures of both."""
        latest = other if other.rewrite_count > self.rewrite_count else self
        return msgspec.structs.replace(
            latest,
            redactions=tuple(dict.fromkeys(self.redactions + other.redactions)),
            sizes=tuple(dict.fromkeys(self.sizes + other.sizes)),
            label_sizes=tuple(dict.fromkeys(self.label_sizes + other.label_sizes)),
        )

    def lacks_redaction_of(self, other: "Erasures") -> bool:
        """Whether that side has had a redaction which this one has not."""
        return not set(other.redactions) <= set(self.redactions)

    def lacks_rewrite_of(self, other: "Erasures") -> bool:
        """Whether that side has had a rewrite which this one has not."""
        is_forgotten = other.rewrite_count <= self.rewrite_count - _REMEMBERED_REWRITES
        return bool(other.rewrites) and other.rewrites[-1] not in self.rewrites and not is_forgotten


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """The records of one session."""

    backups: tuple[BackupRecord, ...] = ()  # Oldest first.
    live: LiveRecord | None = None
    copy: LastCopy | None = None
    erased: Erasures = Erasures()

    @staticmethod
    def of(entry: Entry) -> "Manifest":
        """The session's manifest, or an empty one if it is missing or damaged."""
        return _decode(entry.notes) or Manifest()

    def encode(self) -> bytes:
        return b"" if self == Manifest() else msgspec.json.encode(self)

    @property
    def texts(self) -> list[str]:
        """All of it that may come from the session's own text."""
        last = self.copy
        return [*last.labels, *last.labels.values(), last.reason or "", *last.notes] if last else []

    def with_logs(self, backups: Iterable[BackupRecord], live: LiveRecord | None) -> "Manifest":
        """The manifest once the session has these logs. The last copy no longer holds, but the erasures always do."""
        return Manifest(tuple(backups), live, erased=self.erased)

    def match(
        self,
        entry: Entry,
        fingerprints: Mapping[StoredLog, Fingerprint],
        is_within_live: Callable[[StoredLog], bool | None],
    ) -> dict[StoredLog, BackupRecord]:
        """Give each of these backups an up-to-date record, oldest first.

        `is_within_live` is asked about a backup that has no record: are all its events in the live log? None means
        that it cannot tell.
        """
        unclaimed = dict(enumerate(self.backups))
        places: dict[StoredLog, int] = {}
        for log, fingerprint in fingerprints.items():
            if same := [place for place, record in unclaimed.items() if record.fingerprint == fingerprint]:
                places[log] = same[0]
                del unclaimed[same[0]]
        records = {log: self.backups[place] for log, place in places.items()}

        for log, fingerprint in fingerprints.items():
            if log in records:
                continue
            # An old harness writes only to the file of its own version, so only an older log is within its reach.
            is_reachable = (log.version or 0) < (entry.live.version or 0)
            outdated = [place for place, record in unclaimed.items() if record.version == log.version]
            if is_reachable and outdated and not log.is_conflicted_copy:
                places[log] = outdated[-1]
                records[log] = BackupRecord(log.version, fingerprint, unclaimed.pop(outdated[-1]).lineage, changed=True)
            elif (is_within := is_within_live(log)) is not None:
                records[log] = BackupRecord(log.version, fingerprint, changed=not is_within)
            else:
                # A damaged manifest may have been all that told of a write, so a write is assumed.
                is_in_doubt = is_reachable and _decode(entry.notes) is None
                is_newer = log.modified > entry.live.modified
                records[log] = BackupRecord(
                    log.version, fingerprint, changed=is_in_doubt or is_newer or log.is_conflicted_copy
                )
        return {log: records[log] for log in sorted(fingerprints, key=lambda log: places.get(log, -1))}

    def record_of_displaced(self, version: int | None, fingerprint: Fingerprint) -> BackupRecord:
        """The record for the live log, now that it becomes a backup."""
        untouched = self.live if self.live and self.live.fingerprint == fingerprint else None
        return BackupRecord(version, fingerprint, untouched.lineage if untouched else fingerprint.lineage)

    def after_replacing(self, displaced: BackupRecord, successor: Fingerprint, *, is_upgrade: bool) -> "Manifest":
        """The manifest once `successor` has taken the live log's place."""
        live = LiveRecord(successor, str(displaced.lineage), displaced.fingerprint if is_upgrade else None)
        return self.with_logs((*self.backups, displaced), live)


def vanished_live_log(backend: Backend, entry: Entry) -> CorruptLogError | None:
    """The refusal for a session whose live log is gone, so that the backend takes one of its backups for it."""
    manifest = Manifest.of(entry)
    if manifest.live is None or len(entry.backups) >= len(manifest.backups):
        return None
    suspects = {record.fingerprint for record in manifest.backups if record.version == entry.live.version}
    if not suspects:
        return None
    sizes = [fingerprint.size for fingerprint in (*suspects, manifest.live.fingerprint)]
    prefixes = digested(backend, entry.id, sizes=sizes).digest.prefixes
    if manifest.live.fingerprint in prefixes or not suspects & prefixes:
        return None
    return CorruptLogError(
        f"its live log is missing, and {entry.live.name} is only a backup that was replaced by it",
        hint="Put the missing file back, or go on from the backup with `turnlog rollback --force`",
    )


def _decode(stored: bytes) -> Manifest | None:
    try:
        return msgspec.json.decode(stored.removeprefix(BYTE_ORDER_MARK) or b"{}", type=Manifest)
    except (ValueError, RecursionError):
        return None
