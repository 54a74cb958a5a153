"""A model's answer, from plain content or as the Chat Completions, Messages and Responses APIs give it."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from turnlog.conversation import build
from turnlog.conversation.anthropic_blocks import from_answer_block, kept_whole
from turnlog.conversation.chat_blocks import from_chat_message
from turnlog.conversation.content import as_dict, is_client_object, to_blocks, to_calls
from turnlog.conversation.native import (
    ANTHROPIC,
    COMPACTED_HISTORY,
    OPENAI,
    RESPONSES,
    other_members,
    storable,
    with_native,
)
from turnlog.conversation.response_blocks import from_compacted_history, from_output, is_compaction
from turnlog.conversation.types import Block, ToolCallBlock, Usage
from turnlog.conversation.usage import to_usage
from turnlog.format.errors import InvalidEventError
from turnlog.format.jsontext import quote
from turnlog.format.shapes import is_text, member, objects_in

logger = logging.getLogger(__name__)

_CUT_OFF = ("length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
# A response of the Responses API repeats its request. These are the long parts of that.
_FROM_THE_REQUEST = ("instructions", "tools", "text", "prompt")


@dataclass
class Answer:
    """What is stored of one answer. The provider and the model are None where the answer does not name them."""

    blocks: list[Block]
    usage: Usage | None = None
    provider: str | None = None
    model: str | None = None
    source: dict[str, Any] = field(default_factory=dict)  # What the message's source has beside those two.

    @property
    def calls(self) -> list[ToolCallBlock]:
        return [block for block in self.blocks if block["type"] == "tool-call"]

    @property
    def is_cut_off(self) -> bool:
        """Whether it ended at a limit of tokens."""
        return self.source.get("stopReason") in _CUT_OFF

    @property
    def is_void(self) -> bool:
        """Whether the API says to discard it, and to run none of its calls."""
        reason = self.source.get("stopReason")
        return reason == "schema_enforcement_failed" or (reason == "refusal" and bool(self.calls))


def to_answer(content: Any, tool_calls: Iterable[Any] | None = None, usage: Any = None) -> Answer:
    """Convert the arguments of `Turn.assistant`. Raises `InvalidEventError` for what is malformed."""
    given = as_dict(content)
    try:
        answer = _from_api(given, is_client_object(content)) if isinstance(given, dict) else _from_content(given)
        answer.blocks, answer.source = storable(answer.blocks + to_calls(tool_calls)), storable(answer.source)
    except RecursionError:
        raise InvalidEventError("the answer is nested too deeply to be stored") from None
    used: set[str] = set()
    for call in answer.calls:  # Some servers give all the calls of an answer one id.
        if not call["id"] or call["id"] in used:
            call["id"] = build.new_call_id()
        used.add(call["id"])
    if usage is not None:
        answer.usage = to_usage(usage)
    return answer


def _from_api(response: dict[str, Any], is_from_client: bool) -> Answer:
    match response:
        case {"choices": [dict(choice)]} if isinstance(choice.get("message"), dict) or _is_withheld(choice):
            answer = _from_chat_message(choice.get("message") or {}, is_from_server=True)
            rest = other_members(response, "choices", "object")
            if others := other_members(choice, "message", "index", "finish_reason"):
                rest["choices"] = [others]
            _note_response(answer, OPENAI, choice.get("finish_reason"), rest)
        case {"choices": list(choices)}:
            raise InvalidEventError(
                f"a completion with {len(choices)} choices, or a piece of a stream, is not one answer",
                hint="Pass the message of the choice that you keep, or use turn.stream()",
            )
        case {"role": "assistant", "content": list(content), "source": {"kind": "model"} as source}:
            return _from_stored(content, source)
        case {"role": "assistant", "content": list(content)} if "stop_reason" in response or (
            "usage" in response and response.get("type") == "message"
        ):
            answer = Answer(_from_messages_content([as_dict(block) for block in content]))
            rest = other_members(response, "type", "role", "content", "stop_reason")
            _note_response(answer, ANTHROPIC, response.get("stop_reason"), rest)
        case {"output": list(items)} | {"object": "response", "output": None as items}:
            convert = from_compacted_history if response.get("object") == COMPACTED_HISTORY else from_output
            answer = Answer(convert(objects_in([as_dict(item) for item in items or ()])))
            reason = member(response, "incomplete_details", "reason") or response.get("status")
            _note_response(answer, RESPONSES, reason, other_members(response, "object", "output", *_FROM_THE_REQUEST))
        case {"type": "message", "role": "assistant", "content": list(content)}:
            answer = _from_content([response] if _has_output_parts(response) else content)
        case {"role": "assistant"}:
            answer = _from_chat_message(other_members(response, "model", "usage"), is_from_server=is_from_client)
        case _:
            raise InvalidEventError(
                f"an answer is text, a list of blocks, or an API's response or assistant message, not {quote(response)}"
            )
    if is_text(response.get("model")):
        answer.model = response["model"]
    if response.get("usage"):
        try:
            answer.usage = to_usage(response["usage"])
        except InvalidEventError as error:
            # Other servers that speak these protocols leave counts out. That must not cost the caller the answer.
            logger.warning("an answer is stored without its usage: %s", error.finding)
    return answer


def _is_withheld(choice: dict[str, Any]) -> bool:
    """Whether the choice has only a reason for stopping, as after a content filter."""
    return (
        is_text(choice.get("finish_reason"))
        and not any(choice.get(key) for key in ("message", "text"))
        and "delta" not in choice
    )


def _from_stored(content: list[Any], source: dict[str, Any]) -> Answer:
    """An answer from a session's messages. Its id and its checksum belong to that session, and are left behind."""
    kept: dict[str, Any] = {key: source[key] for key in ("api", "stopReason", "response", "native") if key in source}
    return Answer(to_blocks(content, "assistant"), None, source.get("provider"), source.get("model"), kept)


