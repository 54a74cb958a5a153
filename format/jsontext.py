"""JSON text as logs hold it.

msgspec does the work. It refuses lone surrogates, which JavaScript writes whenever a token ends in the middle of an
emoji, so rows with one take the standard library's slower way.
"""

import json
import re
import sys
from itertools import accumulate
from typing import Any, NoReturn

import msgspec

from turnlog.format.errors import UnsupportedFormatError
from turnlog.format.limits import MAX_NESTING

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


class NestingError(UnsupportedFormatError):
    """JSON is nested too deeply to be parsed safely."""

    def __init__(self, reason: str = f"JSON is nested deeper than the limit of {MAX_NESTING} levels") -> None:
        super().__init__(reason)


def loads(text: bytes) -> Any:
    """Parse one JSON value whose nesting is within the limit. Raises ValueError if it is not one."""
    try:
        return _decode(text)
    except ValueError:
        return json.loads(text.decode(), parse_constant=_not_json, parse_int=_integer, parse_float=_finite)


def dumps(value: Any) -> bytes:
    """Compact JSON in UTF-8. The value may hold `msgspec.Raw` text, which is copied."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_decode)
        return text.encode("utf-8", "backslashreplace")


def check_nesting(text: bytes, limit: int = MAX_NESTING) -> None:
    """Raise NestingError, before any parser recurses into it, if the text is nested past the limit."""
    if len(text) <= limit:
        return
    # Deleting is the quickest way to count: it runs on memchr, and stops once there are too many.
    most = limit + 1
    if 2 * len(text) - len(text.replace(b"{", b"", most)) - len(text.replace(b"[", b"", most)) < most:
        return
    structure = _ESCAPE.sub(b"", text).translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    if any(map(limit.__lt__, accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)))):
        raise NestingError(f"JSON is nested deeper than the limit of {limit} levels")


def equal(left: Any, right: Any) -> bool:
    """Deep equality as JSON has it: unlike in Python, `true` is not `1`."""
    if type(left) is dict:
        return type(right) is dict and left.keys() == right.keys() and all(equal(v, right[k]) for k, v in left.items())
    if type(left) is list:
        return type(right) is list and len(left) == len(right) and all(map(equal, left, right))
    return bool(left == right) and (type(left) is bool) == (type(right) is bool)


def quote(value: Any) -> str:
    """A value from a log as it appears in a message: short, and without control characters."""
    text = repr(value[:80] if isinstance(value, str | list) else value)
    return text if len(text) <= 80 else text[:77] + "..."


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _integer(digits: str) -> int | float:
    # Python refuses to convert thousands of digits. JavaScript reads them as a float.
    return int(digits) if len(digits) < 4000 else _finite(digits)


def _finite(number: str) -> float:
    # JSON has no infinity to write back, so a number past the range of a float reads as the nearest one.
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))
