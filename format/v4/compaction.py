"""Compaction: earlier messages make way for a summary."""

from typing import Any

from turnlog.format.rows import Row
from turnlog.format.shapes import Violation, require
from turnlog.format.v4.earlier import EarlierRows
from turnlog.format.v4.surface import Surface
from turnlog.format.v4.turns import ABSENT, Turns, same


class Compaction:
    """A compaction starts, summarises visible messages, and ends, all within one turn or between two."""

    def __init__(self, turns: Turns, surface: Surface) -> None:
        self._turns, self._surface = turns, surface
        self.open: dict[str, Any] | None = None  # The payload of its start.
        self._started_at = 0
        self._summarised = False
        self._crossed_at: int | None = None

    def start(self, row: Row) -> None:
        require(self.open is None, "another compaction is open")
        require(same(row["data"]["turn"], self._turns.turn), "its turn is not the open turn, or null between turns")
        self.open, self._started_at, self._summarised = row["data"], row["seq"], False

    def summarise(self, row: Row) -> None:
        self._require_in_its_turn(row["data"])
        require(not self._summarised, "the compaction already has a summary")
        self.check_span(row)
        self._summarised = True

    def check_span(self, row: Row) -> None:
        data = row["data"]
        span = self._surface.span(data["shadowedRange"]["start"], data["shadowedRange"]["end"])
        require(span == data["shadowedSeqs"], "shadowedSeqs is not the visible messages of shadowedRange")
        require(span[0] != self._surface.head, "it takes in the first system message")

    def check_checkpoint(self, row: Row) -> None:
        if row["surfaceOp"] != "append" and row["data"]["source"]["kind"] == "compact-checkpoint":
            self._matching(row["data"]["source"])

    def end(self, row: Row) -> None:
        data = row["data"]
        self._require_in_its_turn(data)
        require(same(data["turn"], self._turns.turn), "it names another turn than the compaction's")
        require(self._summarised or "error" in data, "the compaction has neither a summary nor an error")
        self.finish()
        self.open = None

    def cross(self, row: Row) -> None:
        """A turn starts or ends. Inside a compaction, that is legal only if a later marker abandons it."""
        if self.open is not None and self._crossed_at is None:
            self._crossed_at = row["seq"]

    def abandon(self, row: Row) -> None:
        self.open = self._crossed_at = None

    def finish(self) -> None:
        if self._crossed_at is not None:
            raise Violation(f"a turn starts or ends at seq {self._crossed_at}, while a compaction is open")

    def fold(self) -> Any:
        """The state as JSON, once `finish` has passed."""
        return None if self.open is None else [self._started_at, self._summarised]

    def restore(self, saved: Any, earlier: EarlierRows) -> None:
        if saved is not None:
            self._started_at, self._summarised = saved
            self.open = earlier.at(self._started_at)["data"]

    def _matching(self, named: dict[str, Any]) -> dict[str, Any]:
        start = self.open
        keys = ("compactionId", "sourceCommandId")
        if start is None or not all(same(named.get(key, ABSENT), start.get(key, ABSENT)) for key in keys):
            raise Violation("the compaction that it names is not open")
        return start

    def _require_in_its_turn(self, data: dict[str, Any]) -> None:
        require(same(self._matching(data)["turn"], self._turns.turn), "the compaction began in another turn")
