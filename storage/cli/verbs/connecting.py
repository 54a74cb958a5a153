"""The verbs that make DeepSeek Harness keep its sessions in a store, or in its own folder again, and that say which."""

from collections.abc import Iterator

import click
import msgspec

from turnlog.adapters import deepseek
from turnlog.cli import options, output, reporting, terminal
from turnlog.cli.tables import counted

_home = click.option("--home", metavar="DIR", help="The harness's home (default: $DSH_HOME, or ~/.dsh).")
_HEADING_WIDTH = 11


@click.command()
@click.argument("store")
@_home
@click.option("--keep-both", is_flag=True, help="Store this side of a diverged session as a fork.")
@click.option("--shared", is_flag=True, help="Join a store of another PostgreSQL role.")
@click.option("--force", is_flag=True, help="Connect even if some sessions cannot be copied.")
def connect(store: str, home: str | None, keep_both: bool, shared: bool, force: bool) -> bool:
    """Make DeepSeek Harness keep its sessions in a store.

    It copies the home's sessions, adds turnlog's plugin to the home's patch file, and sets the sessions folder aside.
    From then on, that folder's path means the store. Stop the harness before.

    \b
    Example:
      turnlog connect postgresql://agent@db/sessions
    """
    with reporting.progress_bar("Copying") as progress:
        switch = deepseek.connect(store, home, keep_both=keep_both, shared=shared, force=force, progress=progress)
    edit = "added the plugin to" if switch.changed else "the plugin is already in"
    return _print(switch, edit, "not connected")


@click.command()
@_home
@click.option("--keep-both", is_flag=True, help="Store the store's side of a diverged session as a fork.")
@click.option("--force", is_flag=True, help="Disconnect even if sessions cannot be copied back.")
def disconnect(home: str | None, keep_both: bool, force: bool) -> bool:
    """Make DeepSeek Harness use its own sessions folder again.

    It gives the folder back with the store's sessions, and then takes the plugin out. The store keeps its sessions.
    Stop the harness before.

    \b
    Example:
      turnlog disconnect --home ~/.dsh
    """
    with reporting.progress_bar("Copying") as progress:
        switch = deepseek.disconnect(home, keep_both=keep_both, force=force, progress=progress)
    edit = "removed the plugin from" if switch.changed else "the plugin is not in"
    return _print(switch, edit, "still connected")


@click.command()
@_home
@options.as_json
def status(home: str | None, as_json: bool) -> bool:
    """Say where DeepSeek Harness keeps its sessions.

    For a connected home it checks the store, the plugin and its Python, and names what was set aside.

    \b
    Example:
      turnlog status --home ~/.dsh
    """
    found = deepseek.status(home)
    if as_json:
        output.objects([{"ok": found.ok, **msgspec.to_builtins(found)}])
    else:
        output.lines(_status_lines(found))
    return found.ok


def _print(switch: deepseek.Switch, edit: str, failure: str) -> bool:
    if switch.report:
        reporting.print_report(switch.report, as_json=False)
    if not switch.ok:
        advice = "Use --keep-both for those that have diverged" if "diverged" in switch.report.totals else "Mend those"
        output.error(f"{failure}, since some sessions could not be copied. {advice}, or --force to go without them")
        return False
    lines = [f"{edit} {switch.patch_file}"]
    if switch.set_aside:
        lines.append(f"what the folder held is set aside in {switch.set_aside}")
    lines += [f"note: {note}" for note in switch.notes]
    output.lines([*lines, f"the harness keeps its sessions in {switch.location}"])
    return True


def _status_lines(found: deepseek.Status) -> Iterator[str]:
    state = "connected" if found.is_connected else "not connected"
    yield from _entry("home", found.home, f"{state}, and a harness is running" if found.is_running else state)
    parts = {
        "store" if found.is_connected else "folder": found.store,
        "plugin": found.plugin,
        "python": found.python,
        "set aside": found.set_aside,
        "deleted": found.deleted,
    }
    for heading, part in parts.items():
        if part is None:
            continue
        remark = "ok" if part.sessions is None else counted(part.sessions, "session")
        if heading == "store":
            remark = f"it answers, and has {remark}"
        yield from _entry(heading, part.location, f"problem: {part.problem}" if part.problem else remark)
    if any(part and part.problem for part in (found.plugin, found.python)):
        yield "To mend that, run `turnlog connect` again with the same store."
    elif found.is_connected and found.store.problem:
        yield "To work without the store, run `turnlog disconnect --force`."


def _entry(heading: str, location: str, remark: str) -> Iterator[str]:
    """A location is never broken, so that it can be copied."""
    yield heading.ljust(_HEADING_WIDTH) + location
    yield from terminal.wrapped(" " * _HEADING_WIDTH + output.escaped(remark), terminal.width() or 80)
