"""The surface: which messages the model sees, and in what order."""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from turnlog.format import jsontext
from turnlog.format.rows import Row, cites_all
from turnlog.format.shapes import NewerOrFaulty, Violation, require
from turnlog.format.v4.earlier import EarlierRows
from turnlog.format.v4.event_types import SURFACE_TYPES

_EDGE = -1
_UNFOLD_ROWS = 64  # How many rows a walk through folded ranges fetches at first. It doubles each time.


class Range(NamedTuple):
    """A stretch of the surface: all the messages appended from one seq to another, or one that replaced others."""

    first: int
    last: int
    is_replacement: bool

    def has(self, row: Row) -> bool:
        """Whether a row between its two ends is one of its messages."""
        return row["type"] in SURFACE_TYPES and (row["surfaceOp"] != "append") == self.is_replacement


class Surface:
    """The seqs of the visible messages, as a linked list: a replacement costs what it removes, however long the log.

    `fold` shrinks the list to a few ranges. A range is a node too, under a negative key, and is unfolded into its
    messages again only where something asks about them.
    """

    def __init__(self, earlier: EarlierRows | None = None) -> None:
        self.head: int | None = None  # The system message that stays first.
        self.offloaded: dict[int, set[int]] = {}  # By seq, the indexes of the images that `image/offload` marked.
        # By seq, each visible message as the rules saw it. Set it to a dict to have them kept.
        self.messages: dict[int, Any] | None = None
        self._earlier = earlier or EarlierRows()
        self._count = 0
        self._prompt_changes: set[int] = set()
        self._knows_prompt_changes = True  # A checkpoint may lack them.
        self._reset([])

    def _reset(self, ranges: list[Range]) -> None:
        self._after = {_EDGE: _EDGE}
        self._before = {_EDGE: _EDGE}
        self._folded: dict[int, Range] = {}
        self._folded_firsts: list[int] = []  # Where each folded range of appended messages begins, ascending.
        # These know only the messages that are not folded, such as any that iterating or `span` has given.
        self.empty: set[int] = set()  # The messages that the model is not sent, because they have no content.
        self.calls: dict[int, list[str]] = {}  # By seq, the ids of an answer's tool calls.
        self.answers: dict[int, str] = {}  # By seq, the id of the call that a tool result answers.
        self._replacements: set[int] = set()
        self._images: dict[int, list[bool]] = {}  # By seq, whether each image is offloaded.
        self._inputs: set[int] = set()  # The user messages and tool results, whose images may be offloaded.
        self._results: dict[int, bytes] = {}  # By seq, what a replacement of the tool result must keep.
        for folded in ranges:
            self._link_range(folded, _EDGE)

    def __iter__(self) -> Iterator[int]:
        return self.following(_EDGE)

    def __reversed__(self) -> Iterator[int]:
        return self.preceding(_EDGE)

    def __len__(self) -> int:
        return self._count

    def following(self, seq: int) -> Iterator[int]:
        """The visible messages after one that is not folded."""
        width = _UNFOLD_ROWS
        while (node := self._after[seq]) != _EDGE:
            if node < 0:
                folded = self._folded[node]
                self._unfold(node, folded.first, min(folded.last, folded.first + width))
                width *= 2
            else:
                yield (seq := node)

    def preceding(self, seq: int) -> Iterator[int]:
        """The visible messages before one that is not folded, the nearest first."""
        width = _UNFOLD_ROWS
        while (node := self._before[seq]) != _EDGE:
            if node < 0:
                folded = self._folded[node]
                self._unfold(node, max(folded.first, folded.last - width), folded.last)
                width *= 2
            else:
                yield (seq := node)

    def prompt_changes(self) -> list[int]:
        """The visible system messages besides the head that are not empty, in the order of the log."""
        if not self._knows_prompt_changes:
            deque(self, maxlen=0)  # Unfolding a message notes it.
            self._knows_prompt_changes = True
        return sorted(self._prompt_changes)

    def call_of(self, result: int) -> int | None:
        """The visible message with the call that this message is the result of, if it is one and there is one."""
        if (call_id := self.answers.get(result)) is not None:
            for seq in self.preceding(result):
                if call_id in self.calls.get(seq, ()):
                    return seq
                if self.answers.get(seq) == call_id:
                    break  # An id may be used again, and any call further back has its own result.
        return None

    def result_of(self, call: int, call_id: str) -> int | None:
        """The visible result of one of this message's calls, if it has one."""
        for seq in self.following(call):
            if self.answers.get(seq) == call_id:
                return seq
            if call_id in self.calls.get(seq, ()):
                break
        return None

    def place(self, row: Row) -> None:
        """Put a message where its `surfaceOp` says."""
        seq = row["seq"]
        if row["type"] == "system/message" and self.head is None:
            require(not self, "a system message comes after a conversation that began without one")
            self.head = seq
        self._link_message(row, _EDGE if row["surfaceOp"] == "append" else self._make_room(row))
        self._count += 1

    def span(self, start: int, end: int) -> list[int]:
        """The visible messages from one to another, both included."""
        require(self._is_visible(start) and self._is_visible(end), "it names a message that is no longer visible")
        seqs, rest = [start], self.following(start)
        while seqs[-1] != end:
            seqs.append(next(rest, _EDGE))
            require(seqs[-1] != _EDGE, "its range of messages ends before it starts")
        return seqs

    def offload(self, row: Row) -> None:
        """Mark the images that an `image/offload` names."""
        for target in row["data"]["targets"]:
            seq = target["seq"]
            images = self._images.get(seq, []) if self._is_visible(seq) else []
            for index in target["imageIndexes"]:
                if index >= len(images) or images[index]:
                    kind = NewerOrFaulty if seq in self._after and seq not in self._inputs else Violation
                    raise kind(f"no visible message at seq {seq} has an image {index} left to offload")
                images[index] = True
            self.offloaded.setdefault(seq, set()).update(target["imageIndexes"])

    def ranges(self) -> list[Range]:
        """The whole surface, in as few ranges as it takes."""
        ranges: list[Range] = []
        node = _EDGE
        while (node := self._after[node]) != _EDGE:
            each = self._folded[node] if node < 0 else Range(node, node, node in self._replacements)
            # Whatever is removed leaves a replacement behind, so no message is missing between two that were appended.
            if ranges and not ranges[-1].is_replacement and not each.is_replacement:
                each = Range(ranges.pop().first, each.last, False)
            ranges.append(each)
        return ranges

    def fold(self) -> Any:
        """Forget all but the ranges, and return what `restore` takes."""
        ranges = self.ranges()
        self._reset(ranges)
        offloaded = [[seq, sorted(indexes)] for seq, indexes in self.offloaded.items()]
        return [list(map(list, ranges)), self._count, self.head, offloaded]

    def fold_prompt_changes(self) -> list[int] | None:
        """The rest of what `restore` takes."""
        return sorted(self._prompt_changes) if self._knows_prompt_changes else None

    def restore(self, saved: Any, prompt_changes: list[int] | None) -> None:
        ranges, self._count, self.head, offloaded = saved
        self._prompt_changes, self._knows_prompt_changes = set(prompt_changes or ()), prompt_changes is not None
        self._reset([Range(*each) for each in ranges])
        self.offloaded = {seq: set(indexes) for seq, indexes in offloaded}

    def _is_visible(self, seq: int) -> bool:
        """Whether that seq is a visible message. If it is a folded one, it is unfolded."""
        if seq not in self._after and (node := _node_of(seq, is_replacement=True)) in self._folded:
            self._unfold(node, seq, seq)
        if seq not in self._after and (place := bisect_right(self._folded_firsts, seq)):
            node = _node_of(self._folded_firsts[place - 1], is_replacement=False)
            if seq <= self._folded[node].last:
                self._unfold(node, seq, seq)
        return seq in self._after

    def _unfold(self, node: int, first: int, last: int) -> None:
        """Make nodes of a range's messages from `first` to `last`. What is left of it on either side stays folded."""
        folded = self._folded[node]
        rows = [row for row in self._earlier.between(first, last) if folded.has(row)]
        before, after = self._before.pop(node), self._after.pop(node)
        self._after[before], self._before[after] = after, before
        del self._folded[node]
        if not folded.is_replacement:
            del self._folded_firsts[bisect_left(self._folded_firsts, folded.first)]
        if folded.first < first:
            self._link_range(folded._replace(last=first - 1), after)
        for row in rows:
            self._link_message(row, after)
            for index in self.offloaded.get(row["seq"], ()):
                self._images[row["seq"]][index] = True
        if last < folded.last:
            self._link_range(folded._replace(first=last + 1), after)

    def _link_range(self, folded: Range, after: int) -> None:
        node = _node_of(folded.first, is_replacement=folded.is_replacement)
        self._folded[node] = folded
        if not folded.is_replacement:
            insort(self._folded_firsts, folded.first)
        before = self._before[after]
        self._after[before] = self._before[after] = node
        self._before[node], self._after[node] = before, after

    def _link_message(self, row: Row, after: int) -> None:
        """Put a message before the node `after`, and note what later rows may ask about it."""
        kind, seq, before = row["type"], row["seq"], self._before[after]
        self._after[before] = self._before[after] = seq
        self._before[seq], self._after[seq] = before, after
        if row["surfaceOp"] != "append":
            self._replacements.add(seq)
        message = row["data"] if kind == "user/message" else row["data"]["message"]
        if self.messages is not None:
            self.messages[seq] = message
        if kind == "tool/result":
            self._results[seq] = _without_content(row)
            self.answers[seq] = message["toolCallId"]
        if kind in ("user/message", "tool/result"):
            self._inputs.add(seq)
            self._note_images(seq, message["content"])
        elif not message["content"]:
            self.empty.add(seq)
        elif kind == "assistant/message":
            calls = [block.get("id") for block in message["content"] if block.get("type") == "tool-call"]
            if calls:
                self.calls[seq] = calls
        elif kind == "system/message" and seq != self.head:
            self._prompt_changes.add(seq)

    def _make_room(self, row: Row) -> int:
        """Take out what the row replaces, and return the node after the gap."""
        removed = self.span(row["surfaceOp"]["startSeq"], row["surfaceOp"]["endSeq"])
        require(cites_all(row.get("sourceEventSeqs", []), removed), "it does not cite all it replaces")
        if removed[0] == self.head:
            is_new_head = row["type"] == "system/message" and len(removed) == 1
            require(is_new_head, "only a system message that replaces nothing else may replace the first one")
            self.head = row["seq"]
        if row["type"] == "tool/result":
            require(len(removed) == 1 and removed[0] in self._results, "a tool result may only replace one other")
            old, new = jsontext.loads(self._results[removed[0]]), jsontext.loads(_without_content(row))
            require(jsontext.equal(old, new), "it changes more of a tool result than its content")
        before, after = self._before[removed[0]], self._after[removed[-1]]
        self._after[before], self._before[after] = after, before
        tables = self._after, self._before, self._images, self._results, self.calls, self.answers, self.offloaded
        for table in (*tables, self.messages or {}):
            for seq in removed:
                table.pop(seq, None)
        for seqs in (self.empty, self._replacements, self._inputs, self._prompt_changes):
            seqs.difference_update(removed)
        self._count -= len(removed)
        return after

    def _note_images(self, seq: int, content: list[Any]) -> None:
        images = []
        for block in content:
            if type(block) is dict and block.get("type") == "image":
                images.append(block.get("offloaded") is True)
        if images and None not in content:
            self._images[seq] = images


def _node_of(first: int, *, is_replacement: bool) -> int:
    """The key of the folded range that begins at that seq. It lies below `_EDGE`, so it is no message's seq."""
    # A replacement's seq may lie inside a range of appended messages, so the two kinds need keys of their own.
    return -2 - 2 * first - is_replacement


def _without_content(row: Row) -> bytes:
    return jsontext.dumps({**row["data"], "message": {**row["data"]["message"], "content": None}})
