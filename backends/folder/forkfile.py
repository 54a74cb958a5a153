"""The file `meta.json`, which tells other tools where a fork left its parent."""

from turnlog.backends.records import ForkPoint
from turnlog.format import jsontext
from turnlog.format.errors import TurnlogError
from turnlog.format.limits import MAX_SAFE_INTEGER


def encode_fork(fork: ForkPoint | None) -> bytes:
    """The file's content. It is empty for a session that is no fork, which has no such file."""
    if fork is None:
        return b""
    return jsontext.dumps({"parentSession": fork.parent_session, "seedLength": fork.seed_length}) + b"\n"


def decode_fork(stored: bytes) -> ForkPoint | None:
    """Parse the file's content. Gives None if it is garbled, or is some other program's file."""
    try:
        jsontext.check_nesting(stored)
        members = jsontext.loads(stored)
        parent, length = members.get("parentSession"), members["seedLength"]
    except (TurnlogError, ValueError, AttributeError, KeyError):
        return None
    if isinstance(parent, str | None) and type(length) is int and 0 <= length <= MAX_SAFE_INTEGER:
        return ForkPoint(parent, length)
    return None
