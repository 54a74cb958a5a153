"""A session as a conversation: the shape of its messages, and how an SDK's items map to them.

`writer.turn()` writes a conversation, `messages()` reads it, and `turnlog.providers` converts it for a model's API.
"""

from turnlog.conversation.items import Edit, Item, ItemMapping, pack, unpack
from turnlog.conversation.mappings import messages_in, register_mapping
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
    Usage,
    UserMessage,
)

__all__ = [
    "AssistantMessage",
    "Attachment",
    "Block",
    "Content",
    "Edit",
    "FileBlock",
    "ImageBlock",
    "Item",
    "ItemMapping",
    "Message",
    "OpaqueBlock",
    "ReasoningBlock",
    "Source",
    "SystemMessage",
    "TextBlock",
    "ToolCallBlock",
    "ToolChangeBlock",
    "ToolMessage",
    "Usage",
    "UserMessage",
    "messages_in",
    "pack",
    "register_mapping",
    "unpack",
]
