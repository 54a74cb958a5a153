from typing import Self, final

from turnlog.format.scanning import Item

@final
class Scan:
    """Scans a block, with the GIL released. Iterating over it then says of each line what there is to parse.

    An item is one of these:

    - `(line, None, None)`: the line is unusual. Nothing is known of it.
    - `(line, text, None)`: the line is a JSON object in UTF-8, nested no deeper than `max_nesting`. `text` is the line,
      or a shorter form of it.
    - `(b"", text, joined)`: one or more valid packed rows that continue each other. `text` is the first of them, with
      its two arrays emptied.

    `abridge_unless` is for v4, and holds JSON strings. The stream of an assistant's message is emptied, unless one of
    them is the value of a member of its records, or of the objects in those.

    `join` is for v0 and v1: packed rows are joined, and a list of consecutive seqs becomes a range. The row that holds
    the seq `cut` is not joined to the one before it.
    """

    def __new__(
        cls, block: bytes, max_nesting: int, *, abridge_unless: bytes | None = None, join: bool = False, cut: int = -1
    ) -> Self: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Item: ...
