"""What an event tells of its line."""

import pytest

from tests.format.logs import line
from turnlog.format.event import Event

REPLACING = {"op": "replace", "startSeq": 1, "endSeq": 5}


@pytest.mark.parametrize("text", ["plain", "\ud83d"])
@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({}, (False, None, ())),
        ({"ignorable": True}, (True, None, ())),
        ({"surfaceOp": REPLACING, "sourceEventSeqs": [[1, 3], 5]}, (False, REPLACING, (1, 2, 3, 5))),
    ],
)
def test_the_optional_members_are_the_rows_and_not_the_payloads(text, members, expected):
    data = {"text": text, "ignorable": True, "surfaceOp": "append", "sourceEventSeqs": [0]}
    event = Event("t", 9, 1, line({"type": "t", "seq": 9, "time": 1, "data": data} | members))
    assert (event.ignorable, event.surface_op, event.source_event_seqs) == expected
    assert event.data == data
