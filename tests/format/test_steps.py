"""What each step rewrites and what it refuses, seen in the v4 result.

A begun log of v0 to v2 has two events. The v4 result has three, so its own events start at `FIRST`.
"""

import hashlib

import pytest

import turnlog
from tests.format.cases import assert_harness_agrees, case, closed, do, each, edit, header
from tests.format.logs import ROUTE, call, restore, text
from tests.format.scenes import FAILURE, SCENES, TOOL, legacy_goal
from tests.support.harness import needs_harness
from turnlog.format.v4.turns import NOT_STARTED

FIRST = 3
USER, CHUNK, END_STEP = do("user"), do("chunk"), do("end_step")
FINISH = do("chunk", "finish", reason={"kind": "stop"})
PLAN, RESUMED = do("add", "plan/mode", {"active": True}), do("add", "session/end-seed", {})
CUT_IN = (END_STEP, do("queue"), do("start_turn"))
FLAT = {"content": [text()], "source": {"kind": "user"}}


def after(version, scene, *steps):
    return case(version, SCENES[scene][0], *steps)


def answers(*seqs):
    return do("assistant", sourceEventSeqs=list(seqs))


def ends(reason):
    return case(0, END_STEP, do("end_turn", reason))


def from_plugin(name):
    return do("user", source={"kind": "plugin", "plugin": name})


def at(path, seq=-1):
    """Picks a part of one event of the result."""

    def pick(read):
        value = read["events"][seq]
        for key in path.split("."):
            value = value[int(key) if key.isdigit() else key]
        return value

    return pick


def types(read):
    return " ".join(event["type"] for event in read["events"][FIRST:])


def cut(read):
    return read["inheritedEventCount"], types(read)


def run(time, *tokens, gaps=None):
    gaps = [1] * (len(tokens) - 1) if gaps is None else gaps
    return {"type": "text-chunks", "time0": time, "index": 0, "dt": gaps, "texts": list(tokens)}


def minted_system_id(log):
    name = f'["session-format-v2-to-v3","{log.header["id"]}",1,"step/start"]'
    return "v2-to-v3-system-" + hashlib.sha256(name.encode()).hexdigest()


REASON, STREAM = at("data.reason"), at("data.stream")

