"""Making sure that a store has a session's attachments before it has the rows that refer to them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from turnlog.backends import Backend, Entry, StoredLog, WritableAttachments
from turnlog.backends.attachments import not_stored
from turnlog.core.attachments.content import (
    find_fault,
    pending_holder,
    put_or_free,
    read_checked,
    require_writable,
    spooled,
)
from turnlog.format.attachments import AttachmentRef, find_references
from turnlog.format.errors import REFUSALS, AttachmentNotFoundError, BackendError


class Carried(NamedTuple):
    """What `carry` did with the attachments that the target lacked."""

    sent: list[AttachmentRef]
    missing: list[AttachmentRef]  # The source lacks these too.


def references_of(backend: Backend, entry: Entry, logs: Iterable[StoredLog]) -> Iterator[AttachmentRef]:
    """What some of a session's logs refer to, with repeats. Rows are searched, and not checked."""
    for log in logs:
        with backend.read(entry.id, backup=None if log is entry.live else log.name) as reader:
            for block in reader.blocks():
                yield from find_references(block)
            yield from find_references(reader.torn_tail)  # Its writer may be about to finish it.


def hold_references(backend: Backend, session_id: str, rows: Iterable[bytes]) -> list[AttachmentRef]:
    """Hold what these rows refer to, before they are written. Returns the attachments that the store lacks."""
    refs = {ref: None for block in rows for ref in find_references(block)}
    if not refs or not isinstance(attachments := backend.attachments, WritableAttachments):
        return list(refs)
    # An object store also asks for a content that another session's delete has condemned, but can still read it.
    missing = carry(backend, backend, session_id, refs).missing
    digests = {ref.digest for ref in refs}
    if pending := [hold for hold in attachments.holds(pending_holder(session_id)) if hold.digest in digests]:
        attachments.release(pending, keep=digests)
    return missing


def carry(
    source: Backend, target: Backend, session_id: str, refs: Collection[AttachmentRef], *, recheck: bool = False
) -> Carried:
    """Hold attachments for a session in the target, and store those that it lacks.

    Raises `CorruptLogError` if one is damaged in the source. With `recheck`, those that the target has are read too,
    and replaced if they are damaged.
    """
    if not refs:
        return Carried([], [])
    attachments = require_writable(target)
    lacking = attachments.hold(session_id, refs)
    if recheck:
        lacking += [ref for ref in set(refs).difference(lacking) if find_fault(target, ref)]
    carried = Carried([], [])
    for ref in lacking:
        try:
            with spooled(read_checked(source, ref)) as content:
                put_or_free(attachments, session_id, ref, content)
        except AttachmentNotFoundError:
            carried.missing.append(ref)
            continue
        if fault := find_fault(target, ref):
            raise BackendError(f"what was just written does not read back the same: {fault}", hint="Check the storage")
        carried.sent.append(ref)
    return carried


def fetch(source: Backend, target: Backend, session_id: str, rows: bytes, *, only_missing: bool) -> list[str]:
    """Carry what these rows refer to, as far as that can be done. Returns what is wrong with the rest."""
    faults, refs = [], list(find_references(rows))
    attachments = target.attachments
    holds = (
        attachments.holds(session_id) if refs and only_missing and isinstance(attachments, WritableAttachments) else ()
    )
    held = {hold.digest for hold in holds}
    for ref in refs:
        if not isinstance(attachments, WritableAttachments):
            faults.append(f"{ref} is left out, since {target.location} keeps no attachments")
        elif not (ref.digest in held and is_stored(target, ref)):
            try:
                faults += (not_stored(missing).finding for missing in carry(source, target, session_id, [ref]).missing)
            except REFUSALS as error:
                faults.append(error.finding)
    return faults


def is_stored(backend: Backend, ref: AttachmentRef) -> bool:
    """Unlike `Attachments.stored`, it asks for a file under the very name that the reference has."""
    try:
        with closing(require_writable(backend).read(ref)) as chunks:
            next(chunks, None)
    except AttachmentNotFoundError:
        return False
    return True
