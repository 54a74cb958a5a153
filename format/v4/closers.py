"""The events that resuming and forking add to a log, so that the next turn can begin."""

from collections.abc import Sequence
from typing import Literal

from turnlog.format import jsontext
from turnlog.format.event import Event
from turnlog.format.rows import END_SEED, Row
from turnlog.format.v4.turns import NOT_STARTED, NOT_STARTED_TEXT, Turns
from turnlog.format.v4.validator import Validator

Cause = Literal["interrupted", "forked"]

_OUTCOME_UNKNOWN = {"name": "ToolOutcomeUnknownError", "code": "TOOL_OUTCOME_UNKNOWN"}
_CAUTION = "Repeat it only if that is harmless. Otherwise check its effects, or ask the user, first."
# What the model is told, by cause and by whether the call had started.
_TEXTS = {
    ("interrupted", True): f"This call began, but no result was saved, so its outcome is unknown. {_CAUTION}",
    ("interrupted", False): NOT_STARTED_TEXT,
    (
        "forked",
        True,
    ): f"This branch saw the call begin but not end. The parent session may have finished it. {_CAUTION}",
    ("forked", False): f"This branch never saw the call begin. The parent session may have run it later. {_CAUTION}",
}


def stand_in_result(
    cause: Cause, call_id: str, started_at: int | None, *, turn: int, step: int, seq: int, time: int
) -> Row:
    """The result of a call whose real one is not in the log. `started_at` is the seq of its `tool/call`, if any."""
    message = {
        "id": f"{cause}-tool-result-{call_id}-{seq}",
        "role": "tool",
        "toolCallId": call_id,
        "isError": True,
        "source": {"kind": "tool", "callId": call_id},
        "content": [{"type": "text", "text": _TEXTS[cause, started_at is not None]}],
    }
    error = NOT_STARTED if started_at is None else _OUTCOME_UNKNOWN
    data = {"turn": turn, "step": step, "message": message, "error": dict(error)}
    row = {"type": "tool/result", "seq": seq, "time": time, "data": data, "surfaceOp": "append"}
    return row if started_at is None else row | {"sourceEventSeqs": [started_at]}


def closers(turns: Turns, cause: Cause, seq: int, time: int) -> list[Row]:
    """What closes the open calls, step and turn, numbered from `seq`."""
    turn, step = turns.turn, turns.step
    if turn is None:
        return []
    rows = []
    if step is not None:
        rows = [
            stand_in_result(cause, call_id, call.started_at, turn=turn, step=step, seq=at, time=time)
            for at, (call_id, call) in enumerate(turns.pending.items(), seq)
        ]
        rows.append({"type": "step/end", "seq": seq + len(rows), "time": time, "data": {"turn": turn, "step": step}})
    data = {"turn": turn, "reason": {"kind": cause}}
    return [*rows, {"type": "turn/end", "seq": seq + len(rows), "time": time, "data": data}]


def resume_rows(log: Validator, now: int) -> list[Row]:
    """Nothing if the log was just resumed. A crash may keep any prefix of these, so each prefix is valid."""
    if log.turns.paused is not None:
        # The turn was left open on purpose. A compaction was not, and the marker abandons it.
        return [] if log.compaction.open is None else [_marker(log.next_seq, now)]
    rows = []
    if log.compaction.open is not None and log.turns.turn is not None:
        rows.append(_marker(log.next_seq, log.last_time))  # No turn may end until the compaction is abandoned.
    rows += closers(log.turns, "interrupted", log.next_seq + len(rows), log.last_time)
    if rows or log.last_type != END_SEED:
        rows.append(_marker(log.next_seq + len(rows), now))
    return rows


def fork_rows(inherited: Sequence[Event], created_at: int) -> list[Row]:
    """A fork's first own events, after the sound events that it inherits."""
    seq, time = len(inherited), inherited[-1].time if inherited else created_at
    marker = _marker(seq, time) | {"data": {"inherited": True}}
    return [marker, *closers(_open_turn(inherited), "forked", seq + 1, time)]


def _open_turn(events: Sequence[Event]) -> Turns:
    """The state of the turn that is open after these events. Only that turn's events are parsed."""
    turns = Turns()
    start = next((event for event in reversed(events) if event.type in ("turn/start", "turn/end")), None)
    if start is not None and start.type == "turn/start":
        turns.last_turn = int(start.data["turn"]) - 1
        rules = {
            "turn/start": turns.start_turn,
            "step/start": turns.start_step,
            "step/end": turns.end_step,
            "assistant/message": turns.announce_calls,
            "tool/call": turns.start_call,
            "tool/result": turns.settle_call,
        }
        for event in events[start.seq :]:
            if event.type in rules:
                rules[event.type](jsontext.loads(event.line))
    return turns


def _marker(seq: int, time: int) -> Row:
    return {"type": END_SEED, "seq": seq, "time": time, "data": {}}
