"""Columns that line up, and the amounts that go in them."""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from turnlog.cli import terminal
from turnlog.cli.output import escaped

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
# A wider cell is printed whole, but pushes only its own row out of line.
_WIDEST_COLUMN = 100
_GAP = "  "


class Row(NamedTuple):
    cells: Sequence[str]
    remarks: Sequence[str] = ()  # Each gets an indented line below the row.


def table(
    rows: Sequence[Row],
    right_aligned: Collection[int] = (),
    *,
    room: int | None = None,
    shrinkable: Sequence[tuple[int, int]] = (),
    keep_end: Collection[int] = (),
) -> Iterator[str]:
    """The rows as lines.

    To fit `room`, the `shrinkable` steps are taken in order: each is a column, and the width it may shrink to. Cells
    lose their end, or in the `keep_end` columns their beginning.
    """
    grid = [list(map(escaped, row.cells)) for row in rows]
    widths = [
        max((width for width in map(terminal.cells, column) if room or width <= _WIDEST_COLUMN), default=0)
        for column in zip(*grid, strict=True)
    ]
    for index, least in shrinkable if room else ():
        excess = sum(widths) + len(_GAP) * (len(widths) - 1) - (room or 0)
        widths[index] -= max(min(excess, widths[index] - least), 0)
    for row, texts in zip(rows, grid, strict=True):
        padded = []
        for index, text in enumerate(texts):
            text = terminal.cut(text, widths[index], keep_end=index in keep_end) if room else text
            padding = " " * (widths[index] - terminal.cells(text))
            padded.append(padding + text if index in right_aligned else text + padding * (index < len(texts) - 1))
        yield _GAP.join(padded)
        for remark in (f"    {escaped(remark)}" for remark in row.remarks):
            yield from terminal.wrapped(remark, room) if room else [remark]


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
