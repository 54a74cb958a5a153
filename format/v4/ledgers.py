"""The v4 rules that pair an event with an earlier one: requests, retries, dispatches, commands and titles."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, Protocol

from turnlog.format import jsontext
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import NewerOrFaulty, objects_in, require
from turnlog.format.v4.earlier import EarlierRows
from turnlog.format.v4.payloads import added_tools
from turnlog.format.v4.turns import ABSENT, Turns, same


class Ledger(Protocol):
    """What each of these classes offers, so that its state can go into a checkpoint."""

    def fold(self) -> Any:
        """Let go of what can be looked up again, and return the rest as JSON without conversation text."""

    def restore(self, saved: Any) -> None:
        """Go on from what `fold` returned."""


class Requests:
    """A developer message may add only a tool that a request header defines."""

    def __init__(self, earlier: EarlierRows) -> None:
        self.provider: Any = ABSENT
        self._earlier = earlier
        self._definable: dict[int, frozenset[str]] = {}  # By seq, the tools that a request header fully defines.
        self._latest: frozenset[str] = frozenset()

    def note(self, row: Row) -> None:
        self.provider = row["data"]["header"]["config"]["provider"]
        if (definable := _definable_tools(row)) != self._latest:  # Most headers repeat the tools, and can share a set.
            self._latest = definable
        self._definable[row["seq"]] = self._latest

    def check_additions(self, row: Row) -> None:
        for name in added_tools(row["data"]):
            seq = row["data"]["headerSeq"]
            if seq not in self._definable and (header := self._earlier.find(seq, "request/header")):
                self._definable[seq] = _definable_tools(header)
            defined = name in self._definable.get(seq, ())
            require(defined, f"headerSeq is not a request header that defines the tool {quote(name)}")

    def fold(self) -> Any:
        self._definable.clear()
        return [] if self.provider is ABSENT else [self.provider]

    def restore(self, saved: Any) -> None:
        self.provider = saved[0] if saved else ABSENT


def _definable_tools(request_header: Row) -> frozenset[str]:
    tools = request_header["data"]["header"].get("tools")
    named = [tool for tool in objects_in(tools) if type(tool.get("name")) is str]
    uses = Counter(tool["name"] for tool in named)
    return frozenset(
        tool["name"]
        for tool in (named if named and None not in tools else ())
        if uses[tool["name"]] == 1 and type(tool.get("description")) is str and type(tool.get("parameters")) is dict
    )


class Retries:
    """The retries of one request share an id and count up, and each starts at most once."""

    def __init__(self, turns: Turns, requests: Requests) -> None:
        self._turns, self._requests = turns, requests
        # By turn, step, provider and policy: the id of those retries, and the number of the latest.
        self._chains: dict[tuple[Hashable, ...], tuple[str, int]] = {}
        self._ids: set[str] = set()
        self._unstarted: dict[tuple[str, int], tuple[int | None, int]] = {}

    def schedule(self, row: Row) -> None:
        data, turn, step = row["data"], self._turns.turn, self._turns.last_step
        self._turns.require_in_turn(row)
        require(same(data.get("turn"), turn) and same(data.get("step"), step), "it does not name the latest step")
        require(same(data.get("provider", ABSENT), self._requests.provider), "its provider is not the latest request's")
        chain = (turn, step, *_identity(self._requests.provider, row), *_identity(data.get("policyKey", ABSENT), row))
        retry_id, number = self._chains.get(chain, (data["retryId"], 0))
        require(data["retry"] == number + 1, f"the next retry is number {number + 1}")
        require(data["retryId"] == retry_id, "its retryId is not that of the retries before it")
        require(number or retry_id not in self._ids, "its retryId belongs to other retries")
        self._chains[chain] = retry_id, number + 1
        self._ids.add(retry_id)
        self._unstarted[retry_id, number + 1] = turn, step

    def start(self, row: Row) -> None:
        data = row["data"]
        place = self._unstarted.pop((data["retryId"], data["retry"]), None)
        matches = place and same(data.get("turn"), place[0]) and same(data.get("step"), place[1])
        require(matches, "no such retry is waiting to start")

    def fold(self) -> Any:
        latest_step = self._turns.turn, self._turns.last_step
        self._chains = {chain: retries for chain, retries in self._chains.items() if chain[:2] == latest_step}
        return [list(self._chains.items()), list(self._ids), list(self._unstarted.items())]

    def restore(self, saved: Any) -> None:
        chains, ids, unstarted = saved
        self._chains = {tuple(chain): (retry_id, number) for chain, (retry_id, number) in chains}
        self._ids = set(ids)
        self._unstarted = {(retry_id, number): (turn, step) for (retry_id, number), (turn, step) in unstarted}


def _identity(value: Any, row: Row) -> tuple[str, Hashable]:
    """A key that is equal for two values exactly if `same` holds for them, and that JSON can store."""
    if value is ABSENT:
        return "absent", None
    if type(value) in (dict, list):
        return "object", row["seq"]
    return "boolean" if type(value) is bool else "value", value


class Dispatches:
    """A call that a program makes to a tool starts once, under a known parent, and ends as it started."""

    _REPEATED = ("rootCallId", "parentCallId", "name", "arguments")

    def __init__(self, earlier: EarlierRows) -> None:
        self._earlier = earlier
        self._roots: dict[str, str] = {}
        self._unsettled: dict[str, Row | int] = {}  # By id, the row that started it, or once folded that row's seq.

    def start(self, row: Row) -> None:
        data = row["data"]
        root, parent = data["rootCallId"], data["parentCallId"]
        require(data["subCallId"] not in self._roots, "its subCallId was used before")
        require(root in (parent, self._roots.get(parent)), "its parent is neither its root nor a call under that root")
        self._roots[data["subCallId"]] = root
        self._unsettled[data["subCallId"]] = row

    def settle(self, row: Row) -> None:
        started = self._unsettled.pop(row["data"]["subCallId"], None)
        if isinstance(started, int):
            started = self._earlier.at(started)
        is_same = started is not None and jsontext.equal(self._repeated(started), self._repeated(row))
        require(is_same, "no such dispatch is under way")

    def fold(self) -> Any:
        self._unsettled = {key: row if isinstance(row, int) else row["seq"] for key, row in self._unsettled.items()}
        return [self._roots, self._unsettled]

    def restore(self, saved: Any) -> None:
        self._roots, self._unsettled = saved

    def _repeated(self, row: Row) -> dict[str, Any]:
        return {key: row["data"][key] for key in self._REPEATED if key in row["data"]}


class Commands:
    """A command runs once, and is done only after it has run."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._seqs: set[int] = set()

    def run(self, row: Row) -> None:
        require(row["data"]["commandId"] not in self._ids, "its commandId was used before")
        self._ids.add(row["data"]["commandId"])
        self._seqs.add(row["seq"])

    def done(self, row: Row) -> None:
        require(row["data"]["commandId"] in self._ids, "no such command was run")
        require(row["data"].get("sourceEventSeq") not in self._seqs, "it cites another command event")
        self._seqs.add(row["seq"])

    def fold(self) -> Any:
        return [list(self._ids), list(self._seqs)]

    def restore(self, saved: Any) -> None:
        self._ids, self._seqs = map(set, saved)


class Titles:
    """A title is made from messages that a human wrote."""

    def __init__(self, earlier: EarlierRows) -> None:
        self.latest: int | None = None  # The seq of the latest title.
        self._earlier = earlier
        self._human_seqs: set[int] = set()

    def note_message(self, row: Row) -> None:
        if row["data"]["source"]["kind"] == "user":
            self._human_seqs.add(row["seq"])

    def check(self, row: Row) -> None:
        for seq in row["data"]["messageSeqs"]:
            if seq not in self._human_seqs and (message := self._earlier.find(seq, "user/message")):
                self.note_message(message)
            if seq not in self._human_seqs:
                raise NewerOrFaulty("it cites an event that is no human's message")
        if row["type"] == "session/title":
            self.latest = row["seq"]

    def fold(self) -> Any:
        self._human_seqs.clear()
        return self.latest

    def restore(self, saved: Any) -> None:
        self.latest = saved
