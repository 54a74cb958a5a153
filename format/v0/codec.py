"""The v0 codec. Most rows of an old log are packed chunks, so those are decoded and joined a stretch at a time."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import msgspec

from turnlog.format.codec import Codec
from turnlog.format.limits import MAX_SAFE_INTEGER
from turnlog.format.rows import Run
from turnlog.format.shapes import Violation, require
from turnlog.format.v0.citations import with_citations_as_range

PACKED_TYPES = ("text-chunks", "reasoning-chunks", "tool-call-chunks")

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_SAFE_INTEGER)]
_Time = TypeVar("_Time", bound=int)
_Gap = TypeVar("_Gap", bound=int)


class _Deltas(msgspec.Struct, Generic[_Gap], forbid_unknown_fields=True, gc=False):
    turn: _Count
    step: _Count
    index: _Count
    dt: list[_Gap]


class _TextDeltas(_Deltas[_Gap], Generic[_Gap], gc=False):
    tokens: list[str] = msgspec.field(name="texts")
    id: ClassVar[None] = None
    name: ClassVar[None] = None


class _CallDeltas(_Deltas[_Gap], Generic[_Gap], gc=False):
    tokens: list[str] = msgspec.field(name="args")
    id: Annotated[str, msgspec.Meta(min_length=1)]
    name: str | msgspec.UnsetType = msgspec.UNSET


class _Packed(msgspec.Struct, Generic[_Time], forbid_unknown_fields=True, gc=False):
    seq0: _Count
    time0: _Time


class _Text(_Packed[_Time], Generic[_Time, _Gap], tag="text-chunks", gc=False):
    data: _TextDeltas[_Gap]


class _Reasoning(_Packed[_Time], Generic[_Time, _Gap], tag="reasoning-chunks", gc=False):
    data: _TextDeltas[_Gap]


class _Call(_Packed[_Time], Generic[_Time, _Gap], tag="tool-call-chunks", gc=False):
    data: _CallDeltas[_Gap]


_Safe = Annotated[int, msgspec.Meta(ge=-MAX_SAFE_INTEGER, le=MAX_SAFE_INTEGER)]
_AnyPacked = _Text[_Safe, _Safe] | _Reasoning[_Safe, _Safe] | _Call[_Safe, _Safe]

# Within these bounds no row below the size limit can add up to an unsafe time, so no sum needs checking.
_Usual = Annotated[int, msgspec.Meta(ge=0, le=2**50)]
_Short = Annotated[int, msgspec.Meta(ge=-(2**24), le=2**24)]
_decode_usual = msgspec.json.Decoder(_Text[_Usual, _Short] | _Reasoning[_Usual, _Short] | _Call[_Usual, _Short])

_STARTS = tuple(b'{"type":"%s"' % kind.encode() for kind in PACKED_TYPES)
_STRETCH_END = re.compile(b"\n(?!%s)" % b"|".join(map(re.escape, _STARTS)))


class V0Codec(Codec):
    version = 0
    declares_cut = True

    def check(self, value: Any) -> Any:
        if type(value) is not dict or value.get("type") not in PACKED_TYPES:
            return super().check(value)
        try:
            row: Any = msgspec.convert(value, _AnyPacked)
        except ValueError as error:
            raise Violation(f"it is no valid packed row: {ascii(str(error)[:160])[1:-1]}") from None
        times = accumulate(row.data.dt, initial=row.time0)
        require(max(map(abs, times)) <= MAX_SAFE_INTEGER, "the times of its chunks are out of range")
        runs = self._joined([row], row.seq0)
        require(runs, "it does not have one chunk more than it has gaps")
        return runs[0]

    def _rows_of(self, block: bytes) -> Iterator[tuple[Any, bytes]]:
        start = 0
        while start < len(block):
            if block.startswith(_STARTS, start) and (found := _STRETCH_END.search(block, start)):
                end = found.end()
                yield from self._stretch(block[start:end])
            else:
                end = block.index(b"\n", start) + 1
                if row := self._row_of(with_citations_as_range(block[start:end])):
                    yield row
            start = end

    def _stretch(self, lines: bytes) -> Iterator[tuple[Any, bytes]]:
        try:
            rows = _decode_usual.decode_lines(lines)
        except ValueError:
            rows = []
        line_count = len(lines) - len(lines.replace(b"\n", b""))  # Several times as fast as `count`.
        runs = self._joined(rows, self.next_seq) if len(rows) == line_count else []
        if not runs:
            # Something is unusual, if only a lone surrogate. Line by line, it is either read or named.
            yield from super()._rows_of(lines)
            return
        self._refuse_debris()
        self._line_number += len(rows)
        for run in runs:
            self._place(run)
            yield run, b""

    def _joined(self, rows: list[Any], seq: int) -> list[Run]:
        """Packed rows as runs, or none if a row is out of sequence or has the wrong number of gaps."""
        runs: list[Run] = []
        identity, time, cut = None, 0, self.cut
        for row in rows:
            data = row.data
            tokens, gaps = data.tokens, data.dt
            count = len(tokens)
            if row.seq0 != seq or count != len(gaps) + 1:
                return []
            this = (type(row), data.turn, data.step, data.index, data.id, data.name)
            duration = sum(gaps)
            # The inherited part may end between two rows, though not inside one.
            if this != identity or seq == cut:
                identity, all_tokens, all_gaps = this, tokens, gaps
                run = Run(seq, 0, data.turn, data.step, 0, _record(row))
                runs.append(run)
            else:
                all_tokens += tokens
                all_gaps.append(row.time0 - time)
                all_gaps += gaps
            run.last_time = time = row.time0 + duration
            run.count += count
            seq += count
        return runs

    def _place(self, row: Any) -> None:
        if type(row) is not Run:
            super()._place(row)
        elif row.seq != self.next_seq:
            raise self._out_of_sequence(row.seq)
        else:
            self.next_seq += row.count


def _record(row: Any) -> dict[str, Any]:
    data = row.data
    record = {"type": row.__struct_config__.tag, "time0": row.time0, "index": data.index, "dt": data.dt}
    if data.id is None:
        return record | {"texts": data.tokens}
    return (
        record | {"id": data.id} | ({} if data.name is msgspec.UNSET else {"name": data.name}) | {"args": data.tokens}
    )
