"""Finding the images and files that a log refers to. A log holds their SHA-256, and never their bytes."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from turnlog.format import jsontext

ID_PREFIX = "sha256:"

# Inside a JSON string the closing quote would be escaped, so text that merely quotes a block does not match.
_MEMBER = b'attachmentId"'
_ID = re.compile(r"sha256:([0-9a-f]{64})")
_ID_IN_DAMAGED_ROW = re.compile(rb'attachmentId"\s*:\s*"sha256:([0-9a-f]{64})')


class AttachmentRef(NamedTuple):
    """A log's reference to an image or an attached file."""

    digest: str  # The content's SHA-256, in lower-case hex.
    file_name: str | None = None  # None for an image. It comes from a log, so it may not be safe in a path.

    def __str__(self) -> str:
        if self.file_name is None:
            return f"the image {ID_PREFIX}{self.digest}"
        return f"the file {jsontext.quote(self.file_name)} ({ID_PREFIX}{self.digest})"


def reference_of(block: Any) -> AttachmentRef | None:
    """What a content block refers to. None unless it is an image or file block whose id is a SHA-256."""
    match block:
        case {"type": "image" | "file" as kind, "attachment": {"attachmentId": str(attachment_id)} as attachment}:
            if found := _ID.fullmatch(attachment_id):
                name = attachment.get("name")
                return AttachmentRef(found[1], None if kind == "image" else name if isinstance(name, str) else "")
    return None


def find_references(rows: bytes) -> list[AttachmentRef]:
    """The references in whole rows of any format version, each once. Rows without any cost one byte search."""
    position = rows.find(_MEMBER)
    if position < 0:
        return []
    found: dict[AttachmentRef, None] = {}
    while position >= 0:
        start = rows.rfind(b"\n", 0, position) + 1
        end = rows.find(b"\n", position) + 1 or len(rows)
        found.update(dict.fromkeys(_references_in_row(rows[start:end])))
        position = rows.find(_MEMBER, end)
    return list(found)


def searching(blocks: Iterable[bytes], found: dict[AttachmentRef, None]) -> Iterator[bytes]:
    """Pass blocks of rows on, and add their references to `found` on the way."""
    for block in blocks:
        found.update(dict.fromkeys(find_references(block)))
        yield block


def _references_in_row(row: bytes) -> Iterator[AttachmentRef]:
    with suppress(ValueError, jsontext.NestingError):
        jsontext.check_nesting(row)
        return _references_in(jsontext.loads(row))
    # Someone may yet mend this row by hand, so what it names must not pass for unused.
    return (AttachmentRef(digest.decode()) for digest in _ID_IN_DAMAGED_ROW.findall(row))


def _references_in(value: Any) -> Iterator[AttachmentRef]:
    """Blocks are looked for at any depth, since each format version, and each plugin, has its own places for them."""
    if isinstance(value, dict):
        if reference := reference_of(value):
            yield reference
        value = list(value.values())
    if isinstance(value, list):
        for member in value:
            yield from _references_in(member)
