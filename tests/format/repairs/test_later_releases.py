"""Repair in logs that have what later releases add to v4."""

import pytest

from tests.format.repairs import stuck
from tests.format.repairs.logs import Event, Log, text
from tests.format.repairs.test_rules import mend
from turnlog.format.delivery import DELIVERY


def delivery(log, session_id):
    log.add(DELIVERY, {"sessionFormatVersion": 4, "sessionId": session_id, "throughSeq": log.events[-1]})


def test_a_fork_without_a_parent_keeps_the_markers_that_it_inherited():
    log = Log(4).exchange("q1", "a1")
    delivery(log, "grandparent"), delivery(log, "parent"), log.end_inherited_part(), log.exchange("q2", "a2")
    del log.header["parentSession"]
    assert mend(log, is_refused=False).kinds == []
    delivery(log, "parent")
    result = mend(log)
    assert (result.kinds, len(result.of_type(DELIVERY))) == (["foreign-delivery"], 2)


def test_a_report_of_decisions_follows_the_last_decision():
    log = Log(4)
    _, calls, _ = log.tool_turn("c")
    decision = log.add("action-cards/decision", {"cardId": "a-a1", "action": "send", "phase": "done"})
    source = {"kind": "action-cards", "through": decision}
    log.add("agent/inbox/spliced", {"target": "next-turn", "start": 0, "inserted": [log.input("decided", source)]})
    log.start_turn(), log.start_step(), log.claim(), log.user("decided", source), log.end_step(), log.end_turn()
    log.events.remove(calls[0])

    result = mend(log)

    [moved] = result.of_type("action-cards/decision")
    reports = [result.of_type("agent/inbox/spliced")[0]["data"]["inserted"][0], result.messages[-1]]
    assert [each["source"]["through"] for each in reports] == [moved["seq"]] * 2
    assert moved["seq"] == log.events.index(decision) + 1


def test_a_system_message_loses_its_sections_only_if_its_blocks_change():
    log = Log(4).exchange("q", "a")
    head = log.of_type("system/message")[0].message
    sections = [{"name": "tone", "state": "active", "order": 1, "contentIndex": 1}]
    head["source"] |= {"sections": sections, "reset": True}
    head["content"] = [*text("notice"), *text("Be brief.")]
    log.insert(log.events[-1], Event("step/end", log.here))
    assert mend(log).messages[0]["source"]["sections"] == sections
    head["content"][0] = None
    assert mend(log).messages[0]["source"] == {"kind": "system-prompt"}


@pytest.mark.parametrize(
    "make",
    [stuck.answers_and_results_with_other_sources, stuck.messages_erased_by_system_messages],
)
def test_what_a_plugin_may_have_written_is_repaired_and_the_assumption_is_stated(make):
    expected = make(log := Log(4))
    result = mend(log)
    assert result.words == expected
    assert result.mended.faults[0].action.endswith("assuming that no newer harness wrote it")
