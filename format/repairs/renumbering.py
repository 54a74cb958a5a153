"""Gives each item its position as its seq, once all the rules have run, and updates every reference to it."""

import re
from bisect import bisect_right
from contextlib import suppress

import msgspec

from turnlog.format.delivery import DELIVERY
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.repairs.log import CHUNKS, CUT, GAP, OPAQUE, Item, Log
from turnlog.format.rows import References, messages_in, translate_references
from turnlog.format.shapes import Violation, is_count, member
from turnlog.format.v3.to_v4 import REFERENCES
from turnlog.format.v4.turns import NOT_STARTED

# Seqs in text, and in payloads that the format leaves to plugins, stay as they are, as they do in every step.
ALL_REFERENCES: References = REFERENCES | {"developer/message": (("headerSeq?",),)}

_FORK_RESULT_ID = re.compile(r"(forked-tool-result-.*-)([0-9]{1,16})", re.DOTALL)
_NOWHERE = -1  # No check lets it pass for a seq.


def renumber(log: Log) -> None:
    """Rewrite the seqs in the log's rows, and the cut in its header."""
    numbering = _Numbering(log)
    for item in log.items:
        if item.kind == CHUNKS:
            distance = numbering.new_seq(item.seq) - item.seq
            for row in item.rows if distance else ():
                row["seq0" if "seq0" in row else "seq"] += distance
        elif item.kind not in (CUT, GAP):
            numbering.translate(item)


class _Numbering:
    """The map from labels to final seqs."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._positions: dict[int, int] = {}
        next_seq = 0
        for item in log.items:
            if item.kind == CUT:
                log.header = msgspec.structs.replace(log.header, declared_cut=next_seq)
            elif item.kind != GAP:
                self._positions[item.seq] = next_seq
                next_seq += item.count
        self._labels = sorted(self._positions)
        # Each begins a stretch of neighbours that are still neighbours.
        self._starts = [it for it in self._labels if self._positions.get(it - 1) != self._positions[it] - 1]

    def new_seq(self, label: object) -> int:
        return self._positions.get(label, _NOWHERE) if type(label) is int else _NOWHERE

    def moved_with(self, label: int) -> int:
        return self._starts[bisect_right(self._starts, label) - 1] if label in self._positions else label

    def translate(self, item: Item) -> None:
        row = item.row
        row["seq"] = self.new_seq(item.seq)
        references = {row["type"]: ALL_REFERENCES.get(item.kind, ())}
        with suppress(Violation):  # Then the row is malformed, which converting it will report.
            translate_references(row, self.new_seq, references, self.moved_with)
        if item.replaces and item.kind != OPAQUE:
            row["surfaceOp"] |= {end: self.new_seq(row["surfaceOp"].get(end)) for end in self._log.span_keys}
        for message in messages_in(row) if item.kind != OPAQUE else ():
            # Such a message reports the decisions on offers up to a seq.
            if member(message, "source", "kind") == "action-cards" and is_count(message["source"].get("through")):
                message["source"]["through"] = self._last_covered(message["source"]["through"])
        if item.chunks:
            starts = ((self.new_seq(stretch.seq), stretch.count) for stretch in item.chunks)
            row["sourceEventSeqs"] = [[first, first + count - 1] for first, count in starts]
        elif item.kind == "tool/result" and member(item.data, "error", "code") == NOT_STARTED["code"]:
            message = item.message
            if parts := _FORK_RESULT_ID.fullmatch(str(message.get("id"))):
                message["id"] = f"{parts[1]}{self.new_seq(int(parts[2]))}"
        elif item.kind == DELIVERY and item.data.get("sessionFormatVersion", 0) == self._log.version:
            self._translate_delivery(item)

    def _last_covered(self, through: int) -> int:
        """The final seq of the last stored item at or before a seq."""
        place = bisect_right(self._labels, through)
        return self.new_seq(self._labels[place - 1]) if place else through

    def _translate_delivery(self, item: Item) -> None:
        """Point an upload marker at the last item that it covers. Claiming less than was uploaded is harmless."""
        through = item.data.get("throughSeq")
        if is_count(through):
            # An older marker speaks of a numbering that v4 does not have, and only has to stay valid.
            follows = self._log.version == CURRENT_VERSION
            through = self._last_covered(through) if follows else through
            item.data["throughSeq"] = min(through, item.row["seq"] - 1)
