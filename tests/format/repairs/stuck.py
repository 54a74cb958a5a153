"""Logs that the harness cannot continue. Each function makes one, and returns the texts that the model must be sent."""

import copy

from tests.format.repairs.logs import Event, text

# By name, the function, the fault that repair reports, and the versions that can have it.
KINDS = {}
TURN = ["q1", "a1", "r1.0", "r1.1"]


def kind(fault, since=0):
    def register(make):
        KINDS[make.__name__] = make, fault, range(since, 5)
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

    KINDS[f"a_compaction_without_{member}"] = make, "compaction-member", range(5)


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


@kind("blank-model")
def answers_that_name_no_model(log):
    log.exchange("q0", "a0"), log.end_inherited_part()
    log.start_turn(), log.start_step(), log.user("q1"), log.request(config={"provider": "", "model": ""})
    log.answer("a1"), log.end_step(), log.end_turn()
    first, second = log.of_type("assistant/message")
    first.message["source"].update(provider="", model=None)
    del second.message["source"]["model"]
    return ["q0", "a0", "q1", "a1"]


@kind("wrong-source")
def answers_and_results_with_other_sources(log):
    _, _, results = log.tool_turn("c", "d")
    log.exchange("q2", "a2"), log.exchange("q3", "a3")
    first, second, third = log.of_type("assistant/message")
    first.message["source"]["kind"], second.message["source"] = "assistant", log.plugin("acme")
    results[0].message["source"]["kind"] = "user"
    del third.message["source"], results[1].message["source"]
    return [*TURN, "q2", "a2", "q3", "a3"]


@kind("foreign-result")
def anthropic_results(log):
    _, _, results = log.tool_turn("c", "d", "e")
    bodies = [{"content": text("r1.0"), "is_error": False}, {"content": "r1.1", "is_error": True}, {"is_error": None}]
    for result, call_id, body in zip(results, "cde", bodies, strict=True):
        result.message["content"] = [{"type": "tool_result", "tool_use_id": call_id, **body}]
    return [*TURN, ""]


def gather_results(log, results):
    """Put the results in the first one's row, as Anthropic's API has them in one message."""
    bodies = map(log.body, results)
    blocks = [{"type": "tool_result", "tool_use_id": it["toolCallId"], "content": it["content"]} for it in bodies]
    results[0].message["content"] = blocks
    log.events = [event for event in log.events if event not in results[1:]]
    log.surface = [event for event in log.surface if event not in results[1:]]


@kind("foreign-result")
def anthropic_results_in_one_row(log):
    gather_results(log, log.tool_turn("c", "d", "e")[2])
    log.exchange("q2", "a2")
    return [*TURN, "r1.2", "q2", "a2"]


@kind("foreign-result")
def anthropic_results_in_one_row_that_a_summary_hides(log):
    gather_results(log, log.tool_turn("c", "d")[2])
    log.exchange("q2", "a2")
    log.compact(log.surface[:3], "summary")
    return ["summary", "q2", "a2"]


@kind("retired-shape", since=4)
def rows_of_v3_under_a_v4_header(log):
    log.version = 3
    log.tool_turn("c", "d"), log.compact(log.surface[:1], "summary"), log.end_inherited_part()
    log.start_turn(), log.start_step(), log.user("q2", log.plugin("acme"))
    log.prune(log.result(log.call(log.answer("a2", "c").calls[0]), "long"), "short")
    log.version = 4
    log.result(log.call(log.answer("a3", "d").calls[0]), "r3"), log.end_step(), log.end_turn()
    return ["summary", *TURN[1:], "q2", "a2", "short", "a3", "r3"]


def update(log, words, *, role="system", source=None, hiding=None, **numbers):
    """A system or developer message, by default from the system prompt."""
    source = source or log.plugin("@deepseek-ai/dsh-system-prompt", "system-prompt")
    message = {"id": f"y{len(log.events)}", "role": role, "source": source, "content": text(words) if words else []}
    data = log.here | numbers | {"message": message}
    return log.replace(f"{role}/message", data, hiding) if hiding else log.show(f"{role}/message", data)


