"""The bytes of a checkpoint: a record that a log has passed the rules up to some revision, and how to go on from there.

It is derived data without conversation text. One that does not fit in every respect is ignored.
"""

import hashlib
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

from turnlog.backends import Header
from turnlog.core.follow.seek import SeekPoint
from turnlog.format import jsontext
from turnlog.format.current import RULES_VERSION

_MAGIC = b"turnlog checkpoint 1\n"
_CHECK_BYTES = 16


class Checkpoint(NamedTuple):
    """The state of a log at one revision."""

    revision: str
    rules: Any  # From `Validator.fold`.
    points: list[SeekPoint]

    def encode(self, header: Header, event_types: Collection[str]) -> bytes:
        body = zlib.compress(jsontext.dumps([self.revision, self.rules, list(map(list, self.points))]), 1)
        return _MAGIC + _check(body, header, event_types) + body


def decode(stored: bytes, header: Header, event_types: Collection[str]) -> Checkpoint | None:
    """None if it is damaged, or was made for another session, under other rules or with other event types."""
    start = len(_MAGIC) + _CHECK_BYTES
    body = stored[start:]
    if stored[:start] != _MAGIC + _check(body, header, event_types):
        return None
    revision, rules, points = jsontext.loads(zlib.decompress(body))
    return Checkpoint(revision, rules, list(map(SeekPoint._make, points)))


def _check(body: bytes, header: Header, event_types: Collection[str]) -> bytes:
    """A hash of the body and of all that it holds under, so that one comparison tests both."""
    conditions = jsontext.dumps([RULES_VERSION, sorted(event_types)]) + header.to_line()
    return hashlib.sha256(conditions + body).digest()[:_CHECK_BYTES]
