"""Destroying the backups that a session can spare, or those that the user names."""

from collections.abc import Collection

import msgspec

from turnlog.backends import Change, Entry, StoredLog
from turnlog.core.attachments import Cleanup
from turnlog.core.fingerprints import WholeRows
from turnlog.core.history.backups import Backups, irreplaceable
from turnlog.core.manifest import Manifest
from turnlog.core.read import SessionReader
from turnlog.format.errors import CorruptLogError, SessionNotFoundError, WriteConflictError


class Freeing(msgspec.Struct, frozen=True):
    """What freeing a session's backups comes to."""

    freed: list[StoredLog]
    kept: list[str]  # For each backup that could not be spared, why.


def free_backups(
    sessions: SessionReader,
    session_id: str,
    names: Collection[str],
    cleanup: Cleanup,
    *,
    dry_run: bool,
) -> Freeing:
    """Destroy the named backups, or without names those whose events are all in the live log."""
    entry = sessions.entry(session_id)
    if unknown := set(names) - {log.name for log in entry.backups}:
        raise SessionNotFoundError(f"it has no backup {min(unknown)!r}")
    if not _live_log_begins_as_recorded(sessions, entry) and not names:
        # A log that has lost its end is still valid, and then the backups are all that is left of those rows.
        raise CorruptLogError(
            "the live log has been cut short or rewritten since it replaced its backup, so the backups are kept",
            hint="Compare them with it, and roll back if events are missing",
        )

    backups = Backups(sessions, entry)
    if names:
        freeing = Freeing([log for log in entry.backups if log.name in names], [])
    else:
        freeing = _spare(sessions, entry, backups)
    if freeing.freed and not dry_run:
        change = Change(
            expected=entry.live.revision,
            drop=tuple(freeing.freed),
            # A torn tail is in no other log, so it goes only with a backup that was named.
            tails=() if names else tuple(filter(None, map(backups.tails.get, freeing.freed))),
            fork=entry.fork,
            notes=backups.manifest_without(*freeing.freed).encode(),
        )
        with sessions.backend.claim(session_id) as claim, cleanup.deleting(session_id, freeing.freed):
            claim.commit(change)
    return freeing


def _live_log_begins_as_recorded(sessions: SessionReader, entry: Entry) -> bool:
    """Read the live log through with every rule on, and compare its beginning with the manifest's record."""
    recorded = Manifest.of(entry).live
    with sessions.open_log(entry, None) as log:
        rows = WholeRows(log.reader, [recorded.fingerprint.size] if recorded else [])
        log.restoration.check(rows)
        if log.reader.log.revision != entry.live.revision:
            raise WriteConflictError("it has changed meanwhile", hint="Try again")
    return recorded is None or recorded.fingerprint in rows.digest.prefixes


def _spare(sessions: SessionReader, entry: Entry, backups: Backups) -> Freeing:
    recorded = backups.manifest.live
    needed = irreplaceable(sessions, entry, backups.records, recorded.lineage if recorded else None)
    needed_names = {log.name for log in needed}
    kept = [
        backup.concern or f"the backup {backup.name} has events that the live log lacks"
        for backup in backups.described()
        if backup.reason or backup.name in needed_names
    ]
    return Freeing([log for log in backups.records if log not in needed], kept)
