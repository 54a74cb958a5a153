"""What was said in an event, as lines of text."""

from collections.abc import Iterator
from typing import Any

from turnlog.conversation.mappings import messages_in
from turnlog.format.event import Event
from turnlog.format.peek import loads_or_none
from turnlog.format.shapes import member, objects_in

# Members of a block that hold no words of anyone's.
_NOT_TEXT = frozenset({"type", "id", "signature", "attachmentId", "mediaType", "format", "url", "encrypted_content"})


def texts_of(event: Event) -> Iterator[tuple[str, ...]]:
    """Each text of the event, as one or more spellings of it. The first that has a match is the one to show."""
    if event.type == "session/title":
        yield from _strings(member(event.data, "title"))
    elif event.type in ("compaction/summary", "tool/ptc-dispatch"):
        data = event.data
        yield from _strings([member(data, key) for key in ("summary", "arguments", "content")])
    elif event.type == "agent/inbox/spliced":
        yield from _strings([message.get("content") for message in objects_in(member(event.data, "inserted"))])
    for message in messages_in(event):
        yield from _strings(message.get("content"))


def _strings(value: Any) -> Iterator[tuple[str, ...]]:
    pending = [value]  # Not by recursion, since content may be nested deeply.
    while pending:
        match pending.pop():
            case str(text):
                yield (text,)
            case list(items):
                pending += reversed(items)
            case {"type": "tool-call", "arguments": str(arguments)} as call:
                # They are JSON text, which may have escaped what the model meant.
                decoded = _strings(loads_or_none(arguments.encode(errors="backslashreplace")))
                yield arguments, "\n".join(text for texts in decoded for text in texts[-1:])
                pending.append(call.get("name"))
            case dict(members):
                pending += [each for key, each in reversed(members.items()) if key not in _NOT_TEXT]
