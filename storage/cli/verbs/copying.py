"""The copy verb, once or following."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import click

import turnlog
from turnlog import BackendError, ConfigError, Filter, Outcome, Report
from turnlog.cli import naming, options, output, reporting

_DEFAULT_INTERVAL = 2.0


def _interval(text: str) -> float:
    seconds = options.duration(text + "s" if text[-1:].isdigit() else text).total_seconds()
    if not seconds:
        raise click.BadParameter("it must be more than 0.")
    return seconds


@click.command()
@click.argument("source")
@click.argument("target")
@options.ids
@click.option("--upgrade", is_flag=True, help="Store old logs as v4, with the originals as backups.")
@click.option("--no-backups", is_flag=True, help="Leave out backups, unless they have events of their own.")
@click.option("--keep-both", is_flag=True, help="Store the source's side of a diverged session as a fork.")
@click.option("--recheck", is_flag=True, help="Read the whole target again, and replace damaged attachments.")
@options.exclude
@options.dry_run
@click.option("--follow", is_flag=True, help="Keep copying until Ctrl-C or SIGTERM, and print what changes.")
@click.option(
    "--interval", type=_interval, metavar="SECONDS", help=f"The pause between rounds (default {_DEFAULT_INTERVAL:g})."
)
@options.filters
@options.jobs
@options.event_types
@options.as_json
def copy(
    source: str,
    target: str,
    ids: Sequence[str] | None,
    upgrade: bool,
    no_backups: bool,
    keep_both: bool,
    recheck: bool,
    exclude: Sequence[str],
    dry_run: bool,
    follow: bool,
    interval: float | None,
    where: Filter | None,
    jobs: int,
    event_types: Sequence[str],
    as_json: bool,
) -> bool:
    """Copy sessions, subagents and attachments to another store.

    Run it again at any time: it sends only what is new, and never overwrites a session that differs.

    \b
    Example:
      turnlog copy ~/.dsh/sessions sessions.db --upgrade
    """
    if follow and dry_run:
        raise click.UsageError("--follow cannot be a --dry-run.")
    if follow and recheck:
        raise click.UsageError("--recheck is for one run, and cannot --follow.")
    if interval and not follow:
        raise click.UsageError("--interval needs --follow.")
    with (
        turnlog.open(source, event_types=event_types) as source_store,
        turnlog.open(target, event_types=event_types) as target_store,
        reporting.processes(jobs) as executor,
    ):
        for suggestion in naming.suggestions(source_store, ids or ()):
            output.error(suggestion)
        job: dict[str, Any] = {
            "upgrade": upgrade,
            "backups": not no_backups,
            "keep_both": keep_both,
            "exclude": exclude,
            "where": where,
            "executor": executor,
        }
        if follow:
            return _follow(
                partial(turnlog.follow, source_store, target_store, ids, **job), interval or _DEFAULT_INTERVAL, as_json
            )
        with reporting.progress_bar("Copying") as progress:
            report = turnlog.copy(
                source_store, target_store, ids, recheck=recheck, dry_run=dry_run, progress=progress, **job
            )
    return reporting.print_report(report, as_json, dry_run)


def _follow(rounds: Callable[..., Iterator[Report]], interval: float, as_json: bool) -> bool:
    """Whether all was well in the last round."""
    stop = _stop_on_signal()
    last: Report | None = None
    outage: str | None = None
    while True:
        is_last = stop.is_set()
        try:
            for report in rounds(interval=interval, stop=stop):
                if outage:
                    output.say("turnlog: copying again")
                if not _print_news(report, last, as_json):
                    return report.ok
                last, outage = report, None
            return report.ok
        except (BackendError, ConfigError) as error:
            # A store that has never answered is more likely misspelt than away.
            if last is None or is_last:
                raise
            if str(error) != outage:
                output.error(f"{error}. Trying again every {interval:g} s")
            outage = str(error)
            stop.wait(interval)


def _print_news(report: Report, last: Report | None, as_json: bool) -> bool:
    """A write is always news. A state that lasts, such as `diverged`, is news once. False if nobody reads it."""
    known: dict[str, Outcome] = {
        each.id: each for each in last or () if each.status not in ("copied", "updated", "forked")
    }
    news = [each for each in report if reporting.is_eventful(each) and known.get(each.id) != each]
    return output.objects(each.to_dict() for each in news) if as_json else output.lines(reporting.listing(news))


def _stop_on_signal() -> threading.Event:
    """The first Ctrl-C or SIGTERM asks for a last round. A second one interrupts it, as in any other verb."""
    stop = threading.Event()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def announce() -> None:
        if sys.stderr.isatty():
            output.say("turnlog: stopping after one last round. Press Ctrl-C again to stop now")
        stop.set()

    def on_signal(*_: object) -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)
        # The code that the signal interrupted may hold the event's lock, or that of stderr.
        threading.Thread(target=announce).start()

    for number in usual:
        signal.signal(number, on_signal)
    return stop
