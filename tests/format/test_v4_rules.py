"""Each rule of the current format, with the least that breaks it. A begun log has its system message at seq 2."""

import pytest

import turnlog
from tests.format.cases import assert_harness_agrees, case, closed, do, each, edit, header
from tests.format.logs import GONE, ROUTE, Log, call, image, restore, text
from tests.format.scenes import SCENES, TOOL
from tests.support.harness import needs_harness
from turnlog.format.v4.turns import NOT_STARTED, NOT_STARTED_TEXT

ADDITION = {"type": "tool-addition", "toolName": "ls"}
RESULT_BLOCK = {"type": "tool-result", "toolCallId": "c1", "content": []}
USER, ANSWER, ASKS = do("user"), do("assistant"), do("assistant", [call()])
PICTURES = do("user", [image(), text(), image()])
END_STEP, END_TURN, REQUEST = do("end_step"), do("end_turn"), do("request")
COMPACT, RESUMED = do("compaction", "start"), do("add", "session/end-seed", {})
RUN = do("add", "command/run", {"commandId": "x"})


def v4(*steps):
    return case(4, *steps)


def after(scene, *steps):
    return v4(SCENES[scene][0], *steps)


def replace(method, *seqs, **more):
    return lambda log: getattr(log, method)(**log.replacing(*seqs) | more)


def streaming(chunk):
    return do("assistant", stream=[{"type": "chunk", "time": 1, "chunk": chunk}])


def offload(*targets):
    return do("add", "image/offload", {"targets": [{"seq": seq, "imageIndexes": indexes} for seq, indexes in targets]})


def title(seqs, kind="fallback"):
    return do("add", "session/title", {"messageSeqs": seqs, "source": {"kind": kind}})


def done(**more):
    return do("add", "command/done", {"commandId": "x", "kind": "success"} | more)


def not_started(message_id, words=NOT_STARTED_TEXT, **envelope):
    return do("result", "c1", [text(words)], error=NOT_STARTED, message_id=message_id, **envelope)


def prune(*seqs):
    return lambda log: log.add("compaction/prune", log.span(*seqs))


def headless(log):
    log.rows.pop()
    log.seq -= 1


RETRY_STARTED = do("add", "llm/retry-started", {"turn": 1, "step": 1, "retryId": "r1", "retry": 1})

