"""What an API's answer holds beyond text and calls, kept so that the API can be given it back.

A block's `native` maps the API's name to that API's own form of the block, less what the block already says. Where the
block's text stood there is a reference, `{"$text": []}`, or `{"$text": [start, end]}` for a part of it.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from turnlog.conversation.types import Block
from turnlog.format.limits import MAX_SAFE_INTEGER
from turnlog.format.shapes import member, objects_in

OPENAI, ANTHROPIC, RESPONSES = "openai", "anthropic", "responses"
# The `object` of what `responses.compact` gives, and the `type` of the native form that keeps its `output`.
COMPACTED_HISTORY = "response.compaction"

_Holder = TypeVar("_Holder", bound=Mapping[str, Any])
INTEGER = "$integer"
_TEXT = "$text"
_SHORTEST_PART = 24  # A shorter string that is no whole paragraph may be in the text by chance.
# Each of these spells out the text again, in a form that no server takes back. The clients add all but the first.
_COPIES_OF_TEXT = ("logprobs", "output_text", "parsed", "parsed_arguments", "parsed_output")
# `model_dump()` gives these members under the names that they have in Python.
_API_NAMES = {"async_": "async", "from_": "from"}
# The official clients' `model_dump()` gives each of these as None where it is absent, and servers refuse that null.
_NULL_IF_ABSENT = frozenset(
    """acknowledged_safety_checks action actions annotations approval_request_id async audio background cache_control
    call_id caller citations compression content created_by encrypted_content end_seconds environment error execution
    file_id frames function_call id max_output_length modalities name namespace output output_format phase quality
    reason reasoning reasoning_content refusal results revised_prompt signature size start_seconds status svg_usage text
    tool_calls tool_changes tools toolset_name video_id""".split()  # noqa: SIM905
)


def other_members(value: Mapping[str, Any], *known: str) -> dict[str, Any]:
    """All members but the known ones, the copies of the text, and the nulls that a client fills in."""
    return {
        key: each
        for name, each in value.items()
        if (key := _API_NAMES.get(name, name)) not in known
        and (each is not None or key not in _NULL_IF_ABSENT)
        and (key not in _COPIES_OF_TEXT or each == [])
    }


def storable(value: Any) -> Any:
    """A copy without the numbers that a log cannot hold, such as a 64-bit seed. That becomes `{"$integer": DIGITS}`."""
    if isinstance(value, dict):
        return {key: storable(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(storable, value))
    if isinstance(value, int) and abs(value) > MAX_SAFE_INTEGER:
        return {INTEGER: str(value)}
    return None if isinstance(value, float) and not math.isfinite(value) else value  # No request can hold it either.


def with_native(block: _Holder, api: str, form: dict[str, Any]) -> _Holder:
    """The block or the answer's source, with this as the API's own form of it."""
    return cast(_Holder, {**block, "native": {api: with_references(form, block)}}) if form else block


def native_of(block: Mapping[str, Any], api: str) -> dict[str, Any]:
    """A copy of the API's own form of a block or of an answer's source, with the text put back. It may be empty."""
    form = member(block, "native", api) if "native" in block else None
    return _with_text(form, str(block.get("text", ""))) if isinstance(form, dict) else {}


def reasoning_block(parts: Iterable[Any]) -> Block:
    """One block for the `text` of each of these parts."""
    texts = [part["text"] for part in objects_in(list(parts)) if isinstance(part.get("text"), str)]
    return {"type": "reasoning", "text": "\n\n".join(texts)}


def refers_to_part(value: Any) -> bool:
    """Whether a native form has a reference to a part of the text, which no longer fits once that text has changed."""
    if isinstance(value, dict):
        return bool(value[_TEXT]) if value.keys() == {_TEXT} else any(map(refers_to_part, value.values()))
    return isinstance(value, list) and any(map(refers_to_part, value))


def with_references(value: Any, block: Mapping[str, Any]) -> Any:
    """The value with a reference wherever it repeats the block's text."""
    if isinstance(value, dict):
        members = {key: with_references(each, block) for key, each in value.items()}
        return {_TEXT: members} if value.keys() == {_TEXT} else members  # It only looks like a reference.
    if isinstance(value, list):
        return [with_references(each, block) for each in value]
    if isinstance(value, str) and value and (text := block.get("text")):
        if value == text:
            return {_TEXT: []}
        # Only reasoning is referred to in parts: it loses these references when a redaction moves its text.
        is_part = block["type"] == "reasoning" and (start := text.find(value)) >= 0
        if is_part and (len(value) >= _SHORTEST_PART or f"\n\n{value}\n\n" in f"\n\n{text}\n\n"):
            return {_TEXT: [start, start + len(value)]}
    return value


def _with_text(value: Any, text: str) -> Any:
    if isinstance(value, list):
        return [_with_text(each, text) for each in value]
    if not isinstance(value, dict):
        return value
    match value[_TEXT] if value.keys() == {_TEXT} else None:
        case []:
            return text
        case [int(start), int(end)]:
            return text[start:end]
        case dict(members):
            value = members
    return {key: _with_text(each, text) for key, each in value.items()}
