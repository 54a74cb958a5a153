"""The file operations of `osfiles` on Linux, macOS and other POSIX systems."""

import errno
import io
import logging
import os
import sys
import time
import weakref
from contextlib import suppress

from turnlog.format.errors import BackendError, SessionLockedError

_log = logging.getLogger(__name__)

_FILE_MODE = 0o600
_FOLDER_MODE = 0o700
_ROOT = 0
_LOCK_TRIES = 100
# How a volume says that it has no F_FULLFSYNC. Any other error is a failed write.
_NO_FULL_SYNC = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL, errno.ENOSYS)

read_at = os.pread


def open_file(path: str, flags: int = os.O_RDONLY) -> int:
    """Open a file and return its descriptor. A new file is private, and belongs to the owner of its folder."""
    flags |= os.O_NONBLOCK  # Or opening a named pipe that stands in for a file would hang.
    if not (flags & os.O_CREAT and os.geteuid() == _ROOT):
        return os.open(path, flags, _FILE_MODE)
    # Root may give away only a file that it has just made, never one that was there or that a link leads to.
    while True:
        try:
            descriptor = os.open(path, flags | os.O_EXCL, _FILE_MODE)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
        else:
            _hand_over(descriptor, path, os.path.dirname(path))
            return descriptor
        try:
            return os.open(path, flags & ~os.O_CREAT)
        except FileNotFoundError:
            if os.path.islink(path):  # Otherwise it was removed between the two calls, and we try again.
                raise


def make_folder(path: str, *, owner_of: str | None = None) -> None:
    """Make a private folder, unless it exists. It belongs to whoever owns `owner_of`, by default its parent."""
    try:
        os.mkdir(path, _FOLDER_MODE)
    except FileExistsError:
        return
    owner_of = owner_of or os.path.dirname(path) or os.curdir
    with suppress(FileNotFoundError):  # Another writer may have removed it again, since it is empty.
        if os.geteuid() == _ROOT and os.stat(owner_of).st_uid != _ROOT:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            _hand_over(descriptor, path, owner_of)
            os.close(descriptor)


def _hand_over(descriptor: int, path: str, owner_of: str) -> None:
    """Give what root has just made to the store's owner, who could not open it otherwise."""
    try:
        owner = os.stat(owner_of or os.curdir)
        if owner.st_uid != os.fstat(descriptor).st_uid:
            os.fchown(descriptor, owner.st_uid, owner.st_gid)
    except OSError as error:  # Some mounts and containers let even root give nothing away.
        _log.warning("cannot give %r to the owner of %r: %s", path, owner_of, error)


def is_trusted(path: str) -> bool:
    """Whether a file belongs to this user, to root, or to the user who ran `sudo`. A link to it must do so too."""
    trusted = {_ROOT, os.geteuid()}
    if os.geteuid() == _ROOT and (caller := os.environ.get("SUDO_UID", "")).isdecimal():
        trusted.add(int(caller))
    return {os.lstat(path).st_uid, os.stat(path).st_uid} <= trusted


def flush(descriptor: int, data_only: bool) -> None:
    """The system call behind `osfiles.sync`."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # On macOS, fsync stops at the drive's cache.
        except OSError as error:
            if error.errno not in _NO_FULL_SYNC:
                raise
            os.fsync(descriptor)  # It is the best that SMB, NTFS and WebDAV volumes offer.
    elif data_only:
        os.fdatasync(descriptor)
    else:
        os.fsync(descriptor)


def rename(source: str, target: str) -> None:
    """Rename a file or a folder in one step, replacing a file that is at `target`."""
    os.replace(source, target)


def hard_link(source: str, target: str) -> None:
    """The system call behind `osfiles.link`."""
    os.link(source, target, follow_symlinks=False)


def unlink(path: str) -> None:
    """Remove a file or a link."""
    os.unlink(path)


def can_replace(path: str) -> bool:
    """Whether another file can be renamed over this one now. Here it always can, whoever has it open."""
    return True


def require_movable(folder: str) -> None:
    """Raise `OSError` if open files keep a folder from being renamed. Here they never do."""


def is_valid_name(name: str) -> bool:
    """Whether the system allows these characters in a file's name. Here only separators are special."""
    return True


def unrestricted_path(path: str) -> str:
    """The form of an absolute path below which any name and length can be used. Here a path has only one form."""
    return path


def usual_path(path: str) -> str:
    """The reverse of `unrestricted_path`, for messages."""
    return path


# A forked child shares our locks, and would keep them for as long as it lives if we were killed.
_lock_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_lock_files() -> None:
    for file in list(_lock_files):
        file.close()


os.register_at_fork(after_in_child=_close_lock_files)


def is_locked(path: str) -> bool:
    """Whether a writer holds the lock on this file.

    `flock` cannot be asked, only tried. A shared lock is refused exactly when a writer has the exclusive one.
    """
    try:
        import fcntl

        with os.fdopen(open_file(path), "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
    except (ImportError, OSError) as error:
        return isinstance(error, BlockingIOError)
    return False


class Lock:
    """The harness's write lock: `flock` on a file. The kernel frees it if the process dies.

    Making one takes the lock without waiting. That raises `SessionLockedError` if another writer has it, and
    `FileNotFoundError` if the file's folder is missing.
    """

    def __init__(self, path: str) -> None:
        try:
            import fcntl
        except ImportError:
            raise BackendError("cannot lock the session: this Python has no fcntl, so it can only read") from None
        self._path = path
        for _ in range(_LOCK_TRIES):
            self._file = os.fdopen(open_file(path, os.O_WRONLY | os.O_CREAT), "wb", buffering=0)
            _lock_files.add(self._file)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self.is_held():
                    return
            except OSError as error:
                self._file.close()
                if not isinstance(error, BlockingIOError):
                    raise
                if is_locked(path):
                    break
                time.sleep(0.01)  # Only somebody's `is_locked` was in the way.
            self._file.close()
        raise SessionLockedError("another writer has it open", hint="Try again when that one has finished")

    def is_held(self) -> bool:
        """Whether it still keeps other writers out. It does not once its file has been removed or replaced."""
        try:
            return not self._file.closed and os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path))
        except FileNotFoundError:
            return False

    def follow(self, path: str) -> None:
        """Keep the lock after its folder has been renamed. `path` is the file's new path."""
        self._path = path

    def remove(self) -> None:
        """Remove the lock file. That ends the lock, so nothing may be written afterwards."""
        if self.is_held():
            os.unlink(self._path)

    def release(self) -> None:
        """Give up the lock. It may be called twice."""
        import fcntl

        # Closing is not enough while a child that is just being started still has the descriptor too.
        with suppress(OSError, ValueError), self._file:
            fcntl.flock(self._file, fcntl.LOCK_UN)
