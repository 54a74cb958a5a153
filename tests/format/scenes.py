"""Short valid stretches of a log. Together they have every event type, source kind and block type of each version.

Each begins and ends inside a step, so they can follow one another.
"""

import json

from tests.format.logs import GONE, ROUTE, VERSIONS, Log, call, image, text
from turnlog.format.v4.turns import NOT_STARTED, NOT_STARTED_TEXT

SCENES = {}

TOOL = {"name": "ls", "description": "Lists files", "parameters": {"type": "object"}}
USAGE = {
    "inputTokens": 3,
    "outputTokens": 4,
    "totalTokens": 7,
    "cacheReadTokens": 0,
    "cacheWriteTokens": 1,
    "reasoningTokens": 2,
}
FAILURE = {"message": "busy", "code": "BUSY", "status": 429, "providerRetryAfterMs": 2.5, "requestId": "q1"}
INSTANT = "2026-02-28T23:59:59.000Z"
GOAL = {"id": "g1", "revision": 1, "objective": 'Ship "it" é\n', "phase": "active", "maxGoalRounds": 3}
GOAL_STATE = {"goal": GOAL, "roundsStarted": 0, "createdAt": 1, "updatedAt": 2}
GOAL_CLEARED = {"cleared": {"id": "g1", "revision": 1}, "clearedAt": 3}


def scene(first=0, last=4):
    def register(function):
        SCENES[function.__name__] = function, VERSIONS[first : last + 1]
        return function

    return register


def scenes_of(version):
    return {name: function for name, (function, versions) in SCENES.items() if version in versions}


def staged(version, name, session_id="s"):
    log = Log.begun(version, session_id)
    SCENES[name][0](log)
    return log


def goal_change(operation="create", state=GOAL_STATE):
    return {"kind": "goal/change", "version": 1, "operation": operation} | state


def legacy_goal(log, operation="create", state=GOAL_STATE):
    stated = json.dumps(state, separators=(",", ":"), ensure_ascii=False)
    source = {"kind": "goal", "goalId": "g1", "revision": 1, "round": 0, "change": goal_change(operation, state)}
    return log.user([text(f"<goal_state>{stated}</goal_state>")], source)


@scene()
def blocks(log):
    attachment = {"attachmentId": "f1", "name": "a.pdf", "bytes": 5}
    picture = image(name="a.png", originalDimensions={"width": 4, "height": 6})
    log.user([text("é😀\0\u2028\ud83d"), picture, {"type": "file", "attachment": attachment}])
    log.assistant([{"type": "reasoning", "text": "hm"}, text()])
    log.edit("data.usage", USAGE)
    log.edit("data.interrupted", True)
    log.edit("data.message.source.replayState", {"response": {"id": 1}})
    log.assistant([])
    log.user([])


@scene(3)
def third_party(log):
    block = {"type": "chart", "points": [1]}
    log.user([block], {"kind": "acme", "plugin": "kept"})
    log.user(source=log.plugin("acme", extra=1))
    chunks = [
        {"type": "block-start", "index": 0, "blockType": "chart"},
        {"type": "block-end", "index": 0, "block": block},
    ]
    log.assistant([block], [{"type": "chunk", "time": 1, "chunk": chunk} for chunk in chunks])
    log.tool_round("c7", [block])
    log.edit("data.message.note", 1)
    log.edit("data.message.content.0.tag", 2)
    log.add("acme/state", [1], ignorable=True, surfaceOp=7, sourceEventSeqs=[[0, 2]])


@scene()
def plugin_sources(log):
    log.user(source=log.plugin("tools-code-mode", sections=1, summary=None))
    log.user(source=log.plugin("@deepseek-ai/dsh-system-prompt", form="snapshot", sections=[{"name": "n", "text": ""}]))
    log.user(source=log.plugin("dsh-compaction-basic", form="notice", summary="s"))
    log.user(source=log.plugin("time-context", form="recall"))
    log.user(source={"kind": "user", "rpcId": "r", "clientTimeZone": "UTC"})


