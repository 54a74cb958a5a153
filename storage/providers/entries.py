"""Arranging messages in the way that all APIs require, before each is given its own spelling.

A log allows more than an API does: a result may come late or never, ids may repeat, and blocks may be of any type.
`docs/providers.md` states each rule that is applied here.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal

import msgspec

from turnlog.conversation.build import UNKNOWN
from turnlog.conversation.images import data_url
from turnlog.conversation.native import ANTHROPIC, INTEGER, OPENAI, RESPONSES, native_of
from turnlog.conversation.signatures import unsigned
from turnlog.format import jsontext
from turnlog.format.errors import ConfigError, InvalidEventError
from turnlog.format.shapes import member, objects_in
from turnlog.providers.families import PLAIN_ID, Family, family_of

# Gives the bytes of an image block. It is `store.read_attachment`.
ReadAttachment = Callable[[Any], bytes]

EARLIER_LEFT_OUT = "[Earlier messages are left out.]"
FAILED = "The tool call failed."
IMAGE_LEFT_OUT = "[An image is left out here.]"
NO_RESULT = "No result was recorded for this call."
RESULT_WITHOUT_CALL = "[The result of an earlier tool call:]"

_API_TYPES = (
    *("tool_use", "tool_result", "thinking", "redacted_thinking"),
    *("image_url", "input_text", "input_image", "input_file", "input_audio", "output_text"),
)
_DIGITS = re.compile("-?[0-9]{1,4000}")
_OUR_CALL_ID = "[A-Za-z0-9]{9}"
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_NAME = 64


# A request makes thousands of these. They form no cycles, so the garbage collector need not follow them.
class Text(msgspec.Struct, gc=False):
    text: str  # It is blank only in an answer.
    block: Mapping[str, Any] = {}  # As stored, if the model may read the rest of it.
    native: dict[str, Any] = {}  # Its form in the API that is asked.


class Image(msgspec.Struct, gc=False):
    url: str  # A `data:` URL if the bytes are ours.
    block: Mapping[str, Any]


class Call(msgspec.Struct, gc=False):
    id: str  # Valid for the model, and unique in the request.
    name: str
    arguments: str  # The JSON text of an object.
    native: dict[str, Any]


class Other(msgspec.Struct, gc=False):
    """Reasoning or an opaque block that the model can read. A converter sends it only if its API takes it back."""

    block: Mapping[str, Any]
    native: dict[str, Any]


Part = Text | Image | Call | Other


class Result(msgspec.Struct, gc=False):
    call: Call
    parts: list[Part]
    is_error: bool


class Entry(msgspec.Struct, gc=False):
    """A system or user message, or an answer together with the results of all its calls."""

    role: Literal["system", "user", "assistant"]
    parts: list[Part] = []
    results: list[Result] = []
    natives: list[dict[str, Any]] = []  # For each answer, its members that belong to no part.
    is_own: bool = False  # Whether this API and this vendor gave it.


def family_for(messages: Sequence[Mapping[str, Any]], model: str | None) -> Family:
    """The family of the model that will be asked. If that is not listed, the family of the latest answer."""
    for message in messages:
        _require_message(message)
    if (family := family_of(model or "")).names:
        return family
    family = family_of(next(filter(None, map(model_of, reversed(messages))), ""))
    # The ids that turnlog makes are renamed only for a model that the caller has named.
    return family._replace(call_id=f"{family.call_id}|{_OUR_CALL_ID}")


def arrange(
    messages: Sequence[Mapping[str, Any]],
    api: str,
    family: Family,
    read_attachment: ReadAttachment | None,
    takes_image: Callable[[Mapping[str, Any]], bool],
    *,
    unsigned_until: int = 0,
) -> list[Entry]:
    """The messages as entries in which every call has exactly one result."""
    arranger = _Arranger(api, family, read_attachment, takes_image)
    for position, message in enumerate(messages):
        arranger.add(unsigned(message) if position < unsigned_until else message)
    return arranger.finish()


def add_missing_user(request: list[Any], family: Family) -> None:
    """Begin a Chat Completions or Responses request with a note from the user, if the model needs one."""
    opening = list(takewhile(lambda item: item.get("role") != "user", request))
    answers = [index for index, item in enumerate(opening) if item.get("role") != "system"]
    if answers and (
        family.alternates
        or (family.needs_user == "anywhere" and len(opening) == len(request))
        or (family.needs_user == "before a call" and any("tool_calls" in it or "call_id" in it for it in opening))
    ):
        request.insert(answers[0], {"role": "user", "content": EARLIER_LEFT_OUT})


def well_formed(text: str) -> str:
    """The text with U+FFFD for each half of a surrogate pair, which UTF-8 cannot hold. A cut stream can leave one."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def well_formed_copy(value: Any) -> Any:
    """A copy of a stored value that can be sent: its texts are `well_formed`, and its long integers numbers again."""
    if isinstance(value, dict):
        if value.keys() == {INTEGER} and _DIGITS.fullmatch(str(value[INTEGER])):
            return int(value[INTEGER])
        return {well_formed_copy(key): well_formed_copy(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(well_formed_copy, value))
    if isinstance(value, float) and not math.isfinite(value):  # As from 1e999. The clients refuse to encode it.
        return None
    return well_formed(value) if isinstance(value, str) else value


def texts_in(parts: Iterable[Part]) -> list[str]:
    """The texts that are not blank."""
    return [part.text for part in parts if isinstance(part, Text) and not part.text.isspace()]


def joined(parts: Iterable[Part]) -> str:
    """The parts' text as one. A cited answer comes in pieces of sentences, but other texts are paragraphs."""
    texts = [part for part in parts if isinstance(part, Text)]
    if len(texts) == 1:
        return "" if texts[0].text.isspace() else texts[0].text
    if any("citations" in part.block or part.text.isspace() for part in texts):
        return "".join(part.text for part in texts) if texts_in(texts) else ""
    return "\n\n".join([part.text for part in texts])


def model_of(message: Any) -> str | None:
    """The model that gave an answer, if it is known."""
    model = member(message, "source", "model")
    return model if isinstance(model, str) and model not in ("", UNKNOWN) else None


def _object_text(arguments: Any) -> str:
    """Servers parse the arguments of earlier calls. What is no object, as in a cut-off call, is put in one."""
    text = well_formed(arguments if isinstance(arguments, str) else jsontext.dumps(arguments).decode())
    if not text.strip():
        return "{}"
    try:
        jsontext.check_nesting(encoded := text.encode())
        is_object = isinstance(jsontext.loads(encoded), dict)
    except (ValueError, jsontext.NestingError):
        is_object = False
    return text if is_object else json.dumps({"arguments": text}, ensure_ascii=False)


def _require_message(message: Any) -> None:
    """A caller may add a message of their own. One in an API's shape must not be left out, or sent in another role."""
    if isinstance(message, (dict, Mapping)) and isinstance(message.get("content"), list):
        role = message.get("role")
        has_role = role in ("assistant", "user", "system", "developer") or (role == "tool" and "toolCallId" in message)
        if has_role and ("source" in message or not _has_parts_of_an_api(message)):
            return
    raise InvalidEventError(
        f"{jsontext.quote(message)} does not have the shape of a session's message",
        hint="Pass what store.messages gives, and add messages in an API's own shape to the result",
    )


def _has_parts_of_an_api(message: Mapping[str, Any]) -> bool:
    blocks = objects_in(message["content"])
    return bool(message.get("tool_calls")) or any(it.get("type") in _API_TYPES or "source" in it for it in blocks)


class _Arranger:
    def __init__(
        self,
        api: str,
        family: Family,
        read_attachment: ReadAttachment | None,
        takes_image: Callable[[Mapping[str, Any]], bool],
    ) -> None:
        self._api, self._family, self._read_attachment, self._takes_image = api, family, read_attachment, takes_image
        ids = Family(ANTHROPIC, "", PLAIN_ID) if api == ANTHROPIC else family
        self._call_id, self._new_call_id = re.compile(ids.call_id), ids.new_call_id
        self._entries: list[Entry] = []
        self._previous_role: str | None = None
        self._has_begun = False  # Whether a message other than a system message has come.
        self._awaited: dict[str, tuple[Entry, list[Call]]] = {}  # By the calls' id in the log.
        self._unanswered: dict[str, tuple[Entry, Call]] = {}  # By the call's id in the request.
        self._places: dict[str, int] = {}  # Of all calls, by their id in the request.

    def add(self, message: Mapping[str, Any]) -> None:
        role, blocks = message["role"], objects_in(message["content"])
        if role == "assistant":
            self._add_answer(message, blocks)
        elif role == "tool":
            self._add_result(message["toolCallId"], self._parts(blocks), message.get("isError") is True)
        elif role == "user":
            self._entries.append(Entry("user", self._parts(blocks)))
        else:
            as_user = self._has_begun and self._family.later_system == "user"
            self._entries.append(Entry("user" if as_user else "system", self._parts(blocks, images=False)))
        self._previous_role = role
        self._has_begun |= role not in ("system", "developer")

    def finish(self) -> list[Entry]:
        for entry, call in self._unanswered.values():
            entry.results.append(Result(call, [Text(NO_RESULT)], is_error=True))
        # Gemini and many chat templates pair results with calls by position. Claude goes by id, and signs the order.
        if self._api != ANTHROPIC and self._family.vendor != "claude":
            for entry in self._entries:
                if len(entry.results) > 1:
                    entry.results.sort(key=lambda result: self._places[result.call.id])
        return self._entries

    def _add_answer(self, message: Mapping[str, Any], blocks: list[dict[str, Any]]) -> None:
        # Parallel calls may each be a message, but must be sent as one. And some servers refuse two answers in a row.
        if self._previous_role != "assistant" or self._must_stay_apart(message):
            self._entries.append(Entry("assistant"))
        entry, model = self._entries[-1], model_of(message)
        source = message["source"] if isinstance(message.get("source"), dict) else {}
        is_readable = model is None or family_of(model).vendor == self._family.vendor
        entry.is_own = is_readable and model is not None and source.get("api") == self._api
        if is_readable and "native" in source:
            entry.natives.append(self._native(source))
        for block in blocks:  # A `match` would take twice as long, here and in `_parts`.
            kind, native = block.get("type"), self._native(block) if is_readable and "native" in block else {}
            if kind == "tool-call":
                self._add_call(entry, block, native)
            elif kind == "text" and (text := block.get("text")) and isinstance(text, str):
                shown = block if is_readable else {"citations": []} if "citations" in block else {}
                entry.parts.append(Text(well_formed(text), shown, native))
            elif kind in ("reasoning", "opaque"):
                entry.parts += [Other(block, native)] if is_readable else []
            else:
                entry.parts += self._parts([block], images=False)

    def _must_stay_apart(self, answer: Mapping[str, Any]) -> bool:
        """Whether joining this answer to the last would put reasoning in a place that its API refuses."""
        parts = self._entries[-1].parts
        if any(isinstance(part, Call) for part in parts):
            return False
        if self._api == RESPONSES:  # Reasoning that was cut off would stand before another answer's item.
            return any(isinstance(part, Other) for part in parts[-1:])
        # Signed reasoning would move before text that it covers.
        return member(answer, "source", "api") == self._api == OPENAI and self._family.signs_history

    def _native(self, block: Mapping[str, Any]) -> dict[str, Any]:
        return dict(well_formed_copy(native_of(block, self._api)))

    def _add_call(self, entry: Entry, block: dict[str, Any], native: dict[str, Any]) -> None:
        """A server takes its own ids back, whatever it demands of other models' ids."""
        stored_id = str(block.get("id"))
        call_id = well_formed(stored_id)
        name = _NOT_IN_A_NAME.sub("_", str(block.get("name") or UNKNOWN))[:_LONGEST_NAME]
        # The new id depends only on what came before, so a provider's cache of the earlier requests stays valid.
        number = count = len(self._places)
        while call_id in self._places or not (entry.is_own or self._call_id.fullmatch(call_id)):
            digest = hashlib.sha256(f"{count} {call_id!a}".encode()).hexdigest()
            call_id, number = self._new_call_id.format(hash=digest, name=name, number=number), number + 1
        self._places[call_id] = count
        call = Call(call_id, name, _object_text(block.get("arguments", "")), native)
        entry.parts.append(call)
        self._unanswered[call_id] = entry, call
        if stored_id in self._awaited and self._awaited[stored_id][0] is entry:
            self._awaited[stored_id][1].append(call)  # Parallel calls that share an id get their results in order.
        else:
            self._awaited[stored_id] = entry, [call]

    def _add_result(self, call_id: str, parts: list[Part], is_error: bool) -> None:
        entry, calls = self._awaited.get(call_id, (None, []))
        if entry and calls:
            del self._unanswered[calls[0].id]
            entry.results.append(Result(calls.pop(0), parts, is_error))
        else:
            self._entries.append(Entry("user", [Text(RESULT_WITHOUT_CALL), *parts]))

    def _parts(self, blocks: list[dict[str, Any]], *, images: bool = True) -> list[Part]:
        parts: list[Part] = []
        for block in blocks:
            kind = block.get("type")
            if kind == "text" and isinstance(text := block.get("text"), str) and text and not text.isspace():
                parts.append(Text(well_formed(text), block))
            elif kind == "image":
                is_sent = images and block.get("offloaded") is not True and self._takes_image(block)
                parts.append(self._image(block) if is_sent else Text(IMAGE_LEFT_OUT))
            elif kind == "file":
                parts.append(Text(well_formed(f"[Attached file: {member(block, 'attachment', 'name')}]")))
            elif kind == "opaque" and self._api != ANTHROPIC and member(block, "value", "type") == "document":
                parts.append(Text(well_formed(f"[Attached file: {member(block, 'value', 'title') or 'document'}]")))
            elif kind == "opaque":
                parts.append(Other(block, self._native(block)))
        return parts

    def _image(self, block: dict[str, Any]) -> Part:
        match block:
            case {"url": str(url)}:
                return Image(url, block)
            case {"attachment": {"attachmentId": str(), "mediaType": str(media_type)}}:
                if (read := self._read_attachment) is None:
                    raise ConfigError(
                        "the messages have an image, and its bytes are in the store",
                        hint="Pass store.read_attachment after the messages, or images=False to leave images out",
                    )
                return Image(data_url(read(block), media_type), block)
        return Text(IMAGE_LEFT_OUT)
