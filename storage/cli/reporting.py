"""Running one of the library's jobs, and printing what came of it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from turnlog import ConfigError, Outcome, Progress, Report, TurnlogError
from turnlog.cli import output
from turnlog.cli.tables import Row, counted, table

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Sessions that needed nothing are counted, and listed only if there is something to remark.
_UNEVENTFUL = frozenset({"unchanged", "current", "sound"})
_CHANGES = frozenset({"copied", "updated", "forked", "upgraded", "moved", "deleted", "freed"})

Remarks = Callable[[Outcome], list[str]]


def processes(count: int) -> AbstractContextManager["Executor | None"]:
    if count == 1:
        return nullcontext()
    from turnlog.cli.workers import pool

    return pool(count)


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = (label, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda _outcome, total: bar.update(task, total=total, advance=1)


def for_each(ids: Iterable[str], action: Callable[[str], object]) -> bool:
    """Do something for each session, and return whether it always worked. A failure is printed and stops no other."""
    all_well = True
    for session_id in dict.fromkeys(ids):
        try:
            action(session_id)
        except ConfigError:
            raise
        except TurnlogError as error:
            output.error(str(error))
            all_well = False
    return all_well


def reason_and_notes(outcome: Outcome) -> list[str]:
    return [*filter(None, [outcome.reason]), *(f"note: {note}" for note in outcome.notes)]


def is_eventful(outcome: Outcome) -> bool:
    return outcome.status not in _UNEVENTFUL or bool(outcome.notes)


def listing(outcomes: Iterable[Outcome], dry_run: bool = False, remarks: Remarks = reason_and_notes) -> Iterator[str]:
    return table([Row([_worded(each.status, dry_run), each.id], remarks(each)) for each in outcomes])


def print_report(report: Report, as_json: bool, dry_run: bool = False, remarks: Remarks = reason_and_notes) -> bool:
    """Returns whether all is well."""
    if as_json:
        output.objects(outcome.to_dict() | ({"dry_run": True} if dry_run else {}) for outcome in report)
    else:
        output.lines(listing(filter(is_eventful, report), dry_run, remarks))
        totals = ", ".join(f"{count} {_worded(status, dry_run)}" for status, count in report.totals.items())
        output.lines([f"{counted(len(report), 'session')}: {totals}" if totals else "no sessions"])
    return report.ok


def _worded(status: str, dry_run: bool) -> str:
    return f"would be {status}" if dry_run and status in _CHANGES else status
