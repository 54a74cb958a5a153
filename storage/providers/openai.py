"""Messages for OpenAI's Chat Completions API, and for the many servers that speak its protocol."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from turnlog.conversation.native import OPENAI
from turnlog.conversation.signatures import count_outdated
from turnlog.format.shapes import member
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
    well_formed,
    well_formed_copy,
)
from turnlog.providers.families import Family

IMAGE_FOLLOWS = "[An image, which is in the next user message.]"
NO_ANSWER = "[No answer was given here.]"


def to_openai(
    messages: Iterable[Mapping[str, Any]],
    read_attachment: ReadAttachment | None = None,
    *,
    model: str | None = None,
    images: bool = True,
    thinking: bool = True,
) -> list[Any]:
    """The `messages` of a Chat Completions request. Each answer of that API goes back as it came.

    `read_attachment` is `store.read_attachment`, and is needed if there are images. With `images=False` each image
    becomes a short note. `model` is the model that will be asked, by default the one that gave the latest answer.
    Pass `thinking=False` to leave out signed reasoning after a change that the messages do not show, as of the tools.
    """
    messages = list(messages)
    family = family_for(messages, model)
    outdated = count_outdated(messages) if family.signs_history else 0
    entries = arrange(
        messages,
        OPENAI,
        family,
        read_attachment,
        lambda _: images,
        unsigned_until=outdated if thinking else len(messages),
    )
    request: list[Any] = []
    for entry in entries:
        if entry.role == "assistant":
            request += _answer(entry, family)
            request += _results(entry.results)
        elif content := _content(entry.parts, with_marks=family.vendor == "claude"):
            request.append({"role": entry.role, "content": content})
    add_missing_user(request, family)
    return _in_strict_order(request, family) if family.later_system == "user" else request


def _answer(entry: Entry, family: Family) -> Iterator[dict[str, Any]]:
    calls = [_call(part) for part in entry.parts if isinstance(part, Call)]
    text = joined(entry.parts)
    if not (text or calls or (entry.is_own and any(native.get("images") for native in entry.natives))):
        return  # Servers refuse an answer that has nothing but reasoning.
    members: dict[str, Any] = {}
    for part in entry.parts:
        if isinstance(part, (Text, Other)) and part.native:
            _gather(members, part.native)
    for native in entry.natives:
        _gather(members, native)
    given = members.pop("content", None)  # The server's own form of it, if that was a list or blank.
    content = _content_list(entry.parts) if isinstance(given, list) else text or given
    if members and isinstance(expiry := member(members, "audio", "expires_at"), int | float) and expiry < time.time():
        del members["audio"]  # The server has forgotten it, and would refuse its id.
    if family.reasoning_member and not members.keys() & {family.reasoning_member, "reasoning"}:
        thoughts = [str(part.block.get("text", "")) for part in entry.parts if isinstance(part, Other)]
        if calls or thoughts:
            members[family.reasoning_member] = well_formed("\n\n".join(filter(None, thoughts)))
    if family.stand_in_signature and calls and not (entry.is_own or members.get("reasoning_details")):
        calls[0].setdefault("extra_content", {"google": {"thought_signature": family.stand_in_signature}})
    message = {"role": "assistant", "content": content, **members}
    if calls:
        message["tool_calls"] = calls
    yield message


def _content_list(parts: list[Part]) -> list[Any]:
    content: list[Any] = []
    for part in parts:
        if isinstance(part, Text | Other):
            content += part.native.get(
                "content", [{"type": "text", "text": part.text}] if isinstance(part, Text) else []
            )
    return content


def _gather(members: dict[str, Any], more: dict[str, Any]) -> None:
    """Answers in a row are sent as one, which has the texts and the lists of them all."""
    for name, value in more.items():
        earlier = members.get(name)
        if earlier and isinstance(value, str | list) and type(earlier) is type(value):
            value = _concatenated(earlier, value)
        members[name] = value


def _call(call: Call) -> dict[str, Any]:
    if not call.native:
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    if "custom" in call.native:
        kind, inner = "custom", {"name": call.name, "input": json.loads(call.arguments).get("input")}
    else:
        kind, inner = "function", {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": kind, **call.native, kind: call.native.get(kind, {}) | inner}


def _results(results: list[Result]) -> Iterator[dict[str, Any]]:
    """A tool message holds only text, and has no flag for failure. So images follow in a user message."""
    images: list[Part] = []
    for result in results:
        texts = [FAILED] if result.is_error else []
        for part in result.parts:
            if isinstance(part, Text):
                texts.append(part.text)
            elif isinstance(part, Image):
                images += [Text(f"[From the result of {result.call.id}:]"), part]
                texts.append(IMAGE_FOLLOWS)
        yield {"role": "tool", "tool_call_id": result.call.id, "content": "\n".join(texts)}
    if images:
        yield {"role": "user", "content": _content(images)}


def _content(parts: list[Part], *, with_marks: bool = False) -> str | list[dict[str, Any]]:
    """Plain text unless there is an image or a mark for Claude's cache, since every server takes that."""
    content: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, Text):
            content.append({"type": "text", "text": part.text})
            if with_marks and part.block.get("cache_control"):
                content[-1]["cache_control"] = well_formed_copy(part.block["cache_control"])
        elif isinstance(part, Image):
            content.append({"type": "image_url", "image_url": {"url": part.url}})
    return joined(parts) if all(each.keys() == {"type", "text"} for each in content) else content


def _in_strict_order(request: list[Any], family: Family) -> list[Any]:
    """For a chat template that takes one system message, and perhaps only roles that alternate."""
    ordered: list[Any] = []
    for message in request:
        previous, role = ordered[-1]["role"] if ordered else None, message["role"]
        if role == previous == "system" or (family.alternates and role == previous != "tool"):
            earlier = ordered.pop()
            message = earlier | message | {"content": _concatenated(earlier["content"], message["content"])}
        elif family.alternates and (previous, role) == ("tool", "user"):
            ordered.append({"role": "assistant", "content": NO_ANSWER})
        ordered.append(message)
    return ordered


def _concatenated(*contents: Any) -> Any:
    contents = tuple(filter(None, contents))
    if all(isinstance(each, str) for each in contents):
        return "\n\n".join(contents)
    lists = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
    return [part for parts in lists for part in parts]
