"""Turns stored lines into items. It notes damage and reads past it, so that one pass finds every fault."""

from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Any

from turnlog.format.chain import STEPS
from turnlog.format.codec import NotJson, parse_line
from turnlog.format.current import KNOWN_TYPES
from turnlog.format.errors import CorruptLogError, UnsupportedFormatError
from turnlog.format.header import CURRENT_VERSION, Header
from turnlog.format.jsontext import NestingError
from turnlog.format.repairs.branches import Branches, split, tokens_key
from turnlog.format.repairs.log import CHUNKS, CUT, GAP, OPAQUE, Item, placeholder
from turnlog.format.shapes import Violation, is_count, member, require
from turnlog.format.v0.codec import PACKED_TYPES
from turnlog.format.v0.to_v1 import RENAMED_TYPES

# A file with more is no log worth examining, and listing them all could take any amount of memory.
MOST_DAMAGED_ROWS = 100

# By version, the row types that it knows.
VOCABULARIES = {step.source: step.source_types for step in STEPS} | {CURRENT_VERSION: KNOWN_TYPES}
_KINDS = {
    **RENAMED_TYPES,
    **dict.fromkeys(("assistant/chunk", *PACKED_TYPES), CHUNKS),
    "steering/message": "user/message",
    "tool/code-dispatch-start": "tool/ptc-dispatch-start",
    "tool/code-dispatch": "tool/ptc-dispatch",
}


def load(header: Header, blocks: Iterable[bytes]) -> Branches:
    """Parse a log's rows, and sort them into the branches of its writers."""
    items: list[Item] = []
    damaged, unreadable = 0, None
    try:
        for number, line in enumerate((line for block in blocks for line in BytesIO(block)), 2):
            try:
                if line.strip(b" \t\r\n"):
                    items.append(_item(parse_line(line), header.version))
            except (NotJson, NestingError, Violation) as error:
                items.append(gap := placeholder(GAP, -1))
                gap.data["problem"] = f"the row on line {number} is damaged: {str(error) or 'it is not JSON'}"
                if (damaged := damaged + 1) == MOST_DAMAGED_ROWS:
                    break
    except (CorruptLogError, UnsupportedFormatError) as error:
        unreadable = error.finding
    branches = Branches(items)
    branches.is_cut_short = unreadable is not None or damaged == MOST_DAMAGED_ROWS
    if unreadable is not None:
        branches.report("damaged-bytes", branches.next_seq, unreadable)
    if (header.declared_cut or 0) > branches.next_seq and not branches.is_cut_short:
        branches.add_gap("missing-rows", f"the log ends before its inherited part of {header.declared_cut} events does")
    return branches


def kind_of(row_type: str) -> str:
    """The one name by which the rules know an event, whatever its version calls it."""
    return _KINDS.get(row_type, row_type)


def _item(row: Any, version: int) -> Item:
    require(type(row) is dict and type(row.get("type")) is str and "data" in row, "it is no event")
    name, data = row["type"], row["data"]
    if version < 2 and name in PACKED_TYPES:
        seq, tokens, gaps = row.get("seq0"), member(data, tokens_key(row)), member(data, "dt")
        require(is_count(seq) and type(row.get("time0")) is int, "it has no seq or no time")
        is_sound = type(tokens) is type(gaps) is list and len(tokens) == len(gaps) + 1
        require(is_sound and {*map(type, gaps)} <= {int}, "it does not have one chunk more than it has gaps")
        return Item(CHUNKS, seq, seq, row, len(tokens))
    require(is_count(row.get("seq")) and type(row.get("time")) is int, "it has no seq or no time")
    kind = kind_of(name) if name in VOCABULARIES[version] and type(data) is dict else OPAQUE
    require(kind != CHUNKS or "seq0" not in row, "it is half a packed row")
    return Item(kind, row["seq"], row["seq"], row)


def arrange(path: Iterable[Item], cut: int | None) -> list[Item]:
    """Mark the cut of a v0 or v1 log, and join chunks into stretches, so that no rule goes through them one by one."""
    items: list[Item] = []
    rows: list[Any] = []
    for item in path if cut is None else _with_cut(path, cut):
        if item.kind == CHUNKS and items and _continues(items[-1], item):
            items[-1].count += item.count
            rows.append(item.row)
            continue
        if item.kind == CHUNKS:
            item.rows = rows = [item.row]
        items.append(item)
    return items


def is_finished(stretch: Item) -> bool:
    """Whether a stretch of chunks ends its answer."""
    return bool(member(stretch.rows[-1]["data"], "chunk", "type") == "finish")


def in_same_step(left: Item, right: Item) -> bool:
    """Whether two rows name the same turn and step."""
    return bool(left.data.get("turn") == right.data.get("turn") and left.data.get("step") == right.data.get("step"))


def _continues(stretch: Item, item: Item) -> bool:
    return stretch.kind == CHUNKS and in_same_step(stretch, item) and not is_finished(stretch)


def _with_cut(path: Iterable[Item], cut: int) -> Iterator[Item]:
    rest = iter(path)
    for item in rest:
        if item.seq + item.count <= cut:
            yield item
        elif item.seq < cut and item.kind == CHUNKS:
            inherited, own = split(item, cut)
            yield from (inherited, placeholder(CUT, cut), own)
            break
        else:
            yield from (placeholder(CUT, cut), item)
            break
    else:
        yield placeholder(CUT, cut)
    yield from rest
