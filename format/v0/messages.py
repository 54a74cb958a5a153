"""Messages as v0 and v1 have them: their blocks and their sources. v2 and v3 build on these tables."""

from collections.abc import Callable, Mapping
from typing import Any

from turnlog.format import jsontext
from turnlog.format.shapes import (
    ANY,
    BOOLEAN,
    COUNT,
    POSITIVE,
    STRING,
    TEXT,
    TRUE,
    Scope,
    Shape,
    all_of,
    array,
    having,
    listed,
    nullable,
    one_of,
    satisfying,
    tagged,
    when,
)

Variants = Mapping[str, Mapping[str, Shape] | Shape]

IMAGE_ATTACHMENT = {
    "attachmentId": TEXT,
    "mediaType": one_of("image/png", "image/jpeg", "image/webp", "image/gif"),
    "bytes": COUNT,
    "width": POSITIVE,
    "height": POSITIVE,
    "name?": STRING,
    "originalDimensions?": listed({"width": POSITIVE, "height": POSITIVE}),
}


def block_shape(more: Variants, otherwise: Shape | None) -> Shape:
    def nested(value: Any, scope: Scope) -> None:
        block(value, scope)

    variants: Variants = {
        "text": {"text": STRING},
        "reasoning": {"text": STRING},
        "tool-call": {"id": TEXT, "name": TEXT, "arguments": STRING},
        "tool-result": {"toolCallId": TEXT, "content": array(nested), "isError?": BOOLEAN},
        "image": {"attachment": listed(IMAGE_ATTACHMENT)},
        **more,
    }
    block = tagged("type", variants, otherwise)
    return block


BLOCK = block_shape({}, ANY)

_GOAL = listed(
    {
        "id": TEXT,
        "revision": POSITIVE,
        "objective": TEXT,
        "phase": one_of("active", "paused", "blocked", "complete"),
        "maxGoalRounds": POSITIVE,
        "blockedReason?": listed({"code": TEXT, "message": TEXT}),
    },
    (lambda goal: ("blockedReason" in goal) == (goal["phase"] == "blocked"), "has a blockedReason only if blocked"),
)
_CHANGE = {"kind": one_of("goal/change"), "version": one_of(1)}
_GOAL_STATE = {"goal": _GOAL, "roundsStarted": COUNT, "createdAt": COUNT, "updatedAt": COUNT}
_GOAL_CLEARED = {"cleared": listed({"id": TEXT, "revision": POSITIVE}), "clearedAt": COUNT}
GOAL_CHANGE = tagged(
    "operation",
    dict.fromkeys(("create", "edit", "pause", "resume", "complete", "block"), _CHANGE | _GOAL_STATE)
    | {"clear": _CHANGE | _GOAL_CLEARED},
)

_GOAL_SOURCE = listed({"kind": ANY, "goalId": TEXT, "revision": POSITIVE, "round": POSITIVE})
_LEGACY_GOAL_SOURCE = listed(
    {"kind": ANY, "goalId": TEXT, "revision": POSITIVE, "round": one_of(0), "change": GOAL_CHANGE}
)


def is_legacy_goal(message: dict[str, Any]) -> bool:
    return bool(message["source"]["kind"] == "goal" and "change" in message["source"])


def _states_its_goal(message: dict[str, Any]) -> bool:
    source, content = message["source"], message["content"]
    change = source["change"]
    state = {key: change[key] for key in (_GOAL_CLEARED if change["operation"] == "clear" else _GOAL_STATE)}
    subject = next(iter(state.values()))
    text = f"<goal_state>{jsontext.dumps(state).decode()}</goal_state>"
    same_goal = (source["goalId"], source["revision"]) == (subject["id"], subject["revision"])
    return same_goal and [(block["type"], block.get("text")) for block in content] == [("text", text)]


