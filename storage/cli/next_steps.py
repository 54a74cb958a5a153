"""The commands that `verify` and `repair` suggest at the end, ready to be pasted."""

import os
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Sequence

import click

from turnlog import Repair, Report, Store, Verdict

_COPY = "sessions.db"
_HERE = '"%CD%"' if os.name == "nt" else '"$PWD"'


def after_verify(store: Store, report: Report, ids: Sequence[str] | None) -> list[str]:
    """The one command that helps most of the sessions that failed, if any does."""
    verdicts = [each for each in report if isinstance(each, Verdict)]
    failed = [each for each in verdicts if each.status in ("refused", "needs-repair")]
    types = _ignore_options(failed)
    # What blocks a whole folder may be a session that was not named.
    ids = None if any(each.blocked_by_folder for each in failed) else ids
    if types or any(each.repairable for each in failed):
        proviso = " (if the sessions make sense without those types)" if types else ""
        purpose, options = f"To mend them{proviso}", ["--apply", *types]
    elif any(each.salvageable for each in failed):
        purpose, options = "To save their beginnings as new sessions", ["--apply", "--salvage"]
    else:
        return []
    if store.is_read_only:
        copying, repairing = _command("copy", [_COPY], ids), _command("repair", options, ids, _COPY)
        return [f"This store is read-only. {purpose} in a copy, run:", f"{copying} && {repairing}"]
    return [f"{purpose}, run:", _command("repair", options, ids)]


def after_repair(store: Store, report: Report, ids: Sequence[str] | None) -> list[str]:
    """What is left to do before the harness can continue every session of the report."""
    repairs = [each for each in report if isinstance(each, Repair)]
    steps = []
    if types := _ignore_options(repairs):
        steps += ["# If the sessions make sense without these types:", _command("repair", ["--apply", *types], ids)]
    if salvageable := [each.id for each in repairs if each.salvageable]:
        steps += ["# To save the beginning of what cannot be mended:"]
        steps += [_command("repair", ["--apply", "--salvage"], salvageable)]
    steps += _moves_and_upgrades(store, {each.id: each.status for each in repairs if each.ok}, ids)
    return ["Left to do:", *steps] if steps else []


def _moves_and_upgrades(store: Store, statuses: dict[str, str], ids: Sequence[str] | None) -> Iterator[str]:
    projects: dict[str, None] = {}
    has_old_logs = False
    for info in store.list():
        status = statuses.get(info.id)
        if status not in ("sound", "repaired") or info.header is None:
            continue
        has_old_logs |= info.status == "migration-required"
        # The harness runs no turn unless the project's folder exists. A sound session's may be gone on purpose.
        cwd = info.header.cwd
        if (
            cwd
            and store.is_sessions_folder
            and not (os.path.isdir(cwd) if status == "repaired" else os.path.isabs(cwd))
        ):
            projects[cwd] = None
    for cwd in projects:
        yield f"# There is no folder {_quoted([cwd])} here. Go to where that project is now, and run:"
        yield f"{_command('mv', ['--project', cwd], None, os.path.abspath(store.location))} --cwd {_HERE}"
    if has_old_logs:
        yield "# To store the old logs in the current format:"
        yield _command("upgrade", [], ids)


def _ignore_options(outcomes: Iterable[Repair | Verdict]) -> list[str]:
    names = sorted({name for outcome in outcomes for name in outcome.unknown_types})
    return [word for name in names for word in ("--ignore-type", name)]


def _command(verb: str, options: list[str], ids: Sequence[str] | None, store: str | None = None) -> str:
    """A command with the event types that this one was given, and by default with its store."""
    given = click.get_current_context().params
    store = store or given["store"]
    words = ["turnlog", verb, *filter(None, [store]), *options]
    words += [word for name in given["event_types"] for word in ("--event-type", name)]
    if ids and store:  # Without a store, the first id would be taken for one.
        words += ["--", *ids] if any(each.startswith("-") for each in ids) else ids
    return _quoted(words)


def _quoted(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
