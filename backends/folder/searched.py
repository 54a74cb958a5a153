"""The file `searched.json`: which attachments each session's logs referred to when a delete last read them.

It names no session. A record is found by a hash of its folder's name and times, and holds while the sizes and times of
the logs are the same. So telling that a session has not changed takes two calls of `stat`, and opens nothing.
"""

import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import itemgetter

import msgspec

from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.lookup import Lookup
from turnlog.backends.folder.stamps import has_settled
from turnlog.backends.records import Entry


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What was found in one session."""

    folder: int  # Its folder's stamp, or 0 if a change might not have shown in that.
    logs: tuple[str, ...]  # The names of the files.
    stamp: int  # Of those files.
    keys: tuple[str, ...]  # One for each attachment.


def decode(stored: bytes) -> list[Record]:
    return msgspec.json.decode(stored, type=list[Record])


def encode(records: Iterable[Record]) -> bytes:
    return msgspec.json.encode(list(records))


class Searched:
    """The records of a folder's sessions, while one delete brings them up to date."""

    def __init__(self, lookup: Lookup, records: list[Record]) -> None:
        self._lookup = lookup
        self._earlier = records
        self.current: dict[Place, Record] = {}

    def update(self, search: Callable[[Entry], Iterable[str] | None]) -> bool:
        """Search each session that has no true record. Returns whether there was one."""
        earlier, self.current = [*self._earlier, *self.current.values()], {}
        self._earlier = []
        places, unreadable_projects = self._lookup.all_places()
        changed = self._keep_unchanged(places, {record.folder: record for record in earlier})
        if not changed and not unreadable_projects:
            return False
        # With every folder of the same name, so that an id which is stored twice is seen to be.
        names = {name for _, name in changed}
        entries = [*self._lookup.entries_at(place for place in places if place[1] in names), *unreadable_projects]
        by_stamp, has_searched = {record.stamp: record for record in earlier}, False
        for entry in entries:
            folder = os.path.dirname(entry.live.location)
            place = os.path.basename(os.path.dirname(folder)), os.path.basename(folder)
            logs = tuple(os.path.basename(log.location) for log in (entry.live, *entry.backups))
            stamp = 0
            with suppress(OSError):  # The search finds out what has become of it.
                stamp = _stamp_of_logs(folder, logs, _name_hash(place[1]), None)
            # A writer that only takes its lock changes the folder's times, and not those of the logs.
            known = by_stamp.get(stamp) if stamp and not entry.is_doubled else None
            has_searched |= known is None
            if (keys := known.keys if known else search(entry)) is not None:
                self.current[place] = Record(changed.get(place, 0), logs, stamp, tuple(keys))
        return has_searched

    def _keep_unchanged(self, places: Iterable[Place], by_folder: dict[int, Record]) -> dict[Place, int]:
        """Returns the others, each with its folder's stamp. This loop is what a delete in a large folder costs."""
        now, changed = time.time_ns(), {}
        for project, its_places in groupby(places, itemgetter(0)):
            with _within(os.path.join(self._lookup.root.path, project)) as (start, descriptor):
                for place in its_places:
                    folder, name_hash = start + place[1], _name_hash(place[1])
                    try:
                        status = os.stat(folder, dir_fd=descriptor)
                        stamp = hash((name_hash, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
                        record = by_folder.get(stamp)
                        if record and record.stamp == _stamp_of_logs(folder, record.logs, name_hash, descriptor):
                            self.current[place] = record
                        else:
                            changed[place] = stamp if has_settled(status, now) else 0
                    except OSError:
                        changed[place] = 0
        return changed


@contextmanager
def _within(folder: str) -> Iterator[tuple[str, int | None]]:
    """The start of a path in the folder, and its `dir_fd`. A short path from an open folder is quicker to follow."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError:  # As always on Windows.
        yield folder + os.sep, None
        return
    try:
        yield "", descriptor
    finally:
        os.close(descriptor)


def _name_hash(name: str) -> int:
    """It tells folders apart where a file system has no inode numbers."""
    return zlib.crc32(name.encode("utf-8", "surrogatepass"))


def _stamp_of_logs(folder: str, names: Iterable[str], stamp: int, dir_fd: int | None) -> int:
    """The hash of integers is the same in every process."""
    for name in names:
        status = os.stat(f"{folder}{os.sep}{name}", dir_fd=dir_fd)
        stamp = hash((stamp, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamp
