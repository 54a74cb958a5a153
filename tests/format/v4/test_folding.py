"""A validator that is saved and restored between any two rows gives the verdict of one that has seen them all."""

import json
import random

import pytest

from tests.format.logs import Log, line
from tests.format.mutations import mutate
from tests.format.scenes import scenes_of
from turnlog.format.current import CurrentCodec, Validator
from turnlog.format.errors import TurnlogError
from turnlog.format.header import inspect_header
from turnlog.format.shapes import Violation


def verdict(log, folds_before):
    header = inspect_header(line(log.header)).require()
    try:
        rows = [row for row, _ in CurrentCodec(header).rows(map(line, log.rows))]
    except TurnlogError:
        return "damaged", []

    def earlier(first, last):
        return rows[first : last + 1]

    validator, saved = Validator(header), []
    try:
        for row in rows:
            if folds_before(row["seq"]) and is_complete(validator):
                saved.append(json.dumps(validator.fold(earlier)))
                validator = Validator(header)
                validator.restore(json.loads(saved[-1]), earlier)
            validator.check(row)
        validator.finish()
    except Violation as violation:
        return f"at {validator.next_seq}: {violation}", saved
    surface = validator.surface
    seqs = list(reversed(surface))[::-1]
    assert (seqs, len(seqs)) == (list(surface), len(surface))
    return (seqs, surface.head, surface.offloaded, surface.empty, list(validator.turns.pending.items())), saved


def is_complete(validator):
    try:
        validator.finish()
    except Violation:
        return False
    return True


@pytest.mark.parametrize("name", scenes_of(4))
def test_folding_changes_no_verdict(name):
    chance = random.Random(name)
    for attempt in range(25):
        log = Log.begun(4)
        scenes_of(4)[name](log)
        if attempt:
            mutate(log, chance)
        expected, _ = verdict(log, lambda seq: False)
        assert verdict(log, lambda seq: True)[0] == expected
        assert verdict(log, lambda seq: chance.random() < 0.3)[0] == expected


@pytest.mark.parametrize("name", scenes_of(4))
def test_what_is_saved_has_no_text_of_the_conversation(name):
    log = Log.begun(4)
    scenes_of(4)[name](log)
    said = ("text", "arguments", "title", "label", "summary")
    words = {value for row in log.rows for key, value in members(row) if key in said and type(value) is str}
    saved = "".join(verdict(log, lambda seq: True)[1])
    assert saved
    assert [word for word in words if len(word) > 2 and json.dumps(word) in saved] == []


def members(value):
    for key, each in value.items() if type(value) is dict else enumerate(value) if type(value) is list else ():
        yield key, each
        yield from members(each)
