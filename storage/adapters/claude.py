"""The transcripts of the Claude Agent SDK, kept in a store."""

import copy
import logging
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from turnlog import (
    ConfigError,
    CorruptLogError,
    Event,
    SessionExistsError,
    SessionInfo,
    SessionNotFoundError,
    Store,
    UnsupportedFormatError,
    WriteConflictError,
)
from turnlog.adapters import id_parts
from turnlog.adapters.item_log import Batch, ItemLog, LogEnd, blocking, require_objects
from turnlog.adapters.lru import LruCache
from turnlog.adapters.retry import Retrying
from turnlog.aio import AsyncStore, SerialQueue
from turnlog.conversation import ClaudeEntries, pack, unpack

try:
    from claude_agent_sdk import fold_session_summary
    from claude_agent_sdk.types import (
        SessionKey,
        SessionListSubkeysKey,
        SessionStoreEntry,
        SessionStoreListEntry,
        SessionSummaryEntry,
    )
except ImportError as error:
    raise ImportError("this adapter needs the Claude Agent SDK: pip install 'turnlog[claude]'") from error

# Every so many events of a main transcript carry the SDK's summary of it, so that listing reads no further back.
SUMMARY_INTERVAL = 16
# The SDK tries a batch three times within a second and then drops it, but allows each try a minute.
OUTAGE_SECONDS = 30.0

_MAPPING = ClaudeEntries()
_UNREADABLE = (CorruptLogError, UnsupportedFormatError)

_logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class TurnlogSessionStore:
    """Implements `claude_agent_sdk.SessionStore`, optional methods included. It holds no lock and needs no closing.

    Each key is a session of the store, and one with a subpath is a subagent of its main transcript. Every session that
    this adapter creates gets `cwd` and `labels`, and it sees only the sessions with those labels, `title` aside.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        *,
        labels: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        self._unscoped = blocking(store)
        self._owner = {name: value for name, value in (labels or {}).items() if name != "title"}
        self._store = self._unscoped.scoped(self._owner) if self._owner else self._unscoped
        self._labels, self._cwd = labels, cwd
        # By main transcript: calls keep their order, yet no session waits for another.
        self._queues: weakref.WeakValueDictionary[str, SerialQueue] = weakref.WeakValueDictionary()
        self._logs: LruCache[ItemLog] = LruCache()
        # By project, the summaries of its latest listing. A session's info changes whenever its log does.
        self._summaries: LruCache[dict[SessionInfo, dict[str, Any] | None]] = LruCache()

    @staticmethod
    def id_of(key: SessionKey) -> str:
        """The key's session in the store, for `Store.fork`, `turnlog show` and the like."""
        subpath = key.get("subpath")
        return _main_id(key) if subpath is None else _id_of(key["project_key"], key["session_id"], subpath)

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Store the entries as one event. Sending an entry with a `uuid` again, unchanged, adds nothing."""
        if not (entries := require_objects(entries, "entries")):
            return
        log = self._log(key)
        decide = partial(_next_event, log, key.copy(), entries)
        try:
            await log.awrite(decide)
        except SessionExistsError:
            if key.get("subpath") is None or not await self._in_order(key, partial(self._label_older, _main_id(key))):
                raise
            log.seen = None  # The first attempt saw no transcript.
            await log.awrite(decide)

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """All the transcript's entries, or None if it has none."""
        log = self._log(key)

        def look(end: LogEnd) -> list[SessionStoreEntry] | None:
            items = _MAPPING.items(reversed(list(end.newest_first())))
            log.seen = end.mark
            return [item.value for item in items] or None

        def load_older() -> list[SessionStoreEntry] | None:
            is_older = any(info.id == log.id for info in self._older_subagents(_main_id(key)))
            return ItemLog(self._unscoped, _MAPPING, log.id).read(look) if is_older else None

        entries = await log.aread(look)
        return entries if entries or key.get("subpath") is None else await self._in_order(key, load_older)

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        """The project's main transcripts. It reads header lines only."""

        def listing() -> list[SessionStoreListEntry]:
            return [{"session_id": name, "mtime": _mtime(info)} for name, info in self._sessions(project_key)]

        return await self._after_earlier_calls(listing)

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        """The SDK's summary of each main transcript. It reads the end of each log that has changed since last time."""
        return await self._after_earlier_calls(partial(self._summarise, project_key))

    async def delete(self, key: SessionKey) -> None:
        """Destroy a transcript. A main one takes its subpaths along."""
        main_id, session_id = _main_id(key), self.id_of(key)

        def delete() -> None:
            self._label_older(main_id)
            self._delete(session_id)

        await self._in_order(key, delete)

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        """The subpaths of a main transcript."""
        main_id = _main_id(key)

        def listing() -> list[str]:
            subagents = self._subagents(main_id) + self._older_subagents(main_id)
            return [name for name, _ in self._named(main_id, subagents)]

        return await self._in_order(key, listing)

    def __repr__(self) -> str:
        return f"TurnlogSessionStore({self._store!r})"

    def _log(self, key: SessionKey) -> ItemLog:
        """This adapter's handle on a transcript, which remembers how much of it has been seen."""
        session_id = self.id_of(key)
        return self._logs.get(
            session_id,
            lambda: ItemLog(
                self._store,
                _MAPPING,
                session_id,
                labels=self._labels,
                cwd=self._cwd,
                subagent_of=None if key.get("subpath") is None else _main_id(key),
                outage_seconds=OUTAGE_SECONDS,
                queue=self._queue(key),
            ),
        )

    def _queue(self, key: SessionKey | SessionListSubkeysKey) -> SerialQueue:
        return self._queues.setdefault(_main_id(key), SerialQueue(self._store))

    async def _in_order(self, key: SessionKey | SessionListSubkeysKey, call: Callable[[], _T]) -> _T:
        return await Retrying(self._store, call, OUTAGE_SECONDS).run_in(self._queue(key), reads=False)

    async def _after_earlier_calls(self, call: Callable[[], _T]) -> _T:
        for queue in list(self._queues.values()):
            await queue.run(lambda: None, reads=True)
        return await Retrying(self._store, call, OUTAGE_SECONDS).run_in(SerialQueue(self._store), reads=True)

    def _delete(self, session_id: str) -> None:
        try:
            ItemLog(self._store, _MAPPING, session_id).read(lambda end: None)  # Refuses some other conversation.
        except _UNREADABLE as error:
            _logger.info("session %r is deleted although it cannot be read: %s", session_id, type(error).__name__)
        if not self._store.exists():
            return
        try:
            self._store.delete(session_id)
        except SessionNotFoundError:  # Subpaths may have been written before their main transcript.
            for subagent in self._subagents(session_id):
                self._delete(subagent.id)

    def _summarise(self, project_key: str) -> list[SessionSummaryEntry]:
        known = self._summaries.get(project_key, dict)
        earlier, current = known.copy(), {}
        found: list[SessionSummaryEntry] = []
        for name, info in self._sessions(project_key):
            data = current[info] = earlier[info] if info in earlier else _for_listing(self._store, info.id, _summary)
            if data is not None:
                found.append({"session_id": name, "mtime": _mtime(info), "data": copy.deepcopy(data)})
        known.clear()
        known.update(current)
        return found

    def _sessions(self, project_key: str) -> Iterator[tuple[str, SessionInfo]]:
        prefix = _id_of(project_key)
        return self._named(prefix, self._store.list(prefix=f"{prefix}.") if self._store.exists() else ())

    def _subagents(self, session_id: str) -> list[SessionInfo]:
        return self._store.subagents(session_id) if self._store.exists() else []

    def _older_subagents(self, main_id: str) -> list[SessionInfo]:
        """Those that turnlog 0.2 stored without labels. They belong to whoever has the main transcript."""
        if not self._owner or not self._store.exists():
            return []
        try:
            self._store.stat(main_id)
            labelled = {info.id for info in self._store.subagents(main_id)}
            others = [info for info in self._unscoped.subagents(main_id) if info.id not in labelled]
            return [info for info in others if self._owner.keys().isdisjoint(self._unscoped.summary(info.id).labels)]
        except SessionNotFoundError:
            return []

    def _label_older(self, main_id: str) -> bool:
        """Give those subagents the owner's labels, so that they can be written. False if there were none."""
        older = self._older_subagents(main_id)
        for info in older:
            self._unscoped.label(info.id, self._owner)
        return bool(older)

    def _named(self, prefix: str, sessions: Iterable[SessionInfo]) -> Iterator[tuple[str, SessionInfo]]:
        """The sessions whose id is the prefix and one more part, each with the text that this part stands for."""
        for info in sessions:
            start, _, part = info.id.rpartition(".")
            if start == prefix:
                is_digest = id_parts.is_digest(part)
                name = _for_listing(self._unscoped, info.id, _name) if is_digest else id_parts.decode(part)
                if isinstance(name, str) and id_parts.encode(name) == part:
                    yield name, info


