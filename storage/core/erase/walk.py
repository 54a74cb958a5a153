"""The walker: every string in a log of any version, to be searched or replaced.

It knows no list of places. It knows only how a stream is cut into pieces, and which strings are names.
"""

from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from typing import Any, NamedTuple

import msgspec

from turnlog.format import jsontext
from turnlog.format.current import PIECE
from turnlog.format.peek import loads_or_none
from turnlog.format.shapes import member, objects_in

# By the `type` of a stream's record or chunk: the kind of block, and the member that has the next pieces of its text.
_PIECES = {
    "text-chunks": ("text", "texts"),
    "reasoning-chunks": ("reasoning", "texts"),
    "tool-call-chunks": ("tool-call", "args"),
    "text-delta": ("text", "text"),
    "reasoning-delta": ("reasoning", "text"),
    "tool-call-delta": ("tool-call", "argumentsDelta"),
}
# A stream may run on through any events, as an old log's chunks do, until one of these.
# The pieces of a live answer name it, and run on until that answer or the turn ends.
_STREAM_ENDS = ("assistant/message", "assistant/attempt", "step/end", "turn/end")
_IDS = "id uuid parentUuid parentSession sessionId messageId attachmentId callId toolCallId call_id tool_use_id"
_NAMES = dict.fromkeys(_IDS.split(), "an id") | dict.fromkeys(("type", "kind", "role"), "a type")
# Below these members is what a model or a tool made up, so nothing there is a name that the log relies on.
_FREE_FORM = frozenset({"input", "arguments", "output", "toolUseResult", "meta", "metadata"})
# LangGraph's values have members of their own. Its steps and tasks mix a graph's keys with seqs, which must stay.
_LANGGRAPH_FREE_FORM = _FREE_FORM | {"value", "args", "artifact", "additional_kwargs", "response_metadata"}
_LANGGRAPH_OUTLINES = ("langgraph/step", "langgraph/task")
_FREE_FORM_BY_TYPE = {
    "langgraph/message": _LANGGRAPH_FREE_FORM,
    "langgraph/value": _LANGGRAPH_FREE_FORM,
    **dict.fromkeys(_LANGGRAPH_OUTLINES, frozenset[str]()),
}
_LONGEST_COUNT = 6  # Digits. A shorter number in a payload is a seq or a count, and equals a text only by chance.


class Row:
    """A line of a log, or several that need no looking into."""

    __slots__ = ("is_changed", "line", "value")

    def __init__(self, line: bytes, value: Any = None) -> None:
        self.line = line
        self.value = value  # None if it was not parsed, or is no JSON object.
        self.is_changed = False

    @property
    def seq(self) -> int | None:
        seq = member(self.value, "seq")
        return seq if type(seq) is int else None


class Piece(NamedTuple):
    """A string in a row: `holder[key]`. Without a holder, it is the row's whole line."""

    row: Row
    holder: Any
    key: Any
    text: str


class Passage(msgspec.Struct, frozen=True, gc=False):
    """One text: a string, a member's name, a number, a line that is not JSON, or all the pieces of a streamed block."""

    text: str
    pieces: list[Piece]
    name: str | None = None  # Set if changing it would break the log: what it is, as in "an id".
    is_key: bool = False
    is_number: bool = False
    is_streamed: bool = False

    @property
    def is_broken_row(self) -> bool:
        return self.pieces[0].holder is None

    @property
    def may_be_cut_short(self) -> bool:
        """Whether it may end in the middle of what it was taken from."""
        is_incomplete = self.is_streamed and self.pieces[-1].row.value.get("type") in (PIECE, "assistant/attempt")
        return is_incomplete or self.is_broken_row or self.pieces[0].key == "title" or self.text.endswith(("…", "..."))


class Run(NamedTuple):
    """Some rows in order, and their passages. No passage reaches outside its run."""

    rows: list[Row]
    passages: list[Passage]


class _Streams:
    """The streamed blocks that have begun and not yet ended."""

    def __init__(self, may_hold: Callable[[bytes], bool]) -> None:
        self._may_hold = may_hold
        # By live answer, if any, and by block: a part for each record. Its text is that of all the record's tokens.
        self.parts: dict[str | None, dict[object, list[Piece]]] = {}

    def add(self, block: str, row: Row, record: dict[str, Any], key: str) -> bool:
        """Take the tokens in `record[key]`. False if they are not strings."""
        tokens: Any = record.get(key)
        try:
            text = "".join(tokens if type(tokens) is list else [tokens])
        except TypeError:
            return False
        blocks = self.parts.setdefault(_answer_id(row.value) if row.value.get("type") == PIECE else None, {})
        blocks.setdefault((block, str(record.get("index"))), []).append(Piece(row, record, key, text))
        return True

    def end(self, *answers: str | None) -> Iterator[Passage]:
        """End those of these live answers, where None stands for no live answer. Give those that may have the text."""
        for parts in [parts for answer in answers for parts in self.parts.pop(answer, {}).values()]:
            text = "".join([part.text for part in parts])
            if text and self._may_hold(text.encode(errors="surrogatepass")):
                yield Passage(text, [token for part in parts for token in _tokens(part)], is_streamed=True)


