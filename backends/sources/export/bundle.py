"""The files that a read-only store is made of, and the two kinds that lie loose on a disk."""

import errno
import os
import stat
from abc import ABC, abstractmethod
from typing import NamedTuple

from turnlog.backends import osfiles
from turnlog.backends.sources.export import layout
from turnlog.backends.zstd.readahead import SeekableFile


class OpenFile(NamedTuple):
    """A file of a bundle, open for reading. The receiver closes it."""

    file: SeekableFile
    location: str  # For messages.
    size: int
    modified: float  # Seconds since the epoch.
    tag: str  # Differs once the file has other contents.


class Bundle(ABC):
    """Files under the paths that `layout` describes. A method may raise `OSError` or a `TurnlogError`."""

    kind: str  # What to call it in a message, as in "an export zip".

    def __init__(self, location: str) -> None:
        self.location = location

    def exists(self) -> bool:
        """Whether there is anything at the location."""
        return os.path.exists(self.location)

    @abstractmethod
    def paths(self) -> list[str]:
        """The path of every file as it is now, with `/` between folders."""

    @abstractmethod
    def open(self, path: str) -> OpenFile:
        """Open one of `paths`."""

    def close(self) -> None:  # noqa: B027
        """Let go of what is kept open between calls. A later call opens it again."""


class SingleLog(Bundle):
    """One log file under any name, presented as an export that has only its main session."""

    kind = "a single log file"

    def paths(self) -> list[str]:
        return [layout.MAIN_LOG]

    def open(self, path: str) -> OpenFile:
        return _open_local(self.location)


class UnpackedExport(Bundle):
    """A folder into which an export zip was unpacked."""

    kind = "an unpacked export"

    def paths(self) -> list[str]:
        found = []
        folders = [""]
        for folder in folders:
            with os.scandir(osfiles.unrestricted_path(os.path.join(self.location, folder))) as items:
                for item in items:
                    # No export is deeper, and a link could lead in a circle.
                    if item.is_dir() and folder.count("/") < 3:
                        folders.append(f"{folder}{item.name}/")
                    elif item.is_symlink() and not os.path.exists(item):
                        raise OSError(errno.ENOENT, "A link leads nowhere", item.path)
                    else:
                        found.append(folder + item.name)
        return found

    def open(self, path: str) -> OpenFile:
        return _open_local(os.path.join(self.location, *path.split("/")))


def _open_local(path: str) -> OpenFile:
    file = open(osfiles.unrestricted_path(path), "rb", buffering=0, opener=osfiles.open_file)  # noqa: SIM115
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        file.close()
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return OpenFile(file, path, status.st_size, status.st_mtime, f"{status.st_ino:x}.{status.st_mtime_ns:x}")
