"""A thread of LangGraph as messages: those in the latest checkpoint of its main graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from turnlog.conversation import build
from turnlog.conversation.anthropic_blocks import from_anthropic, split_results
from turnlog.conversation.items import Edit, Item, ItemAnswer, ItemMapping
from turnlog.conversation.mappings.langgraph import channel, transcript
from turnlog.conversation.mappings.langgraph.forms import Form, plain_value, role_of
from turnlog.conversation.mappings.langgraph.thread import MESSAGE, NAME, STEP, TASK, VALUE, Step, Thread, reading
from turnlog.conversation.types import Block, Message
from turnlog.conversation.usage import usage_if_any
from turnlog.format.current import is_plain_json
from turnlog.format.event import Event
from turnlog.format.shapes import is_text, member, objects_in


class _Encrypted(Exception):
    """The thread can be read only with its own serializer."""


class _Backwards:
    """Events by seq, from an iterator that gives the latest first. It is asked only for those that are needed."""

    def __init__(self, newest_events: Iterable[Event]) -> None:
        self._rest = iter(newest_events)
        self._events = {event.seq: event for event in filter(None, [next(self._rest, None)])}
        self._lowest = min(self._events, default=-1)
        self.next_seq = self._lowest + 1

    def at(self, seqs: Sequence[int]) -> list[Event]:
        while seqs and self._lowest > seqs[0] and (event := next(self._rest, None)):
            self._events[event.seq], self._lowest = event, event.seq
        return [self._events[seq] for seq in seqs if seq in self._events]


class LangGraphMessages(ItemMapping):
    """An item is the fields of a LangChain message. Each is added by one event, and checkpoints choose among them."""

    name = "LangGraph checkpointer"
    event_types = frozenset({STEP, TASK, MESSAGE, VALUE, NAME})
    adding_types = event_types - {STEP}  # A checkpoint may leave out any earlier message.

    def edit(self, event: Event) -> Edit:
        if event.type != MESSAGE:
            return Edit()
        with reading(event):
            fields = plain_value(event.data)
        return Edit([fields] if type(fields) is dict else [])

    def answers(self, event: Event) -> list[ItemAnswer]:
        """An answer that is edited is stored again, with its id."""
        return [
            ItemAnswer(_names(fields)[1], usage_if_any(fields.get("usage_metadata")), _text_or_none(fields.get("id")))
            for fields in self.edit(event).add
            if role_of(fields) == "assistant"
        ]

    def items(self, events: Iterable[Event]) -> list[Item]:
        events = list(events)
        if not any(event.type == STEP for event in events):
            return super().items(events)
        return list(self.newest_items(reversed(events)))[::-1]

    def newest_items(self, newest_events: Iterable[Event]) -> Iterator[Item]:
        return _from_latest(newest_events, channel.newest_items)

    def newest_in_transcript(self, newest_events: Iterable[Event]) -> Iterator[Item]:
        return _from_latest(newest_events, transcript.newest_in_transcript)

    def to_messages(self, item: Item) -> list[Message]:
        fields = item.value
        results, others = split_results(item.id, _parts(fields.get("content")), _blocks)
        content = _blocks(others)
        if results and not content:
            return results
        match role_of(fields):
            case "user":
                kind = "compact-checkpoint" if channel.is_summary(fields) else channel.program_of(fields) or "user"
                return [*results, build.user_message(item.id, content, kind)]
            case "system":
                return [build.system_message(item.id, content)]
            case "tool" if is_text(call_id := fields.get("tool_call_id")):
                return [*results, build.tool_message(item.id, content, call_id, fields.get("status") == "error")]
            case "assistant":
                return [_answer(item.id, fields, content)]
        return []


def _from_latest(newest_events: Iterable[Event], read: Callable[[Thread, Step], Iterator[Item]]) -> Iterator[Item]:
    """What `read` gives for the latest checkpoint of the main graph."""
    thread = Thread(_Backwards(newest_events), _load)
    if step := thread.latest(""):
        with suppress(_Encrypted), reading(step.event):
            yield from read(thread, step)


def _load(form: Form) -> Any:
    if (value := plain_value(form)) is None and "base64" in form:
        raise _Encrypted
    return value


def _answer(message_id: str, fields: dict[str, Any], content: list[Block]) -> Message:
    # LangChain sets a call apart if its arguments are no JSON. It still has a result, which says so.
    given = objects_in(fields.get("tool_calls")) + objects_in(fields.get("invalid_tool_calls"))
    calls = {call["id"]: call for call in given if is_text(call.get("id"))}
    # Some models' content has the calls too.
    content = [block for block in content if block["type"] != "tool-call" or block["id"] not in calls]
    for call_id, call in calls.items():
        function = call.get("function", call)
        arguments = member(function, "args") or member(function, "arguments") or {}
        name = str(member(function, "name"))
        content.append(build.tool_call_block(call_id, name, arguments if is_plain_json(arguments) else {}))
    return build.assistant_message(message_id, content, *_names(fields))


def _names(fields: dict[str, Any]) -> tuple[str, str]:
    """The provider and the model of an answer."""
    about = fields.get("response_metadata")
    provider, model = member(about, "model_provider"), member(about, "model_name") or member(about, "model")
    return _text_or_none(provider) or build.UNKNOWN, _text_or_none(model) or build.UNKNOWN


def _text_or_none(value: Any) -> str | None:
    return value if is_text(value) else None


def _parts(content: Any) -> list[Any]:
    return content if type(content) is list else [content] if content else []


def _blocks(content: Any) -> list[Block]:
    return [_block(part) for part in _parts(content) if is_plain_json(part)]


def _block(part: Any) -> Block:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return build.text_block(text)
        case {"type": "reasoning", "reasoning": str(text)}:
            return {"type": "reasoning", "text": text}
        case {"type": "tool_call", "id": str(call_id), "name": str(name), "args": arguments}:
            return build.tool_call_block(call_id, name, arguments)
        case {"type": "image", "url": str(url)} | {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return {"type": "image", "url": url}
        case {"type": "image", "mime_type": str(kind)} if is_text(data := part.get("base64") or part.get("data")):
            return {"type": "image", "url": f"data:{kind};base64,{data}"}
    return from_anthropic(part) or build.opaque_block("LangChain", part)
