"""Finding and mending the faults of one session.

`survey` reads a log to see whether it needs anything, `diagnose` plans a repair, and `apply` carries it out. The last
two are imported only when needed, because the rules take a while to load.
"""

from collections.abc import Iterable, Mapping
from typing import Self

import msgspec

from turnlog.backends import Entry
from turnlog.backends.records import MinorityEncoding
from turnlog.format.errors import ConfigError
from turnlog.format.repairs.fault import Fault
from turnlog.report import Outcome


class Repair(Outcome, frozen=True):
    """What `repair` found and did. Statuses: `sound`, `repairable`, `repaired`, `salvaged`, `declined`."""

    faults: tuple[Fault, ...] = ()
    created: tuple[str, ...] = ()  # The sessions made of what cannot stay in this one.
    unknown_types: tuple[str, ...] = ()  # The event and block types that `ignore_types` could still name.
    salvageable: bool = False  # It was declined, but `salvage` would save its beginning.


class Request(msgspec.Struct, frozen=True):
    """What the caller of `repair` asked for, and what a listing has shown."""

    apply: bool = False
    ignore_types: tuple[str, ...] = ()
    salvage: bool = False
    wrong_encoding: Mapping[str, MinorityEncoding] = {}  # By id. Only a listing shows that problem.

    @classmethod
    def of(cls, apply: bool, ignore_types: Iterable[str], salvage: bool) -> Self:
        """Check the caller's arguments."""
        patterns = tuple(ignore_types)
        if isinstance(ignore_types, str) or not all(isinstance(pattern, str) for pattern in patterns):
            raise ConfigError("ignore_types is a collection of type names or globs")
        return cls(apply, patterns, salvage)

    def with_listing(self, entries: Iterable[Entry]) -> Self:
        """The same request, knowing which of these sessions are not in their folder's encoding."""
        found = {it.id: problem for it in entries for problem in it.problems if isinstance(problem, MinorityEncoding)}
        return msgspec.structs.replace(self, wrong_encoding=found)


def private_blocks_note(types: Iterable[str]) -> str:
    """The note for a session whose messages have blocks of these types."""
    return (
        f"it has blocks that only their plugin can send to a model: {', '.join(types)}. "
        "If the plugin is gone, `turnlog repair --ignore-type` replaces them by a line of text"
    )
