"""Log lines for sessions that other programs keep in tables: the harness's retired SQLite store, and the OpenAI SDK."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from turnlog.format import jsontext
from turnlog.format.errors import UnsupportedFormatError
from turnlog.format.limits import MAX_ROW_BYTES, MIB

_ITEMS = "openai-agents/items"
_UNREADABLE_ITEM = "openai-agents/unreadable-item"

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

_skim_json = msgspec.json.Decoder(msgspec.Raw).decode


class EventRow(NamedTuple):
    """A row of the harness's table `events`. Text comes as bytes, so that it is carried over exactly."""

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


def harness_header_line(values: Sequence[Any]) -> bytes:
    """The header line for the values of `HEADER_COLUMNS`."""
    members = {"type": "session", **dict(zip(HEADER_COLUMNS, values, strict=True))}
    if members["delegationDepth"] is None:
        members["delegationDepth"] = 0
    return jsontext.dumps({key: value for key, value in members.items() if value is not None}) + b"\n"


def harness_event_line(row: EventRow, data: bytes | None, schema_version: int) -> bytes:
    """The v0 line for a row, given its `data` decompressed. Raises ValueError if the row cannot be decoded."""
    compact = schema_version >= 17
    if compact and row.ignorable == 0:
        envelope = {"type": row.type, "seq0": row.seq, "time0": row.time}
    else:
        envelope = {"type": row.type, "seq": row.seq, "time": row.time}
    parts = [jsontext.dumps(envelope)[:-1], b',"data":', _one_json_value(data)]
    if row.sources is not None:
        sources = jsontext.dumps(list(_source_seqs(row.sources))) if compact else _one_json_value(row.sources)
        parts += b',"sourceEventSeqs":', sources
    if row.surface_op is not None:
        parts += b',"surfaceOp":', _one_json_value(row.surface_op)
    if row.ignorable == 1:
        parts.append(b',"ignorable":true')
    line = b"".join([*parts, b"}\n"])
    require_row_within_limit(len(line) - 1)
    return line


def openai_item_line(seq: int, time: int, stored: bytes) -> bytes:
    """The line that turnlog's adapter would have written for an item, as the SDK's `SQLiteSession` stored it."""
    return jsontext.dumps(_item_event(seq, time, stored)) + b"\n"


def _item_event(seq: int, time: int, stored: bytes) -> dict[str, Any]:
    jsontext.check_nesting(stored)
    try:
        item = jsontext.loads(stored)
    except ValueError:
        item = None
    if isinstance(item, dict):
        return {"type": _ITEMS, "seq": seq, "time": time, "data": {"items": [item]}}
    text = stored.decode(errors="replace")
    try:
        item = json.loads(text)
    except ValueError:  # The SDK passes over such an item too. Its text is kept, out of the conversation.
        return {"type": _UNREADABLE_ITEM, "seq": seq, "time": time, "data": {"text": text}, "ignorable": True}
    if not isinstance(item, dict) or text.encode() != stored:
        raise UnsupportedFormatError(f"item {seq} is not a JSON object in UTF-8")
    # It holds NaN or Infinity, which a row cannot. The adapter stores such a payload as JSON text too.
    return {"type": _ITEMS, "seq": seq, "time": time, "data": {"json": f'{{"items":[{text}]}}'}}


def _one_json_value(text: bytes | None) -> bytes:
    """Check text that is to be pasted into a line, where anything else could pass for more members or more rows."""
    if text is None:
        raise ValueError("it has no data")
    require_row_within_limit(len(text))
    jsontext.check_nesting(text)
    try:
        _skim_json(text)
    except ValueError:
        try:
            jsontext.loads(text)  # A lone surrogate is no fault.
        except ValueError:
            raise ValueError("it is not JSON") from None
    return text.replace(b"\n", b" ")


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


def require_row_within_limit(size: int) -> None:
    """Refuse a row, or a part of one, that has more bytes than a row may."""
    if size > MAX_ROW_BYTES:
        raise UnsupportedFormatError(f"a row is longer than the limit of {MAX_ROW_BYTES // MIB} MiB")