def _note_response(answer: Answer, api: str, stop_reason: Any, rest: dict[str, Any]) -> None:
    answer.provider = ANTHROPIC if api == ANTHROPIC else OPENAI
    answer.source["api"] = api
    if is_text(stop_reason):
        answer.source["stopReason"] = stop_reason
    if rest := other_members(rest, "model"):
        answer.source["response"] = rest


def _from_chat_message(message: dict[str, Any], *, is_from_server: bool) -> Answer:
    blocks, rest = from_chat_message(message, is_from_server=is_from_server)
    return Answer(blocks, source=with_native({}, OPENAI, rest))


def _from_messages_content(content: list[Any]) -> list[Block]:
    """The API gains types of block. In a whole response an unknown one is no typo, and must not be lost."""
    kinds = [member(part, "type") for part in content]
    last_fallback = max((index for index, kind in enumerate(kinds) if kind == "fallback"), default=0)
    blocks: list[Block] = []
    for index, (part, kind) in enumerate(zip(content, kinds, strict=True)):
        if not is_text(kind):
            blocks += to_blocks([part], "assistant")
        elif kind == "tool_use" and index < last_fallback:  # The model that asked for it has been replaced.
            blocks.append(kept_whole(part))
        elif kind != "text" or part.get("text"):
            blocks.append(from_answer_block(part))
    return blocks


def _from_content(content: Any) -> Answer:
    """An answer with nothing but tool calls has None as its content."""
    items = [as_dict(part) for part in content] if isinstance(content, list) else []
    if any(map(_is_output_item, items)) and items == objects_in(items):
        return Answer(from_output(items), source={"api": RESPONSES})
    if items and all(map(is_client_object, content)):
        return Answer(_from_messages_content(items))
    return Answer([] if content is None else to_blocks(content, "assistant"))


def _is_output_item(part: Any) -> bool:
    match part:
        case {"type": "reasoning", "summary": list()} | {"type": str(), "call_id": str()}:
            return True
        case {"type": str(kind), "id": str()} if kind.endswith("_call") and kind != "tool_call":
            return True
    return is_compaction(part) or _has_output_parts(part)


def _has_output_parts(item: Any) -> bool:
    return any(part.get("type") in ("output_text", "refusal") for part in objects_in(member(item, "content")))
