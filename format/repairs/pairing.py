"""Works out which block, `tool/call` row and result belong together, wherever in the log each of them is.

Each pass groups the rows that are still unpaired by a key, and pairs a group with the calls that have the same key.
The passes go from the strongest evidence to the weakest, so the work is linear. `calls` then acts on the outcome.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import msgspec

from turnlog.format import jsontext
from turnlog.format.jsontext import quote
from turnlog.format.repairs.log import GAP, Item, Log
from turnlog.format.repairs.streams import Piece, call_pieces, first_text
from turnlog.format.shapes import is_text, member, objects_in
from turnlog.format.v4.turns import NOT_STARTED

StepNumbers = tuple[int, int]


class Exchange(msgspec.Struct, eq=False):
    """The part of a step in which an answer's calls run: from that answer until the model speaks again."""

    step: StepNumbers
    answer: Item | None = None  # The latest. Consecutive answers share an exchange, as they are sent as one.
    end: Item | None = None  # None if the log stops within it.
    cut: int = -1  # The index of the end of the inherited part, if that lies within it.


class ToolRow(msgspec.Struct, eq=False):
    """A `tool/call` or an appended `tool/result`, and where it was found."""

    item: Item
    index: int  # In the log's items.
    call_id: str  # Empty if it is blank.
    exchange: Exchange | None  # None between steps.
    answer: Item | None  # The exchange's latest answer before it.
    is_paired: bool = False


class Call(msgspec.Struct, eq=False):
    """One call by the model, with the rows that belong to it."""

    block: dict[str, Any]
    pieces: list[Piece]  # What the stream holds of it.
    stored_id: str  # The block's, or empty.
    ids: list[str]  # Every id by which a row may name it.
    answer: Item | None  # None if the model's answer is not in the log.
    index: int
    exchange: Exchange
    is_advertised: bool = True  # False if the block was made from the `tool/call` row.
    start: ToolRow | None = None
    results: list[ToolRow] = msgspec.field(default_factory=list)


