"""The names and contents of a store's objects. What is stored is released: docs/object-layout.md describes it."""

import hashlib
import secrets
from urllib.parse import quote_from_bytes, unquote_to_bytes

import msgspec
import zstandard

from turnlog.format.errors import CorruptLogError, UnsupportedFormatError
from turnlog.format.limits import MIB

LAYOUT_VERSION = 1
MARKER = "turnlog-store.json"
JOURNALS = "journal"
DATA = "data"
WITNESS_SUFFIX = ".seen"

MAX_RECORD_BYTES = 64 * MIB
_MAX_KEY_LENGTH = 200


class Segment(msgspec.Struct, frozen=True, gc=False):
    """An object that holds a range of bytes."""

    name: str
    length: int
    stored_size: int


class Log(msgspec.Struct, frozen=True):
    """Its rows are the segments in order, then `recent`. Under one `id` they only ever grow at the end."""

    id: str
    version: int | None
    header_line: bytes
    modified: float
    segments: tuple[Segment, ...] = ()
    recent: bytes = b""

    @property
    def name(self) -> str:
        return f"v{self.version}-{self.id}"

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments) + len(self.recent)

    @property
    def revision(self) -> str:
        return f"{self.id}:{self.length}"


class State(msgspec.Struct, frozen=True):
    """All of a session. Without a live log, it is deleted or was never made."""

    live: Log | None = None
    backups: tuple[Log, ...] = ()
    tails: dict[str, tuple[Segment, ...]] = {}
    fork: tuple[bytes | None, int] | None = None
    notes: bytes = b""
    # Changes when objects that no record named are swept away, since another writer may have been staging them.
    sweep: str = ""

    @property
    def logs(self) -> tuple[Log, ...]:
        return (self.live, *self.backups) if self.live else self.backups

    def segment_names(self) -> set[str]:
        groups = (*(log.segments for log in self.logs), *self.tails.values())
        return {segment.name for group in groups for segment in group}


class Record(msgspec.Struct, frozen=True):
    session_id: bytes
    number: int
    nonces: tuple[str, ...]  # This record's, then those of the records before it, as far as they are kept.
    state: State


class _Marker(msgspec.Struct):
    layout: int


def marker() -> bytes:
    return msgspec.json.encode(_Marker(LAYOUT_VERSION)) + b"\n"


def check_marker(content: bytes, location: str) -> None:
    try:
        version = msgspec.json.decode(content, type=_Marker).layout
    except (ValueError, RecursionError):
        version = 0
    if version > LAYOUT_VERSION:
        raise UnsupportedFormatError(
            f"the store has object layout {version}, and this build reads up to {LAYOUT_VERSION}: "
            "it was written by a newer turnlog. Upgrade turnlog",
            location=location,
        )
    if version < 1:
        raise CorruptLogError(f"{MARKER} is damaged. Restore it from a backup of the bucket", location=location)


def fresh_name() -> str:
    return secrets.token_hex(8)


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def key_of(session_id: str) -> str:
    """One path component that is no pattern. The id can be read back from it, unless it had to be cut short."""
    key = quote_from_bytes(to_bytes(session_id), safe="").replace(".", "%2E")
    if 0 < len(key) <= _MAX_KEY_LENGTH:
        return key
    return f"{key[:100]}.{hashlib.sha256(to_bytes(session_id)).hexdigest()}"


def id_of(key: str) -> str:
    """For a session whose record cannot tell. A key that holds no whole id stands for itself."""
    try:
        session_id = to_text(unquote_to_bytes(key))
    except ValueError:
        return key
    return session_id if key_of(session_id) == key else key


def record_name(number: int) -> str:
    """Padded, so that a listing gives records in order."""
    return f"{number:012d}"


def compress(data: bytes) -> bytes:
    return zstandard.ZstdCompressor(write_checksum=True).compress(data)


def decompress(frame: bytes, limit: int) -> bytes:
    """Raises ValueError unless it is one sound frame that holds no more than `limit` bytes."""
    try:
        parameters = zstandard.get_frame_parameters(frame)
        if not parameters.has_checksum or not 0 < parameters.content_size <= limit:
            raise ValueError("its frame header is wrong")
        return zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error


def encode_record(record: Record) -> bytes:
    plain = msgspec.msgpack.encode(record)
    if len(plain) > MAX_RECORD_BYTES:
        raise UnsupportedFormatError(
            f"the session's metadata is larger than the limit of {MAX_RECORD_BYTES // MIB} MiB"
        )
    return compress(plain)


def decode_record(frame: bytes) -> Record:
    """Raises ValueError if it is damaged."""
    return msgspec.msgpack.decode(decompress(frame, MAX_RECORD_BYTES), type=Record)
