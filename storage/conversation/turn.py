"""Writing a conversation without knowing the log's events: `with writer.turn() as turn:`."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, cast

import msgspec

from turnlog.conversation import build
from turnlog.conversation.answers import Answer, to_answer
from turnlog.conversation.batch import Batch, now
from turnlog.conversation.content import to_blocks, to_call
from turnlog.conversation.signatures import NO_CHECKSUM_MATCHES, checksum, is_signed
from turnlog.conversation.stream import Stream, attempt_records
from turnlog.conversation.types import AssistantMessage, Content, Message, Source, ToolCallBlock
from turnlog.format.current import PAUSE, PIECE, UNPAUSE, Draft, Validator, closers
from turnlog.format.errors import InvalidEventError, TurnlogError
from turnlog.format.event import Event
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import is_text, objects_in


class TurnWriter(Protocol):
    """What a turn needs of a `Writer`."""

    def _extend_with(self, compose: Callable[[Validator], Sequence[Draft]], *, hold: bool = False) -> list[Event]: ...

    def _system_prompt(self, seq: int) -> Any: ...

    def _messages_to_send(self, last: int | None) -> list[Any]: ...


class Pause(NamedTuple):
    """Where a turn was left open on purpose."""

    turn: int | None
    step: int | None
    provider: str
    model: str

    @classmethod
    def of(cls, log: Validator) -> Self | None:
        """The pause at the log's end, if there is one."""
        if log.turns.paused is None:
            return None
        names = {key: value for key, value in log.turns.paused.items() if is_text(value)}
        provider, model = names.get("provider", build.UNKNOWN), names.get("model", build.UNKNOWN)
        return cls(log.turns.turn, log.turns.step, provider, model)


