"""Delivery markers, which record how much of a log was uploaded."""

from turnlog.format.header import Header
from turnlog.format.rows import Row
from turnlog.format.shapes import COUNT, EARLIER, TEXT, Scope, Violation, check_data, having

DELIVERY = "session-log-deepseek/delivery-accepted"

_ANY_VERSION = having({"sessionFormatVersion?": COUNT})
_THIS_VERSION = having({"sessionId": TEXT, "throughSeq": EARLIER})


class Deliveries:
    """A marker of the log's own version names this session, unless it was inherited."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self.last_foreign: int | None = None  # The seq of the latest marker that names another session.

    def check(self, row: Row, scope: Scope) -> int:
        """Returns the format version that the marker speaks of."""
        data = row["data"]
        check_data(_ANY_VERSION, data, scope)
        version: int = data.get("sessionFormatVersion", 0)
        if version == self._header.version:
            check_data(_THIS_VERSION, data, scope)
            if data["sessionId"] != self._header.id:
                self.last_foreign = row["seq"]
        return version

    def finish(self, cut: int) -> None:
        may_inherit = self._header.version >= 4 or self._header.parent_session is not None  # Old forks name a parent.
        if self.last_foreign is not None and not (may_inherit and self.last_foreign < cut):
            raise Violation(f"the delivery marker at seq {self.last_foreign} names another session")
