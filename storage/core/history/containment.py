"""Comparing two logs by their events, where their bytes differ because one was upgraded or moved."""

from turnlog.backends import Entry
from turnlog.core.read import OpenLog, SessionReader
from turnlog.format.errors import REFUSALS


def is_prefix(shorter: OpenLog, longer: OpenLog) -> bool:
    """Whether the events of one log are the first events of another."""
    others = longer.events()
    return all(event == next(others, None) for event in shorter.events())


def is_within(sessions: SessionReader, entry: Entry, backup: str, other: str | None = None) -> bool | None:
    """Whether all of a backup's events are in another backup, or in the live log. None if either cannot be read."""
    try:
        with (
            sessions.open_log(entry, backup, validate=False, with_subagents=False) as shorter,
            sessions.open_log(entry, other, validate=False, with_subagents=False) as longer,
        ):
            return is_prefix(shorter, longer)
    except REFUSALS:
        return None
