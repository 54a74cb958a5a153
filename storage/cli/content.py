"""The content of messages as lines of text.

Little of their shape is checked when they are stored, so whatever is not recognised is shown as its JSON.
`tool_names` gathers the tool of each call, to name it again at the result.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from turnlog.format import jsontext


class Passage(NamedTuple):
    heading: str
    body: list[str] | None = None


def member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else jsontext.dumps(value).decode()


def details(value: Any) -> str:
    if not isinstance(value, dict):
        return text_of(value)
    return ", ".join(f"{key}={text_of(each)}" for key, each in value.items())


def blocks(content: Any, tool_names: dict[str, str]) -> Iterator[str]:
    if content is not None:
        for block in content if isinstance(content, list) else [content]:
            yield from _block(block, tool_names)


def _block(block: Any, tool_names: dict[str, str]) -> Iterator[str]:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            yield from _lines(text)
        case {"type": "reasoning", "anthropic": value}:
            yield text_of(value)
        case {"type": "reasoning", "text": str(text)}:
            yield from _labelled("reasoning", _lines(text))
        case {"type": "tool-call", "id": call_id, "name": name, "arguments": arguments}:
            yield from _call(call_id, name, arguments, tool_names)
        case {"type": "image", "attachment": attachment}:
            yield f"[image] {details(attachment)}"
        case {"type": "image", "url": str(url)}:
            yield f"[image] {url.partition(',')[0] if url.startswith('data:') else url}"
        case {"type": "opaque", "value": value}:
            yield text_of(value)
        case _:
            yield text_of(block)


def _call(call_id: Any, name: Any, arguments: Any, tool_names: dict[str, str]) -> Iterator[str]:
    tool_names[text_of(call_id)] = text_of(name)
    return _labelled(f"call {text_of(name)} ({text_of(call_id)})", _lines(text_of(arguments)))


def _labelled(label: str, lines: list[str]) -> Iterator[str]:
    yield f"[{label}]"
    yield from (f"    {line}" if line else "" for line in lines)


def _lines(text: str) -> list[str]:
    """Split only at line ends. `splitlines` would also swallow control characters, which are to be shown."""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")
