"""The v4 rules that need nothing but the payload. What is not listed is not checked."""

from typing import Any

from turnlog.format.delivery import DELIVERY
from turnlog.format.shapes import (
    ANY,
    ARRAY,
    BOOLEAN,
    COUNT,
    EARLIER,
    OBJECT,
    POSITIVE,
    SEQS,
    SOME_SEQS,
    STRING,
    TEXT,
    TRUE,
    Relation,
    Scope,
    Shape,
    Violation,
    all_of,
    array,
    exactly,
    having,
    is_text,
    member,
    objects_in,
    one_of,
    only,
    satisfying,
    so_far,
    tagged,
    when,
)
from turnlog.format.v4.event_types import LIFECYCLE

_TOOL_CHANGES = ("tool-addition", "tool-removal")
_RESULT_ONLY = ("tool-result",)
MISPLACED_BLOCKS = (*_RESULT_ONLY, *_TOOL_CHANGES)


def _without(forbidden: tuple[str, ...]) -> Shape:
    """A list of blocks, none of these types. Silent about anything that is no such list."""

    def check(blocks: Any, scope: Scope) -> None:
        for block in blocks if type(blocks) is list else ():
            if type(block) is dict and block.get("type") in forbidden:
                raise Violation(f"has a {block['type']} block, which does not belong there")

    return check


_BLOCKS = _without(MISPLACED_BLOCKS)


def _stream(records: Any, scope: Scope) -> None:
    """The codec relies on this being all that is asked of a stream: it leaves out one that names no such block."""
    ARRAY(records, scope)
    for record in records:
        chunk = record.get("chunk") if type(record) is dict else None
        if type(chunk) is not dict:
            continue
        kind = chunk.get("type")
        if kind == "block-start":
            block_type = chunk.get("blockType")
        elif kind == "block-end" and type(block := chunk.get("block")) is dict:
            block_type = block.get("type")
        else:
            continue
        if block_type in MISPLACED_BLOCKS and record.get("type") == "chunk":
            raise Violation("has a block that does not belong in an answer")


_SOURCE = having({"kind": satisfying(lambda kind: is_text(kind) and kind != "plugin", "the name of its producer")})
_QUEUED_MESSAGE = having(
    {"source": _SOURCE, "content?": _BLOCKS, "role?": satisfying(lambda role: role != "developer", "a role for input")}
)


def _message(role: str, source: Shape, content: Shape, more: dict[str, Shape] | None = None) -> Shape:
    return having({"id": TEXT, "role": only(role), "source": source, "content": content, **(more or {})})


def _kind(name: str) -> Shape:
    return only(name, retired="plugin")


def _single(item: Shape) -> Shape:
    return all_of(array(item, least=1), so_far(lambda items: len(items) == 1, "has more than one member"))


def _if_object(members: dict[str, Shape]) -> Shape:
    return when(lambda value: type(value) is dict, having(members))


def _is_users(title: dict[str, Any]) -> bool:
    return bool(title["source"].get("kind") == "user")


_SIZE = {"width": POSITIVE, "height": POSITIVE}
_IMAGE = having(
    {"attachmentId": TEXT, "mediaType": one_of("image/png", "image/jpeg", "image/webp", "image/gif"), "bytes": COUNT}
    | _SIZE
    | {"name?": STRING, "originalDimensions?": having(_SIZE)}
)
_SYSTEM_BLOCK = tagged(
    "type",
    {
        "text": having({"text": STRING}),
        "reasoning": having({"text": STRING}),
        "tool-call": having({"id": TEXT, "name": TEXT, "arguments": STRING}),
        "image": having({"attachment": _IMAGE}),
    },
    ANY,
)
_TOOL_CHANGE = having(
    {"toolName": TEXT}, (lambda it: it["type"] == "tool-removal" or "tool" not in it, "defines its tool in place")
)
_DEVELOPER_BLOCKS = all_of(
    array(when(lambda block: member(block, "type") in _TOOL_CHANGES, _TOOL_CHANGE)), _without(_RESULT_ONLY)
)


def added_tools(data: dict[str, Any]) -> list[str]:
    return [it["toolName"] for it in objects_in(data["message"]["content"]) if it.get("type") == "tool-addition"]


