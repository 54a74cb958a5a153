"""A log while the rules work on it: its rows in a list, still in the version in which they were stored.

Rules insert, move and drop items freely. A seq is only a label until `renumbering` gives each item its position.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import count
from typing import Any

import msgspec

from turnlog.format.header import Header
from turnlog.format.repairs.fault import Fault
from turnlog.format.rows import END_SEED, Row, is_inherited_marker
from turnlog.format.shapes import member
from turnlog.format.step import Child

# Kinds of item that are no event type.
CHUNKS = "(chunks)"  # Consecutive chunks of one answer, in v0 or v1.
CUT = "(cut)"  # Where the inherited part ends, in v0 or v1.
GAP = "(gap)"  # Something is lost here. The log is declined, and the rules go on only to name its other faults.
OPAQUE = "(opaque)"  # An unknown type, or a payload that is no object.
REWIND = "(rewind)"

MESSAGES = frozenset({"system/message", "developer/message", "user/message", "assistant/message", "tool/result"})

_FIRST_MINTED_LABEL = 2**64


class Item(msgspec.Struct, eq=False, gc=False):
    kind: str  # What rules go by: the event's type, or one of the above.
    seq: int  # As stored, or a label of its own for an item that a rule made.
    at: int  # The stored seq under which its faults are reported.
    row: Row
    count: int = 1  # Of events.
    rows: Sequence[Row] = ()  # Of `CHUNKS`, whose `row` is the first of them.
    chunks: "Sequence[Item]" = ()  # Of an assistant message in v0 or v1.
    answers: "Item | None" = None  # Of a result that a rule made: the message with the call.
    is_blocked: bool = False  # It has a fault with no safe repair.
    is_disguised: bool = False  # A rule has dressed it up to get it past the steps.

    @property
    def data(self) -> Any:
        return self.row["data"]

    @property
    def is_minted(self) -> bool:
        return self.seq >= _FIRST_MINTED_LABEL

    @property
    def is_cut(self) -> bool:
        return self.kind == CUT or (self.kind == END_SEED and is_inherited_marker(self.row))

    @property
    def replaces(self) -> bool:
        return type(self.row.get("surfaceOp")) is dict


def placeholder(kind: str, seq: int, events: int = 0) -> Item:
    return Item(kind, seq, seq, {"type": kind, "time": 0, "data": {}}, events)


class Options(msgspec.Struct, frozen=True):
    children: Sequence[Child] = ()
    event_types: Collection[str] = ()  # The caller's own required types.
    ignore_types: Sequence[str] = ()  # Globs.
    is_offshoot: bool = False  # The result will be stored under another id.


class Log:
    def __init__(self, header: Header, items: list[Item], options: Options) -> None:
        self.header = header
        self.version = header.version
        self.items = items
        self.options = options
        self.faults: list[Fault] = []
        self.ends = ("start", "end") if self.version < 3 else ("startSeq", "endSeq")  # The keys of a replacement.
        self._labels = count(_FIRST_MINTED_LABEL)

    def of_kind(self, *kinds: str) -> Iterator[Item]:
        return (item for item in self.items if item.kind in kinds)

    def until_gap(self) -> Iterator[Item]:
        """For rules that can judge an item only if they have seen all before it."""
        for item in self.items:
            if item.kind == GAP:
                return
            yield item

    def own_items(self) -> list[Item]:
        cut = max((place for place, item in enumerate(self.items) if item.is_cut), default=0)
        return self.items[cut:]

    def report(self, kind: str, item: Item, problem: str, action: str) -> None:
        self.faults.append(Fault(kind, item.at, problem, action))

    def decline(self, kind: str, item: Item, problem: str) -> None:
        if not item.is_blocked:
            self.faults.append(Fault(kind, item.at, problem))
        item.is_blocked = True

    def mint(self, kind: str, data: dict[str, Any], near: Item, **envelope: Any) -> Item:
        row = {"type": kind, "seq": None, "time": near.row.get("time", near.row.get("time0")), "data": data}
        return Item(kind, next(self._labels), near.at, row | envelope)

    def minted_id(self, what: str, item: Item, index: int = 0) -> str:
        return f"repaired-{what}:{self.header.id}:{item.at}" + (f":{index}" if index else "")

    def set_aside(self, item: Item) -> None:
        """Keep the row as an ignorable record, which affects nothing."""
        row = item.row
        prefix = "plugin:" if self.version >= 4 else ""  # The step to v4 adds it to an older one.
        row |= {"type": f"{prefix}turnlog/{row['type']}", "ignorable": True}
        row.pop("surfaceOp", None)
        row.pop("sourceEventSeqs", None)
        item.kind, item.is_disguised = OPAQUE, True

    def replaced_seq(self, item: Item) -> int | None:
        """The first message that the item replaces."""
        seq = member(item.row, "surfaceOp", self.ends[0])
        return seq if type(seq) is int else None


SET_ASIDE = "keep it only as an ignorable record"


def message_of(item: Item) -> dict[str, Any]:
    """The object with a message's `content`. For the flat shapes of v0, that is the payload."""
    message = item.data.get("message")
    holder: dict[str, Any] = message if type(message) is dict else item.data
    return holder


def has_flat_state(holder: Any) -> bool:
    state = member(holder, "replayState")
    return type(state) is dict and "kind" in state and "response" not in state
