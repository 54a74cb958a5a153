"""A transcript that goes on as its session does, for `show --follow`."""

from collections.abc import Iterator
from typing import Any

from turnlog import Event, Store, WriteConflictError
from turnlog.cli.content import blocks, indented
from turnlog.cli.terminal import Unfinished
from turnlog.cli.transcript import Excerpt, Narrator, preamble
from turnlog.conversation import messages_in
from turnlog.conversation.incomplete import ATTEMPT, answer_id, incomplete_answer


def followed(store: Store, session: Excerpt, *, brief: bool) -> Iterator[str]:
    """The lines to print, without end."""
    narrator = Narrator(session.seed_length, brief)
    yield from preamble(session)
    for event in session.events:
        yield from narrator.lines(event)
    arriving = _ArrivingAnswer(narrator)
    yield from arriving.growth()
    session_id, next_seq = session.header.id, session.events[-1].seq + 1 if session.events else 0
    while True:
        try:
            for event in store.watch(session_id, next_seq):
                next_seq = event.seq + 1
                yield from arriving.lines(event)
        except WriteConflictError:  # As when an old log is continued, which upgrades it first.
            next_seq = min(next_seq, store.cursor(session_id).next_seq)
            yield from arriving.interrupted_by(["", f"== the log was replaced, and goes on at #{next_seq} =="])


class _ArrivingAnswer:
    """Prints the text of a live answer as it comes, and leaves all else to the narrator."""

    def __init__(self, narrator: Narrator) -> None:
        self._narrator = narrator
        self._id: str | None = None
        self._body: list[str] = []  # What has been printed of it. The last line may still grow.
        self._is_on_screen = False  # Whether nothing else has been printed since.

    def lines(self, event: Event) -> Iterator[str]:
        if event.type in ("assistant/message", ATTEMPT) and answer_id(event) == self._id:
            yield from self._ending(event)
        elif event.type == "turn/end" and self._id in self._narrator.pieces:
            seq = self._narrator.pieces.pop(self._id)[-1].seq
            yield from self.interrupted_by(["", f"#{seq} the answer broke off"])
            yield from self._narrator.lines(event)
        else:
            yield from self.interrupted_by(list(self._narrator.lines(event)))
        yield from self.growth()

    def growth(self) -> Iterator[str]:
        """What is new of the oldest answer that is still arriving."""
        message_id, pieces = next(iter(self._narrator.pieces.items()), (None, []))
        if message_id != self._id:
            self._id, self._body = message_id, []
        answer = incomplete_answer(pieces)
        if answer and (body := self._body_of(answer)) != self._body:
            if not self._is_on_screen:
                yield from ("", f"#{pieces[0].seq} assistant ({answer['source']['model']}), as it arrives")
            yield from self._rest(body)[:-1]
            yield Unfinished(body[-1])
            self._body, self._is_on_screen = body, True

    def interrupted_by(self, lines: list[str]) -> Iterator[str]:
        if lines and self._is_on_screen:
            self._is_on_screen = False
            yield self._body[-1]
        yield from lines

    def _ending(self, event: Event) -> Iterator[str]:
        answer = incomplete_answer([event]) if event.type == ATTEMPT else messages_in(event)[0]
        body = self._body_of(answer) if answer else []
        if self._is_on_screen and "\n".join(body).startswith("\n".join(self._body)):
            self._narrator.pieces.pop(self._id)
            self._is_on_screen = False
            yield from self._rest(body)
            yield from ("", f"#{event.seq} the answer {'broke off' if event.type == ATTEMPT else 'is complete'}")
        else:  # The whole answer is other than its pieces, as when it has reasoning that was not streamed.
            yield from self.interrupted_by(list(self._narrator.lines(event)))

    def _rest(self, body: list[str]) -> list[str]:
        return body[max(len(self._body) - 1, 0) :]

    def _body_of(self, answer: Any) -> list[str]:
        writing = self._narrator.writing
        # Folded reasoning is a count of lines, which would change after it was printed.
        content = [block for block in answer["content"] if not writing.brief or block.get("type") != "reasoning"]
        return list(indented(blocks(content, writing)))
