"""What the coordinator remembers beside a session's logs. Without it the session still opens, whole."""

from collections.abc import Mapping

import msgspec

from turnlog.backends import Entry, StoredLog
from turnlog.core.history.fingerprints import Fingerprint
from turnlog.format.header import BYTE_ORDER_MARK


class BackupRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A backup as it was when last recorded."""

    version: int | None
    fingerprint: Fingerprint
    # SessionReader of one lineage came from each other by replacing alone, with nothing appended in between.
    lineage: str | None = None
    changed: bool = False  # An old harness went on writing to it, so it holds events that the live log lacks.


class LiveRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The live log as it was when it replaced another."""

    fingerprint: Fingerprint
    lineage: str
    upgraded_from: Fingerprint | None = None  # Set if it is nothing but that log's upgrade.


class LastCopy(msgspec.Struct, frozen=True, omit_defaults=True):
    """While both sides are still as they were, copying again would come to the same."""

    source_state: str
    target_revision: str
    status: str
    reason: str | None = None


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    backups: tuple[BackupRecord, ...] = ()  # Oldest first.
    live: LiveRecord | None = None
    copy: LastCopy | None = None

    @staticmethod
    def of(entry: Entry) -> "Manifest":
        return _unless_damaged(entry.notes) or Manifest()

    def encode(self) -> bytes:
        return b"" if self == Manifest() else msgspec.json.encode(self)

    def match(self, entry: Entry, fingerprints: Mapping[StoredLog, Fingerprint]) -> dict[StoredLog, BackupRecord]:
        """An up-to-date record for each of these backups, oldest first."""
        unclaimed = dict(enumerate(self.backups))
        places: dict[StoredLog, int] = {}
        for log, fingerprint in fingerprints.items():
            if same := [place for place, kept in unclaimed.items() if kept.fingerprint == fingerprint]:
                places[log] = same[0]
                del unclaimed[same[0]]
        records = {log: self.backups[place] for log, place in places.items()}
        for log, fingerprint in fingerprints.items():
            if log in records:
                continue
            # Only a log older than the live one is within an old harness's reach.
            is_reachable = (log.version or 0) < (entry.live.version or 0)
            if log.is_conflicted_copy:
                records[log] = BackupRecord(log.version, fingerprint, changed=True)
            elif is_reachable and (
                stale := [place for place, kept in unclaimed.items() if kept.version == log.version]
            ):
                places[log] = stale[-1]
                records[log] = BackupRecord(log.version, fingerprint, unclaimed.pop(stale[-1]).lineage, changed=True)
            else:
                # Records that cannot be read may have been all that told of a write, so that is assumed.
                is_in_doubt = is_reachable and _unless_damaged(entry.notes) is None
                records[log] = BackupRecord(
                    log.version, fingerprint, changed=is_in_doubt or log.modified > entry.live.modified
                )
        return {log: records[log] for log in sorted(fingerprints, key=lambda log: places.get(log, -1))}

    def displacing(self, version: int | None, fingerprint: Fingerprint) -> BackupRecord:
        """The record for the live log, now that it becomes a backup."""
        untouched = self.live if self.live and self.live.fingerprint == fingerprint else None
        return BackupRecord(version, fingerprint, untouched.lineage if untouched else fingerprint.lineage)

    def replaced(self, displaced: BackupRecord, successor: Fingerprint, *, is_upgrade: bool) -> "Manifest":
        placed = LiveRecord(successor, str(displaced.lineage), displaced.fingerprint if is_upgrade else None)
        return Manifest((*self.backups, displaced), placed)


def _unless_damaged(stored: bytes) -> Manifest | None:
    try:
        return msgspec.json.decode(stored.removeprefix(BYTE_ORDER_MARK) or b"{}", type=Manifest)
    except (ValueError, RecursionError):
        return None
