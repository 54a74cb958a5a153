"""What repair does about the signs of a newer harness in a current log."""

from msgspec.structs import replace

from turnlog.format.current import unlisted_values
from turnlog.format.header import CURRENT_VERSION, Header, unlisted_in
from turnlog.format.jsontext import quote
from turnlog.format.repairs.branches import Branches
from turnlog.format.repairs.fault import Fault
from turnlog.format.repairs.log import GAP, Options
from turnlog.format.shapes import Newer

NEWER_HARNESS = "newer-harness"


class Signs:
    """A log's values that are outside the closed lists. It must be made before any rule has changed a row."""

    def __init__(self, header: Header, branches: Branches, options: Options) -> None:
        self.obstacle: Fault | None = None  # Set if only a newer harness can have written the log.
        self._doubtful: set[int] = set()  # The seqs at which a faulty plugin would have left the same trace.
        if header.version != CURRENT_VERSION:
            return
        if in_header := unlisted_in(header):
            self.obstacle = Fault(NEWER_HARNESS, None, f"{in_header.finding}. {in_header.advice}")
            return
        rows = (item.row for branch in branches.all for item in branch.items if item.kind != GAP)
        for row, unlisted in unlisted_values(header, rows, options.event_types):
            if isinstance(unlisted, Newer):
                problem = f"in an event of type {quote(row['type'])}, {unlisted.finding}. {unlisted.advice}"
                self.obstacle = Fault(NEWER_HARNESS, row["seq"], problem)
                return
            self._doubtful.add(row["seq"])

    def with_assumption(self, fault: Fault) -> Fault:
        """The fault, saying what its repair takes for granted."""
        if fault.action is None or fault.seq not in self._doubtful:
            return fault
        return replace(fault, action=f"{fault.action}, assuming that no newer harness wrote it")
