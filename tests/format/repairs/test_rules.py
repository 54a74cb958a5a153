"""Each rule on a small log, in every version in which its fault can occur."""

import copy
import itertools
import json

import pytest

from tests.format.repairs.logs import Event, Log, lines, text, words
from turnlog.format.current import visible_messages
from turnlog.format.errors import TurnlogError
from turnlog.format.header import inspect_header
from turnlog.format.repairs import mending, renumbering
from turnlog.format.repairs.loading import MOST_DAMAGED_ROWS
from turnlog.format.repairs.log import Options
from turnlog.format.restore import Restoration
from turnlog.format.step import Child


def versions(*numbers):
    return pytest.mark.parametrize("log", numbers or range(5), indirect=True)


@pytest.fixture
def log(request):
    return Log(request.param)


class Result:
    """What repair makes of a log, read back strictly unless it is declined."""

    def __init__(self, mended):
        self.mended = mended
        self.kinds = [fault.kind for fault in mended.faults]
        self.obstacles = [(fault.kind, fault.seq) for fault in mended.obstacles]
        if not self.obstacles:
            restoration = Restoration(mended.header)
            events = list(restoration.events([b"".join(mended.lines)]))
            self.events = [event.to_dict() for event in events]
            self.messages = list(visible_messages(events, restoration.validator.surface))
            self.words, self.seed_length = words(self.messages), restoration.seed_length

    def of_type(self, kind):
        return [event for event in self.events if event["type"] == kind]


def mend(log, *, is_refused=True, **options):
    header_line, *rows = lines(log.rows() if isinstance(log, Log) else log)
    header = inspect_header(header_line).require()
    if is_refused:
        with pytest.raises(TurnlogError):
            Restoration(header, options.get("children", [])).check([b"".join(rows)])
    return Result(mending.mend(header, rows, Options(**options)))


def seq_of(log, event):
    return log.rows()[1 + log.events.index(event)]["seq"]


@versions()
def test_an_unknown_type_is_ignored_only_if_named_and_never_if_it_is_a_message(log):
    log.exchange("q", "a")
    note = log.add("acme/note", {"n": 1})
    assert mend(log, ignore_types=["other/*"]).obstacles == [("unknown-type", seq_of(log, note))]
    kept = mend(log, ignore_types=["acme/*"]).events[-1]
    assert (kept["type"].removeprefix("plugin:"), kept["data"], kept["ignorable"]) == ("acme/note", {"n": 1}, True)
    note.envelope["surfaceOp"] = "append"
    assert mend(log, ignore_types=["*"]).obstacles == [("unknown-message-type", seq_of(log, note))]


@versions()
def test_all_faults_are_named_past_those_that_have_no_repair(log):
    log.tool_turn("c1")
    _, _, [result] = log.tool_turn("c2")
    log.exchange("q3", "a3").exchange("q4", "a4")
    log.tool_turn("c5"), log.insert(log.events[-2], Event("request/header", {"header": {}}))
    log.events.remove(result)
    third, fourth = log.of_type("user/message")[2:4]
    third.data["content"] = 7
    del fourth.data["id"]
    rows = log.rows()
    rows.remove(next(row for row in rows if row["type"] == "tool/call"))

    found = mend(rows).mended.faults

    assert [(fault.kind, fault.action is not None) for fault in found] == [
        ("missing-rows", False),
        ("unanswered-call", True),
        ("broken-rule" if log.version == 3 else "malformed-row", False),
        ("missing-id", True),
        ("malformed-row", False),
    ]
    assert found[3].seq == seq_of(log, fourth)


@versions()
def test_where_both_writers_have_real_rows_the_earlier_becomes_a_fork(log):
    log.exchange("q1", "a1")
    other = copy.deepcopy(log)
    shared = len(log.rows())
    rows = log.exchange("first", "one").rows() + other.exchange("second", "two").rows()[shared:]

    result = mend(rows)

    assert result.words == ["q1", "a1", "second", "two"]
    [fork] = map(Result, result.mended.forks)
    assert fork.words == ["q1", "a1", "first", "one"]
    assert fork.mended.header.parent_session == "s"
    assert fork.events[: fork.seed_length] == result.events[: fork.seed_length]
    assert fork.events[fork.seed_length - 1]["type"] == "step/start"  # The last that both wrote alike.


