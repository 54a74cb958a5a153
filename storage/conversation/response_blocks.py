"""The output items of the Responses API as blocks. A block's native form is its item."""

from typing import Any

from turnlog.conversation import build
from turnlog.conversation.native import COMPACTED_HISTORY, RESPONSES, other_members, reasoning_block, with_native
from turnlog.conversation.types import Block
from turnlog.format.shapes import is_text, member, objects_in


def from_output(items: list[dict[str, Any]]) -> list[Block]:
    """The blocks of one answer. A call whose output is among the items was run by the server, and is kept whole."""
    if any(map(is_compaction, items)) and any(item.get("role") == "user" for item in items):
        return from_compacted_history(items)
    answered = {str(item.get("call_id")) for item in items if str(item.get("type")).endswith("_output")}
    return [block for item in items for block in from_item(item, was_run=str(item.get("call_id")) in answered)]


def from_compacted_history(items: list[dict[str, Any]]) -> list[Block]:
    """One block for the output of `responses.compact`. Its messages and calls repeat the past, and say nothing new."""
    output = [other_members(item) for item in items]
    for item in output:
        if parts := objects_in(item.get("content")):
            item["content"] = [other_members(part) for part in parts]
    return [with_native(reasoning_block([]), RESPONSES, {"type": COMPACTED_HISTORY, "output": output})]


def is_compaction(item: Any) -> bool:
    """Whether this is the encrypted summary of the Responses API. Claude's block of that type has `content`."""
    return member(item, "type") == "compaction" and "encrypted_content" in item and "content" not in item


def from_item(item: dict[str, Any], *, was_run: bool = False) -> list[Block]:
    """The blocks of one item. An item with no counterpart is reasoning without text, which any harness passes over."""
    block: Block = reasoning_block([])
    known: tuple[str, ...] = ()
    match item:
        case {"role": str(role)} if role != "assistant":
            pass  # Its text is not the model's.
        case {"type": "message", "content": [_, *_] as parts} if parts == objects_in(parts):
            # Each part is a block, and those after the first hold nothing of the item but that part.
            forms = [other_members(item, "content"), *[{}] * (len(parts) - 1)]
            return [_from_part(part, form) for part, form in zip(parts, forms, strict=True)]
        case {"type": "message", "content": str(text)} if text:
            block = build.text_block(text)
        case {"type": "reasoning"}:
            block = reasoning_block(objects_in(item.get("summary")) + objects_in(item.get("content")))
        case {"type": str(kind), "call_id": str(call_id)} if kind.endswith("_call") and not was_run:
            name = item["name"] if is_text(item.get("name")) else kind.removesuffix("_call")
            if kind == "function_call":
                arguments, known = item.get("arguments") or "{}", ("call_id", "name", "arguments")
            elif kind == "custom_tool_call":
                arguments, known = {"input": item.get("input")}, ("call_id", "name", "input")
            else:  # A built-in tool that the caller runs, such as the shell.
                arguments, known = other_members(item, "type", "id", "call_id", "status"), ("call_id",)
                known += tuple(arguments)
            block = build.tool_call_block(call_id or build.new_call_id(), name, arguments)
    return [with_native(block, RESPONSES, other_members(item, *known))]


def _from_part(part: dict[str, Any], item: dict[str, Any]) -> Block:
    text = part.get("text") or part.get("refusal")
    block = build.text_block(str(text)) if is_text(text) else reasoning_block([])
    return with_native(block, RESPONSES, item | {"content": [other_members(part)]})
