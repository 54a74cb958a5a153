r"""The file operations of `osfiles` on Windows.

Four things differ from POSIX:

- An open file can be renamed or deleted only if it was opened with delete sharing, which `os.open` does not ask for.
- Even then no other file can be renamed over it, and its folder cannot be renamed.
- A path may not pass 260 characters, or hold a name such as `con` or `aux.1`, unless it begins with `\\?\`.
- The harness's lock is a named semaphore, not a file.
"""

import ctypes
import errno
import hashlib
import msvcrt
import os
import re
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import wintypes
from typing import TypeVar

from turnlog.format.errors import SessionLockedError

assert sys.platform == "win32"  # Tells mypy to check the rest for Windows only.

_T = TypeVar("_T")

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = _kernel.CreateSemaphoreW.restype = _kernel.OpenSemaphoreW.restype = wintypes.HANDLE
_security = ctypes.WinDLL("advapi32", use_last_error=True)

# From the Windows headers.
_GENERIC_READ, _GENERIC_WRITE, _SYNCHRONIZE = 0x80000000, 0x40000000, 0x100000
_SHARE_NOTHING, _SHARE_READ_WRITE_DELETE = 0, 7
_CREATE_NEW, _CREATE_ALWAYS, _OPEN_EXISTING, _OPEN_ALWAYS, _TRUNCATE_EXISTING = 1, 2, 3, 4, 5
_FILE_ATTRIBUTE_NORMAL = 0x80
_INVALID_HANDLE = wintypes.HANDLE(-1).value
_MOVEFILE_REPLACE_EXISTING, _MOVEFILE_WRITE_THROUGH = 0x1, 0x8
_ERROR_ACCESS_DENIED, _ERROR_SHARING_VIOLATION = 5, 32
_WAIT_TIMEOUT = 0x102
_SE_FILE_OBJECT, _OWNER_SECURITY_INFORMATION = 1, 1
_PROCESS_TOKEN, _TOKEN_USER = wintypes.HANDLE(-4), 1
_LOCAL_SYSTEM_SID, _ADMINISTRATORS_SID = 22, 26

_PREFIX, _NETWORK_PREFIX = "\\\\?\\", "\\\\?\\UNC\\"
_FORBIDDEN_IN_NAMES = re.compile(r'[<>:"|?*\x00-\x1f]')
_IN_USE = (_ERROR_ACCESS_DENIED, _ERROR_SHARING_VIOLATION)
# Long enough for a listing, a virus scanner or an indexer to let go of a file.
_PATIENCE_SECONDS = 2.0


def open_file(path: str, flags: int = os.O_RDONLY) -> int:
    """Open a file and return its descriptor. Others can still rename and delete the file."""
    if flags & os.O_RDWR:
        access = _GENERIC_READ | _GENERIC_WRITE
    else:
        access = _GENERIC_WRITE if flags & os.O_WRONLY else _GENERIC_READ
    if not flags & os.O_CREAT:
        disposition = _TRUNCATE_EXISTING if flags & os.O_TRUNC else _OPEN_EXISTING
    elif flags & os.O_EXCL:
        disposition = _CREATE_NEW
    else:
        disposition = _CREATE_ALWAYS if flags & os.O_TRUNC else _OPEN_ALWAYS
    # Another process may be in `_is_open`, which shuts everyone else out for an instant.
    handle = _retry_while_in_use(
        lambda: _open_handle(path, access, _SHARE_READ_WRITE_DELETE, disposition), (_ERROR_SHARING_VIOLATION,)
    )
    try:
        return msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)
    except OSError:
        _kernel.CloseHandle(wintypes.HANDLE(handle))
        raise


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Read up to `size` bytes from `offset`."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


def make_folder(path: str, *, owner_of: str | None = None) -> None:
    """Make a folder, unless it exists. It inherits its parent's permissions, so `owner_of` is not needed here."""
    # With mode 0o700, Python would shut out the store's owner when an administrator makes the folder.
    with suppress(FileExistsError):
        os.mkdir(path)


def is_trusted(path: str) -> bool:
    """Whether a file belongs to this user, to one of this user's groups, or to the administrators or the system."""
    owner, descriptor, is_member = wintypes.LPVOID(), wintypes.LPVOID(), wintypes.BOOL()
    results = ctypes.byref(owner), None, None, None, ctypes.byref(descriptor)
    if code := _security.GetNamedSecurityInfoW(path, _SE_FILE_OBJECT, _OWNER_SECURITY_INFORMATION, *results):
        raise _error(code, path)
    try:
        if not owner:  # The file system records no owners.
            return True
        _security.CheckTokenMembership(None, owner, ctypes.byref(is_member))
        is_admin = any(_security.IsWellKnownSid(owner, kind) for kind in (_ADMINISTRATORS_SID, _LOCAL_SYSTEM_SID))
        return bool(is_member) or is_admin or _is_this_user(owner)
    finally:
        _kernel.LocalFree(descriptor)


def _is_this_user(sid: wintypes.LPVOID) -> bool:
    user, size = (wintypes.LPVOID * 64)(), wintypes.DWORD()  # It begins with a pointer to the user's SID.
    if not _security.GetTokenInformation(_PROCESS_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), ctypes.byref(size)):
        raise ctypes.WinError(ctypes.get_last_error())
    return bool(_security.EqualSid(sid, wintypes.LPVOID(user[0])))


def flush(descriptor: int, data_only: bool) -> None:
    """The system call behind `osfiles.sync`."""
    os.fsync(descriptor)


