"""Finding sessions, the most recently active first, a page at a time."""

import base64
from contextlib import suppress
from operator import itemgetter

import msgspec

from turnlog.backends import Entry
from turnlog.core.age import last_active
from turnlog.core.find.select import Selection
from turnlog.core.find.title import title_of
from turnlog.core.follow.cache import StateCache
from turnlog.core.labels import TITLE
from turnlog.core.read import SessionReader
from turnlog.filter import Filter
from turnlog.format.errors import REFUSALS, BackendError, SessionNotFoundError
from turnlog.session import SessionInfo, Summary

_BATCH_SESSIONS = 50
_Place = tuple[int, str]  # A session's place in the order: when it was last active, and its id.


def find(cache: StateCache, where: Filter | None, limit: int | None, after: str | None) -> list[Summary]:
    """See `Store.find`."""
    if limit is not None and (type(limit) is not int or limit < 0):
        raise ValueError(f"limit is a number of sessions, not {limit!r}")
    backend, selection = cache.sessions.backend, Selection(Filter() if where is None else where)
    start = None if after is None else _decode_cursor(after)
    found: list[tuple[_Place, Entry]] = []
    query = msgspec.structs.replace(selection.query, after=start, limit=limit)
    candidates = backend.index.candidates(query) if backend.index else None
    for entry in backend.list() if candidates is None else candidates:
        active = _active(cache, entry) if selection.admits_entry(entry) else None
        if active is not None and selection.admits_time(active) and (start is None or (active, entry.id) < start):
            found.append(((active, entry.id), entry))
    found.sort(key=itemgetter(0), reverse=True)
    found, summaries = found[:limit], []
    for first in range(0, len(found), _BATCH_SESSIONS):
        batch = found[first : first + _BATCH_SESSIONS]
        source = _with_ends(cache, [entry for _, entry in batch if TITLE not in entry.labels])
        summaries += [_summary(source, place, entry) for place, entry in batch]
    return summaries


def summary(cache: StateCache, session_id: str) -> Summary:
    """See `Store.summary`."""
    entry = cache.sessions.backend.stat(session_id)
    return _summary(cache, (_active(cache, entry) or 0, entry.id), entry)


def _with_ends(cache: StateCache, entries: list[Entry]) -> StateCache:
    """A cache that reads these sessions from one fetch of their ends, where titles nearly always are."""
    batches = cache.sessions.backend.batches
    if batches and len(entries) > 1:
        with suppress(BackendError, *REFUSALS):  # One session must not keep the others from being listed.
            return cache.over(SessionReader(batches.fetch_ends(entries), cache.sessions.event_types))
    return cache


def _active(cache: StateCache, entry: Entry) -> int | None:
    """None if the session has just been deleted. One that cannot be read takes its place by the time of its file."""
    try:
        active = last_active(cache.sessions.backend, entry)
    except SessionNotFoundError:
        return None
    except BackendError:
        active = None
    return int(entry.live.modified * 1000) if active is None else active


def _summary(cache: StateCache, place: _Place, entry: Entry) -> Summary:
    try:
        title = title_of(cache, entry)
    except (SessionNotFoundError, BackendError):  # One session must not keep the others from being listed.
        title = None
    return Summary(entry.id, title, dict(entry.labels), place[0], _encode_cursor(place), SessionInfo.of(entry))


def _encode_cursor(place: _Place) -> str:
    text = f"{place[0]}:{place[1]}".encode(errors="surrogatepass")
    return base64.urlsafe_b64encode(text).decode().rstrip("=")


def _decode_cursor(cursor: str) -> _Place:
    try:
        active, session_id = base64.urlsafe_b64decode(cursor + "==").decode(errors="surrogatepass").split(":", 1)
        if abs(int(active)) < 2**63:
            return int(active), session_id
    except (ValueError, TypeError):
        pass
    raise ValueError(f"after takes the cursor of a Summary, not {cursor!r}")
