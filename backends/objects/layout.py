"""The names and contents of a store's objects, as docs/object-layout.md describes them. Stored names never change."""

import hashlib
import secrets
import zlib
from typing import NamedTuple
from urllib.parse import quote_from_bytes, unquote_to_bytes

import msgspec
import zstandard

from turnlog.backends.records import ForkPoint
from turnlog.backends.zstd.codec import compress, decompressors
from turnlog.format.errors import UnsupportedFormatError, WriteConflictError
from turnlog.format.limits import MIB

LAYOUT_WITH_LABELS = 2
LAYOUT_VERSION = 3  # That of a new store. Every attachment that one of its logs refers to has a hold.

MARKER = "turnlog-store.json"
JOURNALS = "journal"
DATA = "data"
ATTACHMENTS = "attachments"
FOLDERS = frozenset({JOURNALS, DATA, ATTACHMENTS})
PROBES = "turnlog-probe"
SEEN_SUFFIX = ".seen"
CHECKPOINT = "checkpoint"  # Among a session's segments.

RESTORE_HINT = "Restore it from a backup of the bucket"

MAX_RECORD_BYTES = 64 * MIB
_MAX_KEY_LENGTH = 200


class Segment(msgspec.Struct, frozen=True, gc=False):
    """A data object, which holds a range of a log's rows or of a saved tail."""

    name: str
    length: int  # Before compression.
    stored_size: int
    crc: int = 0  # Of the log's rows up to this segment's end.


class Position(NamedTuple):
    """A place in a log. The CRC-32 of the rows before it tells the log from one that went on after a restore."""

    offset: int = 0
    crc: int = 0

    def after(self, data: bytes, unchecked: int) -> "Position":
        """The position after these further bytes, in a log whose first `unchecked` bytes are not in its CRC."""
        checked = memoryview(data)[max(0, unchecked - self.offset) :]
        return Position(self.offset + len(data), zlib.crc32(checked, self.crc))


class Log(msgspec.Struct, frozen=True):
    """One log of a session. Its rows are the segments in order, then `recent`. They only ever grow at the end."""

    id: str
    version: int | None
    header_line: bytes
    modified: float
    segments: tuple[Segment, ...] = ()
    recent: bytes = b""
    crc: int = 0
    checked: int = 0  # How many bytes at the end the CRC covers. Rows that were stored without one stay without.

    @property
    def name(self) -> str:
        """The name that users see."""
        return f"v{self.version}-{self.id}"

    @property
    def length(self) -> int:
        """The bytes of its rows."""
        return sum(segment.length for segment in self.segments) + len(self.recent)

    @property
    def unchecked(self) -> int:
        """How many bytes at the start no CRC covers."""
        return self.length - self.checked

    @property
    def revision(self) -> str:
        """The position at its end."""
        return self.spell(Position(self.length, self.crc))

    def appended(self, rows: bytes) -> "Log":
        """The log with these rows after its recent ones."""
        crc, checked = zlib.crc32(rows, self.crc), self.checked + len(rows)
        return msgspec.structs.replace(self, recent=self.recent + rows, crc=crc, checked=checked)

    def spell(self, position: Position) -> str:
        """A position as the contract shows it."""
        return f"{self.id}:{position.offset}" + (f":{position.crc}" if position.crc else "")

    def parse(self, position: str) -> Position:
        """Undo `spell`. Raises `WriteConflictError` for a position that cannot be in this log."""
        log_id, *numbers = position.split(":", 2)
        if log_id != self.id or not numbers or not all(map(str.isdecimal, numbers)) or int(numbers[0]) > self.length:
            raise replaced_error()
        return Position(*map(int, numbers))


class State(msgspec.Struct, frozen=True):
    """All of a session. Without a live log, it is deleted or was never made."""

    live: Log | None = None
    backups: tuple[Log, ...] = ()
    tails: dict[str, tuple[Segment, ...]] = {}
    fork: tuple[bytes | None, int] | None = None
    notes: bytes = b""
    # Changes when segments that no record names are collected, since another writer may have been staging them.
    gc_token: str = msgspec.field(default="", name="sweep")
    labels: dict[str, str] = {}

    @property
    def logs(self) -> tuple[Log, ...]:
        """The live log and the backups."""
        return (self.live, *self.backups) if self.live else self.backups

    def segment_names(self) -> set[str]:
        """The data objects that the session needs."""
        groups = (*(log.segments for log in self.logs), *self.tails.values())
        return {segment.name for group in groups for segment in group}


class Record(msgspec.Struct, frozen=True):
    """One entry of a session's journal: its whole state after a write."""

    session_id: bytes
    number: int
    nonces: tuple[str, ...]  # This record's, then those of the records before it, as far as they are kept.
    state: State


def replaced_error() -> WriteConflictError:
    """The error for a position that is not in the log."""
    return WriteConflictError("its log has been replaced since it was last read")


def fresh_name() -> str:
    """A random name for a segment, a log or a record."""
    return secrets.token_hex(8)


def to_bytes(text: str) -> bytes:
    """Encode an id, which may hold lone surrogates."""
    return text.encode("utf-8", "surrogatepass")


def to_text(data: bytes) -> str:
    """Undo `to_bytes`."""
    return data.decode("utf-8", "surrogatepass")


def encode_fork(fork: ForkPoint | None) -> tuple[bytes | None, int] | None:
    """A fork point as `State.fork` holds it."""
    if fork is None:
        return None
    return None if fork.parent_session is None else to_bytes(fork.parent_session), fork.seed_length


def decode_fork(stored: tuple[bytes | None, int] | None) -> ForkPoint | None:
    """Undo `encode_fork`."""
    if stored is None:
        return None
    parent, seed_length = stored
    return ForkPoint(None if parent is None else to_text(parent), seed_length)


def key_of(session_id: str) -> str:
    """A session's id as one path component that is no pattern. Only a very long id cannot be read back from it."""
    key = quote_from_bytes(to_bytes(session_id), safe="").replace(".", "%2E")
    if 0 < len(key) <= _MAX_KEY_LENGTH:
        return key
    return f"{key[:100]}.{hashlib.sha256(to_bytes(session_id)).hexdigest()}"


def id_of(key: str) -> str:
    """The id of a session whose record cannot be read. A key that holds no whole id stands for itself."""
    try:
        session_id = to_text(unquote_to_bytes(key))
    except ValueError:
        return key
    return session_id if key_of(session_id) == key else key


def record_name(number: int) -> str:
    """The name of a journal's record."""
    return f"{number:012d}"


def decompress(frame: bytes, limit: int) -> bytes:
    """An object's content. Raises ValueError unless it is one sound frame that holds at most `limit` bytes."""
    try:
        parameters = zstandard.get_frame_parameters(frame)
        if not parameters.has_checksum or not 0 < parameters.content_size <= limit:
            raise ValueError("its frame header is wrong")
        with decompressors.borrowed() as decompressor:
            return decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error


def encode_record(record: Record) -> bytes:
    """A record as it is stored."""
    plain = msgspec.msgpack.encode(record)
    if len(plain) > MAX_RECORD_BYTES:
        raise UnsupportedFormatError(
            f"the session's metadata is larger than the limit of {MAX_RECORD_BYTES // MIB} MiB"
        )
    return compress(plain)


def decode_record(frame: bytes) -> Record:
    """Undo `encode_record`. Raises ValueError if the record is damaged."""
    return msgspec.msgpack.decode(decompress(frame, MAX_RECORD_BYTES), type=Record)
