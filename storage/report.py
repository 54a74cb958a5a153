"""What a job says of each session."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

# Any other status means that all is well with the session.
FAILURES = frozenset({"failed", "refused", "needs-repair", "diverged", "not-upgraded", "declined", "incomplete"})


class Outcome(msgspec.Struct, frozen=True):
    """What a job did with one session."""

    id: str
    status: str  # In a dry run, what it would be.
    reason: str | None = None
    notes: tuple[str, ...] = ()  # Worth a person's attention, though nothing went wrong.

    @property
    def ok(self) -> bool:
        """Whether all is well with the session."""
        return self.status not in FAILURES

    def to_dict(self) -> dict[str, Any]:
        """The outcome as `--json` prints it."""
        return {"id": self.id, "ok": self.ok, **msgspec.to_builtins(self)}


class Deletion(Outcome, frozen=True):
    """What `delete` or `free_backups` destroyed of one session, or would in a dry run."""

    size: int = 0  # Bytes in storage.
    backups: tuple[str, ...] = ()  # The names of the backups among them.
    forks: tuple[str, ...] = ()  # The sessions that stay, and keep a copy of the events that they inherited.


class Redaction(Outcome, frozen=True):
    """Where `redact` found the texts in one session."""

    places: dict[str, int] = {}  # How many times, by a place in words, such as "the log" or "labels".


class Match(msgspec.Struct, frozen=True):
    """A line that `search` found."""

    seq: int | None  # Of its event, or None if it is in no event.
    line: str
    backup: str | None = None  # The name of the backup that has it, or None for the live log.
    place: str | None = None  # Where it is if it has no seq, such as "torn tail" or "header".


class Found(Outcome, frozen=True):
    """What `search` found in one session. One that is `refused` has the matches from before the refusal."""

    matches: tuple[Match, ...] = ()


# Called with each outcome as it comes, and the number of sessions in the job.
Progress = Callable[[Outcome, int], object]


class Report:
    """The outcomes of a job, by id. Iterate over it, or look one up."""

    def __init__(self, outcomes: Iterable[Outcome]) -> None:
        self._by_id = {outcome.id: outcome for outcome in sorted(outcomes, key=lambda outcome: outcome.id)}

    @property
    def ok(self) -> bool:
        """Whether all is well with every session."""
        return not self.failures

    @property
    def failures(self) -> list[Outcome]:
        """The outcomes that are not `ok`."""
        return [outcome for outcome in self if not outcome.ok]

    @property
    def totals(self) -> dict[str, int]:
        """How many sessions have each status."""
        return dict(Counter(outcome.status for outcome in self).most_common())

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self._by_id.values())

    def __len__(self) -> int:
        return len(self._by_id)

    def __contains__(self, wanted: object) -> bool:
        """Takes a session's id, or an outcome."""
        return self._by_id.get(wanted.id) == wanted if isinstance(wanted, Outcome) else wanted in self._by_id

    def __getitem__(self, session_id: str) -> Outcome:
        return self._by_id[session_id]

    def __repr__(self) -> str:
        return f"Report({self.totals})"