@scene()
def context_sources(log):
    change = {"action": "set", "scope": "", "path": "A.md", "digest": "d"}
    log.user(
        source={
            "kind": "agent-instructions",
            "form": "instructions",
            "changes": [change],
            "baseline": True,
            "baselineIdentity": "b",
        }
    )
    reference = {"sessionId": "other", "label": "", "capturedThroughSeq": 4, "compacted": False, "truncated": True}
    reference |= {
        "originalMessages": 3,
        "retainedMessages": 2,
        "omittedMessages": 1,
        "omittedBytes": 0,
        "inputIndex": 0,
    }
    reference |= {"capturedFormatVersion": 1} if log.version else {}
    log.user(source={"kind": "session-reference", "form": "recall", "version": 1, "references": [reference]})
    log.user(source={"kind": "skill-invocation", "name": "n", "form": "instructions"})
    log.user(
        source={
            "kind": "skill-catalog",
            "form": "catalog",
            "entries": [{"name": "n", "description": ""}],
            "update": True,
        }
    )


@scene()
def agent_sources(log):
    notice = {"form": "notice", "summary": "s"}
    log.user(source={"kind": "team-message", "teamId": "t", "messageId": "m", "senderId": "a", "senderName": ""})
    log.user(source={"kind": "goal", "goalId": "g1", "revision": 1, "round": 1})
    for kind in ("coordinator", "subagent-report", "agent-message"):
        log.user(source={"kind": kind, "form": "relay", "senderSessionId": "kid"})
    log.user(source={"kind": "subagent-settled", "senderSessionId": "kid"} | notice)
    log.user(source={"kind": "webhook", "provider": "p", "source": "s", "deliveryId": "d", "ruleId": "r"} | notice)


@scene()
def tools(log):
    log.assistant([call("c1"), call("c2")])
    started = log.start_call("c1")
    first = log.result("c1", [text(), image()], sourceEventSeqs=[started])
    log.edit("data.meta", {"exit": 0})
    name = f"interrupted-tool-result-c2-{log.seq}"
    log.result("c2", [text(NOT_STARTED_TEXT)], error=NOT_STARTED, message_id=name)
    log.add("compaction/prune", log.span(first))
    log.result("c1", [text("shorter")], **log.replacing(first))
    log.edit("data.meta", {"exit": 0})


@scene(3)
def fork_results(log):
    log.assistant([call("c3")])
    name = f"forked-tool-result-c3-{log.seq}"
    first = log.result("c3", error=NOT_STARTED, message_id=name)
    log.result("c3", [text("shorter")], error=NOT_STARTED, message_id=name, **log.replacing(first))


@scene()
def dispatches(log):
    log.dispatch()
    log.dispatch(parentCallId="d1", subCallId="d2")
    log.dispatch(settled=True)


@scene()
def requests(log):
    config = ROUTE | {"reasoningEffort": "high", "temperature": 0.5, "maxTokens": 9, "stop": ["x"]}
    prompt = {"system": "Be brief."} if log.version < 3 else {}
    log.request(config=config, tools=[TOOL], adapterDefaults={"reasoningEffort": True, "maxTokens": True}, **prompt)
    log.edit("data.startsSeries", True)
    log.add("request/context", ROUTE | {"contextWindow": 100})
    log.user()
    log.request("change", **({"tools": [], "adapterDefaults": {}} if log.version < 3 else {}))


@scene(3)
def system_messages(log):
    first = log.system(
        [
            text(),
            {"type": "reasoning", "text": ""},
            call(),
            image(name="n", originalDimensions={"width": 1, "height": 1}),
            {"type": "chart"},
        ]
    )
    log.system([], **log.replacing(first))
    log.system([text("Be kind.")], **log.replacing(2))


@scene(4)
def tool_changes(log):
    header = log.request(tools=[TOOL | {"deferLoading": True}, {"name": "bare"}])
    log.developer(
        [{"type": "tool-addition", "toolName": "ls"}, {"type": "tool-removal", "toolName": "rm"}], headerSeq=header
    )
    log.developer()
    log.developer([])


