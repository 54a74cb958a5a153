"""Fitting text to a terminal: its width, colours, wrapping and the pager. Text must be escaped before it comes here."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.console import Console

_NARROWEST = 20
_ERASE_ROW = "\r\x1b[K"


class Unfinished(str):
    """A line that may still grow. The next line begins with it, and takes its place."""


def width() -> int | None:
    """The columns that output has. None for a pipe or a file, unless `COLUMNS` says otherwise."""
    if not sys.stdout.isatty() and "COLUMNS" not in os.environ:
        return None
    return max(shutil.get_terminal_size().columns, _NARROWEST)


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def cells(text: str) -> int:
    """How wide the text is: two cells for an East Asian character or an emoji, none for an accent."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def cut(text: str, room: int, *, keep_end: bool = False) -> str:
    """The text, with an ellipsis in place of its end, or of its beginning, if it is wider than `room`."""
    if cells(text) <= room:
        return text
    mark = symbol("…", "~")
    kept = text[-room:] if keep_end else text[:room]
    while kept and cells(kept) >= room:
        kept = kept[1:] if keep_end else kept[:-1]
    return mark + kept if keep_end else kept + mark


def symbol(wanted: str, plain: str) -> str:
    """A character outside ASCII if standard output can encode it, or else its stand-in."""
    return wanted if wanted.encode(sys.stdout.encoding, "ignore") else plain


def wrapped(line: str, room: int) -> Iterator[str]:
    """The line broken at words. Its continuations are indented, so that none can pass for a heading."""
    line = line.expandtabs(4)
    if cells(line) <= room:
        yield line
        return
    from rich.text import Text

    text = line.lstrip(" ")
    indent = min(len(line) - len(text), room // 2)
    pieces = Text(text).wrap(_console(), room - max(indent, 4))
    for number, piece in enumerate(pieces):
        yield " " * (max(indent, 4) if number else indent) + piece.plain.rstrip()


def growing(lines: Iterable[tuple[list[str], bool]]) -> Iterator[str]:
    """What to write for lines that are given as their rows, each with whether it is `Unfinished`."""
    written: list[str] = []  # The rows of the unfinished line.
    for rows, is_unfinished in lines:
        rest, last = "\n".join(rows[max(len(written) - 1, 0) :]), written[-1] if written else ""
        # A word that has grown may have moved to the next row, so this one is written again.
        text = rest[len(last) :] if rest.startswith(last) else f"{_ERASE_ROW}{rest}"
        yield text if is_unfinished else f"{text}\n"
        written = rows if is_unfinished else []


def page(lines: Iterable[str]) -> None:
    """Show lines in the user's pager, or print them if nobody is at the keyboard."""
    os.environ.setdefault("LESS", "FRX")  # Leave at once if it fits the screen, and let colours through.
    click.echo_via_pager((f"\n{line}" if number else line for number, line in enumerate(lines)), color=True)


@cache
def _console() -> "Console":
    from rich.console import Console

    return Console()
