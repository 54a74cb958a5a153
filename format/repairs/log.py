"""A log as the repair rules see it: a list of items, whose rows are still in the version in which they were stored.

Rules insert, move and drop items freely. Until `renumbering` runs, a seq is only a label that identifies an item.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import count
from typing import Any

import msgspec

from turnlog.format.header import Header
from turnlog.format.repairs.fault import Fault
from turnlog.format.rows import END_SEED, Row, is_inherited_marker
from turnlog.format.shapes import is_count, member
from turnlog.format.step import Child
from turnlog.format.v2.to_v3 import SYSTEM_PROMPT_PLUGIN

# Kinds of item that are no event type.
CHUNKS = "(chunks)"  # Consecutive chunks of one answer, in v0 or v1.
CUT = "(cut)"  # Where the inherited part ends, in v0 or v1.
GAP = "(gap)"  # Rows are lost here. The log is declined, and the rules go on only to name its other faults.
OPAQUE = "(opaque)"  # An unknown type, a payload that is no object, or a row that was set aside.
REWIND = "(rewind)"  # An empty message whose only purpose is to hide others.

MESSAGES = frozenset({"system/message", "developer/message", "user/message", "assistant/message", "tool/result"})

UPDATES = ("system/message", "developer/message")  # After the first message, these change the model's instructions.

SET_ASIDE = "keep it only as an ignorable record"

_FIRST_ADDED_LABEL = 2**64


class Item(msgspec.Struct, eq=False, gc=False):
    """One row, or one stretch of chunk rows, with what the rules have found out about it."""

    kind: str  # The event's type under its current name, or one of the kinds above.
    seq: int  # As stored. An item that a rule added has a label beyond every seq.
    fault_seq: int  # The stored seq under which its faults are reported.
    row: Row
    count: int = 1  # How many events it stands for.
    rows: Sequence[Row] = ()  # For `CHUNKS`, all its rows. `row` is the first.
    chunks: "Sequence[Item]" = ()  # For an answer in v0 or v1, its chunks.
    hides: "Sequence[Item]" = ()  # For a replacement, a summary or a prune, the messages that it names.
    answer: "Item | None" = None  # For a tool result, the answer that made the call.
    is_moved: bool = False  # It was taken from where it was stored, and so out of any span that it lay in.
    joins_step: bool = False  # It takes the numbers of whichever step it comes to lie in.
    is_declined: bool = False  # It has a fault with no safe repair.
    is_disguised: bool = False  # A rule has changed it only to get it past the steps.

    @property
    def data(self) -> Any:
        """The row's payload."""
        return self.row["data"]

    @property
    def message(self) -> dict[str, Any]:
        """The object with a message's `content`. For a user message and v0's flat shapes, that is the payload."""
        message = self.data.get("message")
        holder: dict[str, Any] = message if type(message) is dict else self.data
        return holder

    @property
    def step(self) -> tuple[int, int]:
        """The turn and step that the row names, with 0 for one that it does not."""
        turn, step = self.data.get("turn"), self.data.get("step")
        return turn if is_count(turn) else 0, step if is_count(step) else 0

    @property
    def is_added(self) -> bool:
        """Whether a rule made it."""
        return self.seq >= _FIRST_ADDED_LABEL

    @property
    def is_cut(self) -> bool:
        """Whether it marks the end of the inherited part."""
        return self.kind == CUT or (self.kind == END_SEED and is_inherited_marker(self.row))

    @property
    def has_prompt_source(self) -> bool:
        """Whether its message names the system prompt as its source, as any version spells that."""
        source = self.message.get("source")
        return bool(member(source, "kind") == "system-prompt" or member(source, "plugin") == SYSTEM_PROMPT_PLUGIN)

    @property
    def replaces(self) -> bool:
        """Whether it takes the place of earlier messages."""
        return type(self.row.get("surfaceOp")) is dict


def placeholder(kind: str, seq: int, events: int = 0) -> Item:
    """A `CUT` or a `GAP`, which has no stored row."""
    return Item(kind, seq, seq, {"type": kind, "time": 0, "data": {}}, events)


class Options(msgspec.Struct, frozen=True):
    """What the rules are told besides the log."""

    children: Sequence[Child] = ()
    event_types: Collection[str] = ()  # The caller's own required types.
    ignore_types: Sequence[str] = ()  # Globs of event and block types that the session makes sense without.
    is_offshoot: bool = False  # The result will be stored as a new session, under another id.


class Log:
    """The items of one log, and the faults found in them so far."""

    def __init__(self, header: Header, items: list[Item], options: Options) -> None:
        self.header = header
        self.version = header.version
        self.items = items
        self.options = options
        self.faults: list[Fault] = []
        self.span_keys = ("start", "end") if self.version < 3 else ("startSeq", "endSeq")  # In a `surfaceOp`.
        self._labels = count(_FIRST_ADDED_LABEL)

    def of_kind(self, *kinds: str) -> Iterator[Item]:
        """The items of these kinds, in order."""
        return (item for item in self.items if item.kind in kinds)

    def until_gap(self) -> Iterator[Item]:
        """The items before the first gap, for rules that can judge an item only if they have seen all before it."""
        for item in self.items:
            if item.kind == GAP:
                return
            yield item

    def own_items(self) -> list[Item]:
        """The items after the inherited part."""
        cut = max((place for place, item in enumerate(self.items) if item.is_cut), default=0)
        return self.items[cut:]

    def report(self, kind: str, item: Item, problem: str, action: str) -> None:
        """Record a fault that the calling rule mends."""
        self.faults.append(Fault(kind, item.fault_seq, problem, action))

    def decline(self, kind: str, item: Item, problem: str) -> None:
        """Record a fault that has no safe repair. Only an item's first one is recorded."""
        if not item.is_declined:
            self.faults.append(Fault(kind, item.fault_seq, problem))
        item.is_declined = True

    def new_item(self, kind: str, data: dict[str, Any], near: Item, **envelope: Any) -> Item:
        """Make a row, with the time of the item `near`. The caller puts it into `items`."""
        row = {"type": kind, "seq": None, "time": near.row.get("time", near.row.get("time0")), "data": data}
        return Item(kind, next(self._labels), near.fault_seq, row | envelope)

    def new_id(self, what: str, item: Item, index: int = 0) -> str:
        """An id that depends only on the log, so that repairing it twice gives the same result."""
        return f"repaired-{what}:{self.header.id}:{item.fault_seq}" + (f":{index}" if index else "")

    def prompt_source(self) -> dict[str, str]:
        """The only source that a system message may have."""
        return {"kind": "plugin", "plugin": SYSTEM_PROMPT_PLUGIN} if self.version == 3 else {"kind": "system-prompt"}

    def set_aside(self, kind: str, item: Item, problem: str, action: str = SET_ASIDE) -> None:
        """Mend a fault by turning the row into an ignorable record, which keeps its payload and affects nothing."""
        self.report(kind, item, problem, action)
        make_ignorable(item.row, self.version)
        item.kind, item.is_disguised = OPAQUE, True


def make_ignorable(row: Row, version: int) -> None:
    """Turn a row of that version into what will be an ignorable `plugin:turnlog/<type>` event."""
    prefix = "plugin:" if version >= 4 else ""  # The step to v4 adds it to an older row.
    row |= {"type": f"{prefix}turnlog/{row['type']}", "ignorable": True}
    row.pop("surfaceOp", None)
    row.pop("sourceEventSeqs", None)