@scene()
def retries(log):
    log.request()
    log.retry(1, mode="normal", maxRetries=2, failure=FAILURE)
    log.add("llm/retry-started", log.here | {"retryId": "r1", "retry": 1})
    log.end_step()
    log.retry(2)
    log.retry(1, retryId="r2", policyKey="other")
    log.start_step()


@scene()
def titles(log):
    human = log.user()
    prompt = log.message(source=log.plugin("dsh-session-title-llm"))
    request = {"titleProvider": "llm", "messageSeqs": [human], "route": ROUTE, "system": "", "messages": [prompt]}
    log.add("session/title-llm-request", request | {"maxTokens": 9})
    source = {"kind": "provider", "provider": "llm", "model": ROUTE}
    log.add("session/title", {"title": "T", "messageSeqs": [human], "source": source})
    log.add("session/title", {"title": "Mine", "messageSeqs": [], "source": {"kind": "user"}})


@scene()
def commands(log):
    log.add("command/run", {"commandId": "x1", "name": "plan", "source": {"kind": "user"}, "args": ""})
    switched = log.add("plan/mode", {"active": True})
    log.add("command/done", {"commandId": "x1", "kind": "success", "text": "", "sourceEventSeq": switched})
    log.add("command/done", {"commandId": "x1", "kind": "error"})


@scene()
def compactions(log):
    seqs = [log.user(), log.assistant(), log.user()]
    command = {"sourceCommandId": "x9"}
    log.compaction("start", **command)
    log.summary(*seqs, maxTokens=0, usage=USAGE, rawOutput=[text()], llmStreamCall=True, **command)
    source = log.plugin("compact", "compact-checkpoint", compactionId="k1", **command)
    log.user([text("so far")], source, **log.replacing(*seqs))
    log.edit("sourceEventSeqs", [[seqs[0], seqs[-1]]])
    log.compaction("end", **command)


@scene()
def failed_compactions(log):
    log.end_step()
    log.end_turn()
    log.compaction("start", turn=None)
    log.compaction("end", turn=None, error="no")
    log.compaction("start", turn=None)
    log.start_turn()
    log.add("session/end-seed", {})
    log.start_step()


@scene()
def endings(log):
    log.next_turn({"kind": "error", "error": FAILURE})
    log.next_turn({"kind": "aborted", "reason": {"kind": "hook", "reason": ""}})
    log.next_turn({"kind": "acme", "more": 1})


@scene()
def inbox(log):
    log.queue(log.message(source=log.plugin("tools-code-mode")), target="next-step")
    log.add(
        "agent/inbox/spliced",
        {"target": "next-step", "start": 0, "inserted": [], "removedCount": 1, "outcome": "canceled"},
    )


@scene(0, 3)
def turn_left_open(log):
    log.end_step()
    log.queue()
    log.start_turn()
    log.start_step()
    first, second = log.user([image()]), log.user()
    if log.version == 3:
        log.add("image/offload", {"targets": [{"seq": first, "imageIndexes": [0]}]})
    log.add("session/title", {"title": "T", "messageSeqs": [first], "source": {"kind": "fallback"}})
    log.add("compaction/prune", log.span(second))
    log.user(**log.replacing(second) | {"sourceEventSeqs": [[0, second]]})


@scene(3)
def offloads(log):
    first, second = log.user([image(), text(), image(), image()]), log.tool_round("c4", [image()])
    log.add(
        "image/offload", {"targets": [{"seq": first, "imageIndexes": [0, 2]}, {"seq": second, "imageIndexes": [0]}]}
    )
    log.add("image/offload", {"targets": [{"seq": first, "imageIndexes": [1]}]})


