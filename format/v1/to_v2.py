"""v1 to v2: chunks fold into the message they produced, and the inherited cut becomes an event."""

from collections.abc import Sequence
from typing import Any

import msgspec

from turnlog.format.header import Header
from turnlog.format.rows import END_SEED, PAYLOAD_REFERENCES, ForeignRow, Row, Run, spans, translate_references
from turnlog.format.shapes import Violation, member, mismatch, require
from turnlog.format.step import StepContext, interrupted_turn_end, queues_next_turn
from turnlog.format.v0.admission import AdmittingStep, rebuilt
from turnlog.format.v0.codec import PACKED_TYPES
from turnlog.format.v0.messages import is_legacy_goal
from turnlog.format.v0.payloads import PAYLOADS, early_payloads
from turnlog.format.v1.attempt import Attempt, chunk_as_run

ENDS_AN_ATTEMPT = frozenset({"turn/end", "step/end", "llm/retry", "llm/retry-started"})


class V1ToV2(AdmittingStep):
    name = "v1-to-v2"
    source = 1
    target = 2
    source_types = frozenset({*PAYLOADS, *PACKED_TYPES})
    payloads = early_payloads(1)

    @classmethod
    def convert_header(cls, header: Header) -> Header:
        return msgspec.structs.replace(header, version=cls.target, declared_cut=None)

    def __init__(self, header: Header, context: StepContext) -> None:
        super().__init__(header, context)
        self._admitted_before = context.stored_version < self.source
        self._old_cut = header.declared_cut
        self._cut_is_due = header.is_seeded
        self._ready: list[Row] = []
        self._next_seq = 0
        self._new_seqs: dict[int, int] = {}
        self._stretch_starts: dict[int, int] = {}
        self._attempt: Attempt | None = None
        self._open_turn: int | None = None
        self._in_step = False
        self._after_new_input = False
        self._last_time = header.created_at

    def convert(self, row: Row | Run) -> Sequence[Row]:
        self._ready = []
        if isinstance(row, Run):
            self._keep_together(row.seq, row.seq + row.count - 1)
            self._add_chunks(row)
            return self._ready
        if not self._admitted_before and type(row) is not ForeignRow:
            row = self._admit(row)
        kind = None if type(row) is ForeignRow else row["type"]
        if kind == "assistant/chunk":
            attempt = self._add_chunks(chunk_as_run(row, self.scope))
            if self._old_cut is not None:
                self._keep_together(attempt.spans[0][0], row["seq"])
            return self._ready

        self._follow_turns(kind, row)
        self._last_time, self._after_new_input = row["time"], queues_next_turn(row)
        if kind == "assistant/message":
            self._take_stream(row)
        elif kind in ENDS_AN_ATTEMPT:
            self._abandon()
        elif kind == "user/message" and is_legacy_goal(row["data"]):
            source = row["data"]["source"]
            self._output({"type": "goal/change", "seq": 0, "time": row["time"], "data": source["change"]}, row["seq"])
            replaced = ("kind", "goalId", "revision", "round", "change")
            row["data"]["source"] = rebuilt(source, replaced, {"kind": "plugin", "plugin": "goal"})
        elif self._attempt:
            self._attempt.held.append(row)
            return self._ready
        self._pass_on(row)
        return self._ready

    def finish(self) -> Sequence[Row]:
        self._ready = []
        self._abandon()
        if self._cut_is_due:
            self._mark_cut(self._last_time)
        self._deliveries.finish(self._old_cut or 0)
        return self._ready

    def _add_chunks(self, run: Run) -> Attempt:
        if self._attempt and (self._attempt.finished or not self._attempt.is_in(run.turn, run.step)):
            self._abandon()
        attempt = self._attempt = self._attempt or Attempt(run.turn, run.step)
        if attempt.held:
            self._release_held(attempt)
        attempt.add(run)
        self._last_time, self._after_new_input = run.last_time, False
        return attempt

    def _take_stream(self, row: Row) -> None:
        data, attempt, cited = row["data"], self._attempt, row.pop("sourceEventSeqs", None)
        require("stream" not in data, "it already has a member named stream")
        if cited == [] or (not attempt.is_in(data["turn"], data["step"]) if attempt else cited is None):
            self._abandon()
            data["stream"] = []
            return
        if not attempt or spans(cited or ()) != attempt.spans:
            raise Violation("it does not cite exactly the chunks that came before it")
        self._keep_together(attempt.spans[0][0], row["seq"])
        self._release_held(attempt)
        self._attempt, data["stream"] = None, attempt.stream

    def _abandon(self) -> None:
        if attempt := self._attempt:
            self._attempt = None
            data = {"turn": attempt.turn, "step": attempt.step, "stream": attempt.stream}
            row = {"type": "assistant/attempt", "seq": 0, "time": attempt.last_time, "data": data}
            self._output(row, attempt.spans[-1][1])
            self._release_held(attempt)

    def _release_held(self, attempt: Attempt) -> None:
        for row in attempt.held:
            try:
                self._pass_on(row)
            except Violation as violation:
                raise Violation(f"in the event at seq {row['seq']} before it, {violation}") from None
        attempt.held.clear()

    def _follow_turns(self, kind: str | None, row: Row) -> None:
        if kind == "turn/start":
            turn = row["data"]["turn"]
            if self._open_turn is not None:
                cut_in = turn == self._open_turn + 1 and not self._in_step and self._after_new_input
                require(cut_in, f"turn {self._open_turn} is still open")
                self._abandon()
                self._output(interrupted_turn_end(self._open_turn, 0, row["time"]), row["seq"])
            self._open_turn, self._in_step = turn, False
        elif kind == "turn/end":
            self._open_turn, self._in_step = None, False
        elif kind in ("step/start", "step/end"):
            self._in_step = kind == "step/start"

    def _keep_together(self, first: int, last: int) -> None:
        if self._old_cut is not None and first < self._old_cut <= last:
            raise Violation(f"the inherited part ends at {self._old_cut}, in the middle of an answer")

    def _pass_on(self, row: Row) -> None:
        """Output an event of the source, which others may then refer to."""
        old_seq = row["seq"]
        if type(row) is not ForeignRow:
            if "sourceEventSeqs" in row or row["type"] in PAYLOAD_REFERENCES:
                translate_references(row, self._new_seq, PAYLOAD_REFERENCES, self._moved_with)
            if (operation := row.get("surfaceOp", "append")) != "append":
                ends = {end: self._new_seq(member(operation, end)) for end in ("start", "end")}
                row["surfaceOp"] = {"op": "replace", **ends}
            if old_seq == self._old_cut and row["type"] == END_SEED:
                row["data"] = {"inherited": True}
                self._cut_is_due, self.cut = False, self._next_seq
        self._output(row, old_seq)
        self._new_seqs[old_seq] = row["seq"]

    def _output(self, row: Row, origin: int) -> None:
        if self._cut_is_due and origin >= (self._old_cut or 0):
            self._mark_cut(row["time"])
        row["seq"] = self._next_seq
        self._next_seq += 1
        self._ready.append(row)

    def _mark_cut(self, time: int) -> None:
        self._cut_is_due, self.cut = False, self._next_seq
        self._output({"type": END_SEED, "seq": 0, "time": time, "data": {"inherited": True}}, 0)

    def _new_seq(self, old_seq: Any) -> int:
        if type(old_seq) is not int or old_seq not in self._new_seqs:
            raise Violation(f"a reference {mismatch(old_seq, 'the seq of an earlier event that is no chunk')}")
        return self._new_seqs[old_seq]

    def _moved_with(self, old_seq: int) -> int:
        walked, starts = [], self._stretch_starts
        while old_seq not in starts and self._new_seqs.get(old_seq - 1) == self._new_seqs[old_seq] - 1:
            walked.append(old_seq)
            old_seq -= 1
        start = starts.get(old_seq, old_seq)
        starts |= dict.fromkeys(walked, start)
        return start
