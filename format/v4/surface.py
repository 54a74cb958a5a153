"""The surface: which messages the model sees, and in what order."""

from collections.abc import Iterator
from typing import Any

from turnlog.format import jsontext
from turnlog.format.rows import Row, cites_all
from turnlog.format.shapes import Violation, objects_in, require

_EDGE = -1


class Surface:
    """The seqs of the visible messages, as a linked list: a replacement costs what it removes, however long the log."""

    def __init__(self) -> None:
        self._after = {_EDGE: _EDGE}
        self._before = {_EDGE: _EDGE}
        self.head: int | None = None  # The system message that stays first.
        self.offloaded: dict[int, set[int]] = {}  # By seq, the indexes of the images that `image/offload` marked.
        # By seq, each visible message as the rules saw it. Set it to a dict to have them kept.
        self.messages: dict[int, Any] | None = None
        self.empty: set[int] = set()  # The messages that the model is not sent, because they have no content.
        self.call_of: dict[int, int] = {}  # By the seq of a tool result, the seq of the message with its call.
        self.open_calls: dict[str, int] = {}  # By the id of a call that has no result yet, the seq of its message.
        self._images: dict[int, list[bool]] = {}  # By seq, whether each image is offloaded.
        self._results: dict[int, bytes] = {}  # By seq, what a replacement of the tool result must keep.

    def __iter__(self) -> Iterator[int]:
        seq = self._after[_EDGE]
        while seq != _EDGE:
            yield seq
            seq = self._after[seq]

    def __len__(self) -> int:
        return len(self._after) - 1

    def place(self, row: Row) -> None:
        kind, seq = row["type"], row["seq"]
        if kind == "system/message" and self.head is None:
            require(not self, "a system message comes after a conversation that began without one")
            self.head = seq
        if kind == "tool/result":
            self._note_call_of(row)
        before, after = (self._before[_EDGE], _EDGE) if row["surfaceOp"] == "append" else self._make_room(row)
        self._after[before] = self._before[after] = seq
        self._before[seq], self._after[seq] = before, after
        message = row["data"] if kind == "user/message" else row["data"]["message"]
        if self.messages is not None:
            self.messages[seq] = message
        if kind == "tool/result":
            self._results[seq] = _without_content(row)
        if kind in ("user/message", "tool/result"):
            self._note_images(seq, message["content"])
        elif not message["content"]:
            self.empty.add(seq)
        elif kind == "assistant/message":
            for block in message["content"]:
                if block.get("type") == "tool-call" and type(block.get("id")) is str:
                    self.open_calls[block["id"]] = seq

    def span(self, start: int, end: int) -> list[int]:
        require(start in self._after and end in self._after, "it names a message that is no longer visible")
        seqs = [start]
        while seqs[-1] != end:
            seqs.append(self._after[seqs[-1]])
            require(seqs[-1] != _EDGE, "its range of messages ends before it starts")
        return seqs

    def offload(self, row: Row) -> None:
        for target in row["data"]["targets"]:
            seq, images = target["seq"], self._images.get(target["seq"], [])
            for index in target["imageIndexes"]:
                if index >= len(images) or images[index]:
                    raise Violation(f"no visible message at seq {seq} has an image {index} left to offload")
                images[index] = True
            self.offloaded.setdefault(seq, set()).update(target["imageIndexes"])

    def _make_room(self, row: Row) -> tuple[int, int]:
        """Take out what the row replaces, and return the neighbours of the gap."""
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
        neighbours = self._before[removed[0]], self._after[removed[-1]]
        for seq in removed:
            for table in (self._after, self._before, self._images, self._results, self.offloaded, self.messages or {}):
                table.pop(seq, None)
            self.call_of.pop(seq, None)
            self.empty.discard(seq)
        return neighbours

    def _note_call_of(self, result: Row) -> None:
        if result["surfaceOp"] == "append":
            call = self.open_calls.pop(result["data"]["message"]["toolCallId"], None)
        else:
            call = self.call_of.get(result["surfaceOp"]["startSeq"])
        if call is not None:
            self.call_of[result["seq"]] = call

    def _note_images(self, seq: int, content: list[Any]) -> None:
        images = [block.get("offloaded") is True for block in objects_in(content) if block.get("type") == "image"]
        if images and None not in content:
            self._images[seq] = images


def _without_content(row: Row) -> bytes:
    return jsontext.dumps({**row["data"], "message": {**row["data"]["message"], "content": None}})
