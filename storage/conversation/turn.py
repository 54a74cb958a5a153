"""Writing a conversation without knowing the envelope: `with writer.turn() as turn:`."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from turnlog.conversation.types import Content
from turnlog.format.current import Validator, closers
from turnlog.format.errors import InvalidEventError, TurnlogError
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row

if TYPE_CHECKING:
    from turnlog.writer import Writer


class Turn:
    """One turn of a conversation. Each call is durable when it returns, and threads may share the turn.

    Turn, step and pending calls are taken from the log at each call, so `writer.append` may be used in between.
    """

    def __init__(self, writer: "Writer", system: Content | None, provider: str, model: str) -> None:
        self.number: int | None = None  # Known once the turn has begun.
        self._writer, self._system, self._provider, self._model = writer, system, provider, model
        self._mutex = threading.Lock()
        self._answered_step: int | None = None  # The latest step in which the model has spoken,
        self._settling_step: int | None = None  # and the latest in which a call has had its result.

    def system(self, content: Content) -> None:
        """Set the system prompt. It stays the first message, and one that has not changed is not written again."""
        self._write(lambda batch: self._set_prompt(batch, content))

    def user(self, content: Content) -> None:
        def compose(batch: _Batch) -> None:
            batch.require_no_pending_call()
            batch.enter_step(fresh=batch.step == self._answered_step)
            batch.ensure_head()
            batch.add("user/message", _message("user", {"kind": "user"}, _blocks(content)))

        self._write(compose)

    def assistant(
        self,
        content: Content = "",
        *,
        tool_calls: Iterable[Mapping[str, Any]] | None = None,
        provider: str | None = None,
        model: str | None = None,
    ) -> list[str]:
        """The model's answer. Returns the ids of its tool calls, each `{"name", "arguments"}` with an optional `"id"`.

        They may also be `tool-call` blocks of the content. Either way they count as started: after a crash, the model
        is never told that a call did not run when it may have.
        """
        source = {"kind": "model", "provider": provider or self._provider, "model": model or self._model}
        blocks = [_call_block(block) if block["type"] == "tool-call" else block for block in _blocks(content)]
        blocks += map(_call_block, tool_calls or ())

        def compose(batch: _Batch) -> None:
            batch.require_no_pending_call()
            self._answer(batch, source, blocks, fresh=batch.step == self._answered_step)

        self._write(compose)
        return [block["id"] for block in blocks if block["type"] == "tool-call"]

    def tool_call(self, name: str, arguments: str | Mapping[str, Any], *, id: str | None = None) -> str:
        """Record a call before running it, and return its id. Calls made before any result are parallel."""
        block = _call_block({"id": id, "name": name, "arguments": arguments})

        def compose(batch: _Batch) -> None:
            known = batch.pending.get(block["id"])
            if known and (known.name, known.arguments) == (block["name"], block["arguments"]):
                return  # `assistant` has recorded it.
            is_late = batch.step == self._settling_step
            if is_late:
                batch.require_no_pending_call(", or record all the calls of one answer before their first result")
            source = {"kind": "model", "provider": self._provider, "model": self._model}
            self._answer(batch, source, [block], fresh=is_late)

        self._write(compose)
        return str(block["id"])

    def tool_result(self, call_id: str, content: Content, *, is_error: bool = False) -> None:
        """What a call gave. Parallel calls may finish in any order."""

        def compose(batch: _Batch) -> None:
            call = batch.pending.get(call_id) if isinstance(call_id, str) else None
            if call is None:
                raise InvalidEventError(
                    f"no tool call with the id {quote(call_id)} awaits a result. Pass the id that tool_call returned"
                )
            message = _message("tool", {"kind": "tool", "callId": call_id}, _blocks(content))
            message |= {"toolCallId": call_id, "isError": is_error}
            batch.add_in_step("tool/result", {"message": message}, sourceEventSeqs=[call.started_at])
            batch.settles = True

        self._write(compose)

    def __enter__(self) -> Self:
        def begin(log: Validator) -> list[Row]:
            if log.turns.turn is not None:
                raise InvalidEventError(f"turn {log.turns.turn} is still open, and turns do not nest")
            self.number = log.turns.last_turn + 1
            batch = _Batch(log, self.number)
            batch.add("turn/start", {"turn": self.number})
            if self._system is not None:
                self._set_prompt(batch, self._system)
            return batch.rows

        try:
            self._writer.extend_with(begin)
        except BaseException as error:
            self.__exit__(type(error), error, None)  # A Ctrl-C may have come just after the write.
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.number is None:
            return
        try:
            self._writer.extend_with(lambda log: _ending(log, error) if log.turns.turn == self.number else [])
        except TurnlogError as failure:
            if error is None:
                raise
            error.add_note(f"Turn {self.number} is left open until the session is resumed: {failure}")

    def _write(self, compose: Callable[["_Batch"], None]) -> None:
        batch: _Batch

        def rows(log: Validator) -> list[Row]:
            nonlocal batch
            if self.number is None or log.turns.turn != self.number:
                raise InvalidEventError("this turn is not open. Use it inside `with writer.turn() as turn:`")
            compose(batch := _Batch(log, self.number))
            return batch.rows

        with self._mutex:
            self._writer.extend_with(rows)
            if batch.answers:
                self._answered_step = batch.step
            if batch.settles:
                self._settling_step = batch.step

    def _set_prompt(self, batch: "_Batch", content: Content) -> None:
        blocks, head = _blocks(content), batch.head
        if head is None and not batch.is_first_message:
            raise InvalidEventError(
                "the conversation began without a system message, and the format allows none later. "
                "Go on without a system prompt, or start a new session"
            )
        if head is None or self._writer.system_prompt(head) != blocks:
            batch.enter_step(fresh=batch.step == self._answered_step and not batch.pending)
            batch.place_head(blocks)

    def _answer(self, batch: "_Batch", source: Row, blocks: list[Row], *, fresh: bool) -> None:
        batch.enter_step(fresh=fresh)
        batch.ensure_head()
        batch.add_in_step("assistant/message", {"message": _message("assistant", source, blocks), "stream": []})
        for call in (block for block in blocks if block["type"] == "tool-call"):
            batch.add_in_step("tool/call", {"callId": call["id"], "name": call["name"], "arguments": call["arguments"]})
        batch.answers = True


class _Batch:
    """The events of one call, with whatever must come before them."""

    def __init__(self, log: Validator, turn: int) -> None:
        self.rows: list[Row] = []
        self.turn, self.step, self.pending = turn, log.turns.step, log.turns.pending
        self.head, self.is_first_message = log.surface.head, not log.surface
        self.answers = self.settles = False
        self._next_step = log.turns.last_step + 1 if log.turns.turn == turn else 1

    def add(self, kind: str, data: Row, **envelope: Any) -> None:
        self.rows.append({"type": kind, "data": data, **envelope})

    def add_in_step(self, kind: str, data: Row, **envelope: Any) -> None:
        self.add(kind, {"turn": self.turn, "step": self.step, **data}, **envelope)

    def enter_step(self, *, fresh: bool) -> None:
        if self.step is not None:
            if not fresh:
                return
            self.add_in_step("step/end", {})
        self.step = self._next_step
        self.add_in_step("step/start", {})

    def ensure_head(self) -> None:
        """The harness puts its prompt in the head's place. In a log without one, it writes what it can never read."""
        if self.is_first_message:
            self.place_head([])

    def place_head(self, blocks: list[Row]) -> None:
        data = {"message": _message("system", {"kind": "system-prompt"}, blocks)}
        if self.head is None:
            self.add_in_step("system/message", data)
        else:
            replace = {"op": "replace", "startSeq": self.head, "endSeq": self.head}
            self.add_in_step("system/message", data, surfaceOp=replace, sourceEventSeqs=[self.head])

    def require_no_pending_call(self, alternative: str = "") -> None:
        """The format allows a message between a call and its result, but models refuse such a history for good."""
        if self.pending:
            call_id = quote(next(iter(self.pending)))
            raise InvalidEventError(f"the tool call {call_id} has no result yet. Record that first{alternative}")


