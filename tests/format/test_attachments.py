"""Finding references to attachments in rows."""

import json

import pytest

from turnlog.format.attachments import AttachmentRef, find_references

A, B = "a" * 64, "b" * 64
IMAGE = {"type": "image", "attachment": {"attachmentId": f"sha256:{A}", "mediaType": "image/png", "name": "cat.png"}}
FILE = {"type": "file", "attachment": {"attachmentId": f"sha256:{B}", "name": "notes.pdf", "bytes": 3}}


def row(data, ending="\n"):
    return (json.dumps({"type": "any", "seq": 0, "data": data}) + ending).encode()


@pytest.mark.parametrize(
    "data",
    [
        {"content": [IMAGE]},
        {"inserted": [{"content": [IMAGE]}]},
        {"message": {"content": [{"type": "tool-result", "content": [IMAGE]}]}},
        {"summary": [IMAGE], "rawOutput": [IMAGE]},
        {"stream": [{"chunk": {"type": "block-end", "block": IMAGE}}]},
        {"content": [{"type": "text", "text": "half an emoji: \ud83d"}, IMAGE]},
    ],
)
def test_a_block_is_found_wherever_an_event_has_it(data):
    assert find_references(row({}) + row(data) + row({})) == [AttachmentRef(A)]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_each_reference_is_given_once_and_a_file_has_its_name(ending):
    rows = row([FILE, IMAGE], ending) + row([IMAGE], ending) + row([FILE], "")
    assert find_references(rows) == [AttachmentRef(B, "notes.pdf"), AttachmentRef(A)]


@pytest.mark.parametrize(
    "data",
    [
        {"text": json.dumps(IMAGE)},
        {"attachmentId": f"sha256:{A}"},
        {"type": "image", "attachment": {"attachmentId": "i1"}},
        {"type": "image", "attachment": {"attachmentId": f"sha256:{A}/../x"}},
        {"type": "image", "attachment": {"attachmentId": 7}},
    ],
)
def test_what_only_looks_like_a_reference_is_none(data):
    assert find_references(row(data)) == []


def test_a_damaged_row_still_names_its_attachment():
    assert find_references(row([IMAGE])[:-9] + b"\n") == [AttachmentRef(A)]
    assert find_references(b"[" * 5000 + row([IMAGE])) == [AttachmentRef(A)]