@versions()
def test_writers_that_take_turns_are_not_mixed(log):
    log.exchange("q1", "a1")
    other, shared = copy.deepcopy(log), len(log.rows())
    ours = log.exchange("first", "one").exchange("more", "three").rows()
    other.add("plan/mode", {"active": True})
    theirs = other.exchange("second", "two").rows()

    result = mend(ours[: shared + 4] + theirs[shared : shared + 2] + ours[shared + 4 :] + theirs[shared + 2 :])

    assert result.words == ["q1", "a1", "second", "two"]
    assert [Result(fork).words for fork in result.mended.forks] == [["q1", "a1", "first", "one", "more", "three"]]


def closers(log, rows, time):
    """What a process that took the log for crashed after these rows would add."""
    closed = copy.deepcopy(log)
    closed.events = closed.events[: len(rows) - 1]
    count = {kind: len(closed.of_type(kind)) for kind in ("turn/start", "turn/end", "step/start", "step/end")}
    here = {"turn": count["turn/start"], "step": 1}
    for call in closed.of_type("tool/call")[len(closed.of_type("tool/result")) :]:
        message = closed.result_message("interrupted-tool-result-x-1", call.data["callId"], "unknown", isError=True)
        closed.show("tool/result", here | {"message": message}, cites=[call])
    if count["step/start"] > count["step/end"]:
        closed.add("step/end", here)
    if count["turn/start"] > count["turn/end"]:
        closed.turn = here["turn"]
        closed.end_turn("interrupted")
    closed.add("session/end-seed", {})
    return closed, [row | {"time": time or row["time"]} for row in closed.rows()[len(rows) :]]


@pytest.mark.slow
@versions(0, 4)
@pytest.mark.parametrize("time", [1, None], ids=["at another time", "at the live rows' times"])
def test_closers_that_land_among_the_live_writers_later_rows_are_dropped(log, time):
    log.exchange("q1", "a1")
    first = len(log.rows())
    log.tool_turn("c"), log.add("plan/mode", {"active": True}), log.tool_turn("d"), log.exchange("q4", "a4")
    rows, expected = log.rows(), mend(log, is_refused=False).messages
    for seen, more in itertools.product(range(first, len(rows) - 8), range(1, 6)):
        late = closers(log, rows[:seen], time)[1]
        result = mend(rows[: seen + more] + late + rows[seen + more :])
        assert not result.obstacles and (result.messages, result.mended.forks) == (expected, ()), (seen, more)
        assert result.kinds.count("two-writers") == 1, (seen, more)
        unharmed = mend(rows[: seen + more], is_refused=False)
        assert mend(rows[: seen + more] + late, is_refused=False).messages == unharmed.messages, (seen, more)


@versions()
def test_late_closers_do_not_cut_a_compaction_in_two(log):
    log.exchange("q1", "a1")
    log.compact(list(log.surface), "summary")
    rows = log.rows()
    for seen in range(len(rows) - 4, len(rows) - 1):
        result = mend(rows[: seen + 1] + closers(log, rows[:seen], 1)[1] + rows[seen + 1 :])
        assert (result.words, result.mended.forks) == (["summary"], ())


@versions()
def test_the_process_that_wrote_late_closers_may_be_the_one_to_go_on(log):
    log.exchange("q1", "a1")
    log.start_turn(), log.start_step(), log.user("lost")
    seen = log.rows()
    other, late = closers(log, seen, 1)
    for _ in late:
        log.user("more")
    other.add("plan/mode", {"active": True})

    result = mend(log.rows() + late + other.exchange("q3", "a3").rows()[len(seen) + len(late) :])

    assert result.words == ["q1", "a1", "lost", "q3", "a3"]
    assert [Result(fork).words for fork in result.mended.forks] == [["q1", "a1", "lost", "more", "more", "more"]]


@versions()
def test_closers_that_land_after_the_real_rows_do_not_win(log):
    rows = log.exchange("q1", "a1").exchange("q2", "a2").rows()
    late = {"type": "session/end-seed", "seq": seq_of(log, log.of_type("turn/start")[1]), "time": 1, "data": {}}
    result = mend([*rows, late])
    assert (result.words, result.mended.forks) == (["q1", "a1", "q2", "a2"], ())


