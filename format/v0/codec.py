"""The v0 codec. Most rows of an old log are packed: each holds several streamed tokens, and becomes a `Run`."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from turnlog.format import jsontext, scanning
from turnlog.format.codec import Codec
from turnlog.format.limits import MAX_SAFE_INTEGER
from turnlog.format.rows import Run
from turnlog.format.shapes import Violation, require

PACKED_TYPES = ("text-chunks", "reasoning-chunks", "tool-call-chunks")

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_SAFE_INTEGER)]
_Time = Annotated[int, msgspec.Meta(ge=-MAX_SAFE_INTEGER, le=MAX_SAFE_INTEGER)]


class _Deltas(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    turn: _Count
    step: _Count
    index: _Count
    dt: list[_Time]


class _TextDeltas(_Deltas, gc=False):
    texts: list[str]


class _CallDeltas(_Deltas, gc=False):
    args: list[str]
    id: Annotated[str, msgspec.Meta(min_length=1)]
    name: str | msgspec.UnsetType = msgspec.UNSET


class _Packed(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    seq0: _Count
    time0: _Time


class _Text(_Packed, tag="text-chunks", gc=False):
    data: _TextDeltas


class _Reasoning(_Packed, tag="reasoning-chunks", gc=False):
    data: _TextDeltas


class _Call(_Packed, tag="tool-call-chunks", gc=False):
    data: _CallDeltas


_SHAPES = dict(zip(PACKED_TYPES, (_Text, _Reasoning, _Call), strict=True))


class V0Codec(Codec):
    """Gives a `Run` for packed rows, and a row for every other line."""

    version = 0
    declares_cut = True

    def check(self, value: Any) -> Any:
        if type(value) is dict:
            if value.get("type") in PACKED_TYPES:
                return _checked_run(value)
            if "sourceEventSeqs" in value:
                value["sourceEventSeqs"] = _as_range(value["sourceEventSeqs"])
        elif type(value) is Run:  # Joined rows, which the compiled module has checked.
            return value
        return Codec.check(self, value)

    def _scan(self, block: bytes) -> Iterator[scanning.Item]:
        return scanning.scan(block, join=True, cut=self.cut)

    def _joined_rows(self, first_row: bytes, joined: scanning.Joined) -> Run:
        gaps, tokens, line_count, count, last_time = joined
        run = _run(jsontext.loads(first_row), msgspec.Raw(gaps), msgspec.Raw(tokens), count, last_time)
        self._line_number += 1
        self._take(run)
        self._line_number += line_count - 1
        return run


def _checked_run(row: dict[str, Any]) -> Run:
    try:
        msgspec.convert(row, _SHAPES[row["type"]])
    except ValueError as error:
        raise Violation(f"it is no valid packed row: {ascii(str(error)[:160])[1:-1]}") from None
    data = row["data"]
    gaps, tokens = data["dt"], data["args" if "args" in data else "texts"]
    times = list(accumulate(gaps, initial=row["time0"]))
    require(max(map(abs, times)) <= MAX_SAFE_INTEGER, "the times of its chunks are out of range")
    require(len(tokens) == len(times), "it does not have one chunk more than it has gaps")
    return _run(row, gaps, tokens, len(tokens), times[-1])


def _run(row: dict[str, Any], gaps: object, tokens: object, count: int, last_time: int) -> Run:
    """The run that begins with this valid packed row."""
    data = row["data"]
    record = {"type": row["type"], "time0": row["time0"], "index": data["index"], "dt": gaps}
    if "id" in data:
        record["id"] = data["id"]
        if "name" in data:
            record["name"] = data["name"]
        record["args"] = tokens
    else:
        record["texts"] = tokens
    return Run(row["seq0"], count, data["turn"], data["step"], last_time, record)


def _as_range(cited: Any) -> Any:
    """An old answer cites each of its chunks, often thousands. Three or more consecutive seqs become a pair."""
    if type(cited) is list and len(cited) >= 3 and set(map(type, cited)) == {int}:
        first = cited[0]
        if cited == list(range(first, first + len(cited))):
            return [[first, cited[-1]]]
    return cited
