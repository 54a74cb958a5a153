"""A sessions folder as a backend: listing, lookup, reading and taking the lock."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from msgspec.structs import replace

from turnlog.backends import osfiles
from turnlog.backends.contract import Backend, Claim
from turnlog.backends.folder import layout
from turnlog.backends.folder.claiming import claim_existing, claim_new
from turnlog.backends.folder.contents import MOST_LOOKS, Contents, look_at, other_encoding, unreadable_folder
from turnlog.backends.folder.logfile import CHANGED, LogFile, Revision
from turnlog.backends.folder.tree import SEARCHES, Place, Tree, doubled, subfolders
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry, StoredLog
from turnlog.format.errors import (
    BackendError,
    SessionNotFoundError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import Header


class FolderBackend(Backend):
    def __init__(self, root: str, compressed: bool | None) -> None:
        self.location = root
        self._tree = Tree(root, compressed)

    def exists(self) -> bool:
        with self._errors(None, "look at the sessions folder"):
            return self._tree.exists() and self._tree.is_store()

    def create(self) -> None:
        with self._errors(None, "make the sessions folder"):
            if self._tree.exists():
                self._tree.encoding_to_write()  # So that a folder which takes no writes is refused before any work.
            else:
                osfiles.make_root(self.location)

    def list(self) -> Sequence[Entry]:
        with self._errors(None, "list the sessions"):
            entries: dict[str, Entry] = {}
            unsure = set()  # Doubled, or being moved.
            for place in self._places(entries):
                try:
                    entry = look_at(self.location, *place, self._tree.compressed)
                except FileNotFoundError:
                    unsure.add(layout.unescape_id(place[1]))
                    continue
                if entry and entries.setdefault(entry.id, entry) is not entry:
                    unsure.add(entry.id)
            for session_id in unsure:
                entries.pop(session_id, None)
                with suppress(SessionNotFoundError):
                    entries[session_id] = self._find(session_id)
            if not entries:
                self._tree.require_store()
            found = [*entries.values()]
            return with_minority_flagged(found) if self._tree.compressed is None else found

    def stat(self, session_id: str) -> Entry:
        with self._errors(session_id, "look up the session"):
            return self._find(session_id)

    def with_known_locations(self, locations: Mapping[str, str]) -> Self:
        view = copy.copy(self)
        view._tree = copy.copy(self._tree)
        view._tree.listed_logs = locations
        return view

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        with self._errors(session_id, "read the log"):
            log, file = self._open(session_id, backup)
            with file:
                if after is None:
                    return file.reader(session_id, log.name)
                if not file.continues(earlier := Revision.parse(after)):
                    raise WriteConflictError(CHANGED)
                return file.reader(session_id, log.name, earlier.size)

    def is_claimed(self, session_id: str) -> bool:
        with self._errors(session_id, "look at the session's lock"):
            folders = map(self._tree.path, self._tree.folders_for(session_id))
            return any(osfiles.is_locked(os.path.join(folder, layout.LOCK_FILE)) for folder in folders)

    def read_tail(self, session_id: str, name: str) -> bytes:
        with self._errors(session_id, "read the saved tail"):
            for _ in range(MOST_LOOKS):
                entry = self._find(session_id)
                if name not in entry.tails:
                    break
                with suppress(FileNotFoundError, KeyError):  # A commit has renamed it or its folder.
                    return Contents(os.path.dirname(entry.live.location), None).read(layout.tail_file(name))
            raise SessionNotFoundError(f"it has no saved tail named {name!r}")

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        with self._errors(session_id, "create the session" if creating else "open the session for writing"):
            return claim_new(self._tree, session_id, creating) if creating else claim_existing(self._tree, session_id)

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _places(self, unreadable: dict[str, Entry]) -> Sequence[Place]:
        places: dict[Place, None] = {}
        for _ in range(SEARCHES):
            for project in self._tree.projects():
                path = os.path.join(self.location, project)
                try:
                    places.update(dict.fromkeys((project, name) for name in subfolders(path)))
                except FileNotFoundError:
                    pass
                except OSError as error:
                    # Sessions may be hidden in there, unless it is something like lost+found.
                    if layout.is_project(project):
                        unreadable[project] = unreadable_folder(project, path, error)
        return [*places]

    def _find(self, session_id: str) -> Entry:
        misses = 0
        for _ in range(MOST_LOOKS):
            try:
                looks = [
                    look_at(self.location, *place, self._tree.compressed)
                    for place in self._tree.folders_for(session_id)
                ]
            except FileNotFoundError:
                continue
            entries = sorted(filter(None, looks), key=lambda entry: (bool(entry.misplaced), entry.live.location))
            if len(entries) > 1:
                reason = doubled(os.path.dirname(entry.live.location) for entry in entries)
                return replace(entries[0], misplaced=reason, is_movable=False, is_doubled=True)
            if entries:
                return entries[0]
            if (misses := misses + 1) == SEARCHES:
                break
        raise self._tree.not_found()

    def _open(self, session_id: str, backup: str | None) -> tuple[StoredLog, LogFile]:
        """Opens the very file that the lookup found, though a commit may be renaming files."""
        failure = "it keeps changing"
        for _ in range(MOST_LOOKS):
            entry = self._find(session_id)
            log = entry.live if backup is None else next((log for log in entry.backups if log.name == backup), None)
            if log is None:
                raise SessionNotFoundError(f"it has no backup named {backup!r}")
            if not log.name:
                raise BackendError(str(entry.inspection.reason))
            try:
                file = LogFile(log.location, layout.generation_of(log.name))
            except FileNotFoundError as error:
                failure = f"{error.strerror} ({log.location!r})"
                continue
            if log.revision.startswith(f"{file.status.st_ino:x}."):
                return log, file
            file.close()
        raise BackendError(f"cannot read the log: {failure}")

    @contextmanager
    def _errors(self, session_id: str | None, action: str) -> Iterator[None]:
        with error_context(session_id, self.location), osfiles.os_errors(action):
            yield


def with_minority_flagged(entries: list[Entry]) -> list[Entry]:
    """A folder opened without naming an encoding has that of most of its sessions."""
    plain = [entry.live.name.endswith(".jsonl") for entry in entries]
    is_plain = 2 * sum(plain) > len(plain)
    return [
        entry
        if its_plain == is_plain or entry.misplaced or not entry.live.name
        else replace(entry, misplaced=other_encoding(compressed=is_plain))
        for entry, its_plain in zip(entries, plain, strict=True)
    ]
