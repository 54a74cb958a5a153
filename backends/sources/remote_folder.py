"""A harness's sessions folder on an fsspec filesystem, read by the rules of a local one and never written."""

import hashlib
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from turnlog.backends.attachments import CHUNK_BYTES, Attachments, not_stored
from turnlog.backends.filereader import FileReader, inspect_file
from turnlog.backends.folder import layout
from turnlog.backends.folder.attachments import content_paths
from turnlog.backends.folder.entries import Found, choose, entry_of, entry_without_log, flag_minority_encoding, has_log
from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.snapshot import DAMAGED, Snapshot
from turnlog.backends.objects.files import FileInfo, Files
from turnlog.backends.objects.ranges import CHANGED
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Entry, StoredLog
from turnlog.backends.sources.base import ReadOnlyBackend
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import (
    BackendError,
    ConfigError,
    CorruptLogError,
    SessionNotFoundError,
    TurnlogError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import Inspection

_MAX_ATTEMPTS = 3


class _Snapshot(Snapshot):
    """A session folder as a listing showed it."""

    def __init__(self, source: Files, place: Place, listing: Sequence[FileInfo]) -> None:
        self._source = source
        self._listed = {found.name: found for found in listing if not found.is_folder}
        super().__init__(source.locate("/".join(place)), place, self._listed, None)

    def path_of(self, name: str) -> str:
        return self._source.locate(self._file(name).path)

    def read(self, name: str) -> bytes:
        if (content := self._source.get(self._file(name).path)) is None:
            raise WriteConflictError(CHANGED)
        return content

    def metadata(self, name: str) -> bytes:
        with suppress(CorruptLogError):
            return super().metadata(name)
        return DAMAGED

    def describe(self, name: str) -> tuple[StoredLog, Inspection]:
        with closing(self._source.open(found := self._file(name))) as file:
            return self.stored(name), inspect_file(file, found.size, compressed=layout.generation_of(name).compressed)

    def stored(self, name: str) -> StoredLog:
        found = self._file(name)
        revision = f"{found.size}:{hashlib.sha256(ascii((found.path, found.tag)).encode()).hexdigest()[:16]}"
        version = layout.generation_of(name).version
        return StoredLog(name, version, self.path_of(name), found.size, found.modified, revision)

    def reader(self, session_id: str, name: str, after: str | None) -> LogReader:
        log, compressed = self.stored(name), layout.generation_of(name).compressed
        # Such files are replaced whole, so nothing short of reading one shows that it has only grown.
        if after not in (None, log.revision):
            raise WriteConflictError(CHANGED)
        file = self._source.open(self._file(name))
        return FileReader(session_id, log, file, compressed=compressed, start=log.size if after else 0)

    def entry(self) -> Entry | None:
        return entry_of(self, self._source.location, None)

    def _file(self, name: str) -> FileInfo:
        return self._listed[self.files[name]]


class _Survey(NamedTuple):
    """What a listing of the whole folder found."""

    sessions: dict[str, dict[Place, Sequence[FileInfo]]]  # By id, the files in each folder that is named for it.
    unreadable: list[Entry]  # What may hold a session, but cannot be read as one.


class _FolderAttachments(Attachments):
    """The attachments of a sessions folder, in the harness's layout below `folder`."""

    def __init__(self, files: Files, folder: str) -> None:
        self.files, self._folder = files, folder

    def read(self, ref: AttachmentRef) -> Generator[bytes, None, None]:
        *folders, name = self._folder, *content_paths(ref)[-1]
        try:
            listing = self.files.children("/".join(folders))
        except ConfigError as error:  # Credentials for the sessions alone are no reason to stop a whole job.
            raise BackendError(f"cannot read {ref}: {error.finding}", hint=error.hint) from None
        found = next((found for found in listing if found.name == name and not found.is_folder), None)
        if found is None:
            raise not_stored(ref)
        with closing(self.files.open(found)) as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")


class RemoteSessionsFolder(ReadOnlyBackend):
    """A read-only view of a sessions folder in an archive, a bucket or any other fsspec filesystem."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.location = files.location
        # Where the last listing met each session. Those folders are always looked at afresh; this only spares a job
        # over the whole store one request a project for every session.
        self._places: dict[str, Sequence[Place]] = {}
        home = files.parent_if_named(layout.SESSIONS_IN_HOME)
        folder = layout.ATTACHMENTS_BESIDE if home else layout.ATTACHMENTS_INSIDE
        self.attachments = self._attachments = _FolderAttachments(home or files, folder)

    def exists(self) -> bool:
        return bool(self._places or any(self._survey()))

    def list(self) -> Sequence[Entry]:
        def describe(session_id: str) -> Entry | None:
            folders = survey.sessions[session_id]
            with suppress(SessionNotFoundError):
                try:
                    return _choose([_Snapshot(self._files, place, listing) for place, listing in folders.items()])[0]
                except WriteConflictError:  # A file has changed since the listing.
                    return self.stat(session_id)
            return None

        survey = self._survey()
        if not survey.sessions and not survey.unreadable:
            raise self._no_store()
        entries = [entry for entry in self._files.concurrently(describe, [*survey.sessions]) if entry]
        return [*flag_minority_encoding(entries), *survey.unreadable]

    def stat(self, session_id: str) -> Entry:
        return self._find(session_id)[0]

    def read_live(self, session_id: str, after: str | None) -> LogReader:
        entry, snapshot = self._find(session_id)
        if not has_log(entry):
            raise CorruptLogError(str(entry.inspection.reason))
        return snapshot.reader(session_id, entry.live.name, after)

    def read_backup(self, session_id: str, name: str, after: str | None) -> LogReader:
        entry, snapshot = self._find(session_id)
        if name not in (log.name for log in entry.backups):
            return super().read_backup(session_id, name, after)
        return snapshot.reader(session_id, name, after)

    def read_tail(self, session_id: str, name: str) -> bytes:
        entry, snapshot = self._find(session_id)
        if name not in entry.tails:
            return super().read_tail(session_id, name)
        with error_context(session_id, self.location):
            return snapshot.read(layout.tail_file(name))

    def refusal(self) -> ConfigError:
        return ConfigError(
            "it holds files that turnlog did not put there, such as a harness's sessions folder, and so is read-only",
            hint="Write to an empty prefix instead",
            location=self.location,
        )

    def close(self) -> None:
        self._attachments.files.close()
        self._files.close()

    def _survey(self) -> _Survey:
        """List the whole folder."""
        survey = _Survey(defaultdict(dict), [])

        def report(path: str, reason: str) -> None:
            name = layout.unescape_id(path.rpartition("/")[2])
            survey.unreadable.append(entry_without_log(name, self._files.locate(path), reason))

        def on_error(path: str, error: TurnlogError) -> None:
            if "/" in path or layout.is_project(path):  # Other folders at the top are such as lost+found.
                report(path, f"cannot read it: {error.finding}")

        folders: dict[Place, list[FileInfo]] = defaultdict(list)
        stray_logs = []
        for found in self._files.below("", depth=3, on_error=on_error):
            parts = found.path.split("/")
            if len(parts) == 3:
                folders[parts[0], parts[1]].append(found)
            elif len(parts) < 3 and layout.parse_generation(found.name):
                stray_logs.append(found.path)
        for place, listing in sorted(folders.items()):
            if any(layout.is_session_file(found.name) or found.name == layout.JOURNAL_FILE for found in listing):
                survey.sessions[layout.unescape_id(place[1])][place] = listing
        if survey.sessions:  # Otherwise such logs mean that the location is a level off, and so is no store.
            for path in stray_logs:
                report(path, "this log is not in a folder PROJECT/ID, where a sessions folder has its logs")
        self._places = {session_id: [*places] for session_id, places in survey.sessions.items()}
        return survey

    def _find(self, session_id: str) -> tuple[Entry, _Snapshot]:
        with error_context(session_id, self.location):
            for _ in range(_MAX_ATTEMPTS):
                try:
                    found = self._look_in(self._places.get(session_id, ())) or self._search(session_id)
                    return _choose(found)
                except WriteConflictError:
                    continue
            raise WriteConflictError(CHANGED)

    def _search(self, session_id: str) -> Sequence[_Snapshot]:
        projects = [found.name for found in self._files.children() if found.is_folder or found.is_link]
        names = [name for name in layout.folder_names(session_id) if len(name) <= 255 and name.isprintable()]
        found = self._look_in([(project, name) for project in projects for name in names])
        if not found and not self.exists():
            raise self._no_store()
        return found

    def _look_in(self, places: Sequence[Place]) -> Sequence[_Snapshot]:
        def look(place: Place) -> _Snapshot:
            return _Snapshot(self._files, place, self._files.children("/".join(place)))

        return [snapshot for snapshot in self._files.concurrently(look, places) if snapshot.holds_session]

    def _no_store(self) -> ConfigError:
        hint = "A harness's sessions folder holds PROJECT/ID/session*.jsonl*"
        return ConfigError("it holds files, but no sessions", hint=hint, location=self.location)


def _choose(folders: Sequence[_Snapshot]) -> tuple[Entry, _Snapshot]:
    """Of the folders that stand for one id, the one in its proper place."""
    found = [Found(entry, snapshot.place) for snapshot in folders if (entry := snapshot.entry())]
    if not found:
        raise SessionNotFoundError("there is no such session")
    entry, place = choose(found)
    return entry, next(snapshot for snapshot in folders if snapshot.place == place)
