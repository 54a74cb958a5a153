"""Rows that refer to many earlier ones cost no more than a few passes over the log."""

import random

import pytest

import turnlog
from tests.support.logs import grow, plant, rows, turn, turns
from tests.support.reads import counting_rows
from turnlog.core.follow import ranges

TURNS = 200
LENGTH = len(turns(TURNS))


def pruning(numbers):
    """A turn that replaces the tool results of those turns."""
    events = [{"type": "turn/start", "data": {"turn": TURNS + 1}}]
    for number in numbers:
        seq = 9 * number - 3
        operation = {"op": "replace", "startSeq": seq, "endSeq": seq}
        events.append(turn(number)[-4] | {"surfaceOp": operation, "sourceEventSeqs": [seq]})
    return [*events, {"type": "turn/end", "data": {"turn": TURNS + 1, "reason": {"kind": "completed"}}}]


@pytest.fixture
def checked(store):
    plant(store, "s", 4, turns(TURNS))
    store.upgrade("s")
    return store


@pytest.mark.parametrize("step", [1, -1], ids=["ascending", "descending"])
def test_a_writer_prunes_every_result_and_another_compacts_them(checked, step):
    with counting_rows(checked) as reads:
        checked.append("s", pruning(range(1, TURNS + 1)[::step]), at=LENGTH)
        with checked.resume("s") as writer:
            assert writer.compact("All of it.", keep_last=2)
    assert reads.rows < 12 * LENGTH
    assert checked.messages("s") == checked.read("s").messages()


def test_a_reader_catches_up_with_another_programs_pruning(checked, location):
    grow(checked, "s", rows(pruning(range(1, TURNS + 1)), LENGTH))
    with turnlog.open(location) as fresh, counting_rows(fresh) as reads:
        last = fresh.messages("s", last=3)
    assert reads.rows < 6 * LENGTH
    assert last == checked.read("s").messages()[-3:]


def test_the_verdict_is_the_same_when_few_lines_fit(checked, monkeypatch):
    monkeypatch.setattr(ranges, "_NEARBY_BYTES", 500)
    monkeypatch.setattr(ranges, "_MAX_NEARBY_BYTES", 3000)
    checked.append("s", pruning(random.Random(0).sample(range(1, TURNS + 1), 20)), at=LENGTH)
    assert checked.messages("s") == checked.read("s").messages()
