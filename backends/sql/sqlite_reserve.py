"""Disk space that an SQLite store keeps in reserve, so that sessions can be deleted when the disk is full.

SQLite writes every change to its `-wal` file first, even a delete. The reserve is a file of random bytes beside the
database. It is removed for the length of a delete that is short of space, and written again afterwards.
"""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from turnlog.backends import osfiles
from turnlog.format.limits import MIB

logger = logging.getLogger(__name__)

_LARGEST_BYTES = 4 * MIB
# A small store needs no more than its own size, rounded up, and this much again for SQLite's `-shm` file.
_UNIT_BYTES = 64 << 10


class Reserve:
    """The file `reserve` in a folder. It holds no data, so it needs no lock or sync, and may be missing."""

    def __init__(self, database_path: str, folder: str) -> None:
        self._database_path = database_path
        self._folder = folder
        self._path = os.path.join(folder, "reserve")

    def refill(self, coming_bytes: int = 0) -> None:
        """Bring it to the size that the database calls for, as far as the disk has room. Never raises."""
        store_size = _size(self._database_path) + _size(f"{self._database_path}-wal")
        wanted = min(_LARGEST_BYTES, ((store_size + coming_bytes) // _UNIT_BYTES + 2) * _UNIT_BYTES)
        present = _size(self._path)
        if not store_size or present == wanted:
            return
        try:
            osfiles.make_folder(self._folder, owner_of=self._database_path)
            flags = os.O_CREAT | os.O_WRONLY | getattr(os, "O_NOFOLLOW", 0)  # Never write through a link.
            with open(osfiles.open_file(self._path, flags), "wb", buffering=0) as file:
                if present > wanted:
                    file.truncate(wanted)
                else:
                    file.seek(present)
                    file.write(os.urandom(wanted - present))  # A file system that compresses would not store zeros.
        except OSError as error:
            logger.info("%s is not refilled: %s", self._path, error.strerror)

    @contextmanager
    def released_if_needed(self) -> Iterator[None]:
        """Give its space up for the length of the block if the disk is nearly full."""
        is_short = False
        try:
            if is_short := shutil.disk_usage(os.path.dirname(self._database_path)).free < _LARGEST_BYTES:
                os.unlink(self._path)
        except OSError as error:
            logger.info("%s is not released: %s", self._path, error.strerror)
        try:
            yield
        finally:
            if is_short:
                self.refill()


def _size(path: str) -> int:
    with suppress(OSError):
        return os.path.getsize(path)
    return 0
