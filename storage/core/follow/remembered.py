"""What a writer keeps of its conversation, so that each request to a model need not read it all again."""

from collections.abc import Iterator, Sequence
from typing import Any

from turnlog.core.attachments.cache import ImageCache, InUse
from turnlog.core.follow.messages import newest_first, require_count, select
from turnlog.core.follow.state import LogState
from turnlog.format import jsontext
from turnlog.format.current import SURFACE_TYPES, message_for_model, parse_abridged
from turnlog.format.event import Event
from turnlog.format.limits import MIB

MOST_BYTES = 32 * MIB  # Of JSON. No model takes a longer conversation, so one is read anew each time.


class RememberedMessages:
    """The last messages of one writer's log. It is empty until they are first asked for."""

    def __init__(self, images: ImageCache) -> None:
        self._images = images
        self.forget()

    def forget(self) -> None:
        self._next_seq: int | None = None  # The length of the log that all this describes.
        self._messages: list[Any] = []
        self._is_whole = False  # Whether no visible message comes before these.
        self._bytes = 0
        self._prompts: dict[int, Any] = {}  # The system prompt and its changes, by seq.
        self._images_in_use: list[InUse] = []

    def note(self, events: Sequence[Event]) -> None:
        """Take in the events that the writer has added."""
        for event in events:
            if self._next_seq is not None and not self._follows(event):
                self.forget()

    def to_send(self, state: LogState, last: int | None) -> list[Any]:
        """The system prompt and the last messages. They are shared, so the caller must not change them."""
        require_count(last)
        try:
            if self._next_seq == state.next_seq:
                state.ranges.require_continued()  # Where a lock is absent or lost, the log may have been redacted.
            else:
                self.forget()
            found = self._last(state, last)
            while last and len(found) == last and all(each["role"] in ("system", "developer") for each in found):
                found = self._last(state, last := last + 1)  # Instructions alone are nothing to answer.
            found = found if last is None else self._prompts_before(found, state) + found
        except BaseException:
            self.forget()
            raise
        if self._bytes > MOST_BYTES:
            self.forget()
        return found

    def _follows(self, event: Event) -> bool:
        """Take in one event. False if it is not the next, or changes earlier messages."""
        if event.seq != self._next_seq or event.type == "image/offload":
            return False
        self._next_seq = event.seq + 1
        if event.type in SURFACE_TYPES:
            if (row := parse_abridged(event.line))["surfaceOp"] != "append":
                return False
            if (message := message_for_model(row, ())) is not None:
                self._add([message])
        return self._bytes <= MOST_BYTES

    def _last(self, state: LogState, last: int | None) -> list[Any]:
        is_enough = True

        def remembered() -> Iterator[Any]:
            nonlocal is_enough
            yield from reversed(self._messages)
            is_enough = self._is_whole

        found: list[Any] = select(remembered(), last, None)
        if not is_enough:
            found = select(newest_first(state, last), last, None)
            self.forget()
            self._add(found)
            self._is_whole = last is None or len(found) < last
        self._next_seq = state.next_seq
        return found

    def _prompts_before(self, found: list[Any], state: LogState) -> list[Any]:
        """The system messages that make up the prompt in force, as far as they are not among those found."""
        surface = state.validator.surface
        if self._is_whole or surface.head is None:
            prompts = [message for message in self._messages if message["role"] == "system"]
        else:
            seqs = [surface.head, *surface.prompt_changes()]
            self._prompts |= {seq: state.system_message(seq) for seq in seqs if seq not in self._prompts}
            prompts = [self._prompts[seq] for seq in seqs if self._prompts[seq]["content"]]
        return [prompt for prompt in prompts if prompt not in found]

    def _add(self, messages: list[Any]) -> None:
        self._messages += messages
        self._bytes += sum(len(jsontext.dumps(message)) for message in messages)
        self._images_in_use += self._images.use(messages)
