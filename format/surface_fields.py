"""The two envelope fields by which a message takes its place in the conversation, from v2 on."""

from turnlog.format.rows import Row
from turnlog.format.shapes import (
    ANY,
    EARLIER,
    NewerOrFaulty,
    Scope,
    Violation,
    all_of,
    exactly,
    having,
    one_of,
    tagged,
    when,
)


class SurfaceFields:
    def __init__(self, surface_types: frozenset[str], start: str, end: str) -> None:
        self._surface_types = surface_types
        word = when(lambda operation: type(operation) is str, one_of("append"))
        replacement = tagged("op", {"replace": exactly({"op": ANY, start: EARLIER, end: EARLIER})})
        self._replacing = having({"surfaceOp": all_of(word, replacement)})

    def check(self, row: Row, scope: Scope) -> None:
        """For an event of a known type."""
        if row["type"] not in self._surface_types:
            if "surfaceOp" in row or "sourceEventSeqs" in row:
                raise NewerOrFaulty("it has surfaceOp or sourceEventSeqs, but is no message")
            return
        if row.get("surfaceOp") != "append":
            self._replacing(row, scope)
        if "sourceEventSeqs" in row:
            if row["type"] == "assistant/message":
                raise Violation("an assistant message may not have sourceEventSeqs")
            if not row["sourceEventSeqs"]:
                raise Violation("sourceEventSeqs is empty")
