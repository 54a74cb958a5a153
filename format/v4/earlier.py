"""How the rules look back at rows that they have let go of.

The rules can forget what they know of earlier rows, which keeps their state small and free of conversation text. In the
rare case that a later row refers to one of those, they ask for it again.
"""

from collections.abc import Callable, Iterable

from turnlog.format.rows import Row

# Gives the rows from one seq to another, both included. The caller of the rules supplies it, since it reads the log.
RowSource = Callable[[int, int], Iterable[Row]]


def _no_rows(first: int, last: int) -> Iterable[Row]:
    return ()


class EarlierRows:
    """The rows before seq `end`. They have all passed the rules."""

    def __init__(self) -> None:
        self.end = 0
        self.between: RowSource = _no_rows

    def at(self, seq: int) -> Row:
        [row] = self.between(seq, seq)
        return row

    def find(self, seq: int, kind: str) -> Row | None:
        """The row at that seq, if it is one of these and has that type."""
        row = self.at(seq) if seq < self.end else None
        return row if row and row["type"] == kind else None
