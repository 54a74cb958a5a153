"""A session's title: its `title` label, or else its log's latest title, or else the start of its first user message.

A title never quotes a message that was cleared or replaced. Rows are looked at without being checked, so a session
that is refused can still be recognised.
"""

from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from typing import Any, NamedTuple

from turnlog.backends import Entry
from turnlog.conversation.mappings import mapping_for
from turnlog.core.follow.cache import StateCache
from turnlog.core.follow.messages import messages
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


class _Title(NamedTuple):
    """A title that holds unless the message which it quotes has been removed."""

    text: str
    seq: int | None = None  # Of that message, if it quotes one.
    removing_types: frozenset[str] = frozenset()  # If the message is an adapter's, the events that may remove it.
    is_replacement: bool = False  # The message took the place of others.
    signs_of_removal: Sequence[bytes] = ()  # See `ItemMapping.signs_of_removal`.
    line: bytes = b""  # The adapter's row that has the message.


def title_of(cache: StateCache, entry: Entry) -> str | None:
    """The title, or None if the session has nothing to make one of."""
    if TITLE in entry.labels or entry.inspection.header is None:
        return entry.labels.get(TITLE)
    title, may_be_removed = _from_checkpoint(cache, entry) or _look_through(cache, entry)
    if not may_be_removed:
        return title.text if title else None
    try:
        return _opening_words(messages(cache, entry.id, None, None))
    except (WriteConflictError, *REFUSALS):
        return None


def _from_checkpoint(cache: StateCache, entry: Entry) -> tuple[_Title | None, bool] | None:
    """The title, and whether its message may have been removed. None if looking through the log is the better way."""
    try:
        if entry.live.size <= _SMALL_LOG_BYTES or not (state := cache.at_end_if_cheap(entry)):
            return None
        log = state.validator
        seq = log.titles.latest
        title = _title_in(state.ranges.lines(seq, seq)) if seq is not None else None
        title = title or _opening(_opening_lines(state))
    except (WriteConflictError, *REFUSALS):
        return None
    if title is None or title.seq is None:
        return title, False
    if not log.surface:
        return None if title.signs_of_removal else (title, not title.removing_types.isdisjoint(log.other_types))
    ranges = (each for each in log.surface.ranges() if each.is_replacement == title.is_replacement)
    return title, not any(each.first <= title.seq <= each.last for each in ranges)


def _opening_lines(state: LogState) -> Iterator[bytes]:
    """In two reads, since the first few rows nearly always have a user's message."""
    for first, end in ((0, _FIRST_ROWS), (_FIRST_ROWS, _OPENING_ROWS)):
        if first < state.next_seq:
            yield from state.ranges.lines(first, min(end, state.next_seq) - 1)


def _look_through(cache: StateCache, entry: Entry) -> tuple[_Title | None, bool]:
    """The same from a scan of the log's bytes."""
    title = opening = None
    rows_left = _OPENING_ROWS
    replaced: set[int | None] = set()
    has_removal = False
    try:
        with cache.sessions.backend.read(entry.id) as reader:
            for block in reader.blocks():
                if opening is None and rows_left > 0:
                    opening = _opening(line for line, _ in zip(BytesIO(block), range(rows_left), strict=False))
                    rows_left -= block.count(b"\n")
                title = _title_in(_lines_with(block, b'/title"'), title)
                if None not in replaced:
                    replaced.update(_replaced_in(block))
                if opening and opening.line and not has_removal:
                    signs = *opening.signs_of_removal, *map(str.encode, opening.removing_types)
                    later = block.rpartition(opening.line)[2]
                    has_removal = any(sign in later for sign in signs)
    except REFUSALS:
        pass  # What came before the damage is better than nothing.
    title = title or opening
    if title is None or title.seq is None:
        return title, False
    return title, has_removal or not replaced.isdisjoint({None, title.seq})


def _replaced_in(block: bytes) -> Iterator[int | None]:
    """For each replacement, the seq of the one message that it replaces, or None if there may be more."""
    for line in _lines_with(block, b'"replace"'):
        if operation := _operation_of(loads_or_none(line)):
            start, end = (operation.get(f"{key}Seq", operation.get(key)) for key in ("start", "end"))
            yield start if type(start) is int and start == end else None


def _operation_of(row: Any) -> dict[str, Any] | None:
    """What the row replaces, if anything."""
    operation = member(row, "surfaceOp")
    return operation if type(operation) is dict else None


def _lines_with(block: bytes, wanted: bytes) -> Iterator[bytes]:
    end = 0
    while (found := block.find(wanted, end)) >= 0:
        start, end = block.rfind(b"\n", 0, found) + 1, block.index(b"\n", found) + 1
        yield block[start:end]


def _title_in(lines: Iterable[bytes], title: _Title | None = None) -> _Title | None:
    """The last title among these lines, or the given one if they have none."""
    for line in lines:
        if type_of(line) == "session/title":
            match member(loads_or_none(line), "data"):
                # Until a model has named the session, the harness quotes its first message.
                case {"title": str(text), "source": {"kind": "fallback"}, "messageSeqs": [int(seq), *_]} if text:
                    title = _Title(text, seq)
                case {"title": str(text)} if text:
                    title = _Title(text)
                case _:
                    title = None
    return title


def _opening(lines: Iterable[bytes]) -> _Title | None:
    """The start of the first user message that these lines add."""
    for line in lines:
        kind = type_of(line) or ""
        if kind == "user/message":
            row = loads_or_none(line)
            if words := _opening_words(objects_in([member(row, "data")])):
                seq = member(row, "seq")
                return _Title(words, seq if type(seq) is int else None, is_replacement=_operation_of(row) is not None)
        elif mapping := mapping_for(kind):
            try:
                if words := _opening_words(mapping.messages([event := Event(kind, 0, 0, line)])):
                    removing_types, signs = mapping.event_types - mapping.adding_types, mapping.signs_of_removal(event)
                    return _Title(words, 0, removing_types, signs_of_removal=signs, line=line)
            except REFUSALS:
                pass
    return None


def _opening_words(conversation: Iterable[Any]) -> str | None:
    for message in conversation:
        # The harness also sends reminders and other context in the user's role, under a source of their own.
        if message.get("role", "user") == "user" and member(message, "source", "kind") in ("user", None):
            texts = (block.get("text") for block in objects_in(message.get("content")) if block.get("type") == "text")
            if words := " ".join(" ".join(text for text in texts if type(text) is str).split()):
                return words if len(words) <= MAX_CHARACTERS else words[: MAX_CHARACTERS - 1] + "…"
    return None
