"""The verb `rm`, and the question that it asks first."""

import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial

import click

import turnlog
from turnlog import Deletion, Filter, Outcome, Report, Store
from turnlog.cli import options, output, reporting
from turnlog.cli.tables import counted, size

_DESTROYED = ("deleted", "freed")


@click.command()
@options.store()
@options.ids
@click.option("--backups", "only_backups", is_flag=True, help="Free only backups, of sessions that verify.")
@click.option(
    "--name", "names", multiple=True, metavar="BACKUP", help="With --backups: free this one, whatever it holds."
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@options.dry_run
@options.filters
@options.event_types
@options.as_json
def rm(
    store: Store,
    ids: Sequence[str] | None,
    only_backups: bool,
    names: Sequence[str],
    yes: bool,
    dry_run: bool,
    where: Filter | None,
    as_json: bool,
) -> bool:
    """Delete sessions for good, or only their backups.

    A session goes with its backups and its subagents. Its forks stay. Name the sessions or give a filter: only
    --backups takes a whole store. What would go is listed first, and you are asked.

    --older-than spares a session if its parent, a subagent or a backup has a younger event. --backups keeps a backup
    that has events which the live log lacks, unless you name it.

    \b
    Examples:
      turnlog rm ~/.dsh/sessions --older-than 90d
      turnlog rm ~/.dsh/sessions --backups
    """
    if names and not only_backups:
        raise click.UsageError("--name goes with --backups.")
    if ids is None and where is None and not only_backups:
        raise click.UsageError("name the sessions to delete, or give --project, --label, --older-than or --newer-than.")
    remove = partial(partial(turnlog.free_backups, names=names) if only_backups else turnlog.delete, store, where=where)
    if yes or dry_run:
        return reporting.print_report(_run(remove, ids, dry_run), as_json, dry_run, _remarks)

    plan = _run(remove, ids, dry_run=True)
    if not (doomed := _doomed(plan)):
        return reporting.print_report(plan, as_json)
    for line in reporting.listing(filter(reporting.is_eventful, plan), dry_run=True, remarks=_remarks):
        output.say(line)
    confirm(_question(store, doomed.values(), only_backups), "deleted")

    # The question may have stood for hours, while a harness went on and started subagents.
    if _doomed(_run(remove, list(doomed), dry_run=True)) != doomed:
        raise click.ClickException("the sessions have changed since they were listed, so nothing was deleted")
    spared = [outcome for outcome in plan if outcome.id not in doomed]
    return reporting.print_report(Report([*spared, *_run(remove, list(doomed), dry_run=False)]), as_json)


def _question(store: Store, doomed: Collection[Deletion], only_backups: bool) -> str:
    sessions = counted(len(doomed), "session")
    backups = sum(len(deletion.backups) for deletion in doomed)
    if only_backups:
        what = f"{counted(backups, 'backup')} of {sessions}"
    else:
        what = f"{sessions} and {counted(backups, 'backup')}" if backups else sessions
    return f"Delete {what} ({size(sum(deletion.size for deletion in doomed))}) from {store.location} for good?"


def _remarks(outcome: Outcome) -> list[str]:
    backups = outcome.backups if isinstance(outcome, Deletion) else ()
    return [*(f"backup {name}" for name in backups), *reporting.reason_and_notes(outcome)]


def _run(remove: Callable[..., Report], ids: Sequence[str] | None, dry_run: bool) -> Report:
    with reporting.progress_bar("Examining" if dry_run else "Deleting") as progress:
        return remove(ids, dry_run=dry_run, progress=progress)


def _doomed(plan: Report) -> dict[str, Deletion]:
    return {outcome.id: outcome for outcome in plan if isinstance(outcome, Deletion) and outcome.status in _DESTROYED}


def confirm(question: str, done: str) -> None:
    """Ask, and end the command unless the answer is yes. `done` is what would have been, as in "deleted"."""
    output.say(f"{question} [y/N] ", end="")
    answer = sys.stdin.buffer.readline(80) if sys.stdin else b""
    if not answer or not sys.stdin.isatty():
        output.say("")  # No terminal has echoed the end of the line.
    if not answer:
        raise click.ClickException(f"there was no answer, so nothing was {done}. Give --yes to go on without asking")
    if answer.strip().lower() not in (b"y", b"yes"):
        raise click.ClickException(f"nothing was {done}")
