"""Choosing among the copies of a session that a sync or move tool has left in several projects."""

from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import NamedTuple

from turnlog.backends import Entry
from turnlog.backends.contract import SessionsFolder
from turnlog.core.fingerprints import WholeRows
from turnlog.core.history.containment import is_prefix
from turnlog.core.read import SessionReader
from turnlog.format.errors import REFUSALS
from turnlog.format.repairs.fault import Fault


class Copy(NamedTuple):
    """One copy, and a reader that sees no other."""

    entry: Entry
    sessions: SessionReader


class Merge(NamedTuple):
    """The copy to keep, and those that become its backups."""

    folder: SessionsFolder
    kept: Copy
    others: list[Entry]

    @property
    def fault(self) -> Fault:
        """What `repair` reports."""
        problem = f"it is stored {len(self.others) + 1} times, so the harness lists no session of the folder"
        action = f"keep {self.kept.entry.live.location!r}, which has all the events, and make each other log its backup"
        return Fault("stored-twice", None, problem, action)

    def carry_out(self) -> None:
        """Leave only the kept copy."""
        self.folder.merge_copies(self.kept.entry, self.others)


def plan_merge(sessions: SessionReader, entry: Entry) -> Merge | None:
    """None unless the session is in several projects, and one copy has all the events of the others."""
    folder = sessions.backend.folder
    if folder is None or not entry.is_doubled:
        return None
    copies = [
        Copy(each, SessionReader(folder.with_known_locations({each.id: each.live.location}), sessions.event_types))
        for each in folder.copies(entry.id)
    ]
    headers = [copy.entry.inspection.header for copy in copies]
    if len(copies) < 2 or not all(header and header.id == entry.id for header in headers):
        return None
    # Of equal copies, the one that was written last is where the user has moved the session to.
    copies.sort(key=lambda copy: (not copy.entry.obstacle, copy.entry.live.version, copy.entry.live.modified))
    for kept in reversed(copies):
        others = [copy for copy in copies if copy is not kept]
        if all(_is_beginning(other, kept) for other in others):
            return Merge(folder, kept, [other.entry for other in others])
    return None


def _is_beginning(shorter: Copy, longer: Copy) -> bool:
    """Compare the rows, since both logs may be faulty, and then the events, since one may have been upgraded."""
    with suppress(*REFUSALS):
        rows = _rows(longer)
        if all(row == next(rows, None) for row in _rows(shorter)):
            return True
        with (
            shorter.sessions.open_log(shorter.entry, None, validate=False, with_subagents=False) as beginning,
            longer.sessions.open_log(longer.entry, None, validate=False, with_subagents=False) as whole,
        ):
            return is_prefix(beginning, whole)
    return False


def _rows(copy: Copy) -> Iterator[bytes]:
    with copy.sessions.backend.read(copy.entry.id) as reader:
        for block in WholeRows(reader):
            yield from filter(None, map(bytes.strip, BytesIO(block)))
