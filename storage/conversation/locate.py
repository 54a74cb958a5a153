"""Finding the event that holds a message, for `Store.fork(before=...)`."""

from collections.abc import Sequence

from turnlog.conversation.incomplete import ATTEMPT, answer_id
from turnlog.conversation.items import ItemMapping, added_items
from turnlog.conversation.mappings import mapping_among
from turnlog.format.current import PIECE, SURFACE_TYPES, parse_abridged
from turnlog.format.errors import InvalidEventError
from turnlog.format.event import Event
from turnlog.format.jsontext import quote


def seq_of_message(events: Sequence[Event], message_id: str) -> int:
    """The seq of the event that added the message, or its first piece. The message need not be visible any more."""
    seq = _seq_among_turns(events, message_id)
    if seq is None and (mapping := mapping_among(event.type for event in events)):
        seq = _seq_among_items(events, mapping, message_id)
    if seq is None:
        raise InvalidEventError(f"it has no message with the id {quote(message_id)}")
    return seq


def _seq_among_turns(events: Sequence[Event], message_id: str) -> int | None:
    found, has_original = None, False
    for event in reversed(events):
        if event.type in (PIECE, ATTEMPT) and answer_id(event) == message_id:
            found, has_original = event.seq, True
        elif has_original and event.type == "turn/start":
            break
        elif not has_original and event.type in SURFACE_TYPES:
            row = parse_abridged(event.line)
            message = row["data"] if event.type == "user/message" else row["data"]["message"]
            if message["id"] == message_id:
                # A replacement may keep the id of what it shortens.
                found, has_original = event.seq, row["surfaceOp"] == "append"
    return found


def _seq_among_items(events: Sequence[Event], mapping: ItemMapping, message_id: str) -> int | None:
    for event in reversed(events):
        if event.type in mapping.event_types:
            items = added_items(event, mapping.edit(event))
            ids = [message["id"] for item in items for message in mapping.to_messages(item)]
            if ids[:1] == [message_id]:
                return event.seq
            if message_id in ids:
                raise InvalidEventError(
                    f"the {mapping.name} stored the message {quote(message_id)} in one event with earlier ones",
                    hint=f"Fork before {quote(ids[0])}, the first of them",
                )
    return None
