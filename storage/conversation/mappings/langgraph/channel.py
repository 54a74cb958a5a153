"""Reading the list of messages that a checkpoint has in its channel `messages`."""

from collections.abc import Iterator
from typing import Any

from turnlog.conversation.items import Item
from turnlog.conversation.mappings.langgraph.forms import plain_value
from turnlog.conversation.mappings.langgraph.patches import MESSAGES, REFERENCE, SNAPSHOT, TRANSCRIPT, VALUES, Tree
from turnlog.conversation.mappings.langgraph.thread import Step, Thread
from turnlog.format.shapes import is_text, member

_REMOVE_ALL = "__remove_all__"
_BATCH = 32  # How many messages are read at a time.


def program_of(fields: dict[str, Any]) -> str | None:
    """The feature of LangChain that has added a message, if no person typed it."""
    name = member(fields, "additional_kwargs", "lc_source")
    return name if is_text(name) else None


def is_summary(fields: dict[str, Any]) -> bool:
    return program_of(fields) == "summarization"


def stored_entries(thread: Thread, step: Step) -> list[Tree] | None:
    """The outline of a checkpoint's list. None for a `DeltaChannel` between its snapshots."""
    tree = thread.tree(step)
    if MESSAGES in tree[VALUES]:
        return entries_of(tree[VALUES][MESSAGES])
    return None if MESSAGES in tree.get("channel_versions", ()) else []


def newest_items(thread: Thread, step: Step) -> Iterator[Item]:
    """The messages of a checkpoint, from the latest back."""
    seen: set[str] = set()
    count = 0  # Of the entries that the latest steps have given.
    for _, seqs in thread.additions(step):
        items = [item for _, item in items_of(thread, step, seqs, 0)]
        if len(ids := {item.id for item in items} - seen) < len(items):
            break  # A repeated message is named by its place, which only the whole list tells.
        yield from reversed(items)
        seen |= ids
        count += len(seqs)
    if (entries := stored_entries(thread, step)) is None:
        yield from reversed(_rebuilt(thread, step))
        return
    for end in range(len(entries) - count, 0, -_BATCH):
        start = max(end - _BATCH, 0)
        for place, item in reversed(items_of(thread, step, entries[start:end], start)):
            # The same message may be in the list twice.
            yield Item(f"{item.id}.{place}", item.value) if item.id in seen else item
            seen.add(item.id)


def _rebuilt(thread: Thread, step: Step) -> list[Item]:
    """The messages of a `DeltaChannel`, if its reducer is the usual one: a message replaces the one with its id."""
    seed, writes = thread.history(step, MESSAGES)
    entries = list(entries_of(thread.tree(seed)[VALUES][MESSAGES])) if seed else []
    entries += (entry for write in writes for entry in entries_of(write.tree))
    kept: dict[object, Item] = {}
    for place, item in items_of(thread, step, entries, 0):
        key = item.value["id"] if is_text(item.value.get("id")) else place
        if item.value.get("type") != "remove":
            kept[key] = Item(f"{item.id}.{place}", item.value) if key == place else item
        elif key == _REMOVE_ALL:
            kept.clear()
        else:
            kept.pop(key, None)
    return list(kept.values())


def entries_of(tree: Tree) -> list[Tree]:
    """The items of a channel's value or of a write, which may also be a single message."""
    match tree:
        case list():
            return tree
        case dict() if SNAPSHOT in tree:
            return entries_of(tree[SNAPSHOT])
        case dict() if TRANSCRIPT in tree:
            return entries_of(tree["entries"])
        case dict() if REFERENCE in tree:
            return [tree[REFERENCE]]
    return [tree]


def items_of(thread: Thread, step: Step, entries: list[Tree], first: int) -> list[tuple[int, Item]]:
    """Those of the entries that LangChain would take for a message, each with its place in the list."""
    seqs = [entry for entry in entries if type(entry) is int]
    forms = {seq: (origin, form) for seq, origin, form in thread.forms(seqs)}
    items = []
    for place, entry in enumerate(entries, first):
        if type(entry) is int:
            origin, form = forms[entry]
            item_id, value = f"{origin}.0", plain_value(form)
        else:
            item_id, value = f"{step.event.seq}.{place}", entry[0] if type(entry) is list else entry
        match value:
            case str(text):
                items.append((place, Item(item_id, {"role": "user", "content": text})))
            case [str(role), content]:
                items.append((place, Item(item_id, {"role": role, "content": content})))
            case dict():
                items.append((place, Item(item_id, value)))
    return items
