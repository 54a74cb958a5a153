"""The messages that a thread's user saw: all that were added on the way to its latest checkpoint."""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from turnlog.conversation.items import Item
from turnlog.conversation.mappings.langgraph.channel import (
    entries_of,
    is_summary,
    items_of,
    newest_items,
    stored_entries,
)
from turnlog.conversation.mappings.langgraph.patches import MESSAGES, METADATA, exactly
from turnlog.conversation.mappings.langgraph.thread import Step, Thread
from turnlog.format.shapes import is_text, member


class _Change(NamedTuple):
    """What one step did to the list of messages. Those that it removed only to save room are in no list."""

    added: list[Item]
    edited: list[Item]  # Their new versions.
    taken_back: list[Item]


def newest_in_transcript(thread: Thread, step: Step) -> Iterator[Item]:
    """From the latest back. Each message has its latest version, and stands where it was first added."""
    edited: dict[str, Item] = {}
    taken_back: set[str] = set()
    given: set[str] = set()
    for place, item in enumerate(_newest_added(thread, step, edited, taken_back)):
        if _key(item) in taken_back:
            taken_back.remove(_key(item))
            continue
        item = edited.pop(_key(item), item)
        if (key := _key(item)) in given:
            if is_text(item.value.get("id")):
                continue  # A node has written it to a `DeltaChannel` again.
            item = Item(f"{item.id}.{place}", item.value)  # Equal messages without an id share one event.
        given.add(key)
        yield item


def _newest_added(thread: Thread, step: Step, edited: dict[str, Item], taken_back: set[str]) -> Iterator[Item]:
    oldest = step
    for parent, seqs in thread.additions(step):
        yield from (item for _, item in reversed(items_of(thread, oldest, seqs, 0)))
        oldest = parent
    for parent in thread.ancestors(oldest):
        change, oldest = _change(thread, parent, oldest), parent
        yield from reversed(change.added)
        for item in change.edited:
            edited.setdefault(_key(item), item)
        taken_back.update(map(_key, change.taken_back))
    yield from newest_items(thread, oldest)  # It has some if earlier checkpoints were pruned.


def _change(thread: Thread, parent: Step, child: Step) -> _Change:
    old, new = stored_entries(thread, parent), stored_entries(thread, child)
    if old is None or new is None:
        return _written(thread, parent, child)
    if new[: len(old)] == old:
        return _Change([item for _, item in items_of(thread, child, new[len(old) :], len(old))], [], [])
    # Only the entries that differ are read. Those before the last that stays were not removed from the end.
    shared = set(map(exactly, old)) & set(map(exactly, new))
    end = len(old) - sum(1 for _ in takewhile(lambda entry: exactly(entry) not in shared, reversed(old)))
    gone, came = ([entry for entry in entries if exactly(entry) not in shared] for entries in (old, new))
    before, after = items_of(thread, parent, gone, 0), items_of(thread, child, came, 0)
    last = [item for place, item in before if place >= len(gone) - (len(old) - end)]
    return _difference([item for _, item in before], [item for _, item in after], last)


def _written(thread: Thread, parent: Step, child: Step) -> _Change:
    """The same for a `DeltaChannel`, whose list is rebuilt only for `update_state` or a step that removes something."""
    writes = (write for write in thread.writes(parent.key) if write.channel == MESSAGES)
    entries = [entry for write in writes for entry in entries_of(write.tree)]
    written = [item for _, item in items_of(thread, child, entries, 0)]
    is_update = member(thread.tree(child), METADATA, "source") == "update"
    if not is_update and all(item.value.get("type") != "remove" for item in written):
        return _Change(written, [], [])
    old, new = (list(newest_items(thread, each))[::-1] for each in (parent, child))
    return _difference(old, new, old)


def _difference(old: list[Item], new: list[Item], last: list[Item]) -> _Change:
    """Messages that go from the end of the list, `last`, are taken back, unless a summary comes in their place."""
    old_keys, new_keys = set(map(_key, old)), set(map(_key, new))
    added = [item for item in new if _key(item) not in old_keys]
    removed = takewhile(lambda item: _key(item) not in new_keys, reversed(last))
    taken_back = [] if any(is_summary(item.value) for item in added) else list(removed)
    return _Change(added, [item for item in new if _key(item) in old_keys], taken_back)


def _key(item: Item) -> str:
    """What stays the same when a message is edited."""
    message_id = item.value.get("id")
    return f"id {message_id}" if is_text(message_id) else ".".join(item.id.split(".")[:2])
