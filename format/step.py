"""A step takes a log from one format version to the next, a row at a time."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import msgspec

from turnlog.format.header import Header
from turnlog.format.jsontext import quote
from turnlog.format.rows import ForeignRow, Row, has_surface_fields
from turnlog.format.shapes import Scope, Violation, member


class Child(msgspec.Struct, frozen=True):
    """What is known of a subagent session. `mode` is None if its log does not say."""

    id: str
    created_at: int
    mode: str | None = None
    label: str | None = None
    departs: bool = False  # Whether its log has a departure, so that the harness learns neither mode nor label.


class Circumstances(msgspec.Struct, frozen=True):
    """What the steps may know besides the rows."""

    stored_version: int
    children: Sequence[Child] | None = None  # None means that nobody looked, which is not the same as having none.
    event_types: Collection[str] = ()  # The caller's own required types.
    departures: set[str] = msgspec.field(default_factory=set)


def unknown_type(kind: str) -> str:
    return (
        f"the type {quote(kind)} is unknown and not marked ignorable: likely a newer harness or a plugin wrote it. "
        "Upgrade turnlog, or if the session makes sense without it, use `turnlog repair --ignore-type`"
    )


class Step(ABC):
    """An instance converts one log. It owns the rows that it is given, and refuses by raising `Violation`."""

    name: ClassVar[str]
    source: ClassVar[int]
    target: ClassVar[int]

    def __init__(self, header: Header, circumstances: Circumstances) -> None:
        self.header = header
        self.circumstances = circumstances
        self.scope = Scope(circumstances.departures)
        self.cut = 0  # The inherited event count in the new numbering, final after `finish`.

    @classmethod
    def convert_header(cls, header: Header) -> Header:
        return msgspec.structs.replace(header, version=cls.target)

    @abstractmethod
    def convert(self, row: Any) -> Sequence[Any]:
        """The rows that are ready now that this one has come."""

    @abstractmethod
    def finish(self) -> Sequence[Any]:
        """The rows that are left at the end of the log."""

    def _foreign(self, row: Row) -> ForeignRow:
        """Carry an unknown type of v0 to v2 along, if skipping it cannot change the conversation."""
        if not row.get("ignorable") and row["type"] not in self.circumstances.event_types:
            raise Violation(unknown_type(row["type"]))
        if has_surface_fields(row):
            raise Violation(f"the type {quote(row['type'])} is unknown, yet it takes part in the conversation")
        self.scope.departures.add("an unknown event type")
        return ForeignRow(row)


class Insertions:
    """Renumbering for a step that inserts events and never drops or reorders one."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._before: list[int] = []

    def __len__(self) -> int:
        return len(self._before)

    def insert_before(self, old_seq: int) -> int:
        """Returns the seq of the inserted event."""
        self._before.append(old_seq)
        return old_seq + len(self._before) - 1

    def new_seq(self, old_seq: int) -> int:
        if not 0 <= old_seq < self._scope.seq:
            raise Violation(f"it refers to seq {old_seq}, which is not an earlier event")
        return old_seq + bisect_right(self._before, old_seq)

    def moved_with(self, old_seq: int) -> int:
        earlier = bisect_right(self._before, old_seq)
        return self._before[earlier - 1] if earlier else 0


def queues_next_turn(row: Any) -> bool:
    """Old harnesses left a turn open when new input cut in. This event, just before the next turn, is the sign."""
    if type(row) is not dict or row["type"] != "agent/inbox/spliced":
        return False
    inserted = member(row["data"], "inserted")
    return member(row["data"], "target") == "next-turn" and type(inserted) is list and inserted != []


def interrupted_turn_end(turn: int, seq: int, time: int) -> Row:
    return {"type": "turn/end", "seq": seq, "time": time, "data": {"turn": turn, "reason": {"kind": "interrupted"}}}
