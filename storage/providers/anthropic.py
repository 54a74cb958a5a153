"""Messages for Anthropic's Messages API."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from turnlog.format import jsontext
from turnlog.providers.entries import Call, Image, Other, Part, ReadAttachment, Result, Text, arrange, well_formed

EARLIER_LEFT_OUT = "[Earlier messages are left out.]"
NO_OUTPUT = "The tool call failed."

_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")


def to_anthropic(
    messages: Iterable[Mapping[str, Any]], read_attachment: ReadAttachment | None = None, *, images: bool = True
) -> dict[str, Any]:
    """`{"system": …, "messages": …}` for a Messages request, as in `client.messages.create(**request, …)`.

    `read_attachment` is `store.read_attachment`, and is needed if there are images. With `images=False` each image
    becomes a short note. Reasoning is sent back only if it has its signature, since the API refuses any other.
    """
    system: list[str] = []
    request: list[dict[str, Any]] = []
    for entry in arrange(messages, read_attachment, images):
        if entry.role == "system":
            system += [part.text for part in entry.parts if isinstance(part, Text)]
            continue
        blocks = list(_blocks(entry.parts))
        while blocks and blocks[-1].get("type") in ("thinking", "redacted_thinking"):
            blocks.pop()  # The API refuses a message that ends in reasoning.
        _append(request, entry.role, blocks)
        _append(request, "user", [_result(result) for result in entry.results])

    if request and request[0]["role"] == "assistant":
        request.insert(0, {"role": "user", "content": [{"type": "text", "text": EARLIER_LEFT_OUT}]})
    if request and request[-1]["role"] == "assistant" and (last := request[-1]["content"][-1]).get("type") == "text":
        last["text"] = last["text"].rstrip()  # The model goes on from a final answer, which may not end in a space.
    return {"system": "\n\n".join(system), "messages": request}


def _append(request: list[dict[str, Any]], role: str, blocks: list[dict[str, Any]]) -> None:
    """Roles must alternate, and no message may be empty."""
    if request and request[-1]["role"] == role:
        request[-1]["content"] += blocks
    elif blocks:
        request.append({"role": role, "content": blocks})


def _result(result: Result) -> dict[str, Any]:
    block: dict[str, Any] = {"type": "tool_result", "tool_use_id": result.call_id}
    content = list(_blocks(result.parts))
    if result.is_error:
        return block | {"content": content or [{"type": "text", "text": NO_OUTPUT}], "is_error": True}
    return block | {"content": content} if content else block


def _blocks(parts: list[Part]) -> Iterator[dict[str, Any]]:
    for part in parts:
        match part:
            case Text(text):
                yield {"type": "text", "text": text}
            case Image(url):
                yield {"type": "image", "source": _image_source(url)}
            case Call(call_id, name, arguments):
                yield {"type": "tool_use", "id": call_id, "name": name, "input": _input(arguments)}
            case Other({"type": "reasoning", "text": str(text), "signature": str(signature)}) if signature:
                yield {"type": "thinking", "thinking": well_formed(text), "signature": signature}
            case Other({"anthropic": dict(value)} | {"format": "anthropic", "value": dict(value)}):
                yield _well_formed_object({key: each for key, each in value.items() if each is not None})


def _image_source(url: str) -> dict[str, str]:
    if inline := _DATA_URL.match(url):
        return {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    return {"type": "url", "url": url}


def _input(arguments: str) -> dict[str, Any]:
    """The API takes only an object. Other arguments, such as those of a call that was cut short, are sent as text."""
    with suppress(ValueError, jsontext.NestingError):
        jsontext.check_nesting(arguments.encode())
        value = jsontext.loads(arguments.encode())
        if isinstance(value, dict):
            return _well_formed_object(value)
    return {"arguments": arguments}


def _well_formed_object(value: dict[str, Any]) -> dict[str, Any]:
    """A copy that can be sent as UTF-8, however deep in it half of a surrogate pair lies."""
    return dict(json.loads(well_formed(json.dumps(value, ensure_ascii=False))))
