"""The transcript entries of the Claude Agent SDK as messages.

A transcript is a tree: each entry names its parent. Rewinding starts a new branch, and compacting starts a new root.
The conversation is the path from the newest leaf back to its root.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import dropwhile, islice
from typing import Any

from turnlog.conversation import build
from turnlog.conversation.anthropic_blocks import from_answer_block, from_anthropic, split_results
from turnlog.conversation.items import Edit, Item, ItemAnswer, ItemMapping, objects_of, unpack
from turnlog.conversation.native import ANTHROPIC
from turnlog.conversation.types import Block, Message
from turnlog.conversation.usage import usage_if_any
from turnlog.format import jsontext
from turnlog.format.event import Event
from turnlog.format.shapes import is_text, member, objects_in

_FIRST_WINDOW_ENTRIES = 64
_LIVE_SECONDS = 5  # A running agent stores an entry sooner than this. Taking it for an import costs only time.


class ClaudeEntries(ItemMapping):
    """An entry of the user or the assistant is a message, and so is each tool result in it, and each queued prompt."""

    ENTRIES = "claude-agent/entries"

    name = "Claude Agent SDK"
    event_types = adding_types = frozenset({ENTRIES})

    def edit(self, event: Event) -> Edit:
        return Edit(objects_of(event, unpack(event), "entries"))

    def items(self, events: Iterable[Event]) -> list[Item]:
        """The entries, less each one that is equal to the latest with its uuid. The SDK may send an entry again."""
        kept: list[Item] = []
        latest: dict[str, Any] = {}
        for item in super().items(events):
            if uuid := self.uuid_of(item.value):
                if uuid in latest and self.as_text(latest[uuid]) == self.as_text(item.value):
                    continue
                latest[uuid] = item.value
            kept.append(item)
        return kept

    @staticmethod
    def uuid_of(entry: dict[str, Any]) -> str | None:
        """The entry's uuid. Titles, tags and other notes have none."""
        uuid = entry.get("uuid")
        return uuid if isinstance(uuid, str) and uuid else None

    @staticmethod
    def as_text(entry: dict[str, Any]) -> str:
        """The same text for entries that are equal as JSON, whatever the order of their keys."""
        as_stored = json.loads(json.dumps(entry))  # Its keys are all text, and so can be sorted.
        return json.dumps(as_stored, sort_keys=True)

    def visible(self, items: Sequence[Item]) -> Sequence[Item]:
        entries, parents, predecessors = _tree(items)
        _bridge_gaps(entries, parents, predecessors)
        places: dict[str, float] = {key: place for place, key in enumerate(entries)}
        _move_preserved(entries, parents, places)
        leaf = _newest_leaf(entries, parents, places)
        path = _with_parallel_calls(_path_to(leaf, entries, parents), list(entries.values()))
        # A failed request is logged as an answer, for the user to see. The model is never sent it.
        return [item for item in path if not item.value.get("isApiErrorMessage")]

    def signs_of_removal(self, event: Event) -> list[bytes]:
        """A new version of an entry, a branch beside one, a new root, or a payload that is packed as text."""
        signs = {b'"parentUuid":null', b'{"json":'}
        for entry in self.edit(event).add:
            signs |= {jsontext.dumps({key: entry[key]})[1:-1] for key in ("uuid", "parentUuid") if key in entry}
        return list(signs)

    def newest_in_transcript(self, newest_events: Iterable[Event]) -> Iterator[Item]:
        """The newest branch, across compactions. It is worked out from the last entries, and again from more."""
        rest = self._newest_without_late_repeats(iter(newest_events))
        window: list[Item] = []
        given: set[str] = set()
        leaf, is_whole = None, False
        while not is_whole:
            width = max(4 * len(window), _FIRST_WINDOW_ENTRIES)
            window += islice(rest, width - len(window))
            is_whole = len(window) < width
            entries, parents, predecessors = _tree(window[::-1])
            _bridge_compactions(entries, parents, predecessors)
            if is_whole:
                _bridge_gaps(entries, parents, predecessors)
            leaf = leaf or _newest_leaf(entries, parents, {key: place for place, key in enumerate(entries)})
            if leaf and not is_whole and _is_inline_subagent(entries[leaf].value):
                leaf = None  # The main conversation ends further back.
            path = _with_parallel_calls(_path_to(leaf, entries, parents), list(entries.values()))
            for item in reversed(path if is_whole else _without_first_answer(path)):
                if item.id not in given:
                    given.add(item.id)
                    yield item

    def _newest_without_late_repeats(self, newest_events: Iterator[Event]) -> Iterator[Item]:
        """A log may end in old entries that an import has sent again, and only the whole log can show that."""
        passed, is_imported = [], False
        for event in (event for event in newest_events if event.type == self.ENTRIES):
            passed.append(event)
            if messages := [entry for entry in self.edit(event).add if _is_message(entry)]:
                is_imported = _was_stored_late(messages[-1], event)
                break
        events = (event for part in (passed, newest_events) for event in part)
        return reversed(self.items(reversed(list(events)))) if is_imported else self.newest_items(events)

    def answers(self, event: Event) -> list[ItemAnswer]:
        """Each block of an answer is an entry, which repeats the answer's id and usage."""
        answers = []
        for entry in self.edit(event).add:
            if entry.get("type") == "assistant" and _is_message(entry) and not entry.get("isApiErrorMessage"):
                model, usage, answer_id = map(entry["message"].get, ("model", "usage", "id"))
                answer_id = answer_id if is_text(answer_id) else self.uuid_of(entry)
                answers.append(ItemAnswer(model if is_text(model) else build.UNKNOWN, usage_if_any(usage), answer_id))
        return answers

    def to_messages(self, item: Item) -> list[Message]:
        entry = item.value
        if not _is_message(entry):
            return []
        if _is_queued(entry):
            queued = entry["attachment"]
            is_typed = queued.get("commandMode", "prompt") == "prompt" and not queued.get("isMeta")
            return [build.user_message(item.id, _blocks(queued["prompt"]), "user" if is_typed else "meta")]
        content = entry["message"].get("content")
        if entry["type"] == "assistant":
            model = entry["message"].get("model")
            blocks = [_answer_block(part) for part in _parts(content)]
            return [build.assistant_message(item.id, blocks, ANTHROPIC, model if is_text(model) else build.UNKNOWN)]

        messages, others = split_results(item.id, _parts(content), _blocks)
        if others:
            kind = "compact-checkpoint" if entry.get("isCompactSummary") else "meta" if entry.get("isMeta") else "user"
            messages.append(build.user_message(item.id, _blocks(others), kind))
            if entry.get("isCompactSummary"):  # A preserved answer's thinking was signed for the history before this.
                messages[-1]["source"]["replaces"] = True
        return messages


