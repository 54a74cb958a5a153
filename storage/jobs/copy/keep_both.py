"""Resolving a session that has diverged: the source's side becomes a fork of it in the target."""

import hashlib
from collections.abc import Sequence
from itertools import count

from turnlog.backends import Entry, Header
from turnlog.core.erase.compare import Side
from turnlog.core.fingerprints import Fingerprint, digested
from turnlog.core.manifest import Manifest
from turnlog.core.read import SessionReader
from turnlog.core.write.fork import first_own_events
from turnlog.core.write.publish import inherited_labels, parents_labels, publish
from turnlog.core.write.staging import stage_current
from turnlog.format import jsontext
from turnlog.format.attachments import find_references
from turnlog.format.errors import SessionNotFoundError
from turnlog.format.event import Event
from turnlog.jobs.copy.attachments import AttachmentTransfer
from turnlog.jobs.copy.decide import Options
from turnlog.jobs.copy.erasures import has_redacted_text, not_copied
from turnlog.report import Outcome
from turnlog.session import Session

_LONGEST_STEM = 200  # A folder's name has 255 characters at most.


def keep_both(source: SessionReader, target: SessionReader, session_id: str, options: Options) -> Outcome:
    """The target's own session is left as it is. The fork's id follows from the event at which the two part."""
    source_side, target_side = source.read(session_id), target.read(session_id)
    parting = _shared_length(source_side.events, target_side.events)
    if parting >= _conversation_length(source_side):
        return Outcome(session_id, "ahead")
    event = source_side.events[parting]
    stem = f"{session_id[:_LONGEST_STEM]}-fork-{hashlib.sha256(jsontext.dumps(event.to_dict())).hexdigest()[:8]}"
    for fork_id in (stem if number == 1 else f"{stem}-{number}" for number in count(1)):
        try:
            entry, fork = target.entry(fork_id), target.read(fork_id)
        except SessionNotFoundError:
            entry = None
            break
        if entry and has_redacted_text(Side(source, source.entry(session_id)), Side(target, entry)):
            return not_copied(session_id, fork_id)
        shared = _shared_length(source_side.events, fork.events)
        if shared == len(source_side.events):
            return _store_attachments(source, target, source_side, fork_id, options, "unchanged")
        # A fork that nobody has continued holds nothing of its own, so it can follow the source as that grows.
        if fork.header.parent_session == session_id and shared >= _conversation_length(fork):
            break
    header = Header(
        id=fork_id, created_at=event.time, cwd=source_side.header.cwd, parent_session=session_id, is_seeded=True
    )
    if options.dry_run:
        return _store_attachments(source, target, source_side, fork_id, options, "forked")
    lines = [event.line for event in (*source_side.events, *first_own_events(header, source_side.events))]
    labels = parents_labels(target, header) | inherited_labels(source.entry(session_id))
    with target.backend.claim(fork_id, creating=None if entry else header) as claim:
        outcome = _store_attachments(source, target, source_side, fork_id, options, "forked")
        staged = stage_current(target, claim, header, lines)
        manifest = _manifest_after(target, entry, staged.fingerprint) if entry else None
        labels = {key: value for key, value in labels.items() if not entry or key not in entry.labels}
        publish(target, claim, staged, labels=labels, replacing=entry, manifest=manifest, discard_displaced=bool(entry))
    return outcome


def _store_attachments(
    source: SessionReader, target: SessionReader, source_side: Session, fork_id: str, options: Options, status: str
) -> Outcome:
    """Give the target the fork's attachments, and return the session's outcome."""
    refs = [ref for event in source_side.events for ref in find_references(event.line)]
    transfer = AttachmentTransfer(source.backend, target.backend, fork_id, options)
    transfer.bring(refs, known=set(refs) if status == "unchanged" else ())
    reason = f"the two sides differ, so the source's is kept as the session {fork_id!r}"
    if transfer.shortfall:
        return Outcome(source_side.id, "incomplete", f"{reason}, but {transfer.shortfall}")
    if status == "unchanged":
        return Outcome(source_side.id, "updated" if transfer.sent else status)
    return Outcome(source_side.id, status, reason)


def _shared_length(first: Sequence[Event], second: Sequence[Event]) -> int:
    pairs = zip(first, second, strict=False)
    return next((seq for seq, (one, other) in enumerate(pairs) if one != other), min(len(first), len(second)))


def _conversation_length(session: Session) -> int:
    """How many events it has, not counting those that forking added if nothing has followed them."""
    inherited, own = session.events[: session.seed_length], session.events[session.seed_length :]
    is_untouched_fork = session.header.is_seeded and list(own) == first_own_events(session.header, inherited)
    return len(inherited) if is_untouched_fork else len(session.events)


def _manifest_after(target: SessionReader, entry: Entry, successor: Fingerprint) -> Manifest:
    """It records that the new log replaced the old, so that copies of the fork follow it too."""
    manifest, fingerprint = Manifest.of(entry), digested(target.backend, entry.id).digest.fingerprint
    displaced = manifest.record_of_displaced(entry.inspection.version, fingerprint)
    return manifest.with_logs(manifest.backups, manifest.after_replacing(displaced, successor, is_upgrade=False).live)
