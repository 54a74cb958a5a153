"""Turning a snapshot of a session folder into an `Entry`, which also says what is wrong with the folder."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.forkfile import decode_fork
from turnlog.backends.folder.labelfile import read_labels
from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.root import SessionsRoot, is_broken_link, unreachable
from turnlog.backends.folder.snapshot import MAX_ATTEMPTS, DiskSnapshot, Snapshot
from turnlog.backends.records import UNOPENED, Entry, MinorityEncoding, Problem, StoredLog
from turnlog.format.errors import CorruptLogError
from turnlog.format.header import Header, Inspection

NO_LIVE_LOG = (
    "its log is missing, though other files of the session are there. "
    "Bring the log back, roll back to a backup with force, or delete the session"
)
BOTH_ENCODINGS = "it has both plain and zstd logs, which the harness refuses. Move one kind out of the sessions folder"
_UNFINISHED = Problem(
    "unfinished",
    "a change to it was interrupted, and the harness may not find the session until that change is finished",
)


class Found(NamedTuple):
    """An entry, and the folder that it describes."""

    entry: Entry
    place: Place


def look_at(root: SessionsRoot, place: Place) -> Entry | None:
    """Describe the session in a local folder, or give None if there is none. `FileNotFoundError` if it is gone."""
    try:
        for _ in range(MAX_ATTEMPTS):
            snapshot = root.snapshot(place)
            entry = entry_of(snapshot, root.path, root.compressed)
            if entry and _is_unfinished(entry, snapshot):
                entry = replace(entry, problems=(*entry.problems, _UNFINISHED))
            if (entry and _opened_the_only_file(entry, snapshot)) or snapshot.is_current():
                break
    except OSError as error:
        path = root.path_of(place)
        if error.errno in osfiles.NO_SUCH_PATH and not is_broken_link(path):
            raise FileNotFoundError(*error.args) from error
        return entry_without_log(layout.unescape_id(place[1]), path, unreachable(path, error).reason)
    return entry


def entry_of(snapshot: Snapshot, root: str, compressed: bool | None) -> Entry | None:
    """Describe the session in a snapshot, if there is one. `compressed` is the encoding that the caller asked for."""
    session_id = layout.unescape_id(snapshot.place[1])
    if snapshot.live:
        live, inspection = snapshot.describe(snapshot.live.name)
        problem = _storage_problem(live, inspection.header, snapshot, root, compressed)
        entry = Entry(session_id, inspection, live, problems=(problem,) if problem else ())
    elif snapshot.holds_session:
        entry = entry_without_log(session_id, snapshot.path, _evicted_log(snapshot) or NO_LIVE_LOG)
    else:
        return None
    if snapshot.live and _has_one_file(snapshot):
        return entry
    try:
        entry = replace(entry, labels=read_labels(snapshot))
    except CorruptLogError as error:
        entry = replace(entry, problems=(Problem("needs-a-person", error.finding, error.hint), *entry.problems))
    return replace(
        entry,
        backups=tuple(_describe_backup(snapshot, name) for name in snapshot.backups()),
        tails=tuple(sorted(filter(None, map(layout.parse_tail, snapshot.files)))),
        fork=decode_fork(snapshot.metadata(layout.FORK_FILE)) if layout.FORK_FILE in snapshot.files else None,
        notes=snapshot.metadata(layout.NOTES_FILE),
    )


def entry_without_log(session_id: str, path: str, reason: str) -> Entry:
    """The entry for a folder that cannot be read, or whose live log is missing."""
    return Entry(session_id, Inspection("malformed", reason), StoredLog("", None, path, 0, 0.0, UNOPENED))


def has_log(entry: Entry) -> bool:
    """Whether a live log was found, readable or not."""
    return bool(entry.live.name)


def choose(candidates: Sequence[Found]) -> Found:
    """Pick the folder that stands for an id that several have: one with a log, and in its proper place if possible."""
    if len(candidates) == 1:
        return candidates[0]
    rivals = [found for found in candidates if has_log(found.entry)] or [*candidates]
    rivals.sort(key=lambda found: (bool(found.entry.obstacle), found.entry.live.location))
    entry, place = rivals[0]
    if len(rivals) > 1 and has_log(entry):
        reason = stored_twice(os.path.dirname(found.entry.live.location) for found in rivals)
        entry = replace(entry, problems=(Problem("doubled", reason), *entry.problems))
    return Found(entry, place)


def stored_twice(paths: Iterable[str]) -> str:
    """The message for an id that has a log in each of these folders."""
    return (
        f"it is stored more than once, in {' and '.join(map(repr, paths))}. "
        "`turnlog repair` keeps the one that has all the events. If none does, move all but one out of the folder"
    )


def foreign_folder_hint(header: Header) -> str:
    """What to do about a misplaced log in a folder that is not the session's own."""
    return (
        "That folder does not look like the session's own, so turnlog will not move it. "
        f"Move the log yourself, into {os.path.join(*layout.home_of(header))} in a sessions folder"
    )