_NUMBERED = {"turn": POSITIVE, "step": POSITIVE}
_MODEL = {"provider": TEXT, "model": TEXT}
_RESULT_RULES: tuple[Relation, ...] = (
    (lambda it: it["message"]["toolCallId"] == it["message"]["source"]["callId"], "names two different calls"),
    (lambda it: "error" not in it or it["message"].get("isError") is True, "has an error, but its result is not one"),
)
_REQUEST = having(
    {
        "config": having(_MODEL | {"reasoningEffort?": TEXT}),
        "adapterDefaults?": exactly({"reasoningEffort?": TRUE, "maxTokens?": TRUE}, (bool, "is empty")),
        "tools?": when(lambda tools: type(tools) is list, array(_if_object({"deferLoading?": TRUE}))),
    },
    (lambda it: "system" not in it, "has a system prompt, which belongs in a system/message"),
    (lambda it: it.get("tools") != [], "has an empty list of tools"),
    (lambda it: it.get("adapterDefaults", {}).keys() <= it["config"].keys(), "has a default that its config lacks"),
)
_DISPATCH = {"subCallId": TEXT, "rootCallId": TEXT, "parentCallId": TEXT}
_RETRY = having({"retryId": TEXT, "retry": COUNT})
_SPAN = {"shadowedRange": having({"start": EARLIER, "end": EARLIER}), "shadowedSeqs": array(EARLIER)}
_TITLE_PROMPT = having(
    {
        "role": only("user"),
        "source": having({"kind": _kind("dsh-session-title-llm")}),
        "content": _single(having({"type": only("text")})),
    }
)
_OFFLOAD_TARGET = exactly(
    {"seq": EARLIER, "imageIndexes": array(COUNT, least=1)},
    (lambda it: sorted(set(it["imageIndexes"])) == it["imageIndexes"], "has imageIndexes that do not rise"),
)
_TITLE = all_of(
    having(
        {"messageSeqs": SEQS, "source": OBJECT},
        (lambda it: not (it["messageSeqs"] and _is_users(it)), "cites messages, though the user set the title"),
    ),
    so_far(lambda it: it["messageSeqs"] or _is_users(it), "cites no messages, though the user did not set the title"),
)

PAYLOADS: dict[str, Shape] = dict.fromkeys([*LIFECYCLE, DELIVERY], OBJECT) | {
    "user/message": _message("user", _SOURCE, all_of(ARRAY, _BLOCKS)),
    "system/message": having(
        _NUMBERED
        | {
            "message": _message(
                "system", having({"kind": _kind("system-prompt")}), all_of(array(_SYSTEM_BLOCK), _BLOCKS)
            )
        }
    ),
    "developer/message": having(
        _NUMBERED | {"message": _message("developer", _SOURCE, _DEVELOPER_BLOCKS), "headerSeq?": EARLIER},
        (lambda it: ("headerSeq" in it) == bool(added_tools(it)), "needs a headerSeq exactly if it adds a tool"),
        (lambda it: "headerSeq" not in it or None not in it["message"]["content"], "adds a tool beside a null block"),
    ),
    "assistant/message": having(
        {
            "message": _message("assistant", having({"kind": _kind("model")} | _MODEL), all_of(array(OBJECT), _BLOCKS)),
            "stream": _stream,
        }
    ),
    "tool/result": having(
        {
            "message": _message(
                "tool",
                having({"kind": _kind("tool"), "callId": ANY}),
                all_of(ARRAY, _BLOCKS),
                {"toolCallId": TEXT, "isError?": BOOLEAN},
            )
        },
        *_RESULT_RULES,
    ),
    "assistant/attempt": having({"stream": _stream}),
    "tool/call": having({"callId": TEXT}),
    "request/header": having(
        {"header": _REQUEST, "reason": one_of("initial", "resume", "change", "series"), "startsSeries?": TRUE}
    ),
    "tool/ptc-dispatch-start": having(_DISPATCH),
    "tool/ptc-dispatch": having(_DISPATCH | {"content?": _without(_RESULT_ONLY)}),
    "llm/retry": _RETRY,
    "llm/retry-started": _RETRY,
    "session/title": _TITLE,
    "session/title-llm-request": having({"messageSeqs": SOME_SEQS, "messages": _single(_TITLE_PROMPT)}),
    "command/run": having({"commandId": TEXT}),
    "command/done": all_of(
        having({"commandId": TEXT, "sourceEventSeq?": EARLIER}),
        when(lambda it: "sourceEventSeq" in it, having({"kind": only("success")})),
    ),
    "compaction/start": having({"compactionId": TEXT, "turn": ANY}),
    "compaction/summary": having(_SPAN | {"summary?": _BLOCKS, "rawOutput?": _BLOCKS}),
    "compaction/end": having({"turn": ANY}),
    "compaction/prune": having(_SPAN),
    "agent/inbox/spliced": _if_object({"inserted": array(_QUEUED_MESSAGE)}),
    "team/message/queued": _if_object({"message?": _if_object({"content?": _without(_RESULT_ONLY)})}),
    "image/offload": exactly(
        {"targets": array(_OFFLOAD_TARGET, least=1)},
        (lambda it: len({target["seq"] for target in it["targets"]}) == len(it["targets"]), "names a message twice"),
    ),
}
