"""A parent's list of its subagents."""

import re
from collections.abc import Iterable
from typing import Any

from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import (
    COUNT,
    STRING,
    Newer,
    Scope,
    Shape,
    Violation,
    all_of,
    check_data,
    having,
    one_of,
    require,
    satisfying,
    tagged,
    when,
)

CATALOG = "subagent/catalog"

_NAMED_VERSION = 3  # The version of an entry from which on it has a name.


def _mode(versions: tuple[int, ...], label: str) -> Shape:
    version = satisfying(versions.__contains__, " or ".join(map(str, versions)))
    return having({"childId": STRING, "childCreatedAt": COUNT, "version": version, label: STRING})


def _is_name(value: Any) -> bool:
    return type(value) is str and value != "lead" and re.fullmatch("[a-z][a-z0-9-]{0,31}", value) is not None


def _is_named(entry: dict[str, Any]) -> bool:
    return bool(entry["version"] == _NAMED_VERSION)


def _refuse_name_alone(entry: Any, scope: Scope) -> None:
    """A draft of the harness wrote entries that only name a subagent."""
    if "kind" in entry and "mode" not in entry:
        raise Newer(f"has the unknown kind {quote(entry['kind'])}")


# The version comes first, since the other members of a later one may be any.
ENTRY = all_of(
    having({"version": all_of(COUNT, one_of(0, 1, 2, 3))}),
    when(_is_named, _refuse_name_alone),
    tagged(
        "mode",
        {
            "continuable": _mode((0, 1, 3), "label"),
            "one-shot": _mode((0, 1), "label?"),
            "unknown": _mode((1,), "label?"),
            "external": _mode((2, 3), "label?"),
        },
    ),
    when(_is_named, having({"name": satisfying(_is_name, "a subagent's name")})),
)


class Catalog:
    """The entries since the last inherited marker. Faults wait for the end, as inherited entries are not checked."""

    def __init__(self) -> None:
        self.entries: dict[str, dict[str, Any]] = {}
        self.names: set[str] = set()
        self.newer: Newer | None = None  # For the first entry of a newer harness.
        self._fault: str | None = None

    def add(self, row: Row) -> None:
        data = row["data"]
        try:
            check_data(ENTRY, data, Scope())
            require(data["childId"] not in self.entries, f"the subagent {quote(data['childId'])} is listed twice")
            if _is_named(data):
                require(data["name"] not in self.names, f"two subagents have the name {quote(data['name'])}")
                self.names.add(data["name"])
            self.entries[data["childId"]] = data
        except Violation as violation:
            fault = f"in the catalog entry at seq {row['seq']}, {violation}"
            self._fault = self._fault or fault
            if isinstance(violation, Newer):
                self.newer = self.newer or Newer(fault)

    def restore(self, child_ids: Iterable[str], names: Iterable[str]) -> None:
        """Go on from a checkpoint. The rules ask for nothing else of an earlier entry."""
        self.entries, self.names = {child_id: {} for child_id in child_ids}, set(names)

    def finish(self) -> None:
        if self._fault:
            raise self.newer or Violation(self._fault)
