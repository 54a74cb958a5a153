"""Checking what a caller gives a turn, and converting it to blocks."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, cast

from turnlog.conversation import build
from turnlog.conversation.anthropic_blocks import from_answer_block, is_server_block, kept_whole
from turnlog.conversation.native import ANTHROPIC, OPENAI, other_members, with_native
from turnlog.conversation.types import Block, ToolCallBlock
from turnlog.format.errors import InvalidEventError
from turnlog.format.jsontext import quote
from turnlog.format.shapes import ANY, COUNT, OBJECT, POSITIVE, STRING, TEXT, Scope, Violation, having, one_of

IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")
_IMAGE_TYPE = one_of(*IMAGE_TYPES)
_STORED = {"attachmentId": TEXT, "bytes": COUNT}
_SHAPES = {
    "text": having({"text": STRING}),
    "reasoning": having({"text": STRING, "signature?": STRING, "anthropic?": OBJECT}),
    "image": having(
        {"attachment": having(_STORED | {"mediaType": _IMAGE_TYPE, "width": POSITIVE, "height": POSITIVE})}
    ),
    "file": having({"attachment": having(_STORED | {"name": TEXT})}),
    "tool-call": having({"name": TEXT}),
    # Anthropic's, which are converted.
    "thinking": having({"thinking": STRING}),
    "redacted_thinking": having({"data": STRING}),
    "tool_use": having({"id": TEXT, "name": TEXT, "input": ANY}),
}
_INPUT = ("text", "image", "file")
_ANTHROPIC_ONLY = ("thinking", "redacted_thinking", "tool_use")
# The other blocks of Anthropic's answers that have no counterpart, beside those of the tools that it runs itself.
_ANTHROPIC_RECORDS = ("container_upload", "compaction", "fallback", "mcp_tool_listing")
_TYPES_BY_ROLE = {
    "system": ("text", "image"),
    "user": _INPUT,
    "tool": _INPUT,
    "assistant": ("text", "reasoning", "tool-call", *_ANTHROPIC_ONLY),
}
_ATTACH_HINT = "Store an image or a file with writer.attach, and pass the block that it returns"
_RESULT_HINT = "Record each result by itself, with turn.tool_result(its tool_use_id, its content)"


def to_blocks(content: Any, role: str) -> list[Block]:
    """The blocks of a message with this role. Raises `InvalidEventError`, naming the block, if one is malformed."""
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple):
        raise InvalidEventError(
            f"a message is text, or a list of texts and blocks, not {quote(content)}",
            hint="Pass other values through json.dumps",
        )
    blocks = [_to_block(as_dict(part), index, role) for index, part in enumerate(parts)]
    return [block for block in blocks if block["type"] != "text" or block["text"]]  # Models refuse an empty text.


def to_calls(calls: Any) -> list[ToolCallBlock]:
    """The tool calls of one answer, from a list of what `to_call` takes, or from None."""
    if calls and (isinstance(calls, str | Mapping) or not isinstance(calls, Iterable)):
        raise InvalidEventError(f"tool_calls is a list of calls, not {quote(calls)}")
    return [to_call(call) for call in calls or ()]


def to_call(call: Any) -> ToolCallBlock:
    """A tool call from `{"name", "arguments"}` with an optional `"id"`, or from one of a Chat Completions answer."""
    api, rest = OPENAI, {}
    match call := as_dict(call):
        case {"function": dict(function)} if "name" in function:
            rest = other_members(call, "id", "type", "function", "custom")
            rest |= {"function": inner} if (inner := other_members(function, "name", "arguments")) else {}
            call = _api_call(call, function["name"], function.get("arguments") or "{}")
        case {"custom": {"name": name, "input": text} as custom}:
            rest = other_members(call, "id", "type", "function") | {"custom": other_members(custom, "name", "input")}
            call = _api_call(call, name, {"input": text})
        case {"type": "tool_use", "name": name, "input": arguments}:
            api, rest = ANTHROPIC, other_members(call, "type", "id", "name", "input")
            call = {"id": call.get("id"), "name": name, "arguments": arguments}
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
        raise InvalidEventError(f"a tool call needs a name and arguments, which {quote(call)} does not give")
    # A call may have no arguments. But if they are there under another name, the tool would be run without them.
    if "arguments" not in call and (others := [key for key in call if key not in ("type", "id", "name")]):
        raise InvalidEventError(f"the call of {quote(call['name'])} has {quote(others[0])}, but no 'arguments'")
    call_id, arguments = call.get("id") or build.new_call_id(), call.get("arguments", {})
    if not isinstance(call_id, str):
        raise InvalidEventError(f"the id of a tool call is text, not {quote(call_id)}")
    if not isinstance(arguments, str):
        try:
            arguments = json.dumps(as_dict(arguments), allow_nan=False, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidEventError(f"the arguments of {quote(call['name'])} are not JSON: {error}") from None
    block = cast(ToolCallBlock, {**call, **build.tool_call_block(call_id, call["name"], arguments)})
    return with_native(block, api, rest)


def _api_call(call: dict[str, Any], name: Any, arguments: Any) -> dict[str, Any]:
    """Some servers number their calls, and a model may leave out the tool's name."""
    call_id = call.get("id")
    call_id = str(call_id) if isinstance(call_id, int) else call_id
    return {"id": call_id, "name": name or build.UNKNOWN, "arguments": arguments}


def as_dict(value: Any) -> Any:
    """A dict for a mapping, and for an object of the `openai` or `anthropic` client. Anything else stays as it is."""
    if isinstance(value, Mapping):
        return dict(value)
    if not is_client_object(value):
        return value
    options = {"mode": "json", "warnings": False}  # A client would warn of whatever it did not expect of the server.
    # `to_dict` is the official clients'. Unlike `model_dump`, it gives only the members that the server sent.
    return value.to_dict(**options) if hasattr(value, "to_dict") else value.model_dump(by_alias=True, **options)


def is_client_object(value: Any) -> bool:
    """Whether a client made this of a server's response, so that an unknown type in it is no typo of the caller's."""
    return hasattr(value, "model_dump")


def _to_block(part: Any, index: int, role: str) -> Block:
    if isinstance(part, str):
        return build.text_block(part)
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise InvalidEventError(
            f"block {index} is neither text nor a block with a type, but {quote(part)}",
            hint="Pass other values through json.dumps",
        )
    if role == "assistant" and (is_server_block(kind) or kind in _ANTHROPIC_RECORDS):
        return kept_whole(part)
    hint = _ATTACH_HINT if role != "assistant" and ("image" in kind or "file" in kind) else None
    if kind not in _TYPES_BY_ROLE[role]:
        hint = _RESULT_HINT if kind == "tool_result" else hint
        allowed = ", ".join(each for each in _TYPES_BY_ROLE[role] if each not in _ANTHROPIC_ONLY)
        raise InvalidEventError(
            f"block {index} has the type {quote(kind)}, but {role} messages take {allowed}", hint=hint
        )
    try:
        # A subclass of str, such as a member of an enum, is stored as text.
        _SHAPES[kind]({key: str.__str__(it) if isinstance(it, str) else it for key, it in part.items()}, Scope())
    except Violation as violation:
        raise InvalidEventError(f"block {index} ({kind}) is malformed: {violation}", hint=hint) from None
    if kind in ("tool-call", "tool_use"):
        return to_call(part)
    if kind in _ANTHROPIC_ONLY:
        return from_answer_block(part)
    # The clients give every optional member, as None where it is absent.
    return cast(Block, {key: value for key, value in part.items() if value is not None})
