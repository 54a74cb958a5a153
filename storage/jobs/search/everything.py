"""Searching all that a session has, for `grep --backups`. It finds whatever `redact` would replace."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain

from turnlog.backends import Backend, Entry
from turnlog.core.attachments import read_checked
from turnlog.core.erase.places import FileText, tail_forms, unused_files
from turnlog.core.erase.spellings import from_base64, readings
from turnlog.core.erase.walk import walk
from turnlog.core.manifest import Manifest
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import AttachmentNotFoundError
from turnlog.report import Match

_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ufffd\udc80-\udcff]+")
_SHORTEST_IN_BINARY = 4  # Anything shorter is there by chance.


class Searcher:
    """Looks for a pattern in every spelling. `may_hold` rules rows out by their bytes.

    `line_ends` is how many of them a match runs over.
    """

    def __init__(
        self,
        pattern: re.Pattern[str],
        lines_in: Callable[[str], list[str]],
        may_hold: Callable[[bytes], bool],
        line_ends: int,
    ):
        self._pattern, self._lines_in, self._may_hold, self._line_ends = pattern, lines_in, may_hold, line_ends

    def rows(self, blocks: Iterable[bytes]) -> Iterator[tuple[int | None, str]]:
        """The matching lines in rows of any version, each once for a row, with the row's seq if it has one."""
        for run in walk(blocks, self._may_hold):
            found = (
                (passage.pieces[0].row.seq, line)
                for passage in run.passages
                if not passage.is_number or self._pattern.fullmatch(passage.text)
                for line in self._lines(passage.text, passage.is_broken_row)
            )
            yield from dict.fromkeys(found)

    def tail(self, tail: bytes, backup: str | None = None) -> list[Match]:
        """The matches in a torn tail, whether it was saved or still ends a log."""
        lines = next(filter(None, ([line for _, line in self.rows([form])] for form in tail_forms(tail))), [])
        return [Match(None, line, backup, "torn tail") for line in dict.fromkeys(lines)]

    def beside_logs(self, backend: Backend, entry: Entry, refs: Collection[AttachmentRef]) -> Iterator[Match]:
        """The matches in saved tails, labels, the manifest, these attachments, and the session's others."""
        for name in entry.tails:
            yield from self.tail(backend.read_tail(entry.id, name))
        for key, value in entry.labels.items():
            yield from (Match(None, line, None, f"label {key}") for line in self._lines(value) or self._lines(key))
        for text in filter(None, Manifest.of(entry).texts):
            yield from (Match(None, line, None, "manifest") for line in self._lines(text))
        for ref in (*refs, *unused_files(backend, entry.id, refs)):
            place = "attached image" if ref.file_name is None else f"attached file {ref.file_name}".strip()
            with suppress(AttachmentNotFoundError):
                file = FileText(read_checked(backend, ref))
                for text in _whole_lines(file, self._line_ends):
                    lines = self._lines_in_binary(text) if file.is_binary else self._lines(text)
                    yield from (Match(None, line, None, place) for line in lines)

    def _lines(self, text: str, is_broken_row: bool = False) -> list[str]:
        """The matches in the first spelling that has any."""
        spellings = chain([text], (each.text for each in readings(text, is_broken_row=is_broken_row)))
        if lines := next(filter(None, map(self._lines_in, spellings)), None):
            return lines
        found = from_base64(text)
        return self._lines_in_binary(found[1].decode(errors="replace")) if found else []

    def _lines_in_binary(self, text: str) -> list[str]:
        parts = (part for part in _NOT_TEXT.split(text) if len(part) >= _SHORTEST_IN_BINARY)
        return self._lines("\n".join(parts)) if self._pattern.search(text) or "\\" in text else []


def _whole_lines(parts: Iterable[str], overlap: int) -> Iterator[str]:
    """Stretches of whole lines. Each begins with the last `overlap` lines of the one before."""
    held: list[str] = []
    for part in parts:
        lines, separator, rest = part.rpartition("\n")
        if separator:
            yield (text := "".join([*held, lines]))
            held = [f"{line}\n" for line in text.rsplit("\n", overlap)[-overlap:]] if overlap else []
        held.append(rest)
    yield "".join(held)
