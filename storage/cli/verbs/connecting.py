"""The verbs that make DeepSeek Harness keep its sessions in a store, and in its own folder again."""

import click

from turnlog.adapters import deepseek
from turnlog.cli import output, reporting

_home = click.option("--home", metavar="DIR", help="The harness's home (default: $DSH_HOME, or ~/.dsh).")


@click.command()
@click.argument("store")
@_home
@click.option("--force", is_flag=True, help="Connect even if some sessions cannot be copied.")
def connect(store: str, home: str | None, force: bool) -> bool:
    """Make DeepSeek Harness keep its sessions in a store.

    It copies the home's sessions first, and then adds turnlog's plugin to the home's patch file. Stop the harness
    before.

    \b
    Example:
      turnlog connect postgresql://agent@db/sessions
    """
    with reporting.progress_bar("Copying") as progress:
        switch = deepseek.connect(store, home, force=force, progress=progress)
    edit = "added the plugin to" if switch.changed else "the plugin is already in"
    return _print(switch, edit, "not connected")


@click.command()
@_home
@click.option("--force", is_flag=True, help="Disconnect even if sessions cannot be copied back.")
def disconnect(home: str | None, force: bool) -> bool:
    """Make DeepSeek Harness use its own sessions folder again.

    It copies back what the home lacks, and then takes the plugin out. The store keeps its sessions. Stop the harness
    before.

    \b
    Example:
      turnlog disconnect --home ~/.dsh
    """
    with reporting.progress_bar("Copying") as progress:
        switch = deepseek.disconnect(home, force=force, progress=progress)
    edit = "removed the plugin from" if switch.changed else "the plugin is not in"
    return _print(switch, edit, "still connected")


def _print(switch: deepseek.Switch, edit: str, failure: str) -> bool:
    if switch.report:
        reporting.print_report(switch.report, as_json=False)
    if not switch.ok:
        output.error(
            f"{failure}, since some sessions could not be copied. Mend those, or use --force to go without them"
        )
        return False
    notes = [f"note: {note}" for note in switch.notes]
    output.lines([f"{edit} {switch.patch_file}", *notes, f"the harness keeps its sessions in {switch.location}"])
    return True