class Turn:
    """One turn of a conversation: the user's input, and all that the model and its tools do in reply.

    Each call is durable when it returns, and the turn's start is stored with the first of them. Threads may share the
    turn. The open step and the calls that await a result are taken from the log at each call, so `writer.append` may
    be used in between.
    """

    def __init__(self, writer: TurnWriter, system: Content | None, provider: str, model: str) -> None:
        self.number: int | None = None  # Known once the turn has begun.
        self._writer, self._system, self._provider, self._model = writer, system, provider, model
        self._mutex = threading.Lock()
        self._was_paused = False
        self._step_with_answer: int | None = None  # The latest step in which the model has answered.
        self._step_with_result: int | None = None  # The latest step in which a call has had its result.
        self._sent: list[Any] | None = None  # What `messages` last gave, until the model has answered it.
        self._last_answer: Answer | None = None

    def system(self, content: Content) -> None:
        """Set the whole system prompt. It stays the first message, and is not written again if it is in force."""
        self._write(partial(self._set_prompt, content))

    def user(self, content: Content) -> None:
        """Record input for the model."""

        def compose(batch: Batch) -> None:
            blocks = to_blocks(content, "user")
            self._enter_request(batch)
            batch.add("user/message", build.user_message(build.new_id(), blocks))

        self._write(compose)

    def assistant(
        self,
        content: Content | Mapping[str, Any] | None = "",
        *,
        tool_calls: Iterable[Mapping[str, Any]] | None = None,
        usage: Mapping[str, Any] | None = None,
        provider: str | None = None,
        model: str | None = None,
    ) -> list[str]:
        """Record the model's answer, and return the ids of its tool calls.

        `content` is text, a list of blocks, or a response of the Chat Completions, Messages or Responses API. Each of
        `tool_calls` is `{"name", "arguments"}` with an optional `"id"`. Calls count as started from here on: after a
        crash, the model is never told that a call did not run when it may have.
        """
        answer = to_answer(content, tool_calls, usage)
        self._store_answer(provider, model, build.new_id(), answer, [])
        return [] if answer.is_void else [call["id"] for call in answer.calls]

    def messages(self, last: int | None = None) -> list[Message]:
        """What to send the model now: the system prompt, and the conversation or only its `last` messages."""
        self._sent = self._writer._messages_to_send(last)
        messages: list[Message] = msgspec.to_builtins(self._sent)  # A quick deep copy, which shares the strings.
        if last is not None and len(messages) > last:
            # An answer that was stored without a checksum is taken to be signed for the whole conversation.
            for message in filter(is_signed, messages):
                message["source"].setdefault("checksum", NO_CHECKSUM_MATCHES)
        return messages

    def stream(self, *, provider: str | None = None, model: str | None = None, live: bool = False) -> Stream:
        """An answer that arrives in pieces, for a `with` block.

        With `live`, its text is also stored as it comes, at most four times a second. `Store.watch` and
        `Store.transcript` then give half an answer in any process, and a crash keeps it.
        """
        names = {"provider": provider or self._provider, "model": model or self._model}
        return Stream(
            check_ready=partial(self._write, Batch.require_no_pending_call),
            store_answer=partial(self._store_answer, provider, model),
            store_attempt=partial(self._store_attempt, names),
            store_pieces=partial(self._store_pieces, names) if live else None,
        )

    def tool_call(self, name: str, arguments: str | Mapping[str, Any], *, id: str | None = None) -> str:
        """Record a call before running it, and return its id. Calls made before any result are parallel."""
        call = to_call({"id": id, "name": name, "arguments": arguments})
        answer = Answer([call])

        def compose(batch: Batch) -> None:
            known = batch.pending.get(call["id"])
            if known and (known.name, known.arguments) == (call["name"], call["arguments"]):
                return  # `assistant` has recorded it.
            follows_result = batch.step == self._step_with_result
            if follows_result:
                batch.require_no_pending_call(
                    "Record that first, or record all the calls of one answer before their first result"
                )
            batch.enter_step(fresh=follows_result)
            batch.ensure_head()
            _add_answer(batch, answer, _message_of(build.new_id(), answer, self._provider, self._model), [])

        self._write(compose)
        return call["id"]

    def tool_result(self, call_id: str, content: Content, *, is_error: bool = False) -> None:
        """Record what a call gave. Parallel calls may finish in any order."""

        def compose(batch: Batch) -> None:
            call = batch.pending.get(call_id) if isinstance(call_id, str) else None
            if call is None:
                raise InvalidEventError(
                    f"no tool call with the id {quote(call_id)} awaits a result",
                    hint="Pass the id that tool_call returned",
                )
            message = build.tool_message(build.new_id(), to_blocks(content, "tool"), call_id, is_error)
            batch.add_in_step("tool/result", {"message": message}, sourceEventSeqs=[call.started_at])
            batch.has_result = True

        self._write(compose)

    def pending_calls(self) -> list[ToolCallBlock]:
        """The calls that await a result, in the order in which the model asked for them."""
        calls: list[ToolCallBlock] = []

        def look(batch: Batch) -> None:
            for call_id, call in batch.pending.items():
                calls.append({"type": "tool-call", "id": call_id, "name": call.name, "arguments": call.arguments})

        self._write(look)
        # The validator knows no more of a call. What else the API gave, such as a toolset's name, is in the answer.
        if calls and self._last_answer is None and self._was_paused:
            blocks = [block for it in self._writer._messages_to_send(1) for block in objects_in(it["content"])]
        else:
            blocks = [dict(call) for call in self._last_answer.calls] if self._last_answer else []
        natives = {block["id"]: block["native"] for block in blocks if "id" in block and "native" in block}
        for call in calls:
            if call["id"] in natives:
                call["native"] = msgspec.to_builtins(natives[call["id"]])
        return calls

    def pause(self) -> None:
        """Leave the turn open when its block ends, as to wait for an approval. `with writer.paused:` takes it up."""
        data = {"provider": self._provider, "model": self._model}
        self._write(lambda batch: batch.add(PAUSE, {"turn": batch.turn, **data}, ignorable=True))
        self._was_paused = True

    def __enter__(self) -> Self:
        is_composed = False

        def compose(log: Validator) -> list[Row]:
            nonlocal is_composed
            rows = self._unpause(log) if self._was_paused else self._begin(log)
            is_composed = True
            return rows

        try:
            self._writer._extend_with(compose, hold=not self._was_paused)
        except BaseException as error:
            if is_composed:
                self.__exit__(type(error), error, None)  # A Ctrl-C may have come just after the write.
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        def compose(log: Validator) -> list[Row]:
            is_running = log.turns.turn == self.number and log.turns.paused is None
            return _ending(log, error, is_cut_off) if is_running else []

        is_cut_off = self._last_answer is not None and self._last_answer.is_cut_off and not self._last_answer.calls
        self._sent = self._last_answer = None
        if self.number is None:
            return
        try:
            self._writer._extend_with(compose)
        except TurnlogError as failure:
            if error is None:
                raise
            error.add_note(f"Turn {self.number} is left open until the session is resumed: {failure}")

    def __repr__(self) -> str:
        return f"Turn(number={self.number})"

    def _begin(self, log: Validator) -> list[Row]:
        if log.turns.paused is not None:
            raise InvalidEventError(
                f"turn {log.turns.turn} is paused", hint="Finish it first, in `with writer.paused as turn:`"
            )
        if log.turns.turn is not None:
            raise InvalidEventError(f"turn {log.turns.turn} is still open, and turns do not nest")
        batch = Batch(log, log.turns.last_turn + 1)
        batch.add("turn/start", {"turn": batch.turn})
        if self._system is not None:
            self._set_prompt(self._system, batch)
        self.number = batch.turn
        return batch.rows

    def _unpause(self, log: Validator) -> list[Row]:
        """This is stored before the approved call runs. A crash during the call must not leave it to be run again."""
        if log.turns.paused is None or log.turns.turn != self.number:
            raise InvalidEventError(f"turn {self.number} is no longer paused")
        return [{"type": UNPAUSE, "data": {"turn": self.number}, "ignorable": True}]

    def _write(self, compose: Callable[[Batch], None]) -> None:
        batch: Batch

        def rows(log: Validator) -> list[Row]:
            nonlocal batch
            if self.number is None or log.turns.turn != self.number:
                raise InvalidEventError("this turn is not open", hint="Use it inside `with writer.turn() as turn:`")
            batch = Batch(log, self.number)
            compose(batch)
            return batch.rows

        with self._mutex:
            self._writer._extend_with(rows)
            if batch.has_answer:
                self._step_with_answer = batch.step
            if batch.has_result:
                self._step_with_result = batch.step

    def _enter_request(self, batch: Batch) -> None:
        """Go to the step of the next request to the model. A step has one answer, so after that it is a new step."""
        batch.require_no_pending_call()
        batch.enter_step(fresh=batch.step == self._step_with_answer)
        batch.ensure_head()

    def _set_prompt(self, content: Content, batch: Batch) -> None:
        blocks, head = to_blocks(content, "system"), batch.head
        if head is None and not batch.is_first_message:
            raise InvalidEventError(
                "the conversation began without a system message, and the format allows none later",
                hint="Go on without a system prompt, or start a new session",
            )
        changes = batch.surface.prompt_changes()
        if head is None or changes or self._writer._system_prompt(head) != blocks:
            batch.enter_step(fresh=batch.step == self._step_with_answer and not batch.pending)
            batch.place_head(blocks, changes)

    def _store_answer(
        self, provider: str | None, model: str | None, message_id: str, answer: Answer, stream: list[Row]
    ) -> None:
        # A response names the model exactly. It only hints at the provider, since others speak the same protocols.
        model = model or answer.model or self._model
        provider = provider or (answer.provider if self._provider == build.UNKNOWN else None) or self._provider
        if answer.is_void:
            self._store_attempt({"provider": provider, "model": model}, message_id, stream or attempt_records(answer))
            return
        message = _message_of(message_id, answer, provider, model)
        if is_signed(message):
            sent = self._writer._messages_to_send(None) if self._sent is None else self._sent
            message["source"]["checksum"] = checksum([*sent, message])

        def compose(batch: Batch) -> None:
            self._enter_request(batch)
            _add_answer(batch, answer, message, stream)

        self._write(compose)
        self._sent, self._last_answer = None, answer

    def _store_attempt(self, names: Row, message_id: str, stream: list[Row]) -> None:
        def compose(batch: Batch) -> None:
            self._enter_request(batch)
            batch.add_in_step("assistant/attempt", {"messageId": message_id, **names, "stream": stream})

        self._write(compose)

    def _store_pieces(self, names: Row, message_id: str, number: int, deltas: list[Row]) -> None:
        data = {"messageId": message_id, "number": number, **(names if number == 0 else {}), "stream": deltas}
        self._write(lambda batch: batch.add(PIECE, data, ignorable=True))


