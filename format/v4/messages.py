"""The messages that the model sees."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from turnlog.format import jsontext
from turnlog.format.event import Event
from turnlog.format.rows import Row
from turnlog.format.shapes import Scope, objects_in
from turnlog.format.v4.codec import parse_abridged
from turnlog.format.v4.event_types import SURFACE_TYPES
from turnlog.format.v4.surface import Surface
from turnlog.format.v4.validator import check_alone


def visible_messages(events: Sequence[Event], surface: Surface) -> Iterator[dict[str, Any]]:
    """What reading has already decoded goes to the first caller. Later ones get theirs from the events' lines."""
    decoded = surface.messages or {}
    for seq in surface:
        event = events[seq]
        message = decoded.pop(seq, None) or _message_of(event)
        if _prepare(event.type, message, surface.offloaded.get(seq, ())):
            yield message


def may_be_message(line: bytes) -> bool:
    """A quick test that saves parsing most other rows. A message has `surfaceOp`, though JSON could escape the name."""
    return line.rfind(b"surfaceOp") >= 0 or b"\\u" in line


def message_for_model(row: Row, offloaded: Collection[int]) -> dict[str, Any] | None:
    """A visible row's message, with those images marked as offloaded. None if it is one that the model is not sent."""
    message: dict[str, Any] = row["data"] if row["type"] == "user/message" else row["data"]["message"]
    return message if _prepare(row["type"], message, offloaded) else None


def _prepare(kind: str, message: dict[str, Any], offloaded: Collection[int]) -> bool:
    """Mark the offloaded images, and return whether the model is sent the message."""
    if offloaded:
        images = [block for block in objects_in(message["content"]) if block.get("type") == "image"]
        for index in offloaded:
            images[index]["offloaded"] = True
    return bool(message["content"]) or kind in ("user/message", "tool/result")


def surface_of(events: Iterable[Event]) -> Surface:
    """For events that no `Validator` has seen. Raises `Violation` if the messages themselves break a rule."""
    surface, scope = Surface(), Scope()
    for event in events:
        if event.type in SURFACE_TYPES or event.type == "image/offload":
            row = jsontext.loads(event.line)
            check_alone(row, scope)
            (surface.place if event.type in SURFACE_TYPES else surface.offload)(row)
    return surface


def _message_of(event: Event) -> Any:
    data = parse_abridged(event.line)["data"]
    return data if event.type == "user/message" else data["message"]
