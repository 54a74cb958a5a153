"""Replacing some texts by the marker: in a string, in bytes, and in the rows of a log."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from turnlog.conversation.signatures import REDACTED, drop_changed_signatures
from turnlog.core.erase.prefilter import SpellingsPrefilter
from turnlog.core.erase.spellings import ESCAPE, from_base64, readings
from turnlog.core.erase.walk import Passage, Row, Run, walk
from turnlog.format import jsontext
from turnlog.format.attachments import ID_PREFIX, AttachmentRef, reference_of
from turnlog.format.errors import ConfigError, InvalidEventError
from turnlog.format.peek import loads_or_none

MARKER = REDACTED
MIN_CHARACTERS = 4
_SHORTEST_BEGINNING = 8  # Less of a text than this, at the end of a title, may well be something else.
_JSON_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"|(-?\d[\d.eE+-]*)')


class Edit(NamedTuple):
    """Puts a text in place of a part of a string."""

    start: int
    end: int
    text: str = MARKER


class CleanFile(NamedTuple):
    """The cleaned copy of an attachment."""

    digest: str
    size: int


class Texts:
    """The texts to erase. Nothing here puts one of them into a message or a `repr`."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = list(dict.fromkeys([texts] if isinstance(texts, str) else texts))
        if not self.texts or not all(isinstance(text, str) for text in self.texts):
            raise ConfigError("give the texts to redact, as one or more strings")
        if any(len(text.strip()) < MIN_CHARACTERS for text in self.texts):
            raise ConfigError(f"a text of fewer than {MIN_CHARACTERS} characters cannot be redacted")
        if any(text in MARKER for text in self.texts):
            raise ConfigError("a text that is part of the marker itself cannot be redacted")
        self.longest = max(map(len, self.texts))
        self._may_hold = SpellingsPrefilter(self.texts)
        self._may_hold_beginning = SpellingsPrefilter(text[:_SHORTEST_BEGINNING] for text in self.texts)

    def edits(self, text: str, *, is_broken_row: bool = False, may_be_cut_short: bool = False) -> list[Edit]:
        """What takes the texts out of a string, in order. If the string is JSON, it stays so."""
        edits = [Edit(*span) for span in self._spans(text)]
        if edits and text.lstrip().startswith(("{", "[")) and loads_or_none(_encoded(text)) is not None:
            edits = _keeping_json(text, edits)
        for reading in readings(text, is_broken_row=is_broken_row):
            spans = (
                (reading.origin(start), reading.origin(end), end - start) for start, end in self._spans(reading.text)
            )
            edits += (Edit(start, end) for start, end, length in spans if end - start != length)
        if may_be_cut_short:
            edits += self._beginnings(text.removesuffix("…").removesuffix("..."))
        if not edits and (found := from_base64(text)) and (data := self.overwritten(found[1])) != found[1]:
            return [Edit(len(found[0]), len(text), base64.b64encode(data).decode())]
        return _merged(edits)

    def cleaned(self, text: str, *, may_be_cut_short: bool = False) -> str:
        """The string without the texts."""
        return edited(text, self.edits(text, may_be_cut_short=may_be_cut_short))

    def overwritten(self, data: bytes) -> bytes:
        """Binary data without the texts. Each gives way to as many bytes, so that lengths and offsets still hold."""
        for text in sorted(map(_encoded, self.texts), key=len, reverse=True):
            data = data.replace(text, MARKER.encode().ljust(len(text), b"*")[: len(text)])
        return data

    def count(self, blocks: Iterable[bytes]) -> int:
        """In how many places the rows have a text. Raises if one of them must not change."""
        return sum(len(edits) for run in walk(blocks, self._may_hold) for _, edits in self._edits_of(run, False))

    def rows(self, blocks: Iterable[bytes], files: Mapping[str, CleanFile]) -> Iterator[tuple[bytes, bytes]]:
        """The rows as they are, and without the texts. `files` are the attachments to replace, by digest."""

        def is_wanted(rows: bytes) -> bool:
            return self._may_hold_beginning(rows) or (bool(files) and b"attachmentId" in rows)

        for run in walk(blocks, is_wanted):
            for passage in run.passages if files else ():
                _point_at_clean_file(passage, files)
            for passage, edits in list(self._edits_of(run, True)):
                _apply(passage, edits)
            yield from ((row.line, _line_of(row)) for row in run.rows)

    def cleaned_reference(self, ref: AttachmentRef, files: Mapping[str, CleanFile]) -> AttachmentRef:
        """What the cleaned rows refer to in place of this."""
        digest = files[ref.digest].digest if ref.digest in files else ref.digest
        return AttachmentRef(digest, ref.file_name and self.cleaned(ref.file_name))

    def _edits_of(self, run: Run, with_beginnings: bool) -> Iterator[tuple[Passage, list[Edit]]]:
        for passage in run.passages:
            text = passage.text
            if passage.is_number:
                edits = [Edit(0, len(text))] if text in self.texts else []
            elif len(text) >= MIN_CHARACTERS:
                is_cut = with_beginnings and not passage.name and passage.may_be_cut_short
                edits = self.edits(text, is_broken_row=passage.is_broken_row, may_be_cut_short=is_cut)
            else:
                continue
            if edits and passage.name:
                raise InvalidEventError(f"the text is part of {passage.name}, which must stay, so it was left whole")
            if edits:
                yield passage, edits

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for wanted in self.texts:
            start = -1
            while (start := text.find(wanted, start + 1)) >= 0:
                yield start, start + len(wanted)

    def _beginnings(self, text: str) -> Iterator[Edit]:
        """For a string that ends with the beginning of a text, as a title does that was cut there."""
        for wanted in self.texts:
            start = max(len(text) - len(wanted), 0) - 1
            while (start := text.find(wanted[:_SHORTEST_BEGINNING], start + 1)) >= 0:
                if wanted.startswith(text[start:]):
                    yield Edit(start, len(text))