@versions()
def test_a_stale_writer_without_a_message_does_not_displace_the_conversation(log):
    log.exchange("q1", "a1")
    stale, shared = copy.deepcopy(log), len(log.rows())
    stale.add("plan/mode", {"active": True})

    result = mend(log.exchange("q2", "a2").exchange("q3", "a3").rows() + stale.rows()[shared:])

    assert result.words == ["q1", "a1", "q2", "a2", "q3", "a3"]
    assert [Result(fork).words for fork in result.mended.forks] == [["q1", "a1"]]


@versions()
def test_writers_whose_answers_would_fit_either_question_are_declined(log):
    log.exchange("q1", "a1")
    other, shared = copy.deepcopy(log), len(log.rows())
    ours, theirs = log.exchange("France?", "Paris").rows(), other.exchange("Peru?", "Lima!").rows()
    asked = max(place for place, row in enumerate(ours) if row["type"] == "user/message") + 1
    rows = ours[:asked] + theirs[shared:asked] + ours[asked:] + theirs[asked:]

    assert ("crossed-writers", ours[asked - 1]["seq"] + 1) in mend(rows).obstacles
    header_line, *body = lines(rows)
    beginning = mending.salvage(inspect_header(header_line).require(), body, Options()).beginning
    assert Result(beginning).words == ["q1", "a1", "France?"]


def test_ranges_of_citations_are_never_expanded(monkeypatch):
    log = Log(4)
    log.start_turn(), log.start_step()
    for _ in range(50):
        log.user("q")
    log.end_turn()
    rows = log.rows()
    for row in rows[6:-1]:
        row["sourceEventSeqs"] = [[0, row["seq"] - 1]]
    asked = []
    new_seq = renumbering._Numbering.new_seq
    monkeypatch.setattr(renumbering._Numbering, "new_seq", lambda self, seq: asked.append(seq) or new_seq(self, seq))

    result = mend(rows)

    assert result.kinds == ["unclosed-step"]
    assert result.of_type("user/message")[-1]["sourceEventSeqs"] == list(range(rows[-2]["seq"]))
    assert len(asked) < 3 * len(rows)


def test_too_many_branches_are_declined():
    rows = Log(4).exchange("q", "a").rows()
    rivals = [{"type": "plan/mode", "seq": len(rows) - 1, "time": n, "data": {}} for n in range(mending.MOST_FORKS + 2)]
    assert len(mend(rows + rivals[1:]).mended.forks) == mending.MOST_FORKS
    assert mend(rows + rivals).obstacles == [("two-writers", len(rows) - 1)]


@versions(0, 1)
@pytest.mark.parametrize("overlap", ["cd", "xy"])
def test_a_packed_row_that_overlaps_is_cut_only_where_it_is_equal(log, overlap):
    rows = log.exchange("q", "abcdef").rows()
    place, whole = next((place, row) for place, row in enumerate(rows) if row["type"] == "text-chunks")
    first = whole | {"data": whole["data"] | {"dt": [1] * 3, "texts": list("ab" + overlap)}}
    second = whole | {"seq0": whole["seq0"] + 2, "time0": whole["time0"] + 2}
    second["data"] = whole["data"] | {"dt": [1] * 3, "texts": list("cdef")}
    rows[place : place + 1] = [first, second]

    result = mend(rows)

    assert result.of_type("assistant/message")[0]["data"]["stream"][0]["texts"] == list("abcdef")
    assert ("repeated-rows" in result.kinds, len(result.mended.forks)) == ((True, 0) if overlap == "cd" else (False, 1))


