import json

import pytest

from turnlog.format.v0.citations import with_citations_as_range


def line(cited, data=None):
    row = {"type": "assistant/message", "data": data, "sourceEventSeqs": cited, "surfaceOp": "append"}
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


@pytest.mark.parametrize("first", [0, 7, 998, 999, 1000, 9998, 123_456_000])
@pytest.mark.parametrize("count", [2, 3, 1000, 1001, 2500])
def test_consecutive_seqs_become_one_range(first, count):
    data = {"sourceEventSeqs": [1, 2, 3]}
    assert with_citations_as_range(line([*range(first, first + count)], data)) == line(
        [[first, first + count - 1]], data
    )


@pytest.mark.parametrize("cited", [[], [5], [1, 3], [2, 1], [1, 2, 2, 4], [0, True], [1, 2.0], [1, [2, 3]], [-1, 0]])
def test_any_other_list_is_left_to_the_parser(cited):
    assert with_citations_as_range(line(cited)) == line(cited)


@pytest.mark.parametrize(
    "text",
    [b'{"data":{"a":1,"sourceEventSeqs":[1,2],"surfaceOp":"append"}}\n', b'{"a":1,"b":[1,2],"surfaceOp":"append"}\n'],
)
def test_lists_elsewhere_in_the_row_are_left_alone(text):
    assert with_citations_as_range(text) == text