def flag_minority_encoding(entries: list[Entry], asked: bool | None = None) -> list[Entry]:
    """Mark the sessions that have a log in another encoding than most sessions do.

    `asked` says whether the folder was opened as compressed. If most sessions are not as asked, it is the caller that
    is mistaken, and the entries say so already.
    """
    names = [entry.live.name for entry in entries if has_log(entry) and not entry.problem("both-encodings")]
    most_are_plain = 2 * sum(name.endswith(".jsonl") for name in names) > len(names) if names else asked is False
    if asked == most_are_plain:
        return entries

    def flagged(entry: Entry) -> Entry:
        is_proper = entry.live.name.endswith(".jsonl") == most_are_plain and not entry.problem("both-encodings")
        if is_proper or entry.problem("doubled", "needs-a-person") or not has_log(entry):
            return entry
        live = layout.generation_of(entry.live.name)
        generations = filter(None, (layout.parse_generation(log.name) for log in entry.backups))
        rival = max((each for each in generations if each.version >= live.version), default=None)
        problem = MinorityEncoding(
            "minority-encoding",
            _other_encoding(compressed=most_are_plain),
            folders_encoding="jsonl" if most_are_plain else "zstd",
            rival_log=rival.name if rival else None,
        )
        return replace(entry, problems=(*entry.problems, problem) if entry.obstacle else (problem, *entry.problems))

    return [flagged(entry) for entry in entries]


def _describe_backup(snapshot: Snapshot, name: str) -> StoredLog:
    return replace(snapshot.describe(name)[0], is_conflicted_copy=name in snapshot.conflicted_copies)


def _storage_problem(
    live: StoredLog, header: Header | None, snapshot: Snapshot, root: str, compressed: bool | None
) -> Problem | None:
    """What is wrong with where or how the live log is stored."""
    encodings = {generation.compressed for generation in snapshot.generations}
    if len(encodings) > 1:
        return Problem("both-encodings", BOTH_ENCODINGS)
    if compressed is not None and compressed not in encodings:
        return Problem("other-encoding", _other_encoding(compressed=not compressed))
    if not _has_one_file(snapshot) and (reason := _evicted_log(snapshot)):
        return Problem("needs-a-person", reason)
    if header is None:
        return None

    if not _is_at_home(header, snapshot, root):
        home, here = os.path.join(*layout.home_of(header)), os.path.join(*snapshot.place)
        finding = f"its header belongs in {home}, but it is in {here!r}"
        if not snapshot.is_sessions_own(header.id):
            return Problem("needs-a-person", finding, foreign_folder_hint(header))
    elif live.version != header.version:
        finding = f"its header says v{header.version}, but the file is named {live.name}"
    else:
        return None
    return Problem("misplaced", finding, "Run `turnlog repair`")


def _is_at_home(header: Header, snapshot: Snapshot, root: str) -> bool:
    """Whether the folder is where this header belongs, is reached from there by a link, or is on its way there."""
    home = layout.home_of(header)
    if home == snapshot.place:
        return True
    return home[1] == snapshot.place[1] and (snapshot.is_moving or osfiles.same(snapshot.path, root, *home))


def _evicted_log(snapshot: Snapshot) -> str | None:
    """The message for a folder where iCloud has replaced the log that would be live by a placeholder."""
    evicted = max(filter(None, map(layout.parse_placeholder, snapshot.files)), default=None)
    if evicted is None or (snapshot.live and snapshot.live.version >= evicted.version):
        return None
    return f"its log {evicted.name} is missing: iCloud has removed it from this disk. Download it again"


def _other_encoding(compressed: bool) -> str:
    its, theirs = ("zstd", "jsonl") if compressed else ("jsonl", "zstd")
    return (
        f"it is stored as {its}:// in a {theirs}:// folder, and the harness refuses a folder with both. "
        f"Open the folder as {its}:// to read or copy it"
    )


def _is_of_side_file(rename: tuple[str, str]) -> bool:
    return not {*layout.METADATA_FILES, layout.CHECKPOINT_FILE}.isdisjoint(rename)


def _is_unfinished(entry: Entry, snapshot: DiskSnapshot) -> bool:
    """Whether a commit has taken effect but is not carried out, and no writer is at work on it."""
    journal, header = snapshot.journal, entry.inspection.header
    if journal is None or not journal.has_switched(snapshot.names):
        return False
    is_yet_to_move = journal.moving and header is not None and layout.home_of(header) != snapshot.place
    # The harness does not read the side files, and turnlog finds them through the journal.
    if not is_yet_to_move and all(map(_is_of_side_file, journal.outstanding(snapshot.names))):
        return False
    return not osfiles.is_locked(os.path.join(snapshot.path, layout.LOCK_FILE))


def _has_one_file(snapshot: Snapshot) -> bool:
    """Whether the folder has one file besides the lock and the checkpoint. Most do, and take less work."""
    files = snapshot.files
    return len(files) == 1 + (layout.LOCK_FILE in files) + (layout.CHECKPOINT_FILE in files)


def _opened_the_only_file(entry: Entry, snapshot: DiskSnapshot) -> bool:
    """If so, the entry is consistent, and the folder need not be listed a second time."""
    if not (has_log(entry) and _has_one_file(snapshot)):
        return False
    return entry.live.revision.startswith(f"{snapshot.inodes[entry.live.name]:x}.")