@versions()
@pytest.mark.parametrize("stored", ["", "twice"])
def test_a_new_call_id_goes_everywhere(log, stored):
    log.start_turn(), log.start_step()
    answer = log.answer("a", stored, stored)
    calls = [log.call(block) for block in answer.calls]
    log.add("approval/asked", {"id": "ask", "toolName": "ls", "callId": stored})
    log.dispatch(stored, "sub")
    second = log.result(calls[1], "second")
    log.result(calls[0], "first")
    log.prune(second, "2nd")

    result = mend(log)

    ids = [block["id"] for block in result.messages[0]["content"][1:]]
    assert len(set(ids) - {""}) == 2
    assert [(each["toolCallId"], *words([each])) for each in result.messages[1:]] == [
        (ids[1], "2nd"),
        (ids[0], "first"),
    ]
    stream = result.of_type("assistant/message")[0]["data"]["stream"]
    assert [record["id"] for record in stream if "id" in record] == ids
    assert [record["chunk"]["block"]["id"] for record in stream if "block" in record.get("chunk", ())] == ids
    assert result.of_type("approval/asked")[0]["data"]["callId"] == ids[1]
    assert result.of_type("tool/ptc-dispatch")[0]["data"]["rootCallId"] == ids[1]


@versions(0, 1, 2)
def test_a_blank_id_and_name_come_from_the_first_delta_but_no_name_is_invented(log):
    answer, [call], _ = log.tool_turn("real")
    block = answer.records[2]["chunk"]["block"]
    block |= {"id": "", "name": ""}
    [ended] = [
        each for each in mend(log).of_type("assistant/message")[0]["data"]["stream"] if "block" in each.get("chunk", ())
    ]
    assert ended["chunk"]["block"] == answer.calls[0]

    answer.records[1]["name"] = answer.calls[0]["name"] = call.data["name"] = ""
    assert mend(log).obstacles == [("nameless-call", seq_of(log, answer))]


@versions()
def test_one_result_for_two_calls_of_one_id_is_not_guessed_at(log):
    _, _, results = log.tool_turn("same", "same")
    log.events.remove(results[0])
    assert mend(log).words[2:3] == ["r1.1"]
    results[1].cites = None
    assert mend(log).obstacles == [("ambiguous-result", seq_of(log, results[1]))]


@versions()
def test_an_unanswered_call_gets_an_error_next_to_it_and_never_a_success(log):
    _, calls, results = log.tool_turn("began", "never")
    log.events = [event for event in log.events if event not in (calls[1], *results)]
    log.insert(log.of_type("step/end")[0], Event("user/message", log.input("steer"), surfaceOp="append"))

    result = mend(log)

    assert [each["role"] for each in result.messages] == ["user", "assistant", "tool", "tool", "user"]
    codes = [event["data"]["error"]["code"] for event in result.of_type("tool/result")]
    assert codes == ["TOOL_OUTCOME_UNKNOWN", "TOOL_NOT_STARTED"]


@versions()
def test_a_result_that_came_after_its_turn_is_used_rather_than_a_stand_in(log):
    _, _, [result] = log.tool_turn("c")
    log.events.remove(result), log.events.append(result)
    assert (mend(log).kinds, mend(log).words) == (["late-result"], ["q1", "a1", "r1.0"])


def test_the_flat_shapes_of_v0_are_mended_too():
    log = Log(0)
    answer, _, [result] = log.tool_turn("")
    answer.data = {
        "turn": 1,
        "step": 1,
        "content": answer.message["content"],
        "provenance": {"provider": "p", "model": "m"},
    }
    result.data = {"turn": 1, "step": 1, "callId": "", "content": "bare", "isError": False}
    mended = mend(log)
    assert (mended.kinds, mended.words) == (["empty-call-id", "bare-string"], ["q1", "a1", "bare"])


@versions()
@pytest.mark.parametrize("lacking", [(0,), (1,), (0, 1)])
def test_queued_input_and_the_message_it_became_share_their_id(log, lacking):
    queued = log.queue("q")
    log.claim(), log.exchange("q", "a")
    for place in lacking:
        del (queued.data["inserted"][0], log.of_type("user/message")[0].data)[place]["id"]
    del queued.data["inserted"][0]["role"]
    result = mend(log, is_refused=False)
    assert result.events[0]["data"]["inserted"] == result.messages[:1]


