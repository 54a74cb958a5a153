"""Replacing a session's live log with a v4 one, in one step and keeping the original."""

from collections.abc import Sequence

import msgspec

from turnlog.backends import Change, Claim, Entry, StoredLog
from turnlog.core.history.backups import Backups
from turnlog.core.history.fingerprints import Fingerprint, WholeRows
from turnlog.core.read import ChildIds, OpenLog, SessionReader
from turnlog.core.staging import Staged, stage_v4
from turnlog.format.chain import CHAIN
from turnlog.format.errors import WriteConflictError
from turnlog.format.header import CURRENT_VERSION


def upgrade(logs: SessionReader, session_id: str, child_ids: ChildIds = None, *, dry_run: bool = False) -> bool:
    """Whether the log needed it: it is old, or is v4 in a form that the harness would refuse."""
    is_old = logs.entry(session_id).inspection.version != CURRENT_VERSION
    if dry_run or not is_old:
        log = logs.check(session_id, child_ids)
        if dry_run or not needs_rewriting(log):
            return needs_rewriting(log)
    with logs.backend.claim(session_id) as claim:
        if is_old and logs.entry(session_id).inspection.version == CURRENT_VERSION:
            return False  # Someone else has just done it.
        rewrite(logs, claim, session_id, child_ids)
    return True


def needs_rewriting(log: OpenLog) -> bool:
    codec = log.restoration.codec
    return bool(codec.version < CURRENT_VERSION or codec.debris_bytes or log.departures)


def rewrite(
    logs: SessionReader, claim: Claim, session_id: str, child_ids: ChildIds = None, cwd: str | None = None
) -> Staged:
    """Store the session as the v4 events that it reads as, in another project if `cwd` is given."""
    entry = logs.entry(session_id)
    with logs.open(session_id, child_ids) as log:
        header = msgspec.structs.replace(log.restoration.header, cwd=cwd or log.restoration.header.cwd)
        original = WholeRows(log.reader)
        staged = stage_v4(claim, header, (event.line for event in log.restoration.events(original)), logs.event_types)
        if CHAIN.needs_children(log.reader.header.version):
            require_same_children(logs, session_id, child_ids, log.children)
        replace_live(logs, claim, entry, log.reader.log, original.digest.fingerprint, staged, is_upgrade=cwd is None)
    return staged


def require_same_children(logs: SessionReader, session_id: str, child_ids: ChildIds, before: Sequence[Entry]) -> None:
    now = logs.children(session_id, child_ids)
    if {(child.id, child.live.revision) for child in before} != {(child.id, child.live.revision) for child in now}:
        raise WriteConflictError("its subagents changed while it was being converted. Try again once they are done")


def require_same_log(entry: Entry, opened: StoredLog) -> None:
    """Where there is no lock, a rival may get in between lookup and opening, which makes the entry's records stale."""
    if entry.live.revision != opened.revision:
        raise WriteConflictError("another writer has changed it meanwhile. Try again")


def replace_live(
    logs: SessionReader,
    claim: Claim,
    entry: Entry,
    original: StoredLog,
    fingerprint: Fingerprint,
    staged: Staged,
    *,
    is_upgrade: bool = False,
) -> None:
    """`original` is the live log as it was read, and the commit fails if it has changed since."""
    require_same_log(entry, original)
    notes = Backups(logs.backend, entry).notes
    displaced = notes.displacing(entry.inspection.version, fingerprint)
    notes = notes.replaced(displaced, staged.fingerprint, is_upgrade=is_upgrade)
    claim.commit(Change(expected=original.revision, live=staged.log, fork=staged.fork, notes=notes.encode()))
