"""What one session folder holds at one moment: its live log, its backups, and which files are the session's."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.commitfile import RenameJournal
from turnlog.backends.folder.forkfile import decode_fork
from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.logfile import LogFile
from turnlog.backends.records import UNOPENED, StoredLog
from turnlog.format.errors import CorruptLogError
from turnlog.format.header import Header, Inspection

logger = logging.getLogger(__name__)

# Readers take no lock, so they look again when a commit has got in between. This limits how often.
MAX_ATTEMPTS = 100
# A search misses a session that moves, meanwhile, from a project not yet searched to one that has been. So it is
# repeated this often before a session counts as missing.
SEARCHES = 3
DAMAGED = b"unreadable"  # Stands for the content of a metadata file that cannot be read.


class Snapshot(ABC):
    """A listing of a session folder, interpreted. An interrupted commit counts as undone or as finished.

    A subclass says how files are read. If the folder has logs in both encodings, `compressed` picks the one that
    counts, and None picks that of the highest version.
    """

    def __init__(self, path: str, place: Place, names: Collection[str], compressed: bool | None) -> None:
        self.path = path
        self.place = place
        self.names = names  # As they are in storage.
        # From the name that a file has once any commit is settled to the name that it has in storage.
        self.files = {name: name for name in names}
        self.journal = RenameJournal.decode(self._read_journal()) if layout.JOURNAL_FILE in names else None
        if self.journal:
            for source, target in self.journal.outstanding(names):
                self.files[target] = self.files.pop(source)
        self.generations = sorted(filter(None, map(layout.parse_generation, self.files)))
        preferred = [generation for generation in self.generations if generation.compressed == compressed]
        self.live = max(preferred or self.generations, default=None)

    @abstractmethod
    def path_of(self, name: str) -> str:
        """Where the file of that name is."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """The whole content of a file."""

    @abstractmethod
    def describe(self, name: str) -> tuple[StoredLog, Inspection]:
        """A log's record, and the verdict on its header."""

    def header_of(self, name: str) -> Header | None:
        """A log's header, if it can be read."""
        return self.describe(name)[1].header

    def metadata(self, name: str) -> bytes:
        """A side file's content: empty if it is missing, and `DAMAGED` if it cannot be read."""
        if name not in self.files:
            return b""
        try:
            return self.read(name)
        except OSError as error:
            if error.errno in osfiles.OUT_OF_RESOURCES:
                raise
            logger.debug("ignoring %r, which cannot be read: %s", self.path_of(name), error)
            return DAMAGED

    @property
    def is_moving(self) -> bool:
        """Whether a commit that moves the folder has taken effect, so that the folder may not have moved yet."""
        return self.journal is not None and self.journal.moving and self.journal.has_switched(self.names)

    @property
    def holds_session(self) -> bool:
        """Whether a session is here. That includes one whose live log is missing, but whose other files are left."""
        return self.live is not None or any(not layout.is_harness_temporary(name) for name in self.session_files())

    def backups(self) -> list[str]:
        """The names of all logs but the live one: conflicted copies first, then the others from oldest to newest."""
        older = [generation.name for generation in self.generations if generation != self.live]
        numbered = sorted(filter(layout.parse_backup, self.files), key=lambda name: layout.parse_backup(name) or ())
        recorded = self.metadata(layout.BACKUP_ORDER_FILE).decode(errors="replace").split()
        rank = {name: number for number, name in enumerate(recorded)}
        # A backup that the recorded order lacks is newer than the record: a harness has left it since.
        return self.conflicted_copies + sorted(older + numbered, key=lambda name: rank.get(name, len(recorded)))

    @cached_property
    def conflicted_copies(self) -> list[str]:
        """The names of the copies that a sync tool has made of this session's logs."""
        return sorted(name for name in filter(layout.parse_conflicted_copy, self.files) if self._is_our_copy(name))

    def session_files(self) -> list[str]:
        """The names of the files that belong to the session. No other file may be deleted with it."""
        return [name for name in self.files if self._is_session_file(name)]

    def is_sessions_own(self, session_id: str) -> bool:
        """Whether the folder exists for this session, so that moving the session may move the whole folder.

        A log may also lie in a folder such as Downloads. It takes two of three signs to rule that out.
        """
        project, folder = self.place
        has_nothing_else = all(self._is_session_file(name) or layout.is_bookkeeping(name) for name in self.files)
        signs = [folder in layout.folder_names(session_id), layout.is_project(project), has_nothing_else]
        return sum(signs) >= 2

    def _read_journal(self) -> bytes:
        try:
            return self.read(layout.JOURNAL_FILE)
        except (FileNotFoundError, CorruptLogError):  # The commit has just ended, or a remote file is damaged.
            return b""

    def _is_session_file(self, name: str) -> bool:
        if name == layout.FORK_FILE:  # Many programs use this name.
            return layout.is_project(self.place[0]) or decode_fork(self.metadata(name)) is not None
        return layout.is_session_file(name) or name in self.conflicted_copies

    def _is_our_copy(self, name: str) -> bool:
        """A name like `session (1).jsonl` may just as well be that of another session's log, or of no log."""
        if header := self.header_of(name):
            return self.place[1] in layout.folder_names(header.id)
        return "conflict" in name


class DiskSnapshot(Snapshot):
    """A snapshot of a folder on a local file system. Taking one raises `FileNotFoundError` if the folder is gone."""

    def __init__(self, root: str, place: Place, compressed: bool | None) -> None:
        path = f"{root}{os.sep}{place[0]}{os.sep}{place[1]}"
        self.inodes = _inodes(path)
        super().__init__(path, place, self.inodes, compressed)

    def is_current(self) -> bool:
        """Whether the folder still has the same files under the same names."""
        return _inodes(self.path) == self.inodes

    def path_of(self, name: str) -> str:
        return f"{self.path}{os.sep}{self.files[name]}"

    def read(self, name: str) -> bytes:
        with open(self.path_of(name), "rb", buffering=0, opener=osfiles.open_file) as file:
            return file.read() or b""

    def open(self, name: str, flags: int = os.O_RDONLY) -> LogFile:
        """Open the log of that name."""
        return LogFile(self.path_of(name), layout.generation_of(name), flags)

    def describe(self, name: str) -> tuple[StoredLog, Inspection]:
        try:
            with self.open(name) as file:
                return file.describe(name), file.inspect()
        except OSError as error:
            if error.errno in osfiles.OUT_OF_RESOURCES:
                raise
            log = StoredLog(name, layout.generation_of(name).version, self.path_of(name), 0, 0.0, UNOPENED)
            with suppress(OSError):
                status = os.stat(log.location)
                log = replace(log, size=status.st_size, modified=status.st_mtime)
            return log, Inspection("malformed", osfiles.failure("read it", error).reason)


def _inodes(path: str) -> dict[str, int]:
    with os.scandir(path) as found:
        return {item.name: item.inode() for item in found}
