"""Input items for OpenAI's Responses API."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from turnlog.conversation.native import COMPACTED_HISTORY, RESPONSES
from turnlog.conversation.response_blocks import is_compaction
from turnlog.format.shapes import member, objects_in
from turnlog.providers.entries import (
    FAILED,
    Call,
    Entry,
    Image,
    Other,
    Part,
    ReadAttachment,
    Result,
    Text,
    add_missing_user,
    arrange,
    family_for,
    joined,
    model_of,
    texts_in,
    well_formed_copy,
)
from turnlog.providers.families import Family, family_of


def to_responses(
    messages: Iterable[Mapping[str, Any]],
    read_attachment: ReadAttachment | None = None,
    *,
    model: str | None = None,
    images: bool = True,
) -> list[Any]:
    """The `input` of a Responses request. Each answer of that API goes back as it came. See `to_openai`."""
    messages = list(messages)
    family = family_for(messages, model)
    request: list[Any] = []
    for entry in arrange(_from_last_compaction(messages, family), RESPONSES, family, read_attachment, lambda _: images):
        if entry.role == "assistant":
            request += _answer(entry)
        elif content := _content(entry.parts, "\n\n"):
            request.append({"role": entry.role, "content": content})
    add_missing_user(request, family)
    return request


def _from_last_compaction(messages: list[Mapping[str, Any]], family: Family) -> list[Mapping[str, Any]]:
    """What `responses.compact` gave stands for all before it but the instructions, if this vendor can read it."""
    kept: list[Mapping[str, Any]] = []
    for position, message in enumerate(messages):
        if not _is_compacted_history(message):
            kept.append(message)
            continue
        # Such a response names no model, so it is taken for that of the answer before it.
        model = next(filter(None, map(model_of, messages[position::-1])), None)
        if model is None or family_of(model).vendor == family.vendor:
            kept = [*(each for each in kept if each["role"] in ("system", "developer")), message]
    return kept


def _is_compacted_history(message: Mapping[str, Any]) -> bool:
    blocks = message["content"]
    return len(blocks) == 1 and member(blocks[0], "native", RESPONSES, "type") == COMPACTED_HISTORY


def _answer(entry: Entry) -> list[dict[str, Any]]:
    outputs = {result.call.id: _output(result) for result in entry.results}
    items: list[dict[str, Any]] = []
    texts: list[Part] = []  # Those in a row that came from elsewhere.
    is_changed = False  # Whether it lacks reasoning, or an item that the API gave.
    for part in [*entry.parts, None]:
        if isinstance(part, Text) and not part.native:
            texts.append(part)
            continue
        if text := joined(texts):
            items.append({"role": "assistant", "content": text})
        texts = []
        if isinstance(part, Call):
            items.append(_call(part, outputs[part.id]["type"].removesuffix("_output")))
            is_changed |= items[-1].get("id") != part.native.get("id")
        elif isinstance(part, Other) and part.native.get("type") == COMPACTED_HISTORY:
            # The instructions that are in force now have been sent already.
            items += (item for item in objects_in(part.native.get("output")) if item.get("role") != "system")
        elif isinstance(part, Text | Other) and part.native:
            if part.native.keys() != {"content"}:
                items.append(part.native)
            elif items and isinstance(items[-1].get("content"), list):
                items[-1]["content"] += part.native["content"]
            elif isinstance(part, Text):
                texts.append(part)
        elif isinstance(part, Other) and is_compaction(value := part.block.get("value")):
            items.append(well_formed_copy(value))  # In an Agents SDK session, nothing else is left of what it replaced.
        elif isinstance(part, Other):
            is_changed |= part.block["type"] == "reasoning"
    while items and items[-1].get("type") == "reasoning":
        items.pop()  # The API refuses reasoning without the item that followed it, as after a cut-off.
    if is_changed:  # It finds by their ids which reasoning and items belong together, and takes none without the other.
        items = [item for item in items if item.get("type") != "reasoning"]
        for item in items:
            if item.get("type") in ("message", "function_call", "custom_tool_call"):
                item.pop("id", None)
    return [*items, *outputs.values()]


def _call(call: Call, kind: str) -> dict[str, Any]:
    item = (call.native if call.native.get("type") == kind else {"type": kind}) | {"call_id": call.id}
    if kind == "function_call":
        return item | {"name": call.name, "arguments": call.arguments}
    arguments = dict(json.loads(call.arguments))
    return item | {"name": call.name, **arguments} if kind == "custom_tool_call" else item | arguments


def _output(result: Result) -> dict[str, Any]:
    """Each kind of call has its own kind of output. Where the result fits none, both go as those of a function."""
    kind, text = result.call.native.get("type"), "\n".join(texts_in(result.parts))
    image = next((part for part in result.parts if isinstance(part, Image)), None)
    members: dict[str, Any]
    if kind == "shell_call":
        outcome = {"type": "exit", "exit_code": int(result.is_error)}
        members = {"output": [{"stdout": text, "stderr": "", "outcome": outcome}]}
    elif kind == "apply_patch_call":
        members = {"status": "failed" if result.is_error else "completed", "output": text}
    elif kind == "computer_call" and image:
        members = {"output": {"type": "computer_screenshot", "image_url": image.url}}
    else:
        kind = kind if kind in ("custom_tool_call", "local_shell_call") else "function_call"
        members = {"output": _content([Text(FAILED), *result.parts] if result.is_error else result.parts, "\n")}
    return {"type": f"{kind}_output", "call_id": result.call.id, **members}


def _content(parts: list[Part], separator: str) -> str | list[dict[str, Any]]:
    content: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, Text):
            content.append({"type": "input_text", "text": part.text})
        elif isinstance(part, Image):
            content.append({"type": "input_image", "image_url": part.url, "detail": "auto"})
        elif isinstance(part, Other) and part.native:
            content.append(part.native)
    return separator.join(texts_in(parts)) if all(each.get("type") == "input_text" for each in content) else content
