"""Rules for rows that hide earlier messages: summaries, shortened results, rewinds and edits.

A replacement names its messages by the two ends of a span. Other rules move, add and set aside messages, which would
change what lies between those ends. So `find_hidden` first notes the messages themselves, and `rewrite_spans` finally
names them again.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

from turnlog.format.repairs.log import MESSAGES, OPAQUE, REWIND, Item, Log
from turnlog.format.repairs.pairing import is_same_result
from turnlog.format.rows import cites_all
from turnlog.format.shapes import is_text, member

REWIND_SOURCE = "plugin:turnlog-rewind"

_NAMES_A_SPAN = ("compaction/summary", "compaction/prune")
_WRONG = "wrong-citation"


def find_hidden(log: Log) -> None:
    """Set each item's `hides`, going by the stored order, and give the rewinds and edits of plugins a legal form."""
    surface = _Surface()
    results: dict[int, Item] = {}  # By the seq of any version of a result, its first version.
    markers: dict[Item, Item] = {}
    for item in log.until_gap():
        if item.kind in _NAMES_A_SPAN:
            bounds, listed = item.data.get("shadowedRange"), item.data.get("shadowedSeqs")
            item.hides = surface.stored_span(member(bounds, "start"), member(bounds, "end"))
            if bounds is None and type(listed) is list and listed:
                item.hides = surface.stored_span(listed[0], listed[-1])
        if item.kind not in MESSAGES:
            continue
        start, end = (member(item.row, "surfaceOp", key) for key in log.span_keys)
        if item.kind == "tool/result" and item.replaces and start == end:
            if original := results.get(start if type(start) is int else -1):
                item.hides, results[item.seq] = [original], original
                surface.put_version(item, original)
                continue
            item.row["surfaceOp"] = "append"
            item.row.pop("sourceEventSeqs", None)
            log.report(_WRONG, item, "a result replaces what is no earlier result", "take it for a result of its own")
        span = surface.stored_span(start, end)
        if item.replaces and (not span or item.kind == "tool/result"):
            break  # Converting the log will say what is wrong.
        if item.kind == "system/message" and not item.has_prompt_source:
            is_head = span == [surface.head] if item.replaces else surface.head is None
            _plugins_system_message(log, item, is_head)
            span = span if is_head else [each for each in span if each is not surface.head]
        if not item.replaces:
            surface.put(item, [])
            results |= {item.seq: item} if item.kind == "tool/result" else {}
            continue
        item.hides = span
        is_last = surface.ends_with(span[-1])
        surface.put(item, span)
        if item.kind == "assistant/message" and (marker := _replacing_answer(log, item, is_last)):
            markers[item] = marker
    log.items = [each for item in log.items for each in (markers.get(item), item) if each]


def _plugins_system_message(log: Log, item: Item, is_head: bool) -> None:
    """A plugin hid or added messages with a system message, which is only for the system prompt."""
    message = item.message
    problem = "a system message is not the system prompt's"
    if is_head:
        message["source"] = log.prompt_source()
        log.report("wrong-source", item, problem, "take it for the system prompt, whose place it has")
    elif message.get("content") in ([], "", [{"type": "text", "text": ""}]):
        _make_marker(item, message["id"] if is_text(message.get("id")) else log.new_id("rewind", item))
        log.report("rewind-marker", item, problem, "make it an empty developer message, which hides the same")
    elif str(member(message, "source", "kind")).startswith("plugin"):
        item.row |= {"type": "user/message", "data": message | {"role": "user"}}
        item.kind = "user/message"
        log.report("wrong-source", item, problem, "keep it as a plugin's message")


def _make_marker(item: Item, message_id: str) -> None:
    data = {"id": message_id, "role": "user", "content": [], "source": {"kind": REWIND_SOURCE}}
    item.row |= {"type": "user/message", "data": data}
    item.kind, item.is_disguised = REWIND, True


