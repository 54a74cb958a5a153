"""The optional part of the contract: keeping the images and files that logs refer to, each content once.

Sessions share attachments, so one may be destroyed only when no session needs it. A *hold* records that a session does.
A writer takes its hold first, then stores any content that is missing, and writes the rows last. A deleter removes the
rows first, and then releases the holds that it saw beforehand. So no crash or race leaves a row without its content.

Backends do not check hashes. The coordinator does, before `put` and after `read`.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing, suppress
from typing import IO, NamedTuple

from turnlog.backends.records import Entry
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import AttachmentNotFoundError
from turnlog.format.limits import MIB

CHUNK_BYTES = 1 * MIB
PENDING_SUFFIX = "\0pending"  # After a session's id, it names the holder of what is attached but in no message yet.

# Reads a session's logs and gives what they refer to, or None if the session has been deleted.
Search = Callable[[Entry], Collection[AttachmentRef] | None]


class Hold(NamedTuple):
    """A record that a session needs an attachment."""

    digest: str
    # Opaque, and new at each call of `hold`. Releasing a hold therefore never undoes one that was taken since.
    # It is empty if the hold could not be recorded, as on a full disk. Releasing it still frees the content.
    token: str


class Attachments(ABC):
    """The attachments of a store that can only be read. Threads share it."""

    @abstractmethod
    def read(self, ref: AttachmentRef) -> Generator[bytes, None, None]:
        """The content, in chunks of a few MiB at most. Iterating raises `AttachmentNotFoundError` if it is missing."""

    def stored(self, refs: Collection[AttachmentRef]) -> set[str]:
        """The digests of those whose content is stored, as an image or under any name. Override it to read nothing."""
        found = set()
        for ref in refs:
            with suppress(AttachmentNotFoundError), closing(self.read(ref)) as chunks:
                next(chunks, None)
                found.add(ref.digest)
        return found


class WritableAttachments(Attachments):
    """The attachments of a store that exists and can be written to. No call needs a claim, and each is durable."""

    @abstractmethod
    def is_empty(self) -> bool:
        """True only if there is no content and no hold. Every delete asks, so it must be quick."""

    @abstractmethod
    def hold(self, session_id: str, refs: Collection[AttachmentRef]) -> list[AttachmentRef]:
        """Record that a session, which need not exist yet, needs these. Return those that must still be `put`.

        The others can be read from now on, whatever `release` is doing with other holds at the same time.
        """

    @abstractmethod
    def put(self, ref: AttachmentRef, content: IO[bytes]) -> None:
        """Store the content of a held attachment, or replace a damaged one. A crash leaves no part of it readable.

        `content` is seekable, and at its start.
        """

    @abstractmethod
    def holds(self, session_id: str) -> Sequence[Hold]:
        """The holds of one session, whether or not it exists."""

    @abstractmethod
    def release(self, holds: Collection[Hold], keep: Collection[str] = ()) -> None:
        """Remove these holds, and destroy their contents unless another hold, or a digest in `keep`, names them.

        After a crash, a content that was to be destroyed is either gone or still has its hold.
        """

    @abstractmethod
    def abandoned(self, existing: Collection[str], before: float) -> Sequence[Hold]:
        """The holds taken before that time, in seconds since the epoch, by sessions other than the `existing` ones."""

    def may_have_abandoned(self, before: float) -> bool:
        """False only if `abandoned` would give none, given the store's sessions. That saves a delete a listing."""
        return not self.is_empty()

    @abstractmethod
    def unheld(self, digests: Collection[str], search: Search) -> Collection[str]:
        """The `keep` for releasing holds on these contents: those that some log refers to without holding them.

        `search` each session whose writer may have taken no holds. Searching them all is always right.
        """


def not_stored(ref: AttachmentRef) -> AttachmentNotFoundError:
    """The error for `Attachments.read` to raise."""
    return AttachmentNotFoundError(f"{ref} is missing")


def holder_name(session_id: str) -> str:
    """A name for the folder of a session's holds, which is safe in any path."""
    return hashlib.sha256(session_id.encode("utf-8", "surrogatepass")).hexdigest()[:32]
