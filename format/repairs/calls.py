"""The rule that gives each tool call an id of its own, a start and a result."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from turnlog.format.jsontext import quote
from turnlog.format.repairs.log import CHUNKS, GAP, OPAQUE, Item, Log, message_of
from turnlog.format.shapes import is_text, member, objects_in
from turnlog.format.v4.closers import stand_in_result
from turnlog.format.v4.turns import NOT_STARTED

_Object = dict[str, Any]
_REPLACEMENT = "\ufffd"
_EMPTY_ID = "empty-call-id"


class _Call(msgspec.Struct, eq=False):
    block: _Object
    stored_id: str
    asked_by: Item
    pieces: list[_Object]  # What the stream holds of it.
    start: Item | None = None


def tool_calls(log: Log) -> None:
    calls = _Calls(log)
    for item in log.items:
        calls.take(item)
    calls.check_pairing()
    log.items = [item for place in calls.places for item in place]
    _mend_abandoned_streams(log)


class _Calls:
    def __init__(self, log: Log) -> None:
        self._log = log
        self.places: list[list[Item]] = [[]]
        self._after_last_call = self.places[0]  # Where a missing result goes: before any message that interrupts.
        # Dicts serve as ordered sets.
        self._pending: dict[str, _Call] = {}
        self._by_stored_id: defaultdict[str, dict[_Call, None]] = defaultdict(dict)
        self._by_start: dict[int, _Call] = {}
        self._paired_by_order: dict[str, Item] = {}
        self._renamed_results: dict[int | None, str] = {}

    def take(self, item: Item) -> None:
        kind = item.kind
        if kind == "assistant/message":
            self._announce(item)
        elif kind == "tool/call":
            self._start(item)
        elif kind == "tool/result" and item.replaces:
            if call_id := self._renamed_results.get(self._log.replaced_seq(item)):
                self._rename_result(item, call_id)
        elif kind == "tool/result":
            self._settle(item)
        elif kind == "step/end":
            self._answer_the_rest(item)
        elif kind == GAP:
            self._forget()
        elif self._pending and kind not in (OPAQUE, CHUNKS):
            self._rename_mentions(item)
        self.places[-1].append(item)
        if kind in ("assistant/message", "tool/call", "tool/result") or item.is_cut:
            self._after_last_call = self.places[-1]
            self.places.append([])

    def _announce(self, item: Item) -> None:
        log = self._log
        blocks = [block for block in objects_in(message_of(item).get("content")) if block.get("type") == "tool-call"]
        streamed = list(_pieces(item).values()) if blocks else []
        if len(streamed) != len(blocks):
            streamed = [[] for _ in blocks]
        for index, (block, pieces) in enumerate(zip(blocks, streamed, strict=True), 1):
            stored_id = _id(block.get("id"))
            call_id = stored_id or _first(pieces, "id")
            if not call_id or call_id in self._pending:
                call_id = f"{call_id or 'call'}-{item.at}-{index}"
            if call_id != stored_id:
                fault = ("repeated-call-id", f"the tool call id {quote(stored_id)} is used twice in a step")
                kind, problem = fault if stored_id else (_EMPTY_ID, "a tool call has no id")
                log.report(kind, item, problem, f"call it {quote(call_id)} in the message, stream, call and result")
                for holder in (block, *pieces):
                    holder["id"] = call_id
            if _fill_in([block, *pieces]):
                log.report(_EMPTY_ID, item, "a tool call's id or name is blank in places", "copy it from the others")
            if not is_text(block.get("name")) and log.version < 3:
                log.decline("nameless-call", item, "a tool call does not say which tool it is for")
            self._pending[call_id] = call = _Call(block, stored_id, item, pieces)
            self._by_stored_id[stored_id][call] = None

    def _named(self, stored_id: str) -> Iterator[_Call]:
        """The pending calls that an id may mean, in the order in which the model asked."""
        if self._by_stored_id.get(stored_id):
            yield from self._by_stored_id[stored_id]
        elif stored_id in self._pending:
            yield self._pending[stored_id]
        elif not stored_id:
            yield from self._pending.values()

    def _start(self, item: Item) -> None:
        data, stored_id = item.data, _id(item.data.get("callId"))
        fitting = (call for call in self._named(stored_id) if call.start is None and _may_be(call.block, data))
        if (call := next(fitting, None)) is None:
            # It is no call that the model made, which converting the log will say. Yet that one has had a start.
            if call := next((call for call in self._named(stored_id) if call.start is None), None):
                call.start, self._by_start[item.seq] = item, call
            return
        call.start, self._by_start[item.seq] = item, call
        block = call.block
        if (stored_id != block["id"] == call.stored_id) or data.get("name") != block.get("name"):
            self._log.report(_EMPTY_ID, item, "a tool call's id or name is blank", "copy it from the message")
        data |= {"callId": block["id"]} | ({"name": block["name"]} if "name" in block else {})
        item.is_blocked = call.asked_by.is_blocked
        if data.get("arguments") != block.get("arguments"):
            sound = data["arguments"] if _REPLACEMENT in block["arguments"] else block["arguments"]
            for holder in (data, block, *(piece for piece in call.pieces if "arguments" in piece)):
                holder["arguments"] = sound
            problem = "one copy of a tool call's arguments has U+FFFD where the other has text"
            self._log.report("damaged-arguments", item, problem, "take the undamaged copy")

    def _settle(self, item: Item) -> None:
        stored_id = _id(next((holder[key] for holder, key in _id_slots(item) if _id(holder.get(key))), ""))
        cited = item.row.get("sourceEventSeqs")
        call = self._by_start.get(cited[0]) if type(cited) is list and cited and type(cited[0]) is int else None
        if call is None or stored_id not in ("", call.stored_id, call.block["id"]):
            call = self._pair_by_order(item, stored_id)
        if call is None:
            return
        call_id = call.block["id"]
        if call_id != call.stored_id:
            self._rename_result(item, call_id)
        elif not all(_id(holder.get(key)) for holder, key in _id_slots(item)):
            self._log.report(_EMPTY_ID, item, "a result's call id is blank", "copy it from the call")
            self._rename_result(item, call_id)
        if call.start:
            del self._by_start[call.start.seq]
        elif not _never_started(item):
            data = {key: item.data.get(key) for key in ("turn", "step")} | {"callId": call_id}
            data |= {key: call.block[key] for key in ("name", "arguments") if key in call.block}
            self.places[-1].append(self._log.mint("tool/call", data, item))
            problem = f"the tool call {quote(call_id)} has a result but no start"
            self._log.report("unstarted-call", item, problem, "start it as the model asked")
        del self._pending[call_id], self._by_stored_id[call.stored_id][call]

    def _pair_by_order(self, result: Item, stored_id: str) -> _Call | None:
        started = not _never_started(result)
        fitting = (call for call in self._named(stored_id) if bool(call.start) == started)
        call = next(fitting, None) or next(self._named(stored_id), None)
        if call and started and next(fitting, None):
            self._paired_by_order[stored_id] = result
        return call

    def _rename_result(self, item: Item, call_id: str) -> None:
        for holder, key in _id_slots(item):
            holder[key] = call_id
        self._renamed_results[item.seq] = call_id
        message = message_of(item)
        if _never_started(item) and (parts := re.fullmatch(r"(\w+-tool-result-).*(-\d+)", _id(message.get("id")))):
            message["id"] = parts[1] + call_id + parts[2]

    def _rename_mentions(self, item: Item) -> None:
        """Approvals, dispatches and jobs name the call that is running."""
        for holder in objects_in([item.data, member(item.data, "toolCall")]):
            for key in ("callId", "rootCallId", "parentCallId"):
                if type(holder.get(key)) is str:
                    running = [call for call in self._by_stored_id.get(holder[key], ()) if call.start]
                    holder[key] = running[-1].block["id"] if running else holder[key]

    def check_pairing(self) -> None:
        """Order tells which result is whose only if none is missing."""
        for stored_id, result in self._paired_by_order.items():
            if any(call.start for call in self._named(stored_id)):
                self._log.decline("ambiguous-result", result, "a result fits several calls that share an id")

    def _answer_the_rest(self, end: Item) -> None:
        log = self._log
        self.check_pairing()
        for call_id, call in self._pending.items():
            turn, step, start = end.data["turn"], end.data["step"], call.start.seq if call.start else None
            row = stand_in_result("interrupted", call_id, start, turn=turn, step=step, seq=end.at, time=0)
            if log.version < 4:
                row["data"]["message"] = _wrapped(row["data"]["message"])
            envelope = {key: row[key] for key in ("surfaceOp", "sourceEventSeqs") if key in row}
            result = log.mint("tool/result", row["data"], self._after_last_call[-1], **envelope)
            result.answers = call.asked_by
            self._after_last_call.append(result)
            action = f"add an error result saying that {'its outcome is unknown' if call.start else 'it never ran'}"
            log.report("unanswered-call", end, f"the tool call {quote(call_id)} has no result", action)
        self._forget()

    def _forget(self) -> None:
        for table in (self._pending, self._by_stored_id, self._by_start, self._paired_by_order):
            table.clear()


def _mend_abandoned_streams(log: Log) -> None:
    """Calls that were streamed and reached no message: the answer failed, or was cut off."""
    for item in log.of_kind(CHUNKS, "assistant/attempt", "assistant/message") if log.version < 3 else ():
        for index, pieces in _pieces(item).items():
            if any(_needs_an_id(piece) for piece in pieces):
                call_id = _first(pieces, "id") or f"call-{item.at}-{index}"
                for piece in pieces:
                    piece["id"] = call_id
                _fill_in(pieces)
                log.report(_EMPTY_ID, item, "a streamed tool call has no id", f"call it {quote(call_id)}")


def _pieces(item: Item) -> dict[int, list[_Object]]:
    """The deltas and the finished block of each tool call in an answer's stream, by block index."""
    found: defaultdict[int, list[_Object]] = defaultdict(list)
    stored = [(row["type"], row["data"]) for stretch in (item, *item.chunks) for row in stretch.rows]
    for kind, record in stored or [(each.get("type"), each) for each in objects_in(item.data.get("stream"))]:
        if kind != "tool-call-chunks":
            record = record.get("chunk")
            kind = member(record, "type")
        if type(index := member(record, "index")) is not int:
            continue
        if kind in ("tool-call-chunks", "tool-call-delta"):
            found[index].append(record)
        elif kind == "block-end" and member(record, "block", "type") == "tool-call":
            found[index].append(record["block"])
    return found