@versions(0, 1, 2)
@pytest.mark.parametrize(
    ("stored", "carried"),
    [
        ({"kind": "plugin", "plugin": "acme", "form": "notice"}, {"kind": "plugin:acme", "form": "notice"}),
        ({"kind": "plugin", "plugin": "goal", "form": "odd"}, {"kind": "goal", "form": "odd"}),
        ({"kind": "agent-instructions", "form": "instructions"},) * 2,
    ],
)
def test_a_source_that_lacks_a_member_is_carried_as_it_is(log, stored, carried):
    log.start_turn(), log.start_step(), log.user("q", stored)
    result = mend(log)
    assert (result.kinds, result.messages[0]["source"]) == (["source-shape"], carried)


@pytest.mark.parametrize(("plugin", "kind"), [("acme", "plugin:acme"), ("time-context", "time-context"), (None, None)])
def test_a_retired_source_is_renamed_as_the_last_step_would(plugin, kind):
    log = Log(4)
    log.start_turn(), log.start_step(), log.user("q", {"kind": "plugin", "plugin": plugin, "n": 1})
    if kind:
        assert mend(log).messages[0]["source"] == {"kind": kind, "n": 1}
    else:
        assert mend(log).obstacles == [("nameless-source", 3)]


@versions(0, 2, 4)
def test_flat_replay_state_is_wrapped_in_both_places_alike(log):
    answer = log.exchange("q", "a").of_type("assistant/message")[0]
    for holder in (answer.message["source"], answer.records[-1]["chunk"]):
        holder["replayState"] = {"kind": "pi-ai", "version": 1, "blocks": [1]}
    data = mend(log, is_refused=False).of_type("assistant/message")[0]["data"]
    wrapped = {"response": {"kind": "pi-ai", "version": 1}, "blocks": [1]}
    assert data["message"]["source"]["replayState"] == data["stream"][-1]["chunk"]["replayState"] == wrapped


def rewind(log, span, content=(), step=0):
    message = {"id": "m", "role": "assistant", "content": list(content), "source": {"kind": "model"}}
    return log.replace("assistant/message", {"turn": log.turn, "step": step, "message": message}, span)


@versions(0, 1)
@pytest.mark.parametrize("place", ["bare", "in an unused step", "after the cut", "last after the cut"])
def test_a_rewind_marker_goes_on_hiding_what_it_hid(log, place):
    log.exchange("q1", "a1").exchange("regret", "a2")
    if "cut" in place:
        log.end_inherited_part()
    if "step" in place:
        log.start_step(), rewind(log, log.surface[2:], step=2), log.end_step()
    else:
        rewind(log, log.surface[2:])
    if "last" not in place:
        log.exchange("q3", "a3")
        log.compact(log.surface[1:4], "summary")

    result = mend(log)

    assert result.kinds == ["rewind-marker"]
    assert result.words == (["q1", "a1"] if "last" in place else ["q1", "summary", "a3"])
    assert (result.of_type("developer/message")[0]["seq"] > result.seed_length > 0) == ("cut" in place)


def test_an_answer_that_replaces_others_in_the_middle_is_declined():
    log = Log(0).exchange("q", "a").exchange("q2", "a2")
    edit = rewind(log, log.surface[1:2], text("edited"))
    assert mend(log).obstacles == [("edited-answer", seq_of(log, edit))]


@versions(0, 1)
def test_an_answer_cites_no_chunk_from_before_a_retry(log):
    log.start_turn(), log.start_step(), log.request()
    failed = log.add("text-chunks", log.here | {"index": 0, "dt": [], "texts": ["lost"]})
    log.retry(1, "r")
    log.answer("ok").cites.insert(0, failed)
    result = mend(log)
    assert result.of_type("assistant/attempt")[0]["data"]["stream"][0]["texts"] == ["lost"]
    assert result.of_type("assistant/message")[0]["data"]["stream"][0]["texts"] == ["o", "k"]


@versions()
def test_opening_messages_keep_their_order_behind_the_system_message(log):
    log.user("notice")
    greeting = log.answer("hello")
    log.events = [event for event in log.events if event.type.endswith("/message")]
    greeting.cites = None
    result = mend(log.exchange("q", "a"))
    assert result.words == ["notice", "hello", "q", "a"]
    assert [event["type"] for event in result.events[:3]] == ["turn/start", "step/start", "system/message"]


