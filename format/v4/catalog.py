"""A parent's list of its subagents."""

from typing import Any

from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import COUNT, STRING, Scope, Violation, check_data, having, one_of, require, tagged

CATALOG = "subagent/catalog"

_CHILD = {"childId": STRING, "childCreatedAt": COUNT}
_ENTRY = tagged(
    "mode",
    {
        "continuable": having(_CHILD | {"version": one_of(0, 1), "label": STRING}),
        "one-shot": having(_CHILD | {"version": one_of(0, 1), "label?": STRING}),
        "unknown": having(_CHILD | {"version": one_of(1), "label?": STRING}),
        "external": having(_CHILD | {"version": one_of(2), "label?": STRING}),
    },
)


class Catalog:
    """The entries since the last inherited marker. Faults wait for the end, as inherited entries are not checked."""

    def __init__(self) -> None:
        self.entries: dict[str, dict[str, Any]] = {}
        self._fault: str | None = None

    def add(self, row: Row) -> None:
        data = row["data"]
        try:
            check_data(_ENTRY, data, Scope())
            require(data["childId"] not in self.entries, f"the subagent {quote(data['childId'])} is listed twice")
        except Violation as violation:
            self._fault = self._fault or f"in the catalog entry at seq {row['seq']}, {violation}"
        else:
            self.entries[data["childId"]] = data

    def fold(self) -> Any:
        """The ids, once `finish` has passed. The rules ask for nothing else of an earlier entry."""
        return list(self.entries)

    def restore(self, saved: Any) -> None:
        self.entries = {child_id: {} for child_id in saved}

    def finish(self) -> None:
        if self._fault:
            raise Violation(self._fault)
