"""Files on a local disk: opening, syncing, renaming, removing and locking them, in one way on every system.

Backends import this module. The calls that differ between systems are in `posix.py` and `windows.py`, which define the
same names. Create files and folders only through this module, so that they belong to the store's owner.
"""

import errno
import hashlib
import logging
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from turnlog.format.errors import BackendError, SessionLockedError

if sys.platform == "win32":
    from turnlog.backends.osfiles import windows as _system
else:
    from turnlog.backends.osfiles import posix as _system

_log = logging.getLogger(__name__)

NO_SUCH_PATH = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
# These say nothing about the file, so they must never make a session look damaged.
OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)

_NO_HARD_LINKS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)
_LOCK_WAIT_SECONDS = 60

Lock = _system.Lock
can_replace = _system.can_replace
is_locked = _system.is_locked
is_trusted = _system.is_trusted
is_valid_name = _system.is_valid_name
make_folder = _system.make_folder
open_file = _system.open_file
read_at = _system.read_at
rename = _system.rename
require_movable = _system.require_movable
unrestricted_path = _system.unrestricted_path
usual_path = _system.usual_path


class SyncError(OSError):
    """A sync failed. It must not be retried: the system may have dropped the data, and would then report success."""


@contextmanager
def os_errors(action: str) -> Iterator[None]:
    """Turn an `OSError` in the block into a `BackendError` that says "cannot ACTION"."""
    try:
        yield
    except OSError as error:
        raise failure(action, error) from error


def failure(action: str, error: OSError) -> BackendError:
    """The error to raise when `action` has failed with `error`."""
    path = f" ({usual_path(error.filename)!r})" if isinstance(error.filename, str) else ""
    return BackendError(f"cannot {action}: {error.strerror or error}{path}")


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of `data`, though the system may take only part of it at a time."""
    while (written := os.write(descriptor, data)) < len(data):
        data = data[written:]


def sync(descriptor: int, *, data_only: bool = False) -> None:
    """Wait until an open file is on the disk. With `data_only`, its times need not be."""
    try:
        _system.flush(descriptor, data_only)
    except OSError as error:
        raise SyncError(*error.args) from error


def sync_folder(path: str) -> None:
    """Wait until the names in a folder are on the disk."""
    if sys.platform != "win32":  # Windows cannot sync a folder, so `rename` writes through there.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def link(source: str, target: str) -> bool:
    """Give a file a second name. Returns False if the file system has no hard links, as on Android and exFAT."""
    try:
        _system.hard_link(source, target)
    except OSError as error:
        if error.errno in _NO_HARD_LINKS:
            return False
        raise
    return True


def same(path: str, *other: str) -> bool:
    """Whether two paths lead to one file. The second is given in parts, which are joined."""
    try:
        return os.path.samefile(path, os.path.join(*other))
    except OSError:
        return False


def ignores_case(path: str) -> bool:
    """Whether this file is also found with its name in the other case, as is usual on Windows and macOS."""
    folder, name = os.path.split(path)
    return name != name.swapcase() and same(path, folder, name.swapcase())


def remove(path: str) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            import shutil

            shutil.rmtree(path)
        else:
            _system.unlink(path)


def make_root(path: str) -> None:
    """Make a folder and its missing parents, durably."""
    parent = os.path.dirname(path)
    if os.path.isdir(path) or parent == path:
        return
    make_root(parent)
    make_folder(path)
    with suppress(PermissionError):  # Android lets an app pass through folders that it may not open.
        sync_folder(parent)


def wait_for_lock(path: str, subject: str) -> Lock:
    """Take a lock that is only ever held for a short time. `subject` says what it guards."""
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(SessionLockedError):
            return Lock(path)
        time.sleep(0.002)
    raise SessionLockedError(f"another process is changing {subject}", hint="Try again")


def remove_and_release(lock: Lock) -> None:
    """Give up a lock, and leave no lock file behind."""
    try:
        lock.remove()
    except OSError as error:  # An empty file stays behind, as after a crash. It does no harm.
        _log.debug("cannot remove a lock file: %s", error)
    lock.release()


def digest(text: str) -> str:
    """The SHA-256 of a text in hex, for use in a file's name."""
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()
