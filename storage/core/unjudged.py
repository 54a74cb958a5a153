"""Reading a current log's rows without the format's rules, for a harness that judges its own logs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from turnlog.backends import LogReader
from turnlog.core.follow.ranges import lines_of
from turnlog.core.read import SessionReader
from turnlog.format import jsontext, peek
from turnlog.format.codec import NotJson, parse_line
from turnlog.format.current import CurrentCodec
from turnlog.format.errors import REPAIR_HINT, CorruptLogError, UnsupportedFormatError, error_context
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.limits import MAX_ROW_BYTES, MIB
from turnlog.format.shapes import NotUnderstood, Unlisted, Violation, require


class Parsed(NamedTuple):
    """A line that is an event in its place, though perhaps not one that this build can read."""

    event: Event
    row: Any  # None if it is nested too deeply to be parsed.
    objection: Violation | None = None  # What reading has against the line alone.


def parse_row(codec: CurrentCodec, line: bytes, seq: int) -> Parsed:
    """Raises `Violation` unless the line is an event with this seq."""
    require(len(line) <= MAX_ROW_BYTES, f"it is longer than the limit of {MAX_ROW_BYTES // MIB} MiB")
    require(line.startswith(b"{") and line.endswith(b"}\n"), "it is not one JSON object and a line feed")
    objection = None
    try:
        row = parse_line(line)
        codec.check(row)
    except jsontext.NestingError as error:
        event = Event(peek.type_of(line) or "", seq, peek.time_of(line) or 0, line)
        return Parsed(event, None, NotUnderstood(error.finding))
    except NotJson:
        raise Violation("it is not JSON") from None
    except Unlisted as unlisted:  # The envelope's required members have passed by then.
        objection = unlisted
    require(row["seq"] == seq, f"it has seq {row['seq']}")
    return Parsed(Event(row["type"], seq, row["time"], line), row, objection)


def stored_rows(reader: LogReader) -> Iterator[Parsed]:
    """Each row of a current log. Raises `CorruptLogError` at one that is no event, or is not in its place."""
    codec = CurrentCodec(reader.header)
    for seq, line in enumerate(lines_of(reader.blocks())):
        try:
            yield parse_row(codec, line, seq)
        except Violation:
            raise damaged(seq) from None


def read_raw(sessions: SessionReader, session_id: str) -> Iterator[Event]:
    """See `Store.read_raw`."""
    sessions.entry(session_id)
    with sessions.backend.read(session_id) as reader, error_context(session_id, reader.log.location):
        if reader.header.version != CURRENT_VERSION:
            finding = f"it is stored as format v{reader.header.version}, whose rows are not events of today"
            raise UnsupportedFormatError(finding, hint="Upgrade it first")
        for parsed in stored_rows(reader):
            yield parsed.event


def damaged(seq: int) -> CorruptLogError:
    """The error for a row that not even a harness could go on from."""
    return CorruptLogError(f"the row for seq {seq} is damaged", hint=REPAIR_HINT)
