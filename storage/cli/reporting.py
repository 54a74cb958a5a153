"""Running one of the library's jobs, and printing what came of it."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from turnlog import ConfigError, Outcome, Progress, Report, Store, TurnlogError
from turnlog.cli import output
from turnlog.cli.tables import Row, counted, table

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Sessions that needed nothing are counted, and listed only if there is something to remark.
_UNEVENTFUL = frozenset({"unchanged", "current", "sound"})
_CHANGES = frozenset({"copied", "updated", "forked", "upgraded", "moved", "deleted", "freed", "redacted"})

_FOLDER_SCHEMES = ("file://", "jsonl://", "zstd://")
_MOST_PROCESSES = 8  # Without `--jobs`. Each takes about 50 MiB.
_BYTES_A_PROCESS = 4 << 20  # Of stored logs. Reading fewer is done about as soon as a process has started.

Remarks = Callable[[Outcome], list[str]]


def worthwhile_processes(store: Store, ids: Sequence[str] | None) -> int:
    """How many processes to read these sessions with, if the user has not said.

    Only a folder gets more than one: how many connections a database or a server should get is for the user to say.
    """
    if not store.settings.url.startswith(_FOLDER_SCHEMES) or (ids is not None and len(ids) < 2):
        return 1
    named = set(ids or ())
    sizes = [info.size for info in store.list() if ids is None or info.id in named]
    # One process reads the largest log in any case, so only the others can be shared out.
    shareable = sum(sizes) - max(sizes, default=0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, _MOST_PROCESSES, len(sizes), 1 + shareable // _BYTES_A_PROCESS))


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
