"""Faults combine. Every case is made from its number alone, so a failure can be run again."""

import json
import re
from collections import Counter
from random import Random

import pytest

import turnlog
from tests.format.repairs import injection
from tests.format.repairs.injection import conversation
from tests.format.repairs.logs import lines, put, words
from tests.support import harness
from turnlog.format.current import Inbox, visible_messages
from turnlog.format.header import inspect_header
from turnlog.format.repairs import mending
from turnlog.format.repairs.log import Options
from turnlog.format.restore import Restoration

OPTIONS = Options(ignore_types=["acme/*"])


def restore(header, rows):
    """Strictly, and as the harness needs it to resume. Returns the messages, and how many are inherited."""
    restoration, inbox = Restoration(header, []), Inbox()
    events = list(restoration.events([b"".join(rows)]))
    for event in events:
        inbox.follow(event.to_dict())
    surface = restoration.validator.surface
    assert not restoration.departures
    assert not inbox.fault
    assert surface.head is not None or not len(surface)
    answers = [event for event in events[: restoration.seed_length] if event.type == "assistant/message"]
    return list(visible_messages(events, surface)), len(answers)


def parse(rows):
    header_line, *rest = lines(rows)
    return inspect_header(header_line).require(), rest


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 600, 200))
def test_several_faults_at_random_places_leave_the_conversation_as_it_was(first):
    for number in range(first, first + 200):
        random = Random(number)
        log = injection.generate(random, "s")
        clean, inherited = restore(*parse(log.rows()))
        mended = mending.mend(*parse(injection.spoil(random, log)), OPTIONS)

        assert not mended.obstacles, number
        assert not mended.forks, number
        messages, still_inherited = restore(mended.header, mended.lines)
        assert conversation(messages) == conversation(clean, log.lost_results), number
        assert still_inherited == inherited, number
        again = mending.mend(mended.header, mended.lines, OPTIONS)
        assert (again.faults, again.lines) == ([], mended.lines), number


@pytest.mark.slow
def test_no_rule_touches_a_sound_log():
    for number in range(100):
        header, rows = parse(injection.generate(Random(number), "s").rows())
        mended = mending.mend(header, rows, OPTIONS)
        assert mended.faults == []
        upgraded = Restoration(header, []).events([b"".join(rows)])
        repaired = Restoration(mended.header).events([b"".join(mended.lines)])
        assert list(repaired) == list(upgraded)


@pytest.mark.slow
@harness.needs_harness
def test_the_harness_reads_the_same_conversations_after_repair(tmp_path):
    expected = {}
    with turnlog.open(f"zstd://{tmp_path}") as store:
        for number in range(60):
            random = Random(number)
            log = injection.generate(random, f"s{number}")
            clean, _ = restore(*parse(log.rows()))
            put(store, injection.spoil(random, log))
            expected[log.id] = conversation(clean, log.lost_results)
        assert turnlog.repair(store, apply=True, ignore_types=["acme/*"]).totals["repaired"] > 50
        assert turnlog.repair(store, apply=True).totals == {"sound": 60}

    answers = harness.read(tmp_path)
    assert {
        id: conversation(answer["messages"]) if answer["ok"] else answer for id, answer in answers.items()
    } == expected


def disturbed(number):
    """A sound log whose calls, results and bookkeeping rows were dropped, repeated, moved and edited."""
    random = Random(number)
    log = injection.generate(random, f"s{number}")
    injection.disturb(random, log)
    return log


def texts_in(rows):
    return set(re.findall(rb'"text":"([^"]+)"', b"".join(rows)))


def check_disturbed(number):
    """Whether it was sound, repaired or declined."""
    log = disturbed(number)
    header, rows = parse(log.rows())
    mended = mending.mend(header, rows, OPTIONS)
    if mended.obstacles:
        return "declined"
    messages, _ = restore(mended.header, mended.lines)
    if not mended.faults:
        assert restore(header, rows)[0] == messages, number
    assert texts_in(rows) <= texts_in(mended.lines), number

    waiting = {}
    for message in messages:
        [said] = words([message])
        if message["role"] == "tool":
            arguments = waiting.pop(message["toolCallId"])
            # The result "r1.2.0" answers the call "a1.2 0".
            if (parts := re.fullmatch(r"r(\d+\.\d+)\.(\d)", said)) and "edited" not in arguments:
                assert f"a{parts[1]} {parts[2]}" in arguments, number
        elif message["role"] == "assistant":
            assert not waiting, number
            waiting = {block["id"]: block["arguments"] for block in message["content"] if block["type"] == "tool-call"}
    assert not waiting, number
    spoken = [said for said in words(each for each in messages if each["role"] != "tool") if said]
    original = words(event.message for event in log.surface if event.type != "tool/result")
    if log.has_other_spans:  # A summary now stands for other messages, but those that both show are in one order.
        spoken, original = [each for each in spoken if each in original], [each for each in original if each in spoken]
    assert spoken == original, number
    assert mending.mend(mended.header, mended.lines, OPTIONS).faults == [], number
    return "repaired" if mended.faults else "sound"