def _replacing_answer(log: Log, item: Item, is_last: bool) -> Item | None:
    """Plugins rewound or edited a conversation with such a message. Returns a marker that has to precede it."""
    message = item.message
    is_empty = message.get("content") == []
    if not is_empty and not is_last:
        log.decline("edited-answer", item, "an assistant message replaces others in the middle of the conversation")
        return None
    message_id = message["id"] if is_empty and is_text(message.get("id")) else log.new_id("rewind", item)
    marker = item if is_empty else log.new_item(REWIND, {}, item, surfaceOp=item.row["surfaceOp"])
    marker.hides = item.hides
    _make_marker(marker, message_id)
    action = "hide them behind an empty developer message"
    if is_empty:
        log.report("rewind-marker", item, "an empty assistant message hides earlier ones", action)
        return None
    log.report("edited-answer", item, "an answer replaces the last messages", f"{action}, and append the answer")
    item.row["surfaceOp"], item.hides, item.joins_step = "append", (), True
    item.row.pop("sourceEventSeqs", None)
    return marker


def rewrite_spans(log: Log) -> None:
    """Make each replacement name and cite the messages that it hides, now that every row is in its final place."""
    surface = _Surface()
    for item in log.until_gap():
        if item.kind in _NAMES_A_SPAN:
            _rewrite_shadowed(log, item, surface)
        elif item.kind not in MESSAGES and item.kind != REWIND:
            continue
        elif not item.replaces:
            surface.put(item, [])
        elif not item.hides:
            return
        elif item.kind == "tool/result":
            _rewrite_shortened(log, item, surface)
        elif span := surface.span_of(item.hides, whole_pairs=True):
            _name_span(log, item, span)
            surface.put(item, span)
        else:
            log.decline("split-pair", item, "it cannot hide whole tool calls without hiding other messages too")
            return


def visible_items(log: Log) -> list[Item]:
    """The messages that nothing hides, in the model's order. Call it after `rewrite_spans`."""
    surface = _Surface()
    for item in log.until_gap():
        if item.kind in MESSAGES or item.kind == REWIND:
            span = surface.stored_span(*(member(item.row, "surfaceOp", key) for key in log.span_keys))
            surface.put(item, span)
    return list(surface)


def _rewrite_shadowed(log: Log, item: Item, surface: "_Surface") -> None:
    span = surface.span_of(item.hides, whole_pairs=item.kind == "compaction/summary")
    if not span:
        log.set_aside("stale-bookkeeping", item, "it names messages that are not visible")
        return
    stored = [each.seq for each in item.hides]
    if (item.data.get("shadowedSeqs"), "shadowedRange" in item.data) != (stored, True):
        log.report("compaction-member", item, "shadowedSeqs and shadowedRange disagree", "name the span in both")
    item.data["shadowedSeqs"] = [each.seq for each in span]
    item.data.setdefault("shadowedRange", {})
    item.data["shadowedRange"] = (item.data["shadowedRange"] or {}) | {"start": span[0].seq, "end": span[-1].seq}


def _rewrite_shortened(log: Log, item: Item, surface: "_Surface") -> None:
    [original] = item.hides
    visible = surface.visible_version(original)
    is_stale = visible is None or visible.seq != item.row["surfaceOp"][log.span_keys[0]]
    if visible is None or (is_stale and is_same_result(item, visible)):
        log.set_aside("second-result", item, "it shortens a result that is no longer visible")
        return
    if is_stale:
        log.report("second-result", item, "it shortens a result that was already replaced", "replace the latest one")
    _name_span(log, item, [visible])
    surface.put_version(item, original)


