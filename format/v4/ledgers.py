"""The v4 rules that pair an event with an earlier one: requests, retries, dispatches, commands and titles."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from turnlog.format import jsontext
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import objects_in, require
from turnlog.format.v4.payloads import added_tools
from turnlog.format.v4.turns import ABSENT, Turns, same


class Requests:
    def __init__(self) -> None:
        self.provider: Any = ABSENT
        self._definable: dict[int, frozenset[str]] = {}  # By seq, the tools that a request header fully defines.
        self._latest: frozenset[str] = frozenset()

    def note(self, row: Row) -> None:
        header = row["data"]["header"]
        self.provider = header["config"]["provider"]
        tools = header.get("tools")
        named = [tool for tool in objects_in(tools) if type(tool.get("name")) is str]
        uses = Counter(tool["name"] for tool in named)
        definable = frozenset(
            tool["name"]
            for tool in (named if named and None not in tools else ())
            if uses[tool["name"]] == 1 and type(tool.get("description")) is str and type(tool.get("parameters")) is dict
        )
        if definable != self._latest:  # Most headers repeat the tools, and can share one set.
            self._latest = definable
        self._definable[row["seq"]] = self._latest

    def check_additions(self, row: Row) -> None:
        for name in added_tools(row["data"]):
            defined = name in self._definable.get(row["data"]["headerSeq"], ())
            require(defined, f"headerSeq is not a request header that defines the tool {quote(name)}")


class Retries:
    def __init__(self, turns: Turns, requests: Requests) -> None:
        self._turns, self._requests = turns, requests
        self._chains: dict[Hashable, tuple[str, int]] = {}
        self._ids: set[str] = set()
        self._unstarted: dict[tuple[str, int], tuple[int | None, int]] = {}

    def schedule(self, row: Row) -> None:
        data, turn, step = row["data"], self._turns.turn, self._turns.last_step
        self._turns.require_in_turn(row)
        require(same(data.get("turn"), turn) and same(data.get("step"), step), "it does not name the latest step")
        require(same(data.get("provider", ABSENT), self._requests.provider), "its provider is not the latest request's")
        policy = data.get("policyKey", ABSENT)
        chain = (
            turn,
            step,
            self._requests.provider,
            type(policy) is bool,
            policy if same(policy, policy) else object(),
        )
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


class Dispatches:
    _REPEATED = ("rootCallId", "parentCallId", "name", "arguments")

    def __init__(self) -> None:
        self._roots: dict[str, str] = {}
        self._unsettled: dict[str, dict[str, Any]] = {}

    def start(self, row: Row) -> None:
        data = row["data"]
        root, parent = data["rootCallId"], data["parentCallId"]
        require(data["subCallId"] not in self._roots, "its subCallId was used before")
        require(root in (parent, self._roots.get(parent)), "its parent is neither its root nor a call under that root")
        self._roots[data["subCallId"]] = root
        self._unsettled[data["subCallId"]] = self._identity(data)

    def settle(self, row: Row) -> None:
        started = self._unsettled.pop(row["data"]["subCallId"], None)
        require(jsontext.equal(started, self._identity(row["data"])), "no such dispatch is under way")

    def _identity(self, data: dict[str, Any]) -> dict[str, Any]:
        return {key: data[key] for key in self._REPEATED if key in data}


class Commands:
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


class Titles:
    def __init__(self) -> None:
        self._human_seqs: set[int] = set()

    def note_message(self, row: Row) -> None:
        if row["data"]["source"]["kind"] == "user":
            self._human_seqs.add(row["seq"])

    def check(self, row: Row) -> None:
        require(self._human_seqs.issuperset(row["data"]["messageSeqs"]), "it cites an event that is no human's message")
