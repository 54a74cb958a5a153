"""The messages that the model sees."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from turnlog.format import jsontext
from turnlog.format.event import Event
from turnlog.format.shapes import Scope, objects_in
from turnlog.format.v4.event_types import SURFACE_TYPES
from turnlog.format.v4.surface import Surface
from turnlog.format.v4.validator import check_alone


class _Holder(msgspec.Struct, gc=False):
    message: Any


class _HolderRow(msgspec.Struct, gc=False):
    data: _Holder


_decode_message_only = msgspec.json.Decoder(_HolderRow).decode


def visible_messages(events: Sequence[Event], surface: Surface) -> Iterator[dict[str, Any]]:
    for seq in surface:
        event = events[seq]
        message = event.data if event.type == "user/message" else _message_of(event.line)
        if seq in surface.offloaded:
            images = [block for block in objects_in(message["content"]) if block.get("type") == "image"]
            for index in surface.offloaded[seq]:
                images[index]["offloaded"] = True
        if message["content"] or event.type in ("user/message", "tool/result"):
            yield message


def surface_of(events: Iterable[Event]) -> Surface:
    """For events that no `Validator` has seen. Raises `Violation` if the messages themselves break a rule."""
    surface, scope = Surface(), Scope()
    for event in events:
        if event.type in SURFACE_TYPES or event.type == "image/offload":
            row = jsontext.loads(event.line)
            check_alone(row, scope)
            (surface.place if event.type in SURFACE_TYPES else surface.offload)(row)
    return surface


def _message_of(line: bytes) -> Any:
    try:
        return _decode_message_only(line).data.message  # Leaves the stream's tokens unbuilt.
    except ValueError:
        return jsontext.loads(line)["data"]["message"]
