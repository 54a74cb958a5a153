"""A session as a person reads it. Only headings begin at the margin, so no text in a log can pass for one."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from turnlog import CorruptLogError, Event, Header, TornTail
from turnlog.cli.content import Passage, Writing, blocks, details, folded, indented, moment, text_of
from turnlog.cli.tables import counted
from turnlog.conversation import ItemMapping
from turnlog.conversation.incomplete import ATTEMPT, answer_id, incomplete_answer
from turnlog.conversation.items import added_items
from turnlog.conversation.mappings import mapping_for
from turnlog.format.current import KNOWN_TYPES, PIECE, SURFACE_TYPES
from turnlog.format.shapes import member

# What the harness notes for its own use, or says again in a message. `cat` has these.
_BOOKKEEPING = frozenset(
    {
        "agent/inbox/spliced",
        "compaction/start",
        "llm/retry-started",
        "request/context",
        "session-log-deepseek/delivery-accepted",
        "session/title-llm-request",
        "step/end",
        "step/start",
        "tool/call",
        "tool/ptc-dispatch-start",
        "web/deepseek-search-llm-request",
    }
)


class Excerpt(NamedTuple):
    """A session, or its last turns."""

    header: Header
    seed_length: int
    events: Sequence[Event]
    stored_version: int | None
    location: str
    torn_tail: TornTail | None


def transcript(session: Excerpt, *, brief: bool = False) -> Iterator[str]:
    """The lines to print. With `brief`, tool output and reasoning take one line each."""
    yield from preamble(session)
    narrator = Narrator(session.seed_length, brief)
    for event in session.events:
        yield from narrator.lines(event)
    yield from narrator.incomplete_answers()
    if session.torn_tail:
        yield from ("", f"== torn tail: {counted(session.torn_tail.size, 'byte')} of an unfinished write, not shown ==")


class Narrator:
    """Turns a session's events into lines, one event after another."""

    def __init__(self, seed_length: int, brief: bool) -> None:
        self.writing = Writing(brief)
        self.pieces: dict[str | None, list[Event]] = {}  # Of the live answers that have not ended, by their id.
        self._seed_length = seed_length
        self._is_after_notice = False

    def lines(self, event: Event) -> Iterator[str]:
        if event.type == PIECE:
            self.pieces.setdefault(answer_id(event), []).append(event)
            return
        if event.type == "turn/end":
            yield from self.incomplete_answers()
        elif self.pieces:
            self.pieces.pop(answer_id(event), None)
        if mark := _mark(event, self._seed_length):
            yield from ("", f"== {mark} ==")
            self._is_after_notice = False
        elif event.type not in _BOOKKEEPING:
            for passage in _passages(event, self.writing):
                yield from self._numbered(event.seq, passage)

    def incomplete_answers(self) -> Iterator[str]:
        """The answers of which there are only pieces, each under the seq of its last piece."""
        while self.pieces:
            events = self.pieces.pop(next(iter(self.pieces)))
            yield from self._numbered(events[-1].seq, _incomplete(events, self.writing))

    def _numbered(self, seq: int, passage: Passage) -> Iterator[str]:
        if passage.body is not None or not self._is_after_notice:
            yield ""
        self._is_after_notice = passage.body is None
        yield f"#{seq} {passage.heading}"
        yield from indented(passage.body or ())


def preamble(session: Excerpt) -> Iterator[str]:
    header = session.header
    start, end = (session.events[0].seq, session.events[-1].seq + 1) if session.events else (0, 0)
    facts = {
        "session": header.id,
        "project": header.cwd,
        "created": moment(header.created_at),
        "subagent of" if header.subagent_of else "forked from" if header.is_seeded else "parent": header.parent_session,
        "stored": f"as v{session.stored_version} in {session.location}",
        "events": f"{end}" + (f", {session.seed_length} inherited" if header.is_seeded else ""),
        "shown": f"from #{start}" if start else None,
    }
    return (f"{name:<12}{value}" for name, value in facts.items() if value is not None)


