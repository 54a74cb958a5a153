"""Bringing back a refused session. The rules take a while to import, so only `repairing.session` does that."""

from collections.abc import Iterable

import msgspec

from turnlog.format.errors import ConfigError
from turnlog.format.repairs.fault import Fault
from turnlog.report import Outcome


class Repair(Outcome, frozen=True):
    """Statuses: `sound`, `repairable` (nothing was written), `repaired`, `salvaged`, `declined`."""

    faults: tuple[Fault, ...] = ()
    created: tuple[str, ...] = ()  # The sessions made of what cannot stay in this one.


class Request(msgspec.Struct, frozen=True):
    apply: bool = False
    ignore_types: tuple[str, ...] = ()
    salvage: bool = False

    @classmethod
    def of(cls, apply: bool, ignore_types: Iterable[str], salvage: bool) -> "Request":
        patterns = tuple(ignore_types)
        if isinstance(ignore_types, str) or not all(isinstance(pattern, str) for pattern in patterns):
            raise ConfigError("ignore_types is a collection of type names or globs")
        return cls(apply, patterns, salvage)
