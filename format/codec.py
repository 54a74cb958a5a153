"""What the codecs of all versions share: lines become rows in sequence, and damage is told from an unfinished end."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from turnlog.format import jsontext, scanning
from turnlog.format.errors import REPAIR_HINT, CorruptLogError
from turnlog.format.header import CURRENT_VERSION, Header
from turnlog.format.limits import MAX_SAFE_INTEGER
from turnlog.format.rows import END_SEED, Run, is_inherited_marker
from turnlog.format.shapes import (
    ANY,
    COUNT,
    STRING,
    TRUE,
    NewerOrFaulty,
    Scope,
    Violation,
    exactly,
    integer,
    refusal,
    require,
)

_ENVELOPE = exactly(
    {"type": STRING, "seq": COUNT, "time": integer(), "data": ANY}
    | {"ignorable?": TRUE, "surfaceOp?": ANY, "sourceEventSeqs?": ANY}
)


class NotJson(Exception):
    """The line is no row at all, which is harmless only at the very end of a log."""


def parse_line(line: bytes) -> Any:
    """Parse a line of which nothing is known. Raises `NotJson`, `NestingError`, or `Violation` if it is not UTF-8."""
    jsontext.check_nesting(line)
    try:
        return jsontext.loads(line)
    except UnicodeDecodeError as error:
        # A row in the wrong encoding is still a row, and must not be taken for debris.
        parse_line(line.decode(errors="ignore").encode())
        raise Violation(f"it is not UTF-8 at byte {error.start}") from None
    except ValueError:
        raise NotJson from None


class Codec:
    """Decodes one log of one version. Subclasses are frozen: a change of meaning is a new version."""

    version: ClassVar[int]
    # Whether the header line gives the inherited cut. From v2 on an event marks it.
    declares_cut: ClassVar[bool] = False

    def __init__(self, header: Header, departures: set[str] | None = None) -> None:
        self.header = header
        self.scope = Scope(departures)
        self.next_seq = 0
        self.cut: int | None = header.declared_cut
        self.debris_bytes = 0  # Of the lines at the end that are no rows.
        self._line_number = 1
        self._first_debris = 0

    def skip_to(self, seq: int, cut: int | None) -> None:
        """Begin in mid-log, after rows that are already known."""
        self.next_seq, self.cut, self._line_number = seq, cut, seq + 1

    def rows(self, blocks: Iterable[bytes]) -> Iterator[tuple[Any, bytes]]:
        """Each row with its line. Packed rows that were joined have no line."""
        take, loads = self._take, jsontext.loads
        try:
            for block in blocks:
                for line, text, joined in self._scan(block):
                    if text is None:
                        if found := self._unusual_line(line):
                            yield found
                    elif joined is None:
                        self._line_number += 1
                        yield take(loads(text)), line
                    else:
                        yield self._joined_rows(text, joined), line
        except Violation as violation:
            subject, is_current = f"the row on line {self._line_number}", self.version == CURRENT_VERSION
            raise refusal(violation, subject, "is damaged", is_current=is_current) from None
        except jsontext.NestingError as error:
            raise jsontext.NestingError(f"on line {self._line_number}, {error}") from None
        self._check_cut()

    def check(self, value: Any) -> Any:
        """The row that a parsed line stands for, wherever in the log it is. Raises `Violation`."""
        # Nearly every row passes this, and the table is there to say why another does not.
        try:
            seq, time = value["seq"], value["time"]
            is_usual = (
                type(value["type"]) is str
                and type(seq) is int
                and type(time) is int
                and 0 <= seq <= MAX_SAFE_INTEGER
                and 0 <= time <= MAX_SAFE_INTEGER
                and "data" in value
                and (len(value) == 4 or len(value) == 4 + _optional_members(value))
            )
        except (KeyError, TypeError):
            is_usual = False
        if not is_usual:
            _ENVELOPE(value, self.scope)
        if "sourceEventSeqs" in value:
            _check_citations(value["sourceEventSeqs"], value["seq"], not self.declares_cut)
        return value

    def _scan(self, block: bytes) -> Iterator[scanning.Item]:
        return scanning.scan(block)

    def _joined_rows(self, first_row: bytes, joined: scanning.Joined) -> Any:
        """For the codecs whose `_scan` asks for packed rows to be joined."""
        raise NotImplementedError

    def _unusual_line(self, line: bytes) -> tuple[Any, bytes] | None:
        """Read a line of which nothing is known. Gives None for a blank line and for debris."""
        self._line_number += 1
        stored_size = len(line)
        if not line.endswith(b"}\n"):
            line = line.strip(b" \t\r\n") + b"\n"
            if line == b"\n":
                self.scope.departures.add("a blank line")
                return None
        try:
            value = parse_line(line)
        except NotJson:
            self._first_debris = self._first_debris or self._line_number
            self.debris_bytes += stored_size
            return None
        return self._take(value), line

    def _take(self, value: Any) -> Any:
        """Check a parsed line as the next row of the log."""
        if self._first_debris:
            self._refuse_debris()
        row = self.check(value)
        seq, count = (row.seq, row.count) if type(row) is Run else (row["seq"], 1)
        if seq != self.next_seq:
            raise self._out_of_sequence(seq)
        if not self.declares_cut and row["type"] == END_SEED and is_inherited_marker(row):
            require(self.header.is_seeded, "it marks an inherited part, but the header says that there is none")
            self.cut = seq
        self.next_seq = seq + count
        return row

    def _refuse_debris(self) -> None:
        if self._first_debris:
            self._line_number = self._first_debris
            raise Violation("it is not JSON, and more rows follow it")

    def _out_of_sequence(self, seq: int) -> Violation:
        cause = "rows are missing" if seq > self.next_seq else "seqs repeat"
        return Violation(f"it has seq {seq} where {self.next_seq} is due, so {cause}")

    def _check_cut(self) -> None:
        if self.header.is_seeded and (self.cut is None or self.cut > self.next_seq):
            raise CorruptLogError(
                f"the header says that the log has an inherited part, but its end is not among the {self.next_seq} "
                "events",
                hint=REPAIR_HINT,
            )


def _optional_members(row: Any) -> int:
    """How many of the envelope's optional members the row has. `ignorable` counts only with its one valid value."""
    return ("surfaceOp" in row) + ("sourceEventSeqs" in row) + (row.get("ignorable") is True)