def _mark(event: Event, seed_length: int) -> str | None:
    """The events that divide a transcript."""
    if event.type == "turn/start":
        return f"turn {text_of(member(event.data, 'turn'))}, {moment(event.time)}"
    if event.type != "session/end-seed":
        return None
    if member(event.data, "inherited") is not True:
        return f"resumed, {moment(event.time)}"
    if event.seq == seed_length:
        return "forked here: what follows is this session's own"
    return "an ancestor was forked here"


def _passages(event: Event, writing: Writing) -> Iterator[Passage]:
    data = event.data
    if event.type in SURFACE_TYPES:
        message = data if event.type == "user/message" else member(data, "message")
        yield _message(message, event.surface_op, writing)
    elif event.type == ATTEMPT:
        yield _incomplete([event], writing)
    elif mapping := mapping_for(event.type):
        yield from _item_passages(event, mapping, writing)
    elif event.type in KNOWN_TYPES:
        yield from _notices(event.type, data, writing)
    else:
        yield Passage(f"{event.type}: {text_of(data)}")


def _message(message: Any, span: Any, writing: Writing) -> Passage:
    heading, source = text_of(member(message, "role")), member(message, "source")
    if heading == "assistant":
        heading += f" ({text_of(member(source, 'model'))})"
    elif heading == "tool":
        call_id = text_of(member(message, "toolCallId"))
        heading = (
            f"{'error from' if member(message, 'isError') else 'result of'} {writing.tool_names.get(call_id, 'a tool')}"
        )
        heading += f" ({call_id})"
    elif heading != "system" and member(source, "kind") != "user":
        heading += f" ({text_of(member(source, 'kind'))})"
    if isinstance(span, dict):
        start, end = span["startSeq"], span["endSeq"]
        heading += f", in place of #{start}" + ("" if start == end else f" to #{end}")
    body = list(blocks(member(message, "content"), writing)) or ["(empty)"]
    return Passage(heading, _output(body, writing) if member(message, "role") == "tool" else body)


def _incomplete(events: Sequence[Event], writing: Writing) -> Passage:
    if (answer := incomplete_answer(events)) is None:
        return Passage("the model's answer did not complete")
    heading, body = _message(answer, None, writing)
    return Passage(f"{heading}, incomplete", body)


def _output(lines: list[str], writing: Writing) -> list[str]:
    return [folded(lines)] if writing.brief and lines else lines


def _notices(kind: str, data: Any, writing: Writing) -> Iterator[Passage]:
    match kind, data:
        case "turn/end", {"reason": {"kind": str(reason), **more}}:
            yield Passage(f"end of turn: {reason} {details(more)}".rstrip())
        case "request/header", {"header": {"config": config}}:
            yield Passage(f"model: {details(config)}")
        case "session/title", {"title": title}:
            yield Passage(f"title: {text_of(title)}")
        case "llm/retry", {"retry": number}:
            yield Passage(f"retry {text_of(number)} {details(member(data, 'failure') or {})}".rstrip())
        case "compaction/summary", {"shadowedSeqs": list(seqs)}:
            summary = list(blocks(member(data, "summary"), writing))
            yield Passage(f"compaction: a summary of {counted(len(seqs), 'message')}", summary)
        case "compaction/prune", {"shadowedSeqs": list(seqs)}:
            yield Passage(f"compaction: shortening {counted(len(seqs), 'message')}")
        case "compaction/end", _:
            if "error" in data:
                yield Passage(f"compaction failed: {details(data['error'])}")
        case "tool/ptc-dispatch", _:
            call = f"{text_of(member(data, 'name'))} {text_of(member(data, 'arguments'))}"
            yield Passage(f"code called {call}", _output(list(blocks(member(data, "content"), writing)), writing))
        case _:
            yield Passage(f"{kind}: {details(data)}")


def _item_passages(event: Event, mapping: ItemMapping, writing: Writing) -> Iterator[Passage]:
    try:
        edit = mapping.edit(event)
    except CorruptLogError:
        yield Passage(f"{event.type}: {text_of(event.data)}")
        return
    if edit.remove is None:
        yield Passage("all items were taken back")
    elif edit.remove:
        yield Passage(f"the latest {'item was' if edit.remove == 1 else f'{edit.remove} items were'} taken back")
    for item in added_items(event, edit):
        passages = [_message(message, None, writing) for message in mapping.to_messages(item)]
        yield from passages or [Passage(f"item: {text_of(item.value)}")]
