"""Constructors for messages and blocks, shared by the turn and by the mappings of SDKs' items."""

import json
import os
import random
import string
from typing import Any

from turnlog.conversation.types import (
    AssistantMessage,
    Block,
    OpaqueBlock,
    SystemMessage,
    TextBlock,
    ToolCallBlock,
    ToolMessage,
    UserMessage,
)

UNKNOWN = "unknown"  # The provider or model of an answer, where nobody has named it.


def new_id() -> str:
    return os.urandom(16).hex()


def new_call_id() -> str:
    """Nine letters and digits, which every model takes."""
    return "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=9))


def system_message(message_id: str, content: list[Block]) -> SystemMessage:
    return {"id": message_id, "role": "system", "source": {"kind": "system-prompt"}, "content": content}


def user_message(message_id: str, content: list[Block], kind: str = "user") -> UserMessage:
    return {"id": message_id, "role": "user", "source": {"kind": kind}, "content": content}


def assistant_message(message_id: str, content: list[Block], provider: str, model: str) -> AssistantMessage:
    return {
        "id": message_id,
        "role": "assistant",
        "source": {"kind": "model", "provider": provider, "model": model},
        "content": content,
    }


def tool_message(message_id: str, content: list[Block], call_id: str, is_error: bool) -> ToolMessage:
    return {
        "id": message_id,
        "role": "tool",
        "source": {"kind": "tool", "callId": call_id},
        "content": content,
        "toolCallId": call_id,
        "isError": is_error,
    }


def text_block(text: str) -> TextBlock:
    return {"type": "text", "text": text}


def tool_call_block(call_id: str, name: str, arguments: Any) -> ToolCallBlock:
    """`arguments` is JSON text, or a value that came from JSON."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"type": "tool-call", "id": call_id, "name": name, "arguments": text}


def opaque_block(owner: str, value: Any) -> OpaqueBlock:
    return {"type": "opaque", "format": owner, "value": value}
