"""An assistant message of the Chat Completions API as blocks. A block's native form is its share of that message."""

from typing import Any

from turnlog.conversation import build
from turnlog.conversation.content import to_blocks, to_call, to_calls
from turnlog.conversation.native import OPENAI, other_members, reasoning_block, with_native, with_references
from turnlog.conversation.types import Block
from turnlog.format.shapes import is_text, member, objects_in


def from_chat_message(message: dict[str, Any], *, is_from_server: bool) -> tuple[list[Block], dict[str, Any]]:
    """The blocks, and the members that belong to none of them. Only a server may give a part of an unknown type."""
    content, blocks = message.get("content"), list[Block]()
    rest = other_members(message, "role", "content", "tool_calls", "function_call")

    def take(block: Block) -> None:
        """Add the block, with the members that repeat its text."""
        names = [name for name, value in rest.items() if with_references(value, block) != value]
        blocks.append(with_native(block, OPENAI, {name: rest.pop(name) for name in names}))

    # These names only tell which text a person is shown. A member under any other name is kept just as well.
    if is_text(reasoning := rest.get("reasoning_content") or rest.get("reasoning")):
        take({"type": "reasoning", "text": str(reasoning)})
    has_mistrals_reasoning = any(isinstance(part.get("thinking"), list) for part in objects_in(content))
    if isinstance(content, list) and (is_from_server or has_mistrals_reasoning):
        blocks += map(_from_part, content)
    elif content is not None:
        blocks += to_blocks(content, "assistant")
    for text in (rest.get("refusal"), member(rest, "audio", "transcript")):
        for block in to_blocks(text or "", "assistant"):
            take(block)
    if isinstance(content, str) and not content.strip():
        rest["content"] = content  # Blank text is not sent otherwise.
    calls = message.get("tool_calls")
    blocks += to_calls(map(_named, objects_in(calls)) if is_from_server and isinstance(calls, list) else calls)
    if member(message, "function_call", "name"):  # Some servers give an empty one with every answer.
        blocks.append(to_call(message["function_call"]))
    if not blocks and any(rest.values()):  # Such as a generated image. `messages` leaves out an answer with no block.
        blocks.append(reasoning_block([]))
    return blocks, rest


def _named(call: dict[str, Any]) -> dict[str, Any]:
    """A call that was cut off before its name, or is of an unknown kind, still needs a result."""
    if "name" in call or member(call, "custom", "input") is not None:
        return call
    function = call["function"] if isinstance(call.get("function"), dict) else {}
    return call | {"function": {"name": None, **function}}


def _from_part(part: Any) -> Block:
    block: Block
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)} if text:
            block = build.text_block(text)
        case {"thinking": str(text)}:
            block = {"type": "reasoning", "text": text}
        case {"thinking": list(parts)}:
            block = reasoning_block(parts)
        case _:
            block = reasoning_block([])
    return with_native(block, OPENAI, {"content": [other_members(part) if isinstance(part, dict) else part]})
