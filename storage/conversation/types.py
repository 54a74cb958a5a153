"""The shape of `messages()`, as types that mypy and an editor can check.

At run time a message is a plain dict. One that another program wrote may have further keys and other types of block.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

# What else an API gave, by the API's name: "openai", "anthropic" or "responses". It goes back only to that API.
Native = dict[str, dict[str, Any]]


class TextBlock(TypedDict):
    """Text that a person, the model or a tool wrote."""

    type: Literal["text"]
    text: str
    citations: NotRequired[list[Any]]  # Anthropic's, as they came.
    native: NotRequired[Native]


class ReasoningBlock(TypedDict):
    """What the model thought before it answered."""

    type: Literal["reasoning"]
    text: str
    signature: NotRequired[str]  # Anthropic's proof that the model wrote this text.
    # A block that only Anthropic's API can read, kept whole: encrypted reasoning, or a tool that the API ran itself.
    # The text is then empty. It has no type of its own, because DeepSeek Harness cannot continue past an unknown one.
    anthropic: NotRequired[dict[str, Any]]
    native: NotRequired[Native]


class ToolCallBlock(TypedDict):
    """A call that the model asks for. A later `ToolMessage` with this id holds its result."""

    type: Literal["tool-call"]
    id: str
    name: str
    arguments: str  # JSON text, as the model wrote it.
    native: NotRequired[Native]


class Attachment(TypedDict):
    """A reference to an image or a file that the store keeps beside the log."""

    attachmentId: str  # `sha256:` and the digest in hex.
    bytes: int
    mediaType: NotRequired[str]  # An image has this, a width and a height.
    width: NotRequired[int]
    height: NotRequired[int]
    name: NotRequired[str]


class ImageBlock(TypedDict):
    """An image. It has an `attachment` or, in an adapter's session, the `url` that the SDK stored."""

    type: Literal["image"]
    attachment: NotRequired[Attachment]
    url: NotRequired[str]  # It may be a `data:` URL.
    offloaded: NotRequired[bool]  # The model is no longer sent this image.


class FileBlock(TypedDict):
    """A file that the user attached."""

    type: Literal["file"]
    attachment: Attachment


class ToolChangeBlock(TypedDict):
    """DeepSeek Harness's record, in a developer message, that the model has gained or lost a tool."""

    type: Literal["tool-addition", "tool-removal"]
    toolName: str


class OpaqueBlock(TypedDict):
    """In an adapter's session, something with no counterpart here, such as a hosted web search. It is kept whole."""

    type: Literal["opaque"]
    format: str  # Whose it is: "anthropic" for a block of that API, or else the name of the adapter's mapping.
    value: Any


Block = TextBlock | ReasoningBlock | ToolCallBlock | ImageBlock | FileBlock | ToolChangeBlock | OpaqueBlock


class Source(TypedDict):
    """Who produced a message."""

    kind: str  # "user" for a person, "model", "tool", "system-prompt", "compact-checkpoint", or a plugin's name.
    provider: NotRequired[str]
    model: NotRequired[str]
    api: NotRequired[str]  # The API whose response this is.
    stopReason: NotRequired[str]  # Why the answer stopped, in that API's word.
    native: NotRequired[Native]  # The members of the answer that belong to no block.
    response: NotRequired[dict[str, Any]]  # The other members of the response, such as its id. They are not sent.
    checksum: NotRequired[int]  # For signed reasoning: of the messages that the model saw, and of this answer.
    replaces: NotRequired[bool]  # This system prompt or summary took the place of other messages.
    callId: NotRequired[str]
    compactionId: NotRequired[str]


class _Message(TypedDict):
    id: str
    source: Source
    content: list[Block]


class SystemMessage(_Message):
    """The system prompt, or later instructions from the harness."""

    role: Literal["system", "developer"]


class UserMessage(_Message):
    """Input for the model, from a person or from a program."""

    role: Literal["user"]


class AssistantMessage(_Message):
    """The model's answer."""

    role: Literal["assistant"]


class ToolMessage(_Message):
    """The result of one tool call."""

    role: Literal["tool"]
    toolCallId: str
    isError: NotRequired[bool]


Message = SystemMessage | UserMessage | AssistantMessage | ToolMessage


class TranscriptMessage(_Message):
    """A message of `Store.transcript`."""

    role: Literal["user", "assistant", "tool"]
    seq: int  # Of its event.
    time: int  # Of that event, in milliseconds since the epoch.
    incomplete: NotRequired[bool]  # The answer broke off, or is still arriving.
    toolCallId: NotRequired[str]
    isError: NotRequired[bool]


class Usage(TypedDict):
    """The tokens that one answer cost. Input that was read from a cache, or written to one, is not in `inputTokens`."""

    inputTokens: int
    outputTokens: int
    cacheReadTokens: NotRequired[int]
    cacheWriteTokens: NotRequired[int]
    reasoningTokens: NotRequired[int]  # These are part of `outputTokens`.
    totalTokens: NotRequired[int]


# What a turn takes as a message: text, or a list of blocks in which a string stands for a text block.
Content = str | Sequence[str | Mapping[str, Any]]
