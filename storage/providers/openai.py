"""Messages for OpenAI's Chat Completions API, and for the many servers that speak its protocol."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from turnlog.providers.entries import Call, Entry, Image, Part, ReadAttachment, Result, Text, arrange

FAILED = "The tool call failed."
IMAGE_FOLLOWS = "[An image, which is in the next user message.]"


def to_openai(
    messages: Iterable[Mapping[str, Any]], read_attachment: ReadAttachment | None = None, *, images: bool = True
) -> list[Any]:
    """The `messages` of a Chat Completions request.

    `read_attachment` is `store.read_attachment`, and is needed if there are images. With `images=False` each image
    becomes a short note, for a model that takes only text. Reasoning is left out, since this API takes none back.
    """
    request: list[Any] = []
    for entry in arrange(messages, read_attachment, images):
        if entry.role == "assistant":
            request += _answer(entry)
            request += _results(entry.results)
        elif content := _content(entry.parts):
            request.append({"role": entry.role, "content": content})
    return request


def _answer(entry: Entry) -> Iterator[dict[str, Any]]:
    calls = [
        {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}
        for part in entry.parts
        if isinstance(part, Call)
    ]
    content = _content(entry.parts)
    if calls:
        yield {"role": "assistant", "content": content or None, "tool_calls": calls}
    elif content:
        yield {"role": "assistant", "content": content}


def _results(results: list[Result]) -> Iterator[dict[str, Any]]:
    """A tool message holds only text, and has no flag for failure. So images follow in a user message."""
    images: list[Part] = []
    for result in results:
        texts: list[Part] = [Text(FAILED)] if result.is_error else []
        for part in result.parts:
            if isinstance(part, Image):
                images += [Text(f"[From the result of {result.call_id}:]"), part]
            texts.append(Text(IMAGE_FOLLOWS) if isinstance(part, Image) else part)
        content = "\n".join(part.text for part in texts if isinstance(part, Text))
        yield {"role": "tool", "tool_call_id": result.call_id, "content": content}
    if images:
        yield {"role": "user", "content": _content(images)}


def _content(parts: list[Part]) -> str | list[dict[str, Any]]:
    """Plain text where there is just one, since every server takes that."""
    content: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, Text):
            content.append({"type": "text", "text": part.text})
        elif isinstance(part, Image):
            content.append({"type": "image_url", "image_url": {"url": part.url}})
    return str(content[0]["text"]) if len(content) == 1 and "text" in content[0] else content
