"""v3 to v4: payloads take their new names, turns left open are closed, and a parent comes to list its subagents."""

from collections.abc import Sequence
from typing import Any

from turnlog.format.delivery import DELIVERY, Deliveries
from turnlog.format.header import Header
from turnlog.format.jsontext import quote
from turnlog.format.rows import (
    END_SEED,
    PAYLOAD_REFERENCES,
    ForeignRow,
    References,
    Row,
    is_inherited_marker,
    translate_references,
)
from turnlog.format.shapes import Scope, Violation, member, require
from turnlog.format.step import (
    Child,
    Insertions,
    Step,
    StepContext,
    interrupted_turn_end,
    queues_next_turn,
    unknown_type,
)
from turnlog.format.v3.codec import VOCABULARY
from turnlog.format.v3.renames import edit_payload
from turnlog.format.v4.catalog import CATALOG, Catalog

REFERENCES: References = PAYLOAD_REFERENCES | {"image/offload": (("targets", "*", "seq"),)}


class V3ToV4(Step):
    name = "v3-to-v4"
    source = 3
    target = 4
    source_types = VOCABULARY
    needs_children = True

    def __init__(self, header: Header, context: StepContext) -> None:
        super().__init__(header, context)
        self._children = context.children or ()
        self._insertions = Insertions(self.scope)
        self._deliveries = Deliveries(header)
        self._catalog = Catalog()
        self._old_cut = 0
        self._next_seq = 0
        self._last_time = header.created_at
        self._open_turn: Any = None
        self._in_step = False
        self._after_new_input = False

    def convert(self, row: Row) -> Sequence[Row]:
        rows = [row]
        if type(row) is ForeignRow or row["type"] not in VOCABULARY:
            self._after_new_input = False
            if row.get("ignorable"):
                row["type"] = f"plugin:{row['type']}"
            elif row["type"] not in self.context.event_types:
                raise unknown_type(row["type"])
        else:
            if type(row["data"]) is dict:
                edit_payload(row, self.scope)
            rows[:0] = self._follow(row)
            self._after_new_input = queues_next_turn(row)
            if self._insertions.count:
                self._translate(row)
        row["seq"] += self._insertions.count
        self._next_seq, self._last_time = row["seq"] + 1, row["time"]
        return rows

    def finish(self) -> Sequence[Row]:
        self._deliveries.finish(self._old_cut)
        self._catalog.finish()
        require(not self._catalog.names, "its catalog has an entry of a version that only v4 has")
        unlisted = []
        # JavaScript compares strings by UTF-16 code units.
        for child in sorted(self._children, key=lambda it: (it.created_at, it.id.encode("utf-16-be", "surrogatepass"))):
            if child.id in self._catalog.entries:
                _check_agreement(self._catalog.entries[child.id], child, self.scope)
            else:
                unlisted.append(_catalog_entry(child))
        return [
            {"type": CATALOG, "seq": seq, "time": self._last_time, "data": entry}
            for seq, entry in enumerate(unlisted, self._next_seq)
        ]

    def _follow(self, row: Row) -> list[Row]:
        """Keep track of the log. Returns the `turn/end` that is due before this row, if one is."""
        kind = row["type"]
        if kind == "turn/start":
            left_open, self._open_turn = self._open_turn, member(row["data"], "turn")
            is_next = type(left_open) is int and self._open_turn == left_open + 1
            if is_next and not self._in_step and self._after_new_input:
                return [interrupted_turn_end(left_open, self._insertions.insert_before(row["seq"]), row["time"])]
        elif kind == "turn/end":
            self._open_turn = None
        elif kind in ("step/start", "step/end"):
            self._in_step = kind == "step/start"
        elif kind == CATALOG:
            self._catalog.add(row)
        elif kind == DELIVERY:
            version = self._deliveries.check(row, self.scope)
            require(version != self.target, "the delivery marker is of a version not yet reached")
        elif kind == END_SEED and is_inherited_marker(row):
            self._old_cut, self.cut = row["seq"], row["seq"] + self._insertions.count
            self._catalog = Catalog()
        return []

    def _translate(self, row: Row) -> None:
        translate_references(row, self._insertions.new_seq, REFERENCES, self._insertions.moved_with)
        if type(operation := row.get("surfaceOp")) is dict:
            operation |= {end: self._insertions.new_seq(operation[end]) for end in ("startSeq", "endSeq")}


def _catalog_entry(child: Child) -> dict[str, Any]:
    entry = {"version": 0 if child.mode else 1, "childId": child.id, "childCreatedAt": child.created_at}
    return entry | {"mode": child.mode or "unknown"} | ({} if child.label is None else {"label": child.label})


def _check_agreement(entry: dict[str, Any], child: Child, scope: Scope) -> None:
    # What only we can read of a child is never held against its parent, and neither is an entry that claims nothing.
    harness_knows = child.mode is not None and not child.departs
    if harness_knows and entry["mode"] == "unknown":
        scope.departures.add("a readable subagent listed as unknown")
    both_known = harness_knows and entry["mode"] != "unknown"
    described_otherwise = both_known and (entry["mode"], entry.get("label")) != (child.mode, child.label)
    if entry["childCreatedAt"] != child.created_at or described_otherwise:
        raise Violation(f"its catalog entry for the subagent {quote(child.id)} contradicts that session")
