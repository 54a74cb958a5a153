"""The v4 codec, which is the only one that also encodes.

Most of a log's bytes are the assistant's streams, of which the rules ask only that they hold no misplaced block. So the
compiled module leaves out a stream that names no such block, and the row is *abridged*. The line has everything.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from turnlog.format import jsontext, scanning
from turnlog.format.codec import Codec
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.rows import Row
from turnlog.format.v4.payloads import MISPLACED_BLOCKS

NOTABLE = jsontext.dumps(MISPLACED_BLOCKS)


class V4Codec(Codec):
    """Gives rows that may be abridged."""

    version = 4

    def _scan(self, block: bytes) -> Iterator[scanning.Item]:
        # Rows that go through a step are encoded again afterwards, so they must be whole.
        return scanning.scan(block, abridge_unless=NOTABLE if self.version == CURRENT_VERSION else None)


def parse_abridged(line: bytes) -> Any:
    """The row of a line that has been checked before. Its stream may be left empty."""
    [(_, text, _)] = scanning.scan(line, abridge_unless=NOTABLE)
    return jsontext.loads(text or line)


def abridged_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The text to parse for each row of blocks that have been checked before."""
    for block in blocks:
        for line, text, _ in scanning.scan(block, abridge_unless=NOTABLE):
            if text or line.strip(b" \t\r\n"):
                yield text or line


def encode(row: Row) -> bytes:
    """The line that stores a row."""
    return jsontext.dumps(row) + b"\n"
