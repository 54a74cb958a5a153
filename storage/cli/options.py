"""The arguments and options that verbs share."""

import functools
import ntpath
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import click

import turnlog
from turnlog.cli import naming, output
from turnlog.cli.tables import SECONDS

# A verb returns whether all is well.
Verb = Callable[..., bool]

_UNITS = SECONDS | {"w": 7 * SECONDS["d"]}
_LONGEST = timedelta(days=36500)


def duration(text: str) -> timedelta:
    found = re.fullmatch(r"(\d*\.?\d+)([smhdw])", text)
    if not found or (seconds := float(found[1]) * _UNITS[found[2]]) > _LONGEST.total_seconds():
        raise click.BadParameter(f"{text!r} is not a duration such as 45s, 90m, 12h, 30d or 2w, of at most 100 years.")
    return timedelta(seconds=seconds)


def _project(path: str) -> str:
    if not path:
        raise click.BadParameter("the path is empty.")
    # A session may come from another operating system.
    return path if posixpath.isabs(path) or ntpath.isabs(path) else os.path.abspath(os.path.expanduser(path))


def _label(text: str) -> tuple[str, str]:
    key, is_pair, value = text.partition("=")
    if not key or not is_pair:
        raise click.BadParameter(f"{text!r} is not KEY=VALUE.")
    return key, value


ids = click.argument("ids", nargs=-1, metavar="[ID]...", callback=lambda _context, _parameter, named: named or None)
one_id = click.argument("session_id", metavar="ID")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on each line.")
dry_run = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
exclude = click.option("--exclude", multiple=True, metavar="ID", help="Pass over this session. Repeatable.")
jobs = click.option("-j", "--jobs", type=click.IntRange(1, 61), default=1, metavar="N", help="Use N processes.")
jobs_or_cores = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 61),
    metavar="N",
    help="Use N processes. By default a large folder gets one for each core, up to 8.",
)
event_types = click.option(
    "--event-type", "event_types", multiple=True, metavar="TYPE", help="Accept an event type of your own. Repeatable."
)


def store(*, required: bool = False) -> Callable[[Verb], Verb]:
    """The STORE argument of a verb that changes something. The verb receives the store, open."""

    def decorate(verb: Verb) -> Verb:
        @click.argument("store", required=required)
        @functools.wraps(verb)
        def with_store(store: str | None, event_types: tuple[str, ...] = (), **others: Any) -> bool:
            with turnlog.open(store, event_types=event_types) as opened:
                named = [others["session_id"]] if "session_id" in others else others.get("ids") or ()
                for suggestion in naming.suggestions(opened, named):
                    output.error(suggestion)
                return verb(opened, **others)

        return with_store

    return decorate


def store_to_read(verb: Verb) -> Verb:
    """The arguments [STORE] [ID]... of a verb that only reads. It receives the open store, and whole ids or None."""

    @click.argument("store", required=False)
    @ids
    @functools.wraps(verb)
    def with_store(
        store: str | None, ids: Sequence[str] | None, event_types: Sequence[str] = (), **others: Any
    ) -> bool:
        opened, first_ids = naming.open_to_read(store, event_types)
        with opened:
            return verb(opened, ids=naming.completed(opened, [*first_ids, *(ids or ())]) or None, **others)

    return with_store


def main_session(opened: turnlog.Store) -> str:
    """The session that is meant when no ID is given. Only a log file or an export has one."""
    if (session_id := opened.main_session()) is None:
        opened.list()  # If the path is no store at all, that is the mistake to report.
        raise click.UsageError("Missing argument 'ID'. Only a log file or an export needs none.")
    return session_id


def filters(verb: Verb) -> Verb:
    """Four options, which the verb receives as `where`: a filter, or None if none is given."""

    @click.option("--project", type=_project, metavar="PATH", help="Only sessions whose cwd is PATH.")
    @click.option("--newer-than", type=duration, metavar="AGE", help="Only those active within AGE: 90m, 12h, 30d.")
    @click.option("--older-than", type=duration, metavar="AGE", help="Only those with no event for AGE.")
    @click.option(
        "--label", "labels", type=_label, multiple=True, metavar="KEY=VALUE", help="Only those with this label."
    )
    @functools.wraps(verb)
    def with_filter(
        *arguments: Any,
        project: str | None,
        newer_than: timedelta | None,
        older_than: timedelta | None,
        labels: Sequence[tuple[str, str]],
        **others: Any,
    ) -> bool:
        if len(set(labels)) > len(dict(labels)):
            raise click.UsageError("a session has one value for each label, so give each KEY once.")
        where = turnlog.Filter(project=project, newer_than=newer_than, older_than=older_than, labels=dict(labels))
        return verb(*arguments, where=None if where == turnlog.Filter() else where, **others)

    return with_filter
