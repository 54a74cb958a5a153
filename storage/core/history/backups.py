"""The logs that a session's live one has replaced: listing them, going back to one, and freeing them."""

from contextlib import suppress

import msgspec

from turnlog.backends import Backend, Change, Entry, ForkPoint, StoredLog
from turnlog.core.history.fingerprints import WholeRows, fingerprint_of
from turnlog.core.history.manifest import BackupRecord, LiveRecord, Manifest
from turnlog.core.read import REFUSALS, ChildIds, SessionReader
from turnlog.core.staging import fork_point
from turnlog.format.errors import CorruptLogError, SessionNotFoundError, WriteConflictError, error_context


class Backup(msgspec.Struct, frozen=True):
    name: str  # What `rollback` takes.
    version: int | None
    location: str
    size: int  # Bytes in storage.
    modified: float  # Seconds since the epoch.
    changed: bool  # Written to since it was replaced: it holds events that the live log lacks.
    reason: str | None = None  # Why it cannot be read.

    @property
    def concern(self) -> str | None:
        if self.reason:
            return f"the backup {self.name} cannot be read ({self.reason})"
        return f"the backup {self.name} has changed since it was replaced" if self.changed else None


class Backups:
    """A session's backups, each read through and compared with what was recorded of it."""

    def __init__(self, backend: Backend, entry: Entry) -> None:
        self.unreadable: dict[StoredLog, str] = {}
        fingerprints = {}
        for log in entry.backups:
            try:
                fingerprints[log] = fingerprint_of(backend, entry.id, log.name)
            except REFUSALS as error:
                self.unreadable[log] = error.reason
        stored = Manifest.of(entry)
        self.records: dict[StoredLog, BackupRecord] = stored.match(entry, fingerprints)
        # Writing these back keeps a verdict that rests on modification times from being lost when those change.
        self.notes = msgspec.structs.replace(stored, backups=tuple(self.records.values()))

    def described(self) -> list[Backup]:
        states = [(log, False, reason) for log, reason in self.unreadable.items()]
        return [
            Backup(log.name, log.version, log.location, log.size, log.modified, changed, reason)
            for log, changed, reason in [*states, *((log, kept.changed, None) for log, kept in self.records.items())]
        ]

    def notes_without(self, *gone: StoredLog) -> Manifest:
        remaining = tuple(kept for log, kept in self.records.items() if log not in gone)
        return Manifest(remaining, self.notes.live)


def roll_back(logs: SessionReader, session_id: str, to: str | None, force: bool) -> Backup:
    backend = logs.backend
    with backend.claim(session_id) as claim:
        entry = backend.stat(session_id)
        backups = Backups(backend, entry)
        with error_context(session_id, entry.live.location):
            chosen = _choose(backups, to)
            restored, notes = backups.records[chosen], backups.notes_without(chosen)
            displaced = None
            with suppress(*REFUSALS):
                displaced = notes.displacing(entry.inspection.version, fingerprint_of(backend, session_id))
            if not force and (displaced is None or displaced.lineage != restored.lineage):
                doubt = "has changed since" if displaced and restored.lineage else "may have grown since"
                raise WriteConflictError(
                    f"the live log {doubt} it replaced the backup {chosen.name}. "
                    "Roll back with force to go on: the live log is then kept as a backup"
                )
        lineage = restored.fingerprint.lineage if restored.changed or not restored.lineage else restored.lineage
        notes = Manifest((*notes.backups, *filter(None, [displaced])), LiveRecord(restored.fingerprint, lineage))
        fork = _fork_point_of(logs, session_id, chosen)
        claim.commit(Change(expected=entry.live.revision, live=chosen, fork=fork, notes=notes.encode()))
    return next(backup for backup in backups.described() if backup.name == chosen.name)


def _choose(backups: Backups, name: str | None) -> StoredLog:
    candidates = [log for log in backups.records if name in (None, log.name)]
    if candidates:
        return candidates[-1]
    for log, reason in backups.unreadable.items():
        if log.name == name:
            raise SessionNotFoundError(f"the backup {name} cannot be read: {reason}")
    names = ", ".join(log.name for log in backups.records)
    raise SessionNotFoundError(
        f"it has no backup {name!r}, only {names}" if names else "it has no backup to go back to"
    )


def _fork_point_of(logs: SessionReader, session_id: str, backup: StoredLog) -> ForkPoint | None:
    # Subagents are listed after the cut, so they cannot move it.
    with suppress(*REFUSALS), logs.open(session_id, (), backup=backup.name, validate=False) as log:
        if log.reader.header.is_seeded:
            log.restoration.check(log.reader.blocks())
            return fork_point(log.restoration)
    return None


def free_backups(logs: SessionReader, session_id: str, child_ids: ChildIds, *, dry_run: bool = False) -> list[Backup]:
    """Destroy the backups that nobody has written to, once the live log has been read through.

    Returns those that remain.
    """
    entry = logs.entry(session_id)
    placed = Manifest.of(entry).live
    with logs.open(session_id, child_ids) as log:
        rows = WholeRows(log.reader, [placed.fingerprint.size] if placed else [])
        log.restoration.check(rows)
        # A log that has lost its end is still valid, and then the backups are all that is left of those rows.
        if placed and placed.fingerprint not in rows.digest.beginnings:
            if log.reader.log.revision != entry.live.revision:  # The records may be those of the log before.
                raise WriteConflictError("another writer has changed it meanwhile", hint="Try again")
            raise CorruptLogError(
                "the live log has been cut short or rewritten since it replaced its backup, so the backups are kept. "
                "Compare them with it, and roll back if events are missing"
            )
    backups = Backups(logs.backend, entry)
    spare = [stored for stored, kept in backups.records.items() if not kept.changed]
    if spare and not dry_run:
        notes = backups.notes_without(*spare).encode()
        with logs.backend.claim(session_id) as claim:
            claim.commit(Change(expected=entry.live.revision, drop=tuple(spare), fork=entry.fork, notes=notes))
    freed = {stored.name for stored in spare}
    return [backup for backup in backups.described() if backup.name not in freed]