@kind("rewind-marker", since=3)
def messages_erased_by_system_messages(log):
    eraser = log.plugin("acme")
    log.exchange("q0", "a0"), log.tool_turn("c", "d"), log.exchange("q2", "a2")
    update(log, "", source=eraser, hiding=log.surface[2:6], turn=2), log.end_inherited_part()
    log.exchange("q3", "a3"), update(log, "", source=eraser, hiding=log.surface[-2:])
    log.start_turn(), log.start_step(), log.user("q4")
    update(log, "", source=eraser, hiding=log.surface[:2], turn=1), update(log, "", source=eraser)
    log.answer("a4"), log.end_step(), log.end_turn()
    return ["q2", "a2", "q4", "a4"]


@kind("wrong-source", since=3)
def system_messages_with_a_plugins_text(log):
    log.exchange("q1", "a1"), log.exchange("q2", "a2")
    update(log, "erased", source=log.plugin("acme"), hiding=log.surface[2:])
    log.of_type("system/message")[0].message.update(source=log.plugin("acme"), content=text("prompt"))
    return ["prompt", "q1", "a1", "erased"]


@kind("stale-step", since=4)
def markers_that_name_other_steps(log):
    for number, numbers in enumerate([{"turn": 7}, {"step": 2}, {"turn": 1}, {"turn": 5, "step": 1}, {"step": 0}]):
        log.start_turn(), log.start_step(), log.user(f"q{number}")
        update(log, "", role="developer", source=log.plugin("acme"), hiding=[log.user(f"note{number}")], **numbers)
        log.answer(f"a{number}"), log.end_step(), log.end_turn()
    update(log, "", role="developer", source=log.plugin("acme"), hiding=log.surface[:-3], turn=1)
    return ["q4", "a4"]


@kind("stale-step", since=3)
def a_prompt_and_an_update_that_name_other_steps(log):
    log.exchange("q1", "a1"), log.start_turn(), log.start_step(), log.user("q2"), update(log, "new", turn=1)
    log.answer("a2"), log.end_step(), log.end_turn()
    log.of_type("system/message")[0].data["step"] = 4
    return ["q1", "a1", "q2", "new", "a2"]


def answer_in_next_step(log, words, *updates):
    log.end_step(), log.start_step()
    for each in updates:
        update(log, each)
    return log.answer(words)


@kind("stranded-update", since=3)
def updates_between_answers(log):
    log.start_turn(), log.start_step(), log.user("q1"), log.answer("a1"), answer_in_next_step(log, "a2", "u1", "u2")
    log.end_step(), log.end_turn(), log.end_inherited_part()
    log.start_turn(), log.start_step(), update(log, "u3"), log.user("q2"), log.answer("a3")
    answer_in_next_step(log, "a4", "u4"), log.end_step(), log.end_turn()
    return ["q1", "a1", "a2", "u1", "u2", "u3", "q2", "a3", "a4", "u4"]


@kind("stranded-update", since=4)
def updates_whose_input_was_hidden(log):
    log.start_turn(), log.start_step(), log.user("q1"), log.answer("a1"), log.end_step(), log.start_step()
    log.result(log.call(log.answer("a2", "c").calls[0]), "r"), answer_in_next_step(log, "a3", "u1")
    update(log, "digest", role="developer", source=log.plugin("acme"), hiding=log.surface[2:4])
    log.end_step(), log.end_turn(), log.exchange("q2", "a4")
    return ["q1", "a1", "a3", "q2", "digest", "u1", "a4"]


@kind("stranded-update", since=4)
def an_update_in_place_of_the_first_input(log):
    log.start_turn(), log.start_step(), update(log, "prompt"), log.user("q1"), log.request(), log.answer("a1")
    update(log, "digest", role="developer", source=log.plugin("acme"), hiding=log.surface[1:2])
    log.end_step(), log.end_turn(), log.exchange("q2", "a2")
    return ["prompt", "a1", "q2", "digest", "a2"]
