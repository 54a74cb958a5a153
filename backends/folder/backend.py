"""A sessions folder as a `Backend`: listing, lookup, reading and taking the lock."""

import copy
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from turnlog.backends import osfiles
from turnlog.backends.contract import Backend, Claim
from turnlog.backends.folder import checkpointfile, lastrow, layout
from turnlog.backends.folder.acquire import claim_existing, claim_new
from turnlog.backends.folder.attachments import FolderAttachments
from turnlog.backends.folder.entries import Found, choose, entry_without_log, flag_minority_encoding, has_log, look_at
from turnlog.backends.folder.labelfile import change_labels, labels_lock
from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.logfile import CHANGED, LogFile, Revision
from turnlog.backends.folder.root import SEARCHES, SessionsRoot
from turnlog.backends.folder.snapshot import MAX_ATTEMPTS
from turnlog.backends.folder.subagents import SubagentIndex
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry, StoredLog
from turnlog.format.errors import (
    BackendError,
    CorruptLogError,
    SessionNotFoundError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import Header

logger = logging.getLogger(__name__)


class FolderBackend(Backend):
    """The sessions in one folder. `compressed` is the encoding to use, or None for whichever the folder holds."""

    is_sessions_folder = True

    def __init__(self, path: str, compressed: bool | None) -> None:
        self.location = path
        self._root = SessionsRoot(path, compressed)
        self._subagents = SubagentIndex(self._root)

    def __repr__(self) -> str:
        return f"FolderBackend({self.location!r})"

    def exists(self) -> bool:
        with self._errors(None, "look at the sessions folder"):
            return self._root.exists() and self._root.is_store()

    def create(self) -> None:
        with self._errors(None, "make the sessions folder"):
            if self._root.exists():
                self._root.encoding_of_new_sessions()  # Refuses a folder that takes no new session, before any work.
            else:
                osfiles.make_root(self._root.path)

    def list(self) -> Sequence[Entry]:
        with self._errors(None, "list the sessions"):
            places, unreadable_projects = self._all_places()
            entries = [*self._entries_at(places), *unreadable_projects]
            if not entries:
                self._root.require_store()
            return flag_minority_encoding(entries, self._root.compressed)

    def stat(self, session_id: str) -> Entry:
        with self._errors(session_id, "look up the session"):
            return self._unreadable_folder(session_id) or self._find(session_id).entry

    def children(self, session_id: str) -> Sequence[Entry]:
        with self._errors(session_id, "look for its subagents"):
            entries = self._entries_at(self._subagents.children(session_id))
            return [e for e in entries if e.inspection.header and e.inspection.header.subagent_of == session_id]

    def with_known_locations(self, locations: Mapping[str, str]) -> Self:
        view = copy.copy(self)
        view._root = self._root.for_job(locations)
        return view

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        return self._reader(session_id, backup, after, None)

    def read_range(self, session_id: str, after: str | None, until: str) -> LogReader:
        return self._reader(session_id, None, after, until)

    def last_row(self, entry: Entry) -> bytes | None:
        if entry.inspection.header is None:
            return None
        try:
            with LogFile(entry.live.location, layout.generation_of(entry.live.name)) as file:
                return lastrow.last_row(file) if _is_file_of(entry.live, file) else None
        except OSError as error:  # The caller reads the log instead, which finds it if it has moved.
            logger.debug("cannot read the end of a log: %s", error)
            return None

    def read_checkpoint(self, session_id: str) -> bytes | None:
        with self._errors(session_id, "read the checkpoint"):
            try:
                log, file = self._open(session_id, None)
            except SessionNotFoundError:
                return None
            with file:
                path = os.path.join(os.path.dirname(log.location), layout.CHECKPOINT_FILE)
                return checkpointfile.read_checkpoint(path, file)

    def label(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        with self._errors(session_id, "change the labels"):
            for _ in range(MAX_ATTEMPTS):
                entry, place = self._find(session_id)
                _log_of(entry, None)  # Refuses a folder that cannot be read.
                # If the session moves or goes before this is done, the search is repeated.
                with suppress(FileNotFoundError), labels_lock(self._root.path_of(place)):
                    snapshot = self._root.snapshot(place)
                    if snapshot.live and snapshot.is_current():
                        change_labels(snapshot, changes)
                        return
            raise BackendError("cannot change the labels: the session keeps moving")

    def attachments(self) -> FolderAttachments:
        return FolderAttachments(self._root.path, self.list)

    def stray_logs(self) -> Sequence[str]:
        strays = []
        with self._errors(None, "list the projects"):
            for project in self._root.projects():
                # The listing reports a project that cannot be read.
                with suppress(OSError), os.scandir(os.path.join(self.location, project)) as found:
                    strays += [it.path for it in found if it.name.endswith((".jsonl", ".jsonl.zstd")) and it.is_file()]
        return sorted(strays)

    def is_claimed(self, session_id: str) -> bool:
        with self._errors(session_id, "look at the session's lock"):
            folders = map(self._root.path_of, self._root.search(session_id).places)
            return any(osfiles.is_locked(os.path.join(folder, layout.LOCK_FILE)) for folder in folders)

    def read_tail(self, session_id: str, name: str) -> bytes:
        with self._errors(session_id, "read the saved tail"):
            for _ in range(MAX_ATTEMPTS):
                entry, place = self._find(session_id)
                if name not in entry.tails:
                    break
                with suppress(FileNotFoundError, KeyError):  # A commit has renamed the file or its folder.
                    return self._root.snapshot(place).read(layout.tail_file(name))
            raise SessionNotFoundError(f"it has no saved tail named {name!r}")

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        if creating:
            with self._errors(session_id, "create the session"):
                return claim_new(self._root, session_id, creating)
        with self._errors(session_id, "open the session for writing"):
            return claim_existing(self._root, session_id)

    def close(self) -> None:
        """Do nothing: no file stays open between calls."""

    def _all_places(self) -> tuple[Iterable[Place], Iterable[Entry]]:
        """Every session folder, and an entry for each project that cannot be listed."""
        places: dict[Place, None] = {}
        unreadable: dict[str, Entry] = {}
        for _ in range(SEARCHES):
            for project in self._root.projects():
                try:
                    places.update(dict.fromkeys((project, name) for name in self._root.folders_in(project)))
                except BackendError as error:
                    unreadable[project] = self._project_entry(project, error)
        return places, unreadable.values()

    def _entries_at(self, places: Iterable[Place]) -> Iterator[Entry]:
        """Describe the sessions in these folders, each id once."""
        by_id: defaultdict[str, list[Found]] = defaultdict(list)
        moved = set()
        for place in places:
            try:
                if entry := look_at(self._root, place):
                    by_id[entry.id].append(Found(entry, place))
            except FileNotFoundError:
                moved.add(layout.unescape_id(place[1]))
        for session_id in [*by_id, *moved.difference(by_id)]:
            candidates = by_id[session_id]
            if len(candidates) == 1 and session_id not in moved:
                yield candidates[0].entry
                continue
            # It is stored twice, or has been met twice, or has moved. A search tells which.
            with suppress(SessionNotFoundError, BackendError):  # It has been deleted meanwhile.
                chosen = self._find(session_id)
                yield chosen.entry
                for entry, place in candidates:
                    if not has_log(entry) and place != chosen.place:
                        yield _under_its_path(entry, place)

    def _find(self, session_id: str) -> Found:
        misses = 0
        for _ in range(MAX_ATTEMPTS):
            search = self._root.search(session_id)
            try:
                candidates = [Found(entry, place) for place in search.places if (entry := look_at(self._root, place))]
            except FileNotFoundError:  # It has just moved.
                continue
            if candidates:
                return choose(candidates)
            misses += 1
            if misses == SEARCHES:
                break
        raise self._root.not_found(search)

    def _unreadable_folder(self, name: str) -> Entry | None:
        """The entry that a listing gives under a path instead of an id: `PROJECT` or `PROJECT/FOLDER`."""
        project, separator, folder = name.partition("/")
        if not layout.is_project(project) or project not in self._root.projects():
            return None
        try:
            folders = self._root.folders_in(project)
        except BackendError as error:
            return None if separator else self._project_entry(project, error)
        if folder in folders and (entry := look_at(self._root, (project, folder))) and not has_log(entry):
            return _under_its_path(entry, (project, folder))
        return None

    def _project_entry(self, project: str, error: BackendError) -> Entry:
        return entry_without_log(project, os.path.join(self.location, project), error.reason)

    def _reader(self, session_id: str, backup: str | None, after: str | None, until: str | None) -> LogReader:
        with self._errors(session_id, "read the log"):
            log, file = self._open(session_id, backup)
            with file:
                start = 0 if after is None else _offset_of(after, file)
                end = None if until is None else _offset_of(until, file)
                return file.reader(session_id, log.name, start, end)

    def _open(self, session_id: str, backup: str | None) -> tuple[StoredLog, LogFile]:
        """Open the very file that a lookup finds, though a commit may be renaming files."""
        failure = "it keeps changing"
        for _ in range(MAX_ATTEMPTS):
            log = _log_of(self._find(session_id).entry, backup)
            try:
                file = LogFile(log.location, layout.generation_of(log.name))
            except FileNotFoundError as error:
                failure = f"{error.strerror} ({log.location!r})"
                continue
            if _is_file_of(log, file):
                return log, file
            file.close()
        raise BackendError(f"cannot read the log: {failure}")

    @contextmanager
    def _errors(self, session_id: str | None, action: str) -> Iterator[None]:
        with error_context(session_id, self.location), osfiles.os_errors(action):
            yield


def _is_file_of(log: StoredLog, file: LogFile) -> bool:
    """Whether this is the file that the record describes, and not one that has taken its name since."""
    return log.revision.startswith(f"{file.status.st_ino:x}.")


def _offset_of(position: str, file: LogFile) -> int:
    """The byte offset of a position or an earlier revision. Raises `WriteConflictError` if it is not of this log."""
    revision = Revision.parse(position)
    if not file.continues(revision):
        raise WriteConflictError(CHANGED)
    return revision.size


def _log_of(entry: Entry, backup: str | None) -> StoredLog:
    """The live log, or the backup of that name."""
    if backup is not None:
        for log in entry.backups:
            if log.name == backup:
                return log
        raise SessionNotFoundError(f"it has no backup named {backup!r}")
    if has_log(entry):
        return entry.live
    # A folder whose backups can be seen is readable, so it is the session that is damaged and not the disk.
    raise (CorruptLogError if entry.backups else BackendError)(str(entry.inspection.reason))


def _under_its_path(entry: Entry, place: Place) -> Entry:
    """The entry for a folder without a log whose id another folder has. It must not hide that session."""
    reason = (
        f"the session {entry.id!r} is in another project, but this folder is named for it too and has no log that can "
        "be read. Look into it, and move it out of the sessions folder"
    )
    return entry_without_log("/".join(place), entry.live.location, reason)
