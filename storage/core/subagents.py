"""Who is whose subagent, and who is whose fork."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from turnlog.backends import Backend, Entry

# `repair` names a session that it salvages or rescues after the original, whose time of creation it keeps.
_OFFSHOOT = re.compile(r"(.+)-(?:salvaged|backup|branch)-[0-9a-f]{12}", re.DOTALL)
_LONGEST_STEM = 64


def offshoot_stem(session_id: str) -> str:
    """As much of an id as leaves room, in a folder's name, for the ending of an offshoot's."""
    return session_id[: _LONGEST_STEM if session_id.isascii() else _LONGEST_STEM // 4]


def is_offshoot(session_id: str) -> bool:
    return _OFFSHOOT.fullmatch(session_id) is not None


def descendants(backend: Backend, session_id: str) -> list[str]:
    """One session's subagents at any depth, parents first. A store without an index is listed once."""
    if (index := backend.index) is None:
        return _reachable([session_id], Relations(backend.list()).children)[1:]
    return _reachable([session_id], lambda parent: [child.id for child in index.children(parent)])[1:]


class Relations:
    """The subagents and forks of every session, worked out once from a listing."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._children: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._parents: dict[str, str] = {}
        self._forks: defaultdict[str, list[str]] = defaultdict(list)
        self._ids: set[str] = set()
        self._by_creation: defaultdict[int, list[str]] = defaultdict(list)
        for entry in entries:
            self._ids.add(entry.id)
            header = entry.inspection.header
            if header:
                self._by_creation[header.created_at].append(entry.id)
            if header and header.subagent_of is not None:
                self._children[header.subagent_of][entry.id] = None
                self._parents[entry.id] = header.subagent_of
            if header and header.is_seeded and header.parent_session is not None:
                self._forks[header.parent_session].append(entry.id)

    def children(self, session_id: str) -> tuple[str, ...]:
        return tuple(self._children.get(session_id, ()))

    def with_descendants(self, session_ids: Iterable[str]) -> list[str]:
        """These sessions, then their subagents, then those of the subagents, and so on. Never a fork."""
        return _reachable(session_ids, self.children)

    def with_derived(self, session_ids: Iterable[str]) -> list[str]:
        """These sessions, and all that came from them: subagents, forks, and what `repair` has set apart."""
        offshoots = defaultdict(list)
        for peers in self._by_creation.values():
            for found in filter(None, map(_OFFSHOOT.fullmatch, peers)):
                for original in (each for each in peers if each.startswith(found[1])):
                    offshoots[original].append(found[0])
        return _reachable(session_ids, lambda each: [*self.children(each), *self._forks[each], *offshoots[each]])

    def family(self, session_id: str) -> list[str]:
        """The session, its ancestors, and all their subagents."""

        def next_of_kin(member: str) -> tuple[str, ...]:
            parent = self._parents.get(member)
            return (*self.children(member), parent) if parent and parent in self._ids else self.children(member)

        return _reachable([session_id], next_of_kin)

    def families(self, session_ids: Iterable[str]) -> Iterator[list[str]]:
        """The sessions in groups: each that has no parent among them, followed by its descendants."""
        done: set[str] = set()
        for session_id in chain.from_iterable(reversed(self.children_first(session_ids))):
            if session_id not in done:
                members = [each for each in self.with_descendants([session_id]) if each not in done]
                done.update(members)
                yield members

    def forks(self, session_id: str) -> list[str]:
        """The sessions that have inherited events from this one, directly or through another fork."""
        return _reachable([session_id], lambda parent: self._forks.get(parent, ()))[1:]

    def children_first(self, session_ids: Iterable[str]) -> list[list[str]]:
        """The sessions in waves, each after the waves of all its subagents among them."""
        chosen = dict.fromkeys(session_ids)
        parents = {child: parent for parent in chosen for child in self.children(parent) if child in chosen}
        awaited = {parent: sum(child in chosen for child in self.children(parent)) for parent in chosen}
        waves, wave = [], [session_id for session_id, count in awaited.items() if not count]
        while wave:
            waves.append(wave)
            wave = []
            for parent in filter(None, map(parents.get, waves[-1])):
                awaited[parent] -= 1
                if not awaited[parent]:
                    wave.append(parent)
        in_a_cycle = [session_id for session_id, count in awaited.items() if count]
        return waves + [[session_id] for session_id in in_a_cycle]


def _reachable(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    """Breadth first, and each once, since headers can name each other in a circle."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for session_id in found:
        for neighbour in neighbours(session_id):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found