_PLUGIN: dict[str, Shape] = {"kind": ANY, "plugin": TEXT}
_PLUGIN_FORMS: dict[str | None, dict[str, Shape]] = {
    None: {"sections?": ANY, "summary?": ANY},
    "snapshot": {"form": ANY, "sections": array(listed({"name": TEXT, "text": STRING}))},
    "notice": {"form": ANY, "summary": STRING},
    **{form: {"form": ANY} for form in ("instructions", "catalog", "relay", "recall")},
}
_PLUGIN_SOURCES = {
    (form, is_checkpoint): listed(_PLUGIN | members | checkpoint)
    for form, members in _PLUGIN_FORMS.items()
    for is_checkpoint, checkpoint in ((False, {}), (True, {"compactionId": TEXT, "sourceCommandId?": TEXT}))
}
PLUGIN_SOURCE = all_of(
    having({"kind": one_of("plugin"), "form?": one_of(*filter(None, _PLUGIN_FORMS))}),
    lambda source, scope: _PLUGIN_SOURCES[source.get("form"), source.get("plugin") == "compact"](source, scope),
)


def _session_references(version: int) -> Shape:
    counts = ("originalMessages", "retainedMessages", "omittedMessages", "omittedBytes", "inputIndex")
    reference = listed(
        {"sessionId": TEXT, "label": STRING, "capturedThroughSeq": nullable(COUNT)}
        | {"compacted": BOOLEAN, "truncated": BOOLEAN, **dict.fromkeys(counts, COUNT)}
        | ({"capturedFormatVersion?": one_of(*range(1, version + 1))} if version else {}),
        (lambda r: r["retainedMessages"] + r["omittedMessages"] == r["originalMessages"], "has counts that disagree"),
        (lambda r: r["truncated"] == bool(r["omittedMessages"] or r["omittedBytes"]), "is truncated only by omission"),
    )
    return all_of(
        array(reference, least=1),
        satisfying(lambda all: len({each["sessionId"] for each in all}) == len(all), "of distinct sessions"),
        satisfying(lambda all: [each["inputIndex"] for each in all] == list(range(len(all))), "in input order"),
    )


def source_variants(version: int) -> Variants:
    relay = {"form": one_of("relay"), "senderSessionId": TEXT}
    notice = {"form": one_of("notice"), "summary": STRING}
    change = {"action": one_of("set", "replace", "remove"), "scope": STRING, "path": STRING, "digest?": STRING}
    return {
        "user": {"rpcId?": TEXT, "clientTimeZone?": TEXT},
        "model": {"provider": TEXT, "model": TEXT, "replayState?": ANY},
        "tool": {"callId": TEXT},
        "plugin": PLUGIN_SOURCE,
        "agent-instructions": {
            "form": one_of("instructions"),
            "changes": array(listed(change)),
            "baseline?": TRUE,
            "baselineIdentity?": TEXT,
        },
        "session-reference": {
            "form": one_of("recall"),
            "version": one_of(1),
            "references": _session_references(version),
        },
        "team-message": {"teamId": TEXT, "messageId": TEXT, "senderId": TEXT, "senderName": STRING},
        "goal": lambda source, scope: (_LEGACY_GOAL_SOURCE if version < 2 and "change" in source else _GOAL_SOURCE)(
            source, scope
        ),
        "skill-invocation": {"name": TEXT, "form": one_of("instructions")},
        "skill-catalog": {
            "form": one_of("catalog"),
            "entries": array(listed({"name": TEXT, "description": STRING})),
            "update?": TRUE,
        },
        "coordinator": relay,
        "subagent-report": relay,
        "subagent-settled": notice | {"senderSessionId": TEXT},
        "webhook": notice | dict.fromkeys(("provider", "source", "deliveryId", "ruleId"), TEXT),
    }


def message_shapes(block: Shape, source: Shape, *, legacy_goals: bool) -> Callable[..., Shape]:
    """Gives a function from the allowed roles, and the source kind if only one will do, to a message's shape."""

    def message(*roles: str, kind: str | None = None) -> Shape:
        shape = listed(
            {"id": TEXT, "role": one_of(*roles), "content": array(block), "source": source},
            *([(lambda value: value["source"]["kind"] == kind, f"needs a source of kind {kind}")] if kind else []),
        )
        if not legacy_goals or kind:
            return shape
        return all_of(shape, when(is_legacy_goal, having({}, (_states_its_goal, "does not state its goal change"))))

    return message
