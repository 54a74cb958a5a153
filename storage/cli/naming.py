"""Working out which store and which sessions the user means, from as little typing as is safe."""

import difflib
import os
import re
from collections.abc import Iterable, Sequence

import click

import turnlog
from turnlog import ConfigError, NoStoreConfiguredError, SessionNotFoundError, Store
from turnlog.home import Home

_PREFIX = "session-"
_LOOKS_LIKE_A_STORE = re.compile(r"^[@~]|[/\\]|\.(db|sqlite3?|jsonl|zstd|zip)$", re.IGNORECASE)
_CANDIDATES_SHOWN = 5
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SHORTEST = 8


def is_store(first: str | None) -> bool:
    """Whether the first argument of a verb that only reads names a store, and not a session."""
    return first is not None and bool(os.path.lexists(first) or _LOOKS_LIKE_A_STORE.search(first) or not first)


def open_to_read(first: str | None, event_types: Iterable[str]) -> tuple[Store, tuple[str, ...]]:
    """Open the store for a verb that only reads. Also returns the verb's first argument, if that is an id.

    Without a store, it is the configured default, or else wherever the harness keeps its sessions.
    """
    if is_store(first):
        return turnlog.open(first, event_types=event_types), ()
    ids = () if first is None else (first,)
    try:
        return turnlog.open(None, event_types=event_types), ids
    except NoStoreConfiguredError as error:
        home = Home()
        sessions = home.folder
        if home.is_connected or sessions.is_dir():
            return turnlog.open(sessions, event_types=event_types), ids
        start = f"there is no store {first!r}, and " if first else ""
        raise ConfigError(
            f"{start}{error.finding}, and the harness has no folder {sessions}", hint=error.hint
        ) from None


def completed(store: Store, typed: Sequence[str]) -> list[str]:
    """The ids that these are, or are the beginning of. One that fits no session is left for the verb to report."""
    unknown = _unknown(store, typed)
    full = []
    for each in typed:
        fitting = _ids_beginning(store, each) if each in unknown and each else []
        if len(fitting) > 1:
            shown = ", ".join(fitting[:_CANDIDATES_SHOWN]) + (", ..." if len(fitting) > _CANDIDATES_SHOWN else "")
            raise click.UsageError(f"{each!r} is the beginning of {len(fitting)} ids: {shown}")
        full.append(fitting[0] if fitting else each)
    return full


def suggestions(store: Store, typed: Sequence[str]) -> list[str]:
    """For a verb that needs exact ids: a line about each one that is not there, but is like one that is."""
    unknown = _unknown(store, typed) if typed and store.exists() else []
    known = _ids(store) if unknown else []
    nearest = {
        each: _beginning_with(known, each) or difflib.get_close_matches(each, known, 1) for each in unknown if each
    }
    return [f"there is no session {each!r}. Did you mean {ids[0]!r}?" for each, ids in nearest.items() if ids]


def short_id(store: Store, session_id: str) -> str:
    """What `shortened` gives for one id among all the store's, without listing a database."""
    stem = session_id.removeprefix(_PREFIX)
    alike = _ids_beginning(store, stem[:_SHORTEST]) if _UUID.fullmatch(stem) else []
    return shortened(alike).get(session_id, session_id)


def shortened(ids: Iterable[str]) -> dict[str, str]:
    """For each id that is a UUID, a beginning that `completed` takes for it and for no other of these."""
    known = list(dict.fromkeys(ids))
    stems = sorted((each.removeprefix(_PREFIX), each) for each in known)
    short = {}
    for place, (stem, session_id) in enumerate(stems):
        if _UUID.fullmatch(stem):
            neighbours = [other for other, _ in stems[max(place - 1, 0) : place] + stems[place + 1 : place + 2]]
            beginnings = (stem[:length] for length in range(_SHORTEST, len(stem) + 1))
            unique = (each for each in beginnings if not any(other.startswith(each) for other in neighbours))
            short[session_id] = next(unique, session_id)
    return short


def _beginning_with(known: Sequence[str], beginning: str) -> list[str]:
    return [each for each in known if each.startswith((beginning, _PREFIX + beginning))]


def _ids_beginning(store: Store, beginning: str) -> list[str]:
    return sorted({info.id for prefix in (beginning, _PREFIX + beginning) for info in store.list(prefix=prefix)})


def _ids(store: Store) -> list[str]:
    return list(dict.fromkeys(info.id for info in store.list()))


def _unknown(store: Store, typed: Sequence[str]) -> list[str]:
    unknown = []
    for each in typed:
        try:
            store.stat(each)
        except SessionNotFoundError:
            unknown.append(each)
        except ConfigError:
            raise
        except turnlog.TurnlogError:
            continue  # The verb meets the same error, and reports it in its own way.
    return unknown
