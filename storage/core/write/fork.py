"""Making a new session that inherits the beginning of another."""

from collections.abc import Sequence

from turnlog.backends import Header
from turnlog.conversation.locate import seq_of_message
from turnlog.core.attachments import hold_references
from turnlog.core.read import SessionReader
from turnlog.core.write.publish import inherited_labels, publish
from turnlog.core.write.staging import stage_current
from turnlog.format.current import encode, fork_rows
from turnlog.format.errors import InvalidEventError, error_context
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.session import Session


def fork(sessions: SessionReader, source: Session, at: int | None, before: str | None, header: Header) -> Session:
    """Store the events of `source` up to seq `at` under a new header, with what closes a turn that is open there."""
    events, backend = source.events, sessions.backend
    if before is not None:
        with error_context(source.id, source.location):
            if at is not None:
                raise InvalidEventError("a fork is made at a seq or before a message, not both")
            at = seq_of_message(events, before) - 1
    elif at is None:
        at = _default_boundary(events)
    elif type(at) is not int or not 0 <= at < len(events):
        seqs = f"its seqs are 0 to {len(events) - 1}" if events else "it has no events"
        raise InvalidEventError(
            f"it cannot be forked at {at!r}: {seqs}", session_id=source.id, location=source.location
        )
    inherited = events[: at + 1]
    own = first_own_events(header, inherited)
    labels = inherited_labels(backend.stat(source.id))
    with error_context(header.id, backend.location), backend.claim(header.id, creating=header) as claim:
        if hold_references(backend, header.id, (event.line for event in inherited)):
            backend.stat(source.id)  # Refuse if they are missing because the parent has just been deleted.
        staged = stage_current(sessions, claim, header, (event.line for event in (*inherited, *own)))
        publish(sessions, claim, staged, labels=labels)
        location = backend.stat(header.id).live.location
    return Session(header, len(inherited), (*inherited, *own), CURRENT_VERSION, location)


def first_own_events(header: Header, inherited: Sequence[Event]) -> list[Event]:
    """The events that a new fork has after those that it inherits."""
    return [Event(row["type"], row["seq"], row["time"], encode(row)) for row in fork_rows(inherited, header.created_at)]


def _default_boundary(events: Sequence[Event]) -> int:
    return next((event.seq for event in reversed(events) if event.type == "turn/end"), len(events) - 1)
