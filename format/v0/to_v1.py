"""v0 to v1: legacy shapes are rewritten. Every event keeps its place."""

from collections.abc import Callable, Sequence
from typing import Any

from turnlog.format.header import Header
from turnlog.format.rows import Row, Run
from turnlog.format.shapes import (
    ANY,
    ARRAY,
    COUNT,
    OBJECT,
    POSITIVE,
    STRING,
    TEXT,
    check_data,
    having,
    listed,
    member,
    require,
)
from turnlog.format.step import StepContext
from turnlog.format.v0.admission import AdmittingStep, rebuilt
from turnlog.format.v0.codec import PACKED_TYPES
from turnlog.format.v0.payloads import PAYLOADS

RENAMED_TYPES = {f"compact/{name}": f"compaction/{name}" for name in ("start", "summary", "end", "prune")}

_WRAPPED_STEERING = listed({"turn": COUNT, "message": OBJECT})
_FLAT_STEERING = listed({"turn": COUNT, "content": ANY, "source": ANY})
_TRIGGERED = having({"turn": POSITIVE, "trigger": having({"kind": TEXT})})
_TURN_END = having({"turn": POSITIVE, "reason": OBJECT})
_BARE_REASON = having({"reason": listed({"kind": ANY})})
_FAILURE_REASON = having({"reason": listed({"kind": ANY, "step": COUNT, "failure": ANY})})
_MESSAGE_REASON = having({"reason": listed({"kind": ANY, "step": COUNT, "message": STRING, "code?": STRING})})
_PREFIXED = having({"header": having({"messagePrefix": ARRAY})})
_PROVENANCE = having({"provenance": OBJECT})


