"""Tables of small logs. Each entry says what we make of its log, and the harness is asked about the same table."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.format.logs import Log, content_of, put, restore
from tests.support import harness

# To open an old log the harness lists its whole folder, so a large one would take quadratic time.
SESSIONS_A_FOLDER = 30


class Case(NamedTuple):
    version: int
    steps: tuple[Callable[[Log], object], ...]

    def log(self, session_id="s"):
        log = Log.begun(self.version, session_id)
        for step in self.steps:
            step(log)
        return log


def case(version, *steps):
    """A log that is inside its first step, and then goes through `steps`."""
    return Case(version, steps)


def edit(path, value, row=-1):
    return lambda log: log.edit(path, value, row)


def do(method, *arguments, **members):
    """A call of one of `Log`'s methods."""
    return lambda log: getattr(log, method)(*arguments, **members)


def header(**members):
    return lambda log: log.header.update(members)


def each(table):
    return pytest.mark.parametrize("name", table)


def ask_harness(root, logs, spell=bytes):
    """The harness's answer for each log, in order. Their ids must differ."""
    old, current = [log for log in logs if log.version < 4], [log for log in logs if log.version == 4]
    groups = [current, *(old[start : start + SESSIONS_A_FOLDER] for start in range(0, len(old), SESSIONS_A_FOLDER))]
    answers = {}
    for number, group in enumerate(filter(None, groups)):
        for log in group:
            put(root / str(number), log, spell(log))
        answers |= harness.read(root / str(number), *(log.header["id"] for log in group))
    return [answers[log.header["id"]] for log in logs]


def assert_harness_agrees(root, *, opens, refuses):
    """It gives what we give for the first table of cases, and refuses each of the second."""
    table = opens | refuses
    logs = [entry.log(f"s{number}") for number, entry in enumerate(table.values())]
    for name, log, theirs in zip(table, logs, ask_harness(root, logs), strict=True):
        assert theirs["ok"] == (name in opens), (name, theirs.get("error"))
        if name in opens:
            assert content_of(restore(log)) == content_of(theirs), name


def closed(log):
    """A later `turn/end` makes the harness refuse a damaged row, where it would otherwise drop the rest of the log."""
    log.end_turn()