BROKEN = {
    # The envelope
    "no data": (v4(USER, edit("data", GONE), closed), "lacks data"),
    "a time that is true": (v4(USER, edit("time", True), closed), "time is True"),
    "a gap": (v4(USER, edit("seq", 4), closed), "rows are missing"),
    "a repeated seq": (v4(USER, edit("seq", 2), closed), "seqs repeat"),
    "citing itself": (v4(do("user", sourceEventSeqs=[3]), closed), "not earlier"),
    "citing twice": (v4(do("user", sourceEventSeqs=[1, 1]), closed), "twice"),
    "falling ranges": (v4(do("user", sourceEventSeqs=[[1, 2], 0]), closed), "does not rise"),
    "a vast range": (v4(do("user", sourceEventSeqs=[[0, 2**53 - 1]]), closed), "more events than there are"),
    "citing nothing": (v4(do("user", sourceEventSeqs=[])), "sourceEventSeqs is empty"),
    "an answer that cites": (v4(do("assistant", sourceEventSeqs=[0])), "may not have sourceEventSeqs"),
    "a surfaceOp as v2 had it": (
        v4(USER, do("user", surfaceOp={"op": "replace", "start": 3, "end": 3})),
        "lacks endSeq",
    ),
    "no surfaceOp": (v4(do("user", surfaceOp=GONE)), "lacks surfaceOp"),
    "a packed row": (v4(do("packed", "a"), closed), "lacks seq, time"),
    # Messages
    "no id": (v4(USER, edit("data.id", "")), "data.id is ''"),
    "the retired plugin source": (v4(do("user", source={"kind": "plugin"})), "data.source.kind"),
    "a system message from a plugin": (v4(edit("data.message.source.kind", "plugin")), "data.message.source.kind"),
    "content that is no list": (v4(USER, edit("data.content", "hello")), "data.content"),
    "a result block in a message": (v4(do("user", [RESULT_BLOCK])), "tool-result block"),
    "a tool change by a user": (v4(do("user", [ADDITION])), "tool-addition block"),
    "a queued developer message": (v4(do("queue"), edit("data.inserted.0.role", "developer")), r"inserted\[0\].role"),
    "a result block for a team": (
        v4(do("add", "team/message/queued", {"message": {"content": [RESULT_BLOCK]}})),
        "tool-result",
    ),
    "a system image of no size": (v4(do("system", [image(width=0)])), "width is 0"),
    "an answer without a model": (v4(ANSWER, edit("data.message.source.model", GONE)), "lacks model"),
    "an answer with a bare string": (v4(do("assistant", ["hello"])), "not an object"),
    "an answer without a stream": (v4(ANSWER, edit("data.stream", GONE)), "lacks stream"),
    "a result block begun in a stream": (
        v4(streaming({"type": "block-start", "blockType": "tool-result"})),
        "does not belong",
    ),
    "a tool change ended in a stream": (v4(streaming({"type": "block-end", "block": ADDITION})), "does not belong"),
    "a result for two calls": (v4(do("tool_round"), edit("data.message.source.callId", "c2")), "two different calls"),
    "an error on a good result": (v4(do("tool_round"), edit("data.error", None)), "has an error"),
    # Requests and tool additions
    "a prompt in a request": (v4(do("request", system="")), "has a system prompt"),
    "no tools": (v4(do("request", tools=[])), "empty list of tools"),
    "no defaults": (v4(do("request", adapterDefaults={})), "is empty"),
    "a default for nothing": (v4(do("request", adapterDefaults={"maxTokens": True})), "its config lacks"),
    "deferLoading 1": (v4(do("request", tools=[TOOL | {"deferLoading": 1}])), "deferLoading"),
    "a request between turns": (v4(END_STEP, END_TURN, REQUEST), "no turn is open"),
    "an addition without a header": (v4(do("developer", [ADDITION])), "headerSeq exactly if"),
    "a header without an addition": (v4(REQUEST, do("developer", headerSeq=3)), "headerSeq exactly if"),
    "an addition of an unknown tool": (v4(REQUEST, do("developer", [ADDITION], headerSeq=3)), "defines the tool"),
    "an addition of a doubled tool": (
        v4(do("request", tools=[TOOL, TOOL]), do("developer", [ADDITION], headerSeq=3)),
        "defines the tool",
    ),
    "an addition with its tool": (after("tool_changes", edit("data.message.content.0.tool", {}, -3)), "in place"),
    "an addition beside null": (after("tool_changes", edit("data.message.content.1", None, -3)), "null block"),
    # The surface
    "replacing what is gone": (v4(USER, replace("user", 3), replace("user", 3)), "no longer visible"),
    "replacing backwards": (v4(USER, USER, replace("user", 4, 3)), "ends before it starts"),
    "replacing more than is cited": (v4(USER, USER, USER, replace("user", 3, 5)), "does not cite all"),
    "replacing past a cited range": (
        v4(USER, USER, replace("user", 3, 4, sourceEventSeqs=[[0, 3]])),
        "does not cite all",
    ),
    "a user replacing the head": (v4(replace("user", 2)), "only a system message"),
    "replacing the head and more": (v4(USER, replace("system", 2, 3)), "only a system message"),
    "a late head": (v4(headless, USER, do("system")), "began without one"),
    "a result replacing a message": (v4(USER, replace("result", 3)), "only replace one other"),
    "a result changing its id": (v4(do("tool_round"), replace("result", 5, message_id="new")), "more of a tool result"),
    "a result changing 0 to false": (after("tools", edit("data.meta.exit", False)), "more of a tool result"),
    # Turns, steps and calls
    "a turn in a turn": (v4(do("start_turn")), "turn 1 is still open"),
    "a skipped turn": (v4(END_STEP, END_TURN, do("add", "turn/start", {"turn": 3})), "next turn is 2"),
    "turn true": (v4(edit("data.turn", True, 0)), "next turn is 1"),
    "a step in a step": (v4(do("start_step")), "step 1 is still open"),
    "a skipped step": (v4(edit("data.step", 2, 1)), "next step is 1"),
    "a turn ending in a step": (v4(END_TURN), "step 1 is still open"),
    "an answer between steps": (v4(END_STEP, ANSWER), "no step is open"),
    "an answer in step true": (v4(ANSWER, edit("data.step", True)), "does not name the open step"),
    "an unanswered call": (v4(ASKS, END_STEP), "'c1' has no result"),
    "a call id in use": (v4(ASKS, ASKS), "already in use"),
    "a call without an id": (v4(do("assistant", [call("")])), "has no id"),
    "a call that nobody asked for": (v4(do("start_call")), "no tool call 'c1' is pending"),
    "a call started twice": (v4(ASKS, do("start_call"), do("start_call")), "already started"),
    "a call with other arguments": (v4(ASKS, do("start_call"), edit("data.arguments", "[]")), "name or arguments"),
    "a result of an unstarted call": (v4(ASKS, do("result")), "never started"),
    "a fork result with another seq": (v4(ASKS, not_started("forked-tool-result-c1-5")), "that a fork writes"),
    "a fork result citing by a pair": (after("fork_results", edit("sourceEventSeqs", [[4, 4]])), "that a fork writes"),
    # Dispatches, retries, titles and commands
    "a dispatch id used twice": (v4(do("dispatch"), do("dispatch")), "used before"),
    "a dispatch under a stranger": (v4(do("dispatch", parentCallId="d9")), "its parent"),
    "a dispatch settled twice": (after("dispatches", do("dispatch", settled=True)), "no such dispatch"),
    "a dispatch settled with 1 for true": (after("dispatches", edit("data.arguments.all", 1)), "no such dispatch"),
    "a retry of another provider": (v4(REQUEST, do("retry", provider="q")), "provider"),
    "a retry of another step": (v4(REQUEST, do("retry", step=2)), "latest step"),
    "a skipped retry": (v4(REQUEST, do("retry", 2)), "next retry is number 1"),
    "a chain with two ids": (v4(REQUEST, do("retry"), do("retry", 2, retryId="r2")), "retries before it"),
    "two chains with one id": (v4(REQUEST, do("retry"), do("retry", policyKey="j")), "other retries"),
    "a retry started twice": (v4(REQUEST, do("retry"), RETRY_STARTED, RETRY_STARTED), "no such retry"),
    "a user's title from a message": (v4(USER, title([3], "user")), "the user set the title"),
    "a command id used twice": (v4(RUN, RUN), "used before"),
    "a command never run": (v4(done()), "no such command"),
    "a command citing a command": (v4(RUN, done(sourceEventSeq=3)), "another command event"),
    # Compaction
    "two compactions": (v4(COMPACT, COMPACT), "another compaction"),
    "a compaction of no turn": (v4(do("compaction", "start", turn=None)), "not the open turn"),
    "a summary with no compaction": (v4(USER, do("summary", 3)), "is not open"),
    "two summaries": (v4(USER, COMPACT, do("summary", 3), do("summary", 3)), "already has a summary"),
    "an end with no outcome": (v4(COMPACT, do("compaction", "end")), "neither a summary nor an error"),
    "an end of another command": (v4(COMPACT, do("compaction", "end", error="", sourceCommandId="x")), "is not open"),
    "a checkpoint with no compaction": (
        v4(USER, replace("user", 3, source={"kind": "compact-checkpoint"})),
        "is not open",
    ),
    "a span with a hole": (v4(USER, USER, USER, prune(3, 5)), "shadowedSeqs is not"),
    "a span with the head": (v4(USER, prune(2, 3)), "first system message"),
    "a turn ending in a compaction": (v4(COMPACT, END_STEP, END_TURN), "while a compaction is open"),
    # Offloading
    "offloading nothing": (v4(offload()), "data.targets"),
    "offloading a missing image": (v4(PICTURES, offload((3, [2]))), "left to offload"),
    "offloading twice": (v4(PICTURES, offload((3, [0])), offload((3, [0]))), "left to offload"),
    "offloading out of order": (v4(PICTURES, offload((3, [1, 0]))), "do not rise"),
    "offloading from what is gone": (v4(PICTURES, replace("user", 3), offload((3, [0]))), "left to offload"),
    "naming a message twice": (v4(PICTURES, offload((3, [0]), (3, [1]))), "names a message twice"),
    # The cut, the catalog and deliveries
    "seeded without a marker": (v4(header(isSeeded=True)), "inherited part"),
    "a marker, but not seeded": (v4(do("inherit"), header(isSeeded=False)), "header says that there is none"),
    "a child listed twice": (v4(do("catalog"), do("catalog")), "listed twice"),
    "a continuable child with no label": (v4(do("catalog", label=GONE)), "lacks label"),
    "an unknown child of version 0": (v4(do("catalog", mode="unknown")), "data.version"),
    "delivered ahead": (v4(do("delivery", throughSeq=3)), "throughSeq"),
    "delivered for another session": (v4(do("inherit"), do("delivery", sessionId="parent")), "names another session"),
}