REWRITES = {
    # v0 to v1
    "a flat message gets an id": (
        case(0, do("say", "user/message", FLAT)),
        at("data"),
        FLAT | {"id": "legacy-message:s:2", "role": "user"},
    ),
    "steering is a user message": (case(0, do("say", "steering/message", FLAT | {"turn": 1})), types, "user/message"),
    "provenance is a source": (after(0, "flat_messages"), at("data.message.source", 6), ROUTE | {"kind": "model"}),
    "a flat replacement keeps the id": (after(0, "flat_messages"), at("data.message.id"), "legacy-message:s:7"),
    "a trigger is dropped": (case(0, edit("data.trigger", {"kind": "message"}, 0)), at("data", 0), {"turn": 1}),
    "aborted gets a cause": (ends({"kind": "aborted"}), REASON, {"kind": "aborted", "reason": {"kind": "legacy"}}),
    "disposed is aborted": (ends({"kind": "disposed"}), REASON, {"kind": "aborted", "reason": {"kind": "disposed"}}),
    "a failure is an error": (
        ends({"kind": "error", "step": 1, "failure": FAILURE}),
        REASON,
        {"kind": "error", "error": FAILURE},
    ),
    "a message is an error": (
        ends({"kind": "error", "step": 1, "message": "no"}),
        at("data.reason.error"),
        {"message": "no", "code": "UNKNOWN"},
    ),
    "a prefix is dropped": (case(0, do("request", messagePrefix=[1])), at("data.header"), {"config": ROUTE}),
    "retries share a minted id": (after(0, "missing_ids"), at("data.retryId", 5), "legacy-retry:s:3"),
    "a checkpoint gets its compaction": (
        after(0, "missing_ids"),
        at("data.source", -2),
        {"kind": "compact-checkpoint", "compactionId": "legacy-compaction:s:7"},
    ),
    # v1 to v2
    "chunks and packed rows join": (
        case(1, CHUNK, do("packed", "a", ""), answers([2, 4])),
        STREAM,
        [run(1002, "x", "a", "")],
    ),
    "they join across other events": (
        case(1, CHUNK, PLAN, CHUNK, answers(2, 4)),
        STREAM,
        [run(1002, "x", "x", gaps=[2])],
    ),
    "another block starts a run": (
        case(1, CHUNK, do("packed", "a", index=1), answers(2, 3)),
        at("data.stream.1.texts"),
        ["a"],
    ),
    "an unsafe gap starts a run": (
        case(1, CHUNK, edit("time", 1 - 2**53), CHUNK, answers(2, 3)),
        at("data.stream.1"),
        run(1003, "x"),
    ),
    "a nameless call stays a chunk": (
        case(1, do("chunk", "tool-call-delta", index=0, id="", argumentsDelta="")),
        at("data.stream.0.type"),
        "chunk",
    ),
    "events come before the answer": (
        case(1, CHUNK, USER, CHUNK, PLAN, answers(2, 4)),
        types,
        "user/message plan/mode assistant/message",
    ),
    "an attempt stays in its place": (
        case(1, CHUNK, USER, CHUNK, PLAN, END_STEP),
        types,
        "user/message assistant/attempt plan/mode step/end",
    ),
    "a finish ends an attempt": (
        case(1, CHUNK, FINISH, CHUNK, answers(4)),
        types,
        "assistant/attempt assistant/message",
    ),
    "citing nothing takes no stream": (case(1, CHUNK, answers()), STREAM, []),
    "a goal overtakes held events": (
        case(1, CHUNK, PLAN, legacy_goal),
        types,
        "goal/change user/message assistant/attempt plan/mode",
    ),
    "a range over overtaken events": (after(1, "legacy_goals"), at("sourceEventSeqs", -3), [6, 4]),
    "a range around a goal change": (
        case(1, USER, USER, legacy_goal, USER, do("user", sourceEventSeqs=[[0, 5]])),
        at("sourceEventSeqs"),
        [0, 1, 3, 4, 6, 7],
    ),
    "v1 closes a turn left open": (case(1, *CUT_IN), at("data", -2), {"turn": 1, "reason": {"kind": "interrupted"}}),
    "a marker at the cut is tagged": (case(1, RESUMED, do("inherit")), cut, (4, "session/end-seed session/end-seed")),
    "a missing marker is inserted": (
        case(1, USER, PLAN, header(seedLength=3)),
        cut,
        (4, "user/message session/end-seed plan/mode"),
    ),
    "a marker is added at the end": (case(1, USER, header(seedLength=3)), cut, (4, "user/message session/end-seed")),
    "an attempt may straddle the cut": (
        case(1, do("packed", "a"), do("packed", "b"), header(seedLength=3)),
        cut,
        (3, "session/end-seed assistant/attempt"),
    ),
    # v2 to v3
    "the head follows the first step": (case(2), at("data.message.id", 2), minted_system_id(case(2).log())),
    "a prompt replaces the head": (
        case(2, do("request", system="Hi")),
        at("surfaceOp", -2),
        {"op": "replace", "startSeq": 2, "endSeq": 2},
    ),
    "a repeated prompt adds nothing": (
        case(2, *[do("request", system="Hi")] * 2),
        types,
        "system/message request/header request/header",
    ),
    "empty members of a request go": (
        case(2, do("request", system="", tools=[], adapterDefaults={})),
        at("data.header"),
        {"config": ROUTE},
    ),
    "dispatches are renamed": (
        case(2, do("dispatch"), do("dispatch", settled=True)),
        types,
        "tool/ptc-dispatch-start tool/ptc-dispatch",
    ),
    "the preset is renamed": (case(2, header(agentPreset="code")), lambda read: read["header"]["agentPreset"], "ptc"),
    "references follow": (after(2, "compactions"), at("data.shadowedSeqs", -3), [3, 4, 5]),
    "a range leaves out what is inserted": (
        case(2, do("request", system="Hi"), do("user", sourceEventSeqs=[[0, 2]])),
        at("sourceEventSeqs"),
        [0, 1, 4],
    ),
    "a delivery is no reference": (case(2, USER, do("delivery", throughSeq=2)), at("data.throughSeq"), 2),
    # v3 to v4
    "a known plugin is a kind": (case(3, from_plugin("tools-ptc")), at("data.source"), {"kind": "ptc-mode"}),
    "the prompt plugin's context": (
        case(3, from_plugin("@deepseek-ai/dsh-system-prompt")),
        at("data.source.kind"),
        "runtime-context",
    ),
    "another plugin gets a prefix": (case(3, from_plugin("user")), at("data.source.kind"), "plugin:user"),
    "a result is lifted": (
        case(3, do("tool_round"), edit("data.message.content.0.tag", 2), edit("data.message.note", 1)),
        at("data.message"),
        {"role": "tool", "source": {"kind": "tool", "callId": "c1"}, "toolCallId": "c1", "content": [text("a.txt")]}
        | {"isError": False, "id": "result-c1", "plugin:message:note": 1, "plugin:result:tag": 2},
    ),
    "another block gets a prefix": (
        case(3, do("user", [{"type": "tool-addition"}])),
        at("data.content.0.type"),
        "plugin:tool-addition",
    ),
    "a later type gets a prefix": (
        case(3, do("add", "developer/message", 1, ignorable=True)),
        types,
        "plugin:developer/message",
    ),
    "v3 closes a turn left open": (case(3, *CUT_IN), types, "step/end agent/inbox/spliced turn/end turn/start"),
    "an offload follows": (after(3, "turn_left_open"), at("data.targets.0.seq", -4), 8),
    "a fork result may cite by a pair": (
        after(3, "fork_results", edit("sourceEventSeqs", [[4, 4]])),
        at("sourceEventSeqs"),
        [4],
    ),
}

