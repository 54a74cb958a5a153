"""Turns, their steps, and the tool calls of a step."""

import re
from typing import Any

import msgspec

from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import NewerOrFaulty, Violation, is_count, is_text, member, require
from turnlog.format.v4.earlier import EarlierRows
from turnlog.format.v4.event_types import PAUSE

ABSENT: Any = object()

NOT_STARTED = {"name": "ToolNotStartedError", "code": "TOOL_NOT_STARTED"}
# A constant of the format: the harness compares it byte for byte.
NOT_STARTED_TEXT = (
    "The tool call was interrupted before the Harness recorded it as started. Retry it if it is still needed."
)


def same(left: Any, right: Any) -> bool:
    """JavaScript's `===`, under which no two objects or arrays are the same."""
    if type(left) is dict or type(left) is list:
        return False
    return left == right and (type(left) is bool) == (type(right) is bool)


class PendingCall(msgspec.Struct, gc=False):
    """A tool call that has no result yet."""

    name: Any
    arguments: Any
    asked_at: int  # The seq of the message with the call.
    started_at: int | None = None  # The seq of its `tool/call`.


class Turns:
    """Which turn and step are open, and which of their calls await a result."""

    def __init__(self) -> None:
        self.turn: int | None = None  # The open one.
        self.step: int | None = None
        self.last_turn = 0
        self.last_step = 0  # In the latest turn.
        self.pending: dict[str, PendingCall] = {}  # In the order in which the model asked.
        self.paused: dict[str, Any] | None = None  # The payload of the event that left the open turn open on purpose.
        self._paused_at = 0

    def start_turn(self, row: Row) -> None:
        require(self.turn is None, f"turn {self.turn} is still open")
        require(same(row["data"].get("turn"), self.last_turn + 1), f"the next turn is {self.last_turn + 1}")
        self.turn = self.last_turn = self.last_turn + 1
        self.last_step = 0

    def start_step(self, row: Row) -> None:
        self._require_between_steps(row)
        if not same(row["data"].get("step"), self.last_step + 1):
            raise Violation(f"the next step is {self.last_step + 1}")
        self.step = self.last_step = self.last_step + 1

    def end_step(self, row: Row) -> None:
        self.require_in_step(row)
        if self.pending:
            raise Violation(f"the tool call {quote(next(iter(self.pending)))} has no result")
        self.step = None

    def end_turn(self, row: Row) -> None:
        self._require_between_steps(row)
        self.turn = self.paused = None

    def note_pause(self, row: Row) -> None:
        """Follow turnlog's own two events. They are ignorable, so one that does not fit is passed over."""
        if self.turn is not None and same(member(row["data"], "turn"), self.turn):
            self.paused = row["data"] if row["type"] == PAUSE else None
            self._paused_at = row["seq"]

    def require_in_turn(self, row: Row) -> None:
        require(self.turn is not None, "no turn is open")

    def require_in_step(self, row: Row) -> None:
        turn, step = row["data"].get("turn"), row["data"].get("step")
        if self.step is None:
            raise Violation("no step is open")
        if turn != self.turn or step != self.step or turn is True or step is True:
            raise Violation(f"it does not name the open step, which is step {self.step} of turn {self.turn}")

    def announce_calls(self, row: Row) -> None:
        for block in row["data"]["message"]["content"]:
            if block.get("type") == "tool-call":
                require(is_text(call_id := block.get("id")), "a tool call has no id")
                if call_id in self.pending:
                    raise Violation(f"the tool call id {quote(call_id)} is already in use")
                name, arguments = block.get("name", ABSENT), block.get("arguments", ABSENT)
                self.pending[call_id] = PendingCall(name, arguments, row["seq"])

    def start_call(self, row: Row) -> None:
        data = row["data"]
        call = self._pending(data["callId"])
        require(call.started_at is None, "the call has already started")
        as_asked = same(data.get("name", ABSENT), call.name) and same(data.get("arguments", ABSENT), call.arguments)
        require(as_asked, "its name or arguments are not those that the model gave")
        call.started_at = row["seq"]

    def settle_call(self, row: Row) -> None:
        is_fork_result = "error" in row["data"] and _check_fork_result(row)
        if row["surfaceOp"] != "append":
            self.require_in_turn(row)
            return
        self.require_in_step(row)
        call_id = row["data"]["message"]["toolCallId"]
        if self._pending(call_id).started_at is None and not is_fork_result and not _is_interrupted_result(row):
            kind = NewerOrFaulty if "error" in row["data"] else Violation  # It may be a new kind of stand-in.
            raise kind(f"the tool call {quote(call_id)} never started")
        del self.pending[call_id]

    def fold(self) -> Any:
        """The state as JSON. What holds text is named by the seq of its row."""
        calls = [[call_id, call.asked_at, call.started_at] for call_id, call in self.pending.items()]
        paused_at = None if self.paused is None else self._paused_at
        return [self.turn, self.step, self.last_turn, self.last_step, calls, paused_at]

    def restore(self, saved: Any, earlier: EarlierRows) -> None:
        self.turn, self.step, self.last_turn, self.last_step, calls, paused_at = saved
        asked = {seq: earlier.at(seq) for seq in {asked_at for _, asked_at, _ in calls}}
        for call_id, asked_at, started_at in calls:
            blocks = asked[asked_at]["data"]["message"]["content"]
            [block] = [each for each in blocks if each.get("type") == "tool-call" and each["id"] == call_id]
            name, arguments = block.get("name", ABSENT), block.get("arguments", ABSENT)
            self.pending[call_id] = PendingCall(name, arguments, asked_at, started_at)
        if paused_at is not None:
            self.note_pause(earlier.at(paused_at))

    def _pending(self, call_id: str) -> PendingCall:
        if call_id not in self.pending:
            raise Violation(f"no tool call {quote(call_id)} is pending")
        return self.pending[call_id]

    def _require_between_steps(self, row: Row) -> None:
        self.require_in_turn(row)
        if not same(row["data"].get("turn"), self.turn):
            raise Violation(f"it does not name the open turn, which is {self.turn}")
        if self.step is not None:
            raise Violation(f"step {self.step} is still open")