def _was_stored_late(entry: dict[str, Any], event: Event) -> bool:
    with suppress(KeyError, TypeError, ValueError, OverflowError, OSError):
        return event.time / 1000 - datetime.fromisoformat(entry["timestamp"]).timestamp() > _LIVE_SECONDS
    return False


def _tree(items: Sequence[Item]) -> tuple[dict[str, Item], dict[str, str | None], dict[str, str | None]]:
    """The latest version of each entry, oldest first, and the keys of its parent and of the entry before it.

    The key is the uuid, if it has one.
    """
    entries: dict[str, Item] = {}
    parents: dict[str, str | None] = {}
    previous = None
    predecessors: dict[str, str | None] = {}  # The entry that came before each, among sidechains or outside them.
    latest: dict[bool, str] = {}
    for item in items:
        uuid = item.value.get("uuid")
        if not is_text(uuid) and not _is_message(item.value):
            continue
        key = uuid if is_text(uuid) else item.id
        entries.pop(key, None)
        entries[key] = item
        # An entry that names no parent, not even null, follows the one before it.
        parent = item.value.get("parentUuid", parents.get(key, previous))
        if key not in parents:
            is_sidechain = bool(item.value.get("isSidechain"))
            predecessors[key] = latest.get(is_sidechain)
            previous = latest[is_sidechain] = key
        parents[key] = parent if is_text(parent) else None
    return entries, parents, predecessors


def _bridge_gaps(entries: dict[str, Item], parents: dict[str, str | None], predecessors: dict[str, str | None]) -> None:
    """The SDK drops a batch that it cannot store. Claude Code goes on across such a gap, and so do we."""
    parents |= {key: predecessors[key] for key, parent in parents.items() if parent and parent not in entries}


def _bridge_compactions(
    entries: dict[str, Item], parents: dict[str, str | None], predecessors: dict[str, str | None]
) -> None:
    """Join the root that each compaction has started to the conversation before it."""
    places = {key: place for place, key in enumerate(entries)}
    for key, item in entries.items():
        if item.value.get("subtype") == "compact_boundary":
            logical, previous = item.value.get("logicalParentUuid"), predecessors[key]
            # Its logical parent may come before the entries that it has kept, unless those are stored again after it.
            keeps_some = any(
                member(item.value, "compactMetadata", it) for it in ("preservedMessages", "preservedSegment")
            )
            is_previous = not is_text(logical) or (keeps_some and places.get(previous or "", -1) < places[key])
            parents[key] = previous if is_previous else logical
        elif item.value.get("isCompactSummary") and predecessors[key]:
            parents[key] = predecessors[key]


def _is_inline_subagent(entry: dict[str, Any]) -> bool:
    """Whether it may be a subagent's entry in a main transcript. In a subagent's own, it has an `agentId`."""
    return bool(entry.get("isSidechain") and not entry.get("agentId"))


def _without_first_answer(path: list[Item]) -> list[Item]:
    """The end of a path, without the answer and the results at its start, of which earlier entries may have more."""
    first = next((_answer_id(item) for item in path if item.value.get("type") == "assistant"), None)
    return list(dropwhile(lambda item: _answer_id(item) == first or _ids(item, "tool_result", "tool_use_id"), path))