# With the step that refuses, and its cause.
REFUSED = {
    "v0 with an unknown type": (case(0, do("add", "mode/set", {})), 0, "seq 2 .*newer harness or a plugin"),
    "an unknown message": (case(0, do("say", "acme/message", {}, ignorable=True)), 0, "takes part in the conversation"),
    "a missing member": (case(0, do("add", "plan/mode", {})), 0, "data lacks active"),
    "1 for true": (case(0, do("add", "plan/mode", {"active": 1})), 0, "data.active is 1"),
    "the fallback reason": (case(0, do("request", "fallback")), 0, "data.reason"),
    "a tagged marker in v0": (case(0, do("add", "session/end-seed", {"inherited": True})), 0, "unknown member"),
    "a descriptor of version 1": (case(0, do("descriptor", version=1)), 0, "data.version"),
    "a day that does not exist": (
        after(0, "hooks_and_schedules", edit("data.acceptedAt", "2026-02-29T00:00:00.000Z", -2)),
        0,
        "instant",
    ),
    "a goal that is misstated": (case(0, legacy_goal, edit("data.source.change.updatedAt", 9)), 0, "does not state"),
    "a flat result replacing no message": (after(0, "flat_messages", edit("surfaceOp.start", 0)), 0, "has no message"),
    "a member in the way of a rewrite": (ends({"kind": "disposed", "reason": 1}), 0, "'reason' would be overwritten"),
    "another session's delivery": (case(0, do("delivery", sessionId="other")), 0, "names another session"),
    "a legacy shape in v1": (case(1, do("say", "user/message", FLAT)), 1, "lacks id, role"),
    "an unknown chunk": (case(0, do("chunk", "noise")), 1, "data.chunk.type"),
    "citing some chunks": (case(1, CHUNK, CHUNK, answers(2)), 1, "exactly the chunks"),
    "citing no chunks": (case(1, CHUNK, do("assistant")), 1, "exactly the chunks"),
    "a reference to a chunk": (case(1, CHUNK, END_STEP, do("user", sourceEventSeqs=[2])), 1, "reference is 2"),
    "a range over a chunk": (case(1, CHUNK, END_STEP, do("user", sourceEventSeqs=[[0, 3]])), 1, "reference is 2"),
    "a held event's reference": (case(1, CHUNK, do("user", sourceEventSeqs=[2]), END_STEP), 1, "event at seq 3"),
    "a turn left open for no reason": (case(1, END_STEP, do("start_turn")), 1, "turn 1 is still open"),
    "a cut inside a packed row": (case(1, do("packed", "a", "b"), header(seedLength=3)), 1, "middle of an answer"),
    "a cut before an answer": (case(1, CHUNK, answers(2), header(seedLength=3)), 1, "middle of an answer"),
    "a message before any step": (
        case(2, lambda log: log.rows.pop(), USER, edit("seq", 1)),
        2,
        "before the first step",
    ),
    "a prompt outside a step": (case(2, END_STEP, do("request", system="Hi")), 2, "outside a step"),
    "an unknown block": (case(0, do("user", [{"type": "chart"}])), 2, "type is 'chart'"),
    "a minted id in use": (case(2, USER, lambda log: log.edit("data.id", minted_system_id(log))), 2, "minted"),
    "citing twice in v0": (case(0, do("user", sourceEventSeqs=[1, 1])), 2, "twice"),
    "a delivery of v3 in v2": (case(2, do("delivery", sessionFormatVersion=3)), 2, "not yet reached"),
    "a not-started number past 2^53": (
        case(
            2,
            do("assistant", [call()]),
            do("start_call"),
            do("result", error=NOT_STARTED, message_id=f"interrupted-tool-result-c1-{2**53}"),
        ),
        2,
        "its id does not say so",
    ),
    "v3 with a later type": (case(3, do("add", "job/settled", {})), 3, "'job/settled' is unknown"),
    "a plugin with no name": (case(3, do("user", source={"kind": "plugin"})), 3, "without a name"),
    "a result in a result": (case(3, do("tool_round", "c1", [{"type": "tool-result"}])), 3, "holds another"),
    "a block with no type": (case(3, do("user", [{}])), 3, "has no type"),
    "deferLoading in v3": (case(3, do("request", tools=[TOOL | {"deferLoading": True}])), 3, "deferLoading"),
    "a delivery of v4 in v3": (case(3, do("delivery", sessionFormatVersion=4)), 3, "not yet reached"),
    "a child listed twice": (case(3, do("catalog"), do("catalog")), 3, "listed twice"),
}

