"""Messages for Anthropic's Messages API."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from turnlog.conversation.content import IMAGE_TYPES
from turnlog.conversation.native import ANTHROPIC, other_members
from turnlog.conversation.signatures import count_outdated, is_signed
from turnlog.format.shapes import is_count, member, objects_in
from turnlog.providers.entries import (
    EARLIER_LEFT_OUT,
    FAILED,
    Call,
    Image,
    Other,
    Part,
    ReadAttachment,
    Result,
    Text,
    arrange,
    family_for,
    model_of,
    well_formed,
    well_formed_copy,
)
from turnlog.providers.families import Family, family_of

_Json = dict[str, Any]

_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")
_THINKING = ("thinking", "redacted_thinking")
_MOST_CACHE_MARKS = 4
_MOST_IMAGE_BYTES = 5 * 2**20 * 3 // 4  # 5 MiB as base64.
_MOST_BYTES_OF_ALL_IMAGES = 28 * 10**6 * 3 // 4  # A whole request may have 32 MB.
_LONGEST_SIDE, _FEW_IMAGES, _LONGEST_SIDE_OF_MANY, _MOST_IMAGES = 8000, 20, 2000, 100


def to_anthropic(
    messages: Iterable[Mapping[str, Any]],
    read_attachment: ReadAttachment | None = None,
    *,
    model: str | None = None,
    images: bool = True,
    thinking: bool = True,
) -> dict[str, Any]:
    """`{"system": …, "messages": …}` for a Messages request, as in `client.messages.create(**request, …)`.

    Reasoning is sent back as long as its signature holds. The options are those of `to_openai`.
    """
    messages = list(messages)
    family = family_for(messages, model)
    sent, outdated = _images_to_send(messages) if images else (set(), 0)
    if not thinking:
        outdated = len(messages)
    elif family.signs_history or not family.names:
        outdated = max(outdated, count_outdated(messages), _count_outdated_by_system(messages, family))
    else:
        outdated = 0
    entries = arrange(messages, ANTHROPIC, family, read_attachment, lambda it: id(it) in sent, unsigned_until=outdated)

    system: list[_Json] = []
    request: list[_Json] = []
    for entry in entries:
        blocks = _without_declined(_blocks(entry.parts))
        if family.vendor == "claude" or not family.names:  # Other vendors may sign nothing, and still want it back.
            blocks = [block for block in blocks if block["type"] != "thinking" or block.get("signature")]
        if entry.role == "system" and not (family.later_system == "system" and request):
            system += [block for block in blocks if block.get("type") == "text"]
        else:
            request.append({"role": entry.role, "content": blocks})
            if entry.results:
                request.append({"role": "user", "content": [_result(it, _blocks(it.parts)) for it in entry.results]})

    request = _from_last_compaction(request)
    _drop_open_server_calls(request)
    request = _alternating(request)
    blocks = system + [block for message in request for block in message["content"]]
    _drop_what_is_refused(blocks)
    if request and request[0]["role"] == "assistant" and not _is_signed_compaction(request[0]["content"][0]):
        request.insert(0, {"role": "user", "content": [{"type": "text", "text": EARLIER_LEFT_OUT}]})
    if request and request[-1]["role"] == "assistant" and (last := request[-1]["content"][-1]).get("type") == "text":
        last["text"] = last["text"].rstrip()  # The model goes on from a final answer, which may not end in a space.
    has_mark = any("cache_control" in block for block in system)
    return {"system": system if has_mark else "\n\n".join(block["text"] for block in system), "messages": request}


def _images_to_send(messages: list[Mapping[str, Any]]) -> tuple[set[int], int]:
    """The `id` of each image block within the API's limits, and the position at which a later image pushed one out."""
    sent: list[tuple[int, int, int]] = []  # Each with its longest side and its size.
    changed_until = 0
    for position, message in enumerate(messages):
        for block in objects_in(member(message, "content")):
            if block.get("type") != "image" or block.get("offloaded") is True:
                continue
            *sides, size = (member(block, "attachment", key) for key in ("width", "height", "bytes"))
            side = max(filter(is_count, sides), default=0)
            size = size if is_count(size) else len(str(block.get("url"))) * 3 // 4
            inline = _DATA_URL.match(str(block.get("url")))
            if side > _LONGEST_SIDE or size > _MOST_IMAGE_BYTES or (inline and inline[1] not in IMAGE_TYPES):
                continue
            sent.append((id(block), side, size))
            # The oldest give way, since the model is most likely to be asked about the newest.
            while _are_too_many(sent):
                del sent[0]
                changed_until = position
    return {key for key, _, _ in sent}, changed_until