@versions(3, 4)
def test_a_system_message_is_put_first_only_within_its_own_step(log):
    log.exchange("q1", "a1").exchange("q2", "a2")
    [system] = log.of_type("system/message")
    system.message["content"] = text("prompt")
    log.events.remove(system)
    log.insert(log.of_type("assistant/message")[0], system)
    assert mend(log).words == ["prompt", "q1", "a1", "q2", "a2"]

    log.events.remove(system)
    log.insert(log.of_type("user/message")[1], system).data["turn"] = 2
    assert mend(log).words == ["q1", "a1", "prompt", "q2", "a2"]


@versions()
@pytest.mark.parametrize("shape", ["a step after its turn", "a step twice", "a turn skipped"])
def test_numbering_with_more_than_one_reading_is_declined(log, shape):
    log.exchange("q", "a")
    if shape == "a step twice":
        log.events.pop()
        log.step = 0
    log.turn += shape == "a turn skipped"
    culprit = log.start_turn() if shape == "a turn skipped" else log.start_step()
    assert mend(log).obstacles == [("turn-numbering", seq_of(log, culprit))]


@versions()
def test_missing_starts_are_supplied_and_a_second_end_is_set_aside(log):
    log.exchange("q1", "a1").end_turn("interrupted")
    log.exchange("q2", "a2")
    log.events.remove(log.of_type("turn/start")[1]), log.events.remove(log.of_type("step/start")[1])
    result = mend(log)
    assert (result.kinds, result.words) == (
        ["repeated-end", "missing-start", "missing-start"],
        ["q1", "a1", "q2", "a2"],
    )


@versions(0, 1, 2)
def test_a_prompt_set_between_steps_waits_for_the_next(log):
    log.request(system="be brief")
    assert mend(log.exchange("q", "a")).words == ["be brief", "q", "a"]


@versions()
def test_idle_pruning_is_undone_at_the_end_and_kept_where_the_session_went_on(log):
    _, _, [result] = log.tool_turn("c")
    log.prune(result, "short")
    assert mend(log).words == ["q1", "a1", "r1.0"]
    assert mend(log.exchange("q2", "a2")).words == ["q1", "a1", "short", "q2", "a2"]


@versions()
def test_a_late_dispatch_does_not_become_inherited(log):
    log.exchange("q1", "a1").end_inherited_part()
    log.dispatch("root", "sub")
    result = mend(log.exchange("q2", "a2"))
    assert result.of_type("tool/ptc-dispatch-start")[0]["seq"] > result.seed_length


@versions(0, 1)
def test_a_cut_inside_an_answer_moves_before_it(log):
    header, *rows = log.exchange("q", "abc").rows()
    result = mend([header | {"seedLength": 4}, *rows])
    assert result.events[result.seed_length + 1]["type"] == "assistant/message"


def test_every_kind_of_reference_follows_the_renumbering():
    log = Log(4)
    log.exchange("q1", "a1").events.pop()
    log.start_turn(), log.start_step()
    header = log.request(tools=[{"name": "ls", "description": "", "parameters": {}}])
    addition = {
        "id": "d",
        "role": "developer",
        "source": {"kind": "x"},
        "content": [{"type": "tool-addition", "toolName": "ls"}],
    }
    log.show("developer/message", log.here | {"message": addition, "headerSeq": header})
    picture = log.user("picture")
    picture.data["content"].append({"type": "image", "attachment": {}})
    log.add("image/offload", {"targets": [{"seq": picture, "imageIndexes": [0]}]})
    log.add("session/title", {"title": "t", "messageSeqs": [picture], "source": {"kind": "fallback"}})
    log.add("command/run", {"commandId": "c"})
    log.add("command/done", {"commandId": "c", "kind": "success", "sourceEventSeq": picture})
    log.add("acme/ref", {}, cites=[picture], ignorable=True)
    log.answer("a2", "c")
    log.end_inherited_part()
    message = log.result_message(f"forked-tool-result-c-{len(log.events)}", "c", "not run", isError=True)
    error = {"name": "ToolNotStartedError", "code": "TOOL_NOT_STARTED"}
    log.prune(log.show("tool/result", log.here | {"message": message, "error": error}), "no")
    log.add(
        "session-log-deepseek/delivery-accepted", {"sessionFormatVersion": 4, "sessionId": "s", "throughSeq": picture}
    )

    result = mend(log)

    moved = seq_of(log, picture) + 1
    assert result.kinds == ["unclosed-turn"]
    assert result.seed_length == seq_of(log, log.cut) + 1
    assert (
        result.of_type("command/done")[0]["data"]["sourceEventSeq"] == result.events[-1]["data"]["throughSeq"] == moved
    )
    assert result.of_type("acme/ref")[0]["sourceEventSeqs"] == [moved]
    assert result.messages[3]["content"][1]["offloaded"]


