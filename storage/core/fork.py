"""A new session that inherits the beginning of another."""

from collections.abc import Sequence

from turnlog.backends import Header
from turnlog.conversation.locate import seq_of_message
from turnlog.core.read import SessionReader
from turnlog.core.staging import create_session
from turnlog.format import jsontext
from turnlog.format.current import Validator, encode, fork_rows
from turnlog.format.errors import InvalidEventError, error_context
from turnlog.format.event import Event
from turnlog.session import Session


def fork(logs: SessionReader, source: Session, at: int | None, header: Header, before: str | None = None) -> None:
    events = source.events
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
    lines = [event.line for event in events[: at + 1]]
    inherited = Validator(header, logs.event_types)
    for line in lines:
        inherited.check(jsontext.loads(line))
    lines += map(encode, fork_rows(inherited))
    with error_context(header.id, logs.backend.location), logs.backend.claim(header.id, creating=header) as claim:
        create_session(claim, header, lines, logs.event_types)


def _default_boundary(events: Sequence[Event]) -> int:
    return next((event.seq for event in reversed(events) if event.type == "turn/end"), len(events) - 1)
