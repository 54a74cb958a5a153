"""A session as a person reads it. Only headings begin at the margin, so no text in a log can pass for one."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from turnlog import CorruptLogError, Event, Header, Session, TornTail
from turnlog.cli.content import Passage, Writing, blocks, details, folded, text_of
from turnlog.cli.tables import counted
from turnlog.conversation import ItemMapping
from turnlog.conversation.items import added_items
from turnlog.conversation.mappings import mapping_for
from turnlog.format.current import KNOWN_TYPES, SURFACE_TYPES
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
    """The end of a session. It has those members of a `Session` that a transcript needs."""

    header: Header
    seed_length: int
    events: Sequence[Event]
    stored_version: int | None
    location: str
    torn_tail: TornTail | None


def transcript(session: Session | Excerpt, *, brief: bool = False) -> Iterator[str]:
    """The lines to print. With `brief`, tool output and reasoning take one line each."""
    yield from _preamble(session)
    writing = Writing(brief)
    after_notice = False
    for event in session.events:
        if event.type in _BOOKKEEPING:
            continue
        if mark := _mark(event, session):
            yield from ("", f"== {mark} ==")
            after_notice = False
            continue
        for heading, body in _passages(event, writing):
            if body is not None or not after_notice:
                yield ""
            after_notice = body is None
            yield f"#{event.seq} {heading}"
            yield from (f"    {line}" if line else "" for line in body or ())
    if session.torn_tail:
        yield from ("", f"== torn tail: {counted(session.torn_tail.size, 'byte')} of an unfinished write, not shown ==")


def _preamble(session: Session | Excerpt) -> Iterator[str]:
    header = session.header
    start, end = (session.events[0].seq, session.events[-1].seq + 1) if session.events else (0, 0)
    facts = {
        "session": header.id,
        "project": header.cwd,
        "created": _moment(header.created_at),
        "subagent of" if header.subagent_of else "forked from" if header.is_seeded else "parent": header.parent_session,
        "stored": f"as v{session.stored_version} in {session.location}",
        "events": f"{end}" + (f", {session.seed_length} inherited" if header.is_seeded else ""),
        "shown": f"from #{start}" if start else None,
    }
    return (f"{name:<12}{value}" for name, value in facts.items() if value is not None)


def _mark(event: Event, session: Session | Excerpt) -> str | None:
    """The events that divide a transcript."""
    if event.type == "turn/start":
        return f"turn {text_of(member(event.data, 'turn'))}, {_moment(event.time)}"
    if event.type != "session/end-seed":
        return None
    if member(event.data, "inherited") is not True:
        return f"resumed, {_moment(event.time)}"
    if event.seq == session.seed_length:
        return "forked here: what follows is this session's own"
    return "an ancestor was forked here"


def _passages(event: Event, writing: Writing) -> Iterator[Passage]:
    data = event.data
    if event.type in SURFACE_TYPES:
        message = data if event.type == "user/message" else member(data, "message")
        yield _message(message, event.surface_op, writing)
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
        case "assistant/attempt", _:
            yield Passage("the model's answer did not complete")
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


def _moment(milliseconds: int) -> str:
    try:
        return f"{datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=milliseconds):%Y-%m-%d %H:%M:%S} UTC"
    except OverflowError:
        return f"{milliseconds} ms after 1970"
