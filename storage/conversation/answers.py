"""A model's answer, from plain content or as the Chat Completions and Messages APIs give it."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

from turnlog.conversation.anthropic_blocks import ANTHROPIC, kept_whole
from turnlog.conversation.content import as_dict, is_answer_block, to_blocks, to_call, to_calls
from turnlog.conversation.types import Block, ToolCallBlock, Usage
from turnlog.format.errors import InvalidEventError
from turnlog.format.jsontext import quote
from turnlog.format.shapes import is_count, is_text, member

logger = logging.getLogger(__name__)

OPENAI = "openai"


@dataclass
class Answer:
    """What is stored of one answer. The provider and the model are None where the answer does not name them."""

    blocks: list[Block]
    usage: Usage | None = None
    provider: str | None = None
    model: str | None = None

    @property
    def calls(self) -> list[ToolCallBlock]:
        return [block for block in self.blocks if block["type"] == "tool-call"]


def to_answer(content: Any, tool_calls: Iterable[Any] | None = None, usage: Any = None) -> Answer:
    """Convert the arguments of `Turn.assistant`. Raises `InvalidEventError` for what is malformed."""
    content = as_dict(content)
    answer = _from_api(content) if isinstance(content, dict) else Answer(_blocks_or_none(content))
    answer.blocks += to_calls(tool_calls)
    if usage is not None:
        answer.usage = to_usage(usage)
    return answer


def to_usage(usage: Any) -> Usage:
    """Token counts from either API's `usage`, or from a `Usage`."""
    match usage := as_dict(usage):
        case {"inputTokens": _, "outputTokens": _}:
            counts = usage
        case {"prompt_tokens": int(prompt), "completion_tokens": completion}:
            counts = _openai_counts(usage, prompt, completion, "prompt_tokens_details", "completion_tokens_details")
        case {"input_tokens": int(prompt), "output_tokens": completion, "input_tokens_details": _}:
            counts = _openai_counts(usage, prompt, completion, "input_tokens_details", "output_tokens_details")
        case {"input_tokens": prompt, "output_tokens": completion}:
            counts = {
                "inputTokens": prompt,
                "outputTokens": completion,
                "cacheReadTokens": usage.get("cache_read_input_tokens"),
                "cacheWriteTokens": usage.get("cache_creation_input_tokens"),
                "reasoningTokens": member(usage, "output_tokens_details", "thinking_tokens"),
            }
        case _:
            counts = {}
    counts = {name: count for name, count in counts.items() if count is not None}
    has_known_names = {"inputTokens", "outputTokens"} <= counts.keys() <= Usage.__annotations__.keys()
    if not has_known_names or not all(map(is_count, counts.values())):
        raise InvalidEventError(
            f"{quote(usage)} is no count of tokens", hint="Pass an API's usage, or inputTokens and outputTokens"
        )
    return cast(Usage, counts)


def _openai_counts(usage: Any, prompt: int, completion: Any, prompt_key: str, completion_key: str) -> dict[str, Any]:
    """OpenAI counts as input what is read from a cache or written to one. The log, like Anthropic, counts it apart."""
    read, written = member(usage, prompt_key, "cached_tokens"), member(usage, prompt_key, "cache_write_tokens")
    return {
        "inputTokens": max(prompt - sum(filter(is_count, (read, written))), 0),
        "outputTokens": completion,
        "cacheReadTokens": read,
        "cacheWriteTokens": written,
        "reasoningTokens": member(usage, completion_key, "reasoning_tokens"),
        "totalTokens": usage.get("total_tokens"),
    }


def _from_api(response: dict[str, Any]) -> Answer:
    match response:
        case {"choices": [{"message": dict(message)}]}:
            answer = Answer(_from_chat_message(message), provider=OPENAI)
        case {"choices": list(choices)}:
            raise InvalidEventError(
                f"a completion with {len(choices)} choices, or a piece of a stream, is not one answer",
                hint="Pass the message of the choice that you keep, or use turn.stream()",
            )
        case {"type": "message", "role": "assistant", "content": list(content), "stop_reason": _}:
            # The API gains types of block. In a whole response an unknown one is no typo, and must not be lost.
            content = [_kept_if_unknown(as_dict(block)) for block in content]
            answer = Answer(to_blocks(content, "assistant"), provider=ANTHROPIC)
        case {"role": "assistant"}:
            answer = Answer(_from_chat_message(response))
        case _:
            raise InvalidEventError(
                f"an answer is text, a list of blocks, or an API's response or assistant message, not {quote(response)}"
            )
    if is_text(response.get("model")):
        answer.model = response["model"]
    if response.get("usage"):
        try:
            answer.usage = to_usage(response["usage"])
        except InvalidEventError as error:
            # Other servers that speak these protocols leave counts out. That must not cost the caller the answer.
            logger.warning("an answer is stored without its usage: %s", error.finding)
    return answer


def _from_chat_message(message: dict[str, Any]) -> list[Block]:
    blocks: list[Block] = []
    # OpenAI itself gives no reasoning. Servers that speak its protocol do, under one of these names.
    if is_text(reasoning := message.get("reasoning_content") or message.get("reasoning")):
        blocks.append({"type": "reasoning", "text": cast(str, reasoning)})
    blocks += _blocks_or_none(message.get("content"))
    blocks += _blocks_or_none(message.get("refusal")) + _blocks_or_none(member(message, "audio", "transcript"))
    blocks += to_calls(message.get("tool_calls"))
    if message.get("function_call"):
        blocks.append(to_call(message["function_call"]))
    return blocks


def _blocks_or_none(content: Any) -> list[Block]:
    """An answer with nothing but tool calls has None as its content."""
    return [] if content is None else to_blocks(content, "assistant")


def _kept_if_unknown(block: Any) -> Any:
    kind = member(block, "type")
    return kept_whole(block) if is_text(kind) and not is_answer_block(kind) else block
