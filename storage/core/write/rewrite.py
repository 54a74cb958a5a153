"""Replacing a session's live log with one in the current format, in one step and keeping the original."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from turnlog.backends import Claim, Entry, StoredLog
from turnlog.core.fingerprints import WholeRows
from turnlog.core.follow.cache import load_checkpoint, read_through
from turnlog.core.follow.state import LogState
from turnlog.core.history.backups import Backups
from turnlog.core.read import SessionReader
from turnlog.core.write.publish import publish
from turnlog.core.write.staging import Staged, stage_current
from turnlog.format.chain import CHAIN
from turnlog.format.errors import SessionLockedError, WriteConflictError
from turnlog.format.header import CURRENT_VERSION


def upgrade(sessions: SessionReader, session_id: str, *, dry_run: bool = False) -> bool:
    """Rewrite a log that is old, or is in a form that the harness would refuse. Returns whether it needed that.

    Any other log gets a checkpoint if it lacks one.
    """
    if dry_run:
        return sessions.check(session_id).needs_rewriting
    sessions.finish_interrupted_change(session_id)
    entry = sessions.entry(session_id)
    is_old = entry.inspection.version != CURRENT_VERSION
    if not is_old and not (state := read_through(sessions, entry)).needs_rewriting:
        _add_checkpoint(sessions, entry, state)
        return False
    with sessions.backend.claim(session_id) as claim:
        if is_old and sessions.entry(session_id).inspection.version == CURRENT_VERSION:
            return False  # Someone else has just done it.
        rewrite(sessions, claim, session_id)
    return True


def _add_checkpoint(sessions: SessionReader, entry: Entry, state: LogState) -> None:
    lacks_checkpoint = state.is_checkpoint_due and (load_checkpoint(sessions, entry) or state).is_checkpoint_due
    index = sessions.backend.index
    if state.is_appendable and (lacks_checkpoint or (index and index.keeps_last_active and entry.last_active is None)):
        # A session that is in use gets one from its writer.
        with suppress(SessionLockedError), sessions.backend.claim(entry.id) as claim:
            state.save(claim)


def rewrite(sessions: SessionReader, claim: Claim, session_id: str, cwd: str | None = None) -> LogState:
    """Store the session as the events that it reads as, in another project if `cwd` is given."""
    entry = sessions.entry(session_id)
    with sessions.open_log(entry, None) as log:
        header = msgspec.structs.replace(log.restoration.header, cwd=cwd or log.restoration.header.cwd)
        original = WholeRows(log.reader)
        lines = (event.line for event in log.restoration.events(original))
        staged = stage_current(sessions, claim, header, lines)
    # The original is closed by now, since Windows does not rename a file that is open.
    if CHAIN.needs_children(log.reader.header.version):
        require_same_children(sessions, entry, log.children)
    replace_live(sessions, claim, entry, original, staged, is_upgrade=cwd is None)
    return staged.state


def replace_live(
    sessions: SessionReader,
    claim: Claim,
    entry: Entry,
    original: WholeRows,
    staged: Staged,
    *,
    is_upgrade: bool = False,
) -> None:
    """Commit a staged log in place of `original`, the live log as it was read. Fails if that has changed since."""
    require_same_log(entry, original.reader.log)
    manifest = Backups(sessions, entry).manifest
    displaced = manifest.record_of_displaced(entry.inspection.version, original.digest.fingerprint)
    manifest = manifest.after_replacing(displaced, staged.fingerprint, is_upgrade=is_upgrade)
    tails = [original.tail] if original.tail else []
    publish(sessions, claim, staged, labels={}, replacing=entry, manifest=manifest, tails=tails)


def require_same_children(sessions: SessionReader, entry: Entry, before: Sequence[Entry]) -> None:
    """Refuse a conversion whose evidence about subagents is out of date."""
    now = sessions.children(entry)
    if {(child.id, child.live.revision) for child in before} != {(child.id, child.live.revision) for child in now}:
        raise WriteConflictError(
            "its subagents changed while it was being converted", hint="Try again once they are done"
        )


def require_same_log(entry: Entry, opened: StoredLog) -> None:
    """Refuse an entry that is older than the log that was opened. Where there is no lock, a rival can cause that."""
    if entry.live.revision != opened.revision:
        raise WriteConflictError("another writer has changed it meanwhile", hint="Try again")
