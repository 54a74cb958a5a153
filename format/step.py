"""The base class of the steps, each of which converts a log to the next format version, and what steps share."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import msgspec

from turnlog.format.header import Header
from turnlog.format.jsontext import quote
from turnlog.format.rows import ForeignRow, Row, has_surface_fields
from turnlog.format.shapes import NotUnderstood, Scope, Violation, member


class Child(msgspec.Struct, frozen=True):
    """What a subagent's own log says about it: the evidence for a step that lists a parent's subagents."""

    id: str
    created_at: int
    mode: str | None = None  # None if its log does not say, or cannot be read.
    label: str | None = None
    departs: bool = False  # The harness would refuse its log, and so learns neither its mode nor its label.


class StepContext(msgspec.Struct, frozen=True):
    """What the steps are told about a log besides its header and rows."""

    stored_version: int
    children: Sequence[Child] | None = None  # None means that nobody looked, which is not the same as having none.
    event_types: Collection[str] = ()  # The caller's own required types.
    # The steps add to this what they accept although the harness would not.
    departures: set[str] = msgspec.field(default_factory=set)


def unknown_type(kind: str) -> NotUnderstood:
    """The violation to raise for an event that this build does not know and may not skip."""
    return NotUnderstood(
        f"the type {quote(kind)} is unknown and not marked ignorable: likely a newer harness or a plugin wrote it",
        hint="Upgrade turnlog, or if the type is your own, name it with --event-type or `event_types`. "
        "If the session makes sense without it, use `turnlog repair --ignore-type`",
    )


class Step(ABC):
    """Converts one log from version `source` to version `target`, a row at a time.

    It may change the rows that it is given. It refuses the log by raising `Violation`.
    """

    name: ClassVar[str]
    source: ClassVar[int]
    target: ClassVar[int]
    source_types: ClassVar[Collection[str]]  # The row types that a log of version `source` may have.
    # Whether it reads `context.children`. Subagents are looked up only for logs that pass through such a step.
    needs_children: ClassVar[bool] = False

    def __init__(self, header: Header, context: StepContext) -> None:
        if self.needs_children and context.children is None:
            raise Violation("it needs evidence about the session's subagents, even if there are none")
        self.header = header
        self.context = context
        self.scope = Scope(context.departures)
        self.cut = 0  # The number of inherited events, in the new numbering. It is final after `finish`.

    @classmethod
    def convert_header(cls, header: Header) -> Header:
        """The header as version `target` has it."""
        return msgspec.structs.replace(header, version=cls.target)

    @abstractmethod
    def convert(self, row: Any) -> Sequence[Any]:
        """Take the next row, and return the converted rows that are now ready. A step may hold rows back."""

    @abstractmethod
    def finish(self) -> Sequence[Any]:
        """Return the rows that are still due at the end of the log."""

    def _foreign(self, row: Row) -> ForeignRow:
        """Carry an unknown type of v0 to v2 along, if skipping it cannot change the conversation."""
        if not row.get("ignorable") and row["type"] not in self.context.event_types:
            raise unknown_type(row["type"])
        if has_surface_fields(row):
            raise Violation(f"the type {quote(row['type'])} is unknown, yet it takes part in the conversation")
        self.scope.departures.add("an unknown event type")
        return ForeignRow(row)


class Insertions:
    """Maps old seqs to new ones, for a step that inserts events and never drops or reorders one."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._before: list[int] = []
        self.count = 0  # Of the events inserted so far.

    def insert_before(self, old_seq: int) -> int:
        """Record that an event is inserted before this one, and return the inserted event's seq."""
        self._before.append(old_seq)
        self.count += 1
        return old_seq + self.count - 1

    def new_seq(self, old_seq: int) -> int:
        """The new seq of an event that the current row refers to."""
        if not 0 <= old_seq < self._scope.seq:
            raise Violation(f"it refers to seq {old_seq}, which is not an earlier event")
        return old_seq + bisect_right(self._before, old_seq)

    def moved_with(self, old_seq: int) -> int:
        """The first old seq of the run of events that moved by the same distance as this one."""
        earlier = bisect_right(self._before, old_seq)
        return self._before[earlier - 1] if earlier else 0


def queues_next_turn(row: Any) -> bool:
    """Whether the row queues input for the next turn. Old harnesses then started it without ending the open one."""
    if type(row) is not dict or row["type"] != "agent/inbox/spliced":
        return False
    inserted = member(row["data"], "inserted")
    return member(row["data"], "target") == "next-turn" and type(inserted) is list and inserted != []


def interrupted_turn_end(turn: int, seq: int, time: int) -> Row:
    """The row that ends such a turn."""
    return {"type": "turn/end", "seq": seq, "time": time, "data": {"turn": turn, "reason": {"kind": "interrupted"}}}
