"""Makes docs/event-types.md. From the checkout: python -m tests.format.event_types_page"""

import json
from pathlib import Path

from turnlog.format.current import GROUPS, PAUSE, PIECE, UNPAUSE
from turnlog.format.header import CURRENT_VERSION

PAGE = Path(__file__).parents[2] / "docs" / "event-types.md"
COMMAND = "python -m tests.format.event_types_page"

_INTRODUCTION = f"""<!-- Made by `{COMMAND}`. Edit that module, not this page. -->
# Event types

Every event in [a log](format.md) has a `type`, which says what happened, and a payload in `data`. This page shows the
payloads of the common events, and then lists all the types of format v{CURRENT_VERSION}.
[The adapters](adapters.md#events) have types of their own, which every store accepts.

turnlog refuses a session that has an event of any other type, because it cannot know whether the event matters. There
are two exceptions: the event has `"ignorable": true`, or the store was opened with that type in `event_types`. To keep
data of your own in a log that the harness still opens, use an ignorable type such as `plugin:acme/state`.

## Common payloads

These events are one valid session, in order: a turn with a tool call, and then a compaction. A payload may have more
members than are shown. [The shape of a message](harnesses.md#the-shape-of-messages) lists the blocks of `content`.
"""

_OWN = f"""## turnlog's own events

They are ignorable, so the harness passes over them.

| Type | Meaning | Payload |
|---|---|---|
| `{PAUSE}` | The turn is left open on purpose. | `turn`, `provider`, `model` |
| `{UNPAUSE}` | It is taken up again. | `turn` |
| `{PIECE}` | More of a live answer. The `assistant/message` with that id, or the `assistant/attempt` with that `messageId`, has all of it. | `messageId`; `number`, from 0; `stream`, a list such as `[{{"type": "text-delta", "index": 0, "text": "It ra"}}]`, where the type may also be `reasoning-delta`. The first has `provider` and `model` |
"""  # noqa: E501


def _text(words):
    return [{"type": "text", "text": words}]


def _example(kind, remark, data, **envelope):
    return remark, {"type": kind, "data": data, **envelope}


_HERE = {"turn": 1, "step": 1}
_MODEL = {"provider": "acme", "model": "large"}
_CALL = {"name": "weather", "arguments": '{"city":"Oslo"}'}
_TOOL = {"name": "weather", "description": "Today's weather.", "parameters": {"type": "object"}}
_SYSTEM = {"id": "m1", "role": "system", "source": {"kind": "system-prompt"}, "content": _text("Be brief.")}
_ANSWER = {"id": "m3", "role": "assistant", "source": {"kind": "model"} | _MODEL}
_RESULT = {"id": "m4", "role": "tool", "source": {"kind": "tool", "callId": "c1"}, "toolCallId": "c1"}
_CHECKPOINT = {"id": "m5", "role": "user", "source": {"kind": "compact-checkpoint", "compactionId": "k1"}}
_SUMMARY = _text("It is raining in Oslo.")

EXAMPLES = [
    _example("turn/start", None, {"turn": 1}),
    _example("step/start", None, _HERE),
    _example(
        "system/message",
        "The first message must be a system message, even an empty one, or the harness cannot continue the session.",
        _HERE | {"message": _SYSTEM},
        surfaceOp="append",
    ),
    _example(
        "user/message",
        "Here the payload is the message itself. `source.kind` is `user` for a person, or else names the producer.",
        {"id": "m2", "role": "user", "source": {"kind": "user"}, "content": _text("Is it raining in Oslo?")},
        surfaceOp="append",
    ),
    _example(
        "request/header",
        "The settings hold until the next such event. `reason` is `initial`, `resume`, `change` or `series`.",
        {"header": {"config": _MODEL, "tools": [_TOOL]}, "reason": "initial"},
    ),
    _example(
        "assistant/message",
        "`stream` holds the chunks in which the answer arrived, and may be empty. `usage` is optional.",
        _HERE
        | {"message": _ANSWER | {"content": [{"type": "tool-call", "id": "c1"} | _CALL]}, "stream": []}
        | {"usage": {"inputTokens": 52, "outputTokens": 9}},
        surfaceOp="append",
    ),
    _example(
        "tool/call",
        "The call has started. Its id, name and arguments repeat those of the answer's block.",
        _HERE | {"callId": "c1"} | _CALL,
    ),
    _example(
        "tool/result",
        'Each call gets one result before its step ends. The message of a failed call has `"isError": true`.',
        _HERE | {"message": _RESULT | {"content": _text("Rain, 8 degrees.")}},
        surfaceOp="append",
        sourceEventSeqs=[6],
    ),
    _example("step/end", None, _HERE),
    _example(
        "turn/end",
        "Other kinds of reason are `aborted`, `error`, `blocked`, `max-tokens`, `interrupted` and `forked`.",
        {"turn": 1, "reason": {"kind": "completed"}},
    ),
    _example(
        "session/title",
        "`messageSeqs` lists the person's messages that the title comes from. It is empty if `source.kind` is `user`.",
        {"title": "Oslo weather", "messageSeqs": [3], "source": {"kind": "fallback"}},
    ),
    _example(
        "compaction/start", "`turn` is the open turn, or null between turns.", {"compactionId": "k1", "turn": None}
    ),
    _example(
        "compaction/summary",
        "`shadowedSeqs` lists the messages that the summary stands for.",
        {"compactionId": "k1", "summary": _SUMMARY, "shadowedRange": {"start": 3, "end": 7}, "shadowedSeqs": [3, 5, 7]},
    ),
    _example(
        "user/message",
        "This message does the replacing. From here on, the model is sent it in place of those three.",
        _CHECKPOINT | {"content": _SUMMARY},
        surfaceOp={"op": "replace", "startSeq": 3, "endSeq": 7},
        sourceEventSeqs=[3, 5, 7],
    ),
    _example("compaction/end", "If the compaction failed, it also has `error`.", {"compactionId": "k1", "turn": None}),
]


def _json(value, indent="", taken=0):
    """JSON on one line if it fits, and otherwise a member to a line."""
    flat = json.dumps(value)
    if len(indent) + taken + len(flat) <= 110 or not isinstance(value, dict):
        return flat
    inner = indent + "  "
    members = (f'{inner}"{key}": {_json(each, inner, len(key) + 4)}' for key, each in value.items())
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"


def render():
    events = "".join(f"{_json({'seq': seq} | event)}\n" for seq, (_, event) in enumerate(EXAMPLES))
    remarks = "| Seq | Type | Note |\n|---|---|---|\n" + "".join(
        f"| {seq} | `{event['type']}` | {remark} |\n" for seq, (remark, event) in enumerate(EXAMPLES) if remark
    )

    tables = [
        f"## {title}\n\n| Type | Meaning |\n|---|---|\n"
        + "".join(f"| `{kind}` | {meaning} |\n" for kind, meaning in types.items())
        for title, types in GROUPS.items()
    ]
    return "\n".join([_INTRODUCTION, f"```json\n{events}```\n", remarks, *tables, _OWN])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