@pytest.mark.slow
def test_disturbed_calls_and_bookkeeping_are_repaired_without_loss_or_declined():
    outcomes = Counter(check_disturbed(number) for number in range(500))
    print(dict(outcomes))
    assert outcomes["repaired"] > 9 * outcomes["declined"] > 0


@pytest.mark.slow
@harness.needs_harness
def test_the_harness_continues_a_sample_of_the_disturbed_logs(tmp_path):
    with turnlog.open(f"zstd://{tmp_path}/sessions") as store:
        for number in range(40):
            log = disturbed(number)
            log.header["cwd"] = str(tmp_path)
            put(store, log)
        repaired = [outcome.id for outcome in turnlog.repair(store, apply=True) if outcome.status == "repaired"]
    assert len(repaired) > 25
    with harness.sdk(tmp_path / "sessions") as (client, _):
        endings = {id: client.resume_session(id).run("Continue.").finish_reason for id in repaired}
    assert endings == dict.fromkeys(repaired, "completed")


JUNK = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    2**53,
    1.5,
    "",
    "x",
    "\ud83d",
    "append",
    "plugin",
    [],
    [[]],
    [[0, 2**52]],
    [None],
    {},
]


def mangle(random, rows):
    place = random.randrange(1, len(rows))
    action = random.random()
    if action < 0.06:
        del rows[place]
    elif action < 0.12:
        rows.insert(random.randrange(1, len(rows)), json.loads(json.dumps(rows[place])))
    elif action < 0.3:
        other = json.loads(json.dumps(random.choice(rows[1:])))
        keys = random.choice([["type"], ["data"], ["type", "data"], ["surfaceOp", "sourceEventSeqs"]])
        rows[place] |= {key: other[key] for key in keys if key in other}
    else:
        slots, holders = [], [rows[place]]
        for holder in holders:
            for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
                slots.append((holder, key))
                holders += [holder[key]] if isinstance(holder[key], dict | list) else []
        holder, key = random.choice(slots)
        if action < 0.5:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(random.choice(JUNK)))


def mangled(number):
    random = Random(number)
    rows = injection.spoil(random, injection.generate(random, f"s{number}"))
    for _ in range(random.choice([1, 1, 2, 6])):
        mangle(random, rows)
    return rows


def check_mangled(number):
    """Whether it was mended."""
    header, rows = parse(mangled(number))
    mended = mending.mend(header, rows, OPTIONS)
    if not mended.faults:
        restore(header, rows)  # Nothing is mended in silence.
    if not mended.obstacles:
        results = [mended, *mended.forks]
    else:
        results = [salvage.beginning for salvage in [mending.salvage(header, rows, OPTIONS)] if salvage]
    for result in results:
        restore(result.header, result.lines)
    return not mended.obstacles


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 750, 250))
def test_mangled_rows_give_a_valid_log_or_are_declined(first):
    assert {check_mangled(number) for number in range(first, first + 250)} == {True, False}


@pytest.mark.slow
def test_a_store_of_mangled_logs_gains_only_valid_ones(store):
    ids = [put(store, mangled(number)) for number in range(40)]
    report = turnlog.repair(store, apply=True, salvage=True, ignore_types=["*"])

    assert {"repaired", "salvaged"} <= report.totals.keys() <= {"sound", "repaired", "salvaged", "declined"}
    beyond_repair = {id for id in ids if report[id].status in ("salvaged", "declined")}
    verdicts = turnlog.verify(store)
    assert {verdict.id for verdict in verdicts.failures} == beyond_repair
    assert not any(verdict.repairable for verdict in verdicts)
