"""How an adapter keeps an SDK's items in a log, and how they become messages.

An adapter stores items as its SDK gives them. Each of its events edits the end of one list of items, and an
`ItemMapping` says how. That is all that turnlog needs to show the session, so it never imports the SDK.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from turnlog.conversation.build import UNKNOWN
from turnlog.conversation.types import Message, Usage
from turnlog.format import jsontext
from turnlog.format.current import is_plain_json
from turnlog.format.errors import CorruptLogError, InvalidEventError, UnsupportedFormatError
from turnlog.format.event import Event
from turnlog.format.jsontext import quote
from turnlog.format.shapes import member

# Python's JSON parser recurses, and gives up a little short of 1,000 levels. The rest is left for the caller's stack.
MAX_ITEM_NESTING = 900


class Edit(msgspec.Struct, frozen=True):
    """What one event does to the list of items: it removes some from the end, and then adds some."""

    add: Sequence[Any] = ()
    remove: int | None = 0  # None removes all.
    is_compaction: bool = False  # What it adds stands for what it removes, so the transcript stays as it was.


class Item(msgspec.Struct, frozen=True):
    """One of an SDK's items, as it was stored."""

    id: str  # `SEQ.INDEX`: the event that added it, and its place in that event.
    value: Any


class ItemAnswer(NamedTuple):
    """One call of a model that an adapter's event records, for `turnlog.usage`."""

    model: str
    usage: Usage | None = None
    id: str | None = None  # The API's. Answers with the same id count once, in whichever sessions they are.


class ItemMapping(ABC):
    """Says how the events of one adapter make a conversation. Subclass it, and pass it to `register_mapping`."""

    name: str  # The SDK, as people call it.
    event_types: frozenset[str]
    adding_types: frozenset[str] = frozenset()  # Those that never remove an item. Naming them makes titles cheaper.

    @abstractmethod
    def edit(self, event: Event) -> Edit:
        """What one of this adapter's events does to the list of items."""

    @abstractmethod
    def to_messages(self, item: Item) -> list[Message]:
        """The messages that one item stands for, which may be none. Their ids must differ from any other item's."""

    def visible(self, items: Sequence[Item]) -> Sequence[Item]:
        """The items that the model sees, in its order. Override it only if the SDK also stores others."""
        return items

    def signs_of_removal(self, event: Event) -> list[bytes]:
        """For titles, if even `adding_types` can hide this event's items: a later row that does so has one of these."""
        return []

    def answers(self, event: Event) -> list[ItemAnswer]:
        """The answers that one of this adapter's events adds. Override it if the SDK gives token counts."""
        edit = self.edit(event)
        added = added_items(event, edit) if edit.remove == 0 else []  # Otherwise they may be old ones, put back.
        messages = (message for item in added for message in self.to_messages(item))
        runs = (next(run) for role, run in groupby(messages, itemgetter("role")) if role == "assistant")
        return [ItemAnswer(message["source"].get("model", UNKNOWN)) for message in runs]

    def items(self, events: Iterable[Event]) -> list[Item]:
        """The list of items as it is after these events. Events of other types are passed over."""
        items: list[Item] = []
        for event in events:
            if event.type in self.event_types:
                edit = self.edit(event)
                del items[0 if edit.remove is None else max(len(items) - edit.remove, 0) :]
                items += added_items(event, edit)
        return items

    def messages(self, events: Iterable[Event]) -> list[Message]:
        """The conversation as it is after these events."""
        return [message for item in self.visible(self.items(events)) for message in self.to_messages(item)]

    def newest_items(self, newest_events: Iterable[Event]) -> Iterator[Item]:
        """The items from the latest back, given the events from the latest back. It takes only the events it needs."""
        removed = 0  # How many of the items that come next were taken back by later events.
        for event in newest_events:
            if event.type in self.event_types:
                edit = self.edit(event)
                for index in reversed(range(len(edit.add) - removed)):
                    yield _item(event, index, edit.add[index])
                if edit.remove is None:
                    return
                removed = max(removed - len(edit.add), 0) + edit.remove

    def newest_messages(self, newest_events: Iterable[Event]) -> Iterator[Message]:
        """The same for the conversation. A mapping that chooses its `visible` items needs all the events for that."""
        if type(self).visible is not ItemMapping.visible:
            return iter(self.messages(reversed(list(newest_events)))[::-1])
        return (message for item in self.newest_items(newest_events) for message in reversed(self.to_messages(item)))

    def newest_in_transcript(self, newest_events: Iterable[Event]) -> Iterator[Item]:
        """Like `newest_items`, with the items that a compaction has removed in place of those that it has added."""
        if type(self).visible is not ItemMapping.visible:
            yield from reversed(self.visible(self.items(reversed(list(newest_events)))))
            return
        removed = 0
        unwanted: list[Any] = []  # Taken back after a compaction, which may have kept them as they were.
        for event in (event for event in newest_events if event.type in self.event_types):
            edit = self.edit(event)
            kept = max(len(edit.add) - removed, 0)
            if edit.is_compaction and (kept or not removed):
                removed, unwanted = 0, [*unwanted, *edit.add[kept:]]
                continue
            for index in reversed(range(kept)):
                if edit.add[index] in unwanted:
                    unwanted.remove(edit.add[index])
                else:
                    yield _item(event, index, edit.add[index])
            if edit.remove is None:
                return
            removed = max(removed - len(edit.add), 0) + edit.remove

    def __repr__(self) -> str:
        return f"<ItemMapping of the {self.name}>"


def added_items(event: Event, edit: Edit) -> list[Item]:
    """The items that an event adds, with their ids."""
    return [_item(event, index, value) for index, value in enumerate(edit.add)]


def _item(event: Event, index: int, value: Any) -> Item:
    return Item(f"{event.seq}.{index}", value)


def pack(payload: Mapping[str, Any]) -> Mapping[str, Any]:
    """The `data` under which an event stores any payload that `json.dumps` takes. `unpack` gives the payload back.

    A row of a log cannot hold NaN, an integer beyond 2^53, a key that is not text, or deep nesting. The SDKs' own
    stores can, so a payload with one of them is stored as JSON text: `{"json": TEXT}`.
    """
    if is_plain_json(payload) and payload.keys() != {"json"}:
        return payload
    try:
        text = json.dumps(payload, separators=(",", ":"))
        jsontext.check_nesting(text.encode(), MAX_ITEM_NESTING)
    except (RecursionError, jsontext.NestingError):
        raise InvalidEventError(
            f"an item is nested deeper than the limit of {MAX_ITEM_NESTING} levels, so nothing was written"
        ) from None
    except (TypeError, ValueError) as error:
        raise InvalidEventError(f"an item is not JSON, so nothing was written: {error}") from None
    return {"json": text}


def unpack(event: Event) -> Any:
    """The payload that was given to `pack` for this event."""
    data = event.data
    if not isinstance(data, dict) or data.keys() != {"json"}:
        return data
    try:
        return json.loads(data["json"])
    except (TypeError, ValueError):
        raise CorruptLogError(f"the event at seq {event.seq} ({quote(event.type)}) holds broken JSON text") from None
    except RecursionError:
        raise UnsupportedFormatError(f"the event at seq {event.seq} is nested too deeply to be read") from None


def objects_of(event: Event, payload: Any, key: str) -> list[dict[str, Any]]:
    """The list of dicts under a key of the payload. Anyone can append such an event, so the shape is checked."""
    found = member(payload, key)
    if type(found) is not list or not all(type(each) is dict for each in found):
        raise CorruptLogError(f"the event at seq {event.seq} ({quote(event.type)}) has no list of {key}")
    return found
