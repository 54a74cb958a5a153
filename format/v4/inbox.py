"""The queues of pending input. A log opens whatever they hold, but the harness resumes it only if they add up."""

from typing import Any

from turnlog.format.rows import Row
from turnlog.format.shapes import is_count, member

INBOX = "agent/inbox/spliced"
QUEUES = ("next-turn", "next-step")


class Inbox:
    def __init__(self) -> None:
        self.fault: str | None = None
        self._queues: dict[str, list[str]] = {name: [] for name in QUEUES}
        self._ids: set[str] = set()

    def follow(self, row: Row) -> None:
        """For rows that have passed the v4 rules."""
        if row["type"] == INBOX and not self.fault and not self._splice(row["data"]):
            self.fault = f"the change to the inbox at seq {row['seq']} does not fit what is queued"

    def _splice(self, data: Any) -> bool:
        if member(data, "target") not in QUEUES:
            return False
        queue, start, count = self._queues[data["target"]], data.get("start"), data.get("removedCount", 0)
        if not (is_count(start) and is_count(count) and start + count <= len(queue)):
            return False
        inserted = [repr(message.get("id")) for message in data["inserted"]]
        self._ids.difference_update(queue[start : start + count])
        self._ids.update(inserted)
        queue[start : start + count] = inserted
        return len(self._ids) == sum(map(len, self._queues.values()))
