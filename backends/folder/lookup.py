"""Finding the sessions of a folder and opening their logs, without a lock, while commits may be renaming files."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.entries import Found, choose, entry_without_log, flag_minority_encoding, has_log, look_at
from turnlog.backends.folder.labelfile import may_have
from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.logfile import CHANGED, LogFile, Revision
from turnlog.backends.folder.root import SessionsRoot
from turnlog.backends.folder.search import not_found, search_for
from turnlog.backends.folder.snapshot import MAX_ATTEMPTS, SEARCHES
from turnlog.backends.folder.stamps import UNKNOWN, FolderStamp, stamp_of
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry, StoredLog
from turnlog.format.errors import (
    BackendError,
    CorruptLogError,
    SessionNotFoundError,
    WriteConflictError,
    error_context,
)


class Lookup:
    """The reading side of a sessions folder, which its backend and that backend's abilities share."""

    def __init__(self, root: SessionsRoot) -> None:
        self.root = root

    def list(self) -> Sequence[Entry]:
        with self.errors(None, "list the sessions"):
            places, unreadable_projects = self.all_places()
            entries = [*self.entries_at(places), *unreadable_projects]
            if not entries:
                self.root.require_empty_store()
            return flag_minority_encoding(entries, self.root.compressed)

    def with_prefix(self, id_prefix: str) -> Sequence[Entry]:
        """The sessions whose ids begin like this. No other session's folder is looked into."""
        with self.errors(None, "list the sessions"):
            places, _ = self.all_places()
            if not places:
                self.root.require_store()
            return [*self.entries_at(place for place in places if layout.unescape_id(place[1]).startswith(id_prefix))]

    def stat(self, session_id: str) -> Entry:
        with self.errors(session_id, "look up the session"):
            return self._unreadable_folder(session_id) or self.find(session_id).entry

    def all_places(self) -> tuple[Collection[Place], Collection[Entry]]:
        """Every session folder, and an entry for each project that cannot be listed."""
        places: dict[Place, None] = {}
        unreadable: dict[str, Entry] = {}
        stamps: dict[str, FolderStamp] = {}
        for _ in range(SEARCHES):
            for project in self.root.projects():
                earlier, stamps[project] = stamps.get(project, UNKNOWN), stamp_of(os.path.join(self.root.path, project))
                if earlier.proves_unchanged(stamps[project]):
                    continue
                try:
                    places.update(dict.fromkeys(zip(repeat(project), self.root.folders_in(project))))
                except BackendError as error:
                    unreadable[project] = self._project_entry(project, error)
        return places, unreadable.values()

    def labelled(self, labels: Mapping[str, str]) -> Sequence[Entry] | None:
        """At least the sessions with these labels. Of the others, only the file of labels is opened."""
        with self.errors(None, "list the sessions"):
            places, _ = self.all_places()
            root = self.root.path
            names = {name for project, name in places if may_have(f"{root}{os.sep}{project}{os.sep}{name}", labels)}
            # By name, so that an id which is stored twice is seen to be. A listing judges a folder with no sessions.
            return [*self.entries_at(place for place in places if place[1] in names)] if places else None

    def entries_at(self, places: Iterable[Place]) -> Iterator[Entry]:
        """Describe the sessions in these folders, each id once."""
        by_id: defaultdict[str, list[Found]] = defaultdict(list)
        moved = set()
        for place in places:
            try:
                if entry := look_at(self.root, place):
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
                chosen = self.find(session_id)
                yield chosen.entry
                for entry, place in candidates:
                    if not has_log(entry) and place != chosen.place:
                        yield _under_its_path(entry, place)

    def find(self, session_id: str) -> Found:
        misses = 0
        for _ in range(MAX_ATTEMPTS):
            search = search_for(self.root, session_id)
            try:
                candidates = [Found(entry, place) for place in search.places if (entry := look_at(self.root, place))]
            except FileNotFoundError:  # It has just moved.
                continue
            if candidates:
                return choose(candidates)
            misses += 1
            if misses == SEARCHES:
                break
        raise not_found(self.root, search)

    def _unreadable_folder(self, name: str) -> Entry | None:
        """The entry that a listing gives under a path instead of an id: `PROJECT` or `PROJECT/FOLDER`."""
        project, separator, folder = name.partition("/")
        if not layout.is_project(project) or project not in self.root.projects():
            return None
        try:
            folders = self.root.folders_in(project)
        except BackendError as error:
            return None if separator else self._project_entry(project, error)
        if folder in folders and (entry := look_at(self.root, (project, folder))) and not has_log(entry):
            return _under_its_path(entry, (project, folder))
        return None

    def _project_entry(self, project: str, error: BackendError) -> Entry:
        return entry_without_log(project, os.path.join(self.root.location, project), error.reason)

    def reader(self, session_id: str, backup: str | None, after: str | None, until: str | None) -> LogReader:
        with self.errors(session_id, "read the log"):
            log, file = self.open(session_id, backup)
            with file:
                start = 0 if after is None else _offset_of(after, file)
                end = None if until is None else _offset_of(until, file)
                return file.reader(session_id, log.name, start, end)

    def open(self, session_id: str, backup: str | None) -> tuple[StoredLog, LogFile]:
        """Open the very file that a lookup finds, though a commit may be renaming files."""
        failure = "it keeps changing"
        for _ in range(MAX_ATTEMPTS):
            log = log_of(self.find(session_id).entry, backup)
            try:
                file = LogFile(log.location, layout.generation_of(log.name))
            except FileNotFoundError as error:
                failure = f"{error.strerror} ({log.location!r})"
                continue
            if is_file_of(log, file):
                return log, file
            file.close()
        raise BackendError(f"cannot read the log: {failure}")

    @contextmanager
    def errors(self, session_id: str | None, action: str) -> Iterator[None]:
        with error_context(session_id, self.root.location), osfiles.os_errors(action):
            yield


def is_file_of(log: StoredLog, file: LogFile) -> bool:
    """Whether this is the file that the record describes, and not one that has taken its name since."""
    return log.revision.startswith(f"{file.status.st_ino:x}.")


def _offset_of(position: str, file: LogFile) -> int:
    """The byte offset of a position or an earlier revision. Raises `WriteConflictError` if it is not of this log."""
    revision = Revision.parse(position)
    if not file.continues(revision):
        raise WriteConflictError(CHANGED)
    return revision.size


def log_of(entry: Entry, backup: str | None) -> StoredLog:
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
