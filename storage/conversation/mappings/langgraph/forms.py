"""What LangGraph's serializer gives for a value, a type name and bytes, as the members of an event, and back.

Bytes of msgpack become readable JSON where that gives the same bytes again. Anything else becomes base64.
"""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import MsgspecError, msgpack

from turnlog.format.current import is_plain_json
from turnlog.format.errors import CorruptLogError

Typed = tuple[str, bytes]
Form = dict[str, Any]

_MSGPACK = "msgpack"
_MODEL = 5  # The serializer's msgpack extension for a pydantic model.
_MODEL_METHOD = "model_validate_json"
# A row would turn minus zero into zero, and take a member of this name for a reference to an attachment.
_NOT_FOR_ROWS = (msgpack.encode(-0.0), b"attachmentId")
_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant", "developer": "system"}

_encode, _decode = msgpack.Encoder().encode, msgpack.Decoder().decode


def _message_class(kind: str, name: str, **own: Any) -> tuple[str, str, dict[str, Any]]:
    shared: Form = {"content": "", "additional_kwargs": {}, "response_metadata": {}}
    shared |= {"type": kind, "name": None, "id": None}
    return f"langchain_core.messages.{kind}", name, shared | own


# By a message's type: its module, its class, and the fields that are left out if they have these values.
# Stored threads depend on this table, so no entry ever changes.
_MESSAGE_CLASSES = {
    "human": _message_class("human", "HumanMessage"),
    "system": _message_class("system", "SystemMessage"),
    "ai": _message_class("ai", "AIMessage", tool_calls=[], invalid_tool_calls=[], usage_metadata=None),
    "tool": _message_class("tool", "ToolMessage", tool_call_id="", artifact=None, status="success"),
}


def form_of(typed: Typed) -> Form:
    """The members under which an event stores a serialized value."""
    kind, data = typed
    if kind == _MSGPACK and not any(each in data for each in _NOT_FOR_ROWS):
        with suppress(MsgspecError, ValueError, TypeError, RecursionError):
            for form in _readable_forms(_decode(data)):
                if is_plain_json(form) and typed_of(form) == typed:
                    return form
    return {"type": kind, "base64": base64.b64encode(data).decode()}


def _readable_forms(value: Any) -> Iterator[Form]:
    if type(value) is not msgpack.Ext:
        yield {"value": value}
    elif (fields := _fields_of(value)) and fields.get("type") in _MESSAGE_CLASSES:
        usual = _MESSAGE_CLASSES[fields["type"]][2] | {"type": None}
        yield {"message": {key: each for key, each in fields.items() if key not in usual or each != usual[key]}}


def typed_of(form: Form) -> Typed:
    """The serialized value that `form_of` was given."""
    try:
        if fields := form.get("message"):
            module, name, usual = _MESSAGE_CLASSES[fields["type"]]
            return _MSGPACK, _encode(msgpack.Ext(_MODEL, _encode((module, name, usual | fields, _MODEL_METHOD))))
        if "value" in form:
            return _MSGPACK, _encode(form["value"])
        return form["type"], base64.b64decode(form["base64"])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CorruptLogError("an event of its thread has no value that can be read") from error


def plain_value(form: Form) -> Any:
    """The value as far as it can be read without LangGraph: a model as its fields, and None if it is encrypted."""
    if "base64" not in form:
        return form.get("message") or form.get("value")
    if form["type"] != _MSGPACK:
        return None
    try:
        value = _decode(typed_of(form)[1])
        return _fields_of(value) if type(value) is msgpack.Ext else value
    except (MsgspecError, ValueError, TypeError, RecursionError):
        return None


def role_of(fields: dict[str, Any]) -> str:
    """The role of a message, be it LangChain's object or a dict as OpenAI takes it."""
    role = str(fields.get("role") or fields.get("type"))
    return _ROLES.get(role, role)


def _fields_of(extension: msgpack.Ext) -> dict[str, Any] | None:
    match _decode(extension.data) if extension.code == _MODEL else None:
        case [_, _, dict(fields), *_]:
            return fields
    return None
