"""From what a caller wants to append to a line that will read back as just that."""

import math
from collections.abc import Mapping
from typing import Any

from turnlog.format import jsontext
from turnlog.format.event import Event
from turnlog.format.limits import MAX_NESTING, MAX_ROW_BYTES, MAX_SAFE_INTEGER, MIB
from turnlog.format.rows import END_SEED, Row, pack
from turnlog.format.shapes import Violation, require
from turnlog.format.v4.codec import encode
from turnlog.format.v4.event_types import SURFACE

# An event of another log, or a mapping in the shape of `Event.to_dict()` that may leave out `seq` and `time`.
Draft = Event | Mapping[str, Any]

_MAPPINGS = (dict, Mapping)  # The first is the quicker to recognise.
_SEQUENCES = (list, tuple)
_ALWAYS_PLAIN = frozenset({str, bool, type(None)})
_TOO_LONG = f"it is longer than the limit of {MAX_ROW_BYTES // MIB} MiB"
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"


def draft_line(draft: Draft, seq: int, now: int) -> bytes:
    """Raises `Violation` for what JSON cannot hold, and for what no caller may write."""
    members = draft.to_dict() if isinstance(draft, Event) else draft
    require(isinstance(members, _MAPPINGS), "it is neither an Event nor a mapping")
    row: Row = {"type": None, "seq": seq, "time": now} | _plain(members, 1)
    kind = row["type"]
    if row["seq"] != seq:
        raise Violation(f"its seq is {jsontext.quote(row['seq'])}, but the next is {seq}")
    require(kind != END_SEED, "only resume and fork write that type")
    if type(kind) is str and kind in SURFACE:
        row.setdefault("surfaceOp", "append")
    if type(cited := row.get("sourceEventSeqs")) is list and all(type(each) is int for each in cited):
        row["sourceEventSeqs"] = pack(cited)
    line = encode(row)
    require(len(line) <= MAX_ROW_BYTES, _TOO_LONG)
    return line


def is_plain_json(data: Any) -> bool:
    """Whether a row can hold this value as its `data`."""
    try:
        _plain(data, 2)
    except Violation:
        return False
    return True


def _plain(value: Any, depth: int) -> Any:
    """A copy in JSON's own types. Encoders would silently turn NaN into null, and keys or dates into strings."""
    kind = type(value)
    if kind in _ALWAYS_PLAIN or (kind is int and abs(value) <= MAX_SAFE_INTEGER):
        return value
    if kind is not list and isinstance(value, _MAPPINGS):
        require(depth <= MAX_NESTING, _TOO_DEEP)
        members = {}
        for key, each in value.items():
            if type(key) is not str:
                require(isinstance(key, str), "it has a key that is not a string")
                key = str.__str__(key)
            members[key] = each if type(each) is str else _plain(each, depth + 1)
        return members
    if isinstance(value, _SEQUENCES):
        require(depth <= MAX_NESTING, _TOO_DEEP)
        return [_plain(each, depth + 1) for each in value]
    return _plain_scalar(value)


def _plain_scalar(value: Any) -> str | int | float:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        require(abs(value) <= MAX_SAFE_INTEGER, "it holds an integer beyond 2^53-1, which the harness would round")
        return int(value)
    if isinstance(value, float):
        require(math.isfinite(value), "it holds NaN or an infinity, which JSON cannot")
        return float(value) + 0.0  # Makes -0.0 plain zero, as JavaScript writes it.
    raise Violation(f"it holds a {type(value).__name__}, which JSON cannot")
