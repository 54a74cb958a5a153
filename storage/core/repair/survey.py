"""Reads a log once, without holding it in memory, to see whether the session can be continued."""

from turnlog.core.read import OpenLog
from turnlog.format.attachments import AttachmentRef, searching
from turnlog.format.current import Inbox
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.repairs.sendable import SendCheck, has_flat_state


class Survey:
    """What stands between a readable log and its next turn. Making one raises if the log is refused."""

    def __init__(self, log: OpenLog) -> None:
        self.log = log
        self.inbox = Inbox()
        send_check = SendCheck(log.restoration.validator)
        self.required_types: set[str] = set()
        self.has_flat_replay_state = False
        self.references: dict[AttachmentRef, None] = {}
        for row, _ in log.restoration.rows(searching(log.reader.blocks(), self.references)):
            self.inbox.follow(row)
            send_check.follow(row)
            if not row.get("ignorable"):
                self.required_types.add(row["type"])
            if row["type"] == "assistant/message" and has_flat_state(row["data"]["message"]["source"]):
                self.has_flat_replay_state = True
        self.unsendable = [fault.problem for fault in send_check.faults()]  # Why no model can be sent its messages.
        self.stranded_updates = send_check.stranded_updates()
        self.private_types = tuple(send_check.private_types())

    @property
    def lacks_system_head(self) -> bool:
        """Whether the conversation begins with another message than a system message."""
        surface = self.log.restoration.validator.surface
        return bool(len(surface)) and surface.head is None

    @property
    def ends_in_debris(self) -> bool:
        """Whether a current log ends in lines that are no rows. The harness drops those only from an old log."""
        codec = self.log.restoration.codec
        return codec.version == CURRENT_VERSION and codec.debris_bytes > 0

    def harness_objections(self) -> list[str]:
        """Why the harness would refuse the log, or would not go on with it."""
        found = []
        if departures := self.log.departures:
            found.append(f"the harness would refuse it, or stop short, for {', '.join(departures)}")
        if self.lacks_system_head:
            found.append(
                "its first message is no system message, so the harness would make it unreadable by continuing it"
            )
        if self.stranded_updates:
            found.append(
                f"the system update at seq {self.stranded_updates[0]} follows no input, "
                "so the harness fails every turn with some models"
            )
        if self.inbox.fault:
            found.append(f"the harness would not resume it: {self.inbox.fault}")
        if self.ends_in_debris:
            found.append("its last lines are no rows, which the harness refuses in a zstd folder")
        return found