class V0ToV1(AdmittingStep):
    name = "v0-to-v1"
    source = 0
    target = 1
    source_types = frozenset({*PAYLOADS, *PACKED_TYPES, *RENAMED_TYPES, "steering/message"})
    payloads = PAYLOADS

    def __init__(self, header: Header, context: StepContext) -> None:
        super().__init__(header, context)
        self._event_count = 0
        self._message_ids: dict[int, str] = {}
        self._retry_ids: dict[str, Any] = {}
        self._compaction_id: Any = None
        self._rewrites: dict[str, Callable[[Row, dict[str, Any]], None]] = {
            "steering/message": self._steering_message,
            "user/message": self._user_message,
            "assistant/message": self._assistant_message,
            "tool/result": self._tool_result,
            "turn/start": self._turn_start,
            "turn/end": self._turn_end,
            "request/header": self._request_header,
            "llm/retry": self._retry,
            "compaction/start": self._compaction_start,
            "compaction/summary": self._in_compaction,
            "compaction/end": self._in_compaction,
            "session/end-seed": self._end_seed,
        }

    def convert(self, row: Row | Run) -> Sequence[Row | Run]:
        if isinstance(row, Run):
            self._event_count += row.count
            return (row,)
        self._event_count += 1
        kind = row["type"]
        if kind == "assistant/chunk" and type(row["data"]) is dict:
            return (row,)  # Most rows are these. The next step checks them as it folds them.
        if kind in RENAMED_TYPES:
            kind = row["type"] = RENAMED_TYPES[kind]
        if rewrite := self._rewrites.get(kind):
            if type(row["data"]) is not dict:
                check_data(OBJECT, row["data"], self.scope)
            rewrite(row, row["data"])
        return (self._admit(row),)

    def finish(self) -> Sequence[Row]:
        self.cut = min(self.header.declared_cut or 0, self._event_count)
        self._deliveries.finish(self.cut)
        return ()

    def _minted(self, what: str) -> str:
        return f"legacy-{what}:{self.header.id}:{self.scope.seq}"

    def _remember(self, message: Any) -> None:
        if type(message) is dict and type(message_id := message.get("id")) is str:
            self._message_ids[self.scope.seq] = message_id

    def _steering_message(self, row: Row, data: dict[str, Any]) -> None:
        check_data(_WRAPPED_STEERING if "message" in data else _FLAT_STEERING, data, self.scope)
        row["type"], row["data"] = "user/message", rebuilt(data, ("turn", "message"), data.get("message", {}))
        self._user_message(row, row["data"])

    def _user_message(self, row: Row, data: dict[str, Any]) -> None:
        source = data.get("source")
        is_checkpoint = member(source, "kind") == "plugin" and member(source, "plugin") == "compact"
        if is_checkpoint and self._compaction_id is not None:
            data["source"].setdefault("compactionId", self._compaction_id)
        if "content" in data and "source" in data and data.keys().isdisjoint(("id", "role", "message")):
            data.update(id=self._minted("message"), role="user")
        self._remember(data)

    def _assistant_message(self, row: Row, data: dict[str, Any]) -> None:
        if "message" not in data and "content" in data and "provenance" in data:
            check_data(_PROVENANCE, data, self.scope)
            content, source = data.pop("content"), data.pop("provenance") | {"kind": "model"}
            data["message"] = {"id": self._minted("message"), "role": "assistant", "content": content, "source": source}
        self._remember(data.get("message"))

    def _tool_result(self, row: Row, data: dict[str, Any]) -> None:
        is_flat = "message" not in data and "content" in data
        if is_flat and type(data.get("callId")) is str and type(data.get("isError")) is bool:
            message_id = self._minted("message")
            if member(row.get("surfaceOp"), "op") == "replace":
                start = row["surfaceOp"].get("start")
                require(type(start) is int and start in self._message_ids, "it replaces an event that has no message")
                message_id = self._message_ids[start]
            call_id = data.pop("callId")
            block = {"type": "tool-result", "toolCallId": call_id}
            block |= {"content": data.pop("content"), "isError": data.pop("isError")}
            source = {"kind": "tool", "callId": call_id}
            data["message"] = {"id": message_id, "role": "user", "content": [block], "source": source}
        self._remember(data.get("message"))

    def _turn_start(self, row: Row, data: dict[str, Any]) -> None:
        if "trigger" in data:
            check_data(_TRIGGERED, data, self.scope)
            del data["trigger"]

    def _turn_end(self, row: Row, data: dict[str, Any]) -> None:
        check_data(_TURN_END, data, self.scope)
        reason = data["reason"]
        kind = reason.get("kind")
        if kind == "disposed" or (kind == "aborted" and "reason" not in reason):
            check_data(_BARE_REASON, data, self.scope)
            cause = {"kind": "legacy" if kind == "aborted" else kind}
            data["reason"] = rebuilt(reason, ("kind",), {"kind": "aborted", "reason": cause})
        elif kind == "error" and "error" not in reason:
            check_data(_FAILURE_REASON if "failure" in reason else _MESSAGE_REASON, data, self.scope)
            described = {"message": reason.get("message"), "code": reason.get("code", "UNKNOWN")}
            replaced = ("kind", "step", *(("failure",) if "failure" in reason else described))
            data["reason"] = rebuilt(reason, replaced, {"kind": "error", "error": reason.get("failure", described)})

    def _request_header(self, row: Row, data: dict[str, Any]) -> None:
        if type(header := data.get("header")) is dict and "messagePrefix" in header:
            check_data(_PREFIXED, data, self.scope)
            del header["messagePrefix"]

    def _retry(self, row: Row, data: dict[str, Any]) -> None:
        chain = repr([data.get(key) for key in ("turn", "step", "provider", "policyKey")])
        self._retry_ids[chain] = data.setdefault("retryId", self._retry_ids.get(chain) or self._minted("retry"))

    def _compaction_start(self, row: Row, data: dict[str, Any]) -> None:
        self._compaction_id = data.setdefault("compactionId", self._minted("compaction"))

    def _in_compaction(self, row: Row, data: dict[str, Any]) -> None:
        if self._compaction_id is not None:
            data.setdefault("compactionId", self._compaction_id)
        if row["type"] == "compaction/end":
            self._compaction_id = None

    def _end_seed(self, row: Row, data: dict[str, Any]) -> None:
        self._compaction_id = None
