"""The job that counts tokens."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Any

from turnlog.backends import Entry
from turnlog.core.read import SessionReader
from turnlog.filter import Filter
from turnlog.format.errors import REFUSALS, ConfigError, SessionNotFoundError
from turnlog.jobs.runner import Job
from turnlog.jobs.usage.answers import COUNTS, GivenAnswer, answers_of
from turnlog.jobs.usage.prices import load_prices
from turnlog.report import Outcome, Progress
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor

_Key = Callable[[Entry, GivenAnswer], str | None]
_LABEL = "label:"


class UsageTable(list[dict[str, Any]]):
    """The rows that `usage` gives, in the order of their keys. Each has the keys in `by`, and the counts."""

    total: dict[str, Any]  # The counts of all rows together.
    failures: list[Outcome]  # The sessions that could not be read, and so are not counted.

    @property
    def ok(self) -> bool:
        """Whether every session was counted."""
        return not self.failures


class _Counted(Outcome, frozen=True):
    answers: Sequence[GivenAnswer] = ()


def usage(
    store: Store,
    ids: Iterable[str] | None = None,
    *,
    where: Filter | None = None,
    by: Iterable[str] = ("model",),
    cost: bool = False,
    executor: "Executor | None" = None,
    progress: Progress | None = None,
) -> UsageTable:
    """Count the tokens of the sessions and their subagents, by `model`, `project`, `day`, `session` or `label:KEY`.

    An answer that several sessions have counts once. With `cost`, which needs the extra `prices`, a row also has money.
    """
    keys = {name: _key(name) for name in ([by] if isinstance(by, str) else by)}
    price = load_prices() if cost else None
    job = Job(store, ids, where, progress, with_subagents=True, only_reads=True)
    report = job.run(partial(_count, chosen=frozenset(job.ids) if ids is not None or where else None), executor)
    sessions = [(job.entries[each.id], each.answers) for each in report if isinstance(each, _Counted)]

    groups: defaultdict[tuple[str | None, ...], Counter[str]] = defaultdict(Counter)
    for entry, answer in _each_once(sessions):
        group = groups[tuple([key(entry, answer) for key in keys.values()])]
        group["answers"] += 1
        if answer.counts is None:
            group["answersWithoutUsage"] += 1
            continue
        for name, count in zip(COUNTS, answer.counts, strict=True):
            group[name] += count
        if price and (nanodollars := price(answer)) is not None:
            group.update(priced=1, nanodollars=nanodollars)

    order = sorted(groups, key=lambda values: [(value is None, value or "") for value in values])
    table = UsageTable(dict(zip(keys, values, strict=True)) | _row(groups[values], cost) for values in order)
    table.total, table.failures = _row(sum(groups.values(), Counter[str]()), cost), report.failures
    return table


def _key(name: str) -> _Key:
    match name:
        case "model":
            return lambda entry, answer: answer.model
        case "project":
            return lambda entry, answer: entry.inspection.require().cwd
        case "day":
            return lambda entry, answer: _day(answer.time)
        case "session":
            return lambda entry, answer: entry.id
        case str() if name.startswith(_LABEL) and name != _LABEL:
            return lambda entry, answer: entry.labels.get(name.removeprefix(_LABEL))
    raise ConfigError(f"tokens are counted by model, project, day, session or label:KEY, not by {name!r}")


def _day(time: int) -> str | None:
    """The date in the local time zone. A log's times may lie outside any calendar."""
    try:
        return date.fromtimestamp(time / 1000).isoformat()
    except (ValueError, OverflowError, OSError):
        return None


def _count(sessions: SessionReader, session_id: str, chosen: frozenset[str] | None) -> _Counted:
    with sessions.open(session_id) as log:
        answers = answers_of(log)
    parent = log.restoration.header.parent_session
    inherited = {answer.identity for answer in answers if answer.is_inherited}
    if inherited and chosen is not None and parent is not None and parent not in chosen:
        theirs = _still_in(sessions, parent, inherited)
        answers = [answer for answer in answers if not (answer.is_inherited and answer.identity in theirs)]
    return _Counted(session_id, "counted", answers=answers)


def _still_in(sessions: SessionReader, parent: str, inherited: set[object]) -> set[object]:
    """The inherited answers that count for the parent. It may lack some, as after a rollback or `copy --keep-both`."""
    try:
        with sessions.open(parent) as log:
            return inherited & {answer.identity for answer in answers_of(log)}
    except SessionNotFoundError:
        return set()
    except REFUSALS:
        return inherited


def _each_once(sessions: list[tuple[Entry, Sequence[GivenAnswer]]]) -> Iterator[tuple[Entry, GivenAnswer]]:
    """Each answer with the session that gave it or, if that is gone, the oldest one that has it."""
    seen: set[object] = set()
    sessions.sort(key=lambda session: session[0].inspection.require().created_at)
    for is_inherited in (False, True):
        for entry, answers in sessions:
            for answer in answers:
                if answer.is_inherited is is_inherited and not (answer.may_be_copy and answer.identity in seen):
                    seen.add(answer.identity)
                    yield entry, answer


def _row(group: Counter[str], with_cost: bool) -> dict[str, Any]:
    row: dict[str, Any] = {name: group[name] for name in ("answers", "answersWithoutUsage", *COUNTS)}
    if with_cost:
        row["answersUnpriced"] = group["answers"] - group["answersWithoutUsage"] - group["priced"]
        row["cost"] = group["nanodollars"] / 1e9 if group["priced"] else None
    return row