def paused_turn(writer: TurnWriter, pause: Pause) -> Turn:
    """For `Writer.paused`: the turn that goes on from a pause."""
    turn = Turn(writer, None, pause.provider, pause.model)
    turn.number, turn._was_paused = pause.turn, True
    # What the open step holds is not known, so whatever follows its results goes in a new one.
    turn._step_with_answer = turn._step_with_result = pause.step
    return turn


def _message_of(message_id: str, answer: Answer, provider: str, model: str) -> AssistantMessage:
    message = build.assistant_message(message_id, answer.blocks, provider, model)
    message["source"].update(cast(Source, answer.source))
    return message


def _add_answer(batch: Batch, answer: Answer, message: AssistantMessage, stream: list[Row]) -> None:
    data: Row = {"message": message, "stream": stream}
    if answer.usage:
        data["usage"] = answer.usage
    batch.add_in_step("assistant/message", data)
    for call in answer.calls:
        batch.add_in_step("tool/call", {"callId": call["id"], "name": call["name"], "arguments": call["arguments"]})
    batch.has_answer = True


def _ending(log: Validator, error: BaseException | None, is_cut_off: bool) -> list[Row]:
    """The events that close the open turn, with the reason that fits how its block was left."""
    rows: list[Row] = []
    if compaction := log.compaction.open:  # No turn may end inside one.
        named = {key: compaction[key] for key in ("compactionId", "sourceCommandId", "turn") if key in compaction}
        rows.append({"type": "compaction/end", "data": named | {"error": "the turn ended first"}})
    rows += closers(log.turns, "interrupted", log.next_seq + len(rows), now())
    if isinstance(error, Exception):
        # Only the class: the text of an error from a client library may hold a key or a password.
        rows[-1]["data"]["reason"] = {"kind": "error", "error": {"message": type(error).__name__, "code": "UNKNOWN"}}
    elif error is not None:
        rows[-1]["data"]["reason"] = {"kind": "aborted", "reason": {"kind": "user"}}
    elif not log.turns.pending:
        rows[-1]["data"]["reason"] = {"kind": "max-tokens" if is_cut_off else "completed"}
    return rows
