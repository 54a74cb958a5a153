"""The rule that lines up each tool call: its block in the answer, then one `tool/call` row, then one result.

`pairing` decides which rows belong to which call. This makes them agree, and moves or adds the ones that need it.
"""

import re
from collections import defaultdict
from typing import Any

from turnlog.format.jsontext import quote
from turnlog.format.repairs.log import CHUNKS, GAP, OPAQUE, Item, Log
from turnlog.format.repairs.pairing import Call, Exchange, Pairing, ToolRow, id_slots, is_same_result, never_started
from turnlog.format.repairs.streams import fill_in
from turnlog.format.shapes import is_text, member, objects_in
from turnlog.format.v4.closers import stand_in_result

_DAMAGE = "\ufffd"
_EMPTY_ID = "empty-call-id"
_STAND_IN_ID = re.compile(r"((?:interrupted|forked)-tool-result-).*(-\d+)", re.DOTALL)


def tool_calls(log: Log) -> None:
    """Line up every call of a log whose turns and steps are in order."""
    pairing = Pairing(log)
    for item in pairing.repeated_starts:
        log.set_aside("repeated-call", item, "a tool call is started twice")
    for item in pairing.orphans:
        log.set_aside("orphan-result", item, "a result's call is nowhere in the log")
    exchanges: defaultdict[Exchange, list[Call]] = defaultdict(list)
    for call in pairing.calls:
        exchanges[call.exchange].append(call)
    layout = _Layout(log)
    for exchange, calls in exchanges.items():
        layout.line_up(exchange, calls)
    log.items = layout.items()
    _rename_mentions(log, pairing.calls)
    for item in log.of_kind("tool/result"):
        for original in item.hides:
            if original.answer and _copy_identity(original, item) and original not in layout.renamed:
                log.report(
                    "call-mismatch", item, "a shortened result names another call than its original", "copy that"
                )


