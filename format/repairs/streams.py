"""An answer's stream repeats its tool calls in pieces. This finds them, and fills in their blank ids and names."""

from collections import defaultdict
from typing import Any

from turnlog.format.jsontext import quote
from turnlog.format.repairs.log import CHUNKS, Item, Log
from turnlog.format.shapes import is_text, member, objects_in

Piece = dict[str, Any]


def abandoned_streams(log: Log) -> None:
    """Give an id to calls that were streamed and reached no message, because the answer failed or was cut off."""
    for item in log.of_kind(CHUNKS, "assistant/attempt", "assistant/message") if log.version < 3 else ():
        for index, pieces in call_pieces(item).items():
            if any(_needs_an_id(piece) for piece in pieces):
                call_id = first_text(pieces, "id") or f"call-{item.fault_seq}-{index}"
                for piece in pieces:
                    piece["id"] = call_id
                fill_in(pieces)
                log.report("empty-call-id", item, "a streamed tool call has no id", f"call it {quote(call_id)}")


def call_pieces(item: Item) -> dict[int, list[Piece]]:
    """The deltas and the finished block of each tool call in an answer's stream, by block index."""
    found: defaultdict[int, list[Piece]] = defaultdict(list)
    stored = [(row["type"], row["data"]) for stretch in (item, *item.chunks) for row in stretch.rows]
    for kind, record in stored or [(each.get("type"), each) for each in objects_in(item.data.get("stream"))]:
        if kind != "tool-call-chunks":
            record = record.get("chunk")
            kind = member(record, "type")
        if type(index := member(record, "index")) is not int:
            continue
        if kind in ("tool-call-chunks", "tool-call-delta"):
            found[index].append(record)
        elif kind == "block-end" and member(record, "block", "type") == "tool-call":
            found[index].append(record["block"])
    return found


def fill_in(pieces: list[Piece]) -> bool:
    """Give every piece of one call the id and name that some piece has. Returns whether any lacked them."""
    call_id, name = first_text(pieces, "id"), first_text(pieces, "name")
    lacks_id = any(_needs_an_id(piece) for piece in pieces)
    without_name = [piece for piece in pieces if name and "arguments" in piece and not is_text(piece.get("name"))]
    for piece in pieces if lacks_id else ():
        if not is_text(piece.get("id")):
            piece["id"] = call_id
    for piece in without_name:
        piece["name"] = name
    return lacks_id or bool(without_name)


def first_text(pieces: list[Piece], key: str) -> str:
    """The first non-empty string under this key, or an empty one."""
    return next((piece[key] for piece in pieces if is_text(piece.get(key))), "")


def _needs_an_id(piece: Piece) -> bool:
    return piece.get("type") != "tool-call-delta" and not is_text(piece.get("id"))
