"""Admitting an event of v0 to v2 by its version's payload table."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from turnlog.format.delivery import DELIVERY, Deliveries
from turnlog.format.header import Header
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import Shape, check_data, member, require
from turnlog.format.step import Step, StepContext


def rebuilt(old: dict[str, Any], replaced: Collection[str], new: dict[str, Any]) -> dict[str, Any]:
    """`new`, which stands for the `replaced` members of a legacy object, and any further members that object has."""
    further = {key: value for key, value in old.items() if key not in replaced}
    for key in further:
        require(key not in new, f"its member {quote(key)} would be overwritten")
    return new | further


class AdmittingStep(Step):
    payloads: ClassVar[Mapping[str, Shape]]

    def __init__(self, header: Header, context: StepContext) -> None:
        super().__init__(header, context)
        self._deliveries = Deliveries(header)

    def _admit(self, row: Row) -> Row:
        """The row if its payload fits, or a `ForeignRow` if its type is unknown and may be carried along."""
        kind, data = row["type"], row["data"]
        shape = self.payloads.get(kind)
        if shape is None:
            return self._foreign(row)
        if kind == "subagent/descriptor" and type(version := member(data, "version")) is int and version == 2:
            # Released harnesses wrote version 2 with the members of version 3, and then stopped reading it.
            data["version"] = 3
            self.scope.departures.add("a version 2 subagent descriptor")
        check_data(shape, data, self.scope)
        if kind == DELIVERY:
            version = self._deliveries.check(row, self.scope)
            require(self.source < 2 or version != self.target, "the delivery marker is of a version not yet reached")
        return row
