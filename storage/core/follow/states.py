"""Getting the `LogState` of a session at the least cost: from memory, from its checkpoint, or by reading it all."""

import logging
import threading
from collections import OrderedDict

from turnlog.backends import Entry
from turnlog.core.follow.state import LogState
from turnlog.core.read import SessionReader
from turnlog.format.errors import REFUSALS, BackendError, WriteConflictError
from turnlog.format.header import CURRENT_VERSION

logger = logging.getLogger(__name__)

# A server sees sessions without end. One that has dropped out of memory costs the loading of its checkpoint.
REMEMBERED_SESSIONS = 4096


class LogStates:
    """Lends out the states of one store's sessions. Whoever takes one has it alone, until they give it back."""

    def __init__(self, sessions: SessionReader) -> None:
        self.sessions = sessions
        self._remembered: OrderedDict[str, LogState] = OrderedDict()
        self._mutex = threading.Lock()

    def take(self, entry: Entry) -> LogState:
        """The state at the log's end, even if that takes a full read."""
        return self.take_if_cheap(entry) or read_through(self.sessions, entry)

    def take_if_cheap(self, entry: Entry) -> LogState | None:
        """The state at the log's end, or None if it would take a full read."""
        state = self.take_remembered(entry.id)
        if state and state.stored_header == entry.inspection.header and catch_up(state, entry.live.revision):
            return state
        return load_checkpoint(self.sessions, entry)

    def remembers(self, session_id: str) -> bool:
        """Whether a state of that session is in memory, however old."""
        return session_id in self._remembered

    def take_remembered(self, session_id: str) -> LogState | None:
        """The state as it was given back. The log may have changed since."""
        with self._mutex:
            return self._remembered.pop(session_id, None)

    def give_back(self, state: LogState) -> None:
        """Keep a state for the next caller. One that has raised an error must not come back."""
        if state.is_appendable:
            state.nearby_lines.clear()
            with self._mutex:
                self._remembered[state.id] = state
                self._remembered.move_to_end(state.id)
                if len(self._remembered) > REMEMBERED_SESSIONS:
                    self._remembered.popitem(last=False)


def read_through(sessions: SessionReader, entry: Entry) -> LogState:
    """The state at the log's end, from checking every row."""
    state = LogState(sessions, entry.inspection.require())
    state.catch_up()
    return state


def load_checkpoint(sessions: SessionReader, entry: Entry) -> LogState | None:
    """The state at the log's end, from the stored checkpoint and the rows after it. None if there is none that fits."""
    header = entry.inspection.require()
    if header.version != CURRENT_VERSION:
        return None
    try:
        stored = sessions.backend.read_checkpoint(entry.id)
        state = LogState.from_checkpoint(sessions, header, stored, is_stored=True) if stored else None
    except (BackendError, WriteConflictError, *REFUSALS) as error:
        logger.debug("the checkpoint of session %r cannot be used: %s", entry.id, type(error).__name__)
        return None
    return state if state and catch_up(state, entry.live.revision) else None


def catch_up(state: LogState, revision: str | None = None) -> bool:
    """Bring a state to the log's end, which is at `revision` if the caller has just looked. False if it does not fit.

    A refusal also counts as not fitting, so that it is always a full read which reports one.
    """
    length, before = state.next_seq, state.revision
    if revision == before:
        return True
    try:
        state.catch_up()
    except (WriteConflictError, *REFUSALS) as error:
        logger.debug("session %r does not go on from what was known of it: %s", state.id, type(error).__name__)
        return False
    # A file with a new revision and no new rows may have been edited in place.
    return state.next_seq > length or state.revision == before or not state.is_appendable
