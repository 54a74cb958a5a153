"""Arranging messages in the way that both APIs require, before each is given its own spelling.

A log allows more than an API does: a result may come late or never, ids may repeat, and blocks may be of any type.
`docs/providers.md` states each rule that is applied here.
"""

import base64
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from turnlog.format import jsontext
from turnlog.format.errors import ConfigError, InvalidEventError
from turnlog.format.shapes import member, objects_in

# Gives the bytes of an image block. It is `store.read_attachment`.
ReadAttachment = Callable[[Any], bytes]

IMAGE_LEFT_OUT = "[An image is left out here.]"
NO_RESULT = "No result was recorded for this call."
RESULT_WITHOUT_CALL = "[The result of an earlier tool call:]"

# The strictest of the two APIs' limits.
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_NAME = 64
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class Text:
    text: str


@dataclass
class Image:
    url: str  # A `data:` URL if the bytes are ours.


@dataclass
class Call:
    id: str  # Valid for both APIs, and unique in the request.
    name: str
    arguments: str


@dataclass
class Other:
    """Reasoning or an opaque block, which a converter sends only if its API takes it back."""

    block: Mapping[str, Any]


Part = Text | Image | Call | Other


@dataclass
class Result:
    call_id: str
    parts: list[Part]
    is_error: bool


@dataclass
class Entry:
    """A system or user message, or an answer together with the results of all its calls."""

    role: Literal["system", "user", "assistant"]
    parts: list[Part] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)


def arrange(messages: Iterable[Mapping[str, Any]], read_attachment: ReadAttachment | None, images: bool) -> list[Entry]:
    """The messages as entries in which every call has exactly one result."""
    arranger = _Arranger(read_attachment, images)
    for message in messages:
        arranger.add(message)
    return arranger.finish()


def well_formed(text: str) -> str:
    """The text with U+FFFD for each half of a surrogate pair, which UTF-8 cannot hold. A cut stream can leave one."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if _SURROGATE.search(text) else text


def _require_message(message: Any) -> None:
    """A caller may add a message of their own. One in an API's shape must not be left out, or sent in another role."""
    match message:
        case {"role": "system" | "developer" | "user" | "assistant", "content": list()}:
            return
        case {"role": "tool", "content": list(), "toolCallId": _}:
            return
    raise InvalidEventError(
        f"{jsontext.quote(message)} does not have the shape of a session's message",
        hint="Pass what store.messages gives, and add messages in an API's own shape to the result",
    )


class _Arranger:
    def __init__(self, read_attachment: ReadAttachment | None, images: bool) -> None:
        self._read_attachment, self._images = read_attachment, images
        self._entries: list[Entry] = []
        self._previous_role: str | None = None
        self._awaited: dict[str, tuple[Entry, Call]] = {}  # By the call's id in the log.
        self._used_ids: set[str] = set()

    def add(self, message: Mapping[str, Any]) -> None:
        _require_message(message)
        role, blocks = message["role"], objects_in(message["content"])
        if role == "assistant":
            self._add_answer(blocks)
        elif role == "tool":
            self._add_result(message["toolCallId"], blocks, message.get("isError") is True)
        elif role == "user":
            self._entries.append(Entry("user", list(self._parts(blocks, self._images))))
        else:
            self._entries.append(Entry("system", list(self._parts(blocks, takes_images=False))))
        self._previous_role = role

    def finish(self) -> list[Entry]:
        for entry in self._entries:
            answered = {result.call_id for result in entry.results}
            unanswered = [part for part in entry.parts if isinstance(part, Call) and part.id not in answered]
            entry.results += [Result(call.id, [Text(NO_RESULT)], is_error=True) for call in unanswered]
        return self._entries

    def _add_answer(self, blocks: list[dict[str, Any]]) -> None:
        if self._previous_role != "assistant":  # Parallel calls may each be a message, but must be sent as one.
            self._entries.append(Entry("assistant"))
        entry = self._entries[-1]
        for block in blocks:
            if block.get("type") == "tool-call":
                call = self._call(block)
                entry.parts.append(call)
                self._awaited[str(block.get("id"))] = entry, call
            elif block.get("type") == "reasoning":
                entry.parts.append(Other(block))
            else:
                entry.parts += self._parts([block], takes_images=False)

    def _add_result(self, call_id: str, blocks: list[dict[str, Any]], is_error: bool) -> None:
        parts = list(self._parts(blocks, self._images))
        if call_id in self._awaited:
            entry, call = self._awaited.pop(call_id)
            entry.results.append(Result(call.id, parts, is_error))
        else:
            self._entries.append(Entry("user", [Text(RESULT_WITHOUT_CALL), *parts]))

    def _call(self, block: dict[str, Any]) -> Call:
        call_id = str(block.get("id"))
        # The new id depends only on what came before, so a provider's cache of the earlier requests stays valid.
        while not _CALL_ID.fullmatch(call_id) or call_id in self._used_ids:
            seed = f"{len(self._used_ids)} {call_id!a}"
            call_id = "call_" + hashlib.sha256(seed.encode()).hexdigest()[:24]
        self._used_ids.add(call_id)
        name = _NOT_IN_A_NAME.sub("_", str(block.get("name") or "unknown"))[:_LONGEST_NAME]
        arguments = block.get("arguments", "")
        text = arguments if isinstance(arguments, str) else jsontext.dumps(arguments).decode()
        return Call(call_id, name, well_formed(text) if text.strip() else "{}")

    def _parts(self, blocks: list[dict[str, Any]], takes_images: bool) -> Iterator[Part]:
        for block in blocks:
            match block:
                case {"type": "text", "text": str(text)} if text.strip():
                    yield Text(well_formed(text))
                case {"type": "image"}:
                    is_sent = takes_images and block.get("offloaded") is not True
                    yield self._image(block) if is_sent else Text(IMAGE_LEFT_OUT)
                case {"type": "file"}:
                    yield Text(well_formed(f"[Attached file: {member(block, 'attachment', 'name')}]"))
                case {"type": "opaque"}:
                    yield Other(block)

    def _image(self, block: dict[str, Any]) -> Part:
        match block:
            case {"url": str(url)}:
                return Image(url)
            case {"attachment": {"attachmentId": str(), "mediaType": str(media_type)}}:
                if self._read_attachment is None:
                    raise ConfigError(
                        "the messages have an image, and its bytes are in the store",
                        hint="Pass store.read_attachment after the messages, or images=False to leave images out",
                    )
                return Image(f"data:{media_type};base64,{base64.b64encode(self._read_attachment(block)).decode()}")
        return Text(IMAGE_LEFT_OUT)
