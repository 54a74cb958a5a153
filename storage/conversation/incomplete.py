"""Answers that have not become a message: an attempt that failed, or the pieces of a live stream."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from turnlog.conversation import build
from turnlog.conversation.types import Block, Message
from turnlog.format.current import PIECE, parse_abridged
from turnlog.format.event import Event
from turnlog.format.shapes import is_text, member, objects_in

ATTEMPT = "assistant/attempt"


def answer_id(event: Event) -> str | None:
    """The id of the answer of which this event is a piece, the failed end or the whole. None for any other event."""
    if event.type == "assistant/message":
        found = member(parse_abridged(event.line), "data", "message", "id")
    elif event.type in (PIECE, ATTEMPT):
        found = member(event.data, "messageId")
    else:
        return None
    return found if is_text(found) else f"{event.seq}.0"  # The harness gives an attempt no id.


def incomplete_answer(events: Sequence[Event]) -> Message | None:
    """The text and the reasoning in an attempt, or in the pieces of one answer. None if there is neither.

    Tool calls are left out, because they never ran.
    """
    payloads = [event.data for event in events]
    texts: dict[tuple[str, str], list[str]] = {}
    for payload in payloads:
        for index, kind, pieces, is_whole in _texts_in(member(payload, "stream")):
            known = texts.setdefault((str(index), kind), [])
            known[0 if is_whole else len(known) :] = [piece for piece in pieces if isinstance(piece, str)]
    blocks = [{"type": kind, "text": text} for (_, kind), pieces in texts.items() if (text := "".join(pieces))]
    if not blocks:
        return None
    names = [member(payloads[0], key) for key in ("provider", "model")]
    provider, model = (name if is_text(name) else build.UNKNOWN for name in names)
    return build.assistant_message(str(answer_id(events[0])), cast(list[Block], blocks), provider, model)


def _texts_in(stream: Any) -> Iterator[tuple[Any, str, list[Any], bool]]:
    """For each record with text: its block's index and type, its pieces, and whether they are the whole block."""
    for record in objects_in(stream):
        match record.get("chunk", record):
            case {"type": "text-chunks" | "reasoning-chunks" as kind, "index": index, "texts": list(pieces)}:
                yield index, kind.removesuffix("-chunks"), pieces, False
            case {"type": "text-delta" | "reasoning-delta" as kind, "index": index, "text": piece}:
                yield index, kind.removesuffix("-delta"), [piece], False
            case {"type": "block-end", "index": index, "block": {"type": "text" | "reasoning" as kind, "text": text}}:
                yield index, kind, [text], True
