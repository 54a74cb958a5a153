"""Signed reasoning, which an API refuses once the reasoning or the messages before it have changed.

A signed answer is stored with a checksum of itself and of the messages that the model saw, as `source.checksum`.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from turnlog.conversation.native import ANTHROPIC, COMPACTED_HISTORY, OPENAI, RESPONSES, refers_to_part
from turnlog.format.shapes import member, objects_in

REDACTED = "[redacted]"
NO_CHECKSUM_MATCHES = -1

_SIGNATURES = ("signature", "encrypted_content")
_ENCRYPTED_TYPES = ("redacted_thinking", "reasoning.encrypted")


def is_signed(message: Mapping[str, Any]) -> bool:
    """Whether this is an answer with reasoning that Claude checks, directly or through a gateway."""
    if message.get("role") != "assistant":
        return False
    blocks = [block for block in objects_in(message.get("content")) if block.get("type") == "reasoning"]
    return any(
        block.get("signature") or member(block, ANTHROPIC, "type") in _ENCRYPTED_TYPES for block in blocks
    ) or any(_has_signature(member(holder, "native", OPENAI)) for holder in (*blocks, message.get("source")))


def checksum(messages: Iterable[Mapping[str, Any]], start: int = 0) -> int:
    """A checksum of the messages' ids and outline. It covers no text, which would let a redacted secret be guessed."""
    for message in messages:
        # A block gains a member when its image is offloaded, and loses one with its signature.
        outline = [(len(block), _count_redactions(block)) for block in objects_in(message.get("content"))]
        start = zlib.crc32(f"{message.get('id')!a}{outline}".encode(), start)
    return start


def count_outdated(messages: Sequence[Mapping[str, Any]]) -> int:
    """How many messages, from the start, must be sent unsigned. The API allows no gap in the reasoning that is sent."""
    if not any(map(is_signed, messages)):
        return 0
    count, so_far, has_change = 0, 0, False
    for position, message in enumerate(messages, 1):
        so_far, stored = checksum([message], so_far), member(message, "source", "checksum")
        if stored is not None:
            count = count if stored == so_far else position
        else:  # An answer with no checksum is taken to be outdated by any replacement or redaction before it.
            has_change = has_change or member(message, "source", "replaces") is True
            has_change = has_change or any(map(_count_redactions, objects_in(message.get("content"))))
            count = position if has_change and is_signed(message) else count
    return count


def unsigned(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """The message without what `is_signed` looks for."""
    if not is_signed(message):
        return message
    content = [_unsigned(it) if it.get("type") == "reasoning" else it for it in objects_in(message["content"])]
    return {**message, "content": content, "source": _unsigned(message.get("source") or {})}


def drop_changed_signatures(old: Any, new: Any) -> None:
    """After strings of the JSON value `old` were edited to give `new`, take the signatures from changed reasoning.

    It changes `new`. It knows the blocks of a turn, and the forms of the three APIs that an adapter may have stored.
    """
    if type(old) is not type(new) or not isinstance(new, dict | list) or old == new:
        return
    if isinstance(new, list):
        for pair in zip(old, new, strict=False):
            drop_changed_signatures(*pair)
    elif new.get("type") in ("reasoning", "thinking", "compaction") and not isinstance(new.get(ANTHROPIC), dict):
        _replace(new, _unsigned(new))
    else:
        has_changed_reasoning = _reasoning_of(old.get("message")) != _reasoning_of(new.get("message"))
        for pair in zip(old.values(), new.values(), strict=False):  # A key may have been edited too.
            drop_changed_signatures(*pair)
        if has_changed_reasoning and isinstance(source := member(new, "message", "source"), dict):
            _replace(source, _unsigned(source))
            if "stream" in new:  # DeepSeek Harness keeps its signatures here, in two places that must agree.
                for holder in objects_in([source, *(record.get("chunk") for record in objects_in(new["stream"]))]):
                    holder.pop("replayState", None)


def _reasoning_of(message: Any) -> list[Any]:
    texts = [it.get("text") for it in objects_in(member(message, "content")) if it.get("type") == "reasoning"]
    members = member(message, "source", "native", OPENAI)
    return texts + list(filter(_has_signature, members.values())) if isinstance(members, dict) else texts


def _replace(value: dict[str, Any], members: dict[str, Any]) -> None:
    value.clear()
    value.update(members)


def _unsigned(holder: Mapping[str, Any]) -> dict[str, Any]:
    """A reasoning block or an answer's source. A server that wants its reasoning back as plain text still gets that."""
    kept = {key: value for key, value in holder.items() if key not in _SIGNATURES}
    if member(kept, ANTHROPIC, "type") in _ENCRYPTED_TYPES:
        del kept[ANTHROPIC]
    if isinstance(native := kept.pop("native", None), dict):
        native = dict(native)
        if member(native, RESPONSES, "type") in ("reasoning", COMPACTED_HISTORY):
            del native[RESPONSES]
        if isinstance(members := native.pop(OPENAI, None), dict):
            plain = {key: it for key, it in members.items() if not (_has_signature(it) or refers_to_part(it))}
            native |= {OPENAI: plain} if plain else {}
        kept |= {"native": native} if native else {}
    return kept


def _has_signature(value: Any) -> bool:
    if isinstance(value, dict):
        is_here = any(map(value.get, _SIGNATURES)) or value.get("type") in _ENCRYPTED_TYPES
        return is_here or any(map(_has_signature, value.values()))
    return isinstance(value, list) and any(map(_has_signature, value))


def _count_redactions(value: Any) -> int:
    if isinstance(value, str):
        return value.count(REDACTED)
    if isinstance(value, dict):
        return sum(map(_count_redactions, value.values()))
    return sum(map(_count_redactions, value)) if isinstance(value, list) else 0
