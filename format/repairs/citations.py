"""Rules for `sourceEventSeqs`, by which a message cites the earlier events that it comes from."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any

from turnlog.format.repairs.loading import in_same_step, is_finished
from turnlog.format.repairs.log import CHUNKS, CUT, GAP, MESSAGES, REWIND, Item, Log
from turnlog.format.rows import expand, spans
from turnlog.format.v1.to_v2 import ENDS_AN_ATTEMPT

_CITED = "sourceEventSeqs"
_WRONG = "wrong-citation"


def chunk_citations(log: Log) -> None:
    """In v0 and v1, make each answer cite exactly its chunks, and move a fork's cut out of the middle of an answer."""
    if log.version >= 2:
        return
    attempt: list[Item] = []
    cut: Item | None = None
    split_answer = None
    for item in log.items:
        if item.kind == CUT and attempt:
            cut = item
        elif item.kind in ENDS_AN_ATTEMPT:
            attempt, cut = [], None
        elif item.kind == CHUNKS:
            if attempt and (is_finished(attempt[-1]) or not in_same_step(attempt[-1], item)):
                attempt, cut = [], None
            attempt.append(item)
            split_answer = (cut, attempt[0]) if cut else split_answer
        elif item.kind == "assistant/message":
            _cite_chunks(log, item, attempt)
            split_answer = (cut, attempt[0]) if cut and item.chunks else split_answer
            attempt, cut = [], None
    if split_answer:
        cut, first = split_answer
        log.items.remove(cut)
        log.items.insert(log.items.index(first), cut)
        log.report("fork-boundary", cut, "the inherited part ends inside an answer", "end it before that answer")


def _cite_chunks(log: Log, answer: Item, attempt: list[Item]) -> None:
    cited = answer.row.get(_CITED)
    if cited == []:
        return
    answer.row.pop(_CITED, None)
    if attempt and not in_same_step(attempt[0], answer):
        return
    answer.chunks = attempt
    due = spans([each.seq, each.seq + each.count - 1] for each in attempt)
    ranges = _ranges(cited)
    if spans(ranges) != due or (cited is not None and not ranges):
        log.report(_WRONG, answer, "an answer does not cite exactly its chunks", "cite those that came before it")


def other_citations(log: Log) -> None:
    """Drop citations of anything but an earlier event. Ranges are not expanded, since each may cite the whole log."""
    events = spans(sorted({item.seq for item in log.items if item.count and item.kind not in (CHUNKS, GAP)}))
    is_whole = True
    for item in log.items:
        is_whole = is_whole and item.kind != GAP
        cited = item.row.get(_CITED, ())
        if cited == () or item.is_added or item.is_moved or item.kind == CHUNKS:
            continue
        if item.kind == "assistant/message" and cited == [] and log.version < 2:
            continue
        ranges = _ranges(cited) if item.kind != "assistant/message" else []
        kept: dict[tuple[int, int], None] = {}
        # Ranges rise, so taking each from where the last one ended keeps this linear.
        highest = -1
        for first, last in ranges:
            least = first if first == last else max(first, highest + 1)
            kept |= dict.fromkeys(_overlaps(events, least, min(last, item.seq - 1)))
            highest = max(highest, last)
        if any(left[1] >= right[0] for left, right in pairwise(kept)):  # Then they are stored one by one anyway.
            kept = dict.fromkeys((seq, seq) for seq in expand(map(list, kept)))
        item.row[_CITED] = [first if first == last else [first, last] for first, last in kept]
        if not kept and item.kind in (*MESSAGES, REWIND):
            del item.row[_CITED]
        is_right = _CITED in item.row and _count(kept) == _count(ranges)
        if is_whole and not is_right:
            log.report(_WRONG, item, "it cites what it may not, or no earlier event", "leave those citations out")


def _ranges(cited: Any) -> list[list[int]]:
    """A stored list as inclusive pairs, without the entries that are none."""
    pairs = (entry if type(entry) is list else [entry, entry] for entry in (cited if type(cited) is list else ()))
    return [pair for pair in pairs if len(pair) == 2 and type(pair[0]) is type(pair[1]) is int and pair[0] <= pair[1]]


def _overlaps(ranges: list[list[int]], first: int, last: int) -> Iterator[tuple[int, int]]:
    """The parts of these rising ranges that lie between `first` and `last`."""
    start, end = bisect_left(ranges, first, key=itemgetter(1)), bisect_right(ranges, last, key=itemgetter(0))
    return ((max(low, first), min(high, last)) for low, high in ranges[start:end] if first <= last)


def _count(ranges: Iterable[Sequence[int]]) -> int:
    return sum(last - first + 1 for first, last in ranges)
