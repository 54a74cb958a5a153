"""Whether the conversation of a valid log can be sent to a model. If it cannot, every further turn fails.

The format's rules do not ask for this, so such a log opens. What is checked here is what the harness fails on.
"""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import dropwhile
from typing import Any, Literal, TypeVar

from turnlog.format.current import Validator
from turnlog.format.jsontext import quote
from turnlog.format.repairs.fault import Fault
from turnlog.format.rows import Row
from turnlog.format.shapes import is_text, member

# The block types that the harness can send, each with the member that it reads and that member's type.
KNOWN_BLOCKS = {
    "text": ("text", str),
    "reasoning": ("text", str),
    "tool-call": ("arguments", str),
    "image": ("attachment", dict),
    "file": ("attachment", dict),
}
# Of the other messages, the harness sends only the text.
SENT_WHOLE = ("user/message", "assistant/message", "tool/result")

# What a message is to the model: what a user or a tool said, what the model said, its instructions or a change to them.
Part = Literal["input", "answer", "prompt", "update"]
_PARTS: dict[str, Part] = {
    "user/message": "input",
    "tool/result": "input",
    "system/message": "prompt",
    "developer/message": "update",
    "assistant/message": "answer",
}
_Message = TypeVar("_Message")


class SendCheck:
    """Follows the rows that a validator accepts, and then judges the messages that are still visible.

    It keeps call ids and findings, and no text.
    """

    def __init__(self, validator: Validator) -> None:
        self._validator = validator
        # These are all by the seq of a message.
        self._calls: dict[int, list[str]] = {}  # Of every answer that is sent, even if it has none.
        self._results: dict[int, str] = {}
        self._inputs: set[int] = set()
        self._parts: dict[int, Part | None] = {}
        self._bad_blocks: set[int] = set()
        self._private_types: dict[int, set[str]] = {}
        self._bad_tools: int | None = None  # The seq of the latest request header, if its tools are no list.

    def follow(self, row: Row) -> None:
        """Take the next row."""
        kind, seq = row["type"], row["seq"]
        if kind == "request/header":
            self._bad_tools = seq if has_bad_tools(row["data"]) else None
        if kind not in _PARTS:
            return
        message = row["data"] if kind == "user/message" else row["data"]["message"]
        content = message["content"]
        self._parts[seq] = part_of(kind, content)
        if kind not in SENT_WHOLE:
            return
        if kind == "user/message":
            self._inputs.add(seq)
        elif kind == "tool/result":
            self._results[seq] = message["toolCallId"]
        elif content:
            self._calls[seq] = [block["id"] for block in content if block.get("type") == "tool-call"]
        for block in content:
            block_type = member(block, "type")
            if not is_text(block_type) or (block_type, kind) == ("tool_result", "tool/result"):  # An importer's.
                self._bad_blocks.add(seq)
            elif block_type not in KNOWN_BLOCKS:
                self._private_types.setdefault(seq, set()).add(block_type)
            else:
                key, expected = KNOWN_BLOCKS[block_type]
                if type(block.get(key)) is not expected:
                    self._bad_blocks.add(seq)

    def faults(self) -> list[Fault]:
        """What stops the conversation from being sent. The seqs are those of the rows that were followed."""
        bad_blocks = (seq for seq in self._validator.surface if seq in self._bad_blocks)
        found = [Fault("bad-block", seq, "a message has content that is no valid block") for seq in bad_blocks]
        if self._bad_tools is not None:
            found.append(Fault("bad-request", self._bad_tools, "the tools of the latest request are no list of tools"))
        return found + [Fault("split-pair", seq, problem) for seq, problem in self._unpaired()]

    def private_types(self) -> list[str]:
        """The types of the visible blocks that only their plugin can send."""
        return sorted({name for seq in self._validator.surface for name in self._private_types.get(seq, ())})

    def stranded_updates(self) -> list[int]:
        """The seqs of the updates on which every turn with some models fails."""
        return list(stranded((seq, self._parts[seq]) for seq in self._validator.surface))

    def _unpaired(self) -> Iterator[tuple[int, str]]:
        """A call needs its result before the model speaks again. Consecutive answers are sent as one."""
        waiting: dict[str, int] = {}
        follows_answer = False
        for seq in self._validator.surface:
            if seq in self._calls:
                if not follows_answer:
                    yield from _unanswered(waiting)
                    waiting = {}
                waiting |= dict.fromkeys(self._calls[seq], seq)
                follows_answer = True
            elif seq in self._results or seq in self._inputs:
                follows_answer = False
                if seq in self._results and waiting.pop(self._results[seq], None) is None:
                    yield seq, f"the result of the tool call {quote(self._results[seq])} does not follow its call"
        for call_id in self._validator.turns.pending:  # Resuming gives these a result.
            if waiting.pop(call_id, None) is None:
                yield self._validator.next_seq - 1, f"the running tool call {quote(call_id)} is hidden"
        yield from _unanswered(waiting)


def part_of(kind: str, content: Any) -> Part | None:
    """What a message is to the model. None if it is not sent."""
    return _PARTS.get(kind) if content or kind == "tool/result" else None


def stranded(messages: Iterable[tuple[_Message, Part | None]]) -> Iterator[_Message]:
    """The updates that have no input between the answers around them. DeepSeek's API takes one only after input.

    A system message is an update too, unless it is among those that the conversation begins with.
    """
    waiting: list[_Message] | None = []  # The updates since the latest answer. None once input has come.
    for message, part in dropwhile(lambda each: each[1] in ("prompt", None), messages):
        if part == "answer":
            yield from waiting or ()
            waiting = []
        elif part == "input":
            waiting = None
        elif part and waiting is not None:
            waiting.append(message)


def has_bad_tools(request: Any) -> bool:
    """Whether the payload of a `request/header` has tools that are no list of objects."""
    tools = member(request, "header", "tools")
    return tools is not None and (type(tools) is not list or any(type(tool) is not dict for tool in tools))


def has_flat_state(holder: Any) -> bool:
    """Whether a source or a chunk has a replay state in its early form."""
    state = member(holder, "replayState")
    return type(state) is dict and "kind" in state and "response" not in state


def is_ignored(name: str, globs: Iterable[str]) -> bool:
    """Whether the user has named this type, with or without the prefix that the step to v4 gives it."""
    return any(
        each == glob or fnmatchcase(each, glob) for glob in globs for each in (name, name.removeprefix("plugin:"))
    )


def _unanswered(waiting: dict[str, int]) -> Iterator[tuple[int, str]]:
    for call_id, seq in waiting.items():
        yield seq, f"the tool call {quote(call_id)} is not followed by its result"
