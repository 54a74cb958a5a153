"""Token counts, from any API's form to the log's."""

from typing import Any, cast

from turnlog.conversation.content import as_dict
from turnlog.conversation.types import Usage
from turnlog.format.errors import InvalidEventError
from turnlog.format.jsontext import quote
from turnlog.format.shapes import is_count, member


def to_usage(usage: Any) -> Usage:
    """Token counts from any API's `usage`, or from a `Usage`."""
    match usage := as_dict(usage):
        case {"inputTokens": _, "outputTokens": _}:
            counts = usage
        case {"prompt_tokens": int(prompt), "completion_tokens": completion}:
            counts = _openai_counts(usage, prompt, completion, "prompt_tokens_details", "completion_tokens_details")
        case {"input_tokens": int(prompt), "output_tokens": completion, "input_tokens_details": _}:
            counts = _openai_counts(usage, prompt, completion, "input_tokens_details", "output_tokens_details")
        case {"input_tokens": int(prompt), "output_tokens": completion, "input_token_details": _}:  # LangChain's.
            details = {"cached_tokens": "cache_read", "cache_write_tokens": "cache_creation"}
            usage = usage | {
                "input": {ours: member(usage, "input_token_details", theirs) for ours, theirs in details.items()},
                "output": {"reasoning_tokens": member(usage, "output_token_details", "reasoning")},
            }
            counts = _openai_counts(usage, prompt, completion, "input", "output")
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


def usage_if_any(usage: Any) -> Usage | None:
    """Token counts from any API's `usage`, or None if it is missing or malformed."""
    try:
        return to_usage(usage)
    except InvalidEventError:
        return None
