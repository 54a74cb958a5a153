"""Trees, which are the outlines of checkpoints, and the patches that turn one tree into another.

A tree is a scalar, a list or a dict. It holds small values itself, and of a large one only the seq of the event that
has it. Trees are never changed in place, so that one can share its parts with another.

| In a tree | Stands for |
|---|---|
| `{"$": SEQ}`, or in a list just `SEQ` | The value in that event |
| In a list, `[VALUE]` | A small value other than text |
| `{"$S": [NODE], "arg": TREE}` | A `Send` |
| `{"$D": TREE}` | The snapshot of a `DeltaChannel` |
| `{"$T": ID, "entries": LIST, "ids": DICT}` | A transcript. `ids` has each id that is not its entry's own |
| The key `'KEY`, or `#NUMBER` | A key that begins with no letter or `_`, or one that is a number |

| A patch | Gives |
|---|---|
| A scalar or a list | Itself |
| `{"+": LIST}` | The old list, and these items |
| `{"~": PARTS}` | A list of parts: `[START, END]` of the old list, or `{"+": LIST}` |
| The same with `"<": N` | The same, from the old tree's Nth long list |
| `{"*": PATCHES}` | A list of what these patches make of nothing |
| Any other dict | The old dict with these members patched or added. A key of digits is an old member's position |
| The same with `"=": PARTS` | Only these parts of that dict's members |
"""

import marshal
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from turnlog.conversation.signatures import REDACTED

Tree = Any
Patch = Any

REFERENCE, SEND, SNAPSHOT, TRANSCRIPT = "$", "$S", "$D", "$T"
VALUES, METADATA = "channel_values", "$M"  # The other members at the top of a tree are the checkpoint's own.
MESSAGES = "messages"  # The channel that has the conversation.

_ADD, _PARTS, _SOURCE, _EACH, _KEEP = "+", "~", "<", "*", "="
_PATH_TO_MESSAGES = (VALUES, MESSAGES, "entries")  # The last is for a transcript.
_LONG_LIST = 8
_POSITIONS = 1000  # A longer number might equal a text to redact.


def tree_key(key: str | int) -> str:
    """The key in a tree for a key of the user's."""
    if isinstance(key, int):
        return f"#{key}"
    return key if key[:1].isalpha() or key[:1] == "_" else f"'{key}"


def user_key(key: str) -> str | int:
    """The inverse of `tree_key`."""
    if key[0] == "#" and key[1:].removeprefix("-").isdecimal():
        return int(key[1:])
    return key.removeprefix("'")


def exactly(tree: Tree) -> bytes:
    """Bytes by which to compare trees. Unlike `==`, they tell 1 from True, and one order of keys from another."""
    return marshal.dumps(tree, 2)  # Later versions also depend on which objects are shared.


def references(tree: Tree) -> set[int]:
    """The seqs that a tree refers to."""
    if type(tree) is dict:
        return {tree[REFERENCE]} if REFERENCE in tree else set().union(*map(references, tree.values()))
    if type(tree) is not list:
        return set()
    if {*map(type, tree)} == {int}:  # As for messages, of which there may be thousands.
        return set(tree)
    seqs = {item for item in tree if type(item) is int}
    return seqs.union(*(references(item) for item in tree if type(item) is dict))


def step_patch(new: Tree, old: Tree) -> Patch:
    """The patch between two checkpoints. If the messages have only grown, `added_messages` can read it by itself."""
    patch = inner = Base(old).diff(new, old)
    for key in _PATH_TO_MESSAGES:
        if not (type(new) is type(old) is dict and key in new and key in old):
            break
        position, new, old = str(list(old).index(key)), new[key], old[key]
        if not old or not (type(new) is list or key == VALUES or (type(new) is dict and TRANSCRIPT in new)):
            break
        # The member goes by its name, and is there even if it has not changed.
        inner = inner.setdefault(key, inner.pop(position, {} if type(new) is dict else {_ADD: []}))
    return patch


def added_messages(patch: Patch) -> list[int] | None:
    """The seqs that a step adds to the end of its base's messages. None if only the base can tell what it does."""
    for key in _PATH_TO_MESSAGES:
        patch = patch.get(key) if type(patch) is dict else None
        if type(patch) is dict and patch.keys() == {_ADD}:
            return patch[_ADD] if all(type(each) is int for each in patch[_ADD]) else None
    return None


