"""Taking texts out of a session's attached files."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from turnlog.backends import Backend, Entry, Hold, WritableAttachments
from turnlog.core.attachments import Cleanup, references_of
from turnlog.core.attachments.content import pending_holder, put_or_free, read_checked, require_writable, spooled
from turnlog.core.erase.places import FileText
from turnlog.core.erase.texts import MARKER, CleanFile, Texts, edited
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import AttachmentNotFoundError

_LONGEST_SPELLING = 32  # Characters that one character of a text may take, under several levels of escapes.


class Files:
    """The attachments of one session, each searched once."""

    def __init__(self, backend: Backend, refs: Collection[AttachmentRef], texts: Texts) -> None:
        self._backend, self._texts = backend, texts
        self.count = 0  # The places that have a text.
        self.clean: dict[str, CleanFile] = {}  # By the digest of each attachment that has a text.
        self._readable: dict[str, AttachmentRef] = {}
        for ref in refs:
            if ref.digest not in self._readable:
                with suppress(AttachmentNotFoundError):
                    self._search(ref)
        # Each reference that changes, if only in its name, and what it becomes.
        changes = ((ref, texts.cleaned_reference(ref, self.clean)) for ref in refs if ref.digest in self._readable)
        self.replaced = {old: new for old, new in changes if new != old}

    @property
    def with_text(self) -> list[AttachmentRef]:
        return [self._readable[digest] for digest in self.clean]

    def store(self, session_id: str) -> None:
        """Store the cleaned copies, before any row refers to them."""
        for old, new in self.replaced.items():
            attachments = require_writable(self._backend)
            if attachments.hold(session_id, [new]):
                with spooled(chunk for chunk, _ in self._cleaned(self._readable[old.digest])) as content:
                    put_or_free(attachments, session_id, new, content)

    def _search(self, ref: AttachmentRef) -> None:
        digest, size, count = hashlib.sha256(), 0, 0
        for chunk, places in self._cleaned(ref):
            digest.update(chunk)
            size, count = size + len(chunk), count + places
        self._readable[ref.digest] = ref
        if count:
            self.clean[ref.digest] = CleanFile(digest.hexdigest(), size)
            self.count += count

    def _cleaned(self, ref: AttachmentRef) -> Iterator[tuple[bytes, int]]:
        """The cleaned content in chunks, each with the number of places that were changed in it."""
        file, held = FileText(read_checked(self._backend, ref)), ""
        for part in file:
            held += part
            # The end waits for the next part, in which a text may go on.
            chunk, count, end = self._up_to(file, held, len(held) - self._texts.longest * _LONGEST_SPELLING)
            held = held[end:]
            yield chunk, count
        chunk, count, _ = self._up_to(file, held, len(held))
        yield chunk + file.leftover, count

    def _up_to(self, file: FileText, text: str, end: int) -> tuple[bytes, int, int]:
        """Clean the text up to `end`, or to the end of a place that begins before it."""
        edits = [edit for edit in self._texts.edits(text) if edit.start < end] if end > 0 else []
        end = max(0, end, *(edit.end for edit in edits[-1:]))
        if file.is_binary:  # Its lengths and offsets must still hold.
            sizes = [len(file.encode(text[edit.start : edit.end])) for edit in edits]
            edits = [
                edit._replace(text=MARKER.ljust(size, "*")[:size]) for edit, size in zip(edits, sizes, strict=True)
            ]
        return file.encode(edited(text[:end], edits)), len(edits), end


class OldFiles(Cleanup):
    """Deletes the attachments that changed logs no longer refer to. The caller has the session's claim."""

    def __init__(self, backend: Backend, holds: Iterable[Hold] = ()) -> None:
        super().__init__(backend)
        self._holds += holds

    @property
    def holds(self) -> tuple[Hold, ...]:
        """What is left to `finish`, for handing it to another."""
        return tuple(self._holds)

    def hold_all(self, entry: Entry) -> None:
        """Before the change. The harness takes no holds, and with them a later run can finish one that is killed."""
        refs = set(references_of(self._backend, entry, [entry.live, *entry.backups]))
        if refs and isinstance(attachments := self._backend.attachments, WritableAttachments):
            lacking = _by_digest(refs) - _by_digest(attachments.holds(entry.id))
            attachments.hold(entry.id, [ref for ref in refs if ref.digest in lacking])

    def include_unsent(self, session_id: str, digests: Collection[str]) -> None:
        """Leave to `finish` these contents, which were attached to the session and put in no message."""
        if digests:
            holds = require_writable(self._backend).holds(pending_holder(session_id))
            self._holds += [hold for hold in holds if hold.digest in digests]

    def include_unused(self, session_id: str) -> None:
        """After the change: leave to `finish` whatever the session holds and does not refer to."""
        attachments = self._backend.attachments
        if isinstance(attachments, WritableAttachments) and (holds := attachments.holds(session_id)):
            entry = self._backend.stat(session_id)
            refs = set(references_of(self._backend, entry, [entry.live, *entry.backups]))
            # A hold also keeps a file's name, and does not tell which. So if a file has too many, all are renewed.
            surplus = _by_digest(holds) - _by_digest(refs)
            renewed = {ref.digest for ref in refs if ref.file_name and ref.digest in surplus}
            if renewed:
                attachments.hold(session_id, [ref for ref in refs if ref.digest in renewed])
            kept = {ref.digest for ref in refs} - renewed
            self._holds += [hold for hold in holds if hold.digest not in kept]


def _by_digest(items: Iterable[AttachmentRef | Hold]) -> Counter[str]:
    return Counter(each.digest for each in items)