@scene()
def settings(log):
    log.add("model/selection", ROUTE | {"reasoningEffort": "low"})
    log.add("agent-preset/selected", {"agentPreset": "code"})
    log.add("approval/asked", {"id": "a", "toolName": "ls", "callId": "c1", "reason": ""})
    log.add("approval/decided", {"id": "a", "outcome": "rejected"})
    log.add("approval/policy", {"policy": "never", "source": "delegation"})
    log.add("sandbox/mode", {"mode": "read-only", "source": "delegation"})
    log.add("permission/preset", {"preset": "safe"}, ignorable=True)
    log.add("feedback/record", {"text": "good"})
    log.add("todo/write", {"todos": [{"content": "", "status": "pending"}]})


@scene(2)
def later_types(log):
    item = {"messageId": "m", "version": "1", "rating": "positive", "createdAt": 1, "updatedAt": 2, "note": ""}
    log.add("feedback/message-put", {"sessionId": "s", "item": item})
    log.add("feedback/message-delete", {"sessionId": "s", "messageId": "m"})
    for kind in ("deliverables/presented", "workspace/changes") if log.version >= 3 else ():
        log.add(kind, {"files": []})
    for kind in ("job/registered", "job/settled", "working-directory/change") if log.version >= 4 else ():
        log.add(kind, None)


@scene()
def goals(log):
    blocked = GOAL | {"phase": "blocked", "blockedReason": {"code": "c", "message": "m"}}
    log.add("goal/change", goal_change("block", GOAL_STATE | {"goal": blocked}))
    log.add("goal/change", goal_change("clear", GOAL_CLEARED))


@scene()
def hooks_and_schedules(log):
    hook = {"turn": 1, "point": "Stop", "handlerId": "h"}
    log.add("hook/invoked", hook | {"dialect": "codex", "matcher": ""})
    log.add("hook/result", hook | {"decision": "pass", "durationMs": 0.5, "exitCode": -1, "stderrSummary": ""})
    for timing in ({"kind": "at"}, {"kind": "after", "afterSeconds": 1}, {"kind": "every", "everySeconds": 300}):
        schedule = {"id": "w", "prompt": "go", "scheduledAt": INSTANT} | timing
        log.add("schedule/change", {"version": 1, "operation": "create", "schedule": schedule})
    log.add("schedule/change", {"version": 1, "operation": "dispatch", "id": "w", "acceptedAt": INSTANT})
    log.add("schedule/change", {"version": 1, "operation": "delete", "id": "w"})


@scene()
def subagents(log):
    agent = {"agentProvider": "p", "agentModel": "m", "agentReasoningEffort": "low", "persona": "terse"}
    log.descriptor(toolFilter={"allow": ["ls"], "deny": []}, **agent)
    log.descriptor(mode="one-shot", label="")
    log.add("subagent/model-selection-policy", {"allowedModels": [ROUTE, ROUTE | {"model": "n"}]})


@scene(3)
def catalogs(log):
    log.catalog("a")
    log.catalog("b", mode="one-shot", label=GONE)
    log.catalog("c", mode="unknown", version=1)
    log.catalog("d", mode="external", version=2)


@scene()
def teams(log):
    team = {"version": 1, "teamId": "t"}
    member = {
        "id": "a",
        "name": "",
        "description": "",
        "provider": "",
        "context": "fork",
        "phase": "failed",
        "error": "",
    }
    task = {"id": "k", "revision": 1, "subject": "", "description": "", "status": "deleted", "ownerId": "a"}
    message = {"id": "m", "senderId": "a", "senderName": "", "targetId": "b", "delivery": "quiet", "content": [text()]}
    log.add("team/member", team | {"member": member})
    log.add("team/task", team | {"task": task | {"blockedBy": ["j"], "writeScopes": [""]}})
    log.add("team/message/queued", team | {"message": message})
    log.add("team/message/delivered", team | {"messageId": "m", "targetId": "b"})


@scene()
def workflows_and_searches(log):
    log.add("tool-workflow/run-start", {"runId": "w", "name": "n"})
    log.add("tool-workflow/agent-start", {"runId": "w", "seq": 1, "label": "", "childId": "kid", "phase": ""})
    log.add("tool-workflow/agent-end", {"runId": "w", "seq": 1, "outcome": "failed"})
    log.add("tool-workflow/run-end", {"runId": "w", "stopReason": "error"})
    body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": [text()]}]}
    body["tools"] = [{"type": "web_search_20250305", "name": "web_search", "max_uses": 1}]
    log.add("web/deepseek-search-llm-request", {"endpoint": "search", "apiVersion": "1", "body": body})


