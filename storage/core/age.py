"""A session's age, which is the time of its latest event. No upgrade, repair, move or copy changes it.

Times are taken from the stored rows without converting them, so a session that is refused still has an age.
"""

from collections.abc import Iterator

from turnlog.backends import Backend, Entry, Header
from turnlog.format.errors import REFUSALS
from turnlog.format.limits import MAX_SAFE_INTEGER
from turnlog.format.peek import time_of


def activity_time(header: Header, last_event_time: int | None) -> int:
    """When a session was last active. A fork's first events carry its parent's times, but it is as young as it is."""
    if last_event_time is None:
        return header.created_at
    # A log that is refused may hold any number, which a backend's index could not store.
    time = max(-MAX_SAFE_INTEGER, min(last_event_time, MAX_SAFE_INTEGER))
    return max(time, header.created_at) if header.is_seeded else time


def last_active(backend: Backend, entry: Entry) -> int | None:
    """The time of the live log's last event, in milliseconds. None if the log cannot be read."""
    header = entry.inspection.header
    if header is None or entry.last_active is not None:
        return entry.last_active
    try:
        line = backend.checkpoints.last_row(entry) if backend.checkpoints else None
        time = time_of(line) if line else None
        if time is None and line != b"":
            time = _last_time(backend, entry)
    except REFUSALS:
        return None
    return activity_time(header, time)


def latest_in_any_log(backend: Backend, entry: Entry) -> int | None:
    """The highest time of any event in the live log or a backup. None if one of them cannot be read.

    Deleting judges by this, since an event can be younger than the last one of its log.
    """
    header = entry.inspection.header
    if header is None:
        return None
    try:
        names = [None, *(log.name for log in entry.backups)]
        return activity_time(
            header, max((time for name in names for time in _times(backend, entry, name)), default=None)
        )
    except REFUSALS:
        return None


def _last_time(backend: Backend, entry: Entry) -> int | None:
    last = None
    with backend.read(entry.id) as reader:
        for block in reader.blocks():
            times = (time for line in reversed(block.split(b"\n")) if (time := time_of(line)) is not None)
            last = next(times, last)
    return last


def _times(backend: Backend, entry: Entry, backup: str | None) -> Iterator[int]:
    with backend.read(entry.id, backup=backup) as reader:
        for block in reader.blocks():
            yield from (time for line in block.split(b"\n") if (time := time_of(line)) is not None)
