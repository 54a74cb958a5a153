"""A `LogState` as an immutable value, and that value's stored form, the checkpoint.

Both are derived data without conversation text. A checkpoint that does not fit in every respect is ignored.
"""

import hashlib
import zlib
from collections.abc import Collection

import msgspec

from turnlog.backends import Header
from turnlog.core.follow.ranges import SeekPoint
from turnlog.format import jsontext
from turnlog.format.current import RULES_VERSION, Validator

_MAGIC = b"turnlog checkpoint 1\n"
_CHECK_BYTES = 16

# The header's time, and the last row's type and time. They tell a log from another of the same length.
Mark = tuple[int, str | None, int]


class Snapshot(msgspec.Struct, frozen=True, gc=False):
    """A log has passed the rules up to this revision, and this is how to go on from there."""

    header: Header
    revision: str
    length: int
    rules: bytes  # The JSON of `Validator.fold`.
    points: tuple[SeekPoint, ...]
    # The rest is not part of a checkpoint.
    checkpoint_length: int  # How many rows the stored checkpoint covers, as far as is known.
    checkpoint_size: int
    bytes_since_checkpoint: int = 0
    bytes_since_point: int = 0
    writers_mark: Mark | None = None  # Set if a writer has had the session, which is then ready for an append.


def encode_checkpoint(snapshot: Snapshot, event_types: Collection[str]) -> bytes:
    members = [snapshot.revision, jsontext.loads(snapshot.rules), list(map(list, snapshot.points))]
    body = zlib.compress(jsontext.dumps(members), 1)
    return _MAGIC + _check(body, snapshot.header, event_types) + body


def decode_checkpoint(stored: bytes, header: Header, event_types: Collection[str]) -> Snapshot | None:
    """None if the checkpoint is damaged, or was made for another session, under other rules or with other types."""
    start = len(_MAGIC) + _CHECK_BYTES
    body = stored[start:]
    if stored[:start] != _MAGIC + _check(body, header, event_types):
        return None
    revision, rules, points = jsontext.loads(zlib.decompress(body))
    length, points = Validator.length_of(rules), tuple(map(SeekPoint._make, points))
    return Snapshot(header, revision, length, jsontext.dumps(rules), points, length, len(stored))


def _check(body: bytes, header: Header, event_types: Collection[str]) -> bytes:
    """Hash the body with the rules version, the event types and the header, so that one comparison tests them all."""
    conditions = jsontext.dumps([RULES_VERSION, sorted(event_types)]) + header.to_line()
    return hashlib.sha256(conditions + body).digest()[:_CHECK_BYTES]
