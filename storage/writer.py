"""Appending to one session, under its lock."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from turnlog.backends import Header
from turnlog.conversation import Content
from turnlog.conversation.compact import compaction_rows
from turnlog.conversation.turn import Pause, Turn, paused_turn
from turnlog.core import attachments
from turnlog.core.follow.remembered import RememberedMessages
from turnlog.core.write.writer import LogWriter
from turnlog.format.current import Draft, Validator
from turnlog.format.errors import error_context
from turnlog.format.event import Event


class Writer:
    """Appends to one session, and holds its write lock until it is closed. From `Store.create` or `Store.resume`."""

    def __init__(self, log: LogWriter) -> None:
        self._log = log
        self._pause = Pause.of(log.validator())  # Kept apart from the log's state, so that `paused` waits for no write.
        self._remembered = RememberedMessages(log.cache.images)
        log.cache.writers[self.id] = log

    @property
    def id(self) -> str:
        """The session's id."""
        return self.header.id

    @property
    def header(self) -> Header:
        """The session's header."""
        return self._log.header

    @property
    def next_seq(self) -> int:
        """The seq that the next event will get, which after `close` is the number of events in the log."""
        return self._log.next_seq

    def turn(self, *, system: Content | None = None, provider: str = "unknown", model: str = "unknown") -> Turn:
        """The next turn, for a `with` block. However the block is left, the turn is closed."""
        return Turn(self, system, provider, model)

    @property
    def paused(self) -> Turn | None:
        """The turn that `Turn.pause` left open, in this process or another, or None. Take it up in a `with` block."""
        self._log.require_usable()
        pause = self._pause
        return None if pause is None else paused_turn(self, pause)

    def compact(self, summary: Content, *, keep_last: int = 0) -> bool:
        """Replace all but the system prompt and the last `keep_last` messages by a summary. The log keeps them.

        More are kept if a tool call would otherwise be parted from its result. False if nothing was left to replace.
        """
        return bool(self._extend_with(lambda log: compaction_rows(log, summary, keep_last)))

    def append(
        self,
        type: str,
        data: Any,
        *,
        time: int | None = None,
        ignorable: bool = False,
        surface_op: Any = None,
        source_event_seqs: Sequence[int] | None = None,
    ) -> Event:
        """Add one event, durably. A message goes to the end of the conversation unless `surface_op` says otherwise."""
        draft = {"type": type, "data": data}
        if time is not None:
            draft["time"] = time
        if ignorable:
            draft["ignorable"] = ignorable
        if surface_op is not None:
            draft["surfaceOp"] = surface_op
        if source_event_seqs is not None:
            draft["sourceEventSeqs"] = source_event_seqs and list(source_event_seqs)
        return self._extend_with(lambda log: [draft])[0]

    def extend(self, events: Iterable[Draft]) -> list[Event]:
        """Add one batch, durably. If any of its events is invalid, none is written and the writer can go on."""
        drafts = list(events)
        return self._extend_with(lambda log: drafts)

    def attach(self, content: attachments.Source, *, name: str | None = None, as_file: bool = False) -> dict[str, Any]:
        """Store an image or a file, and return the content block to put in a message. See `Store.attach`."""
        self._log.require_usable()
        with error_context(self.id, self._log.backend.location):
            return attachments.attach(self._log.backend, self.id, content, name, as_file)

    def _extend_with(self, compose: Callable[[Validator], Sequence[Draft]], *, hold: bool = False) -> list[Event]:
        """For `Turn`: add the batch that `compose` makes from the state of the log, with no other write in between.

        With `hold`, the batch is stored together with the next one.
        """
        log = self._log

        def write() -> list[Event]:
            validator = log.validator()
            events = log.append_lines(log.encode(compose(validator)), hold=hold)
            self._pause = Pause.of(validator)
            self._remembered.note(events)
            self._note_prompt(events)
            return events

        return log.run(write)

    def _system_prompt(self, seq: int) -> Any:
        """For `Turn`: the content of the system message at that seq."""
        self._note_prompt(self._log.held)
        return self._log.state.system_message(seq)["content"]

    def _messages_to_send(self, last: int | None) -> list[Any]:
        """For `Turn`: the system prompt and the last messages. They are the writer's own, and must not be changed."""
        log = self._log

        def look() -> list[Any]:
            log.validator()
            if any(event.type == "system/message" for event in log.held):
                log.flush()  # The messages are read from the log.
            return self._remembered.to_send(log.state, last)

        return log.run(look)

    def _note_prompt(self, events: list[Event]) -> None:
        for event in events:
            if event.type == "system/message":
                self._log.state.note_system_message(event.seq, event.data["message"])

    def close(self) -> None:
        """Give up the lock. All that was said is stored already, so nothing is lost if this is never called."""
        try:
            self._log.close()
        finally:
            self._remembered.forget()

    def __repr__(self) -> str:
        return f"Writer(id={self.id!r}, next_seq={self.next_seq})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
