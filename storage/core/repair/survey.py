"""One strict reading of a log, which tells whether it needs the rules at all. It never holds the log."""

from turnlog.core.read import OpenLog
from turnlog.format.attachments import AttachmentRef, searching
from turnlog.format.current import Inbox
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.repairs.sendable import has_flat_state


class Survey:
    """Raises if the log is refused."""

    def __init__(self, log: OpenLog) -> None:
        self.log = log
        self.inbox = Inbox()
        self.required_types: set[str] = set()
        self.has_flat_replay_state = False
        self.references: dict[AttachmentRef, None] = {}
        for row, _ in log.restoration.rows(searching(log.reader.blocks(), self.references)):
            self.inbox.follow(row)
            if not row.get("ignorable"):
                self.required_types.add(row["type"])
            if row["type"] == "assistant/message" and has_flat_state(row["data"]["message"]["source"]):
                self.has_flat_replay_state = True

    @property
    def lacks_system_head(self) -> bool:
        surface = self.log.restoration.validator.surface
        return bool(len(surface)) and surface.head is None

    @property
    def ends_in_debris(self) -> bool:
        """The harness drops such lines from an old log, but refuses them in a compressed v4 one."""
        codec = self.log.restoration.codec
        return codec.version == CURRENT_VERSION and codec.debris_bytes > 0

    @property
    def is_sound(self) -> bool:
        """Whether the harness opens it and goes on with it."""
        return not (self.log.departures or self.inbox.fault or self.ends_in_debris)
