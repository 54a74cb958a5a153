"""The event types of v0 and v1, each with the shape of its payload."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from turnlog.format.delivery import DELIVERY
from turnlog.format.shapes import (
    ANY,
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
    Shape,
    all_of,
    array,
    exactly,
    integer,
    is_text,
    listed,
    nullable,
    number,
    one_of,
    satisfying,
    tagged,
)
from turnlog.format.v0.messages import BLOCK, GOAL_CHANGE, message_shapes, source_variants

SURFACE_TYPES = frozenset({"user/message", "assistant/message", "tool/result"})

IN_STEP = {"turn": COUNT, "step": COUNT}
USAGE = listed(
    {"inputTokens": COUNT, "outputTokens": COUNT}
    | dict.fromkeys(("totalTokens?", "cacheReadTokens?", "cacheWriteTokens?", "reasoningTokens?"), COUNT)
)
_ROUTE = {"provider": TEXT, "model": TEXT}
_FAILURE = listed(
    {"message": TEXT, "code": TEXT, "status?": integer(100, 599), "requestId?": TEXT}
    | {"providerRetryAfterMs?": number(lambda delay: delay > 0, "a positive number")}
)
_ABORT_CAUSE = tagged("kind", {"user": {}, "parent": {}, "disposed": {}, "legacy": {}, "hook": {"reason": STRING}})
_END_REASON = tagged(
    "kind",
    {"completed": {}, "blocked": {}, "max-tokens": {}, "interrupted": {}}
    | {"error": {"error": _FAILURE}, "aborted": {"reason": _ABORT_CAUSE}},
    ANY,
)
_REQUEST = listed(
    {
        "config": listed(
            _ROUTE
            | {"reasoningEffort?": TEXT, "temperature?": number(lambda _: True, "a number")}
            | {"maxTokens?": POSITIVE, "stop?": array(STRING)}
        ),
        "system?": STRING,
        "tools?": array(listed({"name": TEXT, "description": STRING, "parameters": OBJECT})),
        "adapterDefaults?": listed({"reasoningEffort?": TRUE, "maxTokens?": TRUE}),
    },
    (lambda it: it.get("adapterDefaults", {}).keys() <= it["config"].keys(), "has a default that its config lacks"),
)

_RETRY = IN_STEP | {"retryId": TEXT, "provider": TEXT, "policyKey": TEXT, "retry": POSITIVE, "failure": _FAILURE}
_RETRY |= {"delayMs": number(lambda delay: 0 <= delay < 2**31, "a delay in milliseconds")}
_LIMITED_RETRY = listed(
    _RETRY | {"mode": ANY, "maxRetries": POSITIVE}, (lambda it: it["retry"] <= it["maxRetries"], "is past maxRetries")
)

_COMPACTION = {"compactionId": TEXT, "turn": nullable(COUNT), "sourceCommandId?": TEXT}
_SPAN = {
    "shadowedRange": listed({"start": COUNT, "end": COUNT}),
    "shadowedSeqs": SOME_SEQS,
    "shadowedTokenCount": COUNT,
}
_SPAN_AGREES: Relation = (
    lambda it: (
        (it["shadowedRange"]["start"], it["shadowedRange"]["end"]) == (it["shadowedSeqs"][0], it["shadowedSeqs"][-1])
    ),
    "has a shadowedRange that is not the ends of shadowedSeqs",
)
_DISPATCH = {"rootCallId": TEXT, "parentCallId": TEXT, "subCallId": TEXT, "name": TEXT, "arguments": ANY}

# What JavaScript trims, which is not quite what Python does.
_BLANKS = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
_TRIMMED = satisfying(lambda value: is_text(value) and value == value.strip(_BLANKS), "a trimmed, non-empty string")


def _is_instant(value: Any) -> bool:
    if type(value) is not str or not re.fullmatch(
        r"\d{4}-\d\d-\d\dT([01]\d|2[0-3]):\d\d:\d\d\.\d{3}Z", value, re.ASCII
    ):
        return False
    try:
        datetime.fromisoformat(value)
    except ValueError:
        return False
    return True


_INSTANT = satisfying(_is_instant, "an instant such as 2026-01-31T12:00:00.000Z")
_SCHEDULED = {"id": _TRIMMED, "prompt": TEXT, "scheduledAt": _INSTANT}
_SCHEDULE = tagged(
    "kind",
    {
        "at": _SCHEDULED,
        "after": _SCHEDULED | {"afterSeconds": POSITIVE},
        "every": _SCHEDULED | {"everySeconds": integer(300)},
    },
)
_VERSION_1 = {"version": one_of(1)}
_TEAM = _VERSION_1 | {"teamId": TEXT}

_DESCRIPTOR = {"version": one_of(3), "provider": TEXT}
_TOOL_FILTER = listed(
    {"allow?": array(TEXT), "deny?": array(TEXT)}, (lambda it: "allow" in it or "deny" in it, "lacks allow or deny")
)
DESCRIPTOR = tagged(
    "mode",
    {
        "one-shot": _DESCRIPTOR | {"label?": STRING},
        "continuable": listed(
            _DESCRIPTOR
            | {"mode": ANY, "label": TEXT, "toolFilter?": _TOOL_FILTER}
            | dict.fromkeys(("agentProvider?", "agentModel?", "agentReasoningEffort?", "persona?"), TEXT),
            (lambda it: ("agentProvider" in it) == ("agentModel" in it), "needs agentProvider and agentModel together"),
        ),
    },
)

_QUERY = listed({"role": one_of("user"), "content": array(tagged("type", {"text": {"text": STRING}}), least=1, most=1)})
_SEARCH_TOOL = listed({"type": one_of("web_search_20250305"), "name": one_of("web_search"), "max_uses": POSITIVE})
_SEARCH = listed(
    {"model": TEXT, "max_tokens": POSITIVE}
    | {"messages": array(_QUERY, least=1, most=1), "tools": array(_SEARCH_TOOL, least=1, most=1)}
)

_WITHOUT_MESSAGES: dict[str, Shape] = {
    "turn/start": listed({"turn": COUNT}),
    "turn/end": listed({"turn": COUNT, "reason": _END_REASON}),
    "step/start": listed(IN_STEP),
    "step/end": listed(IN_STEP),
    "tool/call": listed(IN_STEP | {"callId": TEXT, "name": TEXT, "arguments": STRING}),
    "tool/code-dispatch-start": listed(_DISPATCH),
    "request/header": listed(
        {"header": _REQUEST, "reason": one_of("initial", "resume", "change", "series"), "startsSeries?": TRUE}
    ),
    "request/context": listed(_ROUTE | {"contextWindow?": POSITIVE}),
    "model/selection": listed(_ROUTE | {"reasoningEffort?": TEXT}),
    "llm/retry": tagged("mode", {"normal": _LIMITED_RETRY, "always": _RETRY}),
    "llm/retry-started": listed(IN_STEP | {"retryId": TEXT, "retry": POSITIVE}),
    "agent-preset/selected": listed({"agentPreset": STRING}),
    "approval/asked": listed({"id": TEXT, "toolName": TEXT, "callId?": TEXT, "reason?": STRING}),
    "approval/decided": listed({"id": TEXT, "outcome": one_of("allowed-once", "rejected", "cancelled", "unavailable")}),
    "approval/policy": listed({"policy": one_of("ask", "never"), "source?": one_of("delegation")}),
    "sandbox/mode": listed(
        {"mode": one_of("read-only", "workspace-write", "danger-full-access"), "source?": one_of("delegation")}
    ),
    "permission/preset": listed({"preset": TEXT}),
    "plan/mode": listed({"active": BOOLEAN}),
    "feedback/record": listed({"text": TEXT}),
    "todo/write": listed(
        {"todos": array(listed({"content": STRING, "status": one_of("pending", "in_progress", "completed")}))}
    ),
    "command/run": listed({"commandId": TEXT, "name": TEXT, "source": tagged("kind", {"user": {}}), "args?": STRING}),
    "command/done": listed(
        {"commandId": TEXT, "kind": one_of("success", "error"), "text?": STRING, "sourceEventSeq?": EARLIER}
    ),
    "compaction/start": listed(_COMPACTION),
    "compaction/end": listed(_COMPACTION | {"error?": STRING}),
    "compaction/prune": listed(_SPAN, _SPAN_AGREES),
    "goal/change": GOAL_CHANGE,
    "hook/invoked": listed(
        {"turn": COUNT, "point": TEXT, "dialect": one_of("claude-code", "codex"), "handlerId": TEXT, "matcher?": STRING}
    ),
    "hook/result": listed(
        {"turn": COUNT, "point": TEXT, "handlerId": TEXT, "decision": TEXT, "exitCode?": integer()}
        | {"durationMs": number(lambda duration: duration >= 0, "a duration"), "stderrSummary?": STRING}
    ),
    "schedule/change": tagged(
        "operation",
        {
            "create": _VERSION_1 | {"schedule": _SCHEDULE},
            "delete": _VERSION_1 | {"id": _TRIMMED},
            "dispatch": _VERSION_1 | {"id": _TRIMMED, "acceptedAt?": _INSTANT},
        },
    ),
    "session/end-seed": exactly({}),
    "session/title": listed(
        {
            "title": TEXT,
            "messageSeqs": SEQS,
            "source": tagged(
                "kind", {"fallback": {}, "user": {}, "provider": {"provider": TEXT, "model?": listed(_ROUTE)}}
            ),
        }
    ),
    "subagent/descriptor": DESCRIPTOR,
    "subagent/model-selection-policy": listed(
        {
            "allowedModels": all_of(
                array(listed(_ROUTE), least=1),
                satisfying(lambda all: len({(it["provider"], it["model"]) for it in all}) == len(all), "distinct"),
            )
        }
    ),
    "team/member": listed(
        _TEAM
        | {
            "member": listed(
                {"id": TEXT, "name": STRING, "description": STRING, "provider": STRING, "error?": STRING}
                | {"context": one_of("fresh", "fork"), "phase": one_of("provisioning", "active", "failed")}
            )
        }
    ),
    "team/task": listed(
        _TEAM
        | {
            "task": listed(
                {"id": TEXT, "revision": POSITIVE, "subject": STRING, "description": STRING, "ownerId?": TEXT}
                | {"status": one_of("pending", "in_progress", "completed", "deleted")}
                | {"blockedBy": array(TEXT), "writeScopes": array(STRING)}
            )
        }
    ),
    "team/message/delivered": listed(_TEAM | {"messageId": TEXT, "targetId": TEXT}),
    "tool-workflow/run-start": listed({"runId": TEXT, "name": TEXT}),
    "tool-workflow/run-end": listed({"runId": TEXT, "stopReason": one_of("completed", "cancelled", "error")}),
    "tool-workflow/agent-start": listed(
        {"runId": TEXT, "seq": POSITIVE, "label": STRING, "childId": TEXT, "phase?": STRING}
    ),
    "tool-workflow/agent-end": listed(
        {"runId": TEXT, "seq": POSITIVE, "outcome": one_of("completed", "failed", "cancelled")}
    ),
    "web/deepseek-search-llm-request": listed({"endpoint": TEXT, "apiVersion": TEXT, "body": _SEARCH}),
}


def _wraps_its_result(data: dict[str, Any]) -> bool:
    content, source = data["message"]["content"], data["message"]["source"]
    return len(content) == 1 and content[0]["type"] == "tool-result" and content[0]["toolCallId"] == source["callId"]


def payload_table(version: int, block: Shape, message: Callable[..., Shape]) -> dict[str, Shape]:
    """Every type but `assistant/chunk`, for the given shapes of blocks and messages."""
    blocks = array(block)
    return _WITHOUT_MESSAGES | {
        "user/message": message("user"),
        "assistant/message": listed(
            IN_STEP | {"message": message("assistant", kind="model"), "usage?": USAGE, "interrupted?": TRUE}
        ),
        "tool/result": listed(
            IN_STEP
            | {"message": message("user", kind="tool"), "meta?": ANY}
            | {"error?": listed({"name": TEXT, "code": TEXT})},
            (_wraps_its_result, "needs exactly one tool-result block, for the call that its source names"),
        ),
        "tool/code-dispatch": listed(_DISPATCH | {"isError": BOOLEAN, "content": blocks}),
        "agent/inbox/spliced": listed(
            {"target": one_of("next-turn", "next-step"), "start": COUNT, "inserted": array(message("user"))}
            | {"removedCount?": COUNT, "outcome?": one_of("canceled")}
        ),
        "compaction/summary": listed(
            _SPAN
            | _ROUTE
            | {"compactionId": TEXT, "summary": blocks, "sourceCommandId?": TEXT, "maxTokens?": COUNT}
            | {"usage?": USAGE, "rawOutput?": blocks, "llmStreamCall?": TRUE},
            _SPAN_AGREES,
            (lambda it: "rawOutput" in it or "llmStreamCall" not in it, "has llmStreamCall without rawOutput"),
        ),
        "session/title-llm-request": listed(
            {"titleProvider": TEXT, "messageSeqs": SOME_SEQS, "route": listed(_ROUTE), "system": STRING}
            | {"messages": array(message("system", "user", "assistant")), "maxTokens": POSITIVE}
        ),
        "team/message/queued": listed(
            _TEAM
            | {
                "message": listed(
                    {"id": TEXT, "senderId": TEXT, "senderName": STRING, "targetId": TEXT}
                    | {"delivery": one_of("quiet", "wakeup"), "content": blocks}
                )
            }
        ),
        DELIVERY: listed({"sessionId": ANY, "throughSeq": ANY} | ({"sessionFormatVersion?": COUNT} if version else {})),
    }


def early_payloads(version: int) -> dict[str, Shape]:
    """The table of v0 or v1. Chunks are checked when they are folded."""
    message = message_shapes(BLOCK, tagged("kind", source_variants(version), ANY), legacy_goals=True)
    return payload_table(version, BLOCK, message) | {"assistant/chunk": OBJECT}


PAYLOADS = early_payloads(0)
