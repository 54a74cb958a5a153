"""The names in a sessions folder: `<root>/<project key>/<escaped id>/<generation file>`. No I/O."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from turnlog.backends import osfiles
from turnlog.format.header import Header
from turnlog.format.limits import MAX_SAFE_INTEGER

NO_PROJECT = "_no-cwd"
LOCK_FILE = "session.lock"
MAX_NAME_BYTES = 255
# A harness's home has these two side by side. A sessions folder of any other name has its attachments inside.
SESSIONS_IN_HOME = "sessions"
ATTACHMENTS_BESIDE = "attachments"
ATTACHMENTS_INSIDE = ".turnlog-attachments"
# The harness ignores the files below.
FORK_FILE = "meta.json"
NOTES_FILE = "turnlog.json"
BACKUP_ORDER_FILE = "turnlog.backups"
JOURNAL_FILE = "turnlog.commit"
CHECKPOINT_FILE = "turnlog.checkpoint"
LABELS_FILE = "turnlog.labels"
NEW_LABELS_FILE = "turnlog.labels.new"
LABELS_LOCK_FILE = "turnlog.labels.lock"
METADATA_FILES = (FORK_FILE, NOTES_FILE, BACKUP_ORDER_FILE, LABELS_FILE)  # Those that a commit may replace.

_UNSAFE = re.compile(r"[^A-Za-z0-9._-]")
_ESCAPE = re.compile(r"~([0-9A-F]{4})")
_SEPARATORS = re.compile(r"[/\\:]+")
_GENERATION = re.compile(r"session(?:\.v([1-9][0-9]{0,15}))?\.jsonl(\.zstd)?")
_BACKUP = re.compile(r"(.+)\.([1-9][0-9]{0,15})\.bak")
_TAIL = re.compile(r"torn-([0-9a-f]{16})\.tail")
_TEMPORARY = re.compile(r"turnlog\.[0-9a-f]{16}\.tmp")
_HARNESS_TEMPORARY = re.compile(
    r"session\.migration\.[0-9a-f]{16}\.jsonl(?:\.zstd)?\.tmp"  # During an upgrade.
    r"|(session\..+)\.[0-9a-f]{12}\.tmp"  # During a creation.
)
_PLACEHOLDER = re.compile(r"\.(.+)\.icloud")
# What sync tools put before an extension when they keep both versions of a file.
_CONFLICT_MARK = re.compile(
    r"""  \ \(.+\)                               # Dropbox, Nextcloud and Google Drive, in any language
        | \.sync-conflict-.+?(?=\.jsonl|\.zstd)  # Syncthing
        | _conflict-\d{8}-\d{6}                  # ownCloud and early Nextcloud
        | \ \d+                                  # iCloud
        | -[^.]+                                 # OneDrive, with the computer's name
    """,
    re.VERBOSE,
)
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")

Place = tuple[str, str]  # The names of a project folder and of a session folder in it.


class Generation(NamedTuple):
    """A log's format version and encoding, as its file name gives them."""

    version: int
    compressed: bool

    @property
    def name(self) -> str:
        """The file name that the harness gives such a log."""
        version = f".v{self.version}" if self.version else ""
        return f"session{version}.jsonl{'.zstd' if self.compressed else ''}"


def escape_id(session_id: str) -> str:
    """The name of the folder for an id."""
    return session_id.replace(".", "~002E") if session_id in (".", "..") else _escape(session_id)


def unescape_id(folder_name: str) -> str:
    """The id that a folder stands for. A name that no id escapes to, as one chosen by hand, stands for itself."""
    if "~" not in folder_name:
        return folder_name
    units = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), folder_name)
    session_id = units.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    return session_id if escape_id(session_id) == folder_name else folder_name


def folder_names(session_id: str) -> list[str]:
    """The folder names that stand for an id, the proper one first."""
    escaped = escape_id(session_id)
    names = [escaped] if escaped else []
    if escaped != session_id and is_plain_name(session_id) and unescape_id(session_id) == session_id:
        names.append(session_id)  # Somebody may have named the folder by hand.
    # Windows answers a name that it does not allow with an error, not with "no such file".
    return [name for name in names if len(name) <= MAX_NAME_BYTES and osfiles.is_valid_name(name)]


def is_plain_name(name: str) -> bool:
    """Whether a name is a single path component, which cannot lead out of its folder."""
    return name not in ("", ".", "..") and not any(character in name for character in "/\\\0")


