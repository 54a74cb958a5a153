"""An answer that arrives in pieces: `with turn.stream() as stream:`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Self

from turnlog.conversation.answers import Answer, to_answer
from turnlog.conversation.batch import now
from turnlog.conversation.build import new_call_id, new_id
from turnlog.conversation.content import to_call
from turnlog.conversation.live import PieceWriter
from turnlog.conversation.native import OPENAI
from turnlog.conversation.types import Block, Usage
from turnlog.conversation.usage import to_usage
from turnlog.format.errors import InvalidEventError, TurnlogError
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import is_text, member, objects_in


@dataclass
class _Part:
    """One block of the answer, and the pieces in which its text came, if it has any."""

    block: Any
    times: list[int]
    pieces: list[str] = field(default_factory=list)

    def whole(self) -> Any:
        return self.block | {"text": "".join(self.pieces)} if "text" in self.block else self.block


class Stream:
    """From `Turn.stream`. It gathers the pieces in memory, and stores them as one event when its block ends.

    If the block raises, the pieces are stored as an attempt, which the model is never sent. The functions that store
    take the id of the answer first. Only a live stream has `store_pieces`.
    """

    def __init__(
        self,
        check_ready: Callable[[], None],
        store_answer: Callable[[str, Answer, list[Row]], None],
        store_attempt: Callable[[str, list[Row]], None],
        store_pieces: Callable[[str, int, list[Row]], None] | None,
    ) -> None:
        self._check_ready, self._store_answer, self._store_attempt = check_ready, store_answer, store_attempt
        self._store_pieces = store_pieces
        self._live: PieceWriter | None = None
        self._id = ""
        self._is_open = False
        self._parts: list[_Part] = []
        self._usage: Usage | None = None
        self._final: Answer | None = None

    def text(self, piece: str | None) -> None:
        """Add a piece of the answer's text. None and empty text, which APIs send between pieces, add nothing."""
        self._add_piece("text", piece)

    def reasoning(self, piece: str | None) -> None:
        """Add a piece of the model's reasoning."""
        self._add_piece("reasoning", piece)

    def tool_call(self, name: str, arguments: str | Mapping[str, Any], *, id: str | None = None) -> str:
        """Add a whole tool call, and return its id. Run it only after the block, when it has been stored."""
        self._require_open()
        call = to_call({"id": id, "name": name, "arguments": arguments})
        if any(part.block.get("id") == call["id"] for part in self._parts):
            call["id"] = new_call_id()
        self._parts.append(_Part(call, [now()]))
        return call["id"]

    def finish(self, answer: Any = None, *, usage: Any = None) -> None:
        """Give what is known only at the end: the usage, or the whole answer in any form that `Turn.assistant` takes.

        A whole answer is stored in place of the pieces. That is how to keep signatures and streamed tool calls.
        """
        self._require_open()
        if answer is not None:
            self._final = _gathered(answer)
        if usage is not None:
            self._usage = to_usage(usage)

    def __enter__(self) -> Self:
        self._check_ready()  # Before the caller pays for an answer that could not be stored.
        self._is_open = True
        self._id, self._parts, self._usage, self._final = new_id(), [], None, None
        self._live = PieceWriter(partial(self._store_pieces, self._id)) if self._store_pieces else None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._is_open = False
        if self._live:
            self._live.stop()
        blocks = [part.whole() for part in self._parts]
        # The openai client raises for an answer that ends at the token limit, and gives that answer with the error.
        if completion := getattr(error, "completion", None):
            with suppress(InvalidEventError):
                self._final, error = _gathered(completion), None
        if error is None:
            answer = self._final or Answer(blocks)
            answer.usage = self._usage or answer.usage
            self._store_answer(self._id, answer, self._records(answer.blocks, answer.usage, _finish_reason(answer)))
            return
        # Only the class: the text of an error from a client library may hold a key or a password.
        failure = {"message": type(error).__name__, "code": "UNKNOWN"}
        reason_of_failure = {"kind": "error" if isinstance(error, Exception) else "aborted", "failure": failure}
        try:
            self._store_attempt(self._id, self._records(blocks, self._usage, reason_of_failure))
        except TurnlogError as refusal:
            error.add_note(f"The unfinished answer was not stored: {refusal}")

    def __repr__(self) -> str:
        return f"Stream(pieces={sum(len(part.times) for part in self._parts)})"

    def _add_piece(self, kind: str, piece: str | None) -> None:
        self._require_open()
        if piece is not None and not isinstance(piece, str):
            raise InvalidEventError(f"a piece of an answer is text, not {quote(piece)}")
        if piece:
            if not self._parts or self._parts[-1].block["type"] != kind:
                self._parts.append(_Part({"type": kind, "text": ""}, []))
            self._parts[-1].pieces.append(piece)
            self._parts[-1].times.append(now())
            if self._live:
                self._live.add(len(self._parts) - 1, kind, piece)

    def _require_open(self) -> None:
        if not self._is_open:
            raise InvalidEventError("this stream is not open", hint="Use it inside `with turn.stream() as stream:`")

    def _records(self, blocks: list[Block], usage: Usage | None, reason: Row) -> list[Row]:
        """The event's `stream`, from which the format requires that these blocks can be rebuilt."""
        by_text = {(part.block["type"], "".join(part.pieces)): part for part in self._parts if part.pieces}
        records: list[Row] = []
        for index, block in enumerate(blocks):
            part = by_text.get((block["type"], str(block.get("text"))))
            if part:
                gaps = [later - earlier for earlier, later in pairwise(part.times)]
                timing = {"time0": part.times[0], "index": index, "dt": gaps}
                records.append({"type": f"{block['type']}-chunks", **timing, "texts": part.pieces})
            if part is None or part.whole() != block:
                records.append(_chunk({"type": "block-end", "index": index, "block": block}))
        if usage:
            records.append(_chunk({"type": "usage", "usage": usage}))
        return [*records, _chunk({"type": "finish", "reason": reason})]


