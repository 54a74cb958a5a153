"""The edits that take one v3 payload to v4: source kinds, the role of tool results, and third-party block types."""

from typing import Any

from turnlog.format.rows import MESSAGE_TYPES, Row, messages_in, pack
from turnlog.format.shapes import (
    ARRAY,
    BOOLEAN,
    OBJECT,
    STRING,
    TEXT,
    Scope,
    Shape,
    Violation,
    array,
    check_data,
    having,
    is_text,
    member,
    objects_in,
    one_of,
    require,
)
from turnlog.format.v2.payloads import BLOCK_TYPES
from turnlog.format.v2.to_v3 import SYSTEM_PROMPT_PLUGIN

_FIRST_PARTY = (
    *("agent-instructions", "agent-message", "coordinator", "cordis-host-runner", "dsh-session-title-llm", "goal"),
    *("hooks-claude-code", "hooks-codex", "model-selection", "plan-mode", "repeat-tool-reminder", "schedule"),
    *("session-reference", "skill-catalog", "skill-invocation", "subagent-report", "subagent-settled", "team-message"),
    *("time-context", "tmux-context", "tool-cordis", "tool-goal", "tool-jobs", "user-approval", "webhook"),
)
_SOURCE_KINDS = {plugin: plugin for plugin in _FIRST_PARTY} | {
    SYSTEM_PROMPT_PLUGIN: "runtime-context",
    "compact": "compact-checkpoint",
    "dsh-compaction-basic": "compact-basic",
    "tools-ptc": "ptc-mode",
    "tools-code-mode": "ptc-mode",
}

_MESSAGE_SLOTS: dict[str, Shape] = {
    **dict.fromkeys(("system/message", "assistant/message", "tool/result"), having({"message": OBJECT})),
    "agent/inbox/spliced": having({"inserted": array(OBJECT)}),
    "session/title-llm-request": having({"messages": array(OBJECT)}),
}
_WRAPPER = having({"type": one_of("tool-result"), "toolCallId": STRING, "content": ARRAY, "isError?": BOOLEAN})
_WRAPPED_RESULT = having(
    {
        "message": having(
            {
                "id": TEXT,
                "source": having({"kind": one_of("tool"), "callId": TEXT}),
                "content": array(_WRAPPER, least=1, most=1),
            },
            (lambda it: it["content"][0]["toolCallId"] == it["source"]["callId"], "names two different calls"),
        )
    }
)


def edit_payload(row: Row, scope: Scope) -> None:
    """For a row of the v3 vocabulary whose data is an object."""
    kind, data = row["type"], row["data"]
    if kind in _MESSAGE_SLOTS:
        check_data(_MESSAGE_SLOTS[kind], data, scope)
    if kind == "tool/result" and data["message"].get("role") == "user":
        check_data(_WRAPPED_RESULT, data, scope)
        data["message"] = _lifted(data["message"])
    if kind == "tool/result" and "error" in data and "sourceEventSeqs" in row:
        row["sourceEventSeqs"] = pack(row["sourceEventSeqs"])  # v4 takes only one spelling from a fork's result.
    if kind in MESSAGE_TYPES:
        for message in messages_in(row):
            rename_source(message)
            _rename_blocks(message.get("content"))

    if kind in ("assistant/message", "assistant/attempt"):
        _rename_in_stream(data.get("stream"))
    elif kind == "compaction/summary":
        _rename_blocks(data.get("summary"))
        _rename_blocks(data.get("rawOutput", []))
    elif kind == "tool/ptc-dispatch":
        _rename_blocks(data.get("content"))
    elif kind == "team/message/queued" and type(data.get("message")) is dict:
        _rename_blocks(data["message"].get("content"))
    elif kind == "request/header":
        tools = objects_in(member(data, "header", "tools"))
        require(all("deferLoading" not in tool for tool in tools), "a tool has deferLoading, which only v4 defines")


def rename_source(message: dict[str, Any]) -> None:
    source = message.get("source")
    if type(source) is not dict:
        return
    require(is_text(source.get("kind")), "a message's source has no kind")
    if source["kind"] == "plugin":
        plugin = source.pop("plugin", None)
        require(type(plugin) is str, "a message's source is a plugin without a name")
        is_prompt = plugin == SYSTEM_PROMPT_PLUGIN and message.get("role") == "system"
        source["kind"] = "system-prompt" if is_prompt else _SOURCE_KINDS.get(plugin, f"plugin:{plugin}")


def _lifted(old: dict[str, Any]) -> dict[str, Any]:
    source, (wrapper,) = old.pop("source"), old.pop("content")
    del old["role"], wrapper["type"]
    message = {"role": "tool", "source": source, "toolCallId": wrapper.pop("toolCallId")}
    message["content"] = content = wrapper.pop("content")
    for block in content:
        if type(block) is dict and block.get("type") == "tool-result":
            raise Violation("a tool result holds another")
    if "isError" in wrapper:
        message["isError"] = wrapper.pop("isError")
    message["id"] = old.pop("id")
    for key, value in old.items():
        message[f"plugin:message:{key}"] = value
    for key, value in wrapper.items():
        message[f"plugin:result:{key}"] = value
    return message


def _rename_in_stream(records: Any) -> None:
    for record in records if type(records) is list else ():
        if type(record) is dict and record.get("type") == "chunk" and type(chunk := record.get("chunk")) is dict:
            kind = chunk.get("type")
            if kind == "block-end":
                _rename_type(chunk.get("block"), "type")
            elif kind == "block-start":
                _rename_type(chunk, "blockType")


def _rename_blocks(blocks: Any) -> None:
    if type(blocks) is not list:
        raise Violation("a list of blocks is missing or not an array")
    for block in blocks:
        _rename_type(block, "type")


def _rename_type(holder: Any, key: str) -> None:
    kind = holder.get(key) if type(holder) is dict else None
    if type(kind) is not str:
        raise Violation("a block has no type")
    if kind not in BLOCK_TYPES:
        holder[key] = f"plugin:{kind}"
