"""The file `turnlog.labels`. It has a lock of its own, so that labelling works while a writer has the session."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import msgspec

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.snapshot import DiskSnapshot, Snapshot
from turnlog.backends.records import merge_labels
from turnlog.format.errors import CorruptLogError, SessionLockedError
from turnlog.format.header import BYTE_ORDER_MARK


class _LabelFile(msgspec.Struct):
    labels: dict[str, str]


def read_labels(snapshot: Snapshot) -> dict[str, str]:
    """The session's labels. Raises `CorruptLogError` if their file is damaged or cannot be read."""
    if layout.LABELS_FILE not in snapshot.files:
        return {}
    stored = snapshot.metadata(layout.LABELS_FILE).removeprefix(BYTE_ORDER_MARK)
    try:
        return msgspec.json.decode(stored, type=_LabelFile).labels
    except (ValueError, RecursionError):
        raise CorruptLogError(
            f"its labels in {snapshot.path_of(layout.LABELS_FILE)!r} are damaged or cannot be read",
            hint="Correct that file, or remove it to go on without the labels",
        ) from None


def may_have(folder: str, labels: Mapping[str, str]) -> bool:
    """False only if the session in this folder is sure to lack one of the labels."""
    # During a commit, or after a crash in one, the labels that count may be under a temporary name.
    if os.access(f"{folder}{os.sep}{layout.JOURNAL_FILE}", os.F_OK):
        return True
    try:
        with open(f"{folder}{os.sep}{layout.LABELS_FILE}", "rb", buffering=0, opener=osfiles.open_file) as file:
            return labels.items() <= msgspec.json.decode(file.read() or b"", type=_LabelFile).labels.items()
    except FileNotFoundError:
        return not os.path.isdir(folder)  # If it has moved, a search will find it.
    except (OSError, ValueError, RecursionError):
        return True


def changed_labels(snapshot: DiskSnapshot, changes: Mapping[str, str | None]) -> bytes:
    """The file's content after these changes. `FileNotFoundError` if the folder has moved."""
    try:
        labels = merge_labels(read_labels(snapshot), changes)
    except CorruptLogError:
        os.stat(snapshot.path)  # If the folder has moved, the file is not to blame.
        raise
    return msgspec.json.encode(_LabelFile(labels), order="sorted") + b"\n"


def change_labels(snapshot: DiskSnapshot, changes: Mapping[str, str | None]) -> None:
    """Replace the file durably. The caller holds `labels_lock`. `FileNotFoundError` if the folder has moved."""
    content = changed_labels(snapshot, changes)
    # This is no temporary name of the usual kind, because the session's writer removes those.
    new_path = os.path.join(snapshot.path, layout.NEW_LABELS_FILE)
    osfiles.remove(new_path)
    descriptor = osfiles.open_file(new_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    try:
        osfiles.write_all(descriptor, content)
        osfiles.sync(descriptor)
    finally:
        os.close(descriptor)
    # After an interrupted commit the labels are still under a temporary name, which the next writer will rename.
    stored_name = snapshot.files.get(layout.LABELS_FILE, layout.LABELS_FILE)
    osfiles.rename(new_path, os.path.join(snapshot.path, stored_name))
    osfiles.sync_folder(snapshot.path)


def tidy_up_labels(folder: str) -> None:
    """Remove the files that a killed holder of the lock has left, unless somebody holds it now."""
    with suppress(SessionLockedError):
        lock = osfiles.Lock(os.path.join(folder, layout.LABELS_LOCK_FILE))
        try:
            osfiles.remove(os.path.join(folder, layout.NEW_LABELS_FILE))
        finally:
            osfiles.remove_and_release(lock)


@contextmanager
def labels_lock(folder: str) -> Iterator[osfiles.Lock]:
    """Wait for the right to change or delete the labels in a session folder."""
    lock = osfiles.wait_for_lock(os.path.join(folder, layout.LABELS_LOCK_FILE), "its labels")
    try:
        yield lock
    finally:
        osfiles.remove_and_release(lock)
