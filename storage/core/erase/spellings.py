"""The ways in which a string can hold a text without showing it: under JSON's escapes, or in base64."""

import base64
import json
import re
from bisect import bisect_right
from collections.abc import Iterator

ESCAPE = re.compile(r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])')
# In a row that cannot be parsed, a text may also run on from one token of a stream to the next.
_ESCAPE_OR_SEAM = re.compile(ESCAPE.pattern + '|","')
_BASE64 = re.compile(r"(?:data:[^,]{0,200};base64,)?([A-Za-z0-9+/]{6,}+={0,2})")
_DEEPEST = 8  # Each level doubles the backslashes, so no program goes this far.


class Reading:
    """A string with its escapes undone, which knows where each of its characters came from."""

    def __init__(self, source: "Reading | str", escape: re.Pattern[str] = ESCAPE) -> None:
        self._source, self._escape = source, escape
        self._escaped = source if isinstance(source, str) else source.text
        self.text: str = escape.sub(_unescaped, self._escaped)
        self._offsets: list[tuple[int, int]] = []  # After each escape: the offset here, and the one in the source.

    def origin(self, offset: int) -> int:
        """The offset in the stored string."""
        if not self._offsets:
            self._offsets, shrunk = [(0, 0)], 0
            for found in self._escape.finditer(self._escaped):
                shrunk += len(found[0]) - len(_unescaped(found))
                self._offsets.append((found.end() - shrunk, found.end()))
        here, there = self._offsets[bisect_right(self._offsets, offset, key=lambda pair: pair[0]) - 1]
        offset += there - here
        return offset if isinstance(self._source, str) else self._source.origin(offset)


def readings(text: str, *, is_broken_row: bool = False) -> Iterator[Reading]:
    """The string with one level of JSON's escapes undone, then two, and so on. It need not be JSON, or whole."""
    source: Reading | str = text
    escape = _ESCAPE_OR_SEAM if is_broken_row else ESCAPE
    for _ in range(_DEEPEST):
        if not escape.search(text):
            return
        source = Reading(source, escape)
        yield source
        text, escape = source.text, ESCAPE


def from_base64(text: str) -> tuple[str, bytes] | None:
    """If the string is base64, or a data URL: what comes before the base64, and the bytes."""
    found = _BASE64.fullmatch(text)
    if found is None or len(found[1]) % 4:
        return None
    return text[: found.start(1)], base64.b64decode(found[1])


def in_base64(text: str) -> list[str]:
    """What the base64 of any bytes that hold the text has, one of three, depending on the text's offset."""
    data = text.encode(errors="surrogatepass")
    encoded = (base64.b64encode(bytes(shift) + data).decode() for shift in range(3))
    return [each[(0, 2, 3)[shift] : (shift + len(data)) * 4 // 3] for shift, each in enumerate(encoded)]


def _unescaped(found: re.Match[str]) -> str:
    return "" if found[0] == '","' else _COMMON.get(found[0]) or json.loads(f'"{found[0]}"')


_COMMON = {"\\n": "\n", '\\"': '"', "\\\\": "\\"}
