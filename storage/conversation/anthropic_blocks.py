"""The content blocks of Anthropic's Messages API as turnlog's blocks. Claude Code's transcripts hold them too."""

from collections.abc import Callable
from typing import Any, cast

from turnlog.conversation import build
from turnlog.conversation.native import ANTHROPIC, other_members, with_native
from turnlog.conversation.types import Block, Message


def from_anthropic(block: Any) -> Block | None:
    """The counterpart of one block, or None if it has none."""
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return build.text_block(text)
        case {"type": "thinking", "thinking": str(text), "signature": str(signature)} if signature:
            return {"type": "reasoning", "text": text, "signature": signature}
        case {"type": "thinking", "thinking": str(text)}:
            return {"type": "reasoning", "text": text}
        case {"type": str(kind)} if kind == "redacted_thinking" or is_server_block(kind):
            return kept_whole(block)
        case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
            return build.tool_call_block(call_id, name, arguments)
        case {"type": "image", "source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return {"type": "image", "url": f"data:{media_type};base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image", "url": url}
    return None


def from_answer_block(part: dict[str, Any]) -> Block:
    """One block of an answer, with all its members. One that has no counterpart is kept whole."""
    block = from_anthropic(part) or kept_whole(part)
    match block:
        case {"type": "text"}:
            shown = {key: part[key] for key in ("citations", "cache_control") if part.get(key) is not None}
            block, rest = cast(Block, {**block, **shown}), other_members(part, "type", "text", *shown)
        case {"type": "tool-call"} if part["name"]:
            rest = other_members(part, "type", "id", "name", "input")
        case {"type": "reasoning"} if part["type"] == "thinking":
            # Reasoning that came without a signature keeps its whole form, unlike one that has lost it.
            rest = other_members(part, "type", "thinking", "signature") if "signature" in block else other_members(part)
        case _:
            return kept_whole(part)
    return with_native(block, ANTHROPIC, rest)


def split_results(
    item_id: str, parts: list[Any], to_blocks: Callable[[Any], list[Block]]
) -> tuple[list[Message], list[Any]]:
    """A message for each result among a user message's parts, which is where this API has them, and the other parts."""
    messages: list[Message] = []
    others = []
    for index, part in enumerate(parts):
        match part:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                result, is_error = to_blocks(part.get("content")), part.get("is_error") is True
                messages.append(build.tool_message(f"{item_id}.{index}", result, call_id, is_error))
            case _:
                others.append(part)
    return messages, others


def is_server_block(block_type: str) -> bool:
    """Whether blocks of this type record a tool that Anthropic ran itself, such as a web search."""
    return block_type.endswith(("_tool_use", "_tool_result"))


def kept_whole(block: dict[str, Any]) -> Block:
    """The part of an answer that only Anthropic's API can read, in the form in which it is stored."""
    return {"type": "reasoning", "text": "", "anthropic": block}
