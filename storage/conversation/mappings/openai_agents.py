"""The items of the OpenAI Agents SDK, which are those of the Responses API, as messages."""

from typing import Any

from turnlog.conversation import build
from turnlog.conversation.items import Edit, Item, ItemAnswer, ItemMapping, objects_of, unpack
from turnlog.conversation.native import RESPONSES, reasoning_block, with_native
from turnlog.conversation.types import Block, Message
from turnlog.conversation.usage import usage_if_any
from turnlog.format.errors import CorruptLogError
from turnlog.format.event import Event
from turnlog.format.shapes import is_count, is_text, member, objects_in

# The tools that the API defines and the caller runs. Each has an item `NAME_call`, and one `NAME_call_output`.
_BUILT_IN_TOOLS = ("shell", "local_shell", "apply_patch", "computer")
_BUILT_IN_CALLS = {f"{name}_call": name for name in _BUILT_IN_TOOLS}
_OUTPUTS = {f"{name}_call_output" for name in ("function", "custom_tool", *_BUILT_IN_TOOLS)}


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
        return Edit(items, remove=count, is_compaction=True)

    def answers(self, event: Event) -> list[ItemAnswer]:
        """An event that a run has added has the `usage` of each request since the run's last event."""
        answers = super().answers(event)
        model = answers[0].model if answers else build.UNKNOWN
        return [ItemAnswer(model, usage_if_any(each)) for each in objects_in(member(unpack(event), "usage"))] or answers

    def to_messages(self, item: Item) -> list[Message]:
        match item.value:
            case {"role": "user", "content": content}:
                return [build.user_message(item.id, self._blocks(content))]
            case {"role": "system", "content": content}:
                return [build.system_message(item.id, self._blocks(content))]
            case {"role": "developer", "content": content}:
                blocks = self._blocks(content)
                return [{"id": item.id, "role": "developer", "source": {"kind": "developer"}, "content": blocks}]
            # The API names the call of a local shell's output by `id`.
            case {"type": str(kind), "call_id": str(call_id)} | {"type": str(kind), "id": str(call_id)} if (
                kind in _OUTPUTS
            ):
                output = item.value.get("output")
                has_failed = item.value.get("status") == "failed" or any(map(_failure_of, objects_in(output)))
                return [build.tool_message(item.id, self._blocks(output), call_id, has_failed)]
        model = member(item.value, "provider_data", "model")
        model = model if isinstance(model, str) else build.UNKNOWN
        return [build.assistant_message(item.id, self._answer(item.value), build.UNKNOWN, model)]

    def _answer(self, value: dict[str, Any]) -> list[Block]:
        match value:
            case {"role": "assistant", "content": content}:
                return [_with_phase(block, value.get("phase")) for block in self._blocks(content)]
            case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": arguments}:
                return [_with_namespace(build.tool_call_block(call_id, name, arguments), value)]
            case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": text}:
                return [_with_namespace(build.tool_call_block(call_id, name, {"input": text}), value)]
            case {"type": str(kind), "call_id": str(call_id)} if kind in _BUILT_IN_CALLS:
                arguments = {key: value[key] for key in ("action", "actions", "operation") if value.get(key)}
                return [build.tool_call_block(call_id, _BUILT_IN_CALLS[kind], arguments)]
            case {"type": "reasoning"}:
                return [reasoning_block(objects_in(value.get("summary")) + objects_in(value.get("content")))]
        return [build.opaque_block(self.name, value)]

    def _blocks(self, content: Any) -> list[Block]:
        if content is None:
            return []
        return [block for part in (content if isinstance(content, list) else [content]) for block in self._part(part)]

    def _part(self, part: Any) -> list[Block]:
        match part:
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                return [build.text_block(text)]
            case {"type": "refusal", "refusal": str(text)}:
                return [build.text_block(text)]
            case {"type": "input_image" | "computer_screenshot", "image_url": str(url)}:
                return [{"type": "image", "url": url}]
            case {"stdout": str(out), "stderr": str(err)}:
                return [build.text_block("\n".join(filter(None, (out, err, _failure_of(part)))))]
            case {"type": "input_file" | "input_image" | "input_audio" | "computer_screenshot" as kind}:
                # An opaque block is not sent to a model, which must still learn that something was here.
                name = next(filter(is_text, map(part.get, ("filename", "file_url", "file_id"))), kind)
                return [build.text_block(f"[Attached file: {name}]"), build.opaque_block(self.name, part)]
        return [build.opaque_block(self.name, part)]


def _with_phase(block: Block, phase: Any) -> Block:
    """Without the phase, a model takes its commentary for a final answer."""
    if block["type"] != "text" or not is_text(phase):
        return block
    return with_native(block, RESPONSES, {"role": "assistant", "content": block["text"], "phase": phase})


def _with_namespace(call: Block, item: dict[str, Any]) -> Block:
    """The Responses API finds a call's tool by its kind, its namespace and its name."""
    form = {key: item[key] for key in ("type", "namespace") if is_text(item.get(key))}
    return call if form == {"type": "function_call"} else with_native(call, RESPONSES, form)


def _failure_of(command: dict[str, Any]) -> str | None:
    """A note on how one of a shell call's commands failed, if it did."""
    match command.get("outcome"):
        case {"type": "timeout"}:
            return "[Timed out]"
        case {"exit_code": int(code)} if code:
            return f"[Exit code {code}]"
    return None
