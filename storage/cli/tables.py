"""Columns that line up, and the amounts that go in them."""

import time
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from turnlog.cli.output import escaped

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
# A wider cell is printed whole, but pushes only its own row out of line.
_WIDEST_COLUMN = 100


class Row(NamedTuple):
    cells: Sequence[str]
    remarks: Sequence[str] = ()  # Each gets an indented line below the row.


def table(rows: Sequence[Row], right_aligned: Collection[int] = ()) -> Iterator[str]:
    grid = [[(text, _width(text)) for text in map(escaped, row.cells)] for row in rows]
    widths = [
        max((width for _, width in column if width <= _WIDEST_COLUMN), default=0) for column in zip(*grid, strict=True)
    ]
    for row, cells in zip(rows, grid, strict=True):
        padded = []
        for index, (text, width) in enumerate(cells):
            padding = " " * (widths[index] - width) if index < len(cells) - 1 else ""
            padded.append(padding + text if index in right_aligned else text + padding)
        yield "  ".join(padded)
        yield from (f"    {escaped(remark)}" for remark in row.remarks)


def size(count: float) -> str:
    if count < 1024:
        return f"{count} B"
    for unit in ("KiB", "MiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} GiB"


def age(modified: float) -> str:
    if not modified:
        return "-"
    seconds = time.time() - modified
    return next((f"{seconds // span:.0f}{unit}" for unit, span in reversed(SECONDS.items()) if seconds >= span), "0s")


def version(number: int | None) -> str:
    return "-" if number is None else f"v{number}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _width(text: str) -> int:
    """In cells of a terminal: two for an East Asian character or an emoji, none for an accent or a joiner."""
    if text.isascii():
        return len(text)
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)
