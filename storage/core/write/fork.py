"""Making a new session that inherits the beginning of another."""

from collections.abc import Sequence
from contextlib import suppress

from turnlog.backends import Entry, Header
from turnlog.conversation.batch import now
from turnlog.conversation.locate import seq_of_message
from turnlog.core.attachments import Cleanup, hold_references
from turnlog.core.follow.cache import StateCache
from turnlog.core.manifest import Manifest
from turnlog.core.write.delete import delete
from turnlog.core.write.headers import new_header
from turnlog.core.write.publish import inherited_labels, publish
from turnlog.core.write.staging import stage_current
from turnlog.format.current import encode, fork_rows
from turnlog.format.errors import REFUSALS, InvalidEventError, SessionNotFoundError, WriteConflictError, error_context
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.session import Session


def fork(cache: StateCache, source_id: str, at: int | None, before: str | None, child_id: str | None) -> Session:
    """Store the source's events up to seq `at` under a new header, with what closes a turn that is open there."""
    sessions, backend = cache.sessions, cache.sessions.backend
    source = sessions.entry(source_id)
    with error_context(source_id, source.live.location):
        inherited = _inherited(cache, source, at, before)
    cwd = source.inspection.require().cwd
    header = new_header(backend.location, child_id, cwd=cwd, parent_session=source_id, is_seeded=True, created_at=now())
    own = first_own_events(header, inherited)
    with error_context(header.id, backend.location), backend.claim(header.id, creating=header) as claim:
        hold_references(backend, header.id, (event.line for event in inherited))
        staged = stage_current(sessions, claim, header, (event.line for event in (*inherited, *own)))
        latest = backend.stat(source.id)  # This refuses if the source has just been deleted, with its attachments.
        _require_unredacted(source, latest)
        publish(sessions, claim, staged, labels=inherited_labels(latest))
        location = backend.stat(header.id).live.location
    try:
        with suppress(SessionNotFoundError):  # From here on, `redact` finds the fork by itself.
            _require_unredacted(source, backend.stat(source.id))
    except WriteConflictError:
        cleanup = Cleanup(backend)
        list(delete(backend, header.id, (), cleanup))
        cleanup.finish()
        raise
    return Session(header, len(inherited), (*inherited, *own), CURRENT_VERSION, location)


def _require_unredacted(read: Entry, latest: Entry) -> None:
    if Manifest.of(read).erased.lacks_redaction_of(Manifest.of(latest).erased):
        raise WriteConflictError("it was redacted while it was being forked", hint="Fork it again", session_id=read.id)


def first_own_events(header: Header, inherited: Sequence[Event]) -> list[Event]:
    """The events that a new fork has after those that it inherits."""
    return [Event(row["type"], row["seq"], row["time"], encode(row)) for row in fork_rows(inherited, header.created_at)]


def _inherited(cache: StateCache, source: Entry, at: int | None, before: str | None) -> list[Event]:
    """The events that the fork inherits. With `at`, the source is read little further than that."""
    if at is None:
        events = _all_events(cache, source)
        return events[: _default_boundary(events) + 1 if before is None else seq_of_message(events, before)]
    if before is not None:
        raise InvalidEventError("a fork is made at a seq or before a message, not both")
    events = []
    with cache.sessions.open_log(source, None) as log:
        for event in log.events():
            events.append(event)
            # The rows of a large zstd frame come before its checksum. Where there is a position, it has passed.
            if type(at) is int and 0 <= at <= event.seq and log.reader.position is not None:
                break
    if type(at) is int and 0 <= at < len(events):
        return events[: at + 1]
    seqs = f"its seqs are 0 to {len(events) - 1}" if events else "it has no events"
    raise InvalidEventError(f"it cannot be forked at {at!r}: {seqs}")


def _all_events(cache: StateCache, source: Entry) -> list[Event]:
    """The rules skip the rows that a checkpoint covers. They see each inherited one when the fork is read back."""
    with suppress(WriteConflictError, *REFUSALS):  # A refusal is always reported by a full read.
        if state := cache.at_end_if_cheap(source):
            return list(state.events(0))
    with cache.sessions.open_log(source, None) as log:
        return list(log.events())


def _default_boundary(events: Sequence[Event]) -> int:
    return next((event.seq for event in reversed(events) if event.type == "turn/end"), len(events) - 1)