def _ending(log: Validator, error: BaseException | None) -> list[Row]:
    rows: list[Row] = []
    if compaction := log.compaction.open:  # No turn may end inside one.
        named = {key: compaction[key] for key in ("compactionId", "sourceCommandId", "turn") if key in compaction}
        rows.append({"type": "compaction/end", "data": named | {"error": "the turn ended first"}})
    rows += closers(log.turns, "interrupted", log.next_seq + len(rows), time.time_ns() // 1_000_000)
    if isinstance(error, Exception):
        # Only the class: the text of an error from a client library may hold a key or a password.
        rows[-1]["data"]["reason"] = {"kind": "error", "error": {"message": type(error).__name__, "code": "UNKNOWN"}}
    elif error is not None:
        rows[-1]["data"]["reason"] = {"kind": "aborted", "reason": {"kind": "user"}}
    elif not log.turns.pending:
        rows[-1]["data"]["reason"] = {"kind": "completed"}
    return rows


def _message(role: str, source: Row, blocks: list[Row]) -> Row:
    return {"id": os.urandom(16).hex(), "role": role, "source": source, "content": blocks}


def _blocks(content: Content) -> list[Row]:
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple) or not all(
        isinstance(part, str) or (isinstance(part, Mapping) and isinstance(part.get("type"), str)) for part in parts
    ):
        raise InvalidEventError(
            f"a message is text, or a list of texts and blocks that have a type, not {quote(content)}. "
            "Pass other values through json.dumps"
        )
    # Models refuse an empty text block.
    return [{"type": "text", "text": part} if isinstance(part, str) else dict(part) for part in parts if part]


def _call_block(call: Mapping[str, Any]) -> Row:
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str) or not call["name"]:
        raise InvalidEventError(f"a tool call needs a name and arguments, which {quote(call)} does not give")
    call_id, arguments = call.get("id") or f"call_{os.urandom(12).hex()}", call.get("arguments", {})
    if not isinstance(call_id, str):
        raise InvalidEventError(f"the id of a tool call is text, not {quote(call_id)}")
    if not isinstance(arguments, str):
        try:
            arguments = json.dumps(arguments, allow_nan=False, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidEventError(f"the arguments of {quote(call['name'])} are not JSON: {error}") from None
    return {**call, "type": "tool-call", "id": call_id, "arguments": arguments}