def _answer_id(value: dict[str, Any]) -> str:
    return str(member(value, "data", "messageId") or member(value, "data", "message", "id"))


def _tokens(part: Piece) -> list[Piece]:
    tokens = part.holder[part.key]
    return [Piece(part.row, tokens, *each) for each in enumerate(tokens)] if type(tokens) is list else [part]


def walk(blocks: Iterable[bytes], may_hold: Callable[[bytes], bool]) -> Iterator[Run]:
    """Cut blocks of rows into runs. Of the rows that `may_hold` rules out, only the streams are looked at."""
    run = Run([], [])
    streams = _Streams(may_hold)
    for block in blocks:
        is_suspect = may_hold(block)
        for line in BytesIO(block) if is_suspect or streams.parts or _has_pieces(block) else [block]:
            is_wanted = is_suspect and may_hold(line)
            is_parsed = is_wanted or bool(streams.parts) or _has_pieces(line)
            value = loads_or_none(line) if is_parsed else None
            run.rows.append(row := Row(line, value if type(value) is dict else None))
            if row.value is not None:
                _take_row(row, run.passages, streams, is_wanted)
            elif is_parsed:
                text = line.decode(errors="surrogateescape")
                run.passages.append(Passage(text, [Piece(row, None, None, text)]))
            if not streams.parts:
                yield run
                run = Run([], [])
    run.passages.extend(streams.end(*streams.parts))
    yield run


def _has_pieces(rows: bytes) -> bool:
    return b'-chunks"' in rows or b'-delta"' in rows


def _take_row(row: Row, passages: list[Passage], streams: _Streams, is_wanted: bool) -> None:
    if is_end := row.value.get("type") in _STREAM_ENDS:
        answers = streams.parts if row.value["type"] == "turn/end" else (None, _answer_id(row.value))
        passages += streams.end(*answers)
    streamed = set()
    for kind, record in _records(row.value):
        if kind == "finish":
            passages += streams.end(None)
        elif type(kind) is str and kind in _PIECES:
            block, key = _PIECES[kind]
            if streams.add(block, row, record, key):
                streamed.add((id(record), key))
    if is_wanted:
        passages += _passages(row, streamed)
    if is_end:
        passages += streams.end(None)


def _records(value: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Whatever in a row may be a part of a stream, with its type."""
    for data in objects_in([value.get("data")]):
        yield value.get("type"), data  # An old log's packed row.
        for record in objects_in([data.get("chunk")]) + objects_in(data.get("stream")):
            chunk = record["chunk"] if type(record.get("chunk")) is dict else record
            yield chunk.get("type"), chunk


def _passages(row: Row, streamed: set[tuple[int, str]]) -> Iterator[Passage]:
    """The row's strings, but for the pieces of streams. A member's name comes after its value, to be changed last."""
    is_plugins = str(row.value.get("type")).startswith("plugin:") and row.value["type"] != PIECE
    free_form = _FREE_FORM_BY_TYPE.get(str(row.value.get("type")), _FREE_FORM)
    is_outline = row.value.get("type") in _LANGGRAPH_OUTLINES
    pending: list[tuple[Any, bool]] = [(row.value, False)]  # Not by recursion, since a row may be nested deeply.
    while pending:
        holder, is_free = pending.pop()
        is_payload = holder is not row.value
        is_state = is_outline and is_payload and holder is not row.value.get("data")  # An `id` there is the graph's.
        names = {} if is_free or is_state else _NAMES
        for key, value in holder.items() if type(holder) is dict else enumerate(holder):
            if (id(holder), key) in streamed:
                continue
            if type(value) is str:
                yield Passage(value, [Piece(row, holder, key, value)], names.get(str(key)))
            elif type(value) in (dict, list):
                pending.append((value, is_free or key in free_form or (is_plugins and key == "data")))
            elif type(value) in (int, float) and is_payload:
                text = jsontext.dumps(value).decode()
                if is_free or len(text) > _LONGEST_COUNT:
                    yield Passage(text, [Piece(row, holder, key, text)], is_number=True)
        for key in holder if type(holder) is dict else ():
            is_name = not is_free and key.replace("_", "").isalpha()
            yield Passage(key, [Piece(row, holder, key, key)], "a member's name" if is_name else None, is_key=True)
