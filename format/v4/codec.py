"""The v4 codec, which is the only one that also encodes.

Most of a log's bytes are the tokens of the assistant's streams, which no rule looks at. So the compiled module leaves
them out of what is parsed, and the row is *abridged*. The line is what is kept, and it has everything.
"""

from collections.abc import Iterator
from typing import Any

from turnlog.format import jsontext, scanning
from turnlog.format.codec import Codec
from turnlog.format.rows import Row


class V4Codec(Codec):
    """Gives rows that may be abridged."""

    version = 4

    def _scan(self, block: bytes) -> Iterator[scanning.Item]:
        return scanning.scan(block, abridge=True)


def parse_abridged(line: bytes) -> Any:
    """The row of a line that has been checked before. It may lack the tokens of its stream."""
    [(_, text, _)] = scanning.scan(line, abridge=True)
    return jsontext.loads(text or line)


def encode(row: Row) -> bytes:
    """The line that stores a row."""
    return jsontext.dumps(row) + b"\n"