def _check_citations(stored: Any, seq: int, distinct_and_earlier: bool) -> None:
    if type(stored) is not list:
        raise Violation("sourceEventSeqs is not an array")
    if len(stored) == 1 and type(stored[0]) is int and 0 <= stored[0] < seq:
        return  # As a tool result cites its call.
    count, highest, rising, paired = 0, -1, True, False
    for entry in stored:
        is_pair = type(entry) is list and len(entry) == 2
        first, last = entry if is_pair else (entry, entry)
        if not (type(first) is int and type(last) is int and 0 <= first <= last <= MAX_SAFE_INTEGER):
            kind = NewerOrFaulty if type(entry) in (dict, list, str) and not is_pair else Violation
            raise kind(f"sourceEventSeqs has an entry that is no seq: {jsontext.quote(entry)}")
        count += last - first + 1
        rising, paired, highest = rising and first > highest, paired or is_pair, max(highest, last)
    require(rising or not paired, "sourceEventSeqs has ranges, but does not rise")
    require(count <= seq, "sourceEventSeqs cites more events than there are before it")
    if distinct_and_earlier:
        require(highest < seq, "sourceEventSeqs cites an event that is not earlier")
        require(rising or len(set(stored)) == count, "sourceEventSeqs cites an event twice")


def is_debris(line: bytes) -> bool:
    """Whether the line is no row at all, not even a damaged one."""
    try:
        parse_line(line)
    except NotJson:
        return True
    except (Violation, jsontext.NestingError):
        pass
    return False
