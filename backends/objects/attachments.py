"""Attachments in turnlog's object layout. docs/object-layout.md describes the objects.

There is no lock, so a writer and a deleter each announce themselves and then look for the other. The writer creates
its hold and then lists the content. The deleter marks the content as condemned and then lists the holds. At least one
of them sees the other: either the deleter spares the content, or the writer stores it again as a new *generation*,
which the mark does not cover.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import IO

from turnlog.backends.attachments import Attachments, Hold, Search, WritableAttachments, holder_name, not_stored
from turnlog.backends.blobs import Blob
from turnlog.backends.objects import layout
from turnlog.backends.objects.blobs import Blobs, concurrently, name_of
from turnlog.backends.objects.marker import Marker
from turnlog.backends.records import Entry
from turnlog.format.attachments import AttachmentRef
from turnlog.format.limits import MIB

_CONTENTS = f"{layout.ATTACHMENTS}/contents"
_HOLDS = f"{layout.ATTACHMENTS}/holds"
_PART_BYTES = 8 * MIB
_PART = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})-of-([0-9]{1,9})")
_MARK = re.compile(r"([0-9]{1,9})\.condemned-\w+")
_HOLD = re.compile(r"[0-9a-f]{64}\.\w+")


class _Content:
    """The objects of one content, as a listing showed them."""

    def __init__(self, blobs: Blobs, digest: str) -> None:
        self.folder = f"{_CONTENTS}/{digest}"
        self.parts: defaultdict[int, dict[int, str]] = defaultdict(dict)  # Paths, by generation and part number.
        self.condemned: set[int] = set()
        counts = {}
        for found in blobs.below(self.folder):
            if part := _PART.fullmatch(name_of(found.key)):
                generation, number, counts[int(part[1])] = map(int, part.groups())
                self.parts[generation][number] = found.key
            elif mark := _MARK.fullmatch(name_of(found.key)):
                self.condemned.add(int(mark[1]))
        self.complete = {each for each, count in counts.items() if sorted(self.parts[each]) == [*range(1, count + 1)]}

    @property
    def paths(self) -> list[str]:
        return [path for parts in self.parts.values() for path in parts.values()]


class ObjectAttachments(Attachments):
    """Reading them, on any filesystem."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def read(self, ref: AttachmentRef) -> Generator[bytes, None, None]:
        number, tried = 1, set[int]()
        # A generation may be replaced while it is read. The next one has the same parts, so reading goes on there.
        while generations := (content := _Content(self._blobs, ref.digest)).complete - tried:
            tried.add(max(generations))
            parts = content.parts[max(generations)]
            while number in parts and (data := self._blobs.get(parts[number])) is not None:
                yield data
                number += 1
            if number not in parts:
                return
        raise not_stored(ref)

    def stored(self, refs: Collection[AttachmentRef]) -> set[str]:
        return {digest for digest, content in self._contents({ref.digest for ref in refs}).items() if content.complete}

    def _contents(self, digests: Collection[str]) -> dict[str, _Content]:
        wanted = list(digests)
        return dict(zip(wanted, concurrently(lambda each: _Content(self._blobs, each), wanted), strict=True))


class WritableObjectAttachments(ObjectAttachments, WritableAttachments):
    """Reading, storing and deleting them."""

    def __init__(self, blobs: Blobs, marker: Marker, list_sessions: Callable[[], Sequence[Entry]]) -> None:
        super().__init__(blobs)
        self._marker, self._list_sessions = marker, list_sessions

    def is_empty(self) -> bool:
        return not any(found.key.startswith((_CONTENTS, _HOLDS)) for found in self._blobs.below(layout.ATTACHMENTS))

    def hold(self, session_id: str, refs: Collection[AttachmentRef]) -> list[AttachmentRef]:
        digests = {ref.digest for ref in refs}
        self._create_holds(session_id, digests)
        contents = self._contents(digests)
        return [ref for ref in refs if not contents[ref.digest].complete - contents[ref.digest].condemned]

    def put(self, ref: AttachmentRef, content: IO[bytes]) -> None:
        earlier = _Content(self._blobs, ref.digest)
        # Two writers that choose the same generation write the same bytes, so it does not matter whose are stored.
        generation = max([*earlier.parts, *earlier.condemned], default=0) + 1
        count = math.ceil(content.seek(0, os.SEEK_END) / _PART_BYTES) or 1
        content.seek(0)
        for number in range(1, count + 1):
            self._blobs.create(f"{earlier.folder}/{generation}.{number}-of-{count}", content.read(_PART_BYTES))
        self._blobs.remove(earlier.paths)

    def holds(self, session_id: str) -> Sequence[Hold]:
        return [*_holds_among(self._blobs.below(f"{_HOLDS}/{holder_name(session_id)}"))]

    def release(self, holds: Collection[Hold], keep: Collection[str] = ()) -> None:
        spared = self._destroy_unless_held({hold.digest for hold in holds}.difference(keep), set(holds))
        paths = [hold.token for hold in holds if hold.token]
        self._blobs.remove(paths)
        for folder in {path.rpartition("/")[0] for path in paths}:
            self._blobs.remove_old_versions(folder)
        # Two deleters that share a content have each just seen the other's hold.
        self._destroy_unless_held(spared, set())

    def abandoned(self, existing: Collection[str], before: float) -> Sequence[Hold]:
        holders = set(map(holder_name, existing))
        holds = _holds_among(self._blobs.below(_HOLDS))
        return [hold for hold, taken in holds.items() if taken < before and hold.token.split("/")[-2] not in holders]

    def unheld(self, digests: Collection[str], search: Search) -> Collection[str]:
        """The logs of layouts 1 and 2 may lack their holds. They are searched once, which raises the layout."""
        if self._marker.read() != layout.LAYOUT_VERSION:
            for entry in self._list_sessions():
                self._create_holds(entry.id, {ref.digest for ref in search(entry) or ()})
            self._marker.raise_to(layout.LAYOUT_VERSION)
        return ()

    def _create_holds(self, session_id: str, digests: Collection[str]) -> None:
        paths = [f"{_HOLDS}/{holder_name(session_id)}/{digest}.{layout.fresh_name()}" for digest in digests]
        concurrently(lambda path: self._blobs.create(path, b""), paths)

    def _held(self, ignored: set[Hold]) -> set[str]:
        return {hold.digest for hold in _holds_among(self._blobs.below(_HOLDS)) if hold not in ignored}

    def _destroy_unless_held(self, digests: set[str], ignored: set[Hold]) -> set[str]:
        """Returns the digests that were spared."""
        if not digests or not (contents := self._contents(digests - self._held(ignored))):
            return digests
        token = layout.fresh_name()
        marks = [f"{it.folder}/{generation}.condemned-{token}" for it in contents.values() for generation in it.parts]
        concurrently(lambda path: self._blobs.create(path, b""), marks)
        doomed = contents.keys() - self._held(ignored)
        self._blobs.remove(path for digest in doomed for path in contents[digest].paths)
        self._blobs.remove(marks)
        for digest in doomed:
            self._blobs.remove_old_versions(contents[digest].folder)
        return digests - doomed


def _holds_among(listing: Iterable[Blob]) -> dict[Hold, float]:
    """The holds in a listing, each with the time at which it was taken."""
    holds = [found for found in listing if _HOLD.fullmatch(name_of(found.key))]
    return {Hold(name_of(found.key)[:64], found.key): found.modified for found in holds}