def _fill_in(copies: list[_Object]) -> bool:
    """Give every part of one call the id and name that some part has. Whether any lacked them."""
    call_id, name = _first(copies, "id"), _first(copies, "name")
    without_id = [copy for copy in copies if _needs_an_id(copy)]
    without_name = [copy for copy in copies if name and "arguments" in copy and not is_text(copy.get("name"))]
    for copy in copies if without_id else ():
        copy["id"] = _id(copy.get("id")) or call_id
    for copy in without_name:
        copy["name"] = name
    return bool(without_id or without_name)


def _needs_an_id(piece: _Object) -> bool:
    return piece.get("type") != "tool-call-delta" and not is_text(piece.get("id"))


def _first(copies: list[_Object], key: str) -> str:
    return next((copy[key] for copy in copies if is_text(copy.get(key))), "")


def _id(value: Any) -> str:
    return value if type(value) is str else ""


def _may_be(block: _Object, start: _Object) -> bool:
    asked, given = block.get("arguments"), start.get("arguments")
    is_same = asked == given or _is_damaged_copy(asked, given) or _is_damaged_copy(given, asked)
    return is_same and start.get("name") in (block.get("name"), "")


def _is_damaged_copy(damaged: Any, sound: Any) -> bool:
    """Whether they differ only where the first has U+FFFD, as when a character is split between two reads."""
    if type(damaged) is not str or type(sound) is not str or _REPLACEMENT not in damaged or _REPLACEMENT in sound:
        return False
    first, *middle, last = re.split(f"{_REPLACEMENT}+", damaged)
    place = len(first)
    for part in middle:
        if (place := sound.find(part, place + 1)) < 0:
            return False
        place += len(part)
    return sound.startswith(first) and sound[place + 1 :].endswith(last) and place < len(sound) <= len(damaged)


def _never_started(result: Item) -> bool:
    return bool(member(result.data, "error", "code") == NOT_STARTED["code"])


def _id_slots(result: Item) -> list[tuple[_Object, str]]:
    """Where a result names its call."""
    message = message_of(result)
    if message is result.data:
        return [(message, "callId")]
    wrappers = [block for block in objects_in(message.get("content")) if block.get("type") == "tool-result"]
    holders = [message] if message.get("role") == "tool" else wrappers[:1]
    return [(source, "callId") for source in objects_in([message.get("source")])] + [(h, "toolCallId") for h in holders]


def _wrapped(message: _Object) -> _Object:
    """A v4 result's message in the form of earlier versions."""
    block = {"type": "tool-result"} | {key: message[key] for key in ("toolCallId", "isError", "content")}
    return {"id": message["id"], "role": "user", "source": message["source"], "content": [block]}
