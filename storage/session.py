"""What reading gives: a session, or what a listing knows of one."""

from typing import Literal, Self, cast

import msgspec

from turnlog.backends import Entry
from turnlog.conversation import Message
from turnlog.conversation.mappings import mapping_among
from turnlog.format.chain import CHAIN
from turnlog.format.current import Surface, surface_of, visible_messages
from turnlog.format.errors import error_context
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION, Header, Status
from turnlog.format.shapes import Violation, refusal

Recovery = Literal["recoverable", "strict"]
Validation = Literal["current", "transformed"]


class SessionInfo(msgspec.Struct, frozen=True, gc=False):
    """A session as far as its header line tells. Being listed as readable says nothing of its rows."""

    id: str
    status: Status
    reason: str | None  # Why it cannot be read.
    stored_version: int | None
    header: Header | None  # As of v4, whatever is stored.
    location: str
    size: int  # Bytes of the live log in storage.
    modified: float  # Seconds since the epoch.
    backups_size: int = 0  # Bytes of its backups in storage.
    revision: str = ""  # Opaque. It changes whenever the live log does, so a cache can be keyed by it.

    @classmethod
    def of(cls, entry: Entry) -> Self:
        """From what a backend lists."""
        found, live = entry.inspection, entry.live
        status, reason = found.status, found.reason
        if entry.obstacle and found.header:
            status, reason = "malformed", entry.obstacle
        header = found.header and CHAIN.header(found.header)
        backups_size = sum(log.size for log in entry.backups)
        return cls(
            entry.id,
            status,
            reason,
            found.version,
            header,
            live.location,
            live.size,
            live.modified,
            backups_size,
            live.revision,
        )


class Summary(msgspec.Struct, frozen=True):
    """A session as `Store.find` shows it."""

    id: str
    title: str | None  # The label `title`, or else the log's latest title, or else the start of its first user message.
    labels: dict[str, str]
    last_active: int  # The time of its last event, in milliseconds since the epoch.
    cursor: str  # Pass it as `after` for the sessions that come after this one. It is safe in a URL.
    info: SessionInfo

    def __repr__(self) -> str:
        return f"Summary(id={self.id!r}, title={self.title!r}, last_active={self.last_active})"


class Backup(msgspec.Struct, frozen=True):
    """A log that the session's live one has replaced."""

    name: str  # What `rollback` takes.
    version: int | None
    location: str
    size: int  # Bytes in storage.
    modified: float  # Seconds since the epoch.
    changed: bool  # Written to since it was replaced: it holds events that the live log lacks.
    reason: str | None = None  # Why it cannot be read.
    is_conflicted_copy: bool = False  # A sync tool left it, with what another computer wrote.

    @property
    def concern(self) -> str | None:
        """What a person should know about it, if anything."""
        if self.reason:
            return f"the backup {self.name} cannot be read ({self.reason})"
        if not self.changed:
            return None
        if self.is_conflicted_copy:
            return f"the conflicted copy {self.name} has events that the live log lacks"
        return f"the backup {self.name} has changed since it was replaced"


class TornTail(msgspec.Struct, frozen=True):
    """The unfinished end of a log, which reading left out. A writer saves it before cutting it off."""

    size: int  # Bytes.


class Session(msgspec.Struct, frozen=True):
    """A whole log in the current format."""

    header: Header
    seed_length: int  # How many leading events are inherited from a parent.
    events: tuple[Event, ...]
    stored_version: int
    location: str
    torn_tail: TornTail | None = None
    _surface: Surface | None = None

    @property
    def id(self) -> str:
        return self.header.id

    @property
    def inherited_events(self) -> tuple[Event, ...]:
        return self.events[: self.seed_length]

    @property
    def own_events(self) -> tuple[Event, ...]:
        return self.events[self.seed_length :]

    def messages(self) -> list[Message]:
        """What the model sees. An adapter's items are converted to the same shape. Each call gives new objects."""
        try:
            surface = surface_of(self.events) if self._surface is None else self._surface
        except Violation as violation:
            is_current = self.stored_version == CURRENT_VERSION
            with error_context(self.id, self.location):
                raise refusal(violation, "its messages", "break a rule of the format", is_current=is_current) from None
        if not surface and (mapping := mapping_among(event.type for event in self.events)):
            with error_context(self.id, self.location):
                return mapping.messages(self.events)
        return cast(list[Message], list(visible_messages(self.events, surface)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and (self.header, self.events) == (other.header, other.events)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.header)

    def __repr__(self) -> str:
        return f"Session(id={self.id!r}, events={len(self.events)}, seed_length={self.seed_length})"
