"""Merging the folders of an id that is stored in several projects."""

import filecmp
import os
from collections.abc import Sequence
from contextlib import ExitStack

from turnlog.backends import osfiles
from turnlog.backends.filereader import read_range
from turnlog.backends.folder import layout
from turnlog.backends.folder.commitfile import RenameJournal
from turnlog.backends.folder.home import remove_projection_cache
from turnlog.backends.folder.labelfile import change_labels, labels_lock, read_labels
from turnlog.backends.folder.logfile import CHANGED
from turnlog.backends.folder.root import SessionsRoot
from turnlog.backends.folder.session_dir import SessionDir
from turnlog.backends.records import Entry
from turnlog.format.errors import WriteConflictError


def merge_copies(root: SessionsRoot, kept: Entry, others: Sequence[Entry]) -> None:
    """See `SessionsFolder.merge_copies`. A folder goes once all of it is in the kept one, so a run can be repeated."""
    with ExitStack() as locks:
        home, *folders = [_lock(root, entry, locks) for entry in (kept, *others)]
        for folder, entry in zip(folders, others, strict=True):
            for log in (*entry.backups, entry.live):
                _add_backup(home, folder.path_of(log.name), layout.generation_of(log.name))
            for name in map(layout.tail_file, entry.tails):
                _copy_in(home, folder.path_of(name), name)
            if labels := read_labels(folder.snapshot()):
                with labels_lock(home.path):
                    change_labels(snapshot := home.snapshot(), labels | read_labels(snapshot))
            remove_projection_cache(root.home, kept.id)
            folder.delete_session()


def _lock(root: SessionsRoot, entry: Entry, locks: ExitStack) -> SessionDir:
    """Lock the entry's folder, which must still have the logs that the entry describes."""
    project, name = os.path.split(os.path.dirname(entry.live.location))
    folder = SessionDir(root, (os.path.basename(project), name))
    locks.callback(folder.release)
    snapshot = folder.recover()
    names = [*snapshot.backups(), snapshot.live.name] if snapshot.live else []
    if [snapshot.describe(each)[0].revision for each in names] != [
        log.revision for log in (*entry.backups, entry.live)
    ]:
        raise WriteConflictError(CHANGED, hint="Try again")
    return folder


def _add_backup(home: SessionDir, path: str, generation: layout.Generation) -> None:
    snapshot = home.snapshot()
    if not any(filecmp.cmp(path, snapshot.path_of(name), shallow=False) for name in snapshot.backups()):
        _copy_in(home, path, layout.backup_name(generation, snapshot.files))


def _copy_in(home: SessionDir, path: str, name: str) -> None:
    """Copy a file with its time, which tells whether a backup that cannot be read was written to later."""
    with open(path, "rb", opener=osfiles.open_file) as file:
        status = os.fstat(file.fileno())
        temporary = home.write_temporary(read_range(file, 0, status.st_size))
    os.utime(home.path_of(temporary), ns=(status.st_atime_ns, status.st_mtime_ns))
    home.commit(RenameJournal((), (temporary, name), ()))
