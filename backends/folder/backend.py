"""A sessions folder as a `Backend`, and its optional abilities."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from turnlog.backends import osfiles
from turnlog.backends.contract import Backend, Checkpoints, Claim, Index, Labels, Monitor, SessionsFolder
from turnlog.backends.folder import checkpointfile, lastrow, layout
from turnlog.backends.folder.acquire import claim_existing, claim_new, purge
from turnlog.backends.folder.attachments import FolderAttachments
from turnlog.backends.folder.claim import FolderClaim
from turnlog.backends.folder.entries import has_log, look_at
from turnlog.backends.folder.labelfile import change_labels, labels_lock
from turnlog.backends.folder.logfile import LogFile
from turnlog.backends.folder.lookup import Lookup, is_file_of, log_of
from turnlog.backends.folder.merging import merge_copies
from turnlog.backends.folder.monitor import FolderMonitor
from turnlog.backends.folder.root import SessionsRoot
from turnlog.backends.folder.search import search_for
from turnlog.backends.folder.snapshot import MAX_ATTEMPTS
from turnlog.backends.folder.subagents import SubagentIndex
from turnlog.backends.reader import LogReader
from turnlog.backends.records import ActivityQuery, Entry
from turnlog.format.errors import (
    BackendError,
    ConfigError,
    SessionNotFoundError,
)
from turnlog.format.header import Header

logger = logging.getLogger(__name__)

_COMPRESSED = {"jsonl": False, "zstd": True, "file": None}


def open_folder(url: str, options: Mapping[str, Any]) -> Backend:
    """Open a `file://`, `jsonl://` or `zstd://` URL. The option `home` names the harness's home that it belongs to."""
    scheme, _, path = url.partition("://")
    if unknown := [name for name, value in options.items() if name != "home" or not isinstance(value, str)]:
        names = ", ".join(map(repr, unknown))
        raise ConfigError(f"a sessions folder takes no options but a path as 'home', so not {names}", location=path)
    root = SessionsRoot(path, _COMPRESSED[scheme], options.get("home"))
    return FolderBackend(root, SubagentIndex(root))


class FolderBackend(Backend):
    """The sessions in one folder."""

    def __init__(self, root: SessionsRoot, subagents: SubagentIndex) -> None:
        self.location = root.location
        self._root = root
        self._lookup = Lookup(root)
        self.labels = _Labels(root)
        self.checkpoints = _Checkpoints(root)
        self.index = _Index(root, subagents)
        self.attachments = FolderAttachments(self._lookup)
        self.folder = _Folder(root, subagents)

    def exists(self) -> bool:
        with self._lookup.errors(None, "look at the sessions folder"):
            return self._root.exists() and self._root.is_store()

    def list(self) -> Sequence[Entry]:
        return self._lookup.list()

    def stat(self, session_id: str) -> Entry:
        return self._lookup.stat(session_id)

    def read(self, session_id: str, *, backup: str | None = None, after: str | None = None) -> LogReader:
        return self._lookup.reader(session_id, backup, after, None)

    def read_tail(self, session_id: str, name: str) -> bytes:
        with self._lookup.errors(session_id, "read the saved tail"):
            for _ in range(MAX_ATTEMPTS):
                entry, place = self._lookup.find(session_id)
                if name not in entry.tails:
                    break
                with suppress(FileNotFoundError, KeyError):  # A commit has renamed the file or its folder.
                    return self._root.snapshot(place).read(layout.tail_file(name))
            raise SessionNotFoundError(f"it has no saved tail named {name!r}")

    def claim(self, session_id: str, *, creating: Header | None = None) -> Claim:
        if creating:
            with self._lookup.errors(session_id, "create the session"):
                return claim_new(self._root, session_id, creating)
        with self._lookup.errors(session_id, "open the session for writing"):
            return claim_existing(self._root, session_id)

    def purge(self, session_ids: Sequence[str], texts: Sequence[str]) -> None:
        with self._lookup.errors(None, "tidy up"):
            purge(self._root, texts)

    def close(self) -> None:
        """Do nothing: no file stays open between calls."""