SOUND = {
    "stopping with everything open": v4(ASKS, do("start_call"), do("dispatch"), COMPACT),
    "any payload where no rule looks": v4(do("add", "todo/write", 7), do("add", "agent/inbox/spliced", None)),
    "an unknown ignorable event": v4(do("add", "acme/x", None, ignorable=True, surfaceOp=1, sourceEventSeqs=[])),
    "an ignorable retired type": v4(do("add", "tool/code-dispatch", {}, ignorable=True)),
    "time going backwards": v4(USER, edit("time", -5)),
    "a message between turns": v4(END_STEP, END_TURN, USER),
    "no head": v4(headless, USER),
    "null blocks": v4(do("user", [None, 1]), do("developer", [None])),
    "a call id used again": v4(do("tool_round"), do("tool_round")),
    "a stand-in with any number": v4(ASKS, not_started("interrupted-tool-result-c1-77")),
    "a fork result with any words": v4(ASKS, not_started("forked-tool-result-c1-4", "")),
    "a range that starts at the larger seq": v4(USER, USER, replace("user", 3), replace("user", 5, 4)),
    "citing more, in any order": v4(USER, USER, replace("user", 3, 4, sourceEventSeqs=[4, 0, 3])),
    "a title from a replaced message": v4(USER, replace("user", 3), title([3])),
    "a compaction that a marker abandons": v4(COMPACT, END_STEP, END_TURN, RESUMED),
    "a retry before any request": v4(do("retry", provider=GONE)),
    "inherited entries, unchecked": v4(do("catalog"), do("catalog", mode=7), do("inherit"), do("catalog")),
    "a delivery of another version": v4(do("delivery", sessionFormatVersion=9, sessionId=None)),
}

