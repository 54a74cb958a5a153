"""Turning a graph's values into trees, with an event for each large value that the log lacks, and back."""

import gc
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat, takewhile
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import msgspec
import ormsgpack
from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send

from turnlog import Event
from turnlog.adapters.langgraph.private import DeltaSnapshot, TranscriptRef
from turnlog.conversation.mappings.langgraph.forms import Form, Typed, form_of, role_of, typed_of
from turnlog.conversation.mappings.langgraph.patches import (
    REFERENCE,
    SEND,
    SNAPSHOT,
    TRANSCRIPT,
    Tree,
    exactly,
    references,
    tree_key,
    user_key,
)
from turnlog.conversation.mappings.langgraph.thread import MESSAGE, VALUE, Source, Step, Thread

_SMALL = 100  # Characters or bytes. A larger value has an event of its own.
_DEEPEST = 6  # A container below this many others is one value.
_LONG_LIST = 16
_UNNAMED_MESSAGES = 64
_ENTRY_BYTES = 300  # What the bookkeeping for one value takes.

# With these, `ormsgpack` takes plain data only, and raises TypeError for whatever it would not give back as it was.
_PLAIN_ONLY = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_unpack = msgspec.msgpack.Decoder().decode
_fields, _extras = attrgetter("__dict__"), attrgetter("__pydantic_extra__")

# A message's class, and a private copy of its fields. It shows a change in place, and quickly gives a fresh message.
_Packed = tuple[type[BaseMessage], bytes]


class _Draft(NamedTuple):
    """An event for a new value."""

    type: str
    form: Form
    key: Hashable | None


