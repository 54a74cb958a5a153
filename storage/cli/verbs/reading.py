"""The verbs that change nothing: ls, show, cat, verify and backups."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import click
import msgspec

import turnlog
from turnlog import Backup, ConfigError, Filter, Session, SessionInfo, Store, TurnlogError
from turnlog.cli import next_steps, options, output, reporting, tables
from turnlog.cli.tables import Row, table
from turnlog.cli.transcript import transcript
from turnlog.core.select import Selection


@click.command()
@options.store()
@options.ids
@options.filters
@options.as_json
def ls(store: Store, ids: Sequence[str] | None, where: Filter | None, as_json: bool) -> bool:
    """List sessions, the unreadable ones too.

    Only headers are read. To learn whether a session opens, use verify.

    \b
    Example:
      turnlog ls ~/.dsh/sessions --newer-than 7d
    """
    entries = [] if ids else list(store.backend.list())
    all_found = _each(ids or (), lambda session_id: entries.append(store.backend.stat(session_id)))
    infos = [
        SessionInfo.of(entry)
        for entry in entries
        if not where or Selection(where).admits(store.backend, entry) is not False
    ]
    infos.sort(key=lambda info: info.id)
    if as_json:
        output.objects(
            msgspec.structs.asdict(info) | {"header": info.header and info.header.to_dict()} for info in infos
        )
    else:
        heading = Row(["ID", "STATUS", "VERSION", "SIZE", "AGE", "PARENT", "PROJECT"])
        output.lines(table([heading, *map(_session_row, infos)], right_aligned=(3, 4)))
    return all_found


def _session_row(info: SessionInfo) -> Row:
    parent, project = (info.header.parent_session, info.header.cwd) if info.header else (None, None)
    amounts = tables.version(info.stored_version), tables.size(info.size), tables.age(info.modified)
    return Row([info.id, info.status, *amounts, parent or "-", project or "-"], [info.reason] if info.reason else [])


@click.command()
@options.store(required=True)
@options.ids
@options.event_types
@options.as_json
def show(store: Store, ids: Sequence[str] | None, as_json: bool) -> bool:
    """Print a session as a transcript.

    Nothing is shortened, and messages that a compaction replaced are still there. With --json, it prints the header
    and the messages that the model sees now. A log file or an export zip needs no ID.

    \b
    Example:
      turnlog show ~/.dsh/sessions session-1234 | less
    """
    ids = ids or [options.main_session(store)]

    def show_one(session_id: str) -> None:
        session = store.read(session_id)
        if as_json:
            output.objects([_session_object(session)])
        else:
            output.lines(chain([] if session_id == ids[0] else [""], transcript(session)))

    return _each(ids, show_one)


def _session_object(session: Session) -> dict[str, Any]:
    return {
        "id": session.id,
        "header": session.header.to_dict(),
        "stored_version": session.stored_version,
        "seed_length": session.seed_length,
        "torn_tail": msgspec.to_builtins(session.torn_tail),
        "messages": session.messages(),
    }


@click.command()
@options.store(required=True)
@options.optional_id
@options.event_types
def cat(store: Store, session_id: str | None) -> bool:
    """Print a session as a v4 log in JSON Lines.

    The log is checked as it is printed, so the output is whole only if the exit status is 0. A log file or an
    export zip needs no ID.

    \b
    Example:
      turnlog cat ~/.dsh/sessions session-1234 | jq -r .type
    """
    session_id = options.main_session(store) if session_id is None else session_id
    store.sessions.entry(session_id)
    with store.sessions.open(session_id) as log:
        events = log.restoration.events(log.reader.blocks())
        _print_log(chain([log.restoration.header.to_line()], (event.line for event in events)))
    if torn_tail := store.sessions.torn_tail(session_id, log):
        output.say(f"turnlog: a torn tail of {torn_tail.size} bytes was left out")
    return True


def _print_log(log: Iterable[bytes]) -> None:
    if sys.stdout.isatty():
        sys.stdout.writelines(output.escaped_json(line.decode().removesuffix("\n")) + "\n" for line in log)
    else:
        # Under PYTHONUNBUFFERED, `sys.stdout.buffer` makes a system call a line, and may write only part of one.
        with suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", closefd=False) as buffered:
            buffered.writelines(log)


@click.command()
@options.store()
@options.ids
@options.filters
@options.jobs
@options.event_types
@options.exclude
@options.as_json
def verify(
    store: Store, ids: Sequence[str] | None, exclude: Sequence[str], where: Filter | None, jobs: int, as_json: bool
) -> bool:
    """Read sessions and their attachments through with every check on.

    Says of each session whether it can be continued, and if not, why. The last line is the command that helps.

    \b
    Example:
      turnlog verify ~/.dsh/sessions --jobs 4
    """
    with reporting.processes(jobs) as executor, reporting.progress_bar("Verifying") as progress:
        report = turnlog.verify(store, ids, exclude=exclude, where=where, executor=executor, progress=progress)
    all_well = reporting.print_report(report, as_json)
    if not as_json:
        chosen = [each.id for each in report.failures] if where or exclude else ids
        output.lines(next_steps.after_verify(store, report, chosen))
    return all_well


@click.command()
@options.store()
@options.ids
@options.as_json
def backups(store: Store, ids: Sequence[str] | None, as_json: bool) -> bool:
    """List the originals that were kept when logs were replaced.

    A session's oldest backup comes first. Its name is what rollback --to takes.

    \b
    Example:
      turnlog backups ~/.dsh/sessions session-1234
    """
    found: dict[str, list[Backup]] = {}
    all_found = _each(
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


def _each(ids: Iterable[str], action: Callable[[str], Any]) -> bool:
    """Whether it worked for every session. One that fails gets its message, and does not stop the others."""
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
