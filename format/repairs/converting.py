"""Taking a mended log to v4 through the strict codec, steps and rules, which name whatever is still wrong with it."""

from collections.abc import Iterable
from typing import Any

from turnlog.format.chain import CHAIN
from turnlog.format.current import Validator, encode
from turnlog.format.jsontext import quote
from turnlog.format.repairs.fault import Fault, unaccepted_form
from turnlog.format.repairs.log import CUT, GAP, Item, Log
from turnlog.format.repairs.messages import drop_disguise
from turnlog.format.repairs.renumbering import ALL_REFERENCES
from turnlog.format.rows import Row, Run
from turnlog.format.shapes import Violation, is_count, member
from turnlog.format.step import Step, StepContext


class Conversion:
    """Where reading stops at the first refusal, this leaves the row out and goes on. Then `lines` is of no use."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._departures: set[str] = set()
        self._reported: set[str] = set()
        self._codec = CHAIN.codec(log.header, self._departures)
        context = StepContext(log.version, log.options.children, log.options.event_types, self._departures)
        self._steps: list[Step] = []
        self.header = log.header
        for kind in CHAIN.steps_from(log.version):
            self._steps.append(kind(self.header, context))
            self.header = kind.convert_header(self.header)
        self._validator = Validator(self.header, log.options.event_types)
        self.lines: list[bytes] = []
        self._items = {id(item.row): item for item in log.items}  # Steps change rows in place, and may hold them back.
        self._current: Item | None = None
        # Once a row is left out, others fail for its sake: those of its turn, and any that refer back.
        self._has_lost_rows = self._is_turn_spoilt = False

    def run(self) -> None:
        for item in self._log.items:
            self._current = item
            if item.kind == GAP:
                self._has_lost_rows = self._is_turn_spoilt = True
            elif item.kind != CUT:
                self._pass_on(self._decoded(item.rows or [item.row]), 0)
        self._current = None
        for stage, step in enumerate(self._steps, 1):
            try:
                self._pass_on(step.finish(), stage)
            except Violation as violation:
                self._refuse(None, violation)
        try:
            self._validator.finish()
        except Violation as violation:
            self._refuse(None, violation)

    def _decoded(self, rows: Iterable[Row]) -> Iterable[Any]:
        for row in rows:
            try:
                yield self._codec.check(row)
            except Violation as violation:
                self._refuse(row, violation)

    def _pass_on(self, rows: Iterable[Any], stage: int) -> None:
        for row in rows:
            try:
                if stage == len(self._steps):
                    self._accept(row)
                    continue
                step = self._steps[stage]
                step.scope.seq = row.seq if type(row) is Run else row["seq"]
                ready = step.convert(row)
            except Violation as violation:
                self._refuse(row, violation)
                continue
            if self._departures:
                self._note_departures(row)
            self._pass_on(ready, stage + 1)

    def _accept(self, row: Row) -> None:
        turns, item = self._validator.turns, self._items.get(id(row))
        if item and item.is_disguised:
            drop_disguise(row, turns)
        if row["type"] == "turn/start" and self._is_turn_spoilt and is_count(turn := member(row["data"], "turn")):
            turns.turn, turns.step, turns.last_turn, self._is_turn_spoilt = None, None, turn - 1, False
            turns.pending.clear()
        self._validator.check(row)
        self.lines.append(encode(row))

    def _note_departures(self, row: Any) -> None:
        item = self._items.get(id(row), self._current)
        if item and not item.is_disguised:
            self._log.faults += [unaccepted_form(each, item.at) for each in sorted(self._departures - self._reported)]
            self._reported |= self._departures
        self._departures.clear()

    def _refuse(self, row: Any, violation: Violation) -> None:
        item = self._items.get(id(row), self._current)
        is_malformed = bool(violation.path)
        is_follow_up = self._has_lost_rows and (
            item is None or _refers_back(item) or (self._is_turn_spoilt and not is_malformed)
        )
        self._has_lost_rows = self._is_turn_spoilt = True
        if is_follow_up:
            return
        kind = "malformed-row" if is_malformed else "broken-rule"
        if item:
            self._log.decline(kind, item, f"in an event of type {quote(item.row['type'])}, {violation}")
        else:
            self._log.faults.append(Fault(kind, None, str(violation)))


def _refers_back(item: Item) -> bool:
    paired = ("compaction/", "command/", "llm/retry", "tool/ptc-dispatch")
    is_answer = item.kind == "assistant/message" or (item.kind == "tool/result" and not item.replaces)
    cites = item.kind in ALL_REFERENCES or item.replaces or ("sourceEventSeqs" in item.row and not is_answer)
    return cites or item.kind.startswith(paired)
