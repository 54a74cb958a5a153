"""Adding an attachment to a store and reading one back, in bounded memory and checked against its hash."""

import hashlib
import logging
import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import IO, Any

from turnlog.backends import Backend, WritableAttachments, osfiles
from turnlog.backends.attachments import CHUNK_BYTES, PENDING_SUFFIX, not_stored
from turnlog.format import jsontext
from turnlog.format.attachments import ID_PREFIX, AttachmentRef, reference_of
from turnlog.format.errors import (
    AttachmentNotFoundError,
    BackendError,
    CorruptLogError,
    InvalidEventError,
    TurnlogError,
    UnsupportedFormatError,
)
from turnlog.format.images import inspect_image
from turnlog.format.limits import MAX_ATTACHMENT_BYTES, MIB

logger = logging.getLogger(__name__)

# What can be attached: the bytes, the path of a file, or a file that is open for reading bytes.
Source = bytes | os.PathLike[str] | IO[bytes]

_SPOOL_MEMORY_BYTES = 8 * MIB
_IMAGE_HEAD_BYTES = 4 * MIB  # A JPEG tells its size only after its metadata.
_FAULTS_NAMED = 10
_MAX_NAME_BYTES = 255
_UNSAFE_IN_NAMES = re.compile('[\0-\x1f\x7f<>:"|?*\ud800-\udfff]')


def attach(backend: Backend, session_id: str, content: Source, name: str | None, as_file: bool) -> dict[str, Any]:
    """Store an image or a file for a session, and return the content block that refers to it."""
    attachments = require_writable(backend)
    if name is None and isinstance(content, os.PathLike):
        name = os.fspath(content)
    name = None if name is None else _clean_name(name)
    digest = hashlib.sha256()
    with spooled(_hashed(_chunks_of(content), digest, "the attachment")) as file:
        image = None if as_file else inspect_image(file.read(_IMAGE_HEAD_BYTES))
        members: dict[str, Any] = {"attachmentId": ID_PREFIX + digest.hexdigest(), "bytes": file.seek(0, os.SEEK_END)}
        if image:
            members |= {"mediaType": image.media_type, "width": image.width, "height": image.height}
        if name or not image:
            members["name"] = name or "file"
        ref = AttachmentRef(digest.hexdigest(), None if image else members["name"])
        if attachments.hold(pending_holder(session_id), [ref]) or find_fault(backend, ref):
            file.seek(0)
            put_or_free(attachments, pending_holder(session_id), ref, file)
    return {"type": "image" if image else "file", "attachment": members}


def pending_holder(session_id: str) -> str:
    """The id under which a session holds what is attached but in no message yet, so that freeing a backup spares it."""
    return session_id + PENDING_SUFFIX


def put_or_free(attachments: WritableAttachments, holder: str, ref: AttachmentRef, content: IO[bytes]) -> None:
    """Store a content that `holder` has just held. If that fails, free the part that was stored: it may fill a disk."""
    try:
        attachments.put(ref, content)
    except BaseException:
        try:
            if not attachments.stored([ref]):
                # One hold only, since another call for this holder may be storing the same content.
                attachments.release([hold for hold in attachments.holds(holder) if hold.digest == ref.digest][:1])
        except TurnlogError as error:
            logger.warning("a part of %s stays in the store until its session is deleted: %s", ref, error)
        raise


def read_checked(backend: Backend, ref: AttachmentRef) -> Generator[bytes, None, None]:
    """An attachment's chunks. After the last, `CorruptLogError` is raised if they do not match the hash."""
    attachments = backend.attachments
    if attachments is None:
        raise not_stored(ref)
    digest = hashlib.sha256()
    with closing(attachments.read(ref)) as chunks:
        yield from _hashed(chunks, digest, str(ref))
    if digest.hexdigest() != ref.digest:
        raise CorruptLogError(f"{ref} is damaged: its content does not match its hash")


def find_fault(backend: Backend, ref: AttachmentRef) -> str | None:
    """Read an attachment through, and say what is wrong with it, if anything."""
    try:
        for _ in read_checked(backend, ref):
            pass
    except (AttachmentNotFoundError, CorruptLogError, UnsupportedFormatError) as error:
        return error.finding
    return None


def summarize(faults: Sequence[str]) -> str | None:
    """One sentence that names the first few faults of a session's attachments, or None if there are none."""
    more = [f"{len(faults) - _FAULTS_NAMED} more attachments are missing or damaged"] * (len(faults) > _FAULTS_NAMED)
    return "; ".join([*faults[:_FAULTS_NAMED], *more]) or None


def require_reference(block: Any) -> AttachmentRef:
    """What a caller's content block refers to."""
    if ref := reference_of(block):
        return ref
    raise AttachmentNotFoundError(f"{jsontext.quote(block)} is not an image or file block with a sha256: attachmentId")


def require_writable(backend: Backend) -> WritableAttachments:
    """The attachments of a store that is to be given some."""
    attachments = backend.attachments
    if isinstance(attachments, WritableAttachments):
        return attachments
    raise BackendError(
        f"{backend.location} cannot store attachments", hint="Use a folder, SQLite, PostgreSQL or S3 store"
    )


@contextmanager
def spooled(chunks: Iterable[bytes]) -> Iterator[IO[bytes]]:
    """All the chunks in a temporary file, so that a store is given nothing before the hash is known."""
    import tempfile

    with tempfile.SpooledTemporaryFile(_SPOOL_MEMORY_BYTES) as file:
        for chunk in chunks:
            with osfiles.os_errors("write a temporary copy of the attachment"):
                file.write(chunk)
        file.seek(0)
        yield file


def _hashed(chunks: Iterable[bytes], digest: "hashlib._Hash", subject: str) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        _require_within_limit(size, subject)
        digest.update(chunk)
        yield chunk


def _require_within_limit(size: int, subject: str) -> None:
    if size > MAX_ATTACHMENT_BYTES:
        raise UnsupportedFormatError(f"{subject} is larger than the limit of {MAX_ATTACHMENT_BYTES // MIB} MiB")


def _chunks_of(content: Source) -> Iterator[bytes]:
    if isinstance(content, bytes | bytearray | memoryview):
        yield from (bytes(content[start : start + CHUNK_BYTES]) for start in range(0, len(content), CHUNK_BYTES))
    elif isinstance(content, os.PathLike):
        with osfiles.os_errors("read the file to attach"), open(content, "rb") as file:
            _require_within_limit(os.fstat(file.fileno()).st_size, "the attachment")
            yield from _chunks_of(file)
    elif hasattr(content, "read") and isinstance(content.read(0), bytes):
        yield from iter(lambda: content.read(CHUNK_BYTES), b"")
    else:
        finding = f"a {type(content).__name__} cannot be attached"
        raise InvalidEventError(finding, hint="Give bytes, a pathlib.Path, or a file opened with 'rb'")


def _clean_name(name: str) -> str:
    """The last part of a path, as a name that any system allows. The harness stores a file under its name."""
    name = _UNSAFE_IN_NAMES.sub("_", re.split(r"[/\\]", name)[-1])
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip().rstrip(". ")