def _next_event(log: ItemLog, key: SessionKey, entries: list[Any], end: LogEnd) -> Batch:
    """The event that stores those of the entries that are new, or none if all are repeats."""
    pack({"entries": entries})  # Refuses what is not JSON, before anything is compared.
    unseen = log.unseen(end)
    missed = _count_missed(unseen, entries)
    if log.seen and not missed:
        log.seen = end.mark  # The batch brings along whatever came in between.
    # Comparing with the log's end catches a retry. An older repeat is stored, and left out when it is loaded.
    fresh = _without_repeats(entries, max(unseen, list(end.recent), key=len))
    if not fresh:
        return []
    if missed:
        log.seen = None  # Raise only once: the SDK tries a batch three times, and would then drop it.
        raise WriteConflictError(
            f"another writer has added {missed} entries that this one has not loaded, so nothing was written",
            hint="Load the transcript, or append again to put the batch after them",
        )

    subpath = key.get("subpath")
    payload: dict[str, Any] = {"entries": fresh}
    name = key["session_id"] if subpath is None else subpath
    if id_parts.is_digest(id_parts.encode(name)):
        payload["name"] = name
    if subpath is None and (end.next_seq + 1) % SUMMARY_INTERVAL == 0:
        payload["summary"] = _fold(_summary(end), fresh)
    return [(_MAPPING.ENTRIES, payload)]


def _for_listing(store: Store, session_id: str, look: Callable[[LogEnd], _T]) -> _T | None:
    """One bad log must not hide the rest. Loading it says what is wrong."""
    try:
        return ItemLog(store, _MAPPING, session_id).read(look)
    except (*_UNREADABLE, SessionExistsError) as error:
        _logger.warning("session %r is passed over: %s", session_id, type(error).__name__)
        return None


def _id_of(*parts: str) -> str:
    """The id for a project, a session and a subpath, or the start of such ids for fewer parts."""
    for part in parts:
        if not isinstance(part, str):
            raise ConfigError(f"a key's project_key, session_id and subpath are text, not a {type(part).__name__}")
    return ".".join(["claude", *map(id_parts.encode, parts)])


def _main_id(key: SessionKey | SessionListSubkeysKey) -> str:
    return _id_of(key["project_key"], key["session_id"])


def _mtime(info: SessionInfo) -> int:
    return int(info.modified * 1000)


def _entries(event: Event) -> list[Any]:
    return list(_MAPPING.edit(event).add)


def _latest_with(member: str, end: LogEnd) -> tuple[Any, list[Event]]:
    """A member of the latest payload that has it, or None, and the events after that one, oldest first."""
    later: list[Event] = []
    for event in end.newest_first():
        payload = unpack(event)
        if isinstance(payload, dict) and member in payload:
            return payload[member], later[::-1]
        later.append(event)
    return None, later[::-1]


def _name(end: LogEnd) -> Any:
    """The session id or the subpath, where the log's own id has only a digest of it."""
    return _latest_with("name", end)[0]


def _summary(end: LogEnd) -> dict[str, Any] | None:
    """The SDK's summary of the whole transcript, or None if that is empty."""
    stored, later = _latest_with("summary", end)
    summary = stored if isinstance(stored, dict) else None
    for event in later:
        summary = _fold(summary, _entries(event))
    return summary


def _fold(summary: dict[str, Any] | None, entries: list[Any]) -> dict[str, Any]:
    previous: SessionSummaryEntry = {"session_id": "", "mtime": 0, "data": summary or {}}
    return fold_session_summary(previous, {"project_key": "", "session_id": ""}, entries)["data"]


def _count_missed(unseen: list[Event], batch: list[Any]) -> int:
    """How many entries of these events the batch does not bring along itself."""
    if not unseen:
        return 0
    brought = {_MAPPING.as_text(entry) for entry in batch if _MAPPING.uuid_of(entry)}
    return sum(_MAPPING.as_text(entry) not in brought for event in unseen for entry in _entries(event))


def _without_repeats(batch: list[Any], newest_first: list[Event]) -> list[Any]:
    """Leave out what would add nothing to these events. A changed entry stays, as readers take a uuid's latest one."""
    keyed = [(entry, _MAPPING.uuid_of(entry), _MAPPING.as_text(entry)) for entry in batch]
    final = {uuid: text for _, uuid, text in keyed if uuid}
    latest: dict[str, str] = {}
    stored: set[str] = set()
    # Letters and digits are never escaped, so every event that has a uuid has its first run of them.
    needles = {re.split("[^A-Za-z0-9]", uuid, maxsplit=1)[0].encode() for uuid in final}
    for event in reversed(newest_first):
        if any(needle in event.line for needle in needles):  # Far quicker than decoding the event.
            for entry in _entries(event):
                if (uuid := _MAPPING.uuid_of(entry)) and uuid in final:
                    latest[uuid] = _MAPPING.as_text(entry)
                    stored.add(latest[uuid])

    fresh = []
    for entry, uuid, text in keyed:
        if uuid:
            is_sent_again = text in stored and final[uuid] == latest[uuid]
            if is_sent_again or text == latest.get(uuid):
                continue
            latest[uuid] = text
        fresh.append(entry)
    return fresh
