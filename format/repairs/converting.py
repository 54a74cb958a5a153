"""The last stage of a repair: the strict codec, steps and rules convert the log, and name whatever is still wrong."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from turnlog.format.chain import CHAIN
from turnlog.format.current import Validator, encode
from turnlog.format.jsontext import quote
from turnlog.format.repairs.fault import Fault, unaccepted_form
from turnlog.format.repairs.loading import kind_of
from turnlog.format.repairs.log import CUT, GAP, SET_ASIDE, Item, Log, make_ignorable
from turnlog.format.repairs.messages import drop_disguise
from turnlog.format.repairs.renumbering import ALL_REFERENCES
from turnlog.format.repairs.sendable import SendCheck
from turnlog.format.rows import Row, Run
from turnlog.format.shapes import Violation, is_count, member
from turnlog.format.step import Step, StepContext

# Rows that only record something. No message depends on them, so one that breaks a rule is set aside. Settings such as
# `sandbox/mode` are not among them: without one, the session would go on under other settings.
_BOOKKEEPING = (
    *("session/title", "compaction/prune", "compaction/summary", "compaction/end", "llm/retry", "command/"),
    *("tool/ptc-dispatch", "tool-workflow/", "request/context", "assistant/attempt", "hook/", "feedback/", "todo/"),
    *("approval/asked", "approval/decided", "web/"),
)


class Conversion:
    """Converts the items of a log to lines of the current version.

    Reading stops at the first refusal. This sets the row aside if it is bookkeeping, and otherwise reports it and goes
    on without it. In that case `lines` is of no use.
    """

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
        self.send_check = SendCheck(self._validator)
        self.lines: list[bytes] = []
        self._fault_seqs: list[int] = []  # For each line.
        self._has_lost_summary = False
        self._items = {id(item.row): item for item in log.items}  # Steps change rows in place, and may hold them back.
        self._current: Item | None = None
        # Once a row is left out, others fail for its sake: those of its turn, and any that refer back.
        self._has_lost_rows = self._is_turn_spoilt = False

    def run(self) -> None:
        """Fill `lines`, and add to the log's faults."""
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
        if all(fault.action for fault in self._log.faults):
            faults = self.send_check.faults()
            self._log.faults += [replace(fault, seq=self._fault_seqs[fault.seq or 0]) for fault in faults]

    def _decoded(self, rows: Iterable[Row]) -> Iterable[Any]:
        for row in rows:
            try:
                yield self._codec.check(row)
            except Violation as violation:
                if self._set_aside(row, 0, violation):
                    yield from self._decoded([row])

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
                if self._set_aside(row, stage, violation):
                    self._pass_on([row], stage)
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
        if row["type"] == "compaction/end" and self._has_lost_summary and type(row["data"]) is dict:
            row["data"].setdefault("error", "its summary was set aside")
            self._has_lost_summary = False
        self._validator.check(row)
        self.send_check.follow(row)
        self.lines.append(encode(row))
        near = item or self._current
        self._fault_seqs.append(near.fault_seq if near else 0)

    def _set_aside(self, row: Any, stage: int, violation: Violation) -> bool:
        """Make a refused row ignorable if it is bookkeeping, or else report it. Returns whether to try it again."""
        item = self._items.get(id(row))
        if self._has_lost_rows or not item or not kind_of(row["type"]).startswith(_BOOKKEEPING):
            self._refuse(row, violation)
            return False
        self._has_lost_summary |= item.kind == "compaction/summary"
        problem = f"in an event of type {quote(row['type'])}, {violation}"
        self._log.report("stale-bookkeeping", item, problem, SET_ASIDE)
        make_ignorable(row, self._log.version + stage)
        item.is_disguised = True
        return True

    def _note_departures(self, row: Any) -> None:
        item = self._items.get(id(row), self._current)
        if item and not item.is_disguised:
            self._log.faults += [
                unaccepted_form(each, item.fault_seq) for each in sorted(self._departures - self._reported)
            ]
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
