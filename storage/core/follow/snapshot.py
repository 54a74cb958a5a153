"""A `LogState` as an immutable value, and that value's stored form, the checkpoint.

Both are derived data, and a checkpoint has no conversation text. One that does not fit in every respect is ignored.
"""

import hashlib
import zlib
from collections.abc import Collection, Iterator

import msgspec

from turnlog.backends import Header
from turnlog.conversation.mappings import registered_mappings
from turnlog.core.follow.ranges import SeekPoint
from turnlog.format import jsontext
from turnlog.format.current import RULES_VERSION, Validator

_MAGIC = b"turnlog checkpoint 2\n"
_FIRST_MAGIC = b"turnlog checkpoint 1\n"
_CHECK_BYTES = 16
# The types of the mappings that turnlog had while it wrote checkpoints of the first format.
_FIRST_TYPES = {"claude-agent/entries", *(f"openai-agents/{each}" for each in ("clear", "items", "pop", "replace"))}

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
    prompt: tuple[int, str, str] | None = None  # See `LogState.prompt`.


def encode_checkpoint(snapshot: Snapshot) -> bytes:
    members = [snapshot.revision, jsontext.loads(snapshot.rules), list(map(list, snapshot.points))]
    body = zlib.compress(jsontext.dumps(members), 1)
    return _MAGIC + _check(body, snapshot.header) + body


def decode_checkpoint(stored: bytes, header: Header, event_types: Collection[str]) -> Snapshot | None:
    """None if it is damaged, was made for another session or under other rules, or needs another event type."""
    start = len(_MAGIC) + _CHECK_BYTES
    head, body = stored[:start], stored[start:]
    first_heads = (_FIRST_MAGIC + _check(body, header, sorted(types)) for types in _earlier_types(set(event_types)))
    if head != _MAGIC + _check(body, header) and head not in first_heads:
        return None
    revision, rules, points = jsontext.loads(zlib.decompress(body))
    if not Validator.suits(rules, event_types):
        return None
    length, points = Validator.length_of(rules), tuple(map(SeekPoint._make, points))
    return Snapshot(header, revision, length, jsontext.dumps(rules), points, length, len(stored))


def _check(body: bytes, header: Header, *conditions: object) -> bytes:
    """Hash the body with the rules version and the header, so that one comparison tests them all."""
    prefix = jsontext.dumps([RULES_VERSION, *conditions]) + header.to_line()
    return hashlib.sha256(prefix + body).digest()[:_CHECK_BYTES]


def _earlier_types(event_types: set[str]) -> Iterator[set[str]]:
    """The first format also hashed all of the store's event types. Mappings may have been added to those since."""
    added = [mapping.event_types for mapping in registered_mappings() if not mapping.event_types <= _FIRST_TYPES]
    yield event_types
    yield (without_added := event_types.difference(*added))
    yield from (without_added | types for types in added)