def edited(text: str, edits: Iterable[Edit]) -> str:
    """The string after edits that are in order."""
    parts: list[str] = []
    position = 0
    for edit in edits:
        parts += text[position : edit.start], edit.text
        position = edit.end
    return "".join([*parts, text[position:]])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _merged(edits: list[Edit]) -> list[Edit]:
    merged: list[Edit] = []
    for edit in sorted(edits):
        if merged and edit.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(edit.end, merged[-1].end))
        else:
            merged.append(edit)
    return merged


def _keeping_json(text: str, edits: list[Edit]) -> list[Edit]:
    """Within JSON, half of an escape is no part of a text, and a number can only give way to a string."""
    halves = {offset for found in ESCAPE.finditer(text) for offset in range(found.start() + 1, found.end())}
    numbers = {at: found for found in _JSON_VALUE.finditer(text) if found[1] for at in range(*found.span())}
    kept = []
    for edit in edits:
        if (number := numbers.get(edit.start)) and edit.end <= number.end():
            kept += [Edit(*number.span(), f'"{MARKER}"')] if number.span() == edit[:2] else []
        elif edit.start not in halves and edit.end not in halves:
            kept.append(edit)
    return kept


def _apply(passage: Passage, edits: list[Edit]) -> None:
    """Change the parsed rows. The marker goes into the piece in which the text began, and every piece stays."""
    end, first = 0, 0
    for row, holder, key, old in passage.pieces:
        start, end = end, end + len(old)
        own = []
        while first < len(edits) and (edit := edits[first]).start < end:
            own.append(Edit(max(edit.start - start, 0), edit.end - start, edit.text if edit.start >= start else ""))
            if edit.end > end:
                break
            first += 1
        if (new := edited(old, own)) == old:
            continue
        row.is_changed = True
        if holder is None:
            row.value = new
        elif passage.is_key:
            _rename(holder, key, new)
        else:
            holder[key] = new


def _rename(holder: dict[str, Any], old: str, new: str) -> None:
    while new in holder:
        new += "*"
    members = [(new if key == old else key, value) for key, value in holder.items()]
    holder.clear()
    holder.update(members)


def _point_at_clean_file(passage: Passage, files: Mapping[str, CleanFile]) -> None:
    row, holder, key, _ = passage.pieces[0]
    if passage.is_key and key == "attachment" and (ref := reference_of(holder)) and ref.digest in files:
        clean = files[ref.digest]
        holder[key] |= {"attachmentId": ID_PREFIX + clean.digest} | (
            {"bytes": clean.size} if "bytes" in holder[key] else {}
        )
        row.is_changed = True


def _line_of(row: Row) -> bytes:
    if not row.is_changed:
        return row.line
    if isinstance(row.value, str):
        return row.value.encode(errors="surrogateescape")
    drop_changed_signatures(jsontext.loads(row.line), row.value)
    return jsontext.dumps(row.value) + (b"\n" if row.line.endswith(b"\n") else b"")
