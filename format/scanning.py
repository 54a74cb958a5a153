"""Splitting blocks into lines for the codecs, with the compiled module if it is there.

The module (`_scanner.c`) is optional. Without it every line counts as unusual, and the codecs check it in Python.
"""

import logging
from collections.abc import Iterator
from io import BytesIO
from os import environ

from turnlog.format.limits import MAX_NESTING

try:
    from turnlog.format import _scanner
except ImportError as error:
    logging.getLogger(__name__).debug("reading in pure Python: %s", error)
    is_compiled = False
else:
    is_compiled = not environ.get("TURNLOG_PURE_PYTHON")

# The gaps and the tokens as JSON arrays, the number of lines, the number of tokens, and the time of the last token.
Joined = tuple[bytes, bytes, int, int, int]
# A line, the text to parse if it is usual, and the rest of what is known of packed rows.
Item = tuple[bytes, bytes | None, Joined | None]


def scan(
    block: bytes, *, abridge_unless: bytes | None = None, join: bool = False, cut: int | None = None
) -> Iterator[Item]:
    """Each line of the block with what there is to parse of it, as `_scanner.pyi` describes."""
    if not is_compiled:
        return ((line, None, None) for line in BytesIO(block))
    cut = -1 if cut is None else cut
    return _scanner.Scan(bytes(block), MAX_NESTING, abridge_unless=abridge_unless, join=join, cut=cut)
