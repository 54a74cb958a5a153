"""The content of messages as lines of text.

Little of their shape is checked when they are stored, so whatever is not recognised is shown as its JSON.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from turnlog.cli.tables import counted
from turnlog.format import jsontext


class Passage(NamedTuple):
    heading: str
    body: list[str] | None = None


class Writing:
    """What one transcript needs throughout: how it is written, and the tool of each call, to name it at the result."""

    def __init__(self, brief: bool) -> None:
        self.brief = brief
        self.tool_names: dict[str, str] = {}


def folded(lines: list[str]) -> str:
    """What stands in place of lines that are left out."""
    return f"({counted(len(lines), 'line')} folded)"


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else jsontext.dumps(value).decode()


def details(value: Any) -> str:
    if not isinstance(value, dict):
        return text_of(value)
    return ", ".join(f"{key}={text_of(each)}" for key, each in value.items())


def blocks(content: Any, writing: Writing) -> Iterator[str]:
    if content is not None:
        for block in content if isinstance(content, list) else [content]:
            yield from _block(block, writing)


def _block(block: Any, writing: Writing) -> Iterator[str]:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            yield from lines_of(text)
        case {"type": "reasoning", "anthropic": value}:
            yield "[reasoning]" if writing.brief else text_of(value)
        case {"type": "reasoning", "text": str(text)}:
            yield from (
                [f"[reasoning] {folded(lines_of(text))}"] if writing.brief else _labelled("reasoning", lines_of(text))
            )
        case {"type": "tool-call", "id": call_id, "name": name, "arguments": arguments}:
            yield from _call(call_id, name, arguments, writing)
        case {"type": "image" | "file" as kind, "attachment": attachment}:
            yield f"[{kind}] {details(attachment)}"
        case {"type": "image", "url": str(url)}:
            yield f"[image] {url.partition(',')[0] if url.startswith('data:') else url}"
        case {"type": "opaque", "value": value}:
            yield text_of(value)
        case _:
            yield text_of(block)


def _call(call_id: Any, name: Any, arguments: Any, writing: Writing) -> Iterator[str]:
    writing.tool_names[text_of(call_id)] = text_of(name)
    return _labelled(f"call {text_of(name)} ({text_of(call_id)})", lines_of(text_of(arguments)))


def _labelled(label: str, lines: list[str]) -> Iterator[str]:
    yield f"[{label}]"
    yield from indented(lines)


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" if line else "" for line in lines)


def moment(milliseconds: int) -> str:
    try:
        return f"{datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=milliseconds):%Y-%m-%d %H:%M:%S} UTC"
    except OverflowError:
        return f"{milliseconds} ms after 1970"


def lines_of(text: str) -> list[str]:
    """Split only at line ends. `splitlines` would also swallow control characters, which are to be shown."""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")
