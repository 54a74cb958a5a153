"""Getting the `LogState` of a session at the least cost: from memory, from its checkpoint, or by reading it all."""

import copy
import logging
import threading
import weakref
from collections import OrderedDict
from typing import Protocol

from turnlog.backends import Entry
from turnlog.core.attachments.cache import ImageCache
from turnlog.core.follow.snapshot import Snapshot, decode_checkpoint
from turnlog.core.follow.state import LogState
from turnlog.core.read import SessionReader
from turnlog.core.view import scope_of
from turnlog.format.errors import REFUSALS, BackendError, WriteConflictError
from turnlog.format.header import CURRENT_VERSION

logger = logging.getLogger(__name__)

# A server sees sessions without end. One that has dropped out of memory costs the loading of its checkpoint.
REMEMBERED_SESSIONS = 4096


class OpenWriter(Protocol):
    """What readers need of a `LogWriter` in their own store."""

    def state_for_reader(self) -> LogState | None: ...


class StateCache:
    """Keeps a snapshot of each session that a store has used lately. Every caller gets a state of its own."""

    def __init__(self, sessions: SessionReader) -> None:
        self.sessions = sessions
        self.writers: weakref.WeakValueDictionary[str, OpenWriter] = weakref.WeakValueDictionary()  # By session id.
        self._snapshots: OrderedDict[tuple[object, str], Snapshot] = OrderedDict()  # By scope and session id.
        self._scope = frozenset(scope_of(sessions.backend).items())
        self.images = ImageCache().over(self._scope)
        self._mutex = threading.Lock()

    def over(self, sessions: SessionReader) -> "StateCache":
        """The cache of a scoped store. It shares this one's room, but sees only what its own scope has kept."""
        scoped = copy.copy(self)
        scoped.sessions, scoped.writers = sessions, weakref.WeakValueDictionary()
        scoped._scope = frozenset(scope_of(sessions.backend).items())
        scoped.images = self.images.over(scoped._scope)
        return scoped

    def at_end(self, entry: Entry) -> LogState:
        """The state at the log's end, even if that takes a full read."""
        return self.at_end_if_cheap(entry) or self.keep(read_through(self.sessions, entry))

    def at_end_if_cheap(self, entry: Entry) -> LogState | None:
        """The state at the log's end, or None if it would take a full read."""
        state = _caught_up(self.sessions, self.get(entry.id), entry) or load_checkpoint(self.sessions, entry)
        return state and self.keep(state)

    def get(self, session_id: str) -> Snapshot | None:
        """The latest snapshot that was kept. The log may have changed since."""
        return self._snapshots.get((self._scope, session_id))

    def keep(self, state: LogState) -> LogState:
        """Keep a snapshot of the state in place of the session's last one, and return the state."""
        snapshot = state.snapshot() if state.is_appendable else None
        key = self._scope, state.id
        with self._mutex:
            if snapshot is None:
                self._snapshots.pop(key, None)
                return state
            self._snapshots[key] = snapshot
            self._snapshots.move_to_end(key)
            if len(self._snapshots) > REMEMBERED_SESSIONS:
                self._snapshots.popitem(last=False)
        return state


def read_through(sessions: SessionReader, entry: Entry) -> LogState:
    """The state at the log's end, from checking every row."""
    state = LogState(sessions, entry.inspection.require())
    state.catch_up()
    return state


def load_checkpoint(sessions: SessionReader, entry: Entry) -> LogState | None:
    """The state at the log's end, from the stored checkpoint and the rows after it. None if there is none that fits."""
    header, checkpoints = entry.inspection.require(), sessions.backend.checkpoints
    try:
        stored = checkpoints.load(entry.id) if checkpoints and header.version == CURRENT_VERSION else None
    except (BackendError, *REFUSALS) as error:
        logger.debug("the checkpoint of session %r cannot be read: %s", entry.id, type(error).__name__)
        return None
    return _caught_up(sessions, decode_checkpoint(stored, header, sessions.event_types), entry) if stored else None


def _caught_up(sessions: SessionReader, snapshot: Snapshot | None, entry: Entry) -> LogState | None:
    """The state at the log's end, from a snapshot and the rows after it. None if the log does not go on from there.

    A refusal also gives None, so that it is always a full read which reports one.
    """
    if snapshot is None or snapshot.header != entry.inspection.header:
        return None
    try:
        state = LogState.restore(sessions, snapshot)
        if snapshot.revision != entry.live.revision:
            state.catch_up()
    except (WriteConflictError, *REFUSALS) as error:
        logger.debug("session %r does not go on from what was known of it: %s", entry.id, type(error).__name__)
        return None
    # A file with a new revision and no new rows may have been edited in place.
    is_suspect = state.next_seq == snapshot.length and state.revision != snapshot.revision and state.is_appendable
    return None if is_suspect else state
