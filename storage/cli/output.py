"""All that the command prints goes through here, so that a log cannot steer the terminal, nor a password reach it."""

import codecs
import json
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from turnlog.backends import without_password
from turnlog.format import jsontext

# C0 but for the tab, DEL and C1; the bidirectional controls; line and paragraph separators; lone surrogates.
_CONTROL = re.compile(r"[\x00-\x08\n-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NOT_ASCII = re.compile(r"[^ -~]+")

# What the arguments hold that must not be repeated, and what to print in its place.
_masks: dict[str, str] = {}


def prepare(arguments: Iterable[str]) -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed before we started.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")
    # The library hides the password of a store. A URL in the wrong place comes back as an id or in a usage error.
    for argument in arguments:
        url = "".join(argument.partition("://")[1:])
        if (masked := without_password(url)) != url:
            for spelling in (url, repr(url)[1:-1], json.dumps(url, ensure_ascii=False)[1:-1]):
                _masks[spelling] = re.sub(r'["\\]', "?", masked)


def finish() -> None:
    """Python flushes once more as it exits, and would complain of a stream that has already failed."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def escaped(text: str, *, keep_tabs: bool = False) -> str:
    """The text as one harmless line that standard output can encode."""
    text = _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), _masked(text))
    if not text.isascii():
        text = text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
    return text if keep_tabs else text.replace("\t", r"\t")


def escaped_json(text: str) -> str:
    """One line of JSON with the same value, and nothing in it that a terminal would act on."""
    # A raw tab or CR can only be space between tokens, where an escape would not be JSON.
    text = text.replace("\t", " ").replace("\r", " ")
    unsafe = _CONTROL if codecs.lookup(sys.stdout.encoding).name == "utf-8" else _NOT_ASCII
    return unsafe.sub(lambda found: json.dumps(found[0])[1:-1], text)


def lines(texts: Iterable[str]) -> bool:
    """Print results. False if the reader has left, which is no error and must not change the exit status."""
    return _write(escaped(text, keep_tabs=True) for text in texts)


def prepared_lines(texts: Iterable[str]) -> bool:
    """Like `lines`, for lines whose text from a log has been escaped already and that may have colours."""
    return _write(texts)


def objects(values: Iterable[Any]) -> bool:
    """Like `lines`, with each value as one line of JSON."""
    return _write(escaped_json(_masked(jsontext.dumps(value).decode())) for value in values)


def say(text: str, end: str = "\n") -> None:
    """Print what is not a result. The work goes on even if nobody listens."""
    with suppress(OSError):
        print(escaped(text), end=end, file=sys.stderr, flush=True)


def error(text: str) -> None:
    say(f"turnlog: {text}")


def _write(texts: Iterable[str]) -> bool:
    try:
        sys.stdout.writelines(f"{text}\n" for text in texts)
        sys.stdout.flush()
    except BrokenPipeError:
        return False
    return True


def _masked(text: str) -> str:
    for secret, mask in _masks.items():
        text = text.replace(secret, mask)
    return text