def rename(source: str, target: str) -> None:
    """Rename a file or a folder in one durable step, replacing a file that is at `target`."""

    def move() -> None:
        if not _kernel.MoveFileExW(source, target, _MOVEFILE_REPLACE_EXISTING | _MOVEFILE_WRITE_THROUGH):
            raise _error(ctypes.get_last_error(), target)

    _retry_while_in_use(move)


def hard_link(source: str, target: str) -> None:
    """The system call behind `osfiles.link`."""
    os.link(source, target)


def unlink(path: str) -> None:
    """Remove a file or a link. On some file systems its name stays until the last reader has closed it."""
    _retry_while_in_use(lambda: os.unlink(path))


def can_replace(path: str) -> bool:
    """Whether another file can be renamed over this one now. It cannot while any program has it open."""
    return not _is_open(path)


def require_movable(folder: str) -> None:
    """Raise `OSError` if open files keep a folder from being renamed, after waiting a moment for them to close."""

    def check() -> None:
        for parent, _, names in os.walk(folder):
            for name in names:
                if _is_open(path := os.path.join(parent, name)):
                    raise _error(_ERROR_SHARING_VIOLATION, path)

    _retry_while_in_use(check)


def is_valid_name(name: str) -> bool:
    """Whether the system allows these characters in a file's name."""
    return not _FORBIDDEN_IN_NAMES.search(name)


def unrestricted_path(path: str) -> str:
    """The form of an absolute path below which any name and length can be used."""
    if path.startswith(_PREFIX):
        return path
    path = os.path.abspath(path)
    return _NETWORK_PREFIX + path[2:] if path.startswith("\\\\") else _PREFIX + path


def usual_path(path: str) -> str:
    """The reverse of `unrestricted_path`, for messages."""
    if path.startswith(_NETWORK_PREFIX):
        return "\\\\" + path.removeprefix(_NETWORK_PREFIX)
    return path.removeprefix(_PREFIX)


def is_locked(path: str) -> bool:
    """Whether a writer holds the lock named after this path. Its semaphore exists only while somebody has it open."""
    if handle := wintypes.HANDLE(_kernel.OpenSemaphoreW(_SYNCHRONIZE, False, _semaphore_name(path))):
        _kernel.CloseHandle(handle)
    return bool(handle)


class Lock:
    """The harness's write lock: a semaphore named after the path of a lock file. The file itself is never made.

    Making one takes the lock without waiting. That raises `SessionLockedError` if another writer has it, and
    `FileNotFoundError` if the file's folder is missing.
    """

    def __init__(self, path: str) -> None:
        self._handles: list[wintypes.HANDLE] = []
        self._release = weakref.finalize(self, _release_all, self._handles)  # Also if the lock is just dropped.
        self.follow(path)
        try:
            os.stat(os.path.dirname(path))
        except OSError:
            self.release()
            raise

    def is_held(self) -> bool:
        """Whether it still keeps other writers out."""
        return bool(self._handles)

    def follow(self, path: str) -> None:
        """Keep the lock after its folder has been renamed, by taking the semaphore of the new path too."""
        handle = wintypes.HANDLE(_kernel.CreateSemaphoreW(None, 1, 1, _semaphore_name(path)))
        if not handle:
            raise _error(ctypes.get_last_error(), path)
        if outcome := _kernel.WaitForSingleObject(handle, 0):
            error = _error(ctypes.get_last_error(), path)
            _kernel.CloseHandle(handle)
            if outcome == _WAIT_TIMEOUT:
                raise SessionLockedError("another writer has it open", hint="Try again when that one has finished")
            raise error
        self._handles.append(handle)
        self._path = path

    def remove(self) -> None:
        """There is no lock file to remove."""

    def release(self) -> None:
        """Give up the lock. It may be called twice."""
        self._release()


def _release_all(semaphores: list[wintypes.HANDLE]) -> None:
    while semaphores:
        handle = semaphores.pop()
        _kernel.ReleaseSemaphore(handle, 1, None)
        _kernel.CloseHandle(handle)


def _semaphore_name(path: str) -> str:
    """The name that the harness uses. `path` is absolute and normalised already."""
    digest = hashlib.sha256(usual_path(path).lower().encode("utf-8", "surrogatepass")).hexdigest()
    return f"Local\\dsh-session-lock-{digest}"


def _open_handle(path: str, access: int, sharing: int, disposition: int) -> int:
    arguments = wintypes.DWORD(access), sharing, None, disposition, _FILE_ATTRIBUTE_NORMAL, None
    handle: int = _kernel.CreateFileW(path, *arguments)
    if handle == _INVALID_HANDLE:
        raise _error(ctypes.get_last_error(), path)
    return handle


def _is_open(path: str) -> bool:
    """Windows cannot be asked. Opening the file without sharing fails exactly when somebody else has it open."""
    try:
        _kernel.CloseHandle(wintypes.HANDLE(_open_handle(path, _GENERIC_READ, _SHARE_NOTHING, _OPEN_EXISTING)))
    except OSError as error:
        return error.winerror == _ERROR_SHARING_VIOLATION
    return False


def _retry_while_in_use(call: Callable[[], _T], codes: tuple[int, ...] = _IN_USE) -> _T:
    """Other programs open files for a moment all the time, and Windows then refuses to rename or delete them."""
    pause, deadline = 0.001, time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return call()
        except OSError as error:
            if error.winerror not in codes or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.05)


def _error(code: int, path: str) -> OSError:
    """An `OSError` of the class that fits the code, such as `FileNotFoundError`."""
    reason = "Another program has the file open" if code == _ERROR_SHARING_VIOLATION else ctypes.FormatError(code)
    return OSError(errno.EINVAL, reason.strip().rstrip("."), path, code)
