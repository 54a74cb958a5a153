"""Events on their way from bytes to a session, and the ways in which they refer to each other."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import pairwise
from operator import itemgetter
from typing import Any

import msgspec

from turnlog.format.shapes import Violation, mismatch, objects_in, require

# An event as parsed from its line. `sourceEventSeqs` stays as stored: seqs and inclusive [first, last] pairs.
Row = dict[str, Any]
StoredSeqs = list[int | list[int]]

END_SEED = "session/end-seed"


class ForeignRow(dict[str, Any]):
    """A row of a type that its log's version does not know. It gains no meaning if a later version has the name."""


class Run(msgspec.Struct, gc=False):
    """Consecutive `assistant/chunk` deltas of v0 or v1, from one packed row or several. Never expanded."""

    seq: int
    count: int
    turn: int
    step: int
    last_time: int
    # Already in the form that a message's `stream` has from v2 on. Its gaps and tokens may be `msgspec.Raw` text.
    record: dict[str, Any]


def is_inherited_marker(row: Row) -> bool:
    """Whether the row ends the part that a fork has from its parent."""
    return row["type"] == END_SEED and type(row["data"]) is dict and row["data"].get("inherited") is True


def has_surface_fields(row: Row) -> bool:
    """Whether the row has a member that only messages may have."""
    return "surfaceOp" in row or "sourceEventSeqs" in row


def spans(stored: Iterable[int | list[int]]) -> list[list[int]]:
    """The seqs as inclusive pairs, neighbours joined."""
    joined: list[list[int]] = []
    for entry in stored:
        first, last = (entry, entry) if isinstance(entry, int) else entry
        if joined and joined[-1][1] + 1 == first:
            joined[-1][1] = last
        else:
            joined.append([first, last])
    return joined


def expand(stored: Iterable[int | list[int]]) -> list[int]:
    """The seqs one by one."""
    seqs: list[int] = []
    for entry in stored:
        if isinstance(entry, int):
            seqs.append(entry)
        else:
            seqs += range(entry[0], entry[1] + 1)
    return seqs


def cites_all(stored: StoredSeqs, seqs: Iterable[int]) -> bool:
    """Whether every seq is cited. Expands nothing: a few bytes can cite the whole log, and do so in every row."""
    cited = sorted(spans(stored))
    return all((after := bisect_right(cited, seq, key=itemgetter(0))) and seq <= cited[after - 1][1] for seq in seqs)


def pack(seqs: list[int] | StoredSeqs) -> StoredSeqs:
    """The stored form: in a rising list, three or more neighbours become a pair."""
    joined = spans(seqs)
    if any(left[1] >= right[0] for left, right in pairwise(joined)):
        return [*expand(seqs)]
    stored: StoredSeqs = []
    for first, last in joined:
        stored += [[first, last]] if last - first >= 2 else range(first, last + 1)
    return stored


# Where a payload holds seqs, as paths from `data`. `*` is each member of an array, and `?` marks an optional key.
References = dict[str, tuple[tuple[str, ...], ...]]
_SHADOWED = (("shadowedRange", "start"), ("shadowedRange", "end"), ("shadowedSeqs", "*"))
PAYLOAD_REFERENCES: References = {
    "command/done": (("sourceEventSeq?",),),
    "compaction/summary": _SHADOWED,
    "compaction/prune": _SHADOWED,
    "session/title": (("messageSeqs", "*"),),
    "session/title-llm-request": (("messageSeqs", "*"),),
}


def translate_references(
    row: Row,
    new_seq: Callable[[int], int],
    references: References,
    moved_with: Callable[[int], int] = lambda seq: seq,
) -> None:
    """Renumber, in place, what a row cites and what its payload refers to. The ends of `surfaceOp` are the caller's.

    `moved_with` gives the first of the neighbours that moved as one with a seq, so that ranges need not be expanded.
    """
    cited = row.get("sourceEventSeqs")
    if cited and len(cited) == 1 and type(cited[0]) is int:  # As a tool result cites its call.
        row["sourceEventSeqs"] = [new_seq(cited[0])]
    elif cited is not None:
        moved: StoredSeqs = []
        for entry in reversed(cited):
            if type(entry) is int:
                moved.append(new_seq(entry))
                continue
            first, last = entry
            while first <= last:
                new_last, start = new_seq(last), max(first, moved_with(last))
                moved.append([new_last - (last - start), new_last])
                last = start - 1
        row["sourceEventSeqs"] = pack(moved[::-1])
    for path in references.get(row["type"], ()):
        row["data"] = _translated(row["data"], path, new_seq)


def _translated(value: Any, path: tuple[str, ...], new_seq: Callable[[int], int]) -> Any:
    if not path:
        if type(value) is not int:
            raise Violation(f"a reference {mismatch(value, 'a seq')}")
        return new_seq(value)
    if path[0] == "*":
        require(type(value) is list, "a list of references is not an array")
        return [_translated(each, path[1:], new_seq) for each in value]
    key = path[0].removesuffix("?")
    require(type(value) is dict and (key in value or key != path[0]), f"the reference {key} is missing")
    if key in value:
        value[key] = _translated(value[key], path[1:], new_seq)
    return value


_MESSAGE_LISTS = {"agent/inbox/spliced": "inserted", "session/title-llm-request": "messages"}
_MESSAGE_HOLDERS = frozenset({"system/message", "developer/message", "assistant/message", "tool/result"})
MESSAGE_TYPES = _MESSAGE_HOLDERS | _MESSAGE_LISTS.keys() | {"user/message"}  # The types whose rows hold messages.


def messages_in(row: Row) -> list[dict[str, Any]]:
    """The messages that a row holds, leaving out whatever is not an object."""
    kind, data = row["type"], row["data"]
    if type(data) is not dict:
        return []
    if kind in _MESSAGE_HOLDERS:
        message = data.get("message")
        return [message] if type(message) is dict else []
    if kind in _MESSAGE_LISTS:
        return objects_in(data.get(_MESSAGE_LISTS[kind]))
    return [data] if kind == "user/message" else []
