"""Sessions in turnlog's own object layout."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from turnlog.backends.contract import Backend, Claim
from turnlog.backends.objects import layout
from turnlog.backends.objects.claim import ObjectClaim
from turnlog.backends.objects.files import Files, Listed
from turnlog.backends.objects.journal import Head, Journal
from turnlog.backends.objects.layout import Log, State
from turnlog.backends.objects.segments import SegmentReader, Segments
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry, ForkPoint, StoredLog
from turnlog.format.errors import (
    SessionExistsError,
    SessionNotFoundError,
    TurnlogError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import Header, inspect_header, malformed


class ObjectStore(Backend):
    """One whose marker has been seen and accepted."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.location = files.location

    def exists(self) -> bool:
        return True

    def list(self) -> Sequence[Entry]:
        def look(journal: tuple[str, Sequence[Listed]]) -> Entry | None:
            key, listing = journal
            head = Journal(self._files, key).head(listing=listing)
            return self._entry(key, head) if head.holds_session else None

        found = self._files.below(layout.JOURNALS)
        journals = [(key, [*listing]) for key, listing in groupby(found, lambda file: file.path.split("/")[1])]
        return [entry for entry in self._files.concurrently(look, journals) if entry]

    def stat(self, session_id: str) -> Entry:
        return self._entry(layout.key_of(session_id), self._existing(session_id), session_id)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        key, head = layout.key_of(session_id), self._existing(session_id)
        with error_context(session_id, self.location):
            log = head.state.live if backup is None else _named(head.state.backups, backup)
            if log is None:
                raise SessionNotFoundError(f"it has no backup {backup!r}")
            start = 0 if after is None else _offset_in(log, after)

        def look_again() -> Log:
            if current := _named(Journal(self._files, key).head().state.logs, log.name):
                return current
            raise WriteConflictError("another writer destroyed the log while it was being read")

        size = head.listed.size if head.listed and backup is None else None
        segments = Segments(self._files, key)
        return SegmentReader(session_id, segments, log, look_again=look_again, start=start, record_size=size)

    def read_tail(self, session_id: str, name: str) -> bytes:
        with error_context(session_id, self.location):
            segments = self._existing(session_id).state.tails.get(name)
            if segments is None:
                raise SessionNotFoundError(f"it has no saved tail {name!r}")
            return b"".join(map(Segments(self._files, layout.key_of(session_id)).read, segments))

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        with error_context(session_id, self.location):
            head = Journal(self._files, layout.key_of(session_id)).head()
            claim = ObjectClaim(self._files.for_writing(), session_id, head)
            if creating and head.holds_session:
                raise SessionExistsError("it exists already")
            if creating or head.holds_session:
                return claim
            if head.number and not head.is_witnessed:
                with suppress(TurnlogError):  # A delete was cut short before it had removed the data.
                    claim.delete()
            raise SessionNotFoundError("there is no such session")

    def close(self) -> None:
        self._files.close()

    def _existing(self, session_id: str) -> Head:
        with error_context(session_id, self.location):
            head = Journal(self._files, layout.key_of(session_id)).head()
            if not head.holds_session:
                raise SessionNotFoundError("there is no such session")
            return head

    def _entry(self, key: str, head: Head, session_id: str | None = None) -> Entry:
        size, modified = (head.listed.size, head.listed.modified) if head.listed else (0, 0.0)
        if head.record is None:
            where = self._files.locate(Journal(self._files, key).folder)
            unreadable = StoredLog("unreadable", None, where, size, modified, f"unreadable:{head.number}")
            return Entry(session_id or layout.id_of(key), malformed(str(head.fault)), unreadable)
        state, segments = head.state, Segments(self._files, key)
        assert state.live
        return Entry(
            id=layout.to_text(head.record.session_id),
            inspection=inspect_header(state.live.header_line),
            live=segments.describe(state.live, size),
            backups=tuple(map(segments.describe, state.backups)),
            tails=tuple(state.tails),
            fork=_fork_point(state),
            notes=state.notes,
        )


def _named(logs: Sequence[Log], name: str) -> Log | None:
    return next((log for log in logs if log.name == name), None)


def _offset_in(log: Log, revision: str) -> int:
    log_id, _, length = revision.partition(":")
    if log_id != log.id or not length.isdecimal() or int(length) > log.length:
        raise WriteConflictError("its log has been replaced since it was last read")
    return int(length)


def _fork_point(state: State) -> ForkPoint | None:
    if state.fork is None:
        return None
    parent, seed_length = state.fork
    return ForkPoint(None if parent is None else layout.to_text(parent), seed_length)
