"""A session's title: its `title` label, or else its log's latest title, or else the start of its first user message.

Rows are looked at without being checked, so a session that is refused can still be recognised.
"""

from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Any

from turnlog.backends import Entry
from turnlog.conversation.mappings import mapping_for
from turnlog.core.follow.cache import StateCache
from turnlog.core.follow.state import LogState
from turnlog.core.labels import TITLE
from turnlog.format.errors import REFUSALS, WriteConflictError
from turnlog.format.event import Event
from turnlog.format.peek import loads_or_none, type_of
from turnlog.format.shapes import member, objects_in

MAX_CHARACTERS = 80  # Of a title that is taken from a message.
_OPENING_ROWS = 1000  # How far into a log its first user message is looked for.
_FIRST_ROWS = 32
_SMALL_LOG_BYTES = 16 * 1024  # Looking through such a log is quicker than loading its checkpoint.


def title_of(cache: StateCache, entry: Entry) -> str | None:
    """The title, or None if the session has nothing to make one of."""
    if TITLE in entry.labels or entry.inspection.header is None:
        return entry.labels.get(TITLE)
    try:
        if entry.live.size > _SMALL_LOG_BYTES and (state := cache.at_end_if_cheap(entry)):
            seq = state.validator.titles.latest
            title = _title_in(state.ranges.lines(seq, seq)) if seq is not None else None
            return title or _opening_words(_opening_lines(state))
    except (WriteConflictError, *REFUSALS):
        pass  # Looking through the log gives what there is to be had.
    return _look_through(cache, entry)


def _opening_lines(state: LogState) -> Iterator[bytes]:
    """In two reads, since the first few rows nearly always have a user's message."""
    for first, end in ((0, _FIRST_ROWS), (_FIRST_ROWS, _OPENING_ROWS)):
        if first < state.next_seq:
            yield from state.ranges.lines(first, min(end, state.next_seq) - 1)


def _look_through(cache: StateCache, entry: Entry) -> str | None:
    title = words = None
    rows_left = _OPENING_ROWS
    try:
        with cache.sessions.backend.read(entry.id) as reader:
            for block in reader.blocks():
                if words is None and rows_left > 0:
                    words = _opening_words(line for line, _ in zip(BytesIO(block), range(rows_left), strict=False))
                    rows_left -= block.count(b"\n")
                title = _title_in(_lines_with(block, b'/title"'), title)
    except REFUSALS:
        pass  # What came before the damage is better than nothing.
    return title or words


def _lines_with(block: bytes, wanted: bytes) -> Iterator[bytes]:
    end = 0
    while (found := block.find(wanted, end)) >= 0:
        start, end = block.rfind(b"\n", 0, found) + 1, block.index(b"\n", found) + 1
        yield block[start:end]


def _title_in(lines: Iterable[bytes], title: str | None = None) -> str | None:
    """The text of the last title among these lines, or the given one if they have none."""
    for line in lines:
        if type_of(line) == "session/title":
            text = member(loads_or_none(line), "data", "title")
            title = text if type(text) is str else None
    return title


def _opening_words(lines: Iterable[bytes]) -> str | None:
    for line in lines:
        for message in _messages_in(line):
            # The harness also sends reminders and other context in the user's role, under a source of their own.
            if message.get("role", "user") == "user" and member(message, "source", "kind") in ("user", None):
                texts = (
                    block.get("text") for block in objects_in(message.get("content")) if block.get("type") == "text"
                )
                if words := " ".join(" ".join(text for text in texts if type(text) is str).split()):
                    return words if len(words) <= MAX_CHARACTERS else words[: MAX_CHARACTERS - 1] + "…"
    return None


def _messages_in(line: bytes) -> list[Any]:
    kind = type_of(line)
    if kind == "user/message":
        return objects_in([member(loads_or_none(line), "data")])
    mapping = mapping_for(kind) if kind else None
    try:
        return mapping.messages([Event(kind, 0, 0, line)]) if kind and mapping else []
    except REFUSALS:
        return []
