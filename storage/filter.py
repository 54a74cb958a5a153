"""Choosing sessions by project, age and labels."""

from collections.abc import Mapping
from datetime import timedelta

import msgspec


class Filter(msgspec.Struct, frozen=True, kw_only=True, repr_omit_defaults=True):
    """Narrows `find` or a job to the sessions that meet every condition given.

    A session's age is the time since its latest event.
    """

    project: str | None = None  # The `cwd` of the header.
    newer_than: timedelta | None = None
    older_than: timedelta | None = None
    labels: Mapping[str, str] = {}  # A session must have all of these.
    subagents: bool = True  # False leaves subagents out, as a list of conversations should.

    def __hash__(self) -> int:
        return hash((self.project, self.newer_than, self.older_than, self.subagents, frozenset(self.labels.items())))
