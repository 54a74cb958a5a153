"""A transcript as a Markdown document to share. Text from a log is escaped or fenced, so it never becomes markup."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from turnlog.cli import output
from turnlog.cli.content import Writing, folded, lines_of, moment, text_of
from turnlog.conversation.build import UNKNOWN
from turnlog.conversation.transcript import is_from_person
from turnlog.format.shapes import member

# What is markup anywhere in a line, in CommonMark or on GitHub; and what is so only at the start of one.
_MARKUP = re.compile(r"[\\`*_\[\]<>&~|$#]|^[-+=:]|(?:(?<=\d)[.)](?=\s|$))")
_FENCE = re.compile(r" {0,3}(`{3,})[^`]*")


def document(title: str, messages: Iterable[Any], *, brief: bool = False) -> Iterator[str]:
    """The lines to print, which are safe for a terminal too."""
    writing = Writing(brief)
    yield f"# {_inline(title)}"
    for message in messages:
        parts = [_block(block, writing, is_output=message["role"] == "tool") for block in message["content"]]
        if message.get("incomplete"):
            parts.append(["*The answer is incomplete.*"])
        if any(parts) or message["role"] != "assistant":  # An answer may have only what its API alone can read.
            yield from ("", f"## {_heading(message, writing)}")
            yield from (line for part in parts if part for line in ("", *part))


def _heading(message: Any, writing: Writing) -> str:
    role, source = message["role"], message["source"]
    if role == "tool":
        name = _inline(writing.tool_names.get(message["toolCallId"], "a tool"))
        return f"{'Error from' if message.get('isError') else 'Result of'} {name}"
    if is_from_person(message):
        return f"User, {moment(message['time'])}"
    detail = source["model"] if role == "assistant" else source["kind"]
    return str(role).capitalize() + ("" if detail in (UNKNOWN, "system-prompt") else f" ({_inline(detail)})")


def _block(block: Any, writing: Writing, *, is_output: bool) -> list[str]:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            if is_output:
                return [f"*{folded(lines_of(text))}*"] if writing.brief else _fenced(lines_of(text))
            return _prose(text)
        case {"type": "reasoning", "text": str(text)}:
            if writing.brief or not text.strip():
                return []
            return ["> *Reasoning*", ">", *(f"> {line}" if line else ">" for line in _prose(text))]
        case {"type": "tool-call", "id": call_id, "name": name, "arguments": arguments}:
            writing.tool_names[text_of(call_id)] = text_of(name)
            return [f"Calls {_inline(text_of(name))}:", "", *_fenced(lines_of(text_of(arguments)))]
    # Nothing is linked, so that opening the document fetches nothing.
    name = member(block, "attachment", "name") or member(block, "value", "type")
    kind = _inline(text_of(member(block, "type") or "content"))
    return [f"*(Not shown: {kind}{f', {_inline(text_of(name))}' if name else ''})*"]


def _prose(text: str) -> list[str]:
    """Paragraphs that keep their line breaks. Fenced code stays code, between fences of our own."""
    parts: list[list[str]] = []
    paragraph: list[str] = []
    lines = iter([*lines_of(text), ""])
    for line in lines:
        opening = _FENCE.fullmatch(line)
        if line.strip(" \t") and not opening:
            paragraph.append(_inline(line.expandtabs(4).rstrip(" ")))
            continue
        if paragraph:
            parts.append([*(f"{each}  " for each in paragraph[:-1]), paragraph[-1]])
            paragraph = []
        if opening:
            parts.append(_fenced(list(_code(lines, opening[1]))))
    return [line for part in parts for line in ("", *part)][1:]


def _code(lines: Iterator[str], fence: str) -> Iterator[str]:
    for line in lines:
        if line.strip().startswith(fence) and not line.strip().strip("`"):
            return
        yield line


def _fenced(lines: list[str]) -> list[str]:
    lines = [output.escaped(line, keep_tabs=True) for line in lines]
    longest = max((len(run) for line in lines for run in re.findall("`+", line)), default=0)
    fence = "`" * max(longest + 1, 3)
    return [fence, *lines, fence]


def _inline(text: str) -> str:
    """One line of plain text. Its indent is kept in spaces that Markdown does not take for a block of code."""
    text = output.escaped(text)
    words = text.lstrip(" ")
    return "&nbsp;" * (len(text) - len(words)) + _MARKUP.sub(r"\\\g<0>", words)
