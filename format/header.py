"""Reading and writing the header: the first line of a log, which gives its format version and its session's id."""

import re
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from turnlog.format import jsontext
from turnlog.format.errors import CorruptLogError, UnsupportedFormatError
from turnlog.format.limits import MAX_HEADER_BYTES, MIB
from turnlog.format.shapes import Newer, NewerOrFaulty, Unlisted, is_count

CURRENT_VERSION = 4
BYTE_ORDER_MARK = b"\xef\xbb\xbf"

Status = Literal["current", "migration-required", "unsupported", "malformed"]


class Header(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """The members of a header line, in any version. `created_at` is in milliseconds since the epoch."""

    version: int = CURRENT_VERSION
    id: str
    created_at: int
    cwd: str | None = None
    parent_session: str | None = None
    is_seeded: bool = False
    origin: str | None = None
    delegation_depth: int = 0
    agent_preset: str | None = None
    # `seedLength` of a v0 or v1 line. Later versions mark the inherited part with an event instead.
    declared_cut: int | None = None
    unknown_members: str | None = None  # Those that a newer harness has added, as a JSON object.

    @property
    def subagent_of(self) -> str | None:
        """The session that spawned this one. A fork has a parent too, but is nobody's subagent."""
        return self.parent_session if self.origin == "subagent" else None

    def to_dict(self) -> dict[str, Any]:
        """The members that are set, under the names that the line gives them."""
        members = {
            "version": self.version,
            "id": self.id,
            "createdAt": self.created_at,
            "cwd": self.cwd,
            "parentSession": self.parent_session,
            "isSeeded": self.is_seeded,
            "origin": self.origin,
            "delegationDepth": self.delegation_depth,
            "agentPreset": self.agent_preset,
        }
        known = {key: value for key, value in members.items() if value is not None}
        return known if self.unknown_members is None else known | jsontext.loads(self.unknown_members.encode())

    def to_line(self) -> bytes:
        """The line that begins a new log. Only a header of the current version has one."""
        if self.version != CURRENT_VERSION:
            raise ValueError(f"only format v{CURRENT_VERSION} is ever encoded")
        return jsontext.dumps({"type": "session", **self.to_dict()}) + b"\n"


class Inspection(msgspec.Struct, frozen=True, gc=False):
    """The result of checking a header line.

    If this build cannot read the log, `finding` says why and `hint` what to do. `header` is the header as stored. It is
    there even if it has a value that this build does not know, since such a log can still be listed, copied and stored.
    """

    status: Status
    finding: str | None = None
    version: int | None = None
    header: Header | None = None
    hint: str | None = None

    @property
    def reason(self) -> str | None:
        """Why the log cannot be read: the finding, and then the hint."""
        return self.finding if self.hint is None else f"{self.finding}. {self.hint}"

    def require(self) -> Header:
        """Return the header, or if there is none, raise the reason. Backends and the coordinator both use it."""
        if self.header is not None:
            return self.header
        refusal = UnsupportedFormatError if self.status == "unsupported" else CorruptLogError
        raise refusal(str(self.finding), hint=self.hint)


def _is_string(value: Any) -> bool:
    return type(value) is str


# A path from any operating system will do: logs travel between machines.
_ABSOLUTE_PATH = re.compile(r"[/\\]|[A-Za-z]:[/\\]")

# By key, a test of the value, and what it demands in words.
_Members = dict[str, tuple[Callable[[Any], object], str]]
_COMMON: _Members = {
    "type": (lambda value: value == "session", '"session"'),
    "version": (is_count, "a whole number"),
    "id": (lambda value: type(value) is str and value, "a non-empty string"),
    "createdAt": (is_count, "a whole number of milliseconds"),
    "cwd": (lambda value: type(value) is str and _ABSOLUTE_PATH.match(value), "an absolute path"),
    "parentSession": (_is_string, "a string"),
    "origin": (lambda value: value == "subagent", '"subagent"'),
    "delegationDepth": (is_count, "a whole number"),
    "agentPreset": (_is_string, "a string"),
}
_REQUIRED = frozenset({"type", "version", "id", "createdAt", "delegationDepth"})
_WITH_SEED_LENGTH = (_COMMON | {"seedLength": (is_count, "a whole number")}, _REQUIRED)
_WITH_SEED_FLAG = (_COMMON | {"isSeeded": (lambda value: type(value) is bool, "a boolean")}, _REQUIRED | {"isSeeded"})

# The current version still grows. So here only the types are checked, and `unlisted_in` has the closed lists.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")
_GROWING: _Members = _WITH_SEED_FLAG[0] | {
    "cwd": (
        lambda value: type(value) is str and (_ABSOLUTE_PATH.match(value) or _URL.match(value)),
        "an absolute path",
    ),
    "origin": (_is_string, "a string"),
}
_ORIGINS = (None, "subagent", "side")
_RETIRED_KEYS = frozenset({"seedLength", "sandboxMode", "approvalPolicy"})

_EVENT_KEYS, _PACKED_KEYS = {"type", "seq", "time", "data"}, {"type", "seq0", "time0", "data"}

_INCOMPLETE = "the log has no complete header line"
_FOREIGN = "the first line is not a session header of DeepSeek Harness or turnlog"


def inspect_header(line: bytes) -> Inspection:
    """Parse and check a header line. It never raises. Of a newer version's header, it reads only the version."""
    if len(line) > MAX_HEADER_BYTES:
        return Inspection("malformed", f"the header line is longer than the limit of {MAX_HEADER_BYTES // MIB} MiB")
    if line.startswith((b"\xff\xfe", b"\xfe\xff")):
        return malformed("the log was saved as UTF-16; save it as UTF-8")
    if b"}\r{" in line:
        return malformed("the log was saved with CR alone at the ends of its lines; save it with LF")
    try:
        jsontext.check_nesting(line)
        members = jsontext.loads(line.removeprefix(BYTE_ORDER_MARK))
    except jsontext.NestingError as error:
        return malformed(f"the header line's {error}")
    except ValueError:
        return malformed("the header line is not JSON in UTF-8" if line.endswith(b"\n") else _INCOMPLETE)
    if type(members) is dict and (members.keys() >= _EVENT_KEYS or members.keys() >= _PACKED_KEYS):
        return malformed("the log has lost its header: the first line is an event")
    if not _is_meant_as_header(members):
        return Inspection("malformed", _FOREIGN, hint="turnlog does not read other programs' transcripts")
    if not line.endswith(b"\n"):
        return malformed(_INCOMPLETE)
    if not is_count(version := members.get("version")):
        return malformed("the header has no format version")
    if members["version"] > CURRENT_VERSION:
        return unsupported_version(members["version"])
    unknown = {}
    if version == CURRENT_VERSION and not members.keys() <= _GROWING.keys():
        unknown = {key: members.pop(key) for key in list(members) if key not in _GROWING and key not in _RETIRED_KEYS}
    if fault := _fault(members):
        return malformed(f"the v{version} header {fault}", version)
    header = Header(
        version=members["version"],
        id=members["id"],
        created_at=members["createdAt"],
        cwd=members.get("cwd"),
        parent_session=members.get("parentSession"),
        is_seeded=members.get("isSeeded", "seedLength" in members),
        origin=members.get("origin"),
        delegation_depth=members["delegationDepth"],
        agent_preset=members.get("agentPreset"),
        declared_cut=members.get("seedLength"),
        unknown_members=jsontext.dumps(unknown).decode() if unknown else None,
    )
    if unlisted := unlisted_in(header):
        return Inspection("unsupported", unlisted.finding, version, header, unlisted.advice)
    return Inspection("current" if version == CURRENT_VERSION else "migration-required", None, version, header)


def unlisted_in(header: Header) -> Unlisted | None:
    """What the header has that this build does not know, and that may change the meaning of the log."""
    if header.unknown_members is not None:
        key = next(iter(jsontext.loads(header.unknown_members.encode())))
        return Newer(f"its header has the unknown key {jsontext.quote(key)}")
    if header.origin not in _ORIGINS:
        return Newer(f"its header has the unknown origin {jsontext.quote(header.origin)}")
    if header.cwd is not None and not _ABSOLUTE_PATH.match(header.cwd):
        return _NewerOrFaultyHeader(f"its header has the cwd {jsontext.quote(header.cwd)}, which is no path")
    return None


class _NewerOrFaultyHeader(NewerOrFaulty):
    advice = Newer.advice  # Repair mends no header.


def malformed(finding: str, version: int | None = None) -> Inspection:
    """The result for a log whose header is damaged or missing, which no repair can make up."""
    return Inspection("malformed", finding, version, hint="Restore the log from a backup")


def unsupported_version(version: int, current: int = CURRENT_VERSION) -> Inspection:
    """The result for a version that this build cannot read. It says whether the log or the build is too old."""
    if version > current:
        cause, hint = f"reads up to v{current}: it was written by a newer harness", "Upgrade turnlog"
    else:
        cause, hint = f"has no upgrade path from there to v{current}", "Upgrade it with an older build first"
    return Inspection("unsupported", f"it is stored as format v{version}, and this build {cause}", version, hint=hint)


def _is_meant_as_header(first_line: Any) -> bool:
    """Tell one of our headers, however damaged or new, from the first line of another program's file."""
    if type(first_line) is not dict:
        return False
    is_session = first_line.get("type") == "session"
    if is_session + len(first_line.keys() & {"createdAt", "delegationDepth", "isSeeded", "seedLength"}) >= 2:
        return True
    if is_session and is_count(first_line.get("version")):
        return "timestamp" not in first_line  # pi's transcripts begin with such a line too, and have this key.
    return (is_session or "version" in first_line) and first_line.keys() <= _COMMON.keys()


def _fault(members: dict[str, Any]) -> str | None:
    """What is wrong with the members of a header whose version is known."""
    allowed, required = _WITH_SEED_LENGTH if members["version"] < 2 else _WITH_SEED_FLAG
    if members["version"] == CURRENT_VERSION:
        allowed = _GROWING
    for key, value in members.items():
        if key not in allowed:
            return f"has the unknown key {jsontext.quote(key)}"
        accepts, expected = allowed[key]
        if not accepts(value):
            return f"has {key} {jsontext.quote(value)}, which is not {expected}"
    return None if required <= members.keys() else f"lacks {', '.join(sorted(required - members.keys()))}"
