"""The mappings that this process knows: those of turnlog's own adapters, and those that other packages add."""

import logging
from collections.abc import Iterable
from functools import cache
from typing import cast

from turnlog.conversation.items import ItemMapping, added_items
from turnlog.conversation.mappings.claude import ClaudeEntries
from turnlog.conversation.mappings.langgraph.mapping import LangGraphMessages
from turnlog.conversation.mappings.openai_agents import OpenAIItems
from turnlog.conversation.types import Message
from turnlog.format.current import KNOWN_TYPES, SURFACE_TYPES
from turnlog.format.errors import ConfigError
from turnlog.format.event import Event
from turnlog.format.shapes import member

ENTRY_POINT_GROUP = "turnlog.mappings"

_logger = logging.getLogger(__name__)
_by_event_type: dict[str, ItemMapping] = {}


def register_mapping(mapping: ItemMapping) -> None:
    """Make an adapter's sessions readable as messages. Stores that are opened afterwards accept its event types.

    Registering the same class again does nothing. An event type that is already taken is a `ConfigError`.
    """
    for event_type in mapping.event_types:
        if event_type in KNOWN_TYPES or type(_by_event_type.get(event_type, mapping)) is not type(mapping):
            raise ConfigError(f"the {mapping.name} cannot have the event type {event_type!r}, which is taken")
    for event_type in mapping.event_types:
        _by_event_type.setdefault(event_type, mapping)


def registered_types() -> frozenset[str]:
    """The event types of every mapping that has been registered."""
    return frozenset(_by_event_type)


def registered_mappings() -> list[ItemMapping]:
    """Every mapping that has been registered, once."""
    return list({id(mapping): mapping for mapping in list(_by_event_type.values())}.values())


def mapping_for(event_type: str) -> ItemMapping | None:
    """The mapping that has this event type, if any."""
    if event_type not in _by_event_type and event_type not in KNOWN_TYPES:
        _register_installed()
    return _by_event_type.get(event_type)


def mapping_among(event_types: Iterable[str]) -> ItemMapping | None:
    """The mapping of the first of these event types that has one."""
    return next(filter(None, map(mapping_for, event_types)), None)


def messages_in(event: Event) -> list[Message]:
    """The messages that one event adds, whether it is the format's own or an adapter's. Most events have none."""
    if event.type in SURFACE_TYPES:
        message = event.data if event.type == "user/message" else member(event.data, "message")
        return [cast(Message, message)] if type(message) is dict else []
    mapping = mapping_for(event.type)
    items = added_items(event, mapping.edit(event)) if mapping else []
    return [message for item in items if mapping for message in mapping.to_messages(item)]


@cache
def _register_installed() -> None:
    """Looking through the installed packages is slow, so it waits until a log has a type that nobody has claimed."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            register_mapping(entry_point.load()())
        except Exception:  # One broken package must not make every other session unreadable.
            _logger.exception("the mapping %s could not be loaded", entry_point.value)


register_mapping(OpenAIItems())
register_mapping(ClaudeEntries())
register_mapping(LangGraphMessages())