@versions()
def test_a_title_keeps_only_its_citations_of_human_messages(log):
    log.exchange("q", "a")
    title = log.add("session/title", {"title": "t", "messageSeqs": list(log.surface), "source": {"kind": "fallback"}})
    assert len(mend(log).events[-1]["data"]["messageSeqs"]) == 1
    del title.data["messageSeqs"][0]
    assert mend(log).events[-1]["type"] == "plugin:turnlog/session/title"


@versions()
def test_a_summary_without_its_compaction_still_replaces(log):
    log.exchange("q", "a").compact(log.surface[:], "summary")
    log.events = [event for event in log.events if not event.type.startswith("compaction/")]
    assert [(*words([each]), each["source"]["kind"]) for each in mend(log).messages] == [("summary", "plugin:compact")]


def test_a_subagents_own_log_outweighs_its_catalog_entry():
    log = Log(3).exchange("q", "a")
    entry = {"version": 0, "childId": "kid", "childCreatedAt": 5, "mode": "one-shot", "label": "old"}
    log.add("subagent/catalog", entry)
    listed = mend(log, children=[Child("kid", 5, "one-shot", "new")]).of_type("subagent/catalog")
    assert [event["data"] for event in listed] == [entry | {"label": "new"}]

    second = log.add("subagent/catalog", dict(entry))
    assert len(mend(log).of_type("subagent/catalog")) == 1
    second.data["label"] = "another"
    assert mend(log).obstacles == [("stale-catalog", seq_of(log, second))]


@versions()
def test_another_sessions_delivery_marker_is_set_aside(log):
    version = {"sessionFormatVersion": log.version} if log.version else {}
    log.exchange("q", "a").add("session-log-deepseek/delivery-accepted", {"sessionId": "x", "throughSeq": 0} | version)
    assert mend(log).kinds == ["foreign-delivery"]


@versions()
def test_a_delivery_marker_that_names_no_earlier_event_is_a_fault(log):
    version = {"sessionFormatVersion": log.version} if log.version else {}
    log.exchange("q", "a").add("session-log-deepseek/delivery-accepted", {"sessionId": "s", "throughSeq": 99} | version)
    assert mend(log).kinds == ["wrong-citation"]


@versions()
def test_the_inbox_is_made_to_add_up(log):
    log.claim(), log.queue("q"), log.queue("q")
    result = mend(log, is_refused=False)
    assert result.kinds == ["inbox", "inbox"]
    assert result.events[0]["data"]["removedCount"] == 0
    assert len({event["data"]["inserted"][0]["id"] for event in result.events[1:]}) == 2


@versions()
def test_a_salvage_of_a_fork_ends_where_the_damage_is_even_before_the_cut(log):
    log.exchange("q1", "a1").exchange("q2", "a2").end_inherited_part()
    header_line, *rows = lines(log.exchange("q3", "a3").rows())
    rows[log.events.index(log.of_type("user/message")[1])] = b"{damaged\n"

    salvage = mending.salvage(inspect_header(header_line).require(), rows, Options())

    assert Result(salvage.beginning).words == ["q1", "a1"]
    assert "3 of them messages" in salvage.left_behind


def test_a_row_whose_type_is_not_even_text_is_damage():
    rows = Log(0).exchange("q", "a").rows()
    rows[3] = json.dumps(rows[3] | {"type": []}).encode() + b"\n"
    assert mend(rows).obstacles == [("damaged-row", 2)]


def test_endless_junk_is_given_up_on():
    header = inspect_header(lines(Log(4).rows())[0]).require()
    assert len(mending.mend(header, itertools.repeat(b"0\n"), Options()).obstacles) == MOST_DAMAGED_ROWS