class Values:
    """The values of one thread that this process has met, under one serializer."""

    def __init__(self, source: Source, serde: SerializerProtocol) -> None:
        self.thread = Thread(source, self.load_form)
        self._serde = serde
        # Two ciphertexts never match, so values are compared before they are encrypted.
        self._plain_serde = serde.serde if isinstance(serde, EncryptedSerializer) else serde
        self._is_msgpack = isinstance(self._plain_serde, JsonPlusSerializer)
        self._size = self._draft_size = 0
        self._seqs: dict[Hashable, int] = {}  # By a value's `_key`.
        self._loaded: dict[int, _Packed | Typed] = {}
        self._known: set[int] = set()  # The seqs in `_seqs`, and those of the steps that were met.
        # LangGraph stores a message as it comes, and again once it has an id. These came lately without one.
        self._unnamed: dict[bytes, int] = {}
        self._drafts: dict[int, _Draft] = {}  # Of the latest write, which may or may not have been stored.
        self._drafted: dict[Hashable, int] = {}
        # The classes, packed fields and seqs of the last long list of messages. The next one mostly begins with it.
        self._last_list: tuple[list[type], list[bytes], list[Tree]] = [], [], []

    @property
    def size(self) -> int:
        """Roughly the bytes of memory that it takes."""
        return self._size + self._draft_size + sum(map(len, self._unnamed)) + self.thread.size

    def update(self, source: Source) -> None:
        """Move on to the log's end. It comes before each round of calls."""
        self.thread.update(source)
        drafts, self._drafts, self._drafted, self._draft_size = self._drafts, {}, {}, 0
        for event in source.at([seq for seq in drafts if seq < source.next_seq]):
            if exactly(event.data) == exactly(drafts[event.seq].form):
                self._note_stored(event, drafts[event.seq])

    def form(self, value: Any) -> Form:
        """The members under which an event stores a value."""
        kind, data = self._serde.dumps_typed(value)
        self._draft_size += 2 * len(data)
        return form_of((kind, bytes(data)))

    def load_form(self, form: Form) -> Any:
        """The value that `form` was given."""
        return self._serde.loads_typed(typed_of(form))

    def drafts(self) -> list[tuple[str, Form]]:
        """The events that the trees since `update` need. They must come first in the next append."""
        return [(draft.type, draft.form) for draft in self._drafts.values()]

    def meet(self, step: Step) -> None:
        """Learn a step's values, so that `tree_of` does not store them again."""
        if step.event.seq not in self._known:
            self._read(references(self.thread.tree(step)) - self._known)
            self._known.add(step.event.seq)

    def tree_of(self, value: Any, depth: int = 0) -> Tree:
        """The outline of a value. Containers are copied first, since a node may be changing them meanwhile."""
        kind = type(value)
        if value is None or kind in (bool, float) or (kind is int and abs(value) < 2**53):
            return value
        if kind is str and len(value) <= _SMALL:
            return value
        if kind is DeltaSnapshot:
            return {SNAPSHOT: self.tree_of(value.value, depth)}
        if depth < _DEEPEST:
            if kind is list or (kind is tuple and self._is_msgpack and all(type(each) is int for each in value)):
                return self.items_of(value, depth + 1)
            if kind is dict and not _is_message(value) and _are_plain_keys([*value]):
                return {tree_key(key): self.tree_of(each, depth + 1) for key, each in value.copy().items()}
            if kind is Send and getattr(value, "timeout", None) is None:
                return {SEND: [[value.node]], "arg": self.tree_of(value.arg, depth + 1)}
        return {REFERENCE: self._seq_of(value, self._key(value))}

    def items_of(self, values: Iterable[Any], depth: int = 1) -> list[Tree]:
        """The outline of a list."""
        values = list(values)
        items = self._stored_messages(values)
        for value in values[len(items) :]:
            key = self._key(value)
            items.append(self._seqs[key] if key in self._seqs else self._item_of(value, key, depth))
        return items

    def value_of(self, tree: Tree) -> Any:
        """A fresh value from its outline."""
        with _collector_paused():
            return self._build(tree, self._read(references(tree).difference(self._loaded)))

    def _stored_messages(self, values: list[Any]) -> list[Tree]:
        """The seqs of the stored messages with which a list begins. Every step pays for this, so it has no loop."""
        kinds = list(map(type, values))
        if len(values) < _LONG_LIST or not _MESSAGE_CLASSES.issuperset(kinds) or any(map(_extras, values)):
            return []
        try:
            packed = list(map(ormsgpack.packb, map(_fields, values), repeat(None), repeat(_PLAIN_ONLY)))
        except TypeError:
            return []
        last_kinds, last_packed, seqs = self._last_list
        if packed[: len(seqs)] != last_packed or kinds[: len(seqs)] != last_kinds:
            seqs = []
        later = map(self._seqs.get, zip(kinds[len(seqs) :], packed[len(seqs) :], strict=True))
        seqs = [*seqs, *takewhile(partial(is_not, None), later)]
        self._last_list = kinds[: len(seqs)], packed[: len(seqs)], seqs
        return list(seqs)

    def _item_of(self, value: Any, key: Hashable, depth: int) -> Tree:
        if type(value) is str and len(value) <= _SMALL:
            return value
        if type(value) is Send and type(tree := self.tree_of(value, depth)) is dict:
            return tree.get(REFERENCE, tree)
        if type(key) is bytes and len(key) <= _SMALL and not _is_message(value):
            return [_unpack(key)]
        return self._seq_of(value, key)

    def _key(self, value: Any) -> Hashable:
        """What is equal for two values only if the serializer would store the same for both."""
        if type(value) is str:
            return value
        kind: Any = type(value)
        try:
            if kind not in _MESSAGE_CLASSES and not _is_message_class(kind):
                if kind is Send and getattr(value, "timeout", None) is None:
                    return object()  # Its outline is stored, and serializing it all would be wasted.
                return _pack(value) if kind not in (bytearray, memoryview) else (kind.__name__, bytes(value), None)
            if not value.__pydantic_extra__:
                return kind, _pack(value.__dict__)
        except TypeError:
            pass
        name, data = self._plain_serde.dumps_typed(value)
        return name, bytes(data)

    def _seq_of(self, value: Any, key: Hashable, *, may_retry: bool = True) -> int:
        if (seq := self._seqs.get(key, self._drafted.get(key))) is not None:
            return seq
        seq, form = self.thread.length + len(self._drafts), self.form(value)
        # The engine may give a message its id at this very moment.
        if (key_now := self._key(value)) != key and may_retry:
            return self._seq_of(value, key_now, may_retry=False)
        kind = MESSAGE if _is_message(value) else VALUE
        if self._unnamed and "id" in form.get("message", ()) and (said := _said(form["message"])) in self._unnamed:
            del form["message"]["content"]
            kind, form["repeats"] = VALUE, seq - self._unnamed[said]
        self._drafts[seq] = _Draft(kind, form, key if key_now == key else None)
        if key_now == key:
            self._drafted[key] = seq
        return seq

    def _note_stored(self, event: Event, draft: _Draft) -> None:
        if draft.key is not None:
            self._seqs[draft.key] = event.seq
            self._known.add(event.seq)
            self._size += len(event.line) + _ENTRY_BYTES
        fields = draft.form.get("message") or draft.form.get("value")
        if "repeats" in draft.form:
            origin = event.seq - draft.form["repeats"]
            self._unnamed = {said: seq for said, seq in self._unnamed.items() if seq != origin}
        elif draft.type == MESSAGE and fields and fields.get("content") and ("role" in fields or "id" not in fields):
            self._unnamed[_said(fields)] = event.seq
            if len(self._unnamed) > _UNNAMED_MESSAGES:
                del self._unnamed[next(iter(self._unnamed))]

    def _read(self, seqs: set[int]) -> dict[int, Any]:
        """Load values through the serializer, and remember how to make each again."""
        fresh: dict[int, Any] = {}
        for seq, _, form in self.thread.forms(seqs) if seqs else ():
            typed = typed_of(form)
            fresh[seq] = value = self._serde.loads_typed(typed)
            try:
                self._seqs[key := self._key(value)] = seq
            except TypeError:  # What could not be loaded whole may not be serializable.
                key = None
            is_packed = self._is_msgpack and type(key) is tuple and key[0] in _MESSAGE_CLASSES
            self._loaded[seq] = key if is_packed else typed  # type: ignore[assignment]
            self._size += 2 * len(typed[1]) + _ENTRY_BYTES
        self._known |= seqs
        return fresh

    def _build(self, tree: Tree, fresh: dict[int, Any]) -> Any:
        if type(tree) is list:
            return [self._stored(each, fresh) if type(each) is int else self._build_item(each, fresh) for each in tree]
        if type(tree) is not dict:
            return tree
        if REFERENCE in tree:
            return self._stored(tree[REFERENCE], fresh)
        if SNAPSHOT in tree:
            return DeltaSnapshot(self._build(tree[SNAPSHOT], fresh))
        if SEND in tree:
            return Send(tree[SEND][0][0], self._build(tree["arg"], fresh))
        if TRANSCRIPT in tree:
            return TranscriptRef(tree[TRANSCRIPT], len(tree["entries"]))
        return {user_key(key): self._build(member, fresh) for key, member in tree.items()}

    def _build_item(self, item: Tree, fresh: dict[int, Any]) -> Any:
        return _unpack(_pack(item[0])) if type(item) is list else self._build(item, fresh)

    def _stored(self, seq: int, fresh: dict[int, Any]) -> Any:
        if seq in fresh:
            return fresh.pop(seq)
        kind, data = self._loaded[seq]
        if isinstance(kind, str):
            return self._serde.loads_typed((kind, data))
        # The serializer has built this message before, so it may be built, and need not be validated again.
        message, fields = object.__new__(kind), _unpack(data)
        _set(message, "__dict__", fields)
        _set(message, "__pydantic_fields_set__", set(fields))
        _set(message, "__pydantic_extra__", {})
        _set(message, "__pydantic_private__", None)
        return message


