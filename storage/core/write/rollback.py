"""Making a backup the live log again."""

from contextlib import suppress

from turnlog.backends import Change, Claim, Entry, ForkPoint, StoredLog
from turnlog.core.fingerprints import digested
from turnlog.core.history.backups import Backups, describe
from turnlog.core.manifest import LiveRecord, vanished_live_log
from turnlog.core.read import SessionReader
from turnlog.core.write.publish import publish
from turnlog.core.write.staging import Staged, fork_point
from turnlog.format.errors import REFUSALS, SessionNotFoundError, WriteConflictError, error_context
from turnlog.session import Backup


def roll_back(sessions: SessionReader, session_id: str, to: str | None, force: bool) -> Backup:
    """See `Store.rollback`."""
    backend = sessions.backend
    with backend.claim(session_id) as claim:
        entry = backend.stat(session_id)
        backups = Backups(sessions, entry)
        with error_context(session_id, entry.live.location):
            if to in (None, entry.live.name) and (vanished := _vanished(sessions, entry)):
                if not force:
                    raise vanished
                return _accept_as_live(claim, entry, backups)
            chosen = _choose(backups, to)
            restored, manifest = backups.records[chosen], backups.manifest_without(chosen)
            displaced = None
            with suppress(*REFUSALS):
                fingerprint = digested(backend, session_id).digest.fingerprint
                displaced = manifest.record_of_displaced(entry.inspection.version, fingerprint)
            if not force and (displaced is None or displaced.lineage != restored.lineage):
                doubt = "has changed since" if displaced and restored.lineage else "may have grown since"
                raise WriteConflictError(
                    f"the live log {doubt} it replaced the backup {chosen.name}",
                    hint="Roll back with force to go on: the live log is then kept as a backup",
                )
        lineage = restored.fingerprint.lineage if restored.changed or not restored.lineage else restored.lineage
        records = (*manifest.backups, displaced) if displaced else manifest.backups
        manifest = manifest.with_logs(records, LiveRecord(restored.fingerprint, lineage))
        staged = Staged(session_id, chosen, restored.fingerprint, _fork_point_of(sessions, entry, chosen))
        publish(sessions, claim, staged, labels={}, replacing=entry, manifest=manifest)
    return next(backup for backup in backups.described() if backup.name == chosen.name)


def _vanished(sessions: SessionReader, entry: Entry) -> Exception | None:
    with suppress(*REFUSALS):  # A damaged live log is a good reason to roll back.
        return vanished_live_log(sessions.backend, entry)
    return None


def _accept_as_live(claim: Claim, entry: Entry, backups: Backups) -> Backup:
    """Give up a live log that has vanished. The backup that the backend shows in its place stays where it is."""
    live, manifest = entry.live, backups.manifest.with_logs(backups.manifest.backups, None)
    claim.commit(Change.of(entry, notes=manifest.encode()))
    return describe(live, changed=False)


def _choose(backups: Backups, name: str | None) -> StoredLog:
    candidates = [log for log in backups.records if name in (None, log.name)]
    if candidates:
        return candidates[-1]
    for log, reason in backups.unreadable.items():
        if log.name == name:
            raise SessionNotFoundError(f"the backup {name} cannot be read: {reason}")
    if names := ", ".join(log.name for log in backups.records):
        raise SessionNotFoundError(f"it has no backup {name!r}, only {names}")
    raise SessionNotFoundError("it has no backup to go back to")


def _fork_point_of(sessions: SessionReader, entry: Entry, backup: StoredLog) -> ForkPoint | None:
    # Subagents are listed after the inherited part, so they cannot change its length.
    with suppress(*REFUSALS), sessions.open_log(entry, backup.name, validate=False, with_subagents=False) as log:
        if log.reader.header.is_seeded:
            log.check()
            return fork_point(log.restoration)
    return None
