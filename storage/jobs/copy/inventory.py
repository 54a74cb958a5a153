"""How the logs of a session in one store stand to those of the same session in another."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from turnlog.backends import Backend, Entry, LogReader, StoredLog
from turnlog.core.history.fingerprints import Digest, Fingerprint, WholeRows
from turnlog.core.history.manifest import BackupRecord, Manifest
from turnlog.core.read import REFUSALS
from turnlog.format.errors import error_context


@contextmanager
def reading(backend: Backend, entry: Entry, log: StoredLog) -> Iterator[LogReader]:
    """A refusal says so if it is of a backup, since the session itself may be sound."""
    backup = None if log is entry.live else log.name
    try:
        with backend.read(entry.id, backup=backup) as reader, error_context(entry.id, reader.log.location):
            yield reader
    except REFUSALS as error:
        if backup is None:
            raise
        reason = f"its backup {backup} cannot be read ({error.reason}). Move {log.location} out of the store"
        raise type(error)(reason, session_id=entry.id, location=log.location) from None


class Inventory:
    """Each log of a session, read through once and digested, also at the sizes that the other side's logs have."""

    def __init__(self, backend: Backend, entry: Entry, checkpoints: Collection[int] = ()) -> None:
        self.entry = entry
        self.notes = Manifest.of(entry)
        self.tails: dict[StoredLog, bytes] = {}
        self._digests: dict[StoredLog, Digest] = {}
        placed = self.notes.live
        for log in (*entry.backups, entry.live):
            with reading(backend, entry, log) as reader:
                rows = WholeRows(reader, {*checkpoints, placed.fingerprint.size} if placed else checkpoints)
                rows.fingerprint()
            self._digests[log], self.tails[log] = rows.digest, rows.tail
        self.live_revision = reader.log.revision
        # The record says nothing of a live log that has since been cut short, or exchanged behind our back.
        self._placed = placed if placed and self.begins_with(entry.live, placed.fingerprint) else None
        self.backups: dict[StoredLog, BackupRecord] = self.notes.match(entry, {log: self[log] for log in entry.backups})

    def __getitem__(self, log: StoredLog) -> Fingerprint:
        return self._digests[log].fingerprint

    @property
    def live(self) -> Fingerprint:
        return self[self.entry.live]

    @property
    def sizes(self) -> set[int]:
        return {each.size for each in (*map(self.__getitem__, self._digests), self.original) if each}

    @property
    def original(self) -> Fingerprint | None:
        """The log that the live one began as the upgrade of."""
        return self._placed.upgraded_from if self._placed else None

    @property
    def is_plain_upgrade(self) -> bool:
        """Whether the live log is still nothing but that."""
        return self.original is not None and self._placed is not None and self._placed.fingerprint == self.live

    def has_replaced(self, earlier: Fingerprint) -> bool:
        """Whether the live log began as the upgrade, move or repair of that one, which may have been freed since."""
        return self._placed is not None and (earlier == self.original or earlier.lineage == self._placed.lineage)

    @property
    def fresh_notes(self) -> Manifest:
        """With a record for each backup as it is now, and none of the last copy."""
        return Manifest(tuple(self.backups.values()), self.notes.live)

    def descends_from_copy(self, copy: "Inventory") -> bool:
        """Whether that live log is as a copy left it, and came by replacing alone from where this one began."""
        last, placed = copy.notes.copy, copy.notes.live
        is_as_copied = last is not None and last.status != "ahead" and last.target_revision == copy.live_revision
        lineage = placed.lineage if is_as_copied and placed and placed.fingerprint == copy.live else None
        return self._placed is not None and self._placed.lineage == lineage

    def begins_with(self, log: StoredLog, beginning: Fingerprint) -> bool:
        """For a beginning whose size is a checkpoint."""
        return beginning == self[log] or beginning in self._digests[log].beginnings

    def contains(self, beginning: Fingerprint | None) -> bool:
        return beginning is not None and any(self.begins_with(log, beginning) for log in self._digests)