DAMAGED = {
    "a packed row with a gap too few": (case(0, do("packed", "a", "b", dt=[]), closed), "line 4 .*gaps"),
    "a packed row with more in it": (case(0, do("packed", "a", note=1), closed), "line 4 .*no valid packed row"),
    "a packed row out of sequence": (case(0, do("packed", "a"), edit("seq0", 3), closed), "line 4 .*rows are missing"),
    "a packed row past all time": (case(0, do("packed", "a", "b", dt=[2**53 - 1]), closed), "line 4 .*out of range"),
    "a cut past the end": (case(0, header(seedLength=3)), "not among the 2 events"),
    "a packed row in v2": (case(2, do("packed", "a"), closed), "line 4"),
    "a prompt in a v3 request": (case(3, do("request", system="")), "line 5 .*system prompt"),
    "the old surfaceOp in v3": (
        case(3, USER, do("user", surfaceOp={"op": "replace", "start": 3, "end": 3}), closed),
        "line 6",
    ),
    "an old log that breaks a v4 rule": (case(0, do("start_call")), "from v0 to v4, the event at seq 3"),
}

FURTHER, NOTE = "a payload member outside its list", {"note": 1}
# With what becomes of the log, and the departure that says that the harness refuses it.
READ_PAST = {
    "a further member": (case(0, PLAN, edit("data.note", 1)), at("data.note"), 1, FURTHER),
    "in a source": (case(2, USER, edit("data.source.note", 1)), at("data.source.note"), 1, FURTHER),
    "in a v3 system message": (case(3, edit("data.note", 1)), at("data.note"), 1, FURTHER),
    "in a legacy goal source": (
        case(0, legacy_goal, edit("data.source.note", 1)),
        at("data.source"),
        {"kind": "goal"} | NOTE,
        FURTHER,
    ),
    "in a bare reason": (ends({"kind": "disposed"} | NOTE), at("data.reason.note"), 1, FURTHER),
    "in an error reason": (
        ends({"kind": "error", "step": 1, "message": "no"} | NOTE),
        at("data.reason.note"),
        1,
        FURTHER,
    ),
    "beside a steering message": (
        case(0, do("say", "steering/message", {"turn": 1, "message": FLAT} | NOTE)),
        at("data.note"),
        1,
        FURTHER,
    ),
    "an unlisted source": (
        case(1, do("user", source={"kind": "acme"})),
        at("data.source.kind"),
        "acme",
        "a message source of a kind outside its list",
    ),
    "a version 2 descriptor": (
        case(0, do("descriptor", version=2)),
        at("data.version"),
        3,
        "a version 2 subagent descriptor",
    ),
    "an unknown ignorable event": (
        case(0, do("add", "acme/x", 1, ignorable=True)),
        types,
        "plugin:acme/x",
        "an unknown event type",
    ),
    "one with a later type's name": (
        case(1, do("add", "assistant/attempt", 1, ignorable=True)),
        types,
        "plugin:assistant/attempt",
        "an unknown event type",
    ),
}


@each(REWRITES)
def test_a_step_rewrites(name):
    entry, pick, expected = REWRITES[name]
    read = restore(entry.log())
    assert (pick(read), read["departures"]) == (expected, set())


@each(REFUSED)
def test_a_step_refuses_by_name(name):
    entry, version, cause = REFUSED[name]
    stored = entry.log().header["version"]
    refusal = f"^v{version}-to-v{version + 1} refuses this format v{stored} log at .*{cause}.*turnlog repair"
    with pytest.raises(turnlog.UnsupportedFormatError, match=refusal):
        restore(entry.log())


@each(DAMAGED)
def test_a_damaged_old_log_is_corrupt(name):
    entry, fault = DAMAGED[name]
    with pytest.raises(turnlog.CorruptLogError, match=fault):
        restore(entry.log())


@each(READ_PAST)
def test_what_the_harness_refuses_needlessly_is_carried_and_noted(name):
    entry, pick, expected, departure = READ_PAST[name]
    read = restore(entry.log())
    assert (pick(read), read["departures"]) == (expected, {departure})


@pytest.mark.slow
@needs_harness
def test_the_harness_agrees(tmp_path):
    opens = {name: entry for name, (entry, *_) in REWRITES.items()}
    refuses = {name: entry for name, (entry, *_) in (REFUSED | DAMAGED | READ_PAST).items()}
    assert_harness_agrees(tmp_path, opens=opens, refuses=refuses)
