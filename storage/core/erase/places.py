"""Reading the places with text that are not a log's rows: torn tails, and attached files."""

import codecs
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from turnlog.backends import Backend, WritableAttachments
from turnlog.core.attachments.carry import is_stored
from turnlog.core.attachments.content import pending_holder
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import REFUSALS

_BY_MARK = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def plain_tail(tail: bytes) -> bytes:
    """A torn tail as text. Of a compressed one, that is as much as can be decompressed."""
    from turnlog.backends.zstd import frames, readahead  # Slow to import, and a store in SQL may never need them.

    if not tail.startswith(readahead.MAGIC):
        return tail
    pieces: list[bytes] = []
    with suppress(*REFUSALS):
        pieces.extend(frames.text_of_tail(tail))
    return b"".join(pieces)


def tail_forms(tail: bytes) -> list[bytes]:
    """What to search of a torn tail. A frame that cannot be decompressed may still have a text as it is."""
    return list(dict.fromkeys([plain_tail(tail), tail])) if tail else []


def unused_files(backend: Backend, session_id: str, used: Iterable[AttachmentRef]) -> list[AttachmentRef]:
    """The attachments that a session holds besides those that its logs refer to, such as an upload never sent."""
    attachments = backend.attachments
    if not isinstance(attachments, WritableAttachments) or attachments.is_empty():
        return []
    held = {hold.digest for holder in (session_id, pending_holder(session_id)) for hold in attachments.holds(holder)}
    # A hold does not tell a file from an image.
    files = [AttachmentRef(digest, "") for digest in sorted(held - {ref.digest for ref in used})]
    return [ref if is_stored(backend, ref) else AttachmentRef(ref.digest) for ref in files]


class FileText:
    """An attached file as text, in parts. `encode` gives back the same bytes, whatever kind of file it is."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        rest = iter(chunks)
        first = next(rest, b"")
        self._chunks = chain([first], rest)
        self._encoding = _BY_MARK.get(first[:2], "utf-8")
        self._errors = "surrogateescape" if self._encoding == "utf-8" else "surrogatepass"
        self.is_binary = self._encoding == "utf-8" and b"\0" in first
        self.leftover = b""  # Half a character at the file's end.

    def __iter__(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder(self._encoding)(self._errors)
        yield from map(decoder.decode, self._chunks)
        self.leftover = decoder.getstate()[0]

    def encode(self, text: str) -> bytes:
        return text.encode(self._encoding, self._errors)
