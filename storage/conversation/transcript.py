"""The transcript: a conversation as its user saw it, which compaction does not shorten.

It is read from the log's end, since an event can take back only what came before it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

from turnlog.conversation.incomplete import ATTEMPT, answer_id, incomplete_answer
from turnlog.conversation.items import ItemMapping
from turnlog.conversation.mappings import mapping_for
from turnlog.conversation.rules import TURN_TYPES
from turnlog.conversation.types import TranscriptMessage
from turnlog.format.current import PIECE, SURFACE_TYPES, parse_abridged
from turnlog.format.event import Event
from turnlog.format.shapes import member


def newest_in_transcript(newest_events: Iterable[Event], *, with_prompts: bool = False) -> Iterator[TranscriptMessage]:
    """The transcript from its end, given a log's events from the latest back. It takes only the events that it needs.

    `with_prompts` adds what only the model saw: the system prompt, and the input that programs have added.
    """
    rest = iter(newest_events)
    passed: list[Event] = []
    mapping = None
    for event in rest:  # The latest event of a conversation tells what kind the session has.
        passed.append(event)
        if event.type in TURN_TYPES or event.type == PIECE or (mapping := mapping_for(event.type)):
            break
    events = chain(passed, rest)
    messages = _of_items(events, mapping) if mapping else _of_turns(events)
    return cast(Iterator[TranscriptMessage], messages if with_prompts else filter(_is_for_people, messages))


def is_from_person(message: Any) -> bool:
    """Whether a person wrote this message. A program's input has the role `user` too."""
    return bool(message["role"] == "user" and message["source"]["kind"] == "user")


def _is_for_people(message: Any) -> bool:
    return message["role"] in ("assistant", "tool") or is_from_person(message)


def _of_items(newest_events: Iterable[Event], mapping: ItemMapping) -> Iterator[Any]:
    times: dict[str, int] = {}

    def noted(event: Event) -> Event:
        times[str(event.seq)] = event.time
        return event

    for item in mapping.newest_in_transcript(map(noted, newest_events)):
        seq = item.id.partition(".")[0]
        for message in reversed(mapping.to_messages(item)):
            yield {**message, "seq": int(seq), "time": times[seq]}


@dataclass
class _Replacement:
    """The messages that an event has replaced, from one seq to another."""

    start: int
    end: int
    by: Any  # The message that stands in their place.

    @property
    def is_compaction(self) -> bool:
        """Whether it only shortens what the model is sent. Any other replacement takes the messages back."""
        return bool(self.by["role"] == "tool" or self.by["source"]["kind"] == "compact-checkpoint")


class _TakenBack:
    """The stretches of a log that rewinds and edits have taken back, as far as reading backwards has not left them."""

    def __init__(self) -> None:
        self._stretches: list[_Replacement] = []

    def covering(self, seq: int) -> _Replacement | None:
        """The latest replacement that has taken back the message which was appended at this seq."""
        self._stretches = [each for each in self._stretches if each.start <= seq]
        return next((each for each in self._stretches if seq <= each.end), None)

    def note(self, seq: int, replacement: _Replacement) -> None:
        """Take in the replacement at a seq. Whatever takes that one back also takes back all that it stood for."""
        ending_here = [each for each in self._stretches if seq in (each.start, each.end)]
        for each in ending_here:
            each.start = replacement.start if each.start == seq else each.start
            each.end = replacement.end if each.end == seq else each.end
        if not ending_here and not replacement.is_compaction:
            self._stretches.append(replacement)


def _of_turns(newest_events: Iterable[Event]) -> Iterator[Any]:
    taken_back = _TakenBack()
    incomplete: list[Any] = []  # These wait for the message before them, and are taken back if that is.
    for event, message, surface_op in _newest_messages(newest_events):
        if surface_op is None:
            incomplete.append(message)
        elif surface_op != "append":
            taken_back.note(event.seq, _Replacement(surface_op["startSeq"], surface_op["endSeq"], message))
            if message["role"] in ("user", "developer") and message["source"]["kind"] != "compact-checkpoint":
                yield from incomplete  # They answer what was left after this rewind or edit.
                incomplete = []
        else:
            if (replacement := taken_back.covering(event.seq)) is None:
                yield from incomplete
                yield from _unless_empty(message)
            elif replacement.start == event.seq:
                yield from _unless_empty(replacement.by)
            incomplete = []
    yield from incomplete


def _unless_empty(message: Any) -> list[Any]:
    return [message] if message["content"] or message["role"] == "tool" or is_from_person(message) else []


def _newest_messages(newest_events: Iterable[Event]) -> Iterator[tuple[Event, Any, Any]]:
    """Each message with its event and its `surfaceOp`, which is None for an answer that the model is never sent."""
    ended: set[str | None] = set()  # The answers whose pieces a later event has in full.
    pieces: dict[str | None, list[Event]] = {}
    for event in newest_events:
        if event.type in SURFACE_TYPES:
            row = parse_abridged(event.line)
            message = row["data"] if event.type == "user/message" else row["data"]["message"]
            flag = {}
            if event.type == "assistant/message":
                ended.add(message["id"])
                flag = {"incomplete": True} if row["data"].get("interrupted") is True else {}
            yield event, message | {"seq": event.seq, "time": event.time} | flag, row["surfaceOp"]
        elif event.type == ATTEMPT:
            ended.add(answer_id(event))
            yield from _incomplete([event])
        elif event.type == PIECE and (message_id := answer_id(event)) not in ended:
            pieces.setdefault(message_id, []).append(event)
            if member(event.data, "number") == 0:
                yield from _incomplete(pieces.pop(message_id)[::-1])


def _incomplete(events: list[Event]) -> Iterator[tuple[Event, Any, None]]:
    """It has the seq of its last event, so that watching from the next one gives exactly the rest."""
    if answer := incomplete_answer(events):
        yield events[-1], {**answer, "seq": events[-1].seq, "time": events[-1].time, "incomplete": True}, None
