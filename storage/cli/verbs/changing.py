"""The verbs that write to a store and keep what was there: upgrade, fork, rollback, repair and mv."""

from collections.abc import Sequence

import click
import msgspec

import turnlog
from turnlog import Filter, Outcome, Repair, Store
from turnlog.cli import next_steps, options, output, reporting


@click.command()
@options.store()
@options.ids
@options.dry_run
@options.filters
@options.jobs_or_cores
@options.event_types
@options.as_json
def upgrade(
    store: Store, ids: Sequence[str] | None, dry_run: bool, where: Filter | None, jobs: int | None, as_json: bool
) -> bool:
    """Store old logs as format v4.

    Each original stays as a backup, so rollback undoes it. A current log gains a checkpoint if it lacks one.

    \b
    Example:
      turnlog upgrade ~/.dsh/sessions --dry-run
    """
    jobs = jobs or reporting.worthwhile_processes(store, ids)
    with reporting.processes(jobs) as executor, reporting.progress_bar("Upgrading") as progress:
        report = turnlog.upgrade(store, ids, where=where, dry_run=dry_run, executor=executor, progress=progress)
    return reporting.print_report(report, as_json, dry_run)


@click.command()
@options.store(required=True)
@options.one_id
@click.option("--at", type=int, metavar="SEQ", help="The last event to inherit (default: the last turn's end).")
@click.option("--id", "child_id", metavar="NEW", help="The new session's id (default: a random one).")
@options.event_types
@options.as_json
def fork(store: Store, session_id: str, at: int | None, child_id: str | None, as_json: bool) -> bool:
    """Start a new session from the beginning of another.

    Prints the new id. The other session is not changed. Its seqs are the #numbers that show prints.

    \b
    Example:
      turnlog fork ~/.dsh/sessions session-1234 --at 41 --id second-try
    """
    child = store.fork(session_id, at, child_id)
    if as_json:
        output.objects([{"id": child.id, "parent": session_id, "seed_length": child.seed_length}])
    else:
        output.lines([child.id])
    return True


@click.command()
@options.store(required=True)
@options.one_id
@click.option("--to", metavar="BACKUP", help="A name that the backups verb lists (default: the latest).")
@click.option("--force", is_flag=True, help="Go back even if the session has grown since.")
@options.event_types
@options.as_json
def rollback(store: Store, session_id: str, to: str | None, force: bool, as_json: bool) -> bool:
    """Make a backup the live log again.

    The log that it displaces becomes a backup, so nothing is lost.

    \b
    Example:
      turnlog rollback ~/.dsh/sessions session-1234
    """
    backup = store.rollback(session_id, to, force=force)
    if as_json:
        output.objects([{"id": session_id, "restored": msgspec.to_builtins(backup)}])
    else:
        output.lines([f"rolled back {session_id} to {backup.name}"])
    return True


@click.command()
@options.store()
@options.ids
@click.option("--apply", is_flag=True, help="Write the repairs. Each original stays as a backup.")
@click.option(
    "--ignore-type",
    "ignore_types",
    multiple=True,
    metavar="GLOB",
    help="Do without unknown events and blocks of such types. Repeatable.",
)
@click.option("--salvage", is_flag=True, help="Keep the sound beginning of a damaged log as a new session.")
@options.filters
@options.jobs
@options.event_types
@options.as_json
def repair(
    store: Store,
    ids: Sequence[str] | None,
    apply: bool,
    ignore_types: Sequence[str],
    salvage: bool,
    where: Filter | None,
    jobs: int,
    as_json: bool,
) -> bool:
    """Mend sessions that cannot be read or continued.

    Without --apply it changes nothing, and lists every fault with what it would do.

    \b
    Example:
      turnlog repair ~/.dsh/sessions --apply --ignore-type 'acme/*'
    """
    with reporting.processes(jobs) as executor, reporting.progress_bar("Repairing" if apply else "Examining") as bar:
        report = turnlog.repair(
            store,
            ids,
            apply=apply,
            ignore_types=ignore_types,
            salvage=salvage,
            where=where,
            executor=executor,
            progress=bar,
        )
    all_well = reporting.print_report(report, as_json, not apply, _repair_remarks)
    chosen = [each.id for each in report] if where else ids
    if not apply and "repairable" in report.totals:
        if store.is_read_only:
            given = ["--apply", *next_steps.ignoring(ignore_types), *(["--salvage"] if salvage else [])]
            helped = [each.id for each in report if each.status == "repairable"]
            for line in next_steps.repair_in_a_copy(store, helped, "To write the repairs", given, chosen):
                output.say(line)
        else:
            output.say("Nothing was changed. Add --apply to write the repairs.")
    if apply and not as_json and not store.is_read_only:
        output.lines(next_steps.after_repair(store, report, chosen))
    return all_well


def _repair_remarks(outcome: Outcome) -> list[str]:
    if not isinstance(outcome, Repair):
        return reporting.reason_and_notes(outcome)
    remarks = []
    for fault in outcome.faults:
        place = "" if fault.seq is None else f" at seq {fault.seq}"
        remarks += [f"{fault.kind}{place}: {fault.problem}", f"    -> {fault.action or 'no safe repair'}"]
    created = [f"new session: {session_id}" for session_id in outcome.created]
    return [*remarks, *created, *reporting.reason_and_notes(outcome)]


@click.command()
@options.store()
@options.ids
@click.option("--cwd", metavar="NEW", help="The project's new absolute path, on any system.")
@click.option("--from", "from_path", metavar="OLD", help="Move every project at or below this path.")
@click.option("--to", "to_path", metavar="NEW", help="The path that takes the place of --from, on any system.")
@options.dry_run
@options.filters
@options.event_types
@options.as_json
def mv(
    store: Store,
    ids: Sequence[str] | None,
    cwd: str | None,
    from_path: str | None,
    to_path: str | None,
    dry_run: bool,
    where: Filter | None,
    as_json: bool,
) -> bool:
    """Move sessions and their subagents to another project.

    With --cwd, name the sessions, or their old project with --project. With --from and --to, every project at or below
    one path moves below the other. Each original stays as a backup.

    Paths within messages stay as they are, and so does the harness's list of workspaces in storages/workspace.json.

    \b
    Examples:
      turnlog mv ~/.dsh/sessions --project /home/me/old --cwd /home/me/new
      turnlog mv ~/.dsh/sessions --from /home/ann --to /Users/ann
    """
    if (from_path is None) != (to_path is None) or (cwd is None) == (from_path is None):
        raise click.UsageError("give either --cwd, or both --from and --to.")
    if cwd is not None and ids is None and (where is None or where.project is None):
        raise click.UsageError("name the sessions to move, or their project with --project.")
    with reporting.progress_bar("Moving") as progress:
        report = turnlog.move(
            store, ids, cwd=cwd, from_path=from_path, to_path=to_path, where=where, dry_run=dry_run, progress=progress
        )
    return reporting.print_report(report, as_json, dry_run)