@scene()
def inheritance(log):
    log.delivery(sessionId="parent")
    log.inherit()
    log.delivery()
    if log.version:
        log.delivery(sessionFormatVersion=0, sessionId=None, throughSeq="any")


@scene(2)
def streams(log):
    chunks = [
        {"type": "block-start", "index": 0, "blockType": "text"},
        {"type": "block-end", "index": 0, "block": text()},
    ]
    stream = [{"type": "chunk", "time": 1, "chunk": chunk} for chunk in chunks]
    stream.insert(1, {"type": "text-chunks", "time0": 1, "index": 0, "dt": [1], "texts": ["hel", "lo"]})
    log.add("assistant/attempt", log.here | {"stream": stream})
    log.assistant(stream=stream)


@scene(0, 1)
def chunks(log):
    seqs = [log.chunk("block-start", index=0, blockType="text"), log.chunk(), *log.packed("a", "")]
    log.user()
    seqs += [*log.packed("\ud83d", "\ude00"), *log.packed("b"), log.chunk("block-end", index=0, block=text())]
    seqs += [log.chunk("usage", usage=USAGE), log.chunk("finish", reason={"kind": "stop"})]
    log.add("plan/mode", {"active": False})
    log.assistant(sourceEventSeqs=seqs)


@scene(0, 1)
def attempts(log):
    log.packed("h", "m", kind="reasoning-chunks")
    log.chunk("reasoning-delta", index=0, text="!")
    log.packed("{", kind="tool-call-chunks", index=1, id="c1", name="ls")
    log.chunk("tool-call-delta", index=1, id="c1", name="ls", argumentsDelta="}")
    log.chunk("tool-call-delta", index=1, id="", argumentsDelta="")
    log.chunk("finish", reason={"kind": "error"})
    log.chunk()
    log.user()
    log.assistant(sourceEventSeqs=[])
    log.assistant(sourceEventSeqs=[[log.packed("a", "b", "c")[0], log.seq - 1]])


@scene(0, 1)
def legacy_goals(log):
    log.chunk()
    held = log.user()
    overtaking = legacy_goal(log)
    log.next_turn()
    log.user(sourceEventSeqs=[[held, overtaking]])
    legacy_goal(log, "clear", GOAL_CLEARED)


@scene(0, 0)
def flat_messages(log):
    flat = {"content": [text()], "source": {"kind": "user"}}
    log.say("user/message", flat)
    log.say("steering/message", {"turn": 1} | flat)
    log.say("steering/message", {"turn": 1, "message": log.message()})
    log.say("assistant/message", log.here | {"content": [call("c5")], "provenance": ROUTE})
    log.start_call("c5")
    result = log.here | {"callId": "c5", "content": [text()], "isError": False}
    log.say("tool/result", result, **log.replacing(log.say("tool/result", result)))


@scene(0, 0)
def legacy_turns(log):
    log.next_turn({"kind": "aborted"})
    log.edit("data.trigger", {"kind": "message"}, row=-2)
    log.next_turn({"kind": "disposed"})
    log.next_turn({"kind": "error", "step": 1, "failure": FAILURE})
    log.next_turn({"kind": "error", "step": 1, "message": "no", "code": "NO"})


@scene(0, 0)
def missing_ids(log):
    log.request(messagePrefix=[1])
    log.retry(1, retryId=GONE)
    log.retry(2, retryId=GONE)
    old = log.user()
    log.add("compact/prune", log.span(old))
    log.add("compact/start", {"turn": log.turn})
    log.add("compact/summary", {"summary": []} | ROUTE | log.span(old))
    log.user(source=log.plugin("compact"), **log.replacing(old))
    log.add("compact/end", {"turn": log.turn})
