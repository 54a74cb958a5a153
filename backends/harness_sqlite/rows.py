"""From the tables of the harness's retired SQLite store to the lines of a v0 log."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import zstandard

from turnlog.format import jsontext
from turnlog.format.errors import UnsupportedFormatError
from turnlog.format.limits import MAX_ROW_BYTES, MAX_ZSTD_WINDOW_BYTES, MIB

# The members of the header line in their order, each with its column.
HEADER_COLUMNS = {
    "version": "version",
    "id": "id",
    "createdAt": "created_at",
    "cwd": "cwd",
    "parentSession": "parent_session",
    "seedLength": "seed_length",
    "origin": "origin",
    "delegationDepth": "delegation_depth",
    "agentPreset": "agent_preset",
}

# Zstandard expands at most 32,768 times, so this much input gives no more than 32 MiB.
_INFLATE_STEP_BYTES = 1024
_skim_json = msgspec.json.Decoder(msgspec.Raw).decode


class EventRow(NamedTuple):
    """A row of the table `events`. Text comes as bytes, so that it is carried over exactly."""

    seq: int
    type: str
    time: int
    data: bytes
    data_storage: str  # SQLite's name for the stored type.
    sources: bytes | None
    surface_op: bytes | None
    ignorable: int | None

    def as_stored(self) -> bytes:
        """All of the row, for when it cannot be decoded: a line of JSON with its small columns, then the data."""
        small = [self.seq, self.type, self.time, self.sources, self.surface_op, self.ignorable]
        return jsontext.dumps(small) + b"\n" + (self.data or b"")


def header_line(values: Sequence[Any]) -> bytes:
    """The header line for the values of `HEADER_COLUMNS`."""
    members = {"type": "session", **dict(zip(HEADER_COLUMNS, values, strict=True))}
    if members["delegationDepth"] is None:
        members["delegationDepth"] = 0
    return jsontext.dumps({key: value for key, value in members.items() if value is not None}) + b"\n"


def event_line(row: EventRow, schema_version: int) -> bytes:
    """The log's line for a row. Raises ValueError if the row cannot be decoded."""
    compact = schema_version >= 17
    data = _one_json_value(_inflate(row.data) if row.data_storage == "blob" else row.data)
    if compact and row.ignorable == 0:
        envelope = {"type": row.type, "seq0": row.seq, "time0": row.time}
    else:
        envelope = {"type": row.type, "seq": row.seq, "time": row.time}
    parts = [jsontext.dumps(envelope)[:-1], b',"data":', data]
    if row.sources is not None:
        sources = jsontext.dumps(list(_source_seqs(row.sources))) if compact else _one_json_value(row.sources)
        parts += b',"sourceEventSeqs":', sources
    if row.surface_op is not None:
        parts += b',"surfaceOp":', _one_json_value(row.surface_op)
    if row.ignorable == 1:
        parts.append(b',"ignorable":true')
    line = b"".join([*parts, b"}\n"])
    _require_within_limit(len(line) - 1)
    return line


def _one_json_value(text: bytes | None) -> bytes:
    """Check text that is to be pasted into a line, where anything else could pass for more members or more rows."""
    if text is None:
        raise ValueError("it has no data")
    _require_within_limit(len(text))
    jsontext.check_nesting(text)
    try:
        _skim_json(text)
    except ValueError:
        try:
            jsontext.loads(text)  # A lone surrogate is no fault.
        except ValueError:
            raise ValueError("it is not JSON") from None
    return text.replace(b"\n", b" ")


def _inflate(frame: bytes) -> bytes:
    decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_WINDOW_BYTES).decompressobj()
    plain = bytearray()
    try:
        for start in range(0, len(frame), _INFLATE_STEP_BYTES):
            plain += decompressor.decompress(frame[start : start + _INFLATE_STEP_BYTES])
            _require_within_limit(len(plain))
    except zstandard.ZstdError:
        raise ValueError("its data cannot be decompressed") from None
    if not decompressor.eof or decompressor.unused_data:
        raise ValueError("its data is not one whole zstd frame")
    return bytes(plain)


def _source_seqs(encoded: bytes) -> Iterator[int]:
    """Unsigned LEB128 numbers: a seq, then zigzag steps from each seq to the next."""
    seq = None
    number = shift = 0
    for byte in encoded:
        number |= (byte & 0x7F) << shift
        shift += 7
        if shift > 63:
            break
        if byte < 0x80:
            seq = number if seq is None else seq + (-(number + 1) // 2 if number % 2 else number // 2)
            yield seq
            number = shift = 0
    if shift:
        raise ValueError("its list of source events is malformed")


def _require_within_limit(size: int) -> None:
    if size > MAX_ROW_BYTES:
        raise UnsupportedFormatError(f"a row is longer than the limit of {MAX_ROW_BYTES // MIB} MiB")
