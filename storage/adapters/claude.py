"""The transcripts of the Claude Agent SDK, kept in a store."""

import copy
import hashlib
import json
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from turnlog.adapters import claude_ids
from turnlog.adapters.history import History, Mark, blocking, mark_of, patient, require_objects
from turnlog.adapters.lru import LruCache
from turnlog.aio import AsyncStore
from turnlog.aio.queue import SerialQueue
from turnlog.backends import Entry
from turnlog.conversation import pack, unpack
from turnlog.conversation.mappings.claude import ENTRIES, ClaudeEntries
from turnlog.format.errors import REFUSALS, SessionExistsError, SessionNotFoundError, WriteConflictError
from turnlog.format.event import Event
from turnlog.format.shapes import member
from turnlog.store import Store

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

_T = TypeVar("_T")


class _Log(History):
    MAPPING = ClaudeEntries()


class _Transcript(_Log):
    """What appending needs to know."""

    def forget(self) -> None:
        super().forget()
        self.count = 0  # Of entries.
        self.counts: dict[Mark, int] = {}  # What that count was after each event.
        self.places: dict[bytes, int] = {}  # By the digest of an entry that has a uuid.
        self.latest: dict[str, bytes] = {}  # By uuid, the digest of the latest entry that has it.
        self.name: Any = None  # The session id or the subpath, where the log's own id has only a digest of it.

    def take(self, event: Event) -> None:
        for entry in _Log.MAPPING.edit(event).add:
            if uuid := _uuid(entry):
                self.latest[uuid] = _digest(entry)
                self.places[self.latest[uuid]] = self.count
            self.count += 1
        self.counts[self.mark] = self.count
        if claude_ids.is_digest(self.id.rpartition(".")[2]):
            self.name = member(unpack(event), "name") or self.name


class _Acquaintance:
    """How much of a transcript one adapter has loaded or written."""

    def __init__(self, session_id: str) -> None:
        self.mark: Mark | None = None

    def missed(self, transcript: _Transcript, batch: list[Any]) -> int:
        """How many entries are neither known nor in the batch. Of a transcript begun again, none is known."""
        if self.mark is None:
            return 0
        known = transcript.counts.get(self.mark, 0)
        brought_along = {place for each in batch if (place := transcript.places.get(_digest(each), -1)) >= known}
        return transcript.count - known - len(brought_along)

    def report_missed(self, transcript: _Transcript, batch: list[Any]) -> None:
        """Raises only once: the SDK tries a batch three times, and would then drop it."""
        if missed := self.missed(transcript, batch):
            self.mark = None
            raise WriteConflictError(
                f"another writer has added {missed} entries that this one has not loaded, so nothing was written. "
                "Load the transcript, or append again to put the batch after them"
            )


class _Summary(_Log):
    """What listing needs to know. It is folded by the installed SDK and never stored, so it cannot go stale."""

    def forget(self) -> None:
        super().forget()
        self.folded: SessionSummaryEntry | None = None
        self.revision: str | None = None  # Of the log, when a listing last caught up with it.

    def take(self, event: Event) -> None:
        self.folded = fold_session_summary(
            self.folded, {"project_key": "", "session_id": ""}, list(_Log.MAPPING.edit(event).add)
        )


