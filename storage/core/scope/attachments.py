"""An owner's attachments: those that one of the owner's sessions holds or refers to.

Owners share a content that they have both stored, but knowing its digest is never enough to get at it. So a hold on a
content that is not yet the owner's is taken only once its bytes are given, and no row may refer to it before that.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

from turnlog.backends import AttachmentRef, Attachments, Entry, Hold, WritableAttachments, not_stored
from turnlog.core.attachments import find_fault, references_of
from turnlog.core.attachments.content import pending_holder
from turnlog.core.scope.owner import Owner
from turnlog.format.attachments import find_references
from turnlog.format.errors import REFUSALS, ConfigError, InvalidEventError, SessionNotFoundError, WriteConflictError

_REMEMBERED_DIGESTS = 16384


class Source(NamedTuple):
    """The session through which a content was found to be an owner's."""

    session_id: str
    revisions: tuple[str, ...] = ()  # Those of its logs, if they refer to the content without a hold.


class KnownDigests:
    """Where contents were lately found. A store's scopes share it, so that a request need not search.

    It says only where to look first, since any process may have deleted, redacted or relabelled that session since.
    """

    def __init__(self) -> None:
        self._sources: OrderedDict[tuple[frozenset[tuple[str, str]], str], Source] = OrderedDict()
        self._mutex = threading.Lock()

    def source(self, owner: Owner, digest: str) -> Source | None:
        return self._sources.get((frozenset(owner.labels.items()), digest))

    def add(self, owner: Owner, source: Source, digests: Iterable[str]) -> None:
        labels = frozenset(owner.labels.items())
        with self._mutex:
            self._sources.update(((labels, digest), source) for digest in digests)
            while len(self._sources) > _REMEMBERED_DIGESTS:
                self._sources.popitem(last=False)


class OwnedDigests:
    """Finds out which contents are one owner's."""

    def __init__(self, owner: Owner, known: KnownDigests) -> None:
        self.owner, self.known = owner, known

    def among(self, digests: Iterable[str]) -> set[str]:
        """Those that are the owner's."""
        wanted = set(digests)
        if unknown := wanted - self.confirmed(wanted):
            for source, found in self._by_session():
                self.known.add(self.owner, source, found)
                if not (unknown := unknown - found):
                    break
        return wanted - unknown

    def confirmed(self, digests: Iterable[str]) -> set[str]:
        """Those that are still where they were last found. It makes no search."""
        by_source: defaultdict[Source, set[str]] = defaultdict(set)
        for digest in digests:
            if source := self.known.source(self.owner, digest):
                by_source[source].add(digest)
        return {digest for source, expected in by_source.items() for digest in self._still_in(source, expected)}

    def require(self, rows: bytes) -> bytes:
        """The rows, unless they refer to what is not the owner's. Stored, they would make it so."""
        refs = list(find_references(rows))
        owned = self.among(ref.digest for ref in refs)
        if ref := next((ref for ref in refs if ref.digest not in owned), None):
            reason = f"nothing was written, since {not_stored(ref).finding}"
            raise InvalidEventError(reason, hint="Attach it to this session first")
        return rows

    def _still_in(self, source: Source, digests: set[str]) -> set[str]:
        entry = None  # A session that is being made has its holds before it exists.
        with suppress(SessionNotFoundError, ConfigError):
            entry = self.owner.backend.stat(source.session_id)
        if entry and not self.owner.has(entry.labels):
            return set()
        if source.revisions:
            return digests if entry and _revisions(entry) == source.revisions else set()
        return digests & self._held(source.session_id)

    def _by_session(self) -> Iterator[tuple[Source, set[str]]]:
        """The likeliest and cheapest places first. Logs come last: only the harness writes one without holds."""
        backend = self.owner.backend
        if latest := self.owner.latest:
            with suppress(SessionNotFoundError):
                yield Source(latest.id), self._held(self.owner.stat(latest.id).id)
        entries = sorted(self.owner.sessions(), key=lambda entry: entry.live.modified, reverse=True)
        for entry in entries:
            yield Source(entry.id), self._held(entry.id)
        for entry in entries:
            found: set[str] = set()
            for log in (entry.live, *entry.backups):
                with suppress(SessionNotFoundError, WriteConflictError, *REFUSALS):
                    found.update(ref.digest for ref in references_of(backend, entry, [log]))
            yield Source(entry.id, _revisions(entry)), found

    def _held(self, session_id: str) -> set[str]:
        if not isinstance(attachments := self.owner.backend.attachments, WritableAttachments):
            return set()
        return {hold.digest for each in (session_id, pending_holder(session_id)) for hold in attachments.holds(each)}


class ScopedAttachments(Attachments):
    def __init__(self, inner: Attachments, digests: OwnedDigests) -> None:
        self._readable, self._digests = inner, digests

    def read(self, ref: AttachmentRef) -> Generator[bytes, None, None]:
        if not self._digests.confirmed([ref.digest]) and not self.stored([ref]):
            raise not_stored(ref)
        yield from self._readable.read(ref)

    def stored(self, refs: Collection[AttachmentRef]) -> set[str]:
        return self._digests.among(self._readable.stored(refs))


class ScopedWritableAttachments(ScopedAttachments, WritableAttachments):
    def __init__(self, inner: WritableAttachments, digests: OwnedDigests) -> None:
        super().__init__(inner, digests)
        self._inner, self._owner = inner, digests.owner
        self._deferred = threading.local()  # The `holder` and `refs` of this thread's last `hold`, for `put`.

    def is_empty(self) -> bool:
        return self._inner.is_empty()

    def hold(self, session_id: str, refs: Collection[AttachmentRef]) -> list[AttachmentRef]:
        self._owner.require_usable(_session_of(session_id))
        owned = self._digests.confirmed(ref.digest for ref in refs)
        unknown = [ref for ref in refs if ref.digest not in owned]
        # A pending hold comes from `attach`, which goes on to give the bytes. That proves ownership without a search.
        if unknown and session_id == _session_of(session_id):
            owned |= self.stored(unknown)
        held, deferred = ([ref for ref in refs if (ref.digest in owned) is wanted] for wanted in (True, False))
        self._deferred.holder, self._deferred.refs = session_id, set(deferred)
        return [*(self._inner.hold(session_id, held) if held else ()), *deferred]

    def put(self, ref: AttachmentRef, content: IO[bytes]) -> None:
        holder = self._deferred.holder
        if ref not in self._deferred.refs or self._inner.hold(holder, [ref]) or find_fault(self._owner.backend, ref):
            self._inner.put(ref, content)
        self._digests.known.add(self._owner, Source(_session_of(holder)), [ref.digest])

    def holds(self, session_id: str) -> Sequence[Hold]:
        try:
            self._owner.require_usable(_session_of(session_id))
        except SessionNotFoundError:
            return ()
        return self._inner.holds(session_id)

    def release(self, holds: Collection[Hold], keep: Collection[str] = ()) -> None:
        self._inner.release(holds, keep)

    def abandoned(self, existing: Collection[str], before: float) -> Sequence[Hold]:
        """There are none, since a hold without a session has no owner."""
        return ()

    def unheld(self, digests: Collection[str], search: object) -> Collection[str]:
        """All, since other owners' logs cannot be searched from here. `Cleanup` asks the whole store."""
        return digests


def _session_of(holder: str) -> str:
    return holder.removesuffix(pending_holder(""))


def _revisions(entry: Entry) -> tuple[str, ...]:
    return tuple(log.revision for log in (entry.live, *entry.backups))
