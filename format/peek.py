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


def seqs_of(line: bytes) -> range | None:
    """The seqs of the events in a row, of which a packed row has several. None if the line is no whole row."""
    row = loads_or_none(line)
    if type(row) is not dict or type(row.get("type")) is not str or "data" not in row:
        return None
    if type(row.get("seq")) is int:
        return range(row["seq"], row["seq"] + 1)
    gaps = member(row, "data", "dt")
    is_packed = type(row.get("seq0")) is int and type(gaps) is list
    return range(row["seq0"], row["seq0"] + len(gaps) + 1) if is_packed else None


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