NOT_UNDERSTOOD = {
    "an unknown key": (v4(USER, edit("note", 1), closed), "unknown member 'note'"),
    "more in a surfaceOp": (v4(USER, replace("user", 3), edit("surfaceOp.keep", 3)), "unknown member 'keep'"),
    "an unknown request reason": (v4(do("request", "whim")), "data.reason"),
    "ignorable false": (v4(USER, edit("ignorable", False), closed), "ignorable is False"),
    "a surfaceOp on no message": (v4(do("say", "plan/mode", {})), "is no message"),
    "the wrong role": (v4(USER, edit("data.role", "assistant")), "data.role"),
    "a system message from elsewhere": (v4(edit("data.message.source.kind", "user")), "system-prompt"),
    "a stand-in with other words": (v4(ASKS, not_started("interrupted-tool-result-c1-4", "Sorry.")), "never started"),
    "a stand-in with a leading zero": (v4(ASKS, not_started("interrupted-tool-result-c1-04")), "never started"),
    "a title from an answer": (v4(ANSWER, title([3])), "no human's message"),
    "a title from nothing": (v4(title([])), "cites no messages"),
    "a title request by a user": (
        after("titles", edit("data.messages.0.source.kind", "user", -3)),
        "dsh-session-title-llm",
    ),
    "a failed command that cites": (v4(RUN, done(kind="error", sourceEventSeq=0)), "not 'success'"),
    "offloading from an answer": (v4(do("assistant", [image()]), offload((3, [0]))), "left to offload"),
    "an unknown required type": (v4(do("add", "acme/x", {})), "seq 3 .*'acme/x'.*newer harness or a plugin"),
    "a required plugin record": (v4(do("add", "plugin:acme/x", {})), "'plugin:acme/x' is unknown"),
    "a retired type": (v4(do("add", "tool/code-dispatch", {})), "'tool/code-dispatch' is unknown"),
    "the retired request reason": (
        v4(do("add", "request/header", {"header": {"config": ROUTE}, "reason": "fallback"})),
        "retired",
    ),
}


@each(BROKEN)
def test_a_broken_rule_is_corrupt_and_named(name):
    entry, rule = BROKEN[name]
    with pytest.raises(turnlog.CorruptLogError, match=f"{rule}.*turnlog repair"):
        restore(entry.log())


@each(SOUND)
def test_what_no_rule_forbids_is_read_as_stored(name):
    log = SOUND[name].log()
    read = restore(log)
    assert (read["events"], read["departures"]) == (log.rows, set())


@each(NOT_UNDERSTOOD)
def test_what_may_be_sound_is_not_called_corrupt(name):
    entry, reason = NOT_UNDERSTOOD[name]
    with pytest.raises(turnlog.UnsupportedFormatError, match=reason):
        restore(entry.log())


@pytest.mark.parametrize("version", range(5))
def test_the_callers_own_types_are_read_under_their_own_names(version):
    log = Log.begun(version)
    log.add("acme/x", {"n": 1})
    assert restore(log, event_types={"acme/x"})["events"][-1] == log.rows[-1] | {"seq": 3}


@pytest.mark.slow
@needs_harness
def test_the_harness_agrees(tmp_path):
    refused = {name: entry for name, (entry, _) in (BROKEN | NOT_UNDERSTOOD).items()}
    assert_harness_agrees(tmp_path, opens=SOUND, refuses=refused)
