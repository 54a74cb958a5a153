"""Taking one fact from a stored line of any version, without checking the row or parsing its payload."""

from typing import Any

import msgspec

from turnlog.format import jsontext
from turnlog.format.shapes import member


class _Envelope(msgspec.Struct, gc=False):
    type: Any = None
    time: Any = None
    time0: Any = None  # In place of `time`, in a packed row of v0 and v1.


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


def type_of(line: bytes) -> str | None:
    """The row's type, or None if the line is no row."""
    kind = _envelope(line).type
    return kind if type(kind) is str else None


def time_of(line: bytes) -> int | None:
    """The time of the row's event, or of the last one in a packed row. None if the line does not say."""
    envelope = _envelope(line)
    if type(envelope.time) is int:
        return envelope.time
    if type(envelope.time0) is not int:
        return None
    gaps = member(loads_or_none(line), "data", "dt")
    return envelope.time0 + sum(gap for gap in (gaps if type(gaps) is list else ()) if type(gap) is int)


def loads_or_none(line: bytes) -> Any:
    """The parsed line, or None if it cannot be parsed."""
    try:
        jsontext.check_nesting(line)
        return jsontext.loads(line)
    except (ValueError, jsontext.NestingError):
        return None


def _envelope(line: bytes) -> _Envelope:
    try:
        return _decode_envelope(line)
    except (ValueError, RecursionError):  # Perhaps only a lone surrogate, which msgspec refuses.
        row = loads_or_none(line)
        return _Envelope(member(row, "type"), member(row, "time"), member(row, "time0"))
