"""Looking up the sessions that a job was given, where that costs less than listing the store."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from turnlog.backends import ActivityQuery, Backend, Entry
from turnlog.core.subagents import is_offshoot, offshoot_stem
from turnlog.format.chain import CHAIN
from turnlog.format.errors import SessionNotFoundError, TurnlogError

# Without batches each id is a lookup of its own, and more than this many may cost more than a listing.
_MOST_LOOKUPS = 16


def named_entries(backend: Backend, ids: Collection[str]) -> Sequence[Entry] | None:
    """The entries of those that exist. None if the store is to be listed instead."""
    ids = [each for each in ids if isinstance(each, str)]
    if backend.batches:
        return backend.batches.stat(ids)
    if not 0 < len(ids) <= _MOST_LOOKUPS:
        return None
    entries = []
    try:
        for session_id in ids:
            with suppress(SessionNotFoundError):
                entries.append(backend.stat(session_id))
    except TurnlogError:  # A listing says whether it is the store or one session that cannot be read.
        return None
    return entries


def lineage(backend: Backend, known: Mapping[str, Entry], ids: Iterable[str]) -> set[str] | None:
    """These ids, and those of the sessions that they came from, existing or not. None if only a listing can tell."""
    found: set[str] = set()
    generation = set(ids)
    while generation := generation - found:
        found |= generation
        unknown = generation - known.keys()
        others = named_entries(backend, unknown) if unknown else []
        if others is None or any(map(is_offshoot, generation)):
            return None
        headers = (entry.inspection.header for entry in (*others, *(known[each] for each in generation - unknown)))
        generation = {header.parent_session for header in headers if header and header.parent_session is not None}
    return found


def needs_subagents(entry: Entry) -> bool:
    """Whether the session's events depend on its subagents, as only those of an old log do."""
    return entry.inspection.header is not None and CHAIN.needs_children(entry.inspection.header.version)


def with_relatives(
    backend: Backend, ids: Collection[str] | None, query: ActivityQuery | None, *, parents: bool, offshoots: bool
) -> Sequence[Entry] | None:
    """The sessions with these ids, or else with the query's labels, and their subagents and forks at any depth.

    `parents` adds the sessions whose subagents they are, and `offshoots` those that `repair` has set apart from them.
    None if the store is to be listed instead.
    """
    batches, index = backend.batches, backend.index
    if batches is None or index is None:
        return None
    new: Iterable[Entry] | None = None
    if ids is not None:
        new = named_entries(backend, ids)
    elif query and query.labels:
        new = index.candidates(ActivityQuery(labels=query.labels))
    if new is None:
        return None
    found: dict[str, Entry] = {}
    while generation := {entry.id: entry for entry in new if entry.id not in found}:
        found |= generation
        new = list(batches.offspring(generation))
        headers = filter(None, (entry.inspection.header for entry in generation.values()))
        if parents and (missing := {each.subagent_of for each in headers if each.subagent_of} - found.keys()):
            new += batches.stat(missing)
        for prefix in {f"{offshoot_stem(each)}-" for each in generation} if offshoots else ():
            if (alike := index.candidates(ActivityQuery(id_prefix=prefix))) is None:
                return None
            new += (entry for entry in alike if entry.id.startswith(prefix))
    return list(found.values())