def not_started_parts(data: dict[str, Any], cause: str) -> tuple[int, str] | None:
    """The number that ends the id, and the text, of a result that stands in for a call which never started."""
    message, prefix = data["message"], f"{cause}-tool-result-{data['message']['toolCallId']}-"
    number = re.fullmatch("0|[1-9][0-9]{0,15}", message["id"][len(prefix) :])
    block = message["content"][0] if len(message["content"]) == 1 else None
    if (
        all(member(data, "error", key) == value for key, value in NOT_STARTED.items())
        and message["id"].startswith(prefix)
        and number
        and is_count(int(number[0]))
        and member(block, "type") == "text"
        and type(text := member(block, "text")) is str
    ):
        return int(number[0]), text
    return None


def _is_interrupted_result(row: Row) -> bool:
    parts = not_started_parts(row["data"], "interrupted")
    return parts is not None and parts[1] == NOT_STARTED_TEXT and "sourceEventSeqs" not in row


def _check_fork_result(row: Row) -> bool:
    """Whether the result claims to be a fork's stand-in for a call that never started. If so, it must be one."""
    data = row["data"]
    if member(data, "error", "code") != NOT_STARTED["code"]:
        return False
    if not data["message"]["id"].startswith("forked-tool-result-"):
        return False
    seq, _ = not_started_parts(data, "forked") or (None, None)
    if row["surfaceOp"] == "append":
        is_valid = seq == row["seq"] and "sourceEventSeqs" not in row
    else:
        is_valid = row.get("sourceEventSeqs") == [seq]
    if not is_valid:
        kind = NewerOrFaulty if seq is None else Violation
        raise kind("it is not the result that a fork writes for a call which never started")
    return True
