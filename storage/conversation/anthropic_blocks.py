"""The content blocks of Anthropic's Messages API as turnlog's blocks. Claude Code's transcripts hold them too."""

from typing import Any

from turnlog.conversation import build
from turnlog.conversation.types import Block

ANTHROPIC = "anthropic"


def from_anthropic(block: Any) -> Block | None:
    """The counterpart of one block, or None if it has none."""
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return build.text_block(text)
        case {"type": "thinking", "thinking": str(text), "signature": str(signature)} if signature:
            return {"type": "reasoning", "text": text, "signature": signature}
        case {"type": "thinking", "thinking": str(text)}:
            return {"type": "reasoning", "text": text}
        case {"type": "redacted_thinking", "data": str(data)}:
            return {"type": "reasoning", "text": "", "redacted": data}
        case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
            return build.tool_call_block(call_id, name, arguments)
        case {"type": "image", "source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return {"type": "image", "url": f"data:{media_type};base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image", "url": url}
    return None
