"""The file `turnlog.checkpoint`: the coordinator's checkpoint, stamped with a revision of its log.

The file is a stamp line of fixed length, and then the checkpoint. It is overwritten in place and never synced, because
that is cheapest and a checkpoint can be derived again. A checksum in the stamp exposes a write that was cut short.
"""

import logging
import os
import re
import zlib
from typing import NamedTuple

from turnlog.backends import osfiles
from turnlog.backends.folder.logfile import LogFile, Revision

logger = logging.getLogger(__name__)

_STAMP_BYTES = 128
_STAMP = re.compile(rb"1 ([0-9a-f]+)\.([0-9a-f]+)\.([0-9a-f]+)\.([0-9a-f]+) ([0-9a-f]+) ([0-9a-f]+) *\n")
_NO_LINK = getattr(os, "O_NOFOLLOW", 0)  # Writing in place through a link would overwrite some other file.


class Stamp(NamedTuple):
    """The first line of the file: the log's revision, and the checkpoint's length and CRC-32."""

    revision: Revision
    length: int
    checksum: int

    def encode(self) -> bytes:
        """The line as it is stored. The leading 1 is the version of the file's format."""
        return f"1 {self.revision} {self.length:x} {self.checksum:x}".encode().ljust(_STAMP_BYTES - 1) + b"\n"

    def fits(self, log: LogFile) -> bool:
        """Whether the log has at most grown since. If only its time has changed, it was rewritten in place."""
        if log.status.st_size == self.revision.size:
            return log.revision == self.revision
        return log.continues(self.revision)


def read_stamp(path: str) -> Stamp | None:
    """The stamp of a checkpoint file, or None if the file is missing or damaged."""
    return _parse(_read(path, _STAMP_BYTES))


def read_checkpoint(path: str, log: LogFile) -> bytes | None:
    """The checkpoint, or None unless it is whole and was saved for this log."""
    stored = _read(path, -1)
    stamp = _parse(stored)
    if stamp is None or not stamp.fits(log):
        return None
    checkpoint = stored[_STAMP_BYTES : _STAMP_BYTES + stamp.length]
    return checkpoint if zlib.crc32(checkpoint) == stamp.checksum else None


def write_checkpoint(path: str, revision: Revision, checkpoint: bytes) -> Stamp:
    """Store a checkpoint in place of the one before, and return its stamp."""
    stamp = Stamp(revision, len(checkpoint), zlib.crc32(checkpoint))
    _overwrite(path, stamp.encode() + checkpoint, os.O_CREAT)
    return stamp


def restamp(path: str, stamp: Stamp, revision: Revision) -> Stamp:
    """Record that the stored checkpoint still holds at a later revision, and return the new stamp."""
    stamp = stamp._replace(revision=revision)
    _overwrite(path, stamp.encode(), 0)
    return stamp


def _parse(stored: bytes) -> Stamp | None:
    match = _STAMP.fullmatch(stored[:_STAMP_BYTES])
    if match is None:
        return None
    *revision, length, checksum = (int(number, 16) for number in match.groups())
    return Stamp(Revision(*revision), length, checksum)


def _read(path: str, size: int) -> bytes:
    try:
        with open(osfiles.open_file(path, os.O_RDONLY | _NO_LINK), "rb", buffering=0) as file:
            return file.read(size) or b""
    except OSError as error:
        logger.debug("ignoring the checkpoint: %s", error)
        return b""


def _overwrite(path: str, content: bytes, flags: int) -> None:
    # The file is not truncated first, which would make some file systems flush it. The stamp says where it ends.
    descriptor = osfiles.open_file(path, os.O_WRONLY | _NO_LINK | flags)
    try:
        osfiles.write_all(descriptor, content)
    finally:
        os.close(descriptor)