def _are_too_many(images: list[tuple[int, int, int]]) -> bool:
    _, sides, sizes = zip(*images, strict=True)
    most = _FEW_IMAGES if max(sides) > _LONGEST_SIDE_OF_MANY else _MOST_IMAGES
    return len(images) > most or sum(sizes) > _MOST_BYTES_OF_ALL_IMAGES


def _count_outdated_by_system(messages: list[Mapping[str, Any]], family: Family) -> int:
    """As `count_outdated`, for later system messages. Some models take one in its place, and others in `system`."""
    count, has_later = 0, False
    for position, message in enumerate(messages[1:], 2):
        if message["role"] in ("system", "developer") and any(it.get("text") for it in objects_in(message["content"])):
            count, has_later = count if family.later_system == "system" else position, True
        elif has_later and is_signed(message) and (model := model_of(message)):
            count = count if family_of(model).later_system == family.later_system else position
    return count


def _without_declined(blocks: list[_Json]) -> list[_Json]:
    """Before a fallback to another model, only text and the finished calls of server tools may come back."""
    end = max((index for index, block in enumerate(blocks) if block.get("type") == "fallback"), default=0)
    closed = [block.get("tool_use_id") for block in blocks]
    declined = (*_THINKING, "connector_text")
    return [
        block
        for block in blocks[:end]
        if block["type"] not in declined and (not _is_server_call(block) or block.get("id") in closed)
    ] + blocks[end:]


def _is_server_call(block: _Json) -> bool:
    return str(block.get("type")).endswith("_tool_use")


def _from_last_compaction(request: list[_Json]) -> list[_Json]:
    """A signed compaction block stands for all that came before it."""
    for index, message in reversed(list(enumerate(request))):
        for at, block in enumerate(message["content"]):
            if _is_signed_compaction(block):
                instructions = [each for each in request[:index] if each["role"] == "system"]
                return [message | {"content": message["content"][at:]}, *instructions, *request[index + 1 :]]
    return request


def _is_signed_compaction(block: _Json) -> bool:
    return block.get("type") == "compaction" and bool(block.get("signature") and block.get("content"))


def _drop_open_server_calls(request: list[_Json]) -> None:
    """Only results may follow a server's call that has no result yet. And its result cannot stand without the call."""
    blocks = [(message["role"], block) for message in request for block in message["content"]]
    calls = {str(block.get("id")) for _, block in blocks if _is_server_call(block)}
    closed = {str(block["tool_use_id"]) for role, block in blocks if role == "assistant" and "tool_use_id" in block}
    is_interrupted, dropped = False, set()
    for message in reversed(request):
        if message["role"] != "assistant":
            is_interrupted |= any(block.get("type") != "tool_result" for block in message["content"])
            continue
        dropped |= {str(it.get("id")) for it in message["content"] if is_interrupted} & calls - closed
        message["content"] = [
            block
            for block in message["content"]
            if str(block.get("id")) not in dropped and ("tool_use_id" not in block or block["tool_use_id"] in calls)
        ]
    for _, block in blocks:
        if (caller := member(block, "caller", "tool_id")) and (caller in dropped or caller not in calls):
            del block["caller"]


