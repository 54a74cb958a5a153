"""What a session folder holds at one moment, with an unfinished commit counted as taken back or as finished."""

import os
from contextlib import suppress

from msgspec.structs import replace

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.journal import Journal, decode_journal
from turnlog.backends.folder.logfile import LogFile
from turnlog.backends.records import UNOPENED, Entry, ForkPoint, StoredLog
from turnlog.format import jsontext
from turnlog.format.errors import TurnlogError
from turnlog.format.header import Header, Inspection
from turnlog.format.limits import MAX_SAFE_INTEGER

# Readers take no lock, so they look again when a commit has got in between. This is for folders that never hold still.
MOST_LOOKS = 100
DAMAGED = b"unreadable"  # Stands for the content of a metadata file that cannot be read.


class Contents:
    """Where a folder has both encodings, `compressed` says which one counts. None means the newest log's."""

    def __init__(self, path: str, compressed: bool | None) -> None:
        self.path = path
        self.inodes = _inodes(path)
        # From the name that a file has in the session's present state to the name it has on the disk.
        self.files = {name: name for name in self.inodes}
        self.journal: Journal | None = None
        if layout.JOURNAL_FILE in self.inodes:
            with suppress(FileNotFoundError):
                self.journal = decode_journal(self.read(layout.JOURNAL_FILE))
            for source, target in self.journal.outstanding(self.inodes) if self.journal else ():
                self.files[target] = self.files.pop(source)
        self.generations = sorted(filter(None, map(layout.parse_generation, self.files)))
        preferred = [generation for generation in self.generations if generation.compressed == compressed]
        self.live = (preferred or self.generations)[-1] if self.generations else None

    @property
    def is_moving(self) -> bool:
        return self.journal is not None and self.journal.moving and self.journal.has_switched(self.inodes)

    def is_current(self) -> bool:
        return _inodes(self.path) == self.inodes

    def path_of(self, name: str) -> str:
        return f"{self.path}{os.sep}{self.files[name]}"

    def read(self, name: str) -> bytes:
        with open(self.path_of(name), "rb", buffering=0, opener=osfiles.open_file) as file:
            return file.read() or b""

    def metadata(self, name: str) -> bytes:
        """Empty if the file is missing. Neither that nor damage ever refuses a session."""
        try:
            return self.read(name) if name in self.files else b""
        except OSError as error:
            if error.errno in osfiles.OUT_OF_RESOURCES:
                raise
            return DAMAGED

    def backups(self) -> list[str]:
        """Oldest first. Those missing from the recorded order were left since, by a harness."""
        hidden = sorted(filter(layout.parse_backup, self.files), key=lambda name: layout.parse_backup(name) or ())
        names = [generation.name for generation in self.generations if generation != self.live] + hidden
        recorded = self.metadata(layout.BACKUP_ORDER_FILE).decode(errors="replace").split()
        rank = {name: number for number, name in enumerate(recorded)}
        return sorted(names, key=lambda name: rank.get(name, len(recorded)))

    def open(self, name: str, flags: int = os.O_RDONLY) -> LogFile:
        return LogFile(self.path_of(name), layout.generation_of(name), flags)

    def describe(self, name: str) -> tuple[StoredLog, Inspection]:
        """Of any log, even one that cannot be opened."""
        try:
            with self.open(name) as file:
                return file.describe(name), file.inspect()
        except OSError as error:
            log = StoredLog(name, layout.generation_of(name).version, self.path_of(name), 0, 0.0, UNOPENED)
            with suppress(OSError):
                status = os.stat(log.location)
                log = replace(log, size=status.st_size, modified=status.st_mtime)
            return log, _unreadable(error)