class _Layout:
    """Collects the rows that are moved or added, so that the log's list is rebuilt only once."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._before: defaultdict[Item, list[Item]] = defaultdict(list)
        self._after: defaultdict[Item, list[Item]] = defaultdict(list)
        self._moved: set[Item] = set()
        self.renamed: set[Item] = set()  # The results that now name another call or step.

    def items(self) -> list[Item]:
        items: list[Item] = []
        for item in self._log.items:
            items += self._before.get(item, ())
            items += () if item in self._moved else (item,)
            items += self._after.get(item, ())
        return items

    def line_up(self, exchange: Exchange, calls: list[Call]) -> None:
        # What is missing goes after the last row that is in place, and so before any message that interrupts.
        rows = [row for call in calls for row in (call.start, *call.results) if row and _is_in_place(row, call)]
        last = max([call.index for call in calls] + [row.index for row in rows])
        last = max(last, exchange.cut)  # A fork's parent does not have what is added.
        tail = self._after[self._log.items[last]]
        taken: set[str] = set()
        added_answer = None
        for number, call in enumerate(calls, 1):
            if call.answer is None:
                call.answer = added_answer = added_answer or self._add_answer(call)
            _settle_block(self._log, call, call.answer, number, taken)
            self._place_rows(call, call.answer, tail)

    def _add_answer(self, call: Call) -> Item:
        log, first_row = self._log, self._log.items[call.index]
        source = {"kind": "model", "provider": "unknown", "model": "unknown"}
        message: dict[str, Any] = {
            "id": log.new_id("answer", first_row),
            "role": "assistant",
            "source": source,
            "content": [],
        }
        answer = log.new_item("assistant/message", _numbers(call) | {"message": message}, first_row, surfaceOp="append")
        if log.version < 2:
            answer.row["sourceEventSeqs"] = []  # It has no chunks.
        else:
            answer.data["stream"] = []
        self._before[first_row].append(answer)
        return answer

    def _place_rows(self, call: Call, answer: Item, tail: list[Item]) -> None:
        log, start, name = self._log, call.start, quote(call.block["id"])
        result = _choose_result(log, call)
        # The result that counts takes the place of the call's first one.
        slot = next((row for row in call.results if _is_in_place(row, call)), None)
        place = self._before[slot.item] if slot else tail

        if start and (not _is_in_place(start, call) or (slot and slot.index < start.index)):
            log.report("misplaced-call", start.item, f"the tool call {name} is out of place", "move it to its answer")
            self._move(start.item, place)
        elif result and not start and not never_started(result.item):
            data = _numbers(call) | {"callId": call.block["id"]} | _spelling(call.block)
            place.append(log.new_item("tool/call", data, result.item))
            problem = f"the tool call {name} has a result but no start"
            log.report("unstarted-call", result.item, problem, "start it as the model asked")

        if result is None:
            if (end := call.exchange.end) and end.kind != GAP:
                tail.append(_stand_in(log, call, answer, end))
            return
        item = result.item
        item.answer = answer
        if result is not slot:
            if slot is None:
                log.report("late-result", item, f"the result of {name} is out of place", "move it to its call")
            self._move(item, place)
            item.row.pop("sourceEventSeqs", None)
            item.row |= {"sourceEventSeqs": [start.item.seq]} if start and not never_started(item) else {}
        if not _name_call(item, call.block["id"], call.exchange.step):
            return
        self.renamed.add(item)
        if not item.is_moved and call.block["id"] == call.stored_id:  # Otherwise the cause has been reported.
            if result.call_id:
                log.report(
                    "call-mismatch", item, "a result names its call or step wrongly", "name them as the answer does"
                )
            else:
                log.report(_EMPTY_ID, item, "a result's call id is blank", "copy it from the call")

    def _move(self, item: Item, place: list[Item]) -> None:
        item.is_moved = True
        self._moved.add(item)
        place.append(item)


def _is_in_place(row: ToolRow, call: Call) -> bool:
    return row.exchange is call.exchange and row.index >= call.index


def _settle_block(log: Log, call: Call, answer: Item, number: int, taken: set[str]) -> None:
    """Give the block an id that no other call of its exchange has, and make its stream and its start agree with it."""
    block, copies = call.block, [call.block, *call.pieces]
    call_id = call.ids[0] or call.ids[-1]
    if not call_id or call_id in taken:
        call_id = f"{call_id or 'call'}-{answer.fault_seq}-{number}"
    taken.add(call_id)
    if call_id != call.stored_id:
        action = f"call it {quote(call_id)} in the message, stream, call and result"
        if call.stored_id:
            problem = f"the tool call id {quote(call.stored_id)} is used twice in a step"
            log.report("repeated-call-id", answer, problem, action)
        else:
            log.report(_EMPTY_ID, answer, "a tool call has no id", action)
        for copy in copies:
            copy["id"] = call_id
    start = call.start.item if call.start else None
    started_as = [{"id": call_id, "name": start.data.get("name")}] if start else []
    if fill_in(copies + started_as):
        log.report(_EMPTY_ID, answer, "a tool call's id or name is blank in places", "copy it from the others")
    if not is_text(block.get("name")) and log.version < 3:
        log.decline("nameless-call", answer, "a tool call does not say which tool it is for")
    if start is None:
        return
    if not call.is_advertised and type(content := answer.message.get("content")) is list:
        content.append(block)
        log.report("unadvertised-call", start, f"no answer asks for the tool call {quote(call_id)}", "add its block")
    start.is_declined = answer.is_declined
    _settle_start(log, call, start)


def _settle_start(log: Log, call: Call, start: Item) -> None:
    """The block is what the model saw, so it decides, unless it is a damaged copy of the row."""
    block, data = call.block, start.data
    asked, given = block.get("arguments"), data.get("arguments")
    if _is_damaged_copy(asked, given) or _is_damaged_copy(given, asked):
        for holder in (data, block, *(piece for piece in call.pieces if "arguments" in piece)):
            holder["arguments"] = given if _DAMAGE in block["arguments"] else block["arguments"]
        problem = "one copy of a tool call's arguments has U+FFFD where the other has text"
        log.report("damaged-arguments", start, problem, "take the undamaged copy")
    due = _numbers(call) | {"callId": block["id"]} | _spelling(block)
    is_renamed = block["id"] != call.stored_id  # That has been reported.
    wrong = [key for key in due if not _is_same(data.get(key), due[key]) and not (key == "callId" and is_renamed)]
    if any(data.get(key) for key in wrong):
        problem = f"a tool call and its block differ in {' and '.join(wrong)}"
        log.report("call-mismatch", start, problem, "take the block's, which is what the model saw")
    elif wrong:
        log.report(_EMPTY_ID, start, f"a tool call has no {' and no '.join(wrong)}", "copy it from the message")
    data |= due


def _choose_result(log: Log, call: Call) -> ToolRow | None:
    """The latest result that says something new. A stand-in never displaces a real one. The rest are set aside."""
    call.results.sort(key=lambda row: row.index)
    chosen = None
    for row in call.results:
        if chosen is None:
            chosen = row
        elif is_same_result(chosen.item, row.item) or _STAND_IN_ID.fullmatch(str(row.item.message.get("id"))):
            log.set_aside("second-result", row.item, "a tool call has a second result, which adds nothing")
        else:
            action = f"use the one at seq {row.item.fault_seq}, and keep this one only as an ignorable record"
            log.set_aside("second-result", chosen.item, "a tool call has two different results", action)
            chosen = row
    return chosen


def _stand_in(log: Log, call: Call, answer: Item, end: Item) -> Item:
    call_id, (turn, step) = call.block["id"], call.exchange.step
    started_at = call.start.item.seq if call.start else None
    row = stand_in_result("interrupted", call_id, started_at, turn=turn, step=step, seq=end.fault_seq, time=0)
    if log.version < 4:
        message = row["data"]["message"]
        block = {"type": "tool-result"} | {key: message[key] for key in ("toolCallId", "isError", "content")}
        row["data"]["message"] = {"id": message["id"], "role": "user", "source": message["source"], "content": [block]}
    envelope = {key: row[key] for key in ("surfaceOp", "sourceEventSeqs") if key in row}
    result = log.new_item("tool/result", row["data"], call.start.item if call.start else answer, **envelope)
    result.answer = answer
    action = f"add an error result saying that {'its outcome is unknown' if call.start else 'it never ran'}"
    log.report("unanswered-call", end, f"the tool call {quote(call_id)} has no result", action)
    return result


def _name_call(result: Item, call_id: str, step: tuple[int, int]) -> bool:
    """Make a result name this call and step. Returns whether it did not already."""
    slots = [(result.data, "turn", step[0]), (result.data, "step", step[1])]
    changed = _assign([*slots, *((holder, key, call_id) for holder, key in id_slots(result))])
    if changed and never_started(result) and (parts := _STAND_IN_ID.fullmatch(str(result.message.get("id")))):
        result.message["id"] = parts[1] + call_id + parts[2]
    return changed


def _copy_identity(original: Item, shortened: Item) -> bool:
    """Give a replacement the ids and step of the result that it replaces. Returns whether they differed."""
    holder, key = id_slots(original)[0]
    differed = _name_call(shortened, holder[key], original.step)
    if "id" in shortened.message and "id" in original.message:
        differed |= _assign([(shortened.message, "id", original.message["id"])])
    return differed


def _rename_mentions(log: Log, calls: list[Call]) -> None:
    """Approvals, dispatches and jobs name the call that is running, so they follow its new id."""
    starts = {call.start.item: (call.start.call_id, call.block["id"]) for call in calls if call.start}
    running: dict[str, str] = {}
    for item in log.items:
        if item in starts:
            running.update([starts[item]])
        elif item.kind == "step/end":
            running = {}
        elif running and item.kind not in (OPAQUE, CHUNKS, "tool/call", "tool/result"):
            for holder in objects_in([item.data, member(item.data, "toolCall")]):
                for key in ("callId", "rootCallId", "parentCallId"):
                    if type(holder.get(key)) is str:
                        holder[key] = running.get(holder[key], holder[key])


def _is_damaged_copy(damaged: Any, sound: Any) -> bool:
    """Whether they differ only where the first has U+FFFD, as when a character is split between two reads."""
    if type(damaged) is not str or type(sound) is not str or _DAMAGE not in damaged or _DAMAGE in sound:
        return False
    first, *middle, last = re.split(f"{_DAMAGE}+", damaged)
    place = len(first)
    for part in middle:
        if (place := sound.find(part, place + 1)) < 0:
            return False
        place += len(part)
    return sound.startswith(first) and sound[place + 1 :].endswith(last) and place < len(sound) <= len(damaged)


def _assign(slots: list[tuple[dict[str, Any], str, Any]]) -> bool:
    changed = False
    for holder, key, value in slots:
        changed = changed or not _is_same(holder.get(key), value)
        holder[key] = value
    return changed


def _is_same(one: Any, other: Any) -> bool:
    return type(one) is type(other) and one == other


def _numbers(call: Call) -> dict[str, Any]:
    return dict(zip(("turn", "step"), call.exchange.step, strict=True))


def _spelling(block: dict[str, Any]) -> dict[str, Any]:
    return {key: block[key] for key in ("name", "arguments") if key in block}
