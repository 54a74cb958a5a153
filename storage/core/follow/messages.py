"""Reading a conversation, or only its end, without checking the whole log again."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from turnlog.conversation import Message, TranscriptMessage
from turnlog.conversation.mappings import mapping_among
from turnlog.conversation.transcript import newest_in_transcript
from turnlog.core.follow.cache import StateCache, read_through
from turnlog.core.follow.cursor import events_backwards
from turnlog.core.follow.ranges import parse_known_row
from turnlog.core.follow.state import LogState
from turnlog.format.current import Range, may_be_message, message_for_model
from turnlog.format.errors import REFUSALS, SessionNotFoundError, WriteConflictError, error_context
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.jsontext import quote
from turnlog.format.shapes import objects_in
from turnlog.session import Session

logger = logging.getLogger(__name__)

_ROWS_PER_MESSAGE = 4  # A guess, for how far back the first read goes.
_WIDEST_WINDOW_ROWS = 16384


def messages(cache: StateCache, session_id: str, last: int | None, before: str | None) -> list[Message]:
    """See `Store.messages`."""
    return _page(
        cache,
        session_id,
        last,
        before,
        lambda state: newest_first(state, last),
        lambda whole: reversed(whole.messages()),
    )


def transcript(cache: StateCache, session_id: str, last: int | None, before: str | None) -> list[TranscriptMessage]:
    """See `Store.transcript`."""
    return _page(
        cache,
        session_id,
        last,
        before,
        lambda state: newest_in_transcript(events_backwards(state, state.next_seq)),
        lambda whole: newest_in_transcript(reversed(whole.events)),
    )


def _page(
    cache: StateCache,
    session_id: str,
    last: int | None,
    before: str | None,
    from_end: Callable[[LogState], Iterator[Any]],
    from_whole: Callable[[Session], Iterator[Any]],
) -> list[Any]:
    """Both functions give messages from the latest back. The second serves if the log has to be read in full."""
    require_count(last)
    if (writer := cache.writers.get(session_id)) and (state := writer.state_for_reader()):
        # This saves looking the session up. Where there is no lock, the read shows whether a rival has written.
        with suppress(WriteConflictError, SessionNotFoundError, *REFUSALS):
            found = select(from_end(state), last, before)
            if state.ranges.revision_seen == state.revision:
                return found
    entry = cache.sessions.entry(session_id)
    with error_context(session_id, entry.live.location):
        state = cache.at_end_if_cheap(entry)
        if state is None and last is not None and entry.inspection.version == CURRENT_VERSION:
            # It has no checkpoint, as when the harness wrote it. The next page then needs no full read.
            state = cache.keep(read_through(cache.sessions, entry))
            state = state if state.is_appendable else None
        if state:
            try:
                return select(from_end(state), last, before)
            except (WriteConflictError, *REFUSALS) as error:
                logger.debug("session %r is read in full after %s", session_id, type(error).__name__)
        return select(from_whole(cache.sessions.read(session_id)), last, before)


def require_count(last: int | None) -> None:
    if last is not None and (type(last) is not int or last < 0):
        raise ValueError(f"last is a number of messages, not {last!r}")


def select(backwards: Iterator[Any], last: int | None, before: str | None) -> list[Message]:
    """Pick the messages that were asked for, oldest first, and take no more from `backwards` than that needs."""
    if before is not None and not any(message.get("id") == before for message in backwards):
        raise SessionNotFoundError(f"it has no visible message with the id {quote(before)}")
    if last is None:
        return list(backwards)[::-1]
    taken: list[Any] = []
    enough = last
    awaited: dict[str, int] = {}  # For each call that has not been met yet, the place of its result in `taken`.
    while len(taken) < enough or any(place < enough for place in awaited.values()):
        if (message := next(backwards, None)) is None:
            break
        taken.append(message)
        for call_id in _call_ids(message) & awaited.keys():
            if awaited.pop(call_id) < enough:  # A result that was only passed on the way does not need its call.
                enough = max(enough, len(taken))
        if message.get("role") == "tool" and type(call_id := message.get("toolCallId")) is str:
            awaited.setdefault(call_id, len(taken) - 1)
    # If some call is nowhere to be found, the messages that were read in search of it are left out.
    return taken[:enough][::-1]


def _call_ids(message: Any) -> set[str]:
    ids = (block.get("id") for block in objects_in(message["content"]) if block.get("type") == "tool-call")
    return {each for each in ids if type(each) is str}  # The rules check the blocks of an answer, but no others.


def newest_first(state: LogState, last: int | None) -> Iterator[Any]:
    """The visible messages, read only as they are taken. `last` says about how many will be."""
    surface = state.validator.surface
    if not surface and (mapping := mapping_among(state.validator.other_types)):
        return mapping.newest_messages(events_backwards(state, state.next_seq))
    # A backend that cannot seek reads from the start for each window, so a long log must not have more of them.
    widest = max(_WIDEST_WINDOW_ROWS, state.next_seq // 16)
    width = state.next_seq if last is None else _ROWS_PER_MESSAGE * (last + 2)
    return chain.from_iterable(reversed(_read(state, window)) for window in _windows(surface.ranges(), width, widest))


def _windows(ranges: list[Range], width: int, widest: int) -> Iterator[list[Range]]:
    """Cut the surface into parts from its end: the first spans `width` rows, and the next ones up to `widest`."""
    while ranges:
        window, room = [], width
        while ranges and room > 0:
            whole = ranges.pop()
            first = max(whole.first, whole.last - room + 1)
            if first > whole.first:
                ranges.append(whole._replace(last=first - 1))
            window.append(whole._replace(first=first))
            room -= whole.last - first + 1
        yield window[::-1]
        width = max(width, min(4 * width, widest))


def _read(state: LogState, window: Sequence[Range]) -> list[Any]:
    """The messages of these ranges, in the order of the surface. Each stretch of the log is read once."""
    found: dict[Range, list[Any]] = {each: [] for each in window}
    replacements = {each.first: each for each in window if each.is_replacement}
    appended = iter([each for each in window if not each.is_replacement])  # These are in the order of their seqs.
    current, offloaded = next(appended, None), state.validator.surface.offloaded
    for first, last in _stretches(state, window):
        for seq, line in enumerate(state.ranges.lines(first, last, abridged=True), first):
            while current and seq > current.last:
                current = next(appended, None)
            owner = replacements.get(seq) or (current if current and seq >= current.first else None)
            if owner and may_be_message(line) and owner.has(row := parse_known_row(line, seq, already_abridged=True)):
                message = message_for_model(row, offloaded.get(seq, ()))
                if message is not None:
                    found[owner].append(message)
    return list(chain.from_iterable(found.values()))


def _stretches(state: LogState, ranges: Iterable[Range]) -> list[tuple[int, int]]:
    """The ranges in the order of the log, joined wherever seeking from one to the next would skip nothing."""
    stretches: list[tuple[int, int]] = []
    for first, last, _ in sorted(ranges):
        if stretches and state.ranges.point_before(first).seq <= stretches[-1][1] + 1:
            first, last = stretches[-1][0], max(last, stretches.pop()[1])
        stretches.append((first, last))
    return stretches
