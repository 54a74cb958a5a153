"""Telling, without the text, that one log is another from before an erasure."""

from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Literal, NamedTuple

from turnlog.backends import Entry, StoredLog
from turnlog.core.erase.spellings import from_base64
from turnlog.core.erase.texts import MARKER, MIN_CHARACTERS
from turnlog.core.erase.walk import Passage, walk
from turnlog.core.fingerprints import WholeRows
from turnlog.core.read import SessionReader
from turnlog.format import jsontext
from turnlog.format.errors import REFUSALS
from turnlog.format.peek import loads_or_none
from turnlog.format.shapes import member

# How a row differs from its erased counterpart. "erased and more": the erasure does not explain all of it.
# "other" is another payload, and "other event" another type, seq or time.
_Difference = Literal["none", "erased", "erased and more", "other", "other event"]


class Overlap(NamedTuple):
    """How a log compares with one from which something was erased."""

    is_stale: bool  # It still has what was erased.
    is_covered: bool  # The erased log has all of its events.


class Side(NamedTuple):
    """A session in one store."""

    sessions: SessionReader
    entry: Entry

    @property
    def logs(self) -> tuple[StoredLog, ...]:
        return (self.entry.live, *self.entry.backups)

    def lines(self, log: StoredLog, *, as_stored: bool) -> Iterator[bytes]:
        """The header line and the rows: as they are stored, or in the current format."""
        with self.sessions.open_log(self.entry, None if log is self.entry.live else log.name, validate=False) as opened:
            if as_stored:
                yield opened.reader.header_line
                yield from (line for block in WholeRows(opened.reader) for line in BytesIO(block) if line.strip())
            else:
                yield opened.restoration.header.to_line()
                yield from (event.line for event in opened.events())


def overlap(side: Side, log: StoredLog, erased: Side, *, is_rewritten: bool = False) -> Overlap:
    """Compare a log with those of the erased side. After a rewrite, any payload may have become any other."""
    # An old log's events are not stable as it grows, so logs of the same version are compared by their rows.
    peers = [other for other in erased.logs if other.version == log.version]
    is_stale = False
    for other in peers or erased.logs:
        with suppress(*REFUSALS):
            old_lines, new_lines = side.lines(log, as_stored=bool(peers)), erased.lines(other, as_stored=bool(peers))
            # A move changes the header, and a fork has its own.
            is_stale |= _difference(next(old_lines), next(new_lines), False) == "erased"
            is_covered = True
            for old in old_lines:
                new = next(new_lines, None)
                difference = "other event" if new is None else _difference(old, new, is_rewritten)
                is_stale |= difference == "erased" or (difference == "erased and more" and is_covered)
                is_covered &= difference in ("none", "erased")
                # Another payload does not end the search: this side may have been pruned, and have the text further on.
                if difference == "other event":
                    break
            if is_covered:
                return Overlap(is_stale, True)
    return Overlap(is_stale, False)


def is_redaction_of(new: str, old: str) -> bool:
    """Whether `new` is `old` with the marker in place of some parts of it."""
    if (new_data := from_base64(new)) and (old_data := from_base64(old)) and len(new) == len(old):
        return new_data[1].count(MARKER[:MIN_CHARACTERS].encode()) > old_data[1].count(MARKER[:MIN_CHARACTERS].encode())
    first, *parts = new.split(MARKER)
    if new == old or not parts or not old.startswith(first):
        return False
    position = len(first)
    for part in parts[:-1]:
        if (position := old.find(part, position)) < 0:
            return False
        position += len(part)
    return old[position:].endswith(parts[-1])


def _difference(old: bytes, new: bytes, is_rewritten: bool) -> _Difference:
    if old == new:
        return "none"
    old_row, new_row = loads_or_none(old), loads_or_none(new)
    if any(member(old_row, key) != member(new_row, key) for key in ("type", "seq", "time")):
        return "other event"
    if is_rewritten:
        return "none" if jsontext.equal(old_row, new_row) else "erased"
    old_passages, new_passages = _passages(old), _passages(new)
    lost = [passage for text, passage in old_passages.items() if text not in new_passages]
    differences = {_change(passage, lost) for text, passage in new_passages.items() if text not in old_passages}
    gravest_first: tuple[_Difference, ...] = ("other", "erased and more", "erased")
    return next((difference for difference in gravest_first if difference in differences), "none")


def _passages(line: bytes) -> dict[str, Passage]:
    return {passage.text: passage for run in walk([line], lambda _: True) for passage in run.passages if passage.text}


def _change(new: Passage, lost: list[Passage]) -> _Difference:
    """What it means that the erased row has this passage in place of some of those."""
    key = new.pieces[0].key
    if key == "attachmentId" or any(is_redaction_of(new.text, old.text) for old in lost):
        return "erased"
    if MARKER in new.text and not any(is_redaction_of(old.text, new.text) for old in lost):
        return "erased" if new.is_streamed else "erased and more"
    # A text that began in an earlier row of a stream leaves no marker here, and a cleaned file has another size.
    return "none" if new.is_streamed or key == "bytes" else "other"
