"""The events of one call on a turn. This is where steps are opened and numbered, and the system prompt is placed."""

import time
from collections.abc import Iterable
from typing import Any

from turnlog.conversation import build
from turnlog.conversation.types import Block
from turnlog.format.current import Validator
from turnlog.format.errors import InvalidEventError
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row


def now() -> int:
    """Milliseconds since the epoch."""
    return time.time_ns() // 1_000_000


class Batch:
    """Collects the events of one call, with whatever the format requires before them."""

    def __init__(self, log: Validator, turn: int) -> None:
        self.rows: list[Row] = []
        self.turn = turn
        self.step = log.turns.step  # The open one, as it will be after these events.
        self.pending = log.turns.pending  # The calls without a result, as they were before these events.
        self.head = log.surface.head  # The seq of the system prompt.
        self.surface = log.surface  # As it was before these events.
        self.is_first_message = not log.surface
        self.has_answer = False
        self.has_result = False
        self._next_step = log.turns.last_step + 1 if log.turns.turn == turn else 1

    def add(self, kind: str, data: Any, **envelope: Any) -> None:
        self.rows.append({"type": kind, "data": data, **envelope})

    def add_in_step(self, kind: str, data: Row, **envelope: Any) -> None:
        self.add(kind, {"turn": self.turn, "step": self.step, **data}, **envelope)

    def enter_step(self, *, fresh: bool) -> None:
        """Make sure that a step is open. With `fresh`, one that is open already is closed first."""
        if self.step is not None:
            if not fresh:
                return
            self.add_in_step("step/end", {})
        self.step = self._next_step
        self.add_in_step("step/start", {})

    def ensure_head(self) -> None:
        """Begin a conversation with a system message, empty if need be.

        DeepSeek Harness adds its own prompt to a log that has none, and can then never open that log again.
        """
        if self.is_first_message:
            self.place_head([])

    def place_head(self, blocks: list[Block], changes: Iterable[int] = ()) -> None:
        """Write the system prompt, in place of the previous one and of the later system messages at `changes`.

        The prompt comes last, because the harness takes the latest system message for the one in force.
        """
        for seq in changes:
            self._add_system_message([], seq)
        self._add_system_message(blocks, self.head)

    def _add_system_message(self, blocks: list[Block], replaced: int | None) -> None:
        data = {"message": build.system_message(build.new_id(), blocks)}
        if replaced is None:
            self.add_in_step("system/message", data)
        else:
            data["message"]["source"]["replaces"] = True
            replace = {"op": "replace", "startSeq": replaced, "endSeq": replaced}
            self.add_in_step("system/message", data, surfaceOp=replace, sourceEventSeqs=[replaced])

    def require_no_pending_call(self, hint: str = "Record that first") -> None:
        """The format allows a message between a call and its result, but models refuse such a history for good."""
        if self.pending:
            raise InvalidEventError(f"the tool call {quote(next(iter(self.pending)))} has no result yet", hint=hint)