@lru_cache(maxsize=256)
def project_key(cwd: str | None) -> str:
    """The name of the project folder for a working directory."""
    if cwd is None:
        return NO_PROJECT
    return f"--{(_escape(_SEPARATORS.sub('-', cwd)).lstrip('-') or 'root')[:251]}--"


def is_project(name: str) -> bool:
    """Whether a folder in the root is named like a project."""
    return name == NO_PROJECT or name.startswith("--")


def home_of(header: Header) -> Place:
    """The project folder and the session folder in which a log belongs."""
    return project_key(header.cwd), escape_id(header.id)


@lru_cache(maxsize=256)
def parse_generation(name: str) -> Generation | None:
    """The generation in a file name, if the harness takes that name for a log's."""
    match = _GENERATION.fullmatch(name)
    if match is None or (version := int(match[1] or 0)) > MAX_SAFE_INTEGER:
        return None
    return Generation(version, bool(match[2]))


def parse_backup(name: str) -> tuple[int, Generation] | None:
    """The number and the generation in the name of a backup that the harness ignores."""
    match = _BACKUP.fullmatch(name)
    generation = parse_generation(match[1]) if match else None
    return (int(match[2]), generation) if match and generation else None


def parse_conflicted_copy(name: str) -> Generation | None:
    """The generation of the log that a file is a sync tool's copy of, going by its name alone."""
    original, marks = _CONFLICT_MARK.subn("", name)
    return parse_generation(original) if marks and name.endswith((".jsonl", ".zstd")) else None


def parse_placeholder(name: str) -> Generation | None:
    """The generation of the log that iCloud has replaced by a placeholder of this name."""
    match = _PLACEHOLDER.fullmatch(name)
    return parse_generation(match[1]) if match else None


def generation_of(name: str) -> Generation:
    """The generation in the name of a live log or of a backup of any kind."""
    backup = parse_backup(name)
    generation = backup[1] if backup else parse_generation(name) or parse_conflicted_copy(name)
    if generation is None:
        raise ValueError(f"{name!r} is not the name of a log")
    return generation


def backup_name(generation: Generation, taken: Iterable[str]) -> str:
    """A name for a backup that the harness ignores, with a higher number than any in `taken`."""
    last = max((backup[0] for backup in map(parse_backup, taken) if backup), default=0)
    return f"{generation.name}.{last + 1}.bak"


def tail_file(tail_name: str) -> str:
    """The name of the file for a saved torn tail."""
    return f"torn-{tail_name}.tail"


def parse_tail(name: str) -> str | None:
    """The reverse of `tail_file`, or None for any other name."""
    match = _TAIL.fullmatch(name)
    return match[1] if match else None


def is_session_file(name: str) -> bool:
    """Whether the name alone shows that a file holds a part of the session."""
    if name in (NOTES_FILE, BACKUP_ORDER_FILE, CHECKPOINT_FILE, LABELS_FILE) or is_harness_temporary(name):
        return True
    return bool(parse_generation(name) or parse_backup(name) or parse_tail(name) or parse_placeholder(name))


def is_harness_temporary(name: str) -> bool:
    """Whether it is the name of a log that the harness has not finished writing."""
    match = _HARNESS_TEMPORARY.fullmatch(name)
    return match is not None and (match[1] is None or parse_generation(match[1]) is not None)


def is_desktop_litter(name: str) -> bool:
    """Whether it is a file that a file manager leaves in any folder that it has shown."""
    return name in _DESKTOP_LITTER


def is_bookkeeping(name: str) -> bool:
    """Whether it is a file that holds nothing to keep: a lock, a write under way, or a file manager's litter."""
    if name in (LOCK_FILE, LABELS_LOCK_FILE, JOURNAL_FILE, NEW_LABELS_FILE):
        return True
    return is_temporary(name) or is_desktop_litter(name)


def temporary_name(token: bytes) -> str:
    """The name for a temporary file, from eight random bytes."""
    return f"turnlog.{token.hex()}.tmp"


def is_temporary(name: str) -> bool:
    """Whether a name comes from `temporary_name`."""
    return _TEMPORARY.fullmatch(name) is not None


def _escape(text: str) -> str:
    return _UNSAFE.sub(_escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    # JavaScript counts in UTF-16 code units, so a character beyond U+FFFF is two escapes.
    return "~" + match[0].encode("utf-16-be", "surrogatepass").hex("~", 2).upper()