def _alternating(request: list[_Json]) -> list[_Json]:
    """Roles must alternate, no message may be empty, and a system message may only follow the user's."""
    merged: list[_Json] = []
    instructions: list[_Json] = []
    for message in [*request, None]:
        role, blocks = (message["role"], message["content"]) if message else (None, [])
        while blocks and blocks[-1].get("type") in _THINKING:
            blocks.pop()  # The API refuses a message that ends in reasoning.
        if role == "system":
            instructions += blocks
            continue
        if instructions and (role is None or (role == "assistant" and blocks)):
            follows_user = merged and merged[-1]["role"] == "user"
            merged.append({"role": "system" if follows_user else "user", "content": instructions})
            instructions = []
        if merged and merged[-1]["role"] == role:
            merged[-1]["content"] += blocks
        elif blocks:
            merged.append({"role": role, "content": blocks})
    return merged


def _drop_what_is_refused(blocks: list[_Json]) -> None:
    """Remove the marks for the cache beyond the API's limit, and the citations of documents that are not sent."""
    marked = [block for block in blocks if "cache_control" in block]
    for block in marked[1 : len(marked) - _MOST_CACHE_MARKS + 1] if len(marked) > _MOST_CACHE_MARKS else ():
        del block["cache_control"]
    has_documents = any(block.get("type") == "web_fetch_tool_result" for block in blocks)
    places = {"search_result_index"} if has_documents else {"search_result_index", "document_index"}
    for block in blocks:
        citations = objects_in(block.pop("citations", None)) if block.get("type") == "text" else []
        if citations := [each for each in citations if not places & each.keys()]:
            block["citations"] = citations


def _result(result: Result, content: list[_Json]) -> _Json:
    block: _Json = {"type": "tool_result", "tool_use_id": result.call.id}
    if "toolset_name" in result.call.native:
        block["toolset_name"] = result.call.native["toolset_name"]
    for each in content:  # The API takes the mark only on the whole result.
        if "cache_control" in each:
            block["cache_control"] = each.pop("cache_control")
    if result.is_error:
        return block | {"content": content or [{"type": "text", "text": FAILED}], "is_error": True}
    return block | {"content": content} if content else block


def _blocks(parts: list[Part]) -> list[_Json]:
    blocks: list[_Json] = []
    blank = ""  # The API refuses a blank text, so one between two others is joined to the second.
    for part in parts:
        match part:
            case Text(text) if text.isspace():
                blank += text if blocks and blocks[-1].get("type") == "text" else ""
                continue
            case Text(text, block, native):
                blocks.append({"type": "text", "text": blank + text, **_copy(block, "citations"), **native})
            case Image(url, block):
                blocks.append({"type": "image", "source": _image_source(url), **_copy(block)})
            case Call(call_id, name, arguments, native):
                value = well_formed_copy(json.loads(arguments))
                blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": value, **native})
            case Other() if other := _other(part):
                blocks.append(other)
        blank = ""
    return blocks


def _copy(block: Mapping[str, Any], *names: str) -> _Json:
    """The block's mark for the cache, and these members, as far as it has them."""
    return {name: well_formed_copy(block[name]) for name in ("cache_control", *names) if block.get(name)}


def _other(part: Other) -> _Json | None:
    match part.block:
        case {"type": "reasoning", "text": str(text), "signature": str(signature)} if signature:
            return {"type": "thinking", "thinking": well_formed(text), "signature": signature, **part.native}
        case {"type": "reasoning"} if part.native.get("type") == "thinking":
            return part.native
        case {"anthropic": {"type": kind} as value} | {"format": "anthropic", "value": {"type": kind} as value}:
            if kind != "tool_use":  # One that is kept whole was not to be run, and has no result.
                return dict(well_formed_copy(other_members(value)))
    return None


def _image_source(url: str) -> dict[str, str]:
    if inline := _DATA_URL.match(url):
        return {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    return {"type": "url", "url": url}
