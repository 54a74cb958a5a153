"""How the logs of a session in one store stand to those of the same session in another."""

from collections.abc import Collection

from turnlog.backends import Backend, Entry, StoredLog
from turnlog.fingerprints import Digest, Fingerprint, WholeRows
from turnlog.format.errors import about
from turnlog.notes import Kept, Notes


class Survey:
    """Each log of a session, read through once and digested, also at the sizes that the other side's logs have."""

    def __init__(self, backend: Backend, entry: Entry, checkpoints: Collection[int] = ()) -> None:
        self.entry = entry
        self.notes = Notes.of(entry)
        self.tails: dict[StoredLog, bytes] = {}
        self._digests: dict[StoredLog, Digest] = {}
        for log in (*entry.backups, entry.live):
            name = None if log is entry.live else log.name
            with backend.read(entry.id, backup=name) as reader, about(entry.id, reader.log.location):
                rows = WholeRows(reader, checkpoints)
                rows.fingerprint()
            self._digests[log], self.tails[log] = rows.digest, rows.tail
        self.live_revision = reader.log.revision
        self.backups: dict[StoredLog, Kept] = self.notes.match(entry, {log: self[log] for log in entry.backups})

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
        return self.notes.live.upgraded_from if self.notes.live else None

    @property
    def is_plain_upgrade(self) -> bool:
        """Whether the live log is still nothing but that."""
        return self.original is not None and self.notes.live is not None and self.notes.live.fingerprint == self.live

    def begins_with(self, log: StoredLog, beginning: Fingerprint) -> bool:
        """For a beginning whose size is a checkpoint."""
        return beginning == self[log] or beginning in self._digests[log].beginnings

    def contains(self, beginning: Fingerprint | None) -> bool:
        return beginning is not None and any(self.begins_with(log, beginning) for log in self._digests)