_set = object.__setattr__
_MESSAGE_CLASSES: set[type] = set()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Collections while a long state is built would make its objects old, and so soon cause one of the whole heap."""
    if was_enabled := gc.isenabled():  # Otherwise another thread may have paused it, and be about to resume it.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _pack(value: Any) -> bytes:
    return ormsgpack.packb(value, None, _PLAIN_ONLY)


def _is_message_class(kind: type) -> bool:
    """Whether all that such an object holds is in its fields and extras, as in LangChain's own messages."""
    if issubclass(kind, BaseMessage) and not kind.__private_attributes__ and kind.model_config.get("extra") == "allow":
        _MESSAGE_CLASSES.add(kind)
    return kind in _MESSAGE_CLASSES


def _are_plain_keys(keys: list[Any]) -> bool:
    try:
        _pack(keys)  # The serializer would change a lone surrogate.
    except TypeError:
        return False
    return {*map(type, keys)} <= {str, int}


def _is_message(value: Any) -> bool:
    if type(value) is dict:
        return "role" in value and "content" in value
    return isinstance(value, BaseMessage) and not isinstance(value, RemoveMessage)


def _said(fields: dict[str, Any]) -> bytes:
    """What tells that a message with an id is one that came without."""
    return exactly([role_of(fields), fields.get("content"), fields.get("tool_call_id")])
