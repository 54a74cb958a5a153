"""The rules for a `TranscriptChannel`, whose checkpoints have a pointer in place of their messages.

In a tree, a pointer comes with the list of its entries. So a transcript is stored and pruned as any other list.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from turnlog.adapters.langgraph.private import (
    Transcript,
    TranscriptConflictError,
    TranscriptEntry,
    TranscriptRef,
    TranscriptWrite,
)
from turnlog.adapters.langgraph.values import Values
from turnlog.conversation.mappings.langgraph.patches import TRANSCRIPT, VALUES, Tree, tree_key
from turnlog.conversation.mappings.langgraph.thread import Key


def pointers(channels: Mapping[str, Tree]) -> dict[str, Tree]:
    """The transcripts among a tree's channels, by their id."""
    return {tree[TRANSCRIPT]: tree for tree in channels.values() if type(tree) is dict and TRANSCRIPT in tree}


def read(values: Values, ns: str, ref: TranscriptRef) -> Transcript:
    """The entries up to a pointer's head."""
    stored = _longest(values, ns, ref.transcript_id)
    return Transcript(ref.transcript_id, _entries(values, _cut(stored, ref)), _head(stored) > ref.head)


def trees_of(
    values: Values, key: Key, inherited: Mapping[str, Tree], channels: Mapping[str, Any], changed: Iterable[str]
) -> tuple[dict[str, Tree], dict[str, int]]:
    """The trees of a checkpoint's transcripts by channel, and the new heads of those that it makes or extends."""
    trees: dict[str, Tree] = {}
    heads: dict[str, int] = {}
    for channel, value in channels.items():
        if type(value) is Transcript:  # An import has the entries as the source gave them.
            tree = _extended(values, _empty(value.transcript_id), value.entries)
            is_longer = _head(tree) > _head(_longest(values, key[0], value.transcript_id))
        elif type(value) in (TranscriptWrite, TranscriptRef):
            write = value if type(value) is TranscriptWrite else TranscriptWrite(value[0], value.head, value.head)
            if write.transcript_id in pointers(trees):
                raise ValueError(f"transcript {write.transcript_id} is written twice in one checkpoint")
            tree, is_longer = _written(values, key, pointers(inherited), write, channel in changed)
        else:
            continue
        trees[tree_key(channel)] = tree
        if is_longer:
            heads[tree[TRANSCRIPT]] = _head(tree)
    return trees, heads


def _written(
    values: Values, key: Key, parents: Mapping[str, Tree], write: TranscriptWrite, is_changed: bool
) -> tuple[Tree, bool]:
    """The transcript after a write, and whether the write has made it or added to it."""
    name, ref = write.transcript_id, TranscriptRef(write.transcript_id, write.head)

    def require(condition: object, rule: str) -> None:
        if not condition:
            raise ValueError(f"transcript {name} was not written, because {rule}")

    seqs = [entry.seq for entry in write.entries]
    require(write.base <= write.head and seqs == [*range(write.base + 1, write.head + 1)], "its entries have a gap")
    require(all(isinstance(each.message_id, str) and each.message_id for each in write.entries), "an entry has no id")
    require((write.parent_transcript_id is None) == (write.fork_seq is None), "its fork is only half described")
    if repeated := values.thread.step(key):
        stored = pointers(values.thread.tree(repeated)[VALUES]).get(name)
        require(_head(stored) == write.head, "its checkpoint is stored with another pointer")
        stored_ids = [entry.message_id for entry in _entries(values, stored)[write.base :]]
        if stored_ids != [entry.message_id for entry in write.entries]:
            raise TranscriptConflictError(f"the checkpoint is stored with other entries of transcript {name}")
        return stored, False
    if not is_changed:
        require(not write.entries, "its channel has entries but no new version")
        return _cut(_longest(values, key[0], name), ref), False
    if name in parents:
        require(write.base == _head(parents[name]), "its base is not the head in the parent checkpoint")
        if write.entries and _head(_longest(values, key[0], name)) > write.base:
            raise TranscriptConflictError(f"transcript {name} already has an entry after {write.base}")
        return _extended(values, parents[name], write.entries), bool(write.entries)
    require(not _longest(values, key[0], name), "the parent checkpoint does not point at it")
    require(write.base == (write.fork_seq or 0), "a new transcript begins at its fork, or else at 0")
    start = _empty(name)
    if (origin := write.parent_transcript_id) is not None:
        require(_head(parents.get(origin)) >= write.base, "the parent checkpoint lacks the entries that it shares")
        start = _cut(parents[origin], TranscriptRef(origin, write.base)) | {TRANSCRIPT: name}
    return _extended(values, start, write.entries), True


def _longest(values: Values, ns: str, name: str) -> Tree:
    """A transcript with all its entries, or None if there is none."""
    step = values.thread.longest_of_transcript(ns, name)
    return step and pointers(values.thread.tree(step)[VALUES])[name]


def _empty(name: str) -> Tree:
    return {TRANSCRIPT: name, "entries": [], "ids": {}}


def _head(tree: Tree) -> int:
    return len(tree["entries"]) if tree else -1


def _cut(tree: Tree, ref: TranscriptRef) -> Tree:
    if not 0 <= ref.head <= _head(tree):
        raise ValueError(f"transcript {ref.transcript_id} has no entry {ref.head}")
    ids = {key: each for key, each in tree["ids"].items() if int(key[1:]) <= ref.head}
    return tree | {"entries": tree["entries"][: ref.head], "ids": ids}


def _extended(values: Values, tree: Tree, entries: Iterable[TranscriptEntry]) -> Tree:
    ids = {tree_key(entry.seq): entry.message_id for entry in entries if entry.message_id != _id_of(entry.value)}
    added = values.items_of(entry.value for entry in entries)
    return tree | {"entries": tree["entries"] + added, "ids": tree["ids"] | ids}


def _entries(values: Values, tree: Tree) -> list[TranscriptEntry]:
    return [
        TranscriptEntry(seq, tree["ids"].get(tree_key(seq)) or _id_of(value), value)
        for seq, value in enumerate(values.value_of(tree["entries"]), 1)
    ]


def _id_of(value: Any) -> Any:
    return value.get("id") if type(value) is dict else getattr(value, "id", None)