class Base:
    """A tree that others are stored as patches of."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.has_lent_list = False  # Whether a patch has taken items from a list at another place.

    def diff(self, new: Tree, old: Tree = None) -> Patch:
        """The patch that turns `old`, which is a part of this tree or None, into `new`."""
        if type(new) is dict:
            return self._diff_dict(new, old if type(old) is dict else {})
        if type(new) is list:
            return self._diff_list(new, old if type(old) is list else [])
        return new

    def apply(self, patch: Patch, old: Tree = None) -> Tree:
        """The tree that `diff` was given."""
        if type(patch) is not dict:
            return patch
        if _EACH in patch:
            return [self.apply(each) for each in patch[_EACH]]
        if _ADD in patch or _PARTS in patch:
            old = self._long_lists[patch[_SOURCE]] if _SOURCE in patch else old
            return old + patch[_ADD] if _ADD in patch else _joined(patch[_PARTS], old)
        new = dict(old) if type(old) is dict else {}
        keys = list(new)
        for key, member in patch.items():
            if key != _KEEP:
                key = keys[int(key)] if key.isdecimal() else _own_key(key, new, keys)
                new[key] = self.apply(member, new.get(key)) if type(member) is dict else member
        return {key: new[key] for key in _joined(patch[_KEEP], list(new))} if _KEEP in patch else new

    def _diff_dict(self, new: dict[str, Tree], old: dict[str, Tree]) -> Patch:
        positions = dict(zip(old, range(_POSITIONS), strict=False))
        patch = {
            str(positions.get(key, key)): self.diff(member, old.get(key))
            for key, member in new.items()
            if key not in old or not _is_same(member, old[key])
        }
        if (keys := list(old | new)) != list(new):
            patch[_KEEP] = _parts(list(new), keys)
        return patch

    def _diff_list(self, new: list[Tree], old: list[Tree]) -> Patch:
        if old and _is_same(new[: len(old)], old):
            return {_ADD: new[len(old) :]}
        if new and type(new[0]) is dict:  # Each `Send` may have the whole state.
            return {_EACH: [self.diff(item) if type(item) is dict else item for item in new]}
        if len(new) < _LONG_LIST:
            return new
        # A subgraph's input, its output and a `Send` repeat a list that the state has at another place.
        choices: list[Patch] = [new, {_PARTS: _parts(new, old)}]
        if new[len(new) // 2] not in old:
            others = (each for each in enumerate(self._long_lists) if new[len(new) // 2] in each[1])
            choices += ({_PARTS: _parts(new, other), _SOURCE: number} for number, other in others)
        shortest = min(choices, key=lambda choice: len(exactly(choice)))
        self.has_lent_list |= type(shortest) is dict and _SOURCE in shortest
        return shortest

    @cached_property
    def _long_lists(self) -> list[list[Tree]]:
        return list(_long_lists_in(self._tree))


def _own_key(key: str, members: dict[str, Tree], old_keys: list[str]) -> str:
    """The key of a member that a patch names. `redact` can make two keys alike, and each must keep its position."""
    while REDACTED in key and key in members and key not in old_keys[_POSITIONS:]:
        key += "*"
    return key


def _is_same(left: Tree, right: Tree) -> bool:
    return left is right or (left == right and exactly(left) == exactly(right))


def _long_lists_in(tree: Tree) -> Iterator[list[Tree]]:
    if type(tree) is dict:
        for member in tree.values():
            yield from _long_lists_in(member)
    elif type(tree) is list and len(tree) >= _LONG_LIST:
        yield tree


def _parts(new: Sequence[Tree], old: Sequence[Tree]) -> list[Any]:
    """The new list as runs of the old one, and the items between them."""
    old_keys = list(map(exactly, old))
    places = dict(zip(reversed(old_keys), reversed(range(len(old))), strict=True))
    parts: list[Any] = []
    for item, key in zip(new, map(exactly, new), strict=True):
        last = parts[-1] if parts else None
        if type(last) is list and last[1] < len(old) and old_keys[last[1]] == key:
            last[1] += 1
        elif key in places:
            parts.append([places[key], places[key] + 1])
        elif type(last) is dict:
            last[_ADD].append(item)
        else:
            parts.append({_ADD: [item]})
    return parts


def _joined(parts: list[Any], old: list[Tree]) -> list[Tree]:
    joined: list[Tree] = []
    for part in parts:
        joined += part[_ADD] if type(part) is dict else old[part[0] : part[1]]
    return joined
