"""Who is whose subagent, worked out once from a listing."""

from collections import defaultdict
from collections.abc import Iterable

from turnlog.backends import Entry


class Family:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._children: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for entry in entries:
            header = entry.inspection.header
            if header and header.subagent_of is not None:
                self._children[header.subagent_of][entry.id] = None

    def children(self, session_id: str) -> tuple[str, ...]:
        return tuple(self._children.get(session_id, ()))

    def with_descendants(self, session_ids: Iterable[str]) -> list[str]:
        """These sessions, then their subagents, then those of the subagents, and so on. Never a fork."""
        found = list(dict.fromkeys(session_ids))
        seen = set(found)
        for session_id in found:
            fresh = [child for child in self.children(session_id) if child not in seen]
            seen.update(fresh)
            found += fresh
        return found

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