def _move_preserved(entries: dict[str, Item], parents: dict[str, str | None], places: dict[str, float]) -> None:
    """Put the entries that each compaction kept right after its anchor, which is usually the summary."""
    moves = [move for item in entries.values() if (move := _preserved_by(item.value, entries))]
    last_after = {anchor: last for anchor, _, last in moves}
    parents |= {key: last_after[parent] for key, parent in parents.items() if parent in last_after}
    for anchor, chain, last in moves:
        parents |= dict(zip(chain, [anchor, *chain], strict=False))
        places |= dict.fromkeys([*chain, last], places[anchor] + 0.5)


def _preserved_by(entry: dict[str, Any], entries: dict[str, Item]) -> tuple[str, list[str], str] | None:
    """A compaction's anchor, the entries to chain to it, and the last one kept. None unless all of them are here."""
    match entry.get("compactMetadata"):
        case {"preservedMessages": {"anchorUuid": anchor, "uuids": [*chain]}} if chain:
            last = chain[-1]
        case {"preservedSegment": {"anchorUuid": anchor, "headUuid": head, "tailUuid": last}}:
            chain = [head]  # The others follow it already.
        case _:
            return None
    is_whole = all(is_text(key) and key in entries for key in (anchor, *chain, last))
    return (anchor, chain, last) if is_whole else None


def _newest_leaf(entries: dict[str, Item], parents: dict[str, str | None], places: dict[str, float]) -> str | None:
    has_child = set(parents.values())
    leaves: list[str] = []
    visited: set[str] = set()
    key: str | None
    for key in [key for key in entries if key not in has_child]:
        # A branch may end in notes, such as a hook's output. Its leaf is its last message.
        while key in entries and key not in visited:
            visited.add(key)
            if _is_message(entries[key].value):
                leaves.append(key)
                break
            key = parents[key]

    def rank(leaf: str) -> tuple[bool, float]:
        is_aside = any(entries[leaf].value.get(flag) for flag in ("isSidechain", "teamName", "isMeta"))
        return not is_aside, places[leaf]

    return max(leaves, key=rank, default=None)


def _path_to(key: str | None, entries: dict[str, Item], parents: dict[str, str | None]) -> list[Item]:
    path: dict[str, Item] = {}
    while key in entries and key not in path:
        path[key] = entries[key]
        key = parents[key]
    return [item for item in reversed(path.values()) if _is_message(item.value)]


def _with_parallel_calls(path: list[Item], entries: list[Item]) -> list[Item]:
    """Put back the calls and results that hang off the path.

    Each block of an answer is an entry of its own, and a result is the child of its call. So parallel calls branch.
    """
    on_path = {item.id for item in path}
    answered = {call_id for item in path for call_id in _ids(item, "tool_result", "tool_use_id")}
    parts: defaultdict[str, list[Item]] = defaultdict(list)  # By the answer that they belong to.
    results: dict[str, Item] = {}  # By call.
    for item in entries:
        parts[_answer_id(item)].append(item)
        if item.id not in on_path:
            results |= dict.fromkeys(set(_ids(item, "tool_result", "tool_use_id")) - answered, item)

    visible: dict[str, Item] = {}
    for item in path:
        answer = parts.pop(_answer_id(item), [])
        visible |= {part.id: part for part in answer}
        for call_id in [call_id for part in answer for call_id in _ids(part, "tool_use", "id")]:
            if call_id in results:
                visible[results[call_id].id] = results[call_id]
    return list(visible.values())


def _answer_id(item: Item) -> str:
    """What the entries of one answer have in common. Any other entry stands alone."""
    answer_id = member(item.value, "message", "id")
    return f"answer {answer_id}" if item.value.get("type") == "assistant" and is_text(answer_id) else item.id


def _ids(item: Item, block_type: str, key: str) -> list[str]:
    blocks = objects_in(member(item.value, "message", "content"))
    return [block[key] for block in blocks if block.get("type") == block_type and is_text(block.get(key))]


def _is_message(entry: dict[str, Any]) -> bool:
    return _is_queued(entry) or (entry.get("type") in ("user", "assistant") and isinstance(entry.get("message"), dict))


def _is_queued(entry: dict[str, Any]) -> bool:
    """Whether this is what the user typed during a turn, or a notice that was queued in the same way."""
    match entry:
        case {"type": "attachment", "attachment": {"type": "queued_command", "prompt": str() | list()}}:
            return True
    return False


def _parts(content: Any) -> list[Any]:
    if content is None:
        return []
    return content if isinstance(content, list) else [content]


def _answer_block(part: Any) -> Block:
    """With all the members that the API gave, such as citations."""
    [block] = _blocks([part])
    return from_answer_block(part) if isinstance(part, dict) and block["type"] not in ("opaque", "image") else block


def _blocks(content: Any) -> list[Block]:
    return [from_anthropic(part) or build.opaque_block(ANTHROPIC, part) for part in _parts(content)]
