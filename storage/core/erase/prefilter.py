"""Telling from a log's raw bytes that it cannot contain a fixed string, however JSON has escaped its text."""

import re
from collections.abc import Iterable

from turnlog.core.erase.spellings import in_base64

# JSON may write these in more ways than `\u`, so they are never part of a probe.
_ESCAPABLE = re.compile(r'["\\/\x00-\x1f\ud800-\udfff]')
# Outside ASCII, only these match an ASCII letter when case is ignored.
_LIKE_ASCII = {"i": "\u0130\u0131", "k": "\u212a", "s": "\u017f"}


class Prefilter:
    """Looks for the probe, which is the longest part of the string that JSON writes as it is or with `\\u`."""

    def __init__(self, fixed: str, ignore_case: bool) -> None:
        if ignore_case:  # Bytes are lowered only within ASCII, so other letters that have a case cannot be in it.
            fixed = "".join(each if each.isascii() or each.lower() == each.upper() else "\0" for each in fixed).lower()
        probe = max(_ESCAPABLE.split(fixed), key=lambda part: len(part.encode()))
        self._ignore_case = ignore_case
        lookalikes = "".join(_LIKE_ASCII.get(each, "") for each in set(probe)) if ignore_case else ""
        self.literals = [probe.encode(), *(each.encode() for each in lookalikes)]
        characters = {*probe, *lookalikes, *(probe.upper() if ignore_case else "")}
        # The first unit of each in UTF-16, which is what follows `\u`.
        self.units = sorted(each.encode("utf-16-be")[:2].hex().encode() for each in characters)
        self._escape = re.compile(rb"\\u(?i:%b)" % b"|".join(self.units))

    def may_match(self, block: bytes) -> bool:
        """False only if no text in these whole rows contains the string."""
        text = block.lower() if self._ignore_case else block
        return any(spelling in text for spelling in self.literals) or self._escape.search(block) is not None


class SpellingsPrefilter:
    """The same for several texts, and for every spelling that the walker reads."""

    def __init__(self, texts: Iterable[str]) -> None:
        probes = [Prefilter(spelling, False) for text in texts for spelling in (text, *in_base64(text))]
        self._literals = [literal for probe in probes for literal in probe.literals]
        # JSON within a string may have the backslash of an escape escaped in turn.
        units = {b"005c", *(unit for probe in probes for unit in probe.units)}
        self._escape = re.compile(rb"\\u(?i:%b)" % b"|".join(units))

    def __call__(self, rows: bytes) -> bool:
        """False only if no string in these whole rows has one of the texts."""
        return any(literal in rows for literal in self._literals) or self._escape.search(rows) is not None
