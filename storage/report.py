"""What a job says of each session."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

# Any other status means that all is well with the session.
FAILURES = frozenset({"failed", "refused", "diverged", "not-upgraded", "declined"})


class Outcome(msgspec.Struct, frozen=True):
    id: str
    status: str  # In a dry run, what it would be.
    reason: str | None = None
    notes: tuple[str, ...] = ()  # Worth a person's attention, though nothing went wrong.

    @property
    def ok(self) -> bool:
        return self.status not in FAILURES

    def to_dict(self) -> dict[str, Any]:
        return {"id": self.id, "ok": self.ok, **msgspec.to_builtins(self)}


class Report:
    """The outcomes of a job, by id. Iterate over it, or look one up."""

    def __init__(self, outcomes: Iterable[Outcome]) -> None:
        self._by_id = {outcome.id: outcome for outcome in sorted(outcomes, key=lambda outcome: outcome.id)}

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self if not outcome.ok]

    @property
    def totals(self) -> dict[str, int]:
        """How many sessions have each status."""
        return dict(Counter(outcome.status for outcome in self).most_common())

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self._by_id.values())

    def __len__(self) -> int:
        return len(self._by_id)

    def __getitem__(self, session_id: str) -> Outcome:
        return self._by_id[session_id]

    def __repr__(self) -> str:
        return f"Report({self.totals})"
