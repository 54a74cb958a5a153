"""Logs that the harness cannot continue. Each function makes one, and returns the texts that the model must be sent."""

import copy

from tests.format.repairs.logs import Event, text

# By name, the function and the fault that repair reports.
KINDS = {}
TURN = ["q1", "a1", "r1.0", "r1.1"]


def kind(fault):
    def register(make):
        KINDS[make.__name__] = make, fault
        return make

    return register


def twin_of(log, event):
    twin = copy.copy(event)
    twin.data = copy.deepcopy(event.data, {id(each): each for each in log.events})
    return twin


def move(log, event, before, **numbers):
    log.events.remove(event)
    log.insert(before, event).data.update(numbers)


@kind("unadvertised-call")
def calls_without_blocks(log):
    answer, _, _ = log.tool_turn("c", "d")
    del answer.message["content"][1:]
    return TURN


@kind("unadvertised-call")
def calls_without_an_answer(log):
    answer, _, _ = log.tool_turn("c", "d")
    log.events = [event for event in log.events if event not in (answer, *(answer.cites or ()))]
    return ["q1", "", "r1.0", "r1.1"]


@kind("split-pair")
def a_summary_that_hides_a_call(log):
    log.tool_turn("c", "d"), log.exchange("q2", "a2")
    log.compact(log.surface[:3], "summary")
    return ["summary", "q2", "a2"]


@kind("split-pair")
def a_summary_that_hides_a_result(log):
    log.tool_turn("c", "d"), log.exchange("q2", "a2")
    log.compact(log.surface[3:], "summary")
    return ["q1", "summary"]


@kind("split-pair")
def a_summary_that_leaves_a_shortened_result(log):
    log.start_turn(), log.start_step(), log.user("q1")
    log.prune(log.result(log.call(log.answer("a1", "c").calls[0]), "long"), "short")
    log.end_step(), log.end_turn(), log.compact(log.surface[:2], "summary")
    return ["summary"]


@kind("untyped-block")
def strings_for_blocks(log):
    _, _, results = log.tool_turn("c", "d")
    log.body(results[0])["content"] = ["r1", None, {"text": ".0"}]
    log.of_type("user/message")[0].data["content"] = ["q", 1]
    return TURN


@kind("unknown-type")
def a_private_block(log):
    answer, _, results = log.tool_turn("c", "d")
    log.body(results[1])["content"].append({"type": "acme-picture", "ref": "p"})
    answer.records[-1]["chunk"] = {"type": "block-end", "index": 3, "block": {"type": "acme-picture"}}
    return [*TURN[:3], "r1.1[A block of type acme-picture was left out here.]"]


@kind("wrong-citation")
def a_users_title_that_cites(log):
    log.tool_turn("c", "d")
    log.add("session/title", {"title": "t", "messageSeqs": log.surface[:1], "source": {"kind": "user"}})
    return TURN


@kind("stale-bookkeeping")
def a_generated_title_that_cites_nothing(log):
    log.tool_turn("c", "d")
    log.add("session/title", {"title": "t", "messageSeqs": [], "source": {"kind": "fallback"}})
    return TURN


def compaction_without(member, *types):
    def make(log):
        log.tool_turn("c", "d"), log.compact(log.surface[:], "summary"), log.exchange("q2", "a2")
        for event in log.of_type(*types):
            del event.data[member]
        return ["summary", "q2", "a2"]

    KINDS[f"a_compaction_without_{member}"] = make, "compaction-member"


compaction_without("turn", "compaction/start", "compaction/end")
compaction_without("compactionId", "compaction/start")
compaction_without("shadowedSeqs", "compaction/summary")
compaction_without("shadowedRange", "compaction/summary")


@kind("second-result")
def a_result_twice(log):
    _, _, results = log.tool_turn("c", "d")
    log.insert(log.of_type("step/end")[0], twin_of(log, results[0]))
    return TURN


@kind("second-result")
def two_different_results(log):
    _, _, results = log.tool_turn("c", "d")
    second = log.insert(log.of_type("step/end")[0], twin_of(log, results[0]))
    log.body(second).update(content=text("better"), isError=True)
    return ["q1", "a1", "better", "r1.1"]


def edit_last_answer(log, words):
    message = copy.deepcopy(log.surface[-1].message) | {"id": words, "content": text(words)}
    stream = {"stream": []} if log.version >= 2 else {}
    log.replace("assistant/message", log.here | {"message": message} | stream, log.surface[-1:])


@kind("edited-answer")
def an_answer_edited_twice(log):
    log.exchange("q1", "a1"), edit_last_answer(log, "second"), edit_last_answer(log, "third"), log.exchange("q2", "a2")
    return ["q1", "third", "q2", "a2"]


@kind("edited-answer")
def an_answer_edited_in_a_fork(log):
    log.exchange("q1", "a1").end_inherited_part()
    edit_last_answer(log, "second"), log.exchange("q2", "a2")
    return ["q1", "second", "q2", "a2"]


@kind("late-result")
def results_in_a_later_turn(log):
    _, _, results = log.tool_turn("c", "d")
    _, _, later = log.tool_turn("c", "e")
    move(log, results[0], later[0], turn=2), move(log, results[1], later[1])
    results[1].cites = None
    return [*TURN, "q2", "a2", "r2.0", "r2.1"]


@kind("late-result")
def a_late_result_whose_call_is_summarised(log):
    _, _, results = log.tool_turn("c", "d")
    log.exchange("q2", "a2")
    move(log, results[1], log.of_type("step/end")[1], turn=2)
    log.compact(log.surface[:3], "summary")
    return ["summary", "q2", "a2"]


@kind("orphan-result")
def a_result_without_a_call(log):
    _, _, results = log.tool_turn("c", "d")
    message = log.result_message("m", "gone", "left over")
    log.insert(results[1], Event("tool/result", log.here | {"message": message}, surfaceOp="append"))
    return TURN


@kind("turn-restart")
def turns_that_start_again(log):
    log.exchange("q0", "a0").turn = 0
    log.tool_turn("c", "d"), log.exchange("q2", "a2")
    return ["q0", "a0", *TURN, "q2", "a2"]


@kind("call-mismatch")
def calls_spelled_otherwise(log):
    _, calls, _ = log.tool_turn("c", "d")
    calls[0].data["name"], calls[1].data["arguments"] = "LS", "{}"
    return TURN


@kind("stale-bookkeeping")
def a_prune_twice(log):
    log.start_turn(), log.start_step(), log.user("q1")
    result = log.result(log.call(log.answer("a1", "c").calls[0]), "long")
    log.prune(result, "short"), log.add("compaction/prune", log.shadow([result])), log.end_step(), log.end_turn()
    return ["q1", "a1", "short"]


@kind("second-result")
def a_result_shortened_twice(log):
    a_prune_twice(log)
    log.insert(log.of_type("step/end")[0], twin_of(log, log.of_type("tool/result")[1]))
    return ["q1", "a1", "short"]
