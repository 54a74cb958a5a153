"""A session's backups, the logs that its live one has replaced: listing them, and telling which can be spared."""

import msgspec

from turnlog.backends import Entry, StoredLog
from turnlog.core.fingerprints import digested
from turnlog.core.history.containment import is_within
from turnlog.core.manifest import BackupRecord, Manifest
from turnlog.core.read import SessionReader
from turnlog.format.errors import REFUSALS
from turnlog.session import Backup


class Backups:
    """A session's backups, each read through and compared with what the manifest says of it."""

    def __init__(self, sessions: SessionReader, entry: Entry) -> None:
        self._sessions, self._entry = sessions, entry
        self.unreadable: dict[StoredLog, str] = {}
        self.tails: dict[StoredLog, bytes] = {}
        fingerprints = {}
        for log in entry.backups:
            try:
                rows = digested(sessions.backend, entry.id, log.name)
            except REFUSALS as error:
                self.unreadable[log] = error.reason
            else:
                fingerprints[log], self.tails[log] = rows.digest.fingerprint, rows.tail
        stored = Manifest.of(entry)
        self.records = stored.match(entry, fingerprints, lambda log: is_within(sessions, entry, log.name))
        # Storing this saves comparing again, and keeps a verdict that rests on file times from being lost.
        self.manifest = msgspec.structs.replace(stored, backups=tuple(self.records.values()))

    def described(self) -> list[Backup]:
        """The backups as users see them: the unreadable ones, and then the others, oldest first."""
        unreadable = [describe(log, changed=False, reason=reason) for log, reason in self.unreadable.items()]
        return unreadable + [describe(log, changed=record.changed) for log, record in self.records.items()]

    def manifest_without(self, *gone: StoredLog) -> Manifest:
        """The manifest once these are no longer backups."""
        remaining = tuple(record for log, record in self.records.items() if log not in gone)
        return self.manifest.with_logs(remaining, self.manifest.live)


def describe(log: StoredLog, *, changed: bool, reason: str | None = None) -> Backup:
    """A backup as users see it."""
    return Backup(log.name, log.version, log.location, log.size, log.modified, changed, reason, log.is_conflicted_copy)


def irreplaceable(
    sessions: SessionReader, entry: Entry, records: dict[StoredLog, BackupRecord], live_lineage: str | None
) -> set[StoredLog]:
    """The backups that have events which the live log lacks, or of which that cannot be ruled out.

    `live_lineage` is from the manifest, and None unless the live log still begins as was recorded there.
    """
    found = set()
    carried_on = {live_lineage} - {None}  # The lineages whose events the live log has.
    # Newest first, since a repaired log vouches for its original, which may not be readable itself.
    for log, record in reversed(records.items()):
        if record.changed:
            found.add(log)
        elif record.rescued or record.lineage in carried_on:
            continue
        elif is_within(sessions, entry, log.name):
            carried_on |= {record.lineage} - {None}
        else:
            found.add(log)
    return found