class Pairing:
    """The calls of a log whose turns and steps are in order, and the rows that belong to none of them."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.calls: list[Call] = []
        self.repeated_starts: list[Item] = []
        self.orphans: list[Item] = []
        self._starts: list[ToolRow] = []
        self._results: list[ToolRow] = []
        self._by_start: dict[int, Call] = {}  # By the seq of a `tool/call`, which a result may cite.
        self._scan()
        self._pair_starts()
        self.calls.sort(key=lambda call: call.index)
        self._pair_results()

    def _scan(self) -> None:
        exchange: Exchange | None = None
        follows_answer = False
        for index, item in enumerate(self._log.items):
            kind = item.kind
            if kind == "step/start":
                exchange, follows_answer = Exchange(item.step), False
            elif kind == "tool/call" or (kind == "tool/result" and not item.replaces):
                is_start = kind == "tool/call"
                call_id = _text(item.data.get("callId")) if is_start else next(iter(_named_ids(item)), "")
                row = ToolRow(item, index, call_id, exchange, exchange.answer if exchange else None)
                (self._starts if is_start else self._results).append(row)
                follows_answer = follows_answer and is_start
            elif exchange is None:
                continue
            elif kind in ("step/end", GAP):
                exchange.end, exchange = item, None
            elif kind == "assistant/message":
                if not follows_answer:
                    exchange.end, exchange = item, Exchange(exchange.step)
                exchange.answer, follows_answer = item, True
                self._add_calls(item, index, exchange)
            elif exchange.answer in item.hides:  # Whatever its calls still lack has to come before it is hidden.
                exchange.end, exchange, follows_answer = item, Exchange(exchange.step), False
            elif item.is_cut:
                exchange.cut = index
            elif kind == "user/message":
                follows_answer = False

    def _add_calls(self, answer: Item, index: int, exchange: Exchange) -> None:
        blocks = [block for block in objects_in(answer.message.get("content")) if block.get("type") == "tool-call"]
        streamed = list(call_pieces(answer).values()) if blocks else []
        if len(streamed) != len(blocks):
            streamed = [[] for _ in blocks]
        for block, pieces in zip(blocks, streamed, strict=True):
            stored_id = _text(block.get("id"))
            ids = [stored_id or first_text(pieces, "id")]
            self.calls.append(Call(block, pieces, stored_id, ids, answer, index, exchange))

    def _pair_starts(self) -> None:
        def pair(row_key: Callable[[ToolRow], Hashable], call_key: Callable[[Call], Hashable]) -> None:
            for rows, calls in self._groups(self._starts, row_key, call_key, lambda call: call.start is None):
                for row, call in zip(rows, calls, strict=False):
                    self._give_start(call, row)

        pair(lambda row: (row.call_id, _arguments(row.item.data)), lambda call: (call.ids[0], _arguments(call.block)))
        pair(lambda row: row.call_id, lambda call: call.ids[0])
        # The row has another id than the block. If a result names the block, then the row is another call's.
        named = {(row.item.step, row.call_id) for row in self._results}
        pair(
            lambda row: (_text(row.item.data.get("name")), _arguments(row.item.data)),
            lambda call: (
                (call.exchange.step, call.ids[0]) not in named
                and (_text(call.block.get("name")), _arguments(call.block))
            ),
        )
        pair(lambda row: not row.call_id, lambda call: True)

        in_step = {(call.exchange.step, call.ids[-1]): call for call in self.calls if call.start}
        unstarted = _by_id(call for call in self.calls if call.start is None)
        for row in self._starts:
            if row.is_paired:
                continue
            twin = in_step.get((row.item.step, row.call_id)) if row.call_id else None
            earlier = unstarted[row.call_id]
            if twin and twin.start:
                if _arguments(row.item.data) not in (_arguments(twin.block), _arguments(twin.start.item.data)):
                    self._log.decline("ambiguous-call", row.item, f"two different calls are {quote(row.call_id)}")
                self.repeated_starts.append(row.item)
                self._by_start[row.item.seq] = twin
            elif earlier and earlier[0].index < row.index and _arguments(earlier[0].block) == _arguments(row.item.data):
                self._give_start(earlier.popleft(), row)
            elif row.exchange and is_text(row.item.data.get("name")):
                block = {"type": "tool-call", "id": row.call_id}
                block |= {key: row.item.data.get(key) for key in ("name", "arguments")}
                call = Call(block, [], row.call_id, [row.call_id], row.answer, row.index, row.exchange, False)
                self.calls.append(call)
                in_step[row.item.step, row.call_id] = call
                self._give_start(call, row)
            else:
                self._log.decline("ambiguous-call", row.item, "a tool call belongs to no answer and no step")

    def _give_start(self, call: Call, row: ToolRow) -> None:
        call.start, row.is_paired = row, True
        self._by_start[row.item.seq] = call
        if row.call_id:
            call.ids.append(row.call_id)

    def _pair_results(self) -> None:
        for row in self._results:
            call, named = self._cited_call(row), _named_ids(row.item)
            if call and (not named or not named.keys().isdisjoint(call.ids)):
                _give_result(call, row)
            elif len(named) > 1:
                self._decline(row, "a result names two different calls")

        def pair(row_key: Callable[[ToolRow], Hashable], call_key: Callable[[Call], Hashable]) -> None:
            for rows, calls in self._groups(self._results, row_key, call_key, lambda call: not call.results):
                # Order tells which result is whose only if none is missing.
                calls = calls if len(rows) >= len(calls) else [call for call in calls if call.start]
                if len(rows) < len(calls):
                    self._decline(rows[-1], "a result fits several calls that share an id")
                for row, call in zip(rows, calls, strict=False):
                    _give_result(call, row)

        # A result that says that its call never ran belongs to a call without a start.
        pair(lambda row: (row.call_id, never_started(row.item)), lambda call: not call.start and (call.ids[0], True))
        pair(lambda row: row.call_id, lambda call: call.ids[-1])
        pair(lambda row: row.call_id, lambda call: call.ids[0])
        pair(lambda row: not row.call_id, lambda call: True)
        self._pair_leftover_results()

    def _pair_leftover_results(self) -> None:
        """Each is the late result of an earlier call, or a further result of a call that has one, or an orphan."""
        unanswered = _by_id(call for call in self.calls if not call.results)
        everyone = _by_id(self.calls)
        in_step: defaultdict[tuple[StepNumbers, str], list[Call]] = defaultdict(list)
        for call in self.calls:
            in_step[call.exchange.step, call.ids[-1]].append(call)
        for row in self._results:
            if row.is_paired:
                continue
            waiting = unanswered[row.call_id]
            while waiting and waiting[0].results:
                waiting.popleft()
            # Two candidates are enough to know that there are several.
            late = [waiting[place] for place in range(min(2, len(waiting))) if waiting[place].index < row.index]
            here = in_step[row.item.step, row.call_id][-2:]
            if here and any(is_same_result(row.item, each.item) for each in here[-1].results[-1:]):
                candidates = here[-1:]
            else:
                cited = self._cited_call(row)
                candidates = list(dict.fromkeys(late + here))
                candidates = candidates or ([cited] if cited and not cited.results else [])
                same_id = everyone[row.call_id]
                candidates = candidates or [same_id[place] for place in range(min(2, len(same_id)))]
            if len(candidates) == 1:
                _give_result(candidates[0], row)
            elif late or here:
                self._decline(row, "a result fits several calls that share an id")
            else:
                self.orphans.append(row.item)

    def _groups(
        self,
        rows: list[ToolRow],
        row_key: Callable[[ToolRow], Hashable],
        call_key: Callable[[Call], Hashable],
        is_free: Callable[[Call], bool],
    ) -> Iterator[tuple[list[ToolRow], list[Call]]]:
        """The unpaired rows and free calls that have the same key and step. A call whose key is False sits it out.

        Rows that lie in the step which they name come first. The others are tried in the one, and then in the other.
        """
        step_choices: tuple[Callable[[ToolRow], StepNumbers | None], ...] = (
            lambda row: row.item.step if row.exchange and row.exchange.step == row.item.step else None,
            lambda row: row.item.step,
            lambda row: row.exchange.step if row.exchange else None,
        )
        for step_of in step_choices:
            groups: defaultdict[Hashable, tuple[list[ToolRow], list[Call]]] = defaultdict(lambda: ([], []))
            for row in rows:
                if not row.is_paired:
                    groups[step_of(row), row_key(row)][0].append(row)
            for call in filter(is_free, self.calls) if groups else ():
                if (key := call_key(call)) is not False and (call.exchange.step, key) in groups:
                    groups[call.exchange.step, key][1].append(call)
            yield from (group for group in groups.values() if group[1])

    def _cited_call(self, result: ToolRow) -> Call | None:
        cited = result.item.row.get("sourceEventSeqs")
        return self._by_start.get(cited[0]) if type(cited) is list and cited and type(cited[0]) is int else None

    def _decline(self, result: ToolRow, problem: str) -> None:
        result.is_paired = True
        self._log.decline("ambiguous-result", result.item, problem)


def id_slots(result: Item) -> list[tuple[dict[str, Any], str]]:
    """Where a result names its call: each object with the key in it."""
    message = result.message
    if message is result.data:
        return [(message, "callId")]
    sources = [(source, "callId") for source in objects_in([message.get("source")])]
    return [*sources, (result_body(result), "toolCallId")]


def result_body(result: Item) -> dict[str, Any]:
    """The object with a result's content. Before v4, that is a block inside its message."""
    message = result.message
    wrappers = (block for block in objects_in(message.get("content")) if block.get("type") == "tool-result")
    return message if message.get("role") == "tool" else next(wrappers, message)


def is_same_result(one: Item, other: Item) -> bool:
    """Whether two results tell the model the same."""
    return all(jsontext.equal(result_body(one).get(key), result_body(other).get(key)) for key in ("content", "isError"))


def never_started(result: Item) -> bool:
    """Whether the result says that its call never ran."""
    return bool(member(result.data, "error", "code") == NOT_STARTED["code"])


def _give_result(call: Call, row: ToolRow) -> None:
    call.results.append(row)
    row.is_paired = True


def _named_ids(result: Item) -> dict[str, None]:
    return {holder[key]: None for holder, key in id_slots(result) if is_text(holder.get(key))}


def _by_id(calls: Iterable[Call]) -> defaultdict[str, deque[Call]]:
    found: defaultdict[str, deque[Call]] = defaultdict(deque)
    for call in calls:
        found[call.ids[-1]].append(call)
    return found


def _arguments(holder: dict[str, Any]) -> str:
    return _text(holder.get("arguments"))


def _text(value: Any) -> str:
    return value if type(value) is str else ""
