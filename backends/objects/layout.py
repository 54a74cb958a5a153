"""The names and contents of a store's objects, as docs/object-layout.md describes them. Stored names never change."""

import hashlib
import secrets
from urllib.parse import quote_from_bytes, unquote_to_bytes

import msgspec
import zstandard

from turnlog.backends.records import ForkPoint
from turnlog.backends.zstd.codec import compress, decompressor
from turnlog.format.errors import CorruptLogError, UnsupportedFormatError, WriteConflictError
from turnlog.format.limits import MIB

# A store starts in layout 1, and gets a higher number when it first holds what an earlier turnlog would lose.
FIRST_LAYOUT = 1
LAYOUT_WITH_LABELS = 2
LAYOUT_VERSION = 2  # The highest that this build reads.

MARKER = "turnlog-store.json"
JOURNALS = "journal"
DATA = "data"
ATTACHMENTS = "attachments"
PROBES = "turnlog-probe"
SEEN_SUFFIX = ".seen"
# Among a session's segments, so that any turnlog that deletes the session removes it with them.
CHECKPOINT = "checkpoint"

RESTORE_HINT = "Restore it from a backup of the bucket"

MAX_RECORD_BYTES = 64 * MIB
_MAX_KEY_LENGTH = 200


class Segment(msgspec.Struct, frozen=True, gc=False):
    """A data object, which holds a range of a log's rows or of a saved tail."""

    name: str
    length: int  # Before compression.
    stored_size: int


class Log(msgspec.Struct, frozen=True):
    """One log of a session. Its rows are the segments in order, then `recent`. They only ever grow at the end."""

    id: str
    version: int | None
    header_line: bytes
    modified: float
    segments: tuple[Segment, ...] = ()
    recent: bytes = b""

    @property
    def name(self) -> str:
        """The name that users see."""
        return f"v{self.version}-{self.id}"

    @property
    def length(self) -> int:
        """The bytes of its rows."""
        return sum(segment.length for segment in self.segments) + len(self.recent)

    @property
    def revision(self) -> str:
        """The position at its end."""
        return self.position(self.length)

    def position(self, offset: int) -> str:
        """The position after this many bytes of rows."""
        return f"{self.id}:{offset}"

    def offset_of(self, position: str) -> int:
        """Undo `position`. Raises `WriteConflictError` for a position that is not in this log."""
        log_id, _, offset = position.partition(":")
        if log_id != self.id or not offset.isdecimal() or int(offset) > self.length:
            raise WriteConflictError("its log has been replaced since it was last read")
        return int(offset)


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


class _Marker(msgspec.Struct):
    layout: int


def marker(version: int = FIRST_LAYOUT) -> bytes:
    """The content of the object that marks a prefix as a store."""
    return msgspec.json.encode(_Marker(version)) + b"\n"


def check_marker(content: bytes, location: str) -> int:
    """The layout that a marker names. It refuses one that is damaged or newer."""
    try:
        version = msgspec.json.decode(content, type=_Marker).layout
    except (ValueError, RecursionError):
        version = 0
    if version > LAYOUT_VERSION:
        raise UnsupportedFormatError(
            f"the store has object layout {version}, and this build reads up to {LAYOUT_VERSION}: "
            "it was written by a newer turnlog",
            hint="Upgrade turnlog",
            location=location,
        )
    if version < 1:
        raise CorruptLogError(f"{MARKER} is damaged", hint=RESTORE_HINT, location=location)
    return version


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
        return decompressor().decompress(frame, allow_extra_data=False)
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