def look_at(root: str, project: str, folder: str, compressed: bool | None) -> Entry | None:
    """The session in a folder, if there is one. `FileNotFoundError` if the folder is gone."""
    path = f"{root}{os.sep}{project}{os.sep}{folder}"
    session_id = layout.unescape_id(folder)
    try:
        for _ in range(MOST_LOOKS):
            contents = Contents(path, compressed)
            if contents.live is None:
                entry = None
            else:
                name = contents.live.name
                live, inspection = contents.describe(name)
                entry = placed(Entry(session_id, inspection, live), contents, root, (project, folder), compressed)
                if len(contents.files) > 1 + (layout.LOCK_FILE in contents.files):
                    entry = with_the_rest(entry, contents)
                elif live.revision.startswith(f"{contents.inodes[name]:x}."):
                    break  # The one file there was is the one that was opened.
            if contents.is_current():
                break
    except OSError as error:
        if error.errno in osfiles.NO_SUCH_PATH:
            raise FileNotFoundError(*error.args) from error
        return unreadable_folder(session_id, path, error)
    return entry


def unreadable_folder(session_id: str, path: str, error: OSError) -> Entry:
    return Entry(session_id, _unreadable(error), StoredLog("", None, path, 0, 0.0, UNOPENED))


def encode_fork(fork: ForkPoint | None) -> bytes:
    if fork is None:
        return b""
    return jsontext.dumps({"parentSession": fork.parent_session, "seedLength": fork.seed_length}) + b"\n"


def _decode_fork(stored: bytes) -> ForkPoint | None:
    try:
        jsontext.check_nesting(stored)
        members = jsontext.loads(stored)
        parent, length = members.get("parentSession"), members["seedLength"]
    except (TurnlogError, ValueError, AttributeError, KeyError):
        return None
    is_sound = isinstance(parent, str | None) and type(length) is int and 0 <= length <= MAX_SAFE_INTEGER
    return ForkPoint(parent, length) if is_sound else None


def with_the_rest(entry: Entry, contents: Contents) -> Entry:
    return replace(
        entry,
        backups=tuple(contents.describe(name)[0] for name in contents.backups()),
        tails=tuple(sorted(filter(None, map(layout.parse_tail, contents.files)))),
        fork=_decode_fork(contents.metadata(layout.FORK_FILE)) if layout.FORK_FILE in contents.files else None,
        notes=contents.metadata(layout.NOTES_FILE),
    )


def other_encoding(compressed: bool) -> str:
    """The reason for a session that is stored this way among others that are not."""
    its, theirs = ("zstd", "jsonl") if compressed else ("jsonl", "zstd")
    return (
        f"it is stored as {its}:// in a {theirs}:// folder, and the harness refuses a folder with both. "
        f"Open the folder as {its}:// to read or copy it"
    )


def placed(entry: Entry, contents: Contents, root: str, place: tuple[str, str], compressed: bool | None) -> Entry:
    """The entry, with what is wrong about where or how it is stored."""
    encodings = {generation.compressed for generation in contents.generations}
    if len(encodings) > 1:
        both = "it has both plain and zstd logs, which the harness refuses. Move one kind out of the sessions folder"
        return replace(entry, misplaced=both, is_doubled=True)
    if compressed is not None and compressed not in encodings:
        return replace(entry, misplaced=other_encoding(*encodings))
    if entry.inspection.header and (reason := _wrong_place(entry.inspection.header, contents, root, place)):
        return replace(entry, misplaced=f"{reason}. Run `turnlog repair`", is_movable=True)
    return entry


def _wrong_place(header: Header, contents: Contents, root: str, place: tuple[str, str]) -> str | None:
    if contents.live and contents.live.version != header.version:
        return f"its header says v{header.version}, but the file is named {contents.live.name}"
    home = layout.home_of(header)
    if home == place or (home[1] == place[1] and (contents.is_moving or osfiles.same(contents.path, root, *home))):
        return None
    return f"its header belongs in {os.path.join(*home)}, but it is in {os.path.join(*place)!r}"


def _unreadable(error: OSError) -> Inspection:
    if error.errno in osfiles.OUT_OF_RESOURCES:
        raise error
    return Inspection("malformed", osfiles.failure("read it", error).reason)


def _inodes(path: str) -> dict[str, int]:
    with os.scandir(path) as found:
        return {item.name: item.inode() for item in found}
