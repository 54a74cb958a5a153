"""The verbs that look a store over and change nothing: verify and backups."""

from collections.abc import Sequence

import click
import msgspec

import turnlog
from turnlog import Backup, Filter, Store
from turnlog.cli import next_steps, options, output, reporting, tables
from turnlog.cli.tables import Row, table


@click.command()
@options.store_to_read
@options.filters
@options.jobs_or_cores
@options.event_types
@options.exclude
@options.as_json
def verify(
    store: Store,
    ids: Sequence[str] | None,
    exclude: Sequence[str],
    where: Filter | None,
    jobs: int | None,
    as_json: bool,
) -> bool:
    """Say of each session whether it can be continued.

    It reads the logs and their attachments through, with every check on. The last line is the command that helps.

    \b
    Example:
      turnlog verify ~/.dsh/sessions --jobs 4
    """
    jobs = jobs or reporting.worthwhile_processes(store, ids)
    with reporting.processes(jobs) as executor, reporting.progress_bar("Verifying") as progress:
        report = turnlog.verify(store, ids, exclude=exclude, where=where, executor=executor, progress=progress)
    all_well = reporting.print_report(report, as_json)
    if not as_json:
        chosen = [each.id for each in report.failures] if where or exclude else ids
        output.lines(next_steps.after_verify(store, report, chosen))
    return all_well


@click.command()
@options.store_to_read
@options.as_json
def backups(store: Store, ids: Sequence[str] | None, as_json: bool) -> bool:
    """List the originals that were kept when logs were replaced.

    A session's oldest backup comes first. Its name is what rollback --to takes.

    \b
    Example:
      turnlog backups ~/.dsh/sessions session-1234
    """
    found: dict[str, list[Backup]] = {}
    all_found = reporting.for_each(
        ids or [info.id for info in store.list()],
        lambda session_id: found.update({session_id: store.backups(session_id)}),
    )
    rows = [_backup_row(session_id, backup) for session_id, kept in found.items() for backup in kept]
    if as_json:
        output.objects({"id": session_id, "backups": msgspec.to_builtins(kept)} for session_id, kept in found.items())
    elif rows:
        output.lines(table([Row(["ID", "VERSION", "SIZE", "AGE", "BACKUP"]), *rows], right_aligned=(2, 3)))
    elif all_found:
        output.lines(["no backups"])
    return all_found


def _backup_row(session_id: str, backup: Backup) -> Row:
    amounts = tables.version(backup.version), tables.size(backup.size), tables.age(backup.modified)
    return Row([session_id, *amounts, backup.name], [backup.concern] if backup.concern else [])
