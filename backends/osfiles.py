"""Every call that differs between POSIX and Windows: the harness's lock, syncing, renaming and linking."""

import errno
import hashlib
import io
import os
import stat
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from turnlog.format.errors import BackendError, SessionLockedError

FILE_MODE = 0o600
FOLDER_MODE = 0o700
NO_SUCH_PATH = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
# These say nothing of the file, so no verdict on a session may rest on one.
OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)

# Not blocking, since opening a named pipe that stands in for a file would otherwise hang.
_OPEN_FLAGS = getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_NO_HARD_LINKS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)
_LOCK_TRIES = 100
_LOCKED = "another writer has it open. Try again when that one has finished"


class SyncError(OSError):
    """The system may have dropped what it failed to write, and would call a second attempt a success."""


@contextmanager
def os_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(action, error) from error


def failure(action: str, error: OSError) -> BackendError:
    path = f" ({error.filename!r})" if isinstance(error.filename, str) else ""
    return BackendError(f"cannot {action}: {error.strerror or error}{path}")


def open_file(path: str, flags: int = os.O_RDONLY) -> int:
    return os.open(path, flags | _OPEN_FLAGS, FILE_MODE)


def write_all(descriptor: int, data: bytes) -> None:
    while (written := os.write(descriptor, data)) < len(data):
        data = data[written:]


def sync(descriptor: int, *, data_only: bool = False) -> None:
    try:
        if sys.platform == "darwin":
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # fsync stops at the drive's cache there.
        elif sys.platform != "win32" and data_only:
            os.fdatasync(descriptor)
        else:
            os.fsync(descriptor)
    except OSError as error:
        raise SyncError(*error.args) from error


def link(source: str, target: str) -> bool:
    """False if the file system has no hard links, as on Android and exFAT."""
    try:
        os.link(source, target, follow_symlinks=sys.platform == "win32")
    except OSError as error:
        if error.errno in _NO_HARD_LINKS:
            return False
        raise
    return True


def same(path: str, *other: str) -> bool:
    """Whether a path and another, given in parts, lead to one file."""
    try:
        return os.path.samefile(path, os.path.join(*other))
    except OSError:
        return False


def remove(path: str) -> None:
    """A file, a link or a whole folder, if it is there."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            import shutil

            shutil.rmtree(path)
        else:
            os.unlink(path)


def make_folder(path: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(path, FOLDER_MODE)


def make_root(path: str) -> None:
    """Make a folder and its parents, durably."""
    parent = os.path.dirname(path)
    if os.path.isdir(path) or parent == path:
        return
    make_root(parent)
    make_folder(path)
    with suppress(PermissionError):  # Android lets an app pass through folders that it may not open.
        sync_folder(parent)


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateSemaphoreW.restype = _kernel.OpenSemaphoreW.restype = wintypes.HANDLE
    _REPLACE_EXISTING, _WRITE_THROUGH, _WAIT_TIMEOUT, _SYNCHRONIZE = 0x1, 0x8, 0x102, 0x100000

    def read_at(descriptor: int, size: int, offset: int) -> bytes:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)

    def rename(source: str, target: str) -> None:
        if not _kernel.MoveFileExW(source, target, _REPLACE_EXISTING | _WRITE_THROUGH):
            raise ctypes.WinError(ctypes.get_last_error())

    def sync_folder(path: str) -> None:
        """A folder cannot be opened here. Renaming writes through instead."""

    def _semaphore_name(path: str) -> str:
        return f"Local\\dsh-session-lock-{digest(os.path.abspath(path).lower())}"

    def is_locked(path: str) -> bool:
        """The semaphore exists only while somebody has it open."""
        if handle := wintypes.HANDLE(_kernel.OpenSemaphoreW(_SYNCHRONIZE, False, _semaphore_name(path))):
            _kernel.CloseHandle(handle)
        return bool(handle)

    class Lock:
        """The semaphore that the harness names after the path of a lock file. There is no such file."""

        def __init__(self, path: str) -> None:
            self._handles: list[wintypes.HANDLE] = []
            self.follow(path)

        def follow(self, path: str) -> None:
            handle = wintypes.HANDLE(_kernel.CreateSemaphoreW(None, 1, 1, _semaphore_name(path)))
            if not handle:
                raise ctypes.WinError(ctypes.get_last_error())
            if outcome := _kernel.WaitForSingleObject(handle, 0):
                error = ctypes.WinError(ctypes.get_last_error())
                _kernel.CloseHandle(handle)
                raise SessionLockedError(_LOCKED) if outcome == _WAIT_TIMEOUT else error
            self._handles.append(handle)

        def remove(self) -> None:
            pass

        def release(self) -> None:
            while self._handles:
                _kernel.ReleaseSemaphore(self._handles[-1], 1, None)
                _kernel.CloseHandle(self._handles.pop())

else:
    read_at = os.pread

    def rename(source: str, target: str) -> None:
        os.replace(source, target)

    def sync_folder(path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)

    # A forked child shares our locks, and would keep them for as long as it lives if we were killed.
    _lock_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()

    def _close_lock_files() -> None:
        for file in list(_lock_files):
            file.close()

    os.register_at_fork(after_in_child=_close_lock_files)

    def is_locked(path: str) -> bool:
        """`flock` cannot be asked, only tried. A shared try fails just where a writer has the lock."""
        try:
            import fcntl

            with os.fdopen(open_file(path), "rb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
        except (ImportError, OSError) as error:
            return isinstance(error, BlockingIOError)
        return False

    class Lock:
        """The harness's lock: `flock` on a file, taken without waiting. The kernel frees it if we die."""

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
            raise SessionLockedError(_LOCKED)

        def is_held(self) -> bool:
            """A lock on a file that has been removed or replaced keeps nobody out."""
            try:
                return not self._file.closed and os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path))
            except FileNotFoundError:
                return False

        def follow(self, path: str) -> None:
            """Its folder has been renamed."""
            self._path = path

        def remove(self) -> None:
            """Remove the file. That ends the lock, so nothing may be written afterwards."""
            if self.is_held():
                os.unlink(self._path)

        def release(self) -> None:
            import fcntl

            # Closing is not enough while a child that is just being started still has the descriptor too.
            with suppress(OSError, ValueError), self._file:
                fcntl.flock(self._file, fcntl.LOCK_UN)


def remove_and_release(lock: Lock) -> None:
    with suppress(OSError):  # An empty file stays behind, as after a crash.
        lock.remove()
    lock.release()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()
