"""The event types of v2, as changes to the table of v0."""

import re
from typing import Any

from turnlog.format.rows import END_SEED
from turnlog.format.shapes import (
    COUNT,
    OBJECT,
    POSITIVE,
    STRING,
    TEXT,
    TRUE,
    Scope,
    Shape,
    Violation,
    all_of,
    array,
    departure,
    exactly,
    having,
    is_count,
    listed,
    one_of,
    tagged,
    when,
)
from turnlog.format.v0.messages import block_shape, message_shapes, source_variants
from turnlog.format.v0.payloads import USAGE, payload_table

BLOCK_TYPES = ("text", "reasoning", "image", "file", "tool-call", "tool-result")

_BLOCK = block_shape({"file": {"attachment": listed({"attachmentId": TEXT, "name": STRING, "bytes": COUNT})}}, None)
_SOURCE = tagged(
    "kind",
    {**source_variants(2), "agent-message": {"form": one_of("relay"), "senderSessionId": TEXT}},
    departure("a message source of a kind outside its list"),
)
_message = message_shapes(_BLOCK, _SOURCE, legacy_goals=False)

_CHUNK_RECORD = having({"chunk": OBJECT})
_BLOCK_START = having({"chunk": having({"blockType": one_of(*BLOCK_TYPES)})})
_BLOCK_END = having({"chunk": having({"block": _BLOCK})})


def _stream_record(record: Any, scope: Scope) -> None:
    if type(record) is not dict:
        raise Violation("is not an object")
    if record.get("type") != "chunk":
        return
    chunk = record.get("chunk")
    if type(chunk) is not dict:
        _CHUNK_RECORD(record, scope)
    elif chunk.get("type") == "block-end":
        _BLOCK_END(record, scope)
    elif chunk.get("type") == "block-start" and chunk.get("blockType") not in BLOCK_TYPES:
        _BLOCK_START(record, scope)


def _is_named_as_not_started(data: dict[str, Any]) -> bool:
    message = data["message"]
    prefix = f"interrupted-tool-result-{message['source']['callId']}-"
    named = message["id"].startswith(prefix) and re.fullmatch("0|[1-9][0-9]{0,15}", message["id"][len(prefix) :])
    return data["error"]["code"] != "TOOL_NOT_STARTED" or bool(named and is_count(int(named[0])))


_FAILED_RESULT = having(
    {},
    (lambda data: data["message"]["content"][0].get("isError") is True, "has an error, but its result is not one"),
    (_is_named_as_not_started, "stands for a call that never started, but its id does not say so"),
)
_ATTEMPT = {"turn": POSITIVE, "step": POSITIVE, "stream": array(_stream_record)}
_FEEDBACK = listed(
    {"messageId": STRING, "version": STRING, "rating": one_of("positive", "negative")}
    | {"createdAt": COUNT, "updatedAt": COUNT, "note?": STRING}
)

_AS_BEFORE = payload_table(2, _BLOCK, _message)
PAYLOADS: dict[str, Shape] = _AS_BEFORE | {
    "assistant/message": listed(
        _ATTEMPT | {"message": _message("assistant", kind="model"), "usage?": USAGE, "interrupted?": TRUE}
    ),
    "assistant/attempt": listed(_ATTEMPT),
    "tool/result": all_of(_AS_BEFORE["tool/result"], when(lambda data: "error" in data, _FAILED_RESULT)),
    END_SEED: exactly({"inherited?": TRUE}),
    "feedback/message-delete": listed({"sessionId": STRING, "messageId": STRING}),
    "feedback/message-put": listed({"sessionId": STRING, "item": _FEEDBACK}),
}