def _name_span(log: Log, item: Item, span: list[Item]) -> None:
    stored = set(item.hides)
    further = [each for each in span if each not in stored and not each.is_added and not each.is_moved]
    if further and item.kind != "tool/result":
        log.report("split-pair", item, "it hides only half of a tool call and its result", "hide the other half too")
    item.row["surfaceOp"] |= dict(zip(log.span_keys, (span[0].seq, span[-1].seq), strict=True))
    cited = item.row.get("sourceEventSeqs", [])
    if cites_all(cited, (each.seq for each in span)):
        return
    if not item.is_added and not cites_all(cited, (each.seq for each in span if each in stored)):
        log.report(_WRONG, item, "it does not cite all the messages that it replaces", "cite them")
    item.row["sourceEventSeqs"] = [each.seq for each in span]


class _Surface:
    """The visible messages in order. Finding or replacing a span costs only its length."""

    def __init__(self) -> None:
        # A doubly linked ring through None.
        self._after: dict[Item | None, Item | None] = {None: None}
        self._before: dict[Item | None, Item | None] = {None: None}
        self._by_seq: dict[int, Item] = {}
        self._rank: dict[Item, int] = {}  # It rises along the surface.
        self._ranks = count()
        self._versions: dict[Item, Item] = {}  # By a result's first version, its latest.
        self._results: defaultdict[Item, list[Item]] = defaultdict(list)  # By their answer.
        self.head: Item | None = None  # The first system message, or what has replaced it.

    def __iter__(self) -> Iterator[Item]:
        item = None
        while item := self._after[item]:
            yield item

    def put(self, item: Item, replacing: list[Item]) -> None:
        """Append a message, or put it in place of a span."""
        before = self._before[replacing[0] if replacing else None]
        after = self._after[replacing[-1]] if replacing else None
        self._rank[item] = self._rank[replacing[0]] if replacing else next(self._ranks)
        for each in replacing:
            del self._by_seq[each.seq], self._rank[each]
        self._by_seq[item.seq] = self._after[before] = self._before[after] = item
        self._before[item], self._after[item] = before, after
        if item.kind == "system/message" and (self.head is None or self.head in replacing):
            self.head = item
        if item.answer:
            self._results[item.answer].append(item)

    def put_version(self, item: Item, original: Item) -> None:
        """Put a shortened result in place of its latest version, if that is visible."""
        if visible := self.visible_version(original):
            self.put(item, [visible])
            self._versions[original] = item

    def visible_version(self, original: Item) -> Item | None:
        """The message itself or, for a result, what has replaced it. None if that is hidden."""
        latest = self._versions.get(original, original)
        return latest if latest in self._rank else None

    def ends_with(self, item: Item) -> bool:
        """Whether the model is sent nothing after this message."""
        following = self._after[item]
        while following and following.kind == REWIND:
            following = self._after[following]
        return following is None

    def stored_span(self, start: Any, end: Any) -> list[Item]:
        """The messages between two seqs. Empty unless both are visible, and in order."""
        if type(start) is type(end) is int and start in self._by_seq and end in self._by_seq:
            return self._between(self._by_seq[start], self._by_seq[end])
        return []

    def span_of(self, messages: Any, *, whole_pairs: bool) -> list[Item]:
        """The span of those of the messages that are visible. Empty if there is none, or it has other stored messages.

        With `whole_pairs`, it takes in an answer together with all the results of its calls. A result that was moved
        does not bring its answer in: it is hidden if the answer is.
        """
        originals = [
            each.hides[0] if each.kind in ("tool/result", OPAQUE) and each.hides else each for each in messages
        ]
        if whole_pairs:
            answers = dict.fromkeys(each.answer or each for each in originals if not each.is_moved)
            originals = [each for answer in answers for each in (answer, *self._results.get(answer, ()))]
        wanted = set(filter(None, map(self.visible_version, originals)))
        if not wanted:
            return []
        span = self._between(min(wanted, key=self._rank.__getitem__), max(wanted, key=self._rank.__getitem__))
        return span if all(each in wanted or each.is_added for each in span) else []

    def _between(self, first: Item, last: Item) -> list[Item]:
        span = [first] if self._rank[first] <= self._rank[last] else []
        while span and span[-1] is not last and (following := self._after[span[-1]]):
            span.append(following)
        return span
