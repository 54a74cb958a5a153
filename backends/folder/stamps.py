"""Telling from a folder's times that its names have not changed."""

import os
import time
from typing import NamedTuple

# A second change within one tick of the file system's clock leaves a folder's time as it is. These are safely longer
# than a tick, for file systems that store fractions of a second and for those that do not.
_FINE_TICK_NS = 50_000_000
_COARSE_TICK_NS = 2_000_000_000


class FolderStamp(NamedTuple):
    """What shows that a folder's names have changed."""

    identity: tuple[int, ...]
    is_reliable: bool  # False if the folder has changed so recently that another change might not show.

    def proves_unchanged(self, now: "FolderStamp") -> bool:
        return self.is_reliable and self.identity == now.identity


UNKNOWN = FolderStamp((), False)


def stamp_of(path: str) -> FolderStamp:
    now = time.time_ns()
    try:
        status = os.stat(path)
    except OSError:
        return UNKNOWN
    return FolderStamp((status.st_ino, status.st_mtime_ns, status.st_ctime_ns), has_settled(status, now))


def has_settled(status: os.stat_result, now: int) -> bool:
    """Whether any later change will show in a folder's times. `now` is from before they were read, in nanoseconds."""
    tick = _FINE_TICK_NS if status.st_mtime_ns % 1_000_000_000 else _COARSE_TICK_NS
    return now - max(status.st_mtime_ns, status.st_ctime_ns) > tick
