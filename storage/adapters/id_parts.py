"""An SDK's names as parts of a session's id, as in `claude.PROJECT.SESSION` and `langgraph.THREAD`.

Stored sessions depend on this mapping, so it never changes. A part is at most 80 characters, none of which a folder
escapes, and has no capitals, since some disks do not tell them from small letters.
"""

import hashlib
import re

_LONGEST_PART = 80
_DIGEST = "__"  # No escaped text begins so.
_ESCAPED = re.compile(rb"[^a-z0-9-]")
_ESCAPE = re.compile(rb"_([0-9a-f]{2})")


def encode(text: str) -> str:
    """One part of an id: the text with its other characters escaped, or a digest if that is too long."""
    data = text.encode("utf-8", "surrogatepass")
    part = _ESCAPED.sub(lambda match: b"_%02x" % match[0][0], data[: _LONGEST_PART + 1]).decode() or "_"
    return part if len(part) <= _LONGEST_PART else _DIGEST + hashlib.sha256(data).hexdigest()


def is_digest(part: str) -> bool:
    """Whether a part stands for text that was too long for an id. That text is recorded in the log."""
    return part.startswith(_DIGEST)


def decode(part: str) -> str | None:
    """The text that a part stands for. None for a digest, and for whatever else `encode` does not give."""
    try:
        data = _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), part.encode())
        text = "" if part == "_" else data.decode("utf-8", "surrogatepass")
    except UnicodeError:
        return None
    return text if encode(text) == part else None