class TurnlogSessionStore:
    """Implements `claude_agent_sdk.SessionStore`, optional methods included. It holds no lock and needs no closing.

    Each key is a session of the store, and one with a subpath is a subagent of its main transcript.
    """

    def __init__(self, store: Store | AsyncStore) -> None:
        self._store = blocking(store)
        # By main transcript, while a call is under way: calls keep their order, yet no session waits for another.
        self._lanes: weakref.WeakValueDictionary[str, SerialQueue] = weakref.WeakValueDictionary()
        self._acquaintances = LruCache(_Acquaintance)
        self._summaries: dict[str, dict[str, _Summary]] = {}  # By project and id, as of the project's latest listing.

    @staticmethod
    def id_of(key: SessionKey) -> str:
        """The key's session in the store, for `Store.fork`, `turnlog show` and the like."""
        subpath = key.get("subpath")
        return _main_id(key) if subpath is None else claude_ids.id_of(key["project_key"], key["session_id"], subpath)

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Stores the entries as one event, but for those with a `uuid` that the transcript already has, unchanged."""
        if entries := require_objects(entries, "entries"):
            await self._in_order(key, partial(self._append, key.copy(), entries))

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        session_id = self.id_of(key)

        def load() -> list[SessionStoreEntry] | None:
            transcript = _Transcript.of(self._store, session_id)
            with transcript.mutex:
                events = transcript.read(self._store)
                self._acquaintances[session_id].mark = transcript.mark
            return [entry for event in events for entry in _Log.MAPPING.edit(event).add] or None

        return await self._in_order(key, load)

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        """Reads header lines only."""

        def listing() -> list[SessionStoreListEntry]:
            return [{"session_id": name, "mtime": _mtime(entry)} for name, entry in self._sessions(project_key)]

        return await self._after_earlier_calls(listing)

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        """Reads each of the project's logs once, and from then on only what has been added."""
        return await self._after_earlier_calls(partial(self._summarise, project_key))

    async def delete(self, key: SessionKey) -> None:
        await self._in_order(key, partial(self._delete, self.id_of(key)))

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        main_id = _main_id(key)
        return await self._in_order(key, lambda: [name for name, _ in self._named(main_id, self._children(main_id))])

    async def _in_order(self, key: SessionKey | SessionListSubkeysKey, call: Callable[[], _T]) -> _T:
        return await self._lanes.setdefault(_main_id(key), SerialQueue()).run(patient(call))

    async def _after_earlier_calls(self, call: Callable[[], _T]) -> _T:
        for lane in list(self._lanes.values()):
            await lane.run(lambda: None)
        return await SerialQueue().run(call)

    def _append(self, key: SessionKey, entries: list[Any]) -> None:
        transcript, subpath = _Transcript.of(self._store, self.id_of(key)), key.get("subpath")
        name = key["session_id"] if subpath is None else subpath
        known = self._acquaintances[transcript.id]
        pack({"entries": entries})  # Refuses what is not JSON, before anything is compared.

        def compose() -> dict[str, Any] | None:
            transcript.catch_up(self._store)
            data: dict[str, Any] = {"entries": list(_without_repeats(entries, transcript))}
            if data["entries"]:
                known.report_missed(transcript, entries)
            if transcript.name != name and claude_ids.is_digest(claude_ids.encode(name)):
                data["name"] = name
            return {"type": ENTRIES, "data": pack(data)} if data["entries"] else None

        as_subagent = {"parent_session": _main_id(key), "origin": "subagent", "delegation_depth": 1}
        with transcript.mutex:
            if written := transcript.append(self._store, compose, **({} if subpath is None else as_subagent)):
                known.mark = mark_of(written)
            elif known.mark and not known.missed(transcript, entries):
                known.mark = transcript.mark  # The batch was stored by an earlier try, whose answer was lost.

    def _delete(self, session_id: str) -> None:
        with suppress(*REFUSALS):  # A damaged transcript can be deleted, but not some other conversation.
            _Transcript.of(self._store, session_id).catch_up(self._store)
        if not self._store.exists():
            return
        try:
            self._store.delete(session_id)
        except SessionNotFoundError:  # Subpaths may have been written before their main transcript.
            for child in self._children(session_id):
                self._delete(child.id)

    def _summarise(self, project_key: str) -> list[SessionSummaryEntry]:
        known, kept = self._summaries.get(project_key, {}), {}
        found: list[SessionSummaryEntry] = []
        for name, entry in self._sessions(project_key):
            summary = kept[entry.id] = known.get(entry.id) or _Summary(entry.id)
            # One bad log must not hide the rest. It is still in `list_sessions`, and loading it says what is wrong.
            with summary.mutex, suppress(*REFUSALS, SessionExistsError):
                if summary.revision != entry.live.revision:
                    summary.catch_up(self._store)
                    summary.revision = entry.live.revision
                if summary.folded:
                    found.append(
                        {"session_id": name, "mtime": _mtime(entry), "data": copy.deepcopy(summary.folded["data"])}
                    )
        self._summaries[project_key] = kept
        return found

    def _sessions(self, project_key: str) -> Iterator[tuple[str, Entry]]:
        return self._named(claude_ids.id_of(project_key), self._store.backend.list() if self._store.exists() else ())

    def _children(self, session_id: str) -> Iterable[Entry]:
        return self._store.backend.children(session_id) if self._store.exists() else ()

    def _named(self, prefix: str, entries: Iterable[Entry]) -> Iterator[tuple[str, Entry]]:
        """The sessions whose id is the prefix and one more part, each with the text that this part stands for."""
        for entry in entries:
            start, _, part = entry.id.rpartition(".")
            if start == prefix:
                name = self._recorded_name(entry.id) if claude_ids.is_digest(part) else claude_ids.decode(part)
                if isinstance(name, str) and claude_ids.encode(name) == part:
                    yield name, entry

    def _recorded_name(self, session_id: str) -> Any:
        transcript = _Transcript.of(self._store, session_id)
        with transcript.mutex, suppress(*REFUSALS, SessionExistsError):
            transcript.catch_up(self._store)
        return transcript.name


def _main_id(key: SessionKey | SessionListSubkeysKey) -> str:
    return claude_ids.id_of(key["project_key"], key["session_id"])


def _mtime(entry: Entry) -> int:
    return int(entry.live.modified * 1000)


def _uuid(entry: dict[str, Any]) -> str | None:
    uuid = entry.get("uuid")
    return uuid if isinstance(uuid, str) else None


def _digest(entry: dict[str, Any]) -> bytes:
    """Equal for entries that are equal as JSON, whatever the order of their keys."""
    as_stored = json.loads(json.dumps(entry))  # Its keys are all text, and so can be sorted.
    return hashlib.sha256(json.dumps(as_stored, sort_keys=True).encode()).digest()


def _without_repeats(entries: list[Any], transcript: _Transcript) -> Iterator[Any]:
    """Leave out the entries that would add nothing. A changed entry is kept, since readers take a uuid's latest one."""
    keyed = [(entry, _uuid(entry), _digest(entry)) for entry in entries]
    final = {uuid: digest for _, uuid, digest in keyed}
    latest = {uuid: transcript.latest.get(uuid) for uuid in final if uuid}
    for entry, uuid, digest in keyed:
        if uuid:
            is_sent_again = digest in transcript.places and final[uuid] == latest[uuid]
            if is_sent_again or digest == latest[uuid]:
                continue
            latest[uuid] = digest
        yield entry
