"""A session as a conversation: the shape of its messages, and how an SDK's items map to them.

`writer.turn()` writes a conversation, `messages()` reads it, and `turnlog.providers` converts it for a model's API.
"""

from turnlog.conversation.items import Edit, Item, ItemAnswer, ItemMapping, pack, unpack
from turnlog.conversation.mappings import messages_in, register_mapping
from turnlog.conversation.mappings.claude import ClaudeEntries
from turnlog.conversation.mappings.openai_agents import OpenAIItems
from turnlog.conversation.rules import is_conversation_event
from turnlog.conversation.types import (
    AssistantMessage,
    Attachment,
    Block,
    Content,
    FileBlock,
    ImageBlock,
    Message,
    OpaqueBlock,
    ReasoningBlock,
    Source,
    SystemMessage,
    TextBlock,
    ToolCallBlock,
    ToolChangeBlock,
    ToolMessage,
    TranscriptMessage,
    Usage,
    UserMessage,
)
from turnlog.conversation.usage import usage_if_any

__all__ = [
    "AssistantMessage",
    "Attachment",
    "Block",
    "ClaudeEntries",
    "Content",
    "Edit",
    "FileBlock",
    "ImageBlock",
    "Item",
    "ItemAnswer",
    "ItemMapping",
    "Message",
    "OpaqueBlock",
    "OpenAIItems",
    "ReasoningBlock",
    "Source",
    "SystemMessage",
    "TextBlock",
    "ToolCallBlock",
    "ToolChangeBlock",
    "ToolMessage",
    "TranscriptMessage",
    "Usage",
    "UserMessage",
    "is_conversation_event",
    "messages_in",
    "pack",
    "register_mapping",
    "unpack",
    "usage_if_any",
]
