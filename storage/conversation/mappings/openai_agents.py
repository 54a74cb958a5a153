"""The items of the OpenAI Agents SDK, which are those of the Responses API, as messages."""

from typing import Any

from turnlog.conversation import build
from turnlog.conversation.items import Edit, Item, ItemMapping, objects_of, unpack
from turnlog.conversation.types import Block, Message
from turnlog.format.errors import CorruptLogError
from turnlog.format.event import Event
from turnlog.format.shapes import is_count, member, objects_in


class OpenAIItems(ItemMapping):
    """One item is one message. An item with no counterpart, such as a hosted web search, is an opaque block."""

    ITEMS = "openai-agents/items"
    POP = "openai-agents/pop"
    CLEAR = "openai-agents/clear"
    REPLACE = "openai-agents/replace"

    name = "OpenAI Agents SDK"
    event_types = frozenset({ITEMS, POP, CLEAR, REPLACE})
    adding_types = frozenset({ITEMS})

    def edit(self, event: Event) -> Edit:
        if event.type in (self.POP, self.CLEAR):
            return Edit(remove=1 if event.type == self.POP else None)
        payload = unpack(event)
        items = objects_of(event, payload, "items")
        if event.type == self.ITEMS:
            return Edit(items)
        count = payload.get("count")
        if count is not None and not is_count(count):
            raise CorruptLogError(f"the event at seq {event.seq} does not say how many items it replaces")
        return Edit(items, remove=count)

    def to_messages(self, item: Item) -> list[Message]:
        match item.value:
            case {"role": "user", "content": content}:
                return [build.user_message(item.id, self._blocks(content))]
            case {"role": "system", "content": content}:
                return [build.system_message(item.id, self._blocks(content))]
            case {"role": "developer", "content": content}:
                blocks = self._blocks(content)
                return [{"id": item.id, "role": "developer", "source": {"kind": "developer"}, "content": blocks}]
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id)}:
                return [build.tool_message(item.id, self._blocks(item.value.get("output")), call_id, is_error=False)]
        model = member(item.value, "provider_data", "model")
        model = model if isinstance(model, str) else build.UNKNOWN
        return [build.assistant_message(item.id, self._answer(item.value), build.UNKNOWN, model)]

    def _answer(self, value: dict[str, Any]) -> list[Block]:
        match value:
            case {"role": "assistant", "content": content}:
                return self._blocks(content)
            case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": arguments}:
                return [build.tool_call_block(call_id, name, arguments)]
            case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": text}:
                return [build.tool_call_block(call_id, name, {"input": text})]
            case {"type": "reasoning"}:
                parts = objects_in(value.get("summary")) + objects_in(value.get("content"))
                texts = [part["text"] for part in parts if isinstance(part.get("text"), str)]
                return [{"type": "reasoning", "text": "\n\n".join(texts)}]
        return [build.opaque_block(self.name, value)]

    def _blocks(self, content: Any) -> list[Block]:
        if content is None:
            return []
        return [self._block(part) for part in (content if isinstance(content, list) else [content])]

    def _block(self, part: Any) -> Block:
        match part:
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                return build.text_block(text)
            case {"type": "refusal", "refusal": str(text)}:
                return build.text_block(text)
            case {"type": "input_image", "image_url": str(url)}:
                return {"type": "image", "url": url}
        return build.opaque_block(self.name, part)
