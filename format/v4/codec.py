"""The v4 codec, which is the only one that also encodes.

Most of a log's bytes are the tokens of the assistant's streams, which no rule looks at. So an assistant's row is parsed
into an *abridged* row that lacks them. The line is what is kept, and it has everything.
"""

from typing import Any, TypedDict

import msgspec

from turnlog.format import jsontext
from turnlog.format.codec import Codec, parse_line
from turnlog.format.rows import Row


class _Typed(TypedDict, total=False):
    type: str


class _Chunk(_Typed, total=False):
    block: _Typed
    blockType: str


class _StreamRecord(_Typed, total=False):
    chunk: _Chunk


class _Answer(TypedDict):
    turn: int
    step: int
    message: Any
    stream: list[_StreamRecord]


class _AnswerRow(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    type: str
    seq: int
    time: int
    data: _Answer
    surfaceOp: str


_decode_abridged = msgspec.json.Decoder(_AnswerRow).decode


class V4Codec(Codec):
    version = 4

    def _parse(self, line: bytes) -> Any:
        return parse_abridged(line)


def parse_abridged(line: bytes) -> Any:
    if line.startswith(b'{"type":"assistant/message"'):
        jsontext.check_nesting(line)
        try:
            line.decode()  # What msgspec skips, it checks as JSON but not as UTF-8.
            row = _decode_abridged(line)
            if row.type == "assistant/message":
                return msgspec.structs.asdict(row)
        except ValueError:
            pass  # Unusual, if only by a lone surrogate. Parsed whole, it is either read or named.
    return parse_line(line)


def encode(row: Row) -> bytes:
    return jsontext.dumps(row) + b"\n"
