"""A store for the session logs of agent harnesses. Start with `turnlog.open`."""

from importlib import import_module
from typing import TYPE_CHECKING

from turnlog.config import settings_of
from turnlog.conversation import Message
from turnlog.conversation.stream import Stream
from turnlog.conversation.turn import Turn
from turnlog.core.follow.cursor import Cursor
from turnlog.core.repair import Repair
from turnlog.core.write.raw import RawWriter
from turnlog.filter import Filter
from turnlog.format.errors import (
    AttachmentNotFoundError,
    BackendError,
    ConfigError,
    CorruptLogError,
    InvalidEventError,
    NoStoreConfiguredError,
    SessionExistsError,
    SessionLockedError,
    SessionNotFoundError,
    TurnlogError,
    UnsupportedFormatError,
    WriteConflictError,
)
from turnlog.format.event import Event
from turnlog.format.header import Header
from turnlog.format.repairs.fault import Fault
from turnlog.report import Deletion, Found, Match, Outcome, Progress, Redaction, Report
from turnlog.session import Backup, Session, SessionInfo, Summary, TornTail
from turnlog.store import Store, open
from turnlog.writer import Writer

if TYPE_CHECKING:
    from turnlog import providers
    from turnlog.jobs.public import (
        UsageTable,
        Verdict,
        copy,
        delete,
        follow,
        free_backups,
        move,
        redact,
        repair,
        rewrite_events,
        search,
        upgrade,
        usage,
        verify,
    )
else:

    def __getattr__(name: str) -> object:
        """The jobs and `turnlog.providers` are imported at their first use, which many programs never make."""
        if name not in __all__:
            raise AttributeError(f"module 'turnlog' has no attribute {name!r}")
        if name == "providers":
            return import_module("turnlog.providers")
        return getattr(import_module("turnlog.jobs.public"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.3.0"  # pyproject.toml reads it from here.

__all__ = [
    "AttachmentNotFoundError",
    "BackendError",
    "Backup",
    "ConfigError",
    "CorruptLogError",
    "Cursor",
    "Deletion",
    "Event",
    "Fault",
    "Filter",
    "Found",
    "Header",
    "InvalidEventError",
    "Match",
    "Message",
    "NoStoreConfiguredError",
    "Outcome",
    "Progress",
    "RawWriter",
    "Redaction",
    "Repair",
    "Report",
    "Session",
    "SessionExistsError",
    "SessionInfo",
    "SessionLockedError",
    "SessionNotFoundError",
    "Store",
    "Stream",
    "Summary",
    "TornTail",
    "Turn",
    "TurnlogError",
    "UnsupportedFormatError",
    "UsageTable",
    "Verdict",
    "WriteConflictError",
    "Writer",
    "copy",
    "delete",
    "follow",
    "free_backups",
    "move",
    "open",
    "providers",
    "redact",
    "repair",
    "rewrite_events",
    "search",
    "settings_of",
    "upgrade",
    "usage",
    "verify",
]
