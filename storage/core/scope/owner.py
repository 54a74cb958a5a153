"""Telling an owner's sessions from all others."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from turnlog.backends import ActivityQuery, Backend, Entry, Header, LogReader
from turnlog.format.errors import (
    BackendError,
    ConfigError,
    SessionExistsError,
    SessionNotFoundError,
    TurnlogError,
    WriteConflictError,
)

_REMEMBERED_IDS = 256


class Owner:
    """The sessions of a backend that have certain labels. Any other session looks exactly like a missing one."""

    def __init__(self, backend: Backend, labels: Mapping[str, str]) -> None:
        self.backend, self.labels = backend, labels
        self.latest: Entry | None = None  # The session that was last looked up.
        self._usable_ids: set[str] = set()  # Lately seen to be the owner's, or free.

    def has(self, labels: Mapping[str, str]) -> bool:
        """Whether a session with these labels is the owner's."""
        return self.labels.items() <= labels.items()

    def among(self, entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in entries if self.has(entry.labels)]

    def sessions(self) -> Sequence[Entry]:
        """All the owner's sessions. With an index, the cost does not grow with those of others."""
        index = self.backend.index
        found = index.candidates(ActivityQuery(labels=self.labels)) if index else None
        return self.among(self.backend.list() if found is None else found)

    def stat(self, session_id: str) -> Entry:
        try:
            entry = self.backend.stat(session_id)
        except SessionNotFoundError:
            self.note_usable(session_id)
            raise self._not_found(session_id) from None
        self.require(session_id, entry.labels)
        self.latest = entry
        return entry

    def require(self, session_id: str, labels: Mapping[str, str] | None = None) -> None:
        """Raise unless the session is the owner's. It is looked up unless the backend has just given its labels."""
        if labels is None:
            self.stat(session_id)
        elif self.has(labels):
            self.note_usable(session_id)
        else:
            self._usable_ids.discard(session_id)
            raise self._not_found(session_id)

    def require_usable(self, session_id: str) -> None:
        """Raise if the id is another owner's. It is for what may name a session that is still to be made."""
        if session_id not in self._usable_ids and self._is_anothers(session_id):
            raise self._not_found(session_id)

    def require_parent(self, header: Header | None) -> None:
        """Refuse a subagent of another owner's session, which would be copied and deleted along with that."""
        if header and header.subagent_of is not None:
            self.require_usable(header.subagent_of)

    def note_usable(self, session_id: str) -> None:
        if len(self._usable_ids) >= _REMEMBERED_IDS:
            self._usable_ids.clear()
        self._usable_ids.add(session_id)

    def checked(self, session_id: str, reader: LogReader) -> LogReader:
        """The reader, if its session is the owner's. That is asked after opening, since an id can change hands."""
        try:
            if reader.labels is not None:
                self.require(session_id, reader.labels)
            elif not _may_be_of(self.stat(session_id), reader):
                raise WriteConflictError("its log was replaced while it was being opened", hint="Read it again")
        except BaseException:
            reader.close()
            raise
        return reader

    @contextmanager
    def hiding_errors(self, session_id: str, *, creating: bool = False) -> Iterator[None]:
        """An error must not tell where another owner's session is, or that it is in use, changed or damaged."""
        try:
            yield
        except (ConfigError, BackendError):
            raise
        except TurnlogError:
            if not self._is_anothers(session_id):
                raise
            if creating:
                location = self.backend.location
                raise SessionExistsError(
                    "the id is taken", hint="Choose another", session_id=session_id, location=location
                ) from None
            raise self._not_found(session_id) from None

    def _is_anothers(self, session_id: str) -> bool:
        with suppress(SessionNotFoundError, ConfigError):  # The second means that the store is still to be made.
            return not self.has(self.backend.stat(session_id).labels)
        return False

    def _not_found(self, session_id: str) -> SessionNotFoundError:
        return SessionNotFoundError("there is no such session", session_id=session_id, location=self.backend.location)


def _may_be_of(entry: Entry, reader: LogReader) -> bool:
    """Whether the log that was opened is one of this session's, and not of one that had the id just before."""
    revisions = {log.revision for log in (entry.live, *entry.backups)}
    return reader.header == entry.inspection.header or reader.log.revision in revisions
