"""The verb `grep`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import click

import turnlog
from turnlog import Filter, Found, Match, Outcome, Store, TurnlogError
from turnlog.cli import naming, options, output, reporting, terminal

_ERROR_STATUS = 2
_CONTEXT = 20  # The characters that are kept before a match, where a line must be cut.


class _ReaderLeft(Exception):
    """Nobody reads the output any more, as after `| head`."""


def _with_error_status(verb: options.Verb) -> options.Verb:
    """Any other verb ends with status 1 after an error. Here that would say that nothing matched."""

    @wraps(verb)
    def guarded(**arguments: Any) -> bool:
        try:
            return verb(**arguments)
        except (TurnlogError, OSError) as error:
            output.error(str(error))
            raise click.exceptions.Exit(_ERROR_STATUS) from None

    return guarded


@click.command()
@click.argument("pattern")
@_with_error_status
@options.store_to_read
@click.option("-i", "--ignore-case", is_flag=True, help="Match capital and small letters alike.")
@click.option("-F", "--fixed-strings", "fixed", is_flag=True, help="PATTERN is plain text. This is the quickest.")
@click.option("-l", "--files-with-matches", "only_ids", is_flag=True, help="Print only the ids of the sessions.")
@click.option("--backups", is_flag=True, help="Search everything: all events, backups, labels and attached files.")
@options.filters
@options.jobs_or_cores
@options.event_types
@options.as_json
def grep(
    store: Store,
    pattern: str,
    ids: Sequence[str] | None,
    ignore_case: bool,
    fixed: bool,
    only_ids: bool,
    backups: bool,
    where: Filter | None,
    jobs: int | None,
    as_json: bool,
) -> bool:
    """Search what was said.

    PATTERN is a Python regular expression. Each matching line is printed with its session, title and seq. The exit
    status is 0 if a line matched, 1 if none did, and 2 after any error.

    \b
    Examples:
      turnlog grep -i lentil
      turnlog grep -F sk-secret sessions.db --backups -l
    """
    printer = _Printer(store, pattern, ignore_case, fixed, only_ids, as_json)
    try:
        with reporting.processes(jobs or reporting.worthwhile_processes(store, ids)) as executor:
            # Workers finish in any order, so their results wait to be printed in the order of the ids.
            report = turnlog.search(
                store,
                pattern,
                ids,
                ignore_case=ignore_case,
                fixed=fixed,
                backups=backups,
                most=1 if only_ids else None,
                where=where,
                executor=executor,
                progress=None if executor else lambda outcome, _total: printer.print(outcome),
            )
        for outcome in report if executor else ():
            printer.print(outcome)
    except _ReaderLeft:
        return True
    if not report.ok:
        raise click.exceptions.Exit(_ERROR_STATUS)
    return "matched" in report.totals


class _Printer:
    def __init__(self, store: Store, pattern: str, ignore_case: bool, fixed: bool, only_ids: bool, as_json: bool):
        self._store, self._only_ids, self._as_json = store, only_ids, as_json
        self._pattern, self._flags = re.escape(pattern) if fixed else pattern, re.IGNORECASE if ignore_case else 0
        self._is_database = cache(lambda: store.totals() is not None)
        self._short_ids = cache(lambda: naming.shortened(info.id for info in store.list()))

    def print(self, outcome: Outcome) -> None:
        if isinstance(outcome, Found) and outcome.matches and not self._print_matches(outcome):
            raise _ReaderLeft
        if not outcome.ok:
            output.error(f"session {outcome.id!r}: {outcome.reason}")

    def _print_matches(self, found: Found) -> bool:
        if self._only_ids and not self._as_json:
            return output.lines([found.id])
        title = None
        with suppress(TurnlogError):
            title = self._store.summary(found.id).title
        if self._as_json:
            session = {"id": found.id, "title": title}
            matches = (
                {"seq": match.seq, "line": match.line, "backup": match.backup}
                | ({"place": match.place} if match.place else {})
                for match in found.matches
            )
            return output.objects([session] if self._only_ids else (session | match for match in matches))
        if (room := terminal.width()) is None:
            start = [output.escaped(found.id), output.escaped(title or "-")]
            return output.lines(
                "\t".join([*start, output.escaped(_place(match)), match.line]) for match in found.matches
            )
        return output.prepared_lines(self._grouped(found, title, room))

    def _grouped(self, found: Found, title: str | None, room: int) -> Iterator[str]:
        """For a terminal: a heading for the session, and each match on one line below it."""
        short = naming.short_id(self._store, found.id) if self._is_database() else self._short_ids().get(found.id)
        heading = output.escaped(f"{short or found.id}  {title or '-'}")
        yield _coloured(terminal.cut(heading, room), "magenta")
        for match in found.matches:
            place = f"  {output.escaped(_place(match))}  "
            yield _coloured(place, "yellow") + self._excerpt(match.line, max(room - terminal.cells(place), _CONTEXT))

    def _excerpt(self, line: str, room: int) -> str:
        """As much of the line as fits, with the match in it."""
        hit = re.search(self._pattern, line, self._flags)
        start, end = hit.span() if hit else (0, 0)
        parts = line[max(start - room, 0) : start].lstrip(), line[start:end][:room], line[end : end + room]
        before, matched, after = map(output.escaped, parts)
        spare = room - terminal.cells(matched + after)
        before = terminal.cut(before, max(spare, min(_CONTEXT, room // 3)), keep_end=True)
        rest = terminal.cut(matched + after, room - terminal.cells(before))
        return before + _coloured(rest[: len(matched)], "red") + rest[len(matched) :]


def _place(match: Match) -> str:
    if match.seq is None:
        return f"{match.place} in {match.backup}" if match.backup else str(match.place)
    return f"#{match.seq} in {match.backup}" if match.backup else f"#{match.seq}"


def _coloured(text: str, colour: str) -> str:
    return click.style(text, fg=colour, bold=True) if terminal.has_colour() else text
