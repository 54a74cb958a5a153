"""The commands that `verify` and `repair` suggest at the end, ready to be pasted."""

import os
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count

import click

import turnlog
from turnlog import NoStoreConfiguredError, Repair, Report, Store, Verdict, config
from turnlog.backends import without_password
from turnlog.cli import naming

_PLACEHOLDER = "STORE"
# A copy that fails for one session, as for a missing image, still brings the others. So the repair follows regardless.
_THEN = " & " if os.name == "nt" else "; "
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
        helped = [each.id for each in failed if each.repairable or each.unknown_types or each.salvageable]
        return repair_in_a_copy(store, helped, purpose, options, ids)
    return [f"{purpose}, run:", _command(store, "repair", options, ids)]


def repair_in_a_copy(
    store: Store, helped: Sequence[str], purpose: str, options: list[str], ids: Sequence[str] | None
) -> list[str]:
    """How to repair a read-only store, where `helped` are the sessions that need it."""
    with turnlog.open("memory://") as nowhere:
        rehearsal = turnlog.copy(store, nowhere, helped, dry_run=True)
    if all(rehearsal[each].status == "refused" for each in helped):
        return [
            f"This store is read-only, and `turnlog copy` refuses what is damaged in it. {purpose}, put the logs back "
            "into a sessions folder, and run:",
            _command(store, "repair", options, ids, "FOLDER"),
        ]
    # A database that is there may be the source itself, or have other sessions that the repair would change too.
    names = chain(["sessions.db"], (f"sessions-{number}.db" for number in count(2)))
    copy = next(name for name in names if not os.path.lexists(name))
    copying = _command(store, "copy", [copy], ids, _as_argument(store) or _PLACEHOLDER)
    repairing = _command(store, "repair", options, ids, copy)
    return [f"This store is read-only. {purpose} in a copy, run:", copying + _THEN + repairing]


def after_repair(store: Store, report: Report, ids: Sequence[str] | None) -> list[str]:
    """What is left to do before the harness can continue every session of the report."""
    repairs = [each for each in report if isinstance(each, Repair)]
    steps = []
    if types := _ignore_options(repairs):
        steps += ["# If the sessions make sense without these types:"]
        steps += [_command(store, "repair", ["--apply", *types], ids)]
    if salvageable := [each.id for each in repairs if each.salvageable]:
        steps += ["# To save the beginning of what cannot be mended:"]
        steps += [_command(store, "repair", ["--apply", "--salvage"], salvageable)]
    steps += _moves_and_upgrades(store, {each.id: each.status for each in repairs if each.ok}, ids)
    return ["Left to do:", *steps] if steps else []


def ignoring(types: Iterable[str]) -> list[str]:
    """The options with which `repair` does without these types."""
    return [word for name in types for word in ("--ignore-type", name)]


def _moves_and_upgrades(store: Store, statuses: dict[str, str], ids: Sequence[str] | None) -> Iterator[str]:
    projects: dict[str, None] = {}
    has_old_logs = False
    for info in store.list() if ids is None else map(store.stat, sorted(statuses)):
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
    # A move is run in another folder, and so is whatever follows it.
    from_anywhere = os.path.abspath(store.location) if projects else None
    for cwd in projects:
        yield f"# There is no folder {_quoted([cwd])} here. Go to where that project is now, and run:"
        yield f"{_command(store, 'mv', ['--project', cwd], None, from_anywhere)} --cwd {_HERE}"
    if has_old_logs:
        yield "# To store the old logs in the current format:"
        yield _command(store, "upgrade", [], ids, from_anywhere)


def _ignore_options(outcomes: Iterable[Repair | Verdict]) -> list[str]:
    return ignoring(sorted({name for outcome in outcomes for name in outcome.unknown_types}))


def _as_argument(store: Store) -> str | None:
    """What names the store to a verb that changes something, which never falls back to the harness's folder.

    None if it is the configured default, and has a password or options that only the configuration can give.
    """
    typed: str | None = click.get_current_context().params["store"]
    if naming.is_store(typed):
        return typed
    url = store.settings.url
    if not store.settings.options and without_password(url) == url:
        return url.removeprefix("file://")
    try:
        config.resolve(None)
    except NoStoreConfiguredError:  # It is the store that the harness is connected to.
        return _PLACEHOLDER
    return None


def _command(store: Store, verb: str, options: list[str], ids: Sequence[str] | None, place: str | None = None) -> str:
    """A command with the store's event types, which works on that store unless `place` names another."""
    place = place or _as_argument(store)
    words = ["turnlog", verb, *filter(None, [place]), *options]
    words += [word for name in sorted(store.settings.event_types) for word in ("--event-type", name)]
    if ids and place:  # Without a store, the first id would be taken for one.
        words += ["--", *ids] if any(each.startswith("-") for each in ids) else ids
    return _quoted(words)


def _quoted(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