def _gathered(response: Any) -> Answer:
    """The answer that a client has put together. It leaves in each call the `index` by which it matched the pieces."""
    answer = to_answer(response)
    for call in answer.calls:
        if (form := member(call, "native", OPENAI)) and form.pop("index", None) is not None and not form:
            del call["native"]
    # It also joins all the strings of such pieces, even the names that a server repeats in each.
    for holder in (*answer.blocks, answer.source):
        for value in (member(holder, "native", OPENAI) or {}).values():
            for part in objects_in(value):
                if "index" in part and _once(part.get("format")) != part.get("format"):
                    part |= {key: _once(part[key]) for key in ("format", "id") if key in part}
    return answer


def _once(name: Any) -> Any:
    """The shortest text of which this one is a repetition."""
    return name[: (name * 2).index(name, 1)] if is_text(name) else name


def attempt_records(answer: Answer) -> list[Row]:
    """The `stream` of the attempt that records a whole answer which its API has declared void."""
    chunks: list[Row] = [{"type": "block-end", "index": at, "block": block} for at, block in enumerate(answer.blocks)]
    chunks += [{"type": "usage", "usage": answer.usage}] if answer.usage else []
    return [_chunk(chunk) for chunk in (*chunks, {"type": "finish", "reason": _finish_reason(answer)})]


def _finish_reason(answer: Answer) -> Row:
    if answer.is_void:
        return {"kind": "error", "failure": {"message": answer.source["stopReason"], "code": "UNKNOWN"}}
    # To the format, "max-tokens" also means that the calls have been removed.
    return {"kind": "tool-calls" if answer.calls else "max-tokens" if answer.is_cut_off else "stop"}


def _chunk(chunk: Row) -> Row:
    return {"type": "chunk", "time": now(), "chunk": chunk}
