"""The one verb that destroys, and the question that it asks first."""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import click

import turnlog
from turnlog import Filter, Report, Store
from turnlog.backends import StoredLog
from turnlog.cli import options, output, reporting
from turnlog.cli.tables import counted

_DESTROYED = ("deleted", "freed")


@click.command()
@options.store()
@options.ids
@click.option("--backups", "only_backups", is_flag=True, help="Free only backups, of sessions that verify.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@options.dry_run
@options.filters
@options.event_types
@options.as_json
def rm(
    store: Store,
    ids: Sequence[str] | None,
    only_backups: bool,
    yes: bool,
    dry_run: bool,
    where: Filter | None,
    as_json: bool,
) -> bool:
    """Delete sessions for good, or only their backups.

    A session goes with its backups and its subagents. Its forks stay. Name the sessions or give a filter: only
    --backups takes a whole store. What would go is listed first, and you are asked.

    \b
    Examples:
      turnlog rm ~/.dsh/sessions --older-than 90d
      turnlog rm ~/.dsh/sessions --backups
    """
    if ids is None and where is None and not only_backups:
        raise click.UsageError("name the sessions to delete, or give --project, --older-than or --newer-than.")
    remove = partial(turnlog.free_backups if only_backups else turnlog.delete, store, where=where)
    if yes or dry_run:
        return reporting.print_report(_run(remove, ids, dry_run), as_json, dry_run)

    backups = _backups(store)
    plan = _run(remove, ids, dry_run=True)
    if not (doomed := _doomed(plan)):
        return reporting.print_report(plan, as_json)
    for line in reporting.listing(filter(reporting.is_eventful, plan), dry_run=True):
        output.say(line)
    _confirm(f"Delete {'the backups of ' if only_backups else ''}{counted(len(doomed), 'session')} for good?")

    # The question may have stood for hours, while a harness went on and started subagents.
    now = _backups(store)
    if _doomed(_run(remove, doomed, dry_run=True)) != doomed or any(now.get(it) != backups.get(it) for it in doomed):
        raise click.ClickException("the sessions have changed since they were listed, so nothing was deleted")
    spared = [outcome for outcome in plan if outcome.status not in _DESTROYED]
    return reporting.print_report(Report([*spared, *_run(remove, doomed, dry_run=False)]), as_json)


def _run(remove: Callable[..., Report], ids: Sequence[str] | None, dry_run: bool) -> Report:
    with reporting.progress_bar("Examining" if dry_run else "Deleting") as progress:
        return remove(ids, dry_run=dry_run, progress=progress)


def _doomed(plan: Report) -> list[str]:
    return [outcome.id for outcome in plan if outcome.status in _DESTROYED]


def _backups(store: Store) -> dict[str, tuple[StoredLog, ...]]:
    return {entry.id: entry.backups for entry in store.backend.list()}


def _confirm(question: str) -> None:
    output.say(f"{question} [y/N] ", end="")
    answer = sys.stdin.buffer.readline(80) if sys.stdin else b""
    if not answer or not sys.stdin.isatty():
        output.say("")  # No terminal has echoed the end of the line.
    if not answer:
        raise click.ClickException("there was no answer, so nothing was deleted. Give --yes to delete without asking")
    if answer.strip().lower() not in (b"y", b"yes"):
        raise click.ClickException("nothing was deleted")
