"""The verb `redact`."""

import sys
from collections.abc import Sequence
from getpass import getpass
from typing import IO

import click
from msgspec.structs import replace

import turnlog
from turnlog import Filter, Outcome, Redaction, Report, Store
from turnlog.cli import options, output, reporting
from turnlog.cli.tables import counted
from turnlog.cli.verbs.removing import confirm


@click.command()
@options.store()
@options.ids
@click.option(
    "--texts", "file", type=click.File("rb"), metavar="FILE", help="Read the texts, one a line. - is standard input."
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@options.dry_run
@options.filters
@options.jobs_or_cores
@options.event_types
@options.as_json
def redact(
    store: Store,
    ids: Sequence[str] | None,
    file: IO[bytes] | None,
    yes: bool,
    dry_run: bool,
    where: Filter | None,
    jobs: int | None,
    as_json: bool,
) -> bool:
    """Replace a text, such as a pasted key, by [redacted] for good.

    It is taken out of logs, backups, labels and attached files, and the sessions go on. Named sessions bring their
    subagents and forks. The text comes from a hidden prompt or from --texts, and never from an argument, which a
    shell would remember. What was found is listed first, and you are asked.

    \b
    Examples:
      turnlog redact ~/.dsh/sessions
      turnlog redact sessions.db --texts - --yes
    """
    texts = _read_texts(file)

    with reporting.processes(jobs or reporting.worthwhile_processes(store, ids)) as executor:

        def run(dry_run: bool) -> Report:
            with reporting.progress_bar("Searching" if dry_run else "Redacting") as progress:
                report = turnlog.redact(
                    store, texts, ids, where=where, dry_run=dry_run, executor=executor, progress=progress
                )
            return _without(texts, report)

        if not (yes or dry_run) and (count := (plan := run(dry_run=True)).totals.get("redacted")):
            for line in reporting.listing(filter(reporting.is_eventful, plan), dry_run=True, remarks=_remarks):
                output.say(line)
            confirm(f"Redact {counted(count, 'session')} for good?", "redacted")
        # Even if nothing was found, since a run that was killed may have left files which no search sees.
        return reporting.print_report(run(dry_run), as_json, dry_run, _remarks)


def _read_texts(file: IO[bytes] | None) -> list[str]:
    if file is None:
        if not (sys.stdin and sys.stdin.isatty()):
            raise click.UsageError(
                "there is no terminal to ask for the text. Give --texts FILE, or - for standard input."
            )
        try:
            return [getpass("One line of text to redact (hidden): ", sys.stderr).strip()]
        except (EOFError, UnicodeDecodeError):
            output.say("")
            raise click.ClickException("no text could be read, so nothing was redacted") from None
    try:
        content = file.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        content = "\0"
    if "\0" in content:  # UTF-16 would pass for UTF-8, and then match nothing.
        raise click.UsageError("the file of texts is not in UTF-8.")
    return [line.strip() for line in content.splitlines() if line.strip()]


def _without(texts: Sequence[str], report: Report) -> Report:
    """A session's id may have a text, which must not be printed."""
    outcomes: dict[str, Outcome] = {}
    for outcome in report:
        shown = outcome.id
        for text in texts:
            shown = shown.replace(text, "[redacted]")
        while shown in outcomes:
            shown += "*"
        outcomes[shown] = replace(outcome, id=shown)
    return Report(outcomes.values())


def _remarks(outcome: Outcome) -> list[str]:
    places = outcome.places if isinstance(outcome, Redaction) else {}
    found = ", ".join(f"{count} in {place}" for place, count in places.items())
    return [*filter(None, [found]), *reporting.reason_and_notes(outcome)]
