"""The `turnlog` command: its verbs, and how each way of ending becomes one message and an exit status."""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from turnlog import ConfigError, TurnlogError, __version__
from turnlog.cli import output
from turnlog.cli.verbs import (
    changing,
    connecting,
    copying,
    counting,
    listing,
    reading,
    redacting,
    removing,
    searching,
    showing,
)
from turnlog.format import scanning

_READER = "with the compiled module" if scanning.is_compiled else "pure Python"

VERBS = [
    listing.ls,
    searching.grep,
    showing.show,
    showing.cat,
    counting.usage,
    reading.verify,
    copying.copy,
    changing.upgrade,
    changing.fork,
    reading.backups,
    changing.rollback,
    changing.repair,
    removing.rm,
    redacting.redact,
    changing.mv,
    connecting.connect,
    connecting.disconnect,
    connecting.status,
]


@click.group(commands=VERBS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message=f"turnlog %(version)s ({_READER})")
def turnlog() -> None:
    """Read, copy, upgrade and repair the session logs of agent harnesses.

    A STORE is a sessions folder, a SQLite file, a URL (jsonl://, zstd://, sqlite:///, postgresql://, s3://) or the
    @name of one in turnlog.toml. Leave it out for the configured default. Verbs that only read then fall back to the
    harness's own folder, and take the beginning of an ID.

    The exit status is 0 if all is well, 1 if a session was refused or failed, and 2 for wrong usage.

    \b
    Examples:
      turnlog ls -n 20
      turnlog grep -i lentil
      turnlog copy ~/.dsh/sessions sessions.db --upgrade
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    output.prepare(arguments)
    # Unwinding removes what is staged, ends the workers and gives the terminal its cursor back.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        status = _run(arguments)
    finally:
        output.finish()
    sys.exit(status)


def _run(arguments: Sequence[str]) -> int:
    """Stands in for click's own `main`, whose messages would repeat passwords and control characters."""
    try:
        with turnlog.make_context("turnlog", list(arguments)) as context:
            # A verb returns whether all is well.
            return 0 if turnlog.invoke(context) else 1
    except click.exceptions.Exit as end:
        return end.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        output.error(error.format_message())
        if isinstance(error, click.UsageError) and error.ctx:
            output.say(f"See '{error.ctx.command_path} --help'.")
        return error.exit_code
    except BrokenPipeError:
        return 1  # Nobody reads the help. The verbs see to their own output.
    except (TurnlogError, OSError) as error:
        output.error(str(error))
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        output.error("interrupted")
        return 128 + signal.SIGINT
