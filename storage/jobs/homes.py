"""Carrying a job that destroys something on into the harness's homes on this machine."""

from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from turnlog.core.homes import Homes
from turnlog.core.view import scope_of, unscoped
from turnlog.filter import Filter
from turnlog.report import Outcome, Redaction, Report
from turnlog.store import Store

# The job, for a store, some ids and a filter.
Repeat = Callable[[Store, list[str], Filter | None], Report]


def reach_homes(
    store: Store,
    report: Report,
    repeat: Repeat,
    *,
    ids: Sequence[str] | None,
    where: Filter | None,
    done: Collection[str],
    dry_run: bool,
) -> Report:
    """Clear the homes' caches, repeat the job on their copies of sessions, and add what came of that to its report.

    `ids` and `where` are what the job was given, and `done` the sessions that it has dealt with in the store.
    """
    homes, outcomes = Homes(store._backend, store.settings), {outcome.id: outcome for outcome in report}
    if not dry_run and (obstacle := homes.clear_caches(done)):
        changed = (outcomes[each] for each in done if outcomes[each].status != "unchanged")
        outcomes |= {each.id: _incomplete(each, f"the home keeps its attachments: {obstacle}") for each in changed}
    copies, scope = homes.copies, scope_of(store._backend).items()
    in_store = {*done, *(entry.id for entry in unscoped(store._backend).list())} if copies else set()
    has_outcome = set(in_store)
    for settings in copies:
        with Store(settings) as copy:
            there = {entry.id: entry for entry in copy._backend.list()}
            # Another machine may have deleted these from the store, or they never got there.
            only_there = [
                each
                for each in (there if ids is None else ids)
                if each in there and each not in in_store and scope <= there[each].labels.items()
            ]
            for chosen, condition in (([each for each in done if each in there], None), (only_there, where)):
                for outcome in repeat(copy, chosen, condition) if chosen else ():
                    if outcome.id in has_outcome and outcome.id in outcomes:
                        outcomes[outcome.id] = _joined(outcomes[outcome.id], outcome, copy.location)
                    elif outcome.status != "unchanged" or outcome.id in outcomes:
                        outcomes[outcome.id] = replace(outcome, notes=(*outcome.notes, f"in {copy.location}"))
                        has_outcome.add(outcome.id)
    return Report(outcomes.values())


def _joined(outcome: Outcome, of_copy: Outcome, location: str) -> Outcome:
    if not of_copy.ok:
        return _incomplete(outcome, f"its copy in {location} is not: {of_copy.reason}")
    if isinstance(outcome, Redaction) and isinstance(of_copy, Redaction) and of_copy.places:
        places = outcome.places | {location: sum(of_copy.places.values())}
        return replace(outcome, status="redacted" if outcome.ok else outcome.status, places=places)
    return outcome


def _incomplete(outcome: Outcome, shortfall: str) -> Outcome:
    done = "it is clean" if outcome.status == "unchanged" else f"it is {outcome.status}"
    return replace(outcome, status="incomplete", reason=f"{done}, but {shortfall}") if outcome.ok else outcome