class _Labels(Labels):
    def __init__(self, root: SessionsRoot) -> None:
        self._root, self._lookup = root, Lookup(root)

    def change(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        with self._lookup.errors(session_id, "change the labels"):
            for _ in range(MAX_ATTEMPTS):
                entry, place = self._lookup.find(session_id)
                log_of(entry, None)  # Refuses a folder that cannot be read.
                # If the session moves or goes before this is done, the search is repeated.
                with suppress(FileNotFoundError), labels_lock(self._root.path_of(place)):
                    snapshot = self._root.snapshot(place)
                    if snapshot.live and snapshot.is_current():
                        change_labels(snapshot, changes)
                        return
            raise BackendError("cannot change the labels: the session keeps moving")


class _Checkpoints(Checkpoints):
    def __init__(self, root: SessionsRoot) -> None:
        self._lookup = Lookup(root)

    def save(self, claim: Claim, at: str, last_active: int, checkpoint: bytes | None) -> None:
        assert isinstance(claim, FolderClaim)
        claim.save_checkpoint(at, last_active, checkpoint)

    def load(self, session_id: str) -> bytes | None:
        with self._lookup.errors(session_id, "read the checkpoint"):
            try:
                log, file = self._lookup.open(session_id, None)
            except SessionNotFoundError:
                return None
            with file:
                path = os.path.join(os.path.dirname(log.location), layout.CHECKPOINT_FILE)
                return checkpointfile.read_checkpoint(path, file)

    def read_range(self, session_id: str, after: str | None, until: str) -> LogReader:
        return self._lookup.reader(session_id, None, after, until)

    def last_row(self, entry: Entry) -> bytes | None:
        if entry.inspection.header is None:
            return None
        try:
            with LogFile(entry.live.location, layout.generation_of(entry.live.name)) as file:
                return lastrow.last_row(file) if is_file_of(entry.live, file) else None
        except OSError as error:  # The caller reads the log instead, which finds it if it has moved.
            logger.debug("cannot read the end of a log: %s", error)
            return None


class _Index(Index):
    def __init__(self, root: SessionsRoot, subagents: SubagentIndex) -> None:
        self._lookup, self._subagents = Lookup(root), subagents

    def children(self, session_id: str) -> Sequence[Entry]:
        with self._lookup.errors(session_id, "look for its subagents"):
            entries = self._lookup.entries_at(self._subagents.children(session_id))
            return [e for e in entries if e.inspection.header and e.inspection.header.subagent_of == session_id]

    def candidates(self, query: ActivityQuery) -> Sequence[Entry] | None:
        if query.id_prefix:
            return self._lookup.with_prefix(query.id_prefix)
        return self._lookup.labelled(query.labels) if query.labels else None

    def monitor(self) -> Monitor:
        return FolderMonitor(self._lookup)


class _Folder(SessionsFolder):
    def __init__(self, root: SessionsRoot, subagents: SubagentIndex) -> None:
        self._root, self._lookup, self._subagents = root, Lookup(root), subagents

    def create(self) -> None:
        with self._lookup.errors(None, "make the sessions folder"):
            if self._root.exists():
                self._root.encoding_of_new_sessions()  # Refuses a folder that takes no new session, before any work.
            else:
                osfiles.make_root(self._root.path)

    def with_known_locations(self, locations: Mapping[str, str]) -> Backend:
        return FolderBackend(self._root.for_job(locations), self._subagents)

    def copies(self, session_id: str) -> Sequence[Entry]:
        with self._lookup.errors(session_id, "look for its copies"):
            entries = (look_at(self._root, place) for place in search_for(self._root, session_id).places)
            return [entry for entry in entries if entry and has_log(entry)]

    def merge_copies(self, kept: Entry, others: Sequence[Entry]) -> None:
        with self._lookup.errors(kept.id, "merge its copies"):
            merge_copies(self._root, kept, others)

    def stray_logs(self) -> Sequence[str]:
        root = self._root
        with self._lookup.errors(None, "list the projects"):
            return sorted(
                os.path.join(root.location, project, name)
                for project in root.projects()
                for name in root.stray_logs_in(project)
            )

    def is_claimed(self, session_id: str) -> bool:
        with self._lookup.errors(session_id, "look at the session's lock"):
            folders = map(self._root.path_of, search_for(self._root, session_id).places)
            return any(osfiles.is_locked(os.path.join(folder, layout.LOCK_FILE)) for folder in folders)

    def cut_tail(self, claim: Claim, at: str) -> str:
        assert isinstance(claim, FolderClaim)
        return claim.cut_tail(at)

    def use_encoding(self, claim: Claim, encoding: str) -> None:
        assert isinstance(claim, FolderClaim)
        claim.use_encoding(encoding)
