"""Pairing calls across a log, and the other ways in which a session gets stuck."""

import sys

import pytest

from tests.format.repairs import stuck
from tests.format.repairs.logs import Event, Log, lines, text
from tests.format.repairs.test_rules import log, mend, seq_of, versions  # noqa: F401
from turnlog.format.header import inspect_header
from turnlog.format.repairs import mending
from turnlog.format.repairs.log import Options

# ruff: noqa: F811


@pytest.mark.parametrize(
    ("name", "log"),
    [(name, each) for name, (_, _, versions) in stuck.KINDS.items() for each in versions],
    indirect=["log"],
)
def test_a_stuck_log_is_mended_and_then_has_no_fault(log, name):
    make, fault, _ = stuck.KINDS[name]
    expected = make(log)

    result = mend(log, is_refused=False, ignore_types=["acme-*"])

    assert not result.obstacles
    assert fault in result.kinds
    assert result.words == expected
    assert mending.mend(result.mended.header, result.mended.lines, Options()).faults == []


@versions()
def test_the_block_decides_how_a_call_is_spelled(log):
    stuck.calls_spelled_otherwise(log)
    started = [(each["data"]["name"], each["data"]["arguments"]) for each in mend(log).of_type("tool/call")]
    assert started == [("ls", '{"é":"a1 0"}'), ("ls", '{"é":"a1 1"}')]


@versions()
def test_the_result_that_is_displaced_stays_in_the_log(log):
    stuck.two_different_results(log)
    [record] = mend(log).of_type("plugin:turnlog/tool/result")
    assert "r1.0" in str(record["data"])


@versions()
def test_a_result_that_may_be_late_or_a_second_one_is_declined(log):
    _, _, [late] = log.tool_turn("same")
    _, _, [own] = log.tool_turn("same")
    stuck.move(log, late, log.of_type("step/end")[1], turn=2)
    assert mend(log).words == ["q1", "a1", "r1.0", "q2", "a2", "r2.0"]
    late.cites = own.cites = None
    assert mend(log).obstacles == [("ambiguous-result", seq_of(log, late))]


@versions()
def test_results_keep_their_order_when_one_of_the_calls_that_share_an_id_has_no_start(log):
    _, calls, results = log.tool_turn("same", "same")
    log.events.remove(calls[0])
    results[0].cites = results[1].cites = None
    _, answer, *sent = mend(log).messages
    assert [each["toolCallId"] for each in sent] == [block["id"] for block in answer["content"][1:]]


@versions()
def test_a_summary_is_not_widened_over_another_message(log):
    _, _, results = log.tool_turn("c")
    log.insert(results[0], Event("user/message", log.input("steer"), surfaceOp="append"))
    log.compact(log.surface[:2], "summary")
    assert [kind for kind, _ in mend(log, is_refused=False).obstacles] == ["split-pair"]


@versions(0, 3, 4)
def test_a_private_block_is_replaced_only_if_it_is_named(log):
    stuck.a_private_block(log)
    mended = mend(log, is_refused=False).mended
    if log.version < 3:
        assert [fault.unknown_type for fault in mended.obstacles] == ["acme-picture"]
    else:
        assert mended.faults == []
        assert [name.removeprefix("plugin:") for name in mended.private_types] == ["acme-picture"]


def test_a_block_that_lacks_its_member_is_declined():
    made = Log(4).exchange("q", "a")
    made.surface[0].data["content"] = [*text("q"), {"type": "image"}]
    assert mend(made, is_refused=False).obstacles == [("bad-block", seq_of(made, made.surface[0]))]


def test_a_broken_setting_is_never_set_aside():
    made = Log(0).exchange("q", "a")
    setting = made.add("sandbox/mode", {"mode": "strictest"})
    assert mend(made).obstacles == [("malformed-row", seq_of(made, setting))]


@pytest.mark.slow
@pytest.mark.parametrize("call_id", ["same", ""])
def test_the_work_for_calls_that_share_an_id_is_linear(call_id):
    def calls_made(count):
        made = Log(4)
        _, starts, results = made.tool_turn(*[call_id] * count)
        first = made.events.index(starts[0])
        made.events[first : first + count] = reversed(starts)
        for result in results:
            result.cites = None
        header_line, *rows = lines(made.rows())
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            assert not mending.mend(inspect_header(header_line).require(), rows, Options()).obstacles
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls_made(400) < 4.4 * calls_made(100)
